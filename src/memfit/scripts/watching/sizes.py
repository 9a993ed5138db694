"""Run now the sizes that a script would reach at a later step: `128 * 2 ** (step // 2000)`, or a rare random draw.

Only the expressions that size tensors see the later step. They all see the same one, so a batch that shrinks as its
sequences grow does so here too.
"""

import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from memfit.core.forecast import Finding
from memfit.scripts.watching.leaks import LONG_RUN_STEPS
from memfit.scripts.watching.longest import size_of
from memfit.scripts.watching.pacing import Loop, Pacer
from memfit.scripts.watching.source import Key

_MAX_VALUES, _MAX_DRAWS, _SEARCH_SECONDS = 100_000, 20_000, 20
_MAX_STAGES, _MAX_SEARCHES = 12, 32
_STEPS_EACH = 2  # The second holds what the first left behind.
_LARGEST_DRAW, _SMALLEST_DRAW = math.inf, -math.inf

Value = tuple[float, ...]


@dataclass
class _Counter:
    origin: tuple[float, float, float]
    """Its value, the script's position and the steps skipped, when it began to count."""
    value: float
    position: float
    turns: dict[Loop, int]
    rate: float | None = None
    """For each step. Zero if it goes up and down."""
    loop: Loop | None = None
    """The outermost from one of whose turns to the next it has gone on counting."""
    restarts_in: Key | None = None


@dataclass
class _Size:
    step: int
    """The last at which it was computed."""
    seen: set[Value] = field(default_factory=set)
    due: dict[float, Value | None] = field(default_factory=dict)
    """The positions that are still to be run, each with its value if no other position is needed for that."""
    planned: set[float] = field(default_factory=set)
    searches: set[Any] = field(default_factory=set)
    counters: set[str] = field(default_factory=set)
    is_open: bool = False


@dataclass
class _Examples:
    """A list that the script takes its batches from."""

    identity: int
    counts: dict[int, int] = field(default_factory=dict)
    """How many it took at each step."""
    longest: int | None = None


