"""What was seen of a user's script, besides its memory."""

from dataclasses import dataclass
from typing import Literal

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
    """The step or batch by which the card is full, if all the leaks go on."""
    planned: int | None
    """How many the script means to run, where that is known."""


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
