# TEMP forwarder
from memfit.tasks.base.metrics import rouge_scores, squad_scores  # noqa: F401
from memfit.tasks.sequence_classification import ClassScorer, RegressionScorer  # noqa: F401