class Sizes:
    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._sizes: dict[Key, _Size] = {}
        self._counters: dict[str, _Counter] = {}
        self._examples: dict[Key, _Examples] = {}
        self._growing: dict[Key, tuple[str, Loop | None]] = {}
        self._highest: dict[Key, tuple[Value, int]] = {}
        """With the step that reached it, since a length may grow within each step and start again."""
        self._read: set[str] = set()
        self._shown: float | None = None
        """The position that sizes are computed for, in place of the script's own."""
        self._since_step = self._step = 0
        self._is_searching = False
        self._draw_seconds = 0.0
        self._before: Value = ()

    @property
    def is_ahead(self) -> bool:
        """This step has the sizes of another."""
        return self._shown is not None and len(self._pacer.steps) < self._since_step + _STEPS_EACH

    def findings(self) -> Iterator[Finding]:
        """For a run that did not take all of its steps."""
        places = [key for key, size in self._sizes.items() if size.due or size.is_open]
        for key, (name, loop) in self._growing.items():
            is_followed = name in self._counters and self._counters[name].rate is not None
            places += [key] * (not is_followed and (loop is None or loop.has_gap))
        if places:
            lines = ", ".join(dict.fromkeys(f"{Path(file).name}:{line}" for file, line, _ in places))
            text = f"A size at {lines} changes as the run goes on, and memfit did not see it at its largest."
            remedy = "Replacing it with its largest value would settle it, as would --steps all."
            yield Finding("size-changes-later", f"{text} {remedy}", "no-verdict")

    def forget(self) -> None:
        """The training has taken every one of its steps."""
        self._sizes.clear()

    def follow(self, key: Key, compute: Callable[[], Any], draws: bool, *settings: Any) -> Any:
        pacer = self._pacer
        if not pacer.is_training:
            return compute()
        size, step = self._sizes.setdefault(key, _Size(0)), len(pacer.steps)
        if draws and size.step < step and torch.is_grad_enabled() and not size.planned and pacer.limit != "all":
            if size.step < step - 1:  # It is drawn now and then, and may not be again.
                size.planned.add(_LARGEST_DRAW)
                pacer.hold()
                return self._draw(compute, max)
            self._plan(size, {_LARGEST_DRAW: None, _SMALLEST_DRAW: None})
        size.step, self._read = step, set()
        self._move_on()
        result = compute()
        if not (value := _numbers(result)):
            size.due.clear()
            return result
        if draws and self._shown in (_LARGEST_DRAW, _SMALLEST_DRAW):
            result = self._draw(compute, max if self._shown == _LARGEST_DRAW else min)
        size.seen.add(value)
        size.counters |= self._read
        if not draws:
            self._search(size, compute, _numbers(settings), isinstance(result, bool))
        passed = -1 if pacer.skipped_steps else pacer.position
        due = ((at, each) for at, each in size.due.items() if at != self._shown and not 0 <= at <= passed)
        size.due = {at: each for at, each in due if each not in size.seen}
        if size.due or self._shown in size.planned:
            self._pacer.ask_for_turn()
        return result

    def pick(self, key: Key, items: Any, picked: Any, is_many: bool) -> Any:
        """For two steps, the longest example takes the place of the first."""
        step = len(self._pacer.steps)
        is_data = type(items) is list and len(items) > _MAX_STAGES and not isinstance(items[0], numbers.Real)
        if not (is_data and self._pacer.loops and torch.is_grad_enabled()):
            return picked
        if (examples := self._examples.get(key)) is None or examples.identity != id(items):
            examples = self._examples[key] = _Examples(id(items))
        is_first = step not in examples.counts
        examples.counts[step] = examples.counts.get(step, 0) + (len(picked) if is_many else 1)
        size = self._sizes.setdefault(key, _Size(step))
        size.step = step
        # Where the count varies, as under a budget of tokens, the longest would not be among so many.
        is_steady = is_first and len(examples.counts) == 4 and len(set(list(examples.counts.values())[:-1])) == 1
        if is_steady and len(set(lengths := list(map(size_of, items)))) > 1:
            examples.longest, size.planned = lengths.index(max(lengths)), set()
            self._plan(size, {_LARGEST_DRAW: None})
        self._move_on()
        if examples.longest is not None and examples.longest < len(items) and self._shown == _LARGEST_DRAW and is_first:
            size.due.clear()
            picked = [items[examples.longest], *picked[1:]] if is_many else items[examples.longest]
        if size.due or self._shown in size.planned:
            self._pacer.ask_for_turn()
        return picked

    def read(self, name: str, value: Any) -> Any:
        if type(value) not in (int, float) or not self._pacer.is_training:
            return value
        self._read.add(name)
        counter = self._counters[name] if self._is_searching and name in self._counters else self._note(name, value)
        if self._shown is None or math.isinf(self._shown) or not (counter.rate and self._is_counting(counter)):
            return value
        start, start_position, _ = counter.origin
        later = start + counter.rate * max(min(self._shown, self._last_position(counter)) - start_position, 0)
        return math.floor(later + 1e-6) if type(value) is int else later

    def before_update(self, value: Any) -> None:
        self._before = _numbers(value)

    def after_update(self, key: Key, name: str, is_counter: bool, value: Any) -> None:
        step, (highest, raised_at) = len(self._pacer.steps), self._highest.get(key, ((), 0))
        if (after := _numbers(value)) > highest:
            self._highest[key] = after, (raised_at := step)
        self._growing.pop(key, None)
        is_read = any(name in size.counters for size in self._sizes.values())
        is_training = self._pacer.steps and self._pacer.is_training
        if is_training and raised_at == step and after > self._before and (is_read or not is_counter):
            self._growing[key] = name, None if self._pacer.framework_skips else self._pacer.loops[-1]

    def _note(self, name: str, value: float) -> _Counter:
        pacer, turns = self._pacer, {loop: loop.turns for loop in self._pacer.loops}
        now = value, pacer.position, pacer.skipped_steps
        counter = self._counters.setdefault(name, _Counter(now, value, pacer.position, turns))
        if pacer.position == counter.position:
            return counter
        turned = next((loop for loop in turns if counter.turns.get(loop, loop.turns) != loop.turns), None)
        if value < counter.value or (turned and turned.key == counter.restarts_in):
            counter.origin, counter.restarts_in = now, turned.key if turned else counter.restarts_in
            if counter.loop in turns:
                counter.rate = 0
            elif counter.rate:
                self._pacer.ask_for_turn()  # Which shows the loop that it counts in now.
        else:
            start, start_position, skipped = counter.origin
            if value > counter.value and (counter.rate is None or (counter.rate and skipped == pacer.skipped_steps)):
                counter.rate = (value - start) / (pacer.position - start_position)
            counter.loop = next((loop for loop in turns if loop in (turned, counter.loop)), None)
        counter.value, counter.position, counter.turns = value, pacer.position, turns
        return counter

    def _is_counting(self, counter: _Counter) -> bool:
        return self._pacer.framework_skips or counter.loop in self._pacer.loops

    def _last_position(self, counter: _Counter) -> float:
        end = self._pacer.planned_steps or math.inf
        if (loop := counter.loop) and loop.steps_each and not self._pacer.framework_skips:
            end = min(end, loop.start + loop.length * loop.steps_each)
        return end - 1

    def _search(self, size: _Size, compute: Callable[[], Any], settings: Value, is_test: bool) -> None:
        """Compute it for each of the steps to come, and plan those that show its stages or its extremes."""
        pacer, counters = self._pacer, {name: self._counters[name] for name in self._read}
        if pacer.framework_skips:  # A trainer is stopped within its first epoch, whose length is not known here.
            whole = (name for name, each in counters.items() if type(each.value) is int)
            size.is_open |= any(name.endswith(("epoch", "batch_idx")) for name in whole)
            if size.is_open:
                return
        rising = [each for each in counters.values() if each.rate and self._is_counting(each)]
        search = settings, *(each.loop for each in rising)
        if not rising or search in size.searches or len(size.searches) == _MAX_SEARCHES:
            return
        if len(pacer.steps) < 3:  # A loop's exits are not known yet.
            return
        size.searches.add(search)
        counter = max(rising, key=self._last_position)
        start, end, rate = counter.origin[1], self._last_position(counter), counter.rate or 1
        span = LONG_RUN_STEPS if math.isinf(end) else max(end - start, 1)
        # Milestones are round numbers.
        stride = 10 ** max(math.ceil(math.log10(span * rate / _MAX_VALUES)), 0) / rate
        stride = stride if type(counter.value) is int else max(span / _MAX_VALUES, 1)
        positions = [*(start + each * stride for each in range(math.ceil(span / stride))), start + span]
        stages = self._stages(size, compute, positions)
        if math.isinf(end) and len(stages) > _MAX_STAGES:
            largest = max(stages, key=lambda at: math.prod(stages[at]))
            if largest > span / 2:  # It has no limit, and nor has the loop.
                size.is_open = True
                return
        if is_test:
            later = [at for at in list(stages)[1:] if at > pacer.position]
            self._plan(size, dict.fromkeys(later[:_MAX_STAGES] + later[-2:]))
            return
        first_at = {value: at for at, value in reversed(stages.items())}
        if len(first_at) > _MAX_STAGES:
            extremes = min(first_at, key=math.prod), max(first_at, key=math.prod), next(iter(first_at))
            first_at = {value: first_at[value] for value in extremes}
        self._plan(size, {at: value for value, at in first_at.items()})

    def _stages(self, size: _Size, compute: Callable[[], Any], positions: list[float]) -> dict[float, Value]:
        stages: dict[float, Value] = {}
        shown, deadline = self._shown, time.monotonic() + _SEARCH_SECONDS
        last: Value = ()
        self._is_searching = True
        for self._shown in positions:
            with suppress(Exception):  # The script may not compute it at every step.
                if (value := _numbers(compute())) != last:
                    stages[self._shown] = last = value
            if time.monotonic() > deadline:
                size.is_open = True
                break
        self._shown, self._is_searching = shown, False
        return stages

    def _plan(self, size: _Size, due: Mapping[float, Value | None]) -> None:
        size.due |= {at: value for at, value in due.items() if at not in size.planned and value not in size.seen}
        size.planned |= set(size.due)

    def _move_on(self) -> None:
        """Only as a step begins, so that all of it has the sizes of one position."""
        pacer, step = self._pacer, len(self._pacer.steps)
        is_new, self._step = step > self._step, step
        if not is_new or self.is_ahead:
            return
        due = (at for size in self._sizes.values() if size.step >= step - 1 for at in size.due)
        was_shown, self._shown = self._shown, min(due, default=None) if pacer.may_intervene else None
        if self._shown is not None:
            self._since_step, pacer.has_skipped = step, True
            if math.isfinite(self._shown):  # So that an OOM error is reported at its own step.
                pacer.awaited_steps = max(pacer.awaited_steps, self._shown - pacer.position)
        elif was_shown is not None and math.isfinite(was_shown):
            pacer.is_rising = False  # The end of the rise has been run.

    def _draw(self, compute: Callable[[], Any], extreme: Callable[..., Any]) -> Any:
        """The extreme of as many draws as the run has steps."""
        start, results = time.monotonic(), [compute()]
        for _ in range(min(self._pacer.planned_steps or _MAX_DRAWS, _MAX_DRAWS)):
            if self._draw_seconds + time.monotonic() - start > _SEARCH_SECONDS:
                break
            results.append(compute())
        self._draw_seconds += time.monotonic() - start
        return extreme(results, key=lambda each: math.prod(_numbers(each)))


def _numbers(value: Any) -> Value:
    """A number, or those in a stage's few settings."""
    if type(value) is int or isinstance(value, numbers.Real):
        return (value,)  # type: ignore[return-value]
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
        return tuple(number for part in parts for number in _numbers(part)) if len(value) <= _MAX_STAGES else ()
    is_single = getattr(value, "shape", None) in ((), (1,)) and not getattr(value, "is_cuda", False)
    return (value.item(),) if is_single else ()
