"""memfit beside PyTorch's MemTracker on the same job, and memfit's own time and RAM as jobs grow. Linux only."""

import gc
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from training_turns import peak_resident_bytes

from benchmarks.running import Lines, Options, mib, table, target
from memfit.core.units import GIB
from memfit.process.worker import NO_GPU, Worker

_GROWTH = [
    ("llama-3.1-8b", 1, 4096),
    ("llama-3.1-8b", 64, 4096),
    ("llama-3.1-8b", 1, 128_000),
    ("llama-3.1-70b", 1, 4096),
    ("led-large", 8, 16_384),
]


class _Cost(NamedTuple):
    process_seconds: float
    work_seconds: float
    """After imports."""
    ram_bytes: int


def run(options: Options) -> Lines:
    jobs = [("llama-3.2-1b", 1, 64)] if options.quick else _GROWTH
    costs = {job: _in_a_process(_simulate, *job) for job in jobs}
    rows = ((*job, f"{cost.work_seconds:.1f}", mib(cost.ram_bytes)) for job, cost in costs.items())
    yield from table("As jobs grow", "model | batch | sequence length | seconds after imports | RAM, MiB", rows)
    ours, whole_seconds, peer = costs[jobs[0]], _command_seconds(*jobs[0]), _in_a_process(_track, *jobs[0])
    pairs = {"after imports": (ours.work_seconds, peer.work_seconds), "in all": (whole_seconds, peer.process_seconds)}
    rows = ((name, *(f"{seconds:.1f}" for seconds in pair)) for name, pair in pairs.items())
    yield from table("The first job", "seconds | memfit | MemTracker", rows)
    yield target("Speed over MemTracker's, after imports", peer.work_seconds / ours.work_seconds, at_least=25)
    yield target("Speed over MemTracker's, in all", peer.process_seconds / whole_seconds, at_least=5)
    yield target("Most RAM, in GiB", max(cost.ram_bytes for cost in costs.values()) / GIB, at_most=2)


def _in_a_process(function: Callable[..., float], *arguments: Any) -> _Cost:
    started = time.perf_counter()
    with Worker(NO_GPU) as worker:
        work_seconds = worker.call(function, *arguments)
        return _Cost(time.perf_counter() - started, work_seconds, worker.call(peak_resident_bytes))


def _command_seconds(model: str, batch: int, seq: int) -> float:
    flags = f"estimate {model} --device a100-80gb --batch {batch} --seq {seq} --precision bf16"
    started = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", "memfit", *flags.split()], capture_output=True, check=False)
    assert result.returncode in (0, 1, 3), result.stderr
    return time.perf_counter() - started


def _simulate(model: str, batch: int, seq: int) -> float:
    """What the worker process does for one size."""
    import transformers

    from memfit import Job, Recipe
    from memfit.core.catalogue import find_device
    from memfit.estimation.estimator import forecast_job
    from memfit.models.sources import find_model

    _ = transformers.LlamaForCausalLM, transformers.LEDForConditionalGeneration  # Imported on first use.
    gc.freeze()
    started = time.perf_counter()
    job = Job(model, seq=seq, precision="bf16")
    forecast_job(find_model(model), job, Recipe(batch=batch), find_device("a100-80gb"))
    return time.perf_counter() - started


def _track(preset: str, batch: int, seq: int) -> float:
    """Two steps under MemTracker and FakeTensorMode, with no mask and no clipping, which can only favour it."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from transformers import AutoConfig, LlamaForCausalLM

    from memfit.models.sources import presets

    started = time.perf_counter()
    config = AutoConfig.for_model(**presets()[preset].fields, use_cache=False)
    with FakeTensorMode():
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids = torch.full((batch, seq), 5)
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(2):
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    return time.perf_counter() - started
