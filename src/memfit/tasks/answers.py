# TEMP forwarder
from memfit.tasks.question_answering import best_span  # noqa: F401
