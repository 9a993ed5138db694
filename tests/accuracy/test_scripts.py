"""Unchanged scripts on the simulated card: one case of each of the benchmarks of scripts."""

import pytest
from measured_runs import RUNS
from script_runs import large_trainer, printed_by_plain_loop, trainer_and_estimate

from memfit.core.units import GIB

pytestmark = pytest.mark.slow


def test_a_plain_script_prints_what_a_real_gpu_measured():
    run = RUNS["mgslab-gpt2-amp-fp16-b8"]
    assert printed_by_plain_loop(run) == pytest.approx(run.measured["allocated_bytes"], rel=0.01)


def test_a_trainer_script_agrees_with_the_flags():
    job = {"task": "causal-lm", "batch": 2, "seq": 512, "precision": "amp-bf16", "set": {"num_hidden_layers": 2}}
    script, estimate = trainer_and_estimate("qwen2.5-0.5b", job)
    assert script == pytest.approx(estimate, rel=0.01)


def test_an_8b_trainer_script_takes_little_ram():
    result = large_trainer("llama-3.1-8b", steps="2")
    assert result.forecast["peak_allocated_bytes"] > 8 * 8e9
    assert GIB / 4 < result.peak_ram_bytes < 2 * GIB
