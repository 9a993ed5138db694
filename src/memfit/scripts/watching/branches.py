"""Take now the branches that a script would take at a later step: `if step % 500 == 0`, or `if epoch >= 10`."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from memfit.scripts.watching.pacing import MAX_STEPS, Pacer
from memfit.scripts.watching.source import Exit, Key

_TIMES_FOR_A_LEAK = 4
_NUMBERS = int, float


@dataclass(eq=False)
class Branch:
    first: tuple[float, float]
    """The counter's value, and the script's position, when it was first tested."""
    value: float
    is_periodic: bool = False
    is_counter: bool | None = None
    steps_each: float = 0
    """How many steps pass while the counter goes up by one."""
    tests: int = 0
    last_step: int = 0
    taken: int = 0
    is_due: bool = False
    before: tuple[int, int] | None = None
    """The allocated bytes and the last step's peak, as it was taken."""
    keeps_more = raises_peak = False
    side: float = 0
    """Of a threshold, where the counter began."""
    passed_at: float | None = None


class Branches:
    def __init__(self, pacer: Pacer) -> None:
        self.takes_exits = False
        self.is_early = False
        """One has been taken early, since the last step."""
        self._pacer = pacer
        self._branches: dict[Key, Branch] = {}
        self._under_way: Branch | None = None

    def untaken(self) -> list[Key]:
        """Or not taken often enough to tell how much they add."""
        due = ((key, each) for key, each in self._branches.items() if each.is_due)
        return [key for key, each in due if not each.taken or each.keeps_more or each.raises_peak]

    def remainder(self, key: Key, counter: Any, period: Any, wanted: Any, is_named: bool) -> Any:
        remainder = counter % period
        if not (type(counter) is type(period) is type(wanted) is int and 0 <= wanted < period):
            return remainder
        branch = self._note(key, counter)
        branch.is_periodic = True
        steps = period * branch.steps_each
        first_step = self._pacer.position + (wanted - remainder) % period * branch.steps_each
        is_counter = branch.is_counter or (branch.is_counter is None and is_named)
        is_rare = bool(is_counter) and (steps > 1.5 or not branch.is_counter)
        if remainder == wanted:
            self._take(branch)
            branch.is_due = is_rare and branch.taken <= _TIMES_FOR_A_LEAK and self._is_planned(first_step + steps)
            if branch.is_due:
                self._pacer.ask_for_turn()
        elif self._takes_early(branch, is_rare and self._is_planned(first_step + steps * max(branch.taken - 1, 0))):
            self._pacer.awaited_steps += max(steps - 1, 0)
            return wanted
        return remainder

    def compare(self, key: Key, left: Any, name: str, right: Any, is_named: bool, exits: Exit | None) -> Any:
        if name == "in":
            is_list = type(left) is int and type(right) in (list, tuple, set) and all(type(n) is int for n in right)
            if not is_list or left in right or left > max(right, default=left - 1):
                return left in right
            name, right = "eq", max(right)
        test = getattr(operator, name)
        if type(left) not in _NUMBERS or type(right) not in _NUMBERS or not math.isfinite(gap := left - right):
            return test(left, right)
        branch = self._note(key, -abs(gap))
        branch.side = branch.side or math.copysign(1, gap)
        beyond = test(0 if name in ("eq", "ne") else -branch.side, 0)
        if gap * branch.side <= 0:
            branch.is_due = False
            self._stay_beyond(branch)
            return test(left, right)
        has_passed = branch.passed_at is not None and branch.value >= branch.passed_at
        if has_passed and (name not in ("eq", "ne") or branch.value == branch.passed_at):  # As all of one epoch is.
            self._stay_beyond(branch)
            return beyond
        steps = abs(gap) * branch.steps_each
        step = branch.first[1] - branch.first[0] * branch.steps_each
        is_clock = type(left) is type(right) is float or (type(gap) is float and not gap.is_integer())
        if exits:
            # One that begins to count after the first steps may be patience with a loss that never falls.
            is_known = branch.is_counter and branch.steps_each and not is_clock and branch.first[1] <= 2
            if loops := self._pacer.loops:
                loops[-1 if exits == "loop" else 0].exits[key] = step if is_known else math.inf
            is_planned = is_clock or self._is_planned(0.9 * step)
            return beyond if self.takes_exits and branch.is_counter and is_planned else test(left, right)
        is_counter = (
            branch.steps_each if branch.is_counter else branch.is_counter is None and is_named and self.is_early
        )
        may_recur = branch.passed_at is None or branch.value < branch.passed_at
        is_planned = is_clock or self._is_planned(step)
        if not self._takes_early(branch, bool(is_counter) and may_recur and is_planned):
            return test(left, right)
        branch.passed_at = branch.value
        self._pacer.awaited_steps += steps
        self._pacer.hold()
        return beyond

    def opaque(self, key: Key, outcome: Any, evaluates: bool) -> Any:
        """A test that calls something, such as `random() < 0.1` or `schedule.is_due()`."""
        if type(outcome) is not bool:
            return outcome
        branch = self._note(key, 0)
        if outcome:
            self._take(branch)
        self._pacer.looks_further |= not (outcome or evaluates)
        return self._takes_early(branch, evaluates and not outcome and not branch.taken) or outcome

    def _note(self, key: Key, value: float) -> Branch:
        pacer = self._pacer
        if (branch := self._branches.get(key)) is None:
            branch = self._branches[key] = Branch((value, pacer.position), value)
        start, start_position = branch.first
        if start < value < branch.value and not pacer.has_skipped:  # A counter may start again, but never goes back.
            branch.is_counter = False
        elif value > branch.value and branch.is_counter is not False:
            if value > start and not (branch.is_counter and pacer.has_skipped):
                branch.steps_each = (pacer.position - start_position) / (value - start)
            branch.is_counter = True
        if branch.before and len(pacer.steps) > branch.last_step:
            held_bytes, rise_bytes = self._memory()
            branch.keeps_more, branch.raises_peak = held_bytes > branch.before[0], rise_bytes > 1.01 * branch.before[1]
            branch.before = None
        branch.value, branch.last_step = value, len(pacer.steps)
        branch.tests += 1
        return branch

    def _take(self, branch: Branch) -> None:
        if self._pacer.steps:  # Before that, the optimizer has no state.
            branch.taken += 1
            branch.before = self._memory()

    def _stay_beyond(self, branch: Branch) -> None:
        """A leak that begins at a threshold needs a few turns to show, and more if the loop held its first anyway."""
        self._take(branch)
        if branch.taken <= _TIMES_FOR_A_LEAK + 2 and branch.keeps_more:
            self._pacer.ask_for_turn()

    def _takes_early(self, branch: Branch, will_come: bool) -> bool:
        """Once. Then again while it keeps memory, to measure the leak, or for as long as it raises the peak."""
        pacer = self._pacer
        times = MAX_STEPS if branch.raises_peak else _TIMES_FOR_A_LEAK + 1 if branch.keeps_more else 1
        pacer.is_rising |= will_come and branch.raises_peak and branch.taken >= times and pacer.has_skipped
        branch.is_due = will_come and (branch.taken < times or branch.before is not None)
        if not branch.is_due:
            return False
        self._pacer.ask_for_turn()
        if branch.before or not pacer.may_intervene or self._waits(branch):
            return False
        self._take(branch)
        self._under_way, self.is_early, pacer.has_skipped = branch, True, True
        return True

    def _waits(self, branch: Branch) -> bool:
        """One at a time, so that a leak has one period. A threshold may end the loop, so those come last."""
        others = [self._under_way] if self._under_way else []
        others += [each for each in self._branches.values() if each.is_periodic and not branch.is_periodic]
        return any(
            other is not branch
            and other.is_due
            and other.last_step >= branch.last_step - 2
            and other.tests <= branch.tests + 1  # One that is tested less often may lie within the other.
            for other in others
        )

    def _is_planned(self, step: float) -> bool:
        return step <= (self._pacer.planned_steps or math.inf) + 1

    def _memory(self) -> tuple[int, int]:
        return self._pacer.card.allocated_bytes, self._pacer.steps[-1].rise_bytes
