"""A Measurement: what real steps used, beside the forecast for them."""

from dataclasses import dataclass
from typing import Literal

from memfit.core.device import Device
from memfit.core.forecast import Forecast, Verdict
from memfit.core.job import Job, Recipe
from memfit.core.result import Result
from memfit.core.trace import Phase
from memfit.core.xla import XlaMetrics

Cause = Literal["out-of-memory", "out-of-ram", "not-run"]


@dataclass(frozen=True)
class Hardware:
    """A real device, as it was before the job began."""

    torch_name: str
    """`cpu`, `cuda:0`, `mps:0`, `xpu:0` or `xla:0`."""
    title: str
    memory_bytes: int
    in_use_bytes: int
    """One process's context, and whatever other processes hold."""
    runtime: str
    modelled_as: Device | None
    """What forecasts are made for. None where memfit has no kernel rules."""

    @property
    def kind(self) -> str:
        return self.torch_name.partition(":")[0]


@dataclass(frozen=True)
class MeasuredPhase:
    """The figures as a phase ends, and the most that was allocated during it."""

    phase: Phase
    allocated_bytes: int
    reserved_bytes: int
    driver_bytes: int
    peak_allocated_bytes: int
    seconds: float


@dataclass(frozen=True)
class Failure:
    """Why the steps did not finish: the device ran out, the host did, or it would have and was spared."""

    cause: Cause
    message: str
    phase: Phase | None = None
    step: int | None = None
    traceback: str = ""
    explanation: str = ""
    """What `memfit.explain` makes of it."""


@dataclass(frozen=True)
class Measurement(Result):
    """After a failure the peaks are those reached until then, or None if they could not be read."""

    job: Job
    recipe: Recipe
    hardware: Hardware
    memory_bytes: int
    """What the verdict is judged against: the device's own, or `--memory`."""
    margin_bytes: int
    predicted: Forecast | None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_device_bytes: int | None = None
    phases: tuple[MeasuredPhase, ...] = ()
    """Loading, then each finished phase of the last step. With accumulation, those of its last micro-batch."""
    steps: int = 0
    step_seconds: float | None = None
    allocator_retries: int = 0
    failure: Failure | None = None
    snapshot: str | None = None
    notes: tuple[str, ...] = ()
    """How to read the measured figures."""
    warnings: tuple[str, ...] = ()
    worst_rank: int = 0
    """The rank that the figures are for: the one that failed, or that needed the most."""
    xla: XlaMetrics | None = None
    peak_allocated_bytes_by_rank: tuple[int, ...] = ()
    """Where several ranks ran, and all finished."""

    @property
    def world_size(self) -> int:
        return self.recipe.devices

    @property
    def batch(self) -> int:
        return self.recipe.batch

    @property
    def seq(self) -> int | None:
        return self.job.seq

    @property
    def attention(self) -> str | None:
        return self.recipe.attention

    @property
    def assumptions(self) -> tuple[str, ...]:
        return self.notes + (self.predicted.assumptions if self.predicted else ())

    @property
    def error(self) -> float | None:
        """How far the predicted peak is above (positive) or below the measured one, as a fraction of it."""
        if self.predicted is None or self.failure or not self.peak_allocated_bytes:
            return None
        return self.predicted.peak_allocated_bytes / self.peak_allocated_bytes - 1

    @property
    def errors_by_rank(self) -> tuple[float, ...]:
        """As `error`. A rank that was not simulated apart is held to the worst one's prediction."""
        if self.predicted is None:
            return ()
        own = {load.rank: load.peak_allocated_bytes for load in self.predicted.ranks}
        measured = enumerate(self.peak_allocated_bytes_by_rank)
        return tuple(
            own.get(rank, self.predicted.peak_allocated_bytes) / peak_bytes - 1 for rank, peak_bytes in measured
        )

    @property
    def verdict(self) -> Verdict:
        if self.failure or self.peak_device_bytes is None or self.peak_device_bytes > self.memory_bytes:
            return "does-not-fit"
        is_tight = self.allocator_retries or self.memory_bytes - self.peak_device_bytes < self.margin_bytes
        return "tight" if is_tight else "fits"

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"
