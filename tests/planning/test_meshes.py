"""Plans on a mesh: pruning keeps the best layout, the losers are explained, and flags override a plan's mesh."""

import dataclasses
import json

import pytest
from every_layout import NO_SAVERS, compare

import memfit
from memfit import InputError, Recipe
from memfit.api.request import Request
from memfit.core.catalogue import find_device
from memfit.core.device import Kernel, collective_bytes
from memfit.core.packages import Package
from memfit.core.plan import Advice, Goal, Plan
from memfit.core.trace import Section, Trace
from memfit.estimation.timing import collective_seconds, seconds_in_layout
from memfit.reports.render import json_text, plain_text

GIGABYTE = 10**9
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "max_position_embeddings": 2**15}
CLUSTER = find_device("h100-80gb", None, None, {"link": "400GB/s", "network": "40GB/s"})  # 300 and 30 are reached.


@pytest.mark.parametrize(
    ("family", "ranks", "stride", "seconds"),
    [
        ("all-reduce", 8, 1, 2 * 7 / 8 / 300),
        ("all-gather", 64, 1, 63 / 64 / 30),
        ("all-gather", 8, 8, 7 / 8 / (30 / 8)),  # Eight rings share each machine's network.
        ("all-gather", 4, 2, 3 / 4 / 300),
        ("all-to-all", 8, 1, 7 / 8 / 300),
        ("all-to-all", 16, 1, 8 * (8 / 16) / 30),  # Each of a machine's GPUs sends half of its own across.
        ("send", 4, 1, 1 / 300),
        ("send", 2, 8, 1 / (30 / 8)),
    ],
)
def test_a_collective_takes_the_link_or_its_share_of_the_network(family, ranks, stride, seconds):
    kernel = Kernel(family, "", GIGABYTE, ranks, stride=stride)
    assert collective_seconds(kernel, CLUSTER, 64) == pytest.approx(seconds, rel=0.02)


def test_only_a_collective_that_nothing_waits_for_hides_behind_compute():
    matmul, gather = Kernel("product", "bfloat16", 0, 10**13), Kernel("all-gather", "", GIGABYTE, 8)

    def seconds(*kernels):
        return seconds_in_layout(Section(0, "forward", "", (), kernels), Trace((), ()), CLUSTER, Recipe(devices=8))

    assert seconds(matmul, gather) == seconds(matmul)
    assert seconds(matmul, gather._replace(is_awaited=True)) == pytest.approx(seconds(matmul) + seconds(gather))


@pytest.mark.parametrize(
    ("layout", "groups"),
    [({"tensor_parallel": 8}, 1), ({"parallel": "fsdp", "tensor_parallel": 2}, 3), ({"context_parallel": 2}, 2)],
)
def test_nccl_holds_a_communicator_for_each_group(layout, groups):
    assert CLUSTER.in_layout(Recipe(devices=8, **layout)).collective_bytes == collective_bytes(True, groups)


@pytest.mark.slow
def test_pruning_keeps_the_best_layout_and_its_bounds_hold(model_folder):
    found = compare(model_folder(**WIDE), "a10", "1.7GiB", devices=2, global_batch=2, seq=1024, precision="bf16")
    assert {each.fits for each in found.forecasts.values()} == {True, False}
    assert found.regret < 1.03 and not found.broken_bounds


@pytest.mark.slow
def test_one_long_sequence_gets_a_mesh_and_the_report_says_why(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Package, "is_installed", False)
    folder = model_folder(**WIDE, num_key_value_heads=1)
    job = NO_SAVERS | {"seq": 2**15, "precision": "bf16", "attention": "flash", "memory": "4.5GiB"}
    plan = memfit.plan(folder, "a10", global_batch=1, quiet=True, **job)
    assert (plan.recipe.devices, plan.recipe.context_parallel, plan.forecast.verdict) == (2, 2, "fits")
    lost = json.loads(json_text(plan.advice))["layouts"]
    reasons = {(each["options"]["parallel"], each["options"].get("tensor_parallel")): each for each in lost}
    assert reasons["zero3", None]["reason"] == "not-installed"
    assert reasons["ddp", 2]["reason"] == "does-not-divide" and "1 key-value heads" in reasons["ddp", 2]["text"]
    assert "cannot share a global batch of 1" in " ".join(each["text"] for each in lost if each["is_simpler"])
    assert "The other layouts" in plain_text(plan)
    plan.save(tmp_path / "plan.json")
    assert memfit.estimate(plan=tmp_path / "plan.json").peak_device_bytes == plan.forecast.peak_device_bytes


@pytest.fixture(scope="module")
def forecast(llama):
    return memfit.estimate(llama, "a10", seq=16, batch=1)


def plan_in(forecast, **layout):
    return Plan.of(Advice(Goal(), (dataclasses.replace(forecast, recipe=Recipe(4, 2, devices=8, **layout)),)))


@pytest.mark.parametrize(
    ("flags", "mesh", "batch"),
    [
        ({"devices": 16}, (2, 2, 2, 2), 4),
        ({"devices": 2}, (1, 1, 1, 2), 4),
        ({"devices": 1}, (1, 1, 1, 1), 4),
        ({"tensor_parallel": 1}, (2, 2, 2, 1), 4),
        ({"context_parallel": 8}, (1, 1, 8, 1), 4),
        ({"parallel": "ddp"}, (2, 1, 2, 2), 4),
        ({"parallel": "zero2"}, (8, 1, 1, 1), 2),
    ],
)
def test_flags_override_a_plans_mesh_and_keep_its_global_batch(forecast, flags, mesh, batch):
    plan = plan_in(forecast, shard_group=2, tensor_parallel=2, context_parallel=2, offload="optimizer,parameters")
    recipe = Request.read(plan, flags).recipe
    found = recipe.mesh
    assert (found.data, found.shard, found.context, found.tensor) == mesh
    assert (recipe.batch, recipe.global_batch) == (batch, 16)


@pytest.mark.parametrize(("layout", "name"), [({"parallel": "zero3"}, "zero3"), ({"tensor_parallel": 2}, "tensor-par")])
def test_what_apply_and_trainer_cannot_do_is_refused_by_name(forecast, layout, name):
    plan = dataclasses.replace(plan_in(forecast, **layout), advice=None)
    for use in (lambda: memfit.apply(None, plan), lambda: memfit.training_arguments(plan)):
        with pytest.raises(InputError, match=name):
            use()
    assert ("`memfit train` cannot run" in plain_text(plan)) == (name == "zero3")


@pytest.mark.slow
def test_a_leaner_layout_is_tried_after_one_that_fitted_only_when_shortened(model_folder):
    """Hybrid sharding is the faster, and loading all the quantized blocks leaves it no margin."""
    folder = model_folder(hidden_size=8192, intermediate_size=32768, num_hidden_layers=12)
    job = {"seq": 32, "quantize": "nf4", "lora": 8, "no_upcast": True, "precision": "bf16", "global_batch": 4}
    plan = memfit.plan(folder, "a10", memory="6GiB", devices=8, libraries="none", quiet=True, **job | NO_SAVERS)
    assert (plan.forecast.verdict, plan.recipe.shards) == ("fits", 8)
