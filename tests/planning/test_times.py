"""The time model's arithmetic. Its accuracy is measured by `python -m benchmarks planning`."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

import memfit
from memfit import Job, Recipe
from memfit.core.calibration import calibration_file
from memfit.core.catalogue import find_device
from memfit.estimation.estimator import simulate_job
from memfit.estimation.timing import launching_seconds
from memfit.models.sources import find_model
from memfit.process.worker import call_simulator


def kernels(folder, device, recipe, **options):
    arguments = find_model(folder), Job(folder, seq=64, **options), recipe, find_device(device)
    trace = call_simulator(simulate_job, *arguments).trace
    return [kernel for section in trace.sections for kernel in section.kernels]


def test_matmuls_count_as_pytorchs_own_counter_does(llama):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama), attn_implementation="eager")
    ids = torch.zeros(2, 64, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    ours = sum(each.work for each in kernels(llama, "cpu", Recipe(2, attention="eager")) if each.family == "product")
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.001)


def test_only_selectively_checkpointed_blocks_pay_for_their_dispatch_mode(llama):
    def intercepted(**options):
        return sum(each.is_intercepted for each in kernels(llama, "cpu", Recipe(1, **options)))

    one, three = (intercepted(checkpoint_mode="selective", checkpoint_blocks=blocks) for blocks in ("1", "1-3"))
    assert intercepted(checkpointing=True) == 0 and three == 3 * one > 0


def test_a_short_loop_is_cheaper_to_launch_on_the_cpu_alone(llama):
    def launches(found, device):
        speed = find_device(device).speed
        return launching_seconds(found, speed) / speed.launch_seconds / len(found)

    model = kernels(llama, "cpu", Recipe(1))[:150]
    loop = model[40:50] * 30
    assert launches(loop, "cpu") < 0.4 and launches(model, "cpu") > 0.9
    assert launches(loop, "t4") == pytest.approx(1)


def test_offloaded_state_crosses_the_link_both_ways(llama):
    found = kernels(llama, "t4", Recipe(1, offload="optimizer"))
    out, back = (sum(each.size_bytes for each in found if each.family == way) for way in ("to-host", "to-device"))
    state_bytes = 8 * memfit.estimate(llama, "t4").model.parameters
    assert out == pytest.approx(back, rel=0.01) and 0.5 * state_bytes < out < 1.01 * state_bytes


@pytest.mark.slow
def test_times_follow_the_work():
    def seconds(device="a100-80gb", **options):
        return memfit.estimate(
            "llama-3.2-1b", device, **{"batch": 4, "seq": 2048, "precision": "bf16"} | options
        ).step_seconds

    plain = seconds()
    assert seconds(grad_accum=16) == pytest.approx(16 * plain, rel=0.05)
    assert 1.1 * plain < seconds(checkpointing=True) < 1.4 * plain
    assert seconds("h100-80gb") < 0.7 * plain
    peak_share = 6 * 1.24e9 * 4 * 2048 / plain / 312e12
    assert 0.3 < peak_share < 0.6


@pytest.mark.slow
def test_a_calibration_is_stored_and_then_used(run, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMFIT_CACHE", str(tmp_path))
    assert "default rates" in memfit.estimate(llama, "cpu").device.speed.basis
    status, out, _ = run("calibrate", "--device", "cpu", "--json")
    stored = json.loads(Path(json.loads(out)["file"]).read_text())
    assert status == 0 and stored["format"] == 1
    assert vars(memfit.estimate(llama, "cpu").device.speed) == stored["speed"]
    assert "Times are predicted from a calibration of" in run("estimate", llama, "--device", "cpu")[1]


def test_a_calibration_of_format_1_opens_and_a_damaged_one_is_reported(run, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMFIT_CACHE", str(tmp_path))
    file, text = calibration_file(find_device("cpu")), (Path(__file__).parent / "calibration-format-1.json").read_text()
    file.parent.mkdir()
    file.write_text(text)
    assert vars(find_device("cpu").speed) == json.loads(text)["speed"]
    assert "Times are predicted from a calibration of" in run("estimate", model_folder(), "--device", "cpu")[1]
    for damaged, reason in ((text[:99], "not valid JSON"), (text.replace('"adam": ', '"adam": -'), "above zero")):
        file.write_text(damaged)
        assert "default rates" in find_device("cpu").speed.basis and reason in find_device("cpu").speed.basis
