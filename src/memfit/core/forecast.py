"""A Forecast: what a job needs on a device, where that memory goes, and whether it fits."""

from dataclasses import dataclass, field
from typing import Any, Literal

from memfit.core.device import Device
from memfit.core.job import Job, Recipe
from memfit.core.result import Result
from memfit.core.routing import Imbalance, Routed
from memfit.core.trace import Kind, Phase, Site

Effect = Literal["none", "wider-margin", "no-verdict"]


@dataclass(frozen=True)
class Finding:
    code: str
    """Stable, for programs. docs/verdicts.md lists them."""
    text: str
    """One with no verdict ends by saying what would settle it."""
    effect: Effect = "none"
    margin_bytes: int = 0
    """What a `wider-margin` adds. Left at zero, it becomes 5% of the GPU."""
    overstates: bool = False
    """The figures may be too high rather than too low, so an OOM error proves nothing."""


QUANTIZED_LOADING = Finding(
    "quantized-loading",
    "Quantizing leaves this much in the allocator's cache, and real runs have reused less of it than predicted.",
    "wider-margin",
)
"""Its margin comes from the replay."""

Ending = Literal[
    "finished", "settled", "step-limit", "unsettled", "size-limit", "out-of-memory", "timeout", "interrupted"
]
"""Only a script that `finished` ran whole. One that `settled` was stopped, or made to skip ahead."""


@dataclass(frozen=True)
class Leak:
    """Memory that grows with each optimizer step, or with each batch of an evaluation."""

    unit: Literal["step", "evaluation batch"]
    line: str
    """Where the kept tensors are made."""
    bytes_each: int
    fills_at: int
    """The step or batch by which the GPU is full, if all the leaks go on."""
    planned: int | None
    """How many the script means to run, where that is known."""
    gpu: int = 0


@dataclass(frozen=True)
class LongestBatch:
    """The steps in which the worst batches that the loader can yield took the place of its own."""

    shape: tuple[int, ...]
    peak_allocated_bytes: int
    usual_peak_allocated_bytes: int | None
    """Over the other steps. The first is left out, because it has no optimizer state yet."""


@dataclass(frozen=True)
class ScriptRun:
    command: str
    ending: Ending
    optimizer_steps: int
    backward_passes: int
    evaluated: bool
    caught_out_of_memory: int
    """How many such errors the script caught."""
    peak_by_batch: dict[int, int | None]
    """Allocated bytes for each batch size that was tried. None where it ran out of memory."""
    longest_batch: LongestBatch | None
    leaks: tuple[Leak, ...]
    unstepped_state_bytes: int | None
    """The state that an optimizer step would add, if the script took none. It is not in the peaks."""
    withheld: tuple[str, ...]
    """The saves, deletions, uploads and trackers that did nothing."""
    runs_out_at_step: int | None = None
    """By the script's own count, which includes the steps that were skipped."""
    rerun_after_errors: int | None = None
    """It ran out. A second run that raises this many OOM errors, and then no more, shows all that it needs."""
    layout: dict[str, Any] = field(default_factory=dict, hash=False)
    """The options that describe how it is spread over its GPUs, where its libraries show more than plain DDP."""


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
    """The highest figures over one part of the step."""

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
    """The request that the GPU cannot serve, and the allocator's state at that moment."""

    site: Site
    requested_bytes: int
    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class RankLoad:
    """One of the GPUs of a job on which they differ."""

    rank: int
    verdict: Verdict
    memory_bytes: int
    peak_allocated_bytes: int
    peak_device_bytes: int
    busy_seconds: float
    role: str = ""
    """Why it was simulated beside the first."""


@dataclass(frozen=True)
class Forecast(Result):
    """For a job that does not fit, the peaks are those that a GPU with enough memory would show."""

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
    """With one, `job` and `recipe` hold only what was seen: the command, lengths, batches, layout and allocator."""
    step_seconds: float | None = None
    """One optimizer step, with all its micro-batches. `device.speed.basis` says what it is predicted from.

    For a script it is at the largest batch. If it is None there, one of the assumptions says why.
    """
    world_size: int = 1
    worst_rank: int = 0
    """The rank that the figures are for. No other has less room."""
    ranks: tuple[RankLoad, ...] = ()
    """Each that was simulated, if several were. With a `world_size` of 1, they are the GPUs of one process."""
    live_tensors: tuple[LiveTensors, ...] = field(default=(), repr=False)
    """All that `largest_tensors` is the head of. JSON leaves it out."""
    imbalance: Imbalance | None = None
    """Under expert parallelism, where the figures are for evenly loaded experts. None if even those run out."""
    routed: Routed | None = field(default=None, repr=False)
    """What `imbalance` is computed from. JSON leaves it out."""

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
