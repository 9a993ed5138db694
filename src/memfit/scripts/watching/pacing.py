"""Where a script is in its loops, and how much work is spent on the rest of it once its peak has settled."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from memfit.core.forecast import Ending
from memfit.estimation.tracker import MIN_STEPS, SAME_PEAK, Step, Tracker
from memfit.scripts.command import Steps
from memfit.scripts.watching.source import Key, ahead
from memfit.simulator.compiler.compiling import clock

MAX_STEPS = 50
PATIENCE_ALLOCATIONS, PATIENCE_SECONDS = 400_000, 120
"""How much work is spent on waiting for an evaluation, or on one whose memory grows."""

_MAX_ALLOCATIONS = 3_000_000  # A longer trace takes more than a gigabyte.
_SPARE_ALLOCATIONS, _SPARE_SECONDS = 50_000, 30  # So little that running it beats inferring it.
_MAX_PASSES_IN_A_STEP = 1024


@dataclass(eq=False)
class Loop:
    """A `for` or a `while` of the script's own that may train."""

    key: Key
    items: Any
    """What it runs over, inside any `enumerate` or `tqdm`. None for `while`."""
    length: float
    start: float
    """The script's position at its first turn."""
    exits: dict[Key, float] = field(default_factory=dict)
    """The step at which each test on a counter leaves it."""
    turns: int = 0
    steps_each: float = 0
    has_begun_step: bool = False
    is_outer: bool = False
    """A loop within it takes the steps."""
    is_wanted: bool = False
    """A branch in it asks for another turn."""
    is_ending: bool = False
    has_gap: bool = False
    """Some of its turns were skipped."""
    reads_loader: bool = False
    held_bytes: int = 0

    @property
    def exit_step(self) -> float:
        return min(self.exits.values(), default=math.inf)


