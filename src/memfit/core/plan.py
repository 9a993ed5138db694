"""What the planner is asked (Goal), all that it found (Advice), and the answer that can be kept (Plan)."""

import os
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from memfit.core.data import Data
from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast, ModelSummary, Verdict
from memfit.core.job import Job, Recipe
from memfit.core.options import COUNT, one_of, option, read_options, some_of
from memfit.core.result import Result

Change = Literal["precision", "adamw-8bit", "lora", "nf4", "seq"]
Maximized = Literal["seq", "batch"]


@dataclass(frozen=True)
class Goal:
    global_batch: int | None = field(
        default=None, metadata=option(COUNT, "Examples in each optimizer step. It is never changed.")
    )
    maximize: Maximized | None = field(
        default=None, metadata=option(one_of(Maximized), "Find the longest length, or the largest micro-batch.")
    )
    allow: tuple[Change, ...] = field(
        default=(), metadata=option(some_of(Change), "Changes to what is learned that the plan may make.")
    )

    def __post_init__(self) -> None:
        read_options(self)

    def check_shares(self, devices: int) -> None:
        if self.global_batch and self.global_batch % devices:
            below = self.global_batch // devices * devices
            choices = " or ".join(str(size) for size in (below, below + devices) if size)
            raise InputError(
                f"{devices} devices cannot share a global batch of {self.global_batch} evenly, and uneven shares "
                f"would weigh examples differently. Give --global-batch {choices}."
            )


@dataclass(frozen=True)
class FoundJob:
    """What a Trainer is set up to do."""

    job: Job
    config: dict[str, Any]
    global_batch: int
    warnings: tuple[str, ...]
    peculiarity: str | None = None
    """What it does that no job describes, so that only a simulation of the trainer itself can confirm a plan."""
    held_out_examples: int = 0
    unmeasured: tuple[str, ...] = ()
    """Fields of the job that data which was read only in part leaves open, and that the user must give."""

    def on(self, devices: int) -> Job:
        """Trainer gathers every device's outputs onto each, so its pile for the metrics grows that much faster."""
        kept = self.job.eval_examples
        return replace(self.job, eval_examples=kept and max(min(kept * devices, self.held_out_examples), kept))


@dataclass(frozen=True)
class TradeOff:
    """A change to what is learned, and what the same recipe would then need. It is sized on a shortened model."""

    changes: tuple[Change, ...]
    options: dict[str, Any]
    """The fields of the job that it sets."""
    saved_bytes: int
    speedup: float
    makes_it_fit: bool
    """Nothing fits without it, and a full simulation has shown that something fits with it."""


@dataclass(frozen=True)
class Sketch:
    """A recipe that the search weighed. Its figures come from a shortened model, and leave fragmentation out."""

    recipe: Recipe
    peak_device_bytes: int
    step_seconds: float


@dataclass(frozen=True)
class Advice(Result):
    goal: Goal
    results: tuple[Forecast, ...]
    """The winner, then the runners-up or each other device's best. If nothing fits, the smallest footprint."""
    trade_offs: tuple[TradeOff, ...] = ()
    taken: dict[str, Any] = field(default_factory=dict)
    """The fields of the job that were changed, as the goal allowed."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Ways in which the user's own trainer may need more than the job that was read from it."""
    sketches: tuple[Sketch, ...] = field(default=(), repr=False)
    """JSON leaves them out."""


@dataclass(frozen=True)
class PlanForecast:
    """What was predicted when the plan was made. An edit to the plan does not update it."""

    verdict: Verdict
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_device_bytes: int
    peak_host_bytes: int
    step_seconds: float | None


@dataclass(frozen=True)
class Plan(Result):
    job: Job
    recipe: Recipe
    devices: tuple[Device, ...]
    model: ModelSummary
    forecast: PlanForecast
    config: dict[str, Any] | None = None
    """The model's config, where it was read from a live model that its name may not describe."""
    data: Data = field(default_factory=Data)
    """How the data was read, without the training file itself."""
    warnings: tuple[str, ...] = ()
    advice: Advice | None = field(default=None, compare=False, repr=False)
    """The search that made it. It is not saved."""
    peculiarity: str | None = None
    """What its trainer does that the job does not describe."""

    @classmethod
    def of(cls, advice: Advice, config: dict[str, Any] | None = None, data: Data | None = None) -> "Plan":
        best = advice.results[0]
        peaks = best.peak_allocated_bytes, best.peak_reserved_bytes, best.peak_device_bytes, best.peak_host_bytes
        forecast = PlanForecast(best.verdict, *peaks, best.step_seconds)
        reading = replace(data.resolved(), data=None) if data and data.data else Data()
        return cls(
            best.job, best.recipe, (best.device,), best.model, forecast, config, reading, advice.warnings, advice
        )

    @staticmethod
    def load(file: str | os.PathLike[str]) -> "Plan":
        from memfit.core.plan_file import load_plan  # That module needs this one.

        return load_plan(file)

    def save(self, file: str | os.PathLike[str]) -> None:
        from memfit.core.plan_file import save_plan

        save_plan(self, file)

    @property
    def global_batch(self) -> int:
        return self.recipe.global_batch
