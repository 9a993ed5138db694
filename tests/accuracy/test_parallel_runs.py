"""A published ZeRO run. `python -m benchmarks parallel published` has all of them, on their own releases."""

import pytest
from parallel_runs import EXACT_TOLERANCE, RUNS, STUDIES


@pytest.mark.slow
def test_zero_2_needs_what_the_worst_of_four_a6000s_did(monkeypatch):
    """Rank 0 alone needs 6% less."""
    pytest.importorskip("deepspeed")
    monkeypatch.setitem(STUDIES["mgslab"], "steps", 2)
    errors, verdict = RUNS["mgslab-a6000-qwen2.5-1.5b-instruct-zero2-g4"].predict()
    assert abs(errors["allocated"]) < EXACT_TOLERANCE and verdict == "fits"