class Pacer:
    def __init__(self, tracker: Tracker, limit: Steps) -> None:
        assert tracker.recorder.card is not None
        self.tracker, self.recorder, self.card = tracker, tracker.recorder, tracker.recorder.card
        self.limit, self.steps = limit, tracker.steps
        self.loops: list[Loop] = []
        """Those under way, from the outermost in."""
        self.skipped_steps = self.awaited_steps = 0.0
        self.evaluated = self.expects_evaluation = False
        self.planned_steps: int | None = None
        self.framework_skips = False
        """A trainer is running, and is told to skip ahead in its own terms."""
        self.has_more_to_show = False
        """Code that may use the card follows the training loop."""
        self.skipping = False
        """A peak has settled, and from then on loops may be cut short."""
        self.has_skipped = self.is_settled = self.is_rising = self.gave_up = False
        self.has_run_whole = False
        """The last training loop took every one of its steps."""
        self.looks_further = False
        """Something is in doubt that more steps may show."""
        self.is_tuning = False
        """A framework is trying ever larger batches, so no peak is final."""
        self._held_until_step = self._step_allocations = self._allocations_before = 0
        self._settled_at, self._settled_step_allocations = (0, 0.0), 0
        self._evaluation_bytes: list[int] = []

    @property
    def position(self) -> float:
        """The script's own count of its steps."""
        return len(self.steps) + self.skipped_steps

    @property
    def is_training(self) -> bool:
        return bool(self.loops) or self.framework_skips

    @property
    def training_has_ended(self) -> bool:
        """The script has trained, and is now outside any loop that does."""
        goes_on = self.framework_skips or any(loop.steps_each or loop.is_outer for loop in self.loops)
        return self.skipping and self.has_skipped and not goes_on

    @property
    def may_intervene(self) -> bool:
        """The peak has settled, and simply running on would take too long."""
        if not self.is_settled or self.card.has_grown or self._has_spent(_SPARE_ALLOCATIONS, _SPARE_SECONDS):
            return self.is_settled
        left = (self.planned_steps or sys.maxsize) - self.position
        is_short = (
            left * (self._step_allocations + self.recorder.graph_kernels) <= _SPARE_ALLOCATIONS
            and not self.framework_skips
        )
        return not (self.looks_further or self.is_rising or (is_short and not self.has_skipped))

    @property
    def may_skip(self) -> bool:
        return self.may_intervene and len(self.steps) >= self._held_until_step

    @property
    def skips_to_end(self) -> bool:
        """For a trainer or a loader: end the training now."""
        if self.evaluated and not self.framework_skips:
            return False
        return self.may_skip and (self.has_more_to_show or (self.expects_evaluation and not self.evaluated))

    @property
    def is_out_of_patience(self) -> bool:
        return self._has_spent(PATIENCE_ALLOCATIONS, PATIENCE_SECONDS)

    def hold(self) -> None:
        """Something has changed, and two steps show all of it."""
        self._held_until_step = len(self.steps) + 2

    def ask_for_turn(self) -> None:
        """Keep the innermost loop that trains from being cut short at the end of this turn."""
        stepping = [loop for loop in self.loops if loop.has_begun_step]
        if stepping and not self.framework_skips:
            stepping[-1].is_wanted = True
        else:
            self.hold()

    def begin_stage(self) -> None:
        """Another loop, trainer or optimizer takes over, with a peak of its own."""
        if self.is_settled:
            self.is_settled, self.tracker.first_step = False, len(self.steps)

    def after_step(self, step: Step, awaits_longest: bool) -> bool:
        """Whether the peak settles with it. It cannot while the longest batches are still to come."""
        tracker = self.tracker
        self.has_run_whole = False
        if len(self.steps) == self.limit:
            self._look_ahead()
        step.number = self.position + self.awaited_steps
        allocations = len(self.recorder.allocations)
        self._step_allocations, self._allocations_before = allocations - self._allocations_before, allocations
        if self.is_tuning:
            tracker.first_step = len(self.steps)
        if self.is_rising and self.is_settled:
            self.is_rising = not (self._has_leapt() or (not self.has_skipped and tracker.has_settled()))
        if self.limit is not None or self.is_tuning or self.is_settled:
            return False
        if awaits_longest or not tracker.has_settled():
            if len(self.steps) - tracker.first_step < MAX_STEPS and not (self.card.has_grown and tracker.rises()):
                return False
            self.is_rising = True
        self.skipping = self.is_settled = True
        self._settled_at, self._settled_step_allocations = (allocations, clock()), self._step_allocations
        self._look_ahead()
        return True

    def ending_before_training(self) -> Ending | None:
        if ending := self._ending_at_limit():
            if len(self.steps) != self.limit:
                self._look_ahead()
            return ending
        if self.limit is not None:
            return None
        if self.tracker.step and self.tracker.step.passes >= _MAX_PASSES_IN_A_STEP:
            return "unsettled"
        if not (self.is_settled and torch.is_grad_enabled()):
            return None
        loop_ends_itself = bool(self.loops) and not self.framework_skips
        if not loop_ends_itself and self.may_skip and not self.skips_to_end:
            return "settled"
        self.gave_up = self._has_spent(self._most_allocations()) if loop_ends_itself else self.is_out_of_patience
        return "settled" if self.gave_up else None

    def ending_before_evaluation(self) -> Ending | None:
        if ending := self._ending_at_limit():
            self.expects_evaluation = True
            return ending
        if self._has_spent(self._most_allocations() - PATIENCE_ALLOCATIONS):
            self._evaluation_bytes.append(self.card.allocated_bytes)
        if not self._has_spent(self._most_allocations()):
            return None
        self.gave_up = not self.evaluated
        half = len(self._evaluation_bytes) // 2
        self.is_rising |= max(self._evaluation_bytes[half:]) > SAME_PEAK * max(self._evaluation_bytes[: half or 1])
        return "settled"

    def _ending_at_limit(self) -> Ending | None:
        if len(self.recorder.allocations) > _MAX_ALLOCATIONS:
            return "size-limit"
        return "step-limit" if isinstance(self.limit, int) and len(self.steps) >= self.limit else None

    def _look_ahead(self) -> None:
        rest = ahead(sys._getframe(), in_loop=not self.framework_skips)
        self.has_more_to_show |= rest.may_use_card
        self.expects_evaluation |= rest.evaluates

    def _most_allocations(self) -> int:
        return 3 * PATIENCE_ALLOCATIONS + MIN_STEPS * self._settled_step_allocations

    def _has_spent(self, allocations: int, seconds: float = math.inf) -> bool:
        """Since the peak settled."""
        spent = len(self.recorder.allocations) - self._settled_at[0], clock() - self._settled_at[1]
        return self.skipping and (spent[0] > allocations or spent[1] > seconds)

    def _has_leapt(self) -> bool:
        """The size follows the loop's index, so the loop's last turn has shown the end of the rise."""
        has_skipped = self.steps[-1].number - self.steps[-2].number > 1 and self.skipped_steps > 0
        return has_skipped and self.tracker.last_gain_exceeds(2)
