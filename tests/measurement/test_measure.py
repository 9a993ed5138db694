"""`memfit measure`. The CPU is real. The GPUs are fakes of torch's functions, with those functions' signatures."""

import dataclasses
import inspect
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import psutil
import pytest
import torch
from measuring import cpu_peak_bytes, measure_job
from saved_run_checks import compare_job

import memfit
from memfit.api import measure
from memfit.api.request import Request
from memfit.cli.main import main
from memfit.core.errors import InputError, MemfitError
from memfit.core.hardware import card_as_device, this_cpu
from memfit.core.units import GIB, MIB
from memfit.estimation.estimator import forecast_job
from memfit.measurement import trials
from memfit.measurement.saved_runs import append_runs, read_runs, run_row, saved_device, saved_job
from memfit.measurement.steps import measure_trial
from memfit.models.sources import ModelSource
from memfit.process.worker import Worker, call_simulator
from memfit.training import meters
from memfit.training.devices import find_oom, probe
from memfit.training.step import TrainingStep

TINY = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 256}
COMMAND = ["measure", "gpt2", "--seq", "16", *(word for k, v in TINY.items() for word in ("--set", f"{k}={v}"))]
PHASES = ["load", "forward", "backward", "optimizer"]


@pytest.fixture(scope="module")
def tiny():
    return Request.read("gpt2", {"seq": 16, "batch": 2, "grad_accum": 2, "set": TINY})


@pytest.fixture(scope="module")
def on_cpu(tiny):
    return measure_job(tiny.source, measure.plan_trial(tiny, this_cpu()).predicted)


def run_json(capsys, *flags):
    status = main([*COMMAND, *flags, "--json"])
    return status, json.loads(capsys.readouterr().out)["results"]


class FakeGpu:
    """Its allocator holds 100 MiB, 1 GiB more in forward, and for a moment 2 GiB more in backward."""

    def __init__(self):
        self.now = self.peak = 100 * MIB
        self.reserved = 200 * MIB
        self.outside = 300 * MIB
        self.total = 15 * GIB
        self.retries = self.growth = 0
        self.largest_batch = 4
        self.synchronised = False

    def step(self, step, batches, on_phase):
        on_phase("forward")
        self.hold(100 * MIB + GIB)
        on_phase("backward")
        if step.recipe.batch > self.largest_batch:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.")
        self.hold(100 * MIB + 3 * GIB)
        self.hold(200 * MIB)
        on_phase("optimizer")
        self.hold(100 * MIB)
        self.reserved += self.growth

    def hold(self, size_bytes):
        self.now, self.peak = size_bytes, max(self.peak, size_bytes)
        self.reserved = max(self.reserved, size_bytes + 100 * MIB)
        self.synchronised = False

    def stats(self, *_):
        assert self.synchronised, "the clock was read before the device had finished"
        return {
            "allocated_bytes.all.current": self.now,
            "allocated_bytes.all.peak": self.peak,
            "reserved_bytes.all.current": self.reserved,
            "reserved_bytes.all.peak": self.reserved,
            "num_alloc_retries": self.retries,
        }


