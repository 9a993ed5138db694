"""Savers on the simulated device."""

import dataclasses
import json

import pytest
import torch
from measuring import cpu_peak_bytes
from slow_cases import slow
from small_configs import small_case

import memfit
from memfit.cli.main import main
from memfit.core.catalogue import find_device
from memfit.core.units import GIB
from memfit.estimation.estimator import forecast_job, simulating
from memfit.savers.internals import tree_map_only

pytestmark = pytest.mark.simulates

EACH = {
    "chunked": {"loss": "chunked"},
    "tiling": {"tile_tokens": 100},
    "lean-dropout": {"lean_dropout": True},
    "some-blocks": {"checkpoint_blocks": "0"},
    "selective": {"checkpoint_mode": "selective"},
    "offload": {"offload": "activations,optimizer"},
    "step-in-backward": {"step_in_backward": True},
}
ALL = {option: value for name in EACH.keys() - {"some-blocks"} for option, value in EACH[name].items()}
LED = {"global_tokens": 3, "set": {"max_encoder_position_embeddings": 128, "max_decoder_position_embeddings": 32}}


def check(model_type, savers, **job):
    case = small_case(model_type, max_grad_norm=0, **job)
    recipe = dataclasses.replace(case.recipe, **savers)
    predicted_bytes = forecast_job(case.source, case.job, recipe, find_device("cpu")).peak_allocated_bytes
    measured_bytes = cpu_peak_bytes(case.source, case.job, recipe)
    assert predicted_bytes == pytest.approx(measured_bytes, rel=0.01)
    return measured_bytes


@pytest.mark.parametrize("model_type", ["llama", *slow("bert")])
@pytest.mark.parametrize("saver", EACH)
def test_each_saver_is_within_a_percent_of_the_cpu(model_type, saver):
    check(model_type, EACH[saver])


@pytest.mark.parametrize("savers", [{"attention": "windowed"}, {"attention": "dense"}, ALL | {"attention": "windowed"}])
@pytest.mark.parametrize("model_type", ["longformer", *slow("led")])
def test_windowed_attention_is_within_a_percent_of_the_cpu(model_type, savers):
    check(model_type, savers, **LED if model_type == "led" else {"global_tokens": 3})


@pytest.mark.parametrize(
    "job",
    [{}, *slow({"precision": "amp-bf16"}, {"lora": 4, "precision": "bf16"}, {"lora": 4, "quantize": "nf4"})],
    ids=str,
)
def test_all_together_are_within_a_percent_of_the_cpu(job):
    check("llama", ALL, **job)


def test_where_gradients_make_the_peak_a_step_in_backward_is_predicted_too():
    assert check("llama", EACH["step-in-backward"], seq=4) < 0.9 * check("llama", {}, seq=4)


@pytest.mark.parametrize("optimizer", ["adamw", *slow("adamw-8bit")])
def test_offload_moves_memory_from_the_card_to_the_host(optimizer):
    job = {"batch": 3, "seq": 1024, "optimizer": optimizer, "checkpointing": True, "set": {"n_layer": 4}}
    plain = memfit.estimate("gpt2", "t4", **job)
    activations = memfit.estimate("gpt2", "t4", offload="activations", **job)
    state = memfit.estimate("gpt2", "t4", offload="optimizer", resume=True, **job)
    input_bytes = 3 * 1024 * 768 * 4
    assert plain.peak_allocated_bytes - activations.peak_allocated_bytes == pytest.approx(4 * input_bytes, rel=0.05)
    assert activations.host_bytes_by_stage["offload"] == 4 * 2**24  # 9 MiB each, pinned as 16.
    state_bytes = plain.bytes_by_kind["optimizer_state"]
    assert plain.peak_allocated_bytes - state.peak_allocated_bytes == pytest.approx(state_bytes, rel=0.03)
    assert 1.2 * state_bytes < state.host_bytes_by_stage["offload"] < 2 * state_bytes
    assert state.peak_host_bytes > state.host_bytes_by_stage["offload"]
    assert not [text for text in activations.assumptions + state.assumptions if "A value read" in text]


