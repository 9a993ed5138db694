"""The real runs of the GPU check. They happen in worker processes."""

import dataclasses
import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from savers_equivalence import TOLERANCE, small_model, worst_difference
from savers_equivalence import train as train_small

import memfit
from benchmarks.gpu.jobs import SAVER_EQUIVALENCES
from memfit.core.errors import MemfitError
from memfit.core.measurement import Hardware, MeasuredPhase, Measurement
from memfit.core.run import RunSummary
from memfit.estimation import estimator
from memfit.measurement.steps import measure_trial
from memfit.measurement.trials import pending
from memfit.models.sources import ModelSource
from memfit.parallel.ranks import ALONE, Ranks, join
from memfit.process.ranks import RankInfo
from memfit.process.worker import call_simulator
from memfit.training.devices import open_meter


def warm_up() -> None:
    """Calling it makes a worker import this module."""


def warm_up_training() -> None:
    import memfit.training.train  # noqa: F401

    call_simulator(estimator.warm_up)


def measure(source: ModelSource, trial: Measurement, scratch: Path, steps: int | None) -> Measurement:
    ranks = _join_alone(trial.hardware, scratch) if trial.recipe.parallel else ALONE
    return measure_trial(source, trial, steps=steps, ranks=ranks)


def train(model: str, options: dict[str, Any], hardware: Hardware, scratch: Path) -> tuple[Measurement, RunSummary]:
    """`memfit.train`, with the allocator's peaks over all of it: loading, the steps and saving."""
    meter = open_meter(hardware.torch_name)
    if options.get("parallel"):
        # Under a launcher, `train` stays in this process, where the meter is. It takes the group that it finds.
        _join_alone(hardware, scratch)
        os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost"}
    with meter.running():
        summary = memfit.train(model, device=hardware.torch_name, quiet=True, try_anyway=True, **options)
        meter.mark()
    if summary.predicted is None:
        raise MemfitError(f"It trained with no forecast. {' '.join(summary.notes)}")
    (end,) = meter.readings
    trial = pending(summary.job, summary.recipe, hardware, hardware.memory_bytes, summary.predicted)
    last = MeasuredPhase("optimizer", *end[:3], end.peak_allocated_bytes, summary.seconds_by_phase["optimizer"])
    measurement = dataclasses.replace(
        trial,
        peak_allocated_bytes=end.peak_allocated_bytes,
        peak_reserved_bytes=end.peak_reserved_bytes,
        peak_device_bytes=end.peak_reserved_bytes + end.driver_bytes - end.reserved_bytes,
        phases=(last,),
        steps=summary.steps - summary.resumed_from_step,
        step_seconds=sum(summary.seconds_by_phase.values()),
        allocator_retries=meter.retries,
    )
    return measurement, summary


def saver_equivalence(name: str, device: str) -> list[tuple[str, str]]:
    """A status and a remark for each line of the report."""
    model_type, dropout, savers = SAVER_EQUIVALENCES[name]
    job = {"global_tokens": 3} if "attention" in savers else {}
    model, batch = small_model(model_type, device, dropout, **job)
    difference, where = worst_difference(train_small(model, batch), train_small(model, batch, **savers))
    return [("ok" if difference <= TOLERANCE else "MISS", f"It differs by at most {difference:.1e}, in {where}.")]


def saver_cost(name: str, device: str) -> list[tuple[str, str]]:
    """The targets are the CPU's, so a GPU's figures are reported and not judged."""
    try:
        ratios = importlib.import_module(f"benchmarks.savers.{name.removesuffix('-cost')}").measure(device)
    except torch.OutOfMemoryError:
        return [("skipped", "The comparison needs more memory than this card has free.")]
    return [("measured", str(ratio)) for ratio in ratios]


def _join_alone(hardware: Hardware, scratch: Path) -> Ranks:
    """A process group of one rank: NCCL's on a card, and gloo's on the CPU."""
    return join(RankInfo(0, 1, 0, 1, str(Path(tempfile.mkdtemp(dir=scratch), "store"))), hardware.kind)