@pytest.fixture
def install(monkeypatch):
    """Gives a function that installs a fake GPU of some kind. Workers then run in this process, which has it."""

    def fake(owner, name, function):
        monkeypatch.setattr(owner, name, create_autospec(inspect.unwrap(getattr(owner, name)), side_effect=function))

    def install(kind):
        gpu, api = FakeGpu(), getattr(torch, kind)
        for other in (torch.cuda, torch.xpu, torch.mps):
            fake(other, "is_available", lambda other=other: other is api)
        fake(api, "device_count", lambda: 1 if kind == "mps" else 2)
        fake(api, "synchronize", lambda *_: setattr(gpu, "synchronised", True))
        fake(api, "empty_cache", lambda: None)
        fake(torch.accelerator if kind == "mps" else api, "memory_stats", gpu.stats)
        fake(
            torch.accelerator if kind == "mps" else api,
            "reset_peak_memory_stats",
            lambda _: setattr(gpu, "peak", gpu.now),
        )
        if kind == "mps":
            fake(api, "driver_allocated_memory", lambda: gpu.reserved + gpu.outside)
            fake(api, "recommended_max_memory", lambda: gpu.total)
            fake(torch.backends.mps, "get_name", lambda: "Apple M3")
        else:
            card = {"name": "Tesla T4", "major": 7, "minor": 5, "multi_processor_count": 40, "driver_version": "1.6"}
            fake(api, "set_device", lambda _: None)
            fake(api, "get_device_properties", lambda _: SimpleNamespace(**card, total_memory=gpu.total))
            fake(api, "mem_get_info", lambda _: (gpu.total - gpu.reserved - gpu.outside, gpu.total))
            fake(api.memory, "_record_memory_history", lambda *_, **__: None)
            fake(api.memory, "_dump_snapshot", lambda file: Path(file).write_text(str(gpu.now)))

        def run_here(source, trial, snapshot):
            gpu.now, gpu.peak, gpu.reserved = 100 * MIB, 100 * MIB, 200 * MIB
            return measure_trial(source, trial, snapshot)

        monkeypatch.setattr(meters.Meter, "torch_device", torch.device("cpu"))
        monkeypatch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)
        monkeypatch.setattr(TrainingStep, "__call__", lambda *arguments: gpu.step(*arguments))
        monkeypatch.setattr(measure, "find_hardware", lambda name, *_: probe(name))
        monkeypatch.setattr(measure, "run_trial", run_here)
        return gpu

    return install


def test_the_cpu_matches_its_forecast_in_every_phase(on_cpu):
    assert [phase.phase for phase in on_cpu.phases] == PHASES
    for real, predicted in zip(on_cpu.phases, on_cpu.predicted.phases, strict=True):
        assert real.allocated_bytes == pytest.approx(predicted.allocated_bytes, abs=1024)
        assert real.peak_allocated_bytes == pytest.approx(predicted.peak_allocated_bytes, abs=1024)
        assert real.seconds > 0
    assert abs(on_cpu.error) < 0.002


def test_the_cpu_peak_needs_no_forecast(tiny, on_cpu):
    assert cpu_peak_bytes(tiny.source, tiny.job, tiny.recipe) == on_cpu.peak_allocated_bytes


