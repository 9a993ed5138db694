import dataclasses
import os
import signal
import subprocess
import sys
from itertools import accumulate

import pytest
import torch
import transformers
from simulating import SIM, on, real_changes

import memfit
from memfit.core.units import GIB, MIB
from memfit.estimation.forecast import shortfall
from memfit.process import worker

pytestmark = pytest.mark.simulates

GPT2 = {"batch": 4, "seq": 1024, "set": "n_layer=2"}


@pytest.fixture(scope="module")
def forecast():
    return memfit.estimate("gpt2", "t4", **GPT2)


def test_kinds_and_modules_add_up_to_the_peaks(forecast):
    assert sum(forecast.bytes_by_kind.values()) == forecast.peak_device_bytes
    assert sum(forecast.bytes_by_module.values()) == forecast.peak_allocated_bytes
    assert max(point.allocated_bytes for point in forecast.timeline) == forecast.peak_allocated_bytes
    assert [phase.phase for phase in forecast.phases] == ["load", "forward", "backward", "optimizer"]


def test_kinds_are_what_they_say(forecast):
    weight_bytes = 4 * forecast.model.parameters
    assert weight_bytes <= forecast.bytes_by_kind["weights"] == forecast.phases[0].allocated_bytes
    assert forecast.bytes_by_kind["optimizer_state"] == pytest.approx(2 * weight_bytes, rel=0.01)
    assert forecast.bytes_by_kind["logits"] == pytest.approx(3 * 4 * 1024 * 50257 * 4, rel=0.01)
    assert forecast.largest_tensors[0].kind == "logits"
    assert (forecast.peak_site.phase, forecast.peak_site.line[:13]) == ("backward", "loss_utils.py")


def test_a_peak_in_the_optimizer_holds_every_gradient():
    forecast = memfit.estimate("gpt2", "t4", batch=1, seq=8, set="n_layer=6", optimizer_impl="foreach")
    assert forecast.peak_site.phase == "optimizer"
    assert forecast.bytes_by_kind["gradients"] == pytest.approx(4 * forecast.model.parameters, rel=0.02)


def test_the_verdict_turns_at_the_cards_memory(forecast):
    def verdict(memory_bytes):
        return memfit.estimate("gpt2", "t4", memory=memory_bytes, **GPT2).verdict

    assert verdict(forecast.peak_device_bytes + GIB) == "fits"
    assert verdict(forecast.peak_device_bytes) == "tight"
    assert verdict(forecast.peak_allocated_bytes + forecast.device.context_bytes - 2 * MIB) == "does-not-fit"


@pytest.mark.slow
def test_a_setting_that_alone_makes_it_fit_is_named_and_does():
    job = {"batch": 2, "seq": 1024, "attention": "eager", "precision": "fp16", "lora": 8, "checkpointing": True}
    job["set"] = "num_hidden_layers=6"
    roomy = memfit.estimate("tinyllama-1.1b", "t4", **job)
    memory = roomy.peak_allocated_bytes + roomy.device.context_bytes + 150 * MIB
    fragmented = memfit.estimate("tinyllama-1.1b", "t4", memory=memory, **job)
    assert (fragmented.verdict, fragmented.better_alloc_conf) == ("does-not-fit", "expandable_segments:True")
    assert memfit.estimate(
        "tinyllama-1.1b", "t4", memory=memory, alloc_conf="expandable_segments:True", **job
    ).is_worth_trying


def test_no_setting_is_tried_that_pytorch_would_refuse_beside_the_users(model_folder):
    job = {"memory": "600MiB", "batch": 1, "seq": 64, "alloc_conf": "large_segment_size_mb:256"}
    assert memfit.estimate(model_folder(), "t4", **job).verdict != "fits"


def test_a_tight_forecast_is_worse_than_one_that_fits_with_less_room(forecast):
    retried = dataclasses.replace(forecast, verdict="tight", headroom_bytes=forecast.headroom_bytes + MIB)
    fuller = dataclasses.replace(forecast, headroom_bytes=forecast.headroom_bytes - MIB)
    assert sorted([retried, fuller, forecast], key=shortfall) == [forecast, fuller, retried]


def test_the_memory_fraction_limits_the_job():
    limited = memfit.estimate("gpt2", "t4", alloc_conf="per_process_memory_fraction:0.1", **GPT2)
    assert limited.verdict == "does-not-fit" and limited.headroom_bytes < 0


def test_global_tokens_take_their_branch_and_the_default_is_stated():
    job = {"batch": 1, "seq": 4096, "set": "num_hidden_layers=2"}
    without = memfit.estimate("longformer-base", "t4", **job)
    with_global = memfit.estimate("longformer-base", "t4", global_tokens=1, **job)
    assert (1, 4096, 12, 513) in [group.shape for group in without.largest_tensors]
    assert (1, 4096, 12, 514) in [group.shape for group in with_global.largest_tensors]
    assert any("no token is global" in text for text in without.assumptions)
    assert not any("taken as False" in text for text in without.assumptions + with_global.assumptions)


def test_emulated_bf16_is_predicted_as_it_runs_with_a_warning():
    forecast = memfit.estimate("gpt2", "t4", precision="bf16", **GPT2)
    assert forecast.attention_kernels == ("math",)
    assert "emulates bf16" in forecast.warnings[0]


