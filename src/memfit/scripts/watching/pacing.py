"""Decide when a script's peak has settled, and how much work is spent on the rest of it."""

import itertools
import sys
import time
from dataclasses import dataclass

import torch

from memfit.core.forecast import Ending
from memfit.scripts.launch import Steps
from memfit.scripts.watching.source import ahead
from memfit.simulator.card import LiveCard
from memfit.simulator.recorder import Recorder

MIN_STEPS = 5
MAX_STEPS = 50
MAX_ALLOCATIONS = 3_000_000
"""A longer trace takes more than a gigabyte."""
PATIENCE_ALLOCATIONS, PATIENCE_SECONDS = 400_000, 120
"""How much work is spent on waiting for an evaluation, or on one whose memory grows."""

_SPARE_ALLOCATIONS, _SPARE_SECONDS = 50_000, 30  # So little that running it beats inferring it.
_MIN_LONG_STEPS, _LONG_STEP_PASSES = 3, 8
_CACHE_SETTLES_BY_STEP = 12  # Under a leak it never does.
_MAX_PASSES_IN_A_STEP = 1024
_SAME_PEAK = 1.001
_RISING_STEPS = 4


@dataclass
class Step:
    start_bytes: int = 0
    peak_bytes: int = 0
    input_size: int = 0
    passes: int = 0
    has_longest_batch: bool = False
    segment_changes: int = 0
    end: tuple[int, int] = (0, 0)
    """Its step in the trace, and how many of that one's events precede the end of the optimizer's work."""
    number: float = 0
    """Counting the steps that were skipped, and those that a branch taken early would have waited for."""

    @property
    def rise_bytes(self) -> int:
        """A leak raises the peak for ever, but not this."""
        return self.peak_bytes - self.start_bytes