def test_the_verdict_is_the_measured_one(on_cpu):
    def verdict(spare_bytes):
        return dataclasses.replace(on_cpu, memory_bytes=on_cpu.peak_device_bytes + spare_bytes, margin_bytes=10).verdict

    assert [verdict(-1), verdict(9), verdict(10)] == ["does-not-fit", "tight", "fits"]


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_a_gpu_is_found_and_read_after_each_phase(install, kind):
    install(kind)
    result = memfit.measure("gpt2", batch=2, seq=16, set=TINY)
    assert result.hardware.torch_name == f"{kind}:0"
    assert [
        (one.phase, one.peak_allocated_bytes // MIB, one.allocated_bytes // MIB, one.driver_bytes // MIB)
        for one in result.phases
    ] == [
        ("load", 100, 100, 500),
        ("forward", 1124, 1124, 3572),
        ("backward", 3172, 200, 3572),
        ("optimizer", 200, 100, 3572),
    ]
    peaks = result.peak_allocated_bytes, result.peak_reserved_bytes, result.peak_device_bytes
    assert peaks == (3172 * MIB, 3272 * MIB, 3572 * MIB)
    assert result.verdict == "fits"
    if kind == "cuda":
        assert (result.predicted.device.name, result.predicted.device.memory_bytes) == ("t4", 15 * GIB)
    else:
        assert result.predicted is None and result.error is None


def test_a_device_without_rules_says_that_nothing_is_predicted(install, capsys):
    install("mps")
    assert main([*COMMAND, "--batch", "2"]) == 0
    report = capsys.readouterr().out
    assert "Nothing is predicted on mps" in report and "3,172.00" in report and "--attention sdpa" in report


def test_a_sweep_goes_on_after_running_out_of_memory(install, capsys, tmp_path):
    install("cuda")
    files = "--snapshot", str(tmp_path / "memory.pickle"), "--save-run", str(tmp_path / "runs.json")
    status, (large, small) = run_json(capsys, "--device", "cuda:1", "--batch", "8,2", *files)
    assert (status, large["verdict"], large["error"], small["verdict"]) == (0, "does-not-fit", None, "fits")
    assert (large["failure"]["cause"], large["failure"]["phase"], large["steps"]) == ("out-of-memory", "backward", 0)
    assert [phase["phase"] for phase in large["phases"]] == ["load", "forward"]
    assert small["peak_allocated_bytes"] == 3172 * MIB != small["predicted"]["peak_allocated_bytes"]
    torch.cuda.set_device.assert_called_with(1)
    assert (tmp_path / "memory-batch8.pickle").read_text() == str(1124 * MIB)
    assert small["snapshot"] == str(tmp_path / "memory-batch2.pickle")
    assert [row["measured"].get("out_of_memory") for row in read_runs(tmp_path / "runs.json")] == [True, None]


def test_a_false_fit_is_called_a_bug(install, capsys):
    install("cuda")
    assert main([*COMMAND, "--batch", "8"]) == 1
    assert "Batch 8 was predicted to fit, and did not." in capsys.readouterr().out


def test_retries_are_tight_and_a_growing_cache_is_followed(install):
    gpu = install("xpu")
    gpu.retries, gpu.growth = 1, 2 * MIB
    result = memfit.measure("gpt2", batch=2, seq=16, set=TINY)
    assert (result.verdict, result.steps) == ("tight", 10)
    assert "still grew" in result.warnings[-1]


def test_rocm_answers_as_cuda(install, monkeypatch):
    install("cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert (probe("cuda").modelled_as.backend, probe("cuda").runtime) == ("rocm", "ROCm 7.0")


@pytest.mark.parametrize(
    ("title", "capability", "multiprocessors", "gib", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 79.2, "a100-80gb"),
        ("NVIDIA A100-PCIE-40GB", (8, 0), 108, 39.4, "a100-40gb"),
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 79.1, "h100-80gb"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", (8, 0), 14, 4.75, "custom"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 76, 15.7, "custom"),
    ],
)
def test_a_card_keeps_its_own_figures(title, capability, multiprocessors, gib, name):
    device = card_as_device(title, "cuda", capability, multiprocessors, int(gib * GIB), 2 * GIB)
    assert (device.name, device.capability, device.multiprocessors) == (name, capability, multiprocessors)
    assert device.usable_bytes == int(gib * GIB) - 2 * GIB


def test_an_unusable_gpu_gets_a_plain_message(install):
    gpu = install("cuda")
    with pytest.raises(InputError, match="finds no mps device"):
        probe("mps")
    with pytest.raises(InputError, match=r"no cuda:2\. This machine has cuda:0, cuda:1"):
        probe("cuda:2")
    gpu.outside = 14 * GIB
    with pytest.raises(MemfitError, match=r"is busy: 14\.20 GiB of 15\.00 GiB"):
        probe("cuda")
    for text, said in (("is/are busy or unavailable", "is busy"), ("no kernel image is available", "cannot run torch")):
        torch.cuda.synchronize.side_effect = RuntimeError(f"CUDA error: {text}")
        with pytest.raises(MemfitError, match=said):
            probe("cuda")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--device", "t4"], "memfit estimate MODEL --device t4"),
        (["--device", "npu"], "measure runs on cpu, cuda"),
        (["--device", "cpu", "--snapshot", "memory.pickle"], "not on cpu"),
        (["--save-run", "missing/runs.json"], "no folder"),
        (["--save-run", "notes.json"], "not a list of runs"),
        (["--save-run", "runs.json", "--snapshot", "runs.json"], "Give each its own"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(flags, said, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.json").write_text("[1]")
    assert main([*COMMAND, *flags]) == 2
    assert said in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"notes.json": "[1]"}


def test_only_exhaustion_is_taken_for_it():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert find_oom(refusal.value)[0] == "out-of-ram"
    assert find_oom(RuntimeError("MPS backend out of memory (MPS allocated: 9 GiB"))[0] == "out-of-memory"
    assert find_oom(RuntimeError("shapes cannot be multiplied")) is None


def test_only_the_recipe_sets_up_the_workers_allocator(on_cpu, tiny, monkeypatch):
    seen = {}

    class Spy(Worker):
        def call(self, function, *arguments):
            for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
                seen[name] = super().call(os.getenv, name)

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    monkeypatch.setattr(trials, "Worker", Spy)
    recipe = dataclasses.replace(on_cpu.recipe, alloc_conf="expandable_segments:True")
    trials.run_trial(tiny.source, dataclasses.replace(on_cpu, recipe=recipe))
    assert seen == {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "PYTORCH_CUDA_ALLOC_CONF": None}


def test_a_killed_worker_and_a_job_beyond_the_ram_end_only_their_own_size(monkeypatch, capsys):
    class Doomed(Worker):
        def call(self, function, *arguments):
            return super().call(signal.raise_signal, signal.SIGKILL)

    monkeypatch.setattr(trials, "Worker", Doomed)
    short_of_ram = SimpleNamespace(available=20 * MIB, total=psutil.virtual_memory().total)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: short_of_ram)
    status, results = run_json(capsys, "--device", "cpu", "--batch", "1,1024")
    assert status == 1
    assert [(one["failure"]["cause"], one["fits"], one["peak_allocated_bytes"]) for one in results] == [
        ("out-of-ram", False, None),
        ("not-run", False, None),
    ]


def test_a_saved_run_can_be_predicted_again(on_cpu, tiny, tmp_path):
    file, earlier = tmp_path / "runs.json", '[ {"id": "théirs",\n   "measured": {}}'
    file.write_text(earlier + " ]\n", encoding="utf-8")
    for _ in range(2):
        append_runs(file, [run_row(on_cpu, tiny.source.fields)])
    assert file.read_text(encoding="utf-8").startswith(earlier) and list(tmp_path.iterdir()) == [file]
    _, row, other = read_runs(file)
    assert row["format"] == 1 and row["id"] != other["id"]

    config, job, recipe = saved_job(row)
    again = call_simulator(forecast_job, ModelSource(config), job, recipe, saved_device(row))
    assert again.peak_allocated_bytes == on_cpu.predicted.peak_allocated_bytes
    assert not compare_job(row, again).problems
    assert "predicted to fit" in compare_job(row | {"measured": {"out_of_memory": True}}, again).problems[0]
    with pytest.raises(InputError, match="format 2"):
        saved_job(row | {"format": 2})


def test_a_saved_run_names_no_path_and_runs_no_code(on_cpu, tmp_path):
    job = dataclasses.replace(on_cpu.job, model=str(tmp_path), trust_remote_code=True)
    row = run_row(dataclasses.replace(on_cpu, job=job), {"model_type": "gpt2", "_name_or_path": str(tmp_path)})
    assert str(tmp_path.parent) not in json.dumps(row)
    assert not saved_job(row).job.trust_remote_code


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
@pytest.mark.slow
def test_ctrl_c_prints_the_finished_sizes_and_leaves_no_process(tmp_path):
    program = "import sys, memfit.cli.main as m; status = m.main(); sys.exit(9 if 'torch' in sys.modules else status)"
    program = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {program}"
    runs = tmp_path / "runs.json"
    flags = "--device", "cpu", "--batch", "1,2", "--json", "--save-run", str(runs)
    with subprocess.Popen([sys.executable, "-c", program, *COMMAND, *flags], stdout=subprocess.PIPE) as command:
        parent = psutil.Process(command.pid)
        while command.poll() is None and not (runs.exists() and len(parent.children()) == 2):
            time.sleep(0.05)
        children = parent.children(recursive=True)
        command.send_signal(signal.SIGINT)
        output, _ = command.communicate(timeout=30)
    (result,) = json.loads(output)["results"]
    assert (command.returncode, result["batch"], result["verdict"]) == (130, 1, "fits")
    assert abs(result["error"]) < 0.01
    assert not any(child.is_running() for child in children)
