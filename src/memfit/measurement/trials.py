"""Run one size in a fresh worker process, and outlive it. Nothing here imports torch."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence

from memfit.core.allocator_settings import SETTINGS_VARIABLES
from memfit.core.catalogue import find_device
from memfit.core.forecast import Forecast
from memfit.core.hardware import free_ram_bytes, stand_in, this_cpu
from memfit.core.job import Job, Recipe
from memfit.core.measurement import Failure, Hardware, Measurement
from memfit.core.units import MIB, format_bytes
from memfit.estimation.forecast import checked_margin_bytes
from memfit.models.sources import ModelSource
from memfit.process.lazy import lazy_imports
from memfit.process.ranks import RankInfo, run_on_ranks
from memfit.process.worker import NO_GPU, Worker, WorkerKilled, be_killed_first

with lazy_imports():
    from memfit.measurement.steps import measure_rank, measure_trial
    from memfit.training.devices import probe

_ALLOCATOR_VARIABLES = (*SETTINGS_VARIABLES, "PYTORCH_NO_CUDA_MEMORY_CACHING")
_LARGEST_CONTEXT_BYTES = 1024 * MIB


def find_hardware(name: str | None, devices: int = 1) -> Hardware:
    """The process that looks at a GPU has ended, and freed its context, by the time this returns."""
    if name == "cpu":
        return this_cpu()
    with Worker(worker_environment()) as worker:
        return worker.call(probe, name, RankInfo(0, devices, 0, devices))


def worker_environment(alloc_conf: str = "", on_cpu: bool = False) -> dict[str, str | None]:
    """Only the recipe sets up the allocator, so that what runs is what was predicted."""
    settings = {"PYTORCH_ALLOC_CONF": alloc_conf or None}
    return {**dict.fromkeys(_ALLOCATOR_VARIABLES), **settings, **(NO_GPU if on_cpu else {})}


def pending(
    job: Job,
    recipe: Recipe,
    hardware: Hardware,
    memory_bytes: int,
    predicted: Forecast | None,
    margin: str | int | None = None,
) -> Measurement:
    """A measurement that has no figures yet."""
    if predicted is not None:
        job, recipe = predicted.job, predicted.recipe
    device = find_device(dataclasses.replace(stand_in(hardware), memory_bytes=memory_bytes), margin=margin)
    margin_bytes = checked_margin_bytes(device) if device.margin_bytes is None else device.margin_bytes
    return Measurement(job, recipe, hardware, memory_bytes, margin_bytes, predicted)


def run_trial(source: ModelSource, trial: Measurement, snapshot: str | None = None) -> Measurement:
    trial = dataclasses.replace(trial, warnings=(*trial.warnings, *_warnings(trial)))
    on_cpu, free_bytes = trial.hardware.kind == "cpu", free_ram_bytes()
    need_bytes = trial.predicted.peak_allocated_bytes * trial.world_size if trial.predicted else 0
    if on_cpu and need_bytes > free_bytes:
        message = (
            f"It is predicted to need {format_bytes(need_bytes)}, and this machine has "
            f"{format_bytes(free_bytes)} free. Measure a smaller job, or use `memfit estimate`."
        )
        return dataclasses.replace(trial, failure=Failure("not-run", message))
    environment = worker_environment(trial.recipe.alloc_conf, on_cpu)
    try:
        if trial.recipe.parallel:
            return _on_worst_rank(environment, source, trial, snapshot)
        with Worker(environment) as worker:
            worker.call(be_killed_first)
            return worker.call(measure_trial, source, trial, snapshot)
    except WorkerKilled:
        message = "The system killed its process, which usually means that the machine ran out of RAM."
        return dataclasses.replace(trial, failure=Failure("out-of-ram", message))


def _on_worst_rank(
    environment: dict[str, str | None], source: ModelSource, trial: Measurement, snapshot: str | None
) -> Measurement:
    call = functools.partial(measure_rank, source, trial, snapshot)
    results = run_on_ranks(trial.world_size, environment, call, ends_all=lambda result: result.failure is not None)
    worst = on_all_ranks([results[rank] for rank in sorted(results)])
    return dataclasses.replace(worst, snapshot=results[0].snapshot if 0 in results else None)


def on_all_ranks(results: Sequence[Measurement]) -> Measurement:
    """The worst rank's, with the peak of each."""
    worst = max(results, key=lambda each: (each.failure is not None, each.peak_device_bytes or 0))
    peaks = () if worst.failure else tuple(each.peak_allocated_bytes or 0 for each in results)
    return dataclasses.replace(worst, peak_allocated_bytes_by_rank=peaks)


def _warnings(trial: Measurement) -> Iterator[str]:
    hardware = trial.hardware
    if hardware.kind in ("cpu", "mps"):
        if trial.recipe.alloc_conf:
            yield f"--alloc-conf has no effect on {hardware.kind}, whose allocator takes no such settings."
        return
    for variable in filter(os.environ.get, _ALLOCATOR_VARIABLES):
        yield f"{variable} is set in the environment, and was left out. Give allocator settings with --alloc-conf."
    if hardware.in_use_bytes > _LARGEST_CONTEXT_BYTES:
        yield (
            f"{format_bytes(hardware.in_use_bytes)} of the GPU was in use before the job, probably by another "
            "process. The driver's figures and the verdict count it, and the times may suffer."
        )