def test_layerdrop_skips_nothing():
    job = {"batch": 1, "seq": 64, "task": "seq2seq"}
    dropping = memfit.estimate("bart-base", "t4", set="encoder_layerdrop=0.9", **job)
    assert dropping.peak_allocated_bytes == memfit.estimate("bart-base", "t4", **job).peak_allocated_bytes
    assert any("LayerDrop" in text for text in dropping.assumptions)


def test_resuming_starts_with_the_optimizers_state(forecast):
    resumed = memfit.estimate("gpt2", "t4", resume=True, **GPT2)
    assert resumed.phases[0].allocated_bytes == pytest.approx(3 * forecast.phases[0].allocated_bytes, rel=0.01)


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_runs_to_its_last_token(model_folder, beams):
    folder = model_folder(num_hidden_layers=2, head_dim=768)
    forecast = memfit.estimate(folder, "t4", batch=1, seq=2, eval_batch=64, eval_generate=10, eval_beams=beams)
    assert forecast.peak_site.phase == "evaluation"
    assert (64 * beams, 2, 11, 768) in [group.shape for group in forecast.largest_tensors]  # The cached keys.
    assert not any("depends on the weights" in text for text in forecast.assumptions)


def test_host_memory_is_a_second_budget(forecast):
    def verdict(spare_bytes, **options):
        return memfit.estimate(
            "gpt2", "t4", host_memory=forecast.peak_host_bytes + spare_bytes, **GPT2 | options
        ).verdict

    assert [verdict(-1), verdict(0), verdict(2**30)] == ["does-not-fit", "tight", "fits"]  # Python needs room too.
    assert (verdict(0, margin=0), verdict(0, resume=True)) == ("fits", "does-not-fit")


def test_a_batch_that_would_not_fit_without_its_mask_is_a_warning(model_folder):
    job = {"batch": 1, "seq": 16384, "extend_positions": True, "precision": "fp16"}
    unpadded = memfit.estimate(model_folder(), "t4", padding="none", **job)
    padded = memfit.estimate(model_folder(), "t4", padding="padded", **job)
    assert padded.fits
    assert any("which does not fit" in text for text in padded.warnings) == (not unpadded.fits)
    assert unpadded.fits == (torch.__version__ >= "2.14")  # Its efficient kernel takes grouped heads.


@pytest.mark.parametrize(
    ("fields", "options", "said"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, {}, "sized as a LlamaForCausalLM"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, {}, "code of its own"),
        ({"num_beams": 3}, {"eval_generate": 2}, "--eval-beams was given, so it is 3"),
        ({"model_type": "gpt2"}, {}, "No --seq"),
    ],
)
def test_what_memfit_fills_in_is_said(model_folder, fields, options, said):
    forecast = memfit.estimate(model_folder(**fields), "t4", **options)
    assert any(
        said in text for text in (*forecast.warnings, *forecast.assumptions, *(each.text for each in forecast.findings))
    )


def test_sizes_missing_from_a_config_are_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "num_hidden_layers": 1, "n_head": 4}')
    assert "defaults: n_embd=768, vocab_size=50257." in " ".join(memfit.estimate(tmp_path, "t4").assumptions)


def test_checkpointing_that_a_config_switches_on_shows_in_the_recipe(model_folder):
    assert memfit.estimate(model_folder(gradient_checkpointing=True), "t4").recipe.checkpointing


@pytest.mark.parametrize("task", ["question-answering", "sequence-classification", "masked-lm"])
def test_adapters_on_every_linear_layer_leave_the_head_alone(task):
    forecast = memfit.estimate("longformer-base", "t4", task=task, lora=4, batch=1, set="num_hidden_layers=1")
    assert forecast.job.lora_targets == ("all-linear",)
    assert forecast.model.trainable_parameters < forecast.model.parameters / 20


def test_saving_takes_the_host_memory_that_transformers_takes(model_folder, tmp_path):
    predicted = memfit.estimate(model_folder(), "t4").host_bytes_by_stage["save"]
    config = transformers.AutoConfig.from_pretrained(model_folder())
    with on("t4"):
        with torch.device(SIM):
            model = transformers.AutoModelForCausalLM.from_config(config)
        with real_changes() as host:
            model.save_pretrained(tmp_path / "saved")
    assert predicted == pytest.approx(max(accumulate(host)), rel=0.01)


def test_remote_code_runs_only_when_trusted(model_folder, tmp_path):
    (tmp_path / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class CustomConfig(LlamaConfig):\n    model_type = 'custom'\n"
        "class CustomModel(LlamaForCausalLM):\n    config_class = CustomConfig\n"
    )
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    folder = model_folder(model_type="custom", auto_map=auto_map)
    with pytest.raises(memfit.InputError, match="--trust-remote-code"):
        memfit.estimate(folder, "t4")
    assert memfit.estimate(folder, "t4", trust_remote_code=True).model.architecture == "CustomModel"


@pytest.mark.slow
def test_a_worker_that_dies_is_reported_and_replaced(model_folder):
    with pytest.raises(memfit.WorkerError, match=r"SIGKILL.*RAM"):
        worker.call_simulator(os.kill, worker.call_simulator(os.getpid), signal.SIGKILL)
    assert [f.batch for f in memfit.estimate(model_folder(), "t4", batch=[1, 2])] == [1, 2]


@pytest.mark.slow
def test_the_caller_never_imports_torch(model_folder):
    code = f"import memfit, sys; memfit.estimate({model_folder()!r}, 't4'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=os.environ).returncode == 0
