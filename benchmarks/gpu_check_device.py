"""The real runs of `gpu_check.py`. Each has a worker process of its own."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import memfit
from memfit.core.errors import MemfitError
from memfit.core.measurement import Hardware, MeasuredPhase, Measurement
from memfit.core.run import RunSummary
from memfit.measurement.steps import measure_trial
from memfit.measurement.trials import pending
from memfit.models.sources import ModelSource
from memfit.parallel.ranks import ALONE, Ranks, join
from memfit.process.ranks import RankInfo
from memfit.process.worker import call_simulator
from memfit.training.meters import open_meter


def warm_up() -> None:
    """Calling it makes a worker import this module."""


def warm_up_training() -> None:
    import memfit.training.train  # noqa: F401

    call_simulator("memfit.estimation.estimator:warm_up")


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


def _join_alone(hardware: Hardware, scratch: Path) -> Ranks:
    """A process group of one rank: NCCL's on a card, and gloo's on the CPU."""
    return join(RankInfo(0, 1, 0, 1, str(Path(tempfile.mkdtemp(dir=scratch), "store"))), hardware.kind)
