"""Planning over layouts and counts of devices."""

import pytest

import memfit
from memfit.core.catalogue import find_device
from memfit.core.job import Job
from memfit.core.plan import Advice, FoundJob, Goal
from memfit.core.trainer_options import changes_to_learning
from memfit.models.sources import find_model
from memfit.planning.knobs import Batches, Problem
from memfit.planning.layouts import layouts_of
from memfit.planning.meshes import surveyed
from memfit.planning.planner import on_fewest_devices

WIDE = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 8}  # 3.4 GiB with AdamW.
EXPERTS = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}
EXPERTS |= {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}  # 3 GiB with AdamW, in bf16.
JOB = {"seq": 32, "quiet": True, "offload": (), "tiling": False, "checkpointing": False}


@pytest.mark.slow
def test_the_layouts_respect_the_job_the_flags_and_the_machines(model_folder):
    folder = model_folder()
    problem = Problem(find_model(folder), Job(folder, seq=32), find_device("a10"))
    survey = surveyed(problem)

    def recipes(job=None, **pinned):
        changed = problem.with_job(**job or {})
        found = layouts_of(changed.pinning(pinned), Batches(16), surveyed(changed) if job else survey)
        return [each.recipe for each in found[0]]

    assert {each.shard_group for each in recipes(devices=16)} == {None, 2, 4, 8}
    assert {each.tensor_parallel for each in recipes(devices=8)} == {None, 2}  # It has two key-value heads.
    assert {each.mesh.context for each in recipes(devices=8, context_parallel=4)} == {4}
    assert {each.parallel for each in recipes(devices=8, keep_gathered=True)} == {"fsdp"}
    assert {each.parallel for each in recipes({"optimizer": "adafactor"}, devices=8)} == {"ddp", "pipeline"}
    assert {each.global_batch for each in recipes(devices=8)} == {16}


@pytest.mark.slow
def test_a_small_model_is_copied_and_its_plan_keeps_the_links(model_folder, tmp_path):
    options = JOB | {"loss": "plain", "attention": "eager", "link": "5GB/s"}
    plan = memfit.plan(model_folder(), "t4", devices=2, global_batch=4, **options)
    assert (plan.recipe.parallel, plan.recipe.batch, plan.global_batch) == ("ddp", 2, 4)
    plan.save(tmp_path / "plan.json")
    again = memfit.estimate(plan=tmp_path / "plan.json")
    assert (again.peak_device_bytes, again.step_seconds) == (
        plan.forecast.peak_device_bytes,
        plan.forecast.step_seconds,
    )
    assert memfit.estimate(plan, devices=4, batch=1).recipe.global_batch == 4
    with pytest.raises(memfit.InputError, match="for 2 devices and this run has 1, so its global batch would be 2"):
        memfit.training_arguments(plan, output_dir=tmp_path)
    assert not list(changes_to_learning(plan, {"per_device_train_batch_size": 4}))
    assert list(changes_to_learning(plan, {"per_device_train_batch_size": 1}))


@pytest.mark.slow
def test_without_a_count_the_fewest_devices_that_fit_are_found(model_folder):
    options = JOB | {"memory": "2.75GiB", "global_batch": 8}
    plan = memfit.plan(model_folder(**WIDE), "t4", **options)
    assert (plan.recipe.devices, plan.recipe.tensor_parallel, plan.forecast.verdict) == (2, 2, "fits")
    assert plan.global_batch == 8
    leanest = memfit.estimate(model_folder(**WIDE), "t4", memory="2.75GiB", seq=32, batch=1, devices=2, parallel="fsdp")
    assert leanest.verdict != "fits"
    with pytest.raises(memfit.InputError, match="memfit train"):
        memfit.training_arguments(plan)


@pytest.mark.slow
def test_experts_that_fit_on_a_few_devices_are_found_though_many_would_pad_them(model_folder):
    folder = model_folder(**EXPERTS)
    options = {"memory": "2.75GiB", "batch": 1, "precision": "bf16"}
    many = memfit.estimate(folder, "a10", seq=32, devices=256, parallel="fsdp", **options)
    assert not many.fits and any("--shard-group 8" in warning for warning in many.warnings)
    fixed = {"attention": "sdpa", "loss": "plain", "optimizer_impl": "fused", "sync_each_batch": True}
    plan = memfit.plan(folder, "a10", global_batch=256, keep_gathered=False, **JOB | options | fixed)
    assert 1 < plan.recipe.devices <= 8


def test_a_layout_for_one_device_gets_a_warning(model_folder):
    forecast = memfit.estimate(model_folder(), "t4", seq=8, parallel="fsdp")
    assert any("--devices" in warning for warning in forecast.warnings)


def test_a_trainers_kept_outputs_grow_with_the_devices_up_to_its_data():
    found = FoundJob(Job("model", eval_examples=16), {}, 8, (), held_out_examples=100)
    assert [found.on(devices).eval_examples for devices in (1, 4, 8)] == [16, 64, 100]


def test_a_step_in_backward_is_named_as_what_rules_out_more_devices():
    problem = Problem(None, Job("any"), None, {"step_in_backward": True})
    advice = on_fewest_devices(problem, Batches(8), Advice(Goal(8), ()), fastest=None)
    assert advice.notes == ("--step-in-backward keeps the job on one device. Leave it out to try more.",)