class Pacer:
    def __init__(self, recorder: Recorder, card: LiveCard, limit: Steps) -> None:
        self.limit = limit
        self.steps: list[Step] = []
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
        self._recorder, self._card = recorder, card
        self._first_step = self._held_until_step = self._step_allocations = self._allocations_before = 0
        self._settled_at, self._settled_step_allocations = (0, 0.0), 0
        self._evaluation_bytes: list[int] = []

    @property
    def position(self) -> float:
        """The script's own count of its steps."""
        return len(self.steps) + self.skipped_steps

    @property
    def may_intervene(self) -> bool:
        """The peak has settled, and simply running on would take too long."""
        if not self.is_settled or self._card.has_grown or self._has_spent(_SPARE_ALLOCATIONS, _SPARE_SECONDS):
            return self.is_settled
        left = (self.planned_steps or sys.maxsize) - self.position
        is_short = left * self._step_allocations <= _SPARE_ALLOCATIONS and not self.framework_skips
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

    def begin_stage(self) -> None:
        """Another loop, trainer or optimizer takes over, with a peak of its own."""
        if self.is_settled:
            self.is_settled, self._first_step = False, len(self.steps)

    def skip(self, steps: float) -> None:
        self.has_skipped = True
        self.skipped_steps += steps

    def add(self, step: Step, busy: bool) -> bool:
        """Whether the peak settles with it. `busy` says that the longest batches are still to come."""
        self.steps.append(step)
        self.has_run_whole = False
        if len(self.steps) == self.limit:
            self.look_ahead()
        step.number = self.position + self.awaited_steps
        allocations = len(self._recorder.allocations)
        self._step_allocations, self._allocations_before = allocations - self._allocations_before, allocations
        if self.is_tuning:
            self._first_step = len(self.steps)
        if self.is_rising and self.is_settled and (self._has_leapt() or (not self.has_skipped and self._is_level())):
            self.is_rising = False
        if self.limit is not None or self.is_tuning or self.is_settled:
            return False
        if busy or not self._is_level():
            if len(self.steps) - self._first_step < MAX_STEPS and not (self._card.has_grown and self.rises()):
                return False
            self.is_rising = True
        self.skipping = self.is_settled = True
        self._settled_at, self._settled_step_allocations = (allocations, time.monotonic()), self._step_allocations
        self.look_ahead()
        return True

    def look_ahead(self) -> None:
        rest = ahead(sys._getframe(), in_loop=not self.framework_skips)
        self.has_more_to_show |= rest.may_use_card
        self.expects_evaluation |= rest.evaluates

    def rises(self) -> bool:
        """Each of the last steps needed more than the one before, or had a larger batch."""
        steps = self.steps[self._first_step + 1 :]
        if any(
            step.has_longest_batch and step.input_size >= steps[-1].input_size > 0 for step in steps[:-_RISING_STEPS]
        ):
            return False  # The data is in order of length, and its end has been seen.
        return any(len(gains) == _RISING_STEPS - 1 and min(gains) > 0 for gains in self._gains())

    def rises_ever_faster(self) -> bool:
        return self.rises() and any(gains[-1] > 1.5 * gains[-2] > 0 for gains in self._gains())

    def ending_before_training(self, passes_in_step: int, loop_skips: bool) -> Ending | None:
        """`loop_skips` says that one of the script's own loops is under way, and will end itself."""
        if self._is_at_limit():
            if len(self.steps) != self.limit:
                self.look_ahead()
            return "step-limit" if len(self._recorder.allocations) <= MAX_ALLOCATIONS else "size-limit"
        if self.limit is not None:
            return None
        if passes_in_step >= _MAX_PASSES_IN_A_STEP:
            return "unsettled"
        if not (self.is_settled and torch.is_grad_enabled()):
            return None
        if not loop_skips and self.may_skip and not self.skips_to_end:
            return "settled"
        self.gave_up = self._has_spent(self._most_allocations()) if loop_skips else self.is_out_of_patience
        return "settled" if self.gave_up else None

    def ending_before_evaluation(self) -> Ending | None:
        if self._is_at_limit():
            self.expects_evaluation = True
            return "step-limit" if len(self._recorder.allocations) <= MAX_ALLOCATIONS else "size-limit"
        if self._has_spent(self._most_allocations() - PATIENCE_ALLOCATIONS):
            self._evaluation_bytes.append(self._card.allocator.allocated_bytes)
        if not self._has_spent(self._most_allocations()):
            return None
        self.gave_up = not self.evaluated
        half = len(self._evaluation_bytes) // 2
        self.is_rising |= max(self._evaluation_bytes[half:]) > _SAME_PEAK * max(self._evaluation_bytes[: half or 1])
        return "settled"

    def _most_allocations(self) -> int:
        return 3 * PATIENCE_ALLOCATIONS + MIN_STEPS * self._settled_step_allocations

    def _is_at_limit(self) -> bool:
        has_run_all = isinstance(self.limit, int) and len(self.steps) >= self.limit
        return has_run_all or len(self._recorder.allocations) > MAX_ALLOCATIONS

    def _has_spent(self, allocations: int, seconds: float = float("inf")) -> bool:
        """Since the peak settled."""
        spent = len(self._recorder.allocations) - self._settled_at[0], time.monotonic() - self._settled_at[1]
        return self.skipping and (spent[0] > allocations or spent[1] > seconds)

    def _gains(self) -> list[list[int]]:
        """From step to step, in the peak and in the batch. The first step of all makes the optimizer's state."""
        steps = self.steps[self._first_step + 1 :][-_RISING_STEPS:]
        series = [step.rise_bytes for step in steps], [step.input_size for step in steps]
        return [[later - earlier for earlier, later in itertools.pairwise(each)] for each in series]

    def _has_leapt(self) -> bool:
        """The size follows the loop's index, so the loop's last turn has shown the end of the rise."""
        has_skipped = self.steps[-1].number - self.steps[-2].number > 1 and self.skipped_steps > 0
        return has_skipped and any(len(gains) > 1 and gains[-1] > 2 * gains[-2] > 0 for gains in self._gains())

    def _is_level(self) -> bool:
        steps = self.steps[self._first_step :]
        if len(steps) < (_MIN_LONG_STEPS if steps[-1].passes >= _LONG_STEP_PASSES else MIN_STEPS) or self.rises():
            return False
        recent = 1 if len(steps) < MIN_STEPS else 2
        highest_bytes = max(step.rise_bytes for step in steps[1:-recent])
        cache_is_still = steps[-1].segment_changes == steps[-1 - recent].segment_changes
        return all(step.rise_bytes <= _SAME_PEAK * highest_bytes for step in steps[-recent:]) and (
            cache_is_still or len(steps) >= _CACHE_SETTLES_BY_STEP
        )
