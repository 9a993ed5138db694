"""Only what neither the flags nor the log state is listed as an assumption."""

from types import SimpleNamespace

import pytest

from memfit.diagnosis.incident import Incident
from memfit.diagnosis.messages import Figures, Wording
from memfit.diagnosis.reproducing.fixing import Reproducer


@pytest.mark.parametrize(
    ("flags", "logged", "eval_batch"),
    [({}, {}, 8), ({}, {"eval_batch": 32}, 32), ({"eval_batch": 4}, {"eval_batch": 32}, 4)],
)
def test_an_evaluation_batch_is_assumed_only_if_nothing_states_it(flags, logged, eval_batch):
    search = SimpleNamespace(known={"seq": 512} | flags, facts=SimpleNamespace(job=SimpleNamespace(seq=512)))
    incident = Incident(Wording("cuda"), Figures(), phase="eval", settings=logged)
    reproducer = Reproducer(incident, source=None, job=None, flags=flags, device=None)
    assert reproducer.failed_run(search, [], {})["eval_batch"] == eval_batch
    assert any("--eval-batch" in each for each in reproducer.assumptions) == (not logged)
