"""A Forecast: what a job needs on a device, where that memory goes, and whether it fits."""

from dataclasses import dataclass, field
from typing import Literal

from memfit.core.device import Device
from memfit.core.finding import Finding
from memfit.core.job import Job, Recipe
from memfit.core.result import Result
from memfit.core.script import ScriptRun
from memfit.core.trace import Kind, Phase, Site

Verdict = Literal["fits", "tight", "unknown", "does-not-fit"]
HostStage = Literal["load", "save", "resume", "evaluation", "offload", "training"]


@dataclass(frozen=True)
class ModelSummary:
    architecture: str
    parameters: int
    trainable_parameters: int


@dataclass(frozen=True)
class LiveTensors:
    """Tensors that are live at the peak and differ only in their layer, which `module` writes as `*`."""

    each_bytes: int
    count: int
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    module: str
    line: str
    script_line: str = ""
    held_bytes: int = 0
    """The blocks that the allocator gave them all, which are a little larger than was asked."""


@dataclass(frozen=True)
class TimelinePoint:
    """The highest figures over one stretch of the step."""

    phase: Phase
    allocated_bytes: int
    reserved_bytes: int
    bytes_by_kind: dict[str, int] = field(default_factory=dict, hash=False)
    """What the allocated bytes hold."""


@dataclass(frozen=True)
class PhaseMemory:
    """The allocator's figures as a phase ends, and the most that was allocated during it."""

    phase: Phase
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int


@dataclass(frozen=True)
class OutOfMemory:
    """The request that the card cannot serve, and the allocator's state at that moment."""

    site: Site
    requested_bytes: int
    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class RankLoad:
    """One card of a pipeline."""

    rank: int
    verdict: Verdict
    memory_bytes: int
    peak_allocated_bytes: int
    peak_device_bytes: int
    busy_seconds: float


@dataclass(frozen=True)
class Forecast(Result):
    """For a job that does not fit, the peaks are those that a card with enough memory would show."""

    job: Job
    recipe: Recipe
    device: Device
    model: ModelSummary
    verdict: Verdict
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    headroom_bytes: int
    """What the allocator could still reserve at its peak. Below zero, how far the job is over."""
    margin_bytes: int
    allocator_retries: int
    out_of_memory: OutOfMemory | None
    better_alloc_conf: str | None
    """Allocator settings that alone would turn this verdict into a better one."""
    host_bytes_by_stage: dict[HostStage, int]
    peak_site: Site
    bytes_by_kind: dict[Kind, int]
    bytes_by_module: dict[str, int]
    largest_tensors: tuple[LiveTensors, ...]
    timeline: tuple[TimelinePoint, ...]
    phases: tuple[PhaseMemory, ...]
    """Each phase, as it was the last time that it ran."""
    steps_simulated: int
    attention_kernels: tuple[str, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    findings: tuple[Finding, ...] = ()
    bytes_by_line: dict[str, int] = field(default_factory=dict)
    """For a script, by the user's own lines."""
    script: ScriptRun | None = None
    """With one, `job` and `recipe` hold only what was seen: the command, lengths, batches and allocator settings."""
    step_seconds: float | None = None
    """One optimizer step, with all its micro-batches. `device.speed.basis` says what it is predicted from."""
    world_size: int = 1
    worst_rank: int = 0
    """The rank that the figures are for. No other has less room."""
    ranks: tuple[RankLoad, ...] = ()
    """Of a pipeline, where they differ."""
    live_tensors: tuple[LiveTensors, ...] = field(default=(), repr=False)
    """All that `largest_tensors` is the head of. JSON leaves it out."""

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
    def fits(self) -> bool:
        """It clears its margin, and nothing is in doubt."""
        return self.verdict == "fits"

    @property
    def is_worth_trying(self) -> bool:
        """It is predicted to run, if perhaps inside its margin."""
        return self.verdict in ("fits", "tight")

    @property
    def peak_device_bytes(self) -> int:
        """What `nvidia-smi` would show for the process."""
        return self.peak_reserved_bytes + self.device.outside_bytes

    @property
    def fragmentation_bytes(self) -> int:
        """What the allocator holds beyond the job's need."""
        return self.peak_reserved_bytes - self.peak_allocated_bytes

    @property
    def peak_host_bytes(self) -> int:
        return max(self.host_bytes_by_stage.values(), default=0)
