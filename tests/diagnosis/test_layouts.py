"""Failures under ZeRO and on a mesh: what the log tells of the layout, and fixes in other layouts."""

from dataclasses import replace

import pytest
from memory_errors import message, predicted_message, traceback

import memfit
from memfit.core.packages import DEEPSPEED
from memfit.diagnosis.reproducing import fixing
from memfit.reports.render import plain_text

PRINTED = """  gradient_accumulation_steps .. 4
  train_micro_batch_size_per_gpu  2
  world_size ................... 8
  zero_config .................. stage=3 offload_param=None offload_optimizer=DeepSpeedZeroOffloadOptimizerConfig(device='cpu', nvme_path=None)
  zero_optimization_stage ...... 3
"""  # noqa: E501
JSON = '"zero_optimization": {\n "stage": 2,\n "offload_optimizer": {\n "device": "none"}}\n'
YAML = "  offload_optimizer_device: cpu\n  offload_param_device: cpu\n  zero_stage: 3\n"


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (PRINTED, {"parallel": "zero3", "offload": ("optimizer",), "devices": 8, "batch": 2, "grad_accum": 4}),
        (JSON, {"parallel": "zero2"}),
        (YAML, {"parallel": "zero3", "offload": ("optimizer", "parameters")}),
        (traceback("deepspeed/runtime/zero/stage3.py step x"), {"parallel": "zero3", "deepspeed": True}),
    ],
)
def test_the_stage_and_offloads_are_read_from_the_log(text, settings):
    assert memfit.explain(text + message()).settings == settings


@pytest.mark.slow
@pytest.mark.skipif(not DEEPSPEED["zero1"].is_installed, reason="needs deepspeed")
def test_an_oom_under_zero_is_reproduced_and_a_fix_is_spelled_for_deepspeed(model_folder):
    folder = model_folder(hidden_size=2048, intermediate_size=16384)
    job = {"memory": "3GiB", "precision": "amp-bf16", "seq": 64, "batch": 1, "devices": 4}
    failed = memfit.estimate(folder, "a10", parallel="zero1", **job)
    log = f"ZeRO stage 1 optimizer\n[rank{failed.worst_rank}]: {predicted_message(failed)}"
    diagnosis = memfit.explain(log, folder, "a10", fixes=False, quiet=True, **job)
    assert diagnosis.reproduction.matches[0].is_exact
    fix = replace(failed, verdict="fits", recipe=replace(failed.recipe, parallel="zero3", offload="optimizer"))
    text = plain_text(replace(diagnosis, results=(fix,)))
    assert '{"stage": 3, "offload_optimizer": {"device": "cpu"}}' in text and "memfit train" not in text


@pytest.mark.slow
def test_weights_too_large_for_a_mesh_get_a_fix_in_another_layout(model_folder, monkeypatch):
    monkeypatch.setattr(fixing, "_LIBRARIES_FOR", {})  # They would need a second worker.
    folder = model_folder(hidden_size=2048, intermediate_size=16384)
    job = {"memory": "3GiB", "precision": "amp-fp16", "batch": 1, "devices": 4, "context_parallel": 2}
    log = predicted_message(memfit.estimate(folder, "t4", seq=64, **job))
    diagnosis = memfit.explain(log, folder, "t4", quiet=True, seq=64, **job)
    assert diagnosis.reproduction.matches[0].is_exact and diagnosis.results
    assert all(fix.fits and fix.recipe.global_batch == 2 and fix.recipe.devices == 4 for fix in diagnosis.results)
    assert any(fix.recipe.parallel == "fsdp" or fix.recipe.tensor_parallel for fix in diagnosis.results)
