"""A training run: its schedule, and what it reports while it goes and when it ends."""

# ruff: noqa: RUF009 (`flag` returns a dataclass field)

import functools
import math
from dataclasses import dataclass, field
from typing import Literal, Protocol

from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.options import AMOUNT, COUNT, COUNT_OR_PERCENT, SWITCH, Reader, flag, one_of, read_options
from memfit.core.result import Result
from memfit.core.units import parse_count
from memfit.core.xla import XlaMetrics


@dataclass(frozen=True)
class StepReport:
    step: int
    epoch: float
    loss: float
    lr: float
    tokens: int
    seconds: float
    memory_bytes: int
    """The most allocated on a GPU so far. On the CPU, the process's resident memory."""
    counts_images: bool
    """In place of tokens."""


@dataclass(frozen=True)
class Score:
    model: str
    step: int | None
    metrics: dict[str, float]


@dataclass(frozen=True)
class RunSummary(Result):
    output: str
    steps: int
    total_steps: int
    resumed_from_step: int
    """Zero for a run that began anew."""
    world_size: int
    stopped_by: str | None
    """The signal that ended the run early, after a checkpoint."""
    loss: float | None
    """The mean over the last few steps."""
    metrics: dict[str, float]
    """Of the last evaluation."""
    scores: tuple[Score, ...]
    best_checkpoint: str | None
    reads_bytes: bool
    tokens_per_second: float | None
    seconds_by_phase: dict[str, float]
    """For one step, on average."""
    peak_memory_bytes: int
    device: str
    job: Job
    recipe: Recipe
    predicted: Forecast | None
    notes: tuple[str, ...]
    xla: XlaMetrics | None = None
    losses: tuple[tuple[int, float], ...] = field(default=(), repr=False)
    """Steps with their training loss, from the first. A long run's are means. JSON leaves them to `metrics.jsonl`."""


class Observer(Protocol):
    def note(self, text: str) -> None: ...

    def progress(self, activity: str, done: int, total: int | None) -> None: ...

    def step(self, report: StepReport, total_steps: int) -> None: ...


Decay = Literal["linear", "cosine", "constant"]
DEFAULT_EPOCHS = 3
_SEED = Reader(functools.partial(parse_count, minimum=0), "N")


@dataclass(frozen=True)
class Schedule:
    """How long a run trains, at what rate, and when it evaluates and saves. Defaults are the transformers Trainer's."""

    steps: int | None = flag(None, COUNT, "Optimizer steps in all, in place of --epochs.")
    epochs: float | None = flag(None, AMOUNT, "Passes over the data. 3 when absent.")
    lr: float = flag(5e-5, AMOUNT, "The peak learning rate.")
    warmup: int | str = flag(0, COUNT_OR_PERCENT, "Steps of learning rate warm-up.")
    lr_schedule: Decay = flag("linear", one_of(Decay), "The learning rate decay after warm-up.")
    weight_decay: float = flag(0.0, AMOUNT, "For all weights but biases and norms.")
    seed: int = flag(42, _SEED, "Decides new weights, the order of the data and dropout.")
    from_scratch: bool = flag(False, SWITCH, "Start from random weights.")
    eval_every: int | None = flag(None, COUNT, "Steps between evaluations. After each epoch when absent.")
    eval_first: bool = flag(False, SWITCH, "Also evaluate before the first step.")
    save_every: int = flag(500, COUNT, "Steps between checkpoints.")
    save_limit: int = flag(2, COUNT, "Checkpoints to keep. The last and the best always stay.")
    overwrite: bool = flag(False, SWITCH, "Replace the run or model in the output folder.")
    try_anyway: bool = flag(False, SWITCH, "Start even if the job is predicted not to fit.")
    tensorboard: bool = flag(False, SWITCH, "Also log to TensorBoard, under the output folder.")

    def __post_init__(self) -> None:
        read_options(self)
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both say how long to train. Leave one out.")
        if self.epochs == 0:
            raise InputError("--epochs is above zero. To score a model without training it, use `memfit evaluate`.")

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or math.ceil((self.epochs or DEFAULT_EPOCHS) * steps_per_epoch)

    def rate(self, steps_done: int, total_steps: int) -> float:
        """The learning rate of the next step. It is a function of the step, so a checkpoint needs no state for it."""
        warmup = self.warmup
        if isinstance(warmup, str):
            warmup = math.ceil(float(warmup.rstrip("%")) / 100 * total_steps)
        if steps_done < warmup:
            return self.lr * steps_done / warmup
        elapsed = (steps_done - warmup) / max(total_steps - warmup, 1)
        shares = {"linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2, "constant": 1}
        return self.lr * shares[self.lr_schedule]
