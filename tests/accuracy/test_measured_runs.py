"""Predictions against training runs that other people measured on real GPUs. Each run is simulated once."""

import pytest
from measured_runs import (
    CAUSES_OF_MISSES,
    CONFIGS,
    CONTEXT_DOUBT,
    HARMLESS,
    INEXPRESSIBLE,
    LIMITS,
    OOM_ERRORS,
    RUNS,
    errors,
    median,
    needed_margin_bytes,
    predict,
    predict_led_error,
)

from memfit.core.catalogue import devices, find_device
from memfit.estimation.forecast import margin_bytes

SCORED = [run for run in RUNS.values() if run.is_scored]
PARALLEL = [run for run in RUNS.values() if run.is_parallel and run.tier == "current"]
QUICK = "mgslab-gpt2-amp-fp16-b8", "mgslab-gpt2-fp32-b32", "preflight-gpt2-b4-s128"
CLOSE_NF4 = "fitcheck-nf4-smollm2-1.7b-b4-s1024-sdpa", "fitcheck-nf4-tinyllama-1.1b-chat-v1.0-b2-s512-eager"


def cases(runs):
    return [pytest.param(run, id=run.id, marks=() if run.id in QUICK else pytest.mark.slow) for run in runs]


def is_lora_on_a_t4(run):
    return run.id.startswith("fitcheck") and "quantize" not in run.options


def tolerances(run):
    if is_lora_on_a_t4(run):
        return {"allocated": 0.001, "reserved": 0.01}
    if run.id in CLOSE_NF4:
        return {"allocated": 0.002, "reserved": 0.02}
    return {"allocated": 0.01, "forward_allocated": 0.01, "reserved": 0.05}


def test_every_figure_names_its_source_and_every_difference_is_explained():
    assert len(SCORED) >= 35 and {run.options["parallel"] for run in PARALLEL} == {"ddp", "fsdp"}
    assert all(row["source"] for row in OOM_ERRORS.values())
    for run in RUNS.values():
        assert run.source and run.measured and run.model in CONFIGS
        assert run.differences <= {*INEXPRESSIBLE, *HARMLESS, *CAUSES_OF_MISSES}


@pytest.mark.parametrize("run", cases([*SCORED, *PARALLEL]))
def test_a_run_on_current_libraries_is_predicted(run):
    result = predict(run.id)
    assert not result.verdict_is_wrong
    for name, figure in result.figures.items():
        assert abs(figure.error) <= tolerances(run)[name], name


@pytest.mark.parametrize("run", cases(run for run in RUNS.values() if run.ran_out_of_memory and not run.is_scored))
def test_an_oom_on_older_libraries_is_predicted(run):
    assert not predict(run.id).verdict_is_wrong


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_median_errors_are_small(quantize):
    runs = [run for run in SCORED if run.options.get("quantize") == quantize and not is_lora_on_a_t4(run)]
    results = [predict(run.id) for run in runs]
    assert len(results) >= 9
    assert median(errors(results, "allocated")) <= 0.002
    assert median(errors(results, "reserved")) <= 0.02


@pytest.mark.slow
def test_the_margin_covers_the_worst_under_prediction_on_every_card():
    results = [predict(run.id) for run in SCORED]
    assert [card.name for card in devices() if margin_bytes(card) < needed_margin_bytes(results, card)] == []


def test_no_measured_context_exceeds_the_doubt_that_the_margin_allows():
    runs = [run for run in RUNS.values() if run.tier == "current" and not run.is_parallel and run.context_bytes]
    assert max(run.context_bytes / find_device(run.card).context_bytes for run in runs) <= 1 + CONTEXT_DOUBT


@pytest.mark.slow
@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.model)
def test_qlora_on_each_side_of_a_real_t4s_limit(limit):
    ran, failed = limit.forecasts()
    assert ran.is_worth_trying and not failed.fits
    (loading,) = (finding for finding in ran.findings if finding.code == "quantized-loading")
    assert limit.device_bytes - ran.peak_device_bytes < loading.margin_bytes


@pytest.mark.slow
def test_led_runs_out_of_memory_where_its_log_did():
    forecast = predict_led_error()
    failure = forecast.out_of_memory
    assert forecast.verdict == "does-not-fit"
    assert failure.site.phase == "forward"
    assert "encoder" in failure.site.module and "self_attn" in failure.site.module
    assert failure.allocated_bytes == pytest.approx(OOM_ERRORS["led-large-trainer"]["allocated_bytes"], rel=0.02)
