"""Predictions against training runs that other people measured on real GPUs."""

import dataclasses

import pytest
from accuracy_margin import CONTEXT_DOUBT, Evidence, context_comparison
from reference_results import LED_LOG_ALLOCATED_BYTES, errors, median, predict, predict_led_log, worst
from reference_runs import ABSENT, RUNS_FILE, load_runs, options

from memfit.core.catalogue import devices
from memfit.estimation.verdict import margin_bytes

pytestmark = pytest.mark.skipif(not RUNS_FILE.exists(), reason=ABSENT)


@pytest.fixture(scope="module")
def scored():
    return [predict(run) for run in load_runs() if run.tier == "current" and run.is_expressible]


@pytest.fixture(scope="module")
def unquantized_fitcheck(scored):
    return [result for result in scored if result.run.id.startswith("fitcheck") and not result.run.quantize]


def beyond(results, figure, limit):
    figures = {result.run.id: result.figures[figure] for result in results if figure in result.figures}
    return {name: f"{figure.error:+.2%}" for name, figure in figures.items() if abs(figure.error) > limit}


@pytest.mark.slow
def test_the_lora_runs_on_a_t4_match_closely(unquantized_fitcheck):
    assert len(unquantized_fitcheck) == 9
    assert beyond(unquantized_fitcheck, "allocated", 0.001) == {}
    assert beyond(unquantized_fitcheck, "reserved", 0.01) == {}


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_other_runs_meet_the_targets(scored, unquantized_fitcheck, quantize):
    others = [result for result in scored if result.run.quantize == quantize and result not in unquantized_fitcheck]
    assert len(others) >= 9
    assert median(errors(others, "allocated")) <= 0.002
    assert abs(worst(errors(others, "allocated"))) <= 0.02, beyond(others, "allocated", 0.02)
    assert median(errors(others, "reserved")) <= 0.02


@pytest.mark.slow
def test_no_verdict_is_wrong(scored):
    other_failures = [run for run in load_runs() if run.ran_out_of_memory and not (run.is_expressible or run.parallel)]
    results = [*scored, *map(predict, other_failures)]
    assert any(result.run.ran_out_of_memory for result in results)
    assert [result.run.id for result in results if result.verdict_is_wrong] == []


def test_led_runs_out_of_memory_where_its_log_did():
    forecast = predict_led_log()
    failure = forecast.out_of_memory
    assert forecast.verdict == "does-not-fit"
    assert failure.site.phase == "forward"
    assert "encoder" in failure.site.module and "self_attn" in failure.site.module
    assert failure.allocated_bytes == pytest.approx(LED_LOG_ALLOCATED_BYTES, rel=0.02)


@pytest.mark.slow
def test_the_margin_covers_the_worst_under_prediction_on_every_card(scored):
    evidence = Evidence.of(scored)
    uncovered = [device.name for device in devices() if margin_bytes(device) < evidence.needed_bytes(device)]
    assert not uncovered, f"{evidence.lowest.run.id} calls for a margin of {evidence.needed_share:.1%} of the card"


def test_no_measured_context_exceeds_the_doubt_that_the_margin_allows():
    contexts = [context_comparison(run) for run in load_runs() if run.tier == "current" and not run.parallel]
    assert max(one.measured_bytes / one.predicted_bytes for one in contexts if one) <= 1 + CONTEXT_DOUBT


def test_a_loop_without_dropout_sets_every_rate_to_zero():
    run = next(run for run in load_runs() if run.model == "openai-community/gpt2")
    overrides = options(dataclasses.replace(run, loop=run.loop | {"dropout_active": False}))["set"]
    assert overrides.items() >= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}.items()
