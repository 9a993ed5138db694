"""The imbalance of experts at which a job stops fitting."""

import bisect
import dataclasses

import pytest
import torch
from small_configs import small_config

from memfit.core.catalogue import find_device
from memfit.core.job import Job, Recipe
from memfit.core.patches import refusing
from memfit.core.units import GIB
from memfit.estimation.estimator import Role, simulate_job
from memfit.estimation.forecast import make_forecast
from memfit.estimation.routing import with_imbalance
from memfit.models.sources import ModelSource
from memfit.reports.render import plain_text
from memfit.simulator.routing import Routing

pytestmark = pytest.mark.simulates


@pytest.fixture(scope="module")
def forecast_at():
    """Top-2 of 8 experts on 8 ranks, so one rank can get half of the tokens: 4 times its share."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_local_experts": 8}
    source, job = ModelSource(small_config("mixtral") | sizes), Job("small", seq=512, precision="bf16")
    recipe = Recipe(32, devices=8, parallel="fsdp", expert_parallel=8, alloc_conf="expandable_segments:True")
    runs = {skew: simulate_job(source, job, recipe, find_device("h100"), role=Role(skew=skew)) for skew in (0, 0.5, 1)}

    def forecast(skew, memory_bytes=80 * GIB, margin_bytes=None):
        device = dataclasses.replace(runs[skew].device, memory_bytes=memory_bytes, margin_bytes=margin_bytes)
        return make_forecast(dataclasses.replace(runs[skew], device=device))

    return forecast


def judged(forecast_at, *card):
    return with_imbalance(forecast_at(0, *card), lambda: forecast_at(1, *card))


def test_the_limit_is_where_a_simulation_of_that_imbalance_fills_the_gpu(forecast_at):
    between = forecast_at(0.5)
    forecast = judged(forecast_at, between.peak_device_bytes, 0)
    assert (between.routed.imbalance, forecast.imbalance.most, forecast.verdict) == (2.5, 4, "fits")
    assert forecast.imbalance.fits_up_to == forecast.imbalance.runs_out_from == pytest.approx(2.5, rel=0.03)
    assert "It stops fitting once a rank receives over 2." in " ".join(plain_text(forecast).split())


def test_a_job_that_fits_only_when_balanced_is_tight(forecast_at):
    roomy = forecast_at(0)
    sizes = range(roomy.peak_device_bytes, 2 * roomy.peak_device_bytes, GIB // 8)
    forecast = judged(forecast_at, sizes[bisect.bisect_left(sizes, True, key=lambda size: forecast_at(0, size).fits)])
    (finding,) = (each for each in forecast.findings if each.code == "expert-imbalance")
    growth_bytes = forecast_at(0.5).peak_reserved_bytes - roomy.peak_reserved_bytes
    assert forecast.verdict == "tight" and forecast.imbalance.fits_up_to < 1.5
    assert finding.margin_bytes == pytest.approx(growth_bytes / 3, rel=0.1)  # At 1.5, of the way to 2.5.
    assert forecast.peak_allocated_bytes == roomy.peak_allocated_bytes


def test_a_job_with_room_fits_at_any_imbalance(forecast_at):
    forecast = judged(forecast_at)
    assert forecast.fits and (forecast.imbalance.fits_up_to, forecast.imbalance.runs_out_from) == (None, None)
    assert "It has room for any imbalance" in " ".join(plain_text(forecast).split())


def test_no_second_run_is_made_after_an_oom_and_a_failed_one_leaves_no_verdict(forecast_at):
    fail = refusing("It broke.")
    assert with_imbalance(forecast_at(0, forecast_at(0).peak_device_bytes - GIB), fail).verdict == "does-not-fit"
    assert with_imbalance(forecast_at(0), fail).verdict == "unknown"


def test_skewed_tokens_choose_the_first_experts_and_the_rest_take_turns():
    chosen = Routing(skew=0.5).choose(tokens=8, k=2, choices=8)
    assert torch.bincount(chosen).tolist() == [5, 5, 1, 1, 1, 1, 1, 1]