def test_too_little_host_memory_for_offload_does_not_fit():
    job = {"batch": 1, "set": {"n_layer": 2}, "host_memory": GIB // 2, "margin": "5%"}
    assert memfit.estimate("gpt2", "t4", **job).fits
    assert not memfit.estimate("gpt2", "t4", offload="optimizer", **job).fits


@pytest.mark.slow
@pytest.mark.parametrize("seq", [6144, 16384])
def test_led_large_fits_a_p100(seq):
    job = {"batch": 2, "seq": seq, "target_seq": 1024, "precision": "amp-fp16", "global_tokens": 1}
    forecast = memfit.estimate("led-large", "p100", attention="windowed", loss="chunked", checkpointing=True, **job)
    assert forecast.verdict == "fits"


def test_the_flags_reach_the_job_and_the_recipe(model_folder, capsys):
    flags = "--loss chunked --tile-tokens 64 --checkpoint-blocks 0 --checkpoint-mode selective --offload optimizer"
    assert main(["estimate", model_folder(), "--device", "t4", "--json", *flags.split()]) == 0
    recipe = json.loads(capsys.readouterr().out)["results"][0]["recipe"]
    assert recipe["tiling"] and recipe["checkpointing"]
    assert (recipe["loss"], recipe["checkpoint_blocks"], recipe["offload"]) == ("chunked", "0", ["optimizer"])


def test_what_changes_the_result_is_kept_in_the_job():
    job = {"batch": 1, "set": {"num_hidden_layers": 2}}
    assert memfit.estimate("longformer-base", "t4", attention="dense", **job).job.dense_attention
    dilated = memfit.estimate("longformer-base", "t4", dilation="1,2", **job)
    assert (dilated.job.dilation, dilated.recipe.attention) == ((1, 2), "windowed")


@pytest.mark.slow
def test_tiling_drops_the_adapters_copies_and_keeps_no_16_bit_weights(model_folder):
    options = {"seq": 1024, "batch": 4, "precision": "bf16", "lora": 8, "lora_targets": "all-linear", "tiling": True}
    forecast = memfit.estimate(model_folder(), "a10", quantize="nf4", no_upcast=True, **options)
    assert not any("_cast_input_dtype" in each.line and "self_attn" in each.module for each in forecast.largest_tensors)
    untiled = memfit.estimate(model_folder(), "a10", quantize="nf4", no_upcast=True, **options | {"tiling": False})
    assert forecast.phases[0].allocated_bytes == untiled.phases[0].allocated_bytes


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "adamw-8bit"])
def test_offloaded_state_that_is_loaded_never_gathers_on_the_card(optimizer):
    case = small_case("llama", optimizer=optimizer, set={"hidden_size": 256, "num_hidden_layers": 8})
    recipe = dataclasses.replace(case.recipe, offload=("optimizer",))
    with simulating(case.source, case.job, recipe, find_device("t4")) as run:
        run.train()
        saved, made = run.step.optimizer.state_dict(), run.workload.training_step(run.step.device).optimizer
        made.load_state_dict(tree_map_only(torch.Tensor, torch.Tensor.cpu, saved))
        for _ in range(2):  # After loading, and after bitsandbytes' first step.
            tensors = [each for state in made.state.values() for each in state.values() if torch.is_tensor(each)]
            assert len(made.state) == len(run.step.parameters)
            assert all(tensor.is_cpu for tensor in tensors if tensor.nbytes >= 4096)
            run.step.parameters[1].grad = torch.empty_like(run.step.parameters[1])
            made.step()


@pytest.mark.parametrize("savers", [{}, {"checkpointing": True}], ids=str)
def test_cudnn_is_kept_out_of_forward_backward_and_evaluation_only_on_request(savers):
    case = small_case("llama", precision="bf16", eval_batch=2)

    def kernels(**changes):
        recipe = dataclasses.replace(case.recipe, attention="sdpa", **savers, **changes)
        return forecast_job(case.source, case.job, recipe, find_device("h100-80gb")).attention_kernels

    assert kernels(no_cudnn_attention=True) == ("efficient",)
    assert kernels() == ("cudnn",)


def test_the_loss_scale_is_on_the_host_with_fsdps_offloaded_gradients():
    case = small_case("llama", precision="amp-fp16")
    recipe = dataclasses.replace(case.recipe, devices=2, parallel="fsdp", offload=("optimizer",))
    with simulating(case.source, case.job, recipe, find_device("t4")) as run:
        run.train()
        assert run.step.scaler.is_enabled() and run.step.scaler._scale.is_cpu
