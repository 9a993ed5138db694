"""Follow a script's own training loops: learn how long they are, and skip to their last turns once they repeat."""

import builtins
import functools
import inspect
import itertools
import math
import os
import re
import runpy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import GeneratorType
from typing import Any, NoReturn

import torch

from memfit.core.patches import add, around
from memfit.scripts.watching import source, unwatched
from memfit.scripts.watching.branches import Branches
from memfit.scripts.watching.loaders import Loaders
from memfit.scripts.watching.longest import Stream, length_of
from memfit.scripts.watching.pacing import Loop, Pacer
from memfit.scripts.watching.size_source import SIZES
from memfit.scripts.watching.sizes import Sizes
from memfit.scripts.watching.source import Key
from memfit.simulator.recorder import is_users_own

_FRAMEWORKS = re.compile(
    r"accelerate|bitsandbytes|deepspeed|diffusers|\w*lightning\w*|memfit|peft|torch|transformers|trl"
)
"""Their loops are steered in their own terms, if they have any."""
_EPOCHS, _EPOCHS_FOR_A_LEAK = 2, 5
_MAX_SETTINGS = 16  # A list this short around a training loop holds settings, and each is tried.
_MAX_TURNS_PASSED_OVER = 2_000_000


class Loops:
    def __init__(self, pacer: Pacer, loaders: Loaders, stop: Callable[[], NoReturn]) -> None:
        self.branches, self.sizes = Branches(pacer), Sizes(pacer)
        self._pacer, self._active, self._loaders, self._stop = pacer, pacer.loops, loaders, stop
        self._items: Any = None
        self._owner = os.getpid(), threading.get_ident()
        self._stages: set[tuple[Key, ...]] = set()
        self._read_ahead: set[Key] = set()
        self._searched: weakref.WeakKeyDictionary[Any, Iterator[Any] | None] = weakref.WeakKeyDictionary()
        """What each generator that `next` draws on serves from now on. None if it reads a loader."""

    def install(self) -> None:
        for name, plain, reporter in (
            (source.LOOPS, unwatched.Loops, self),
            (source.BRANCHES, unwatched.Branches, self.branches),
            (SIZES, unwatched.Sizes, self.sizes),
        ):
            add(builtins, **{name: plain})
            for method in [each for each in vars(plain) if not each.startswith("_")]:
                around(plain, method)(functools.partial(_instead, getattr(reporter, method)))

        @around(SourceFileLoader, "get_code")
        def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
            if _FRAMEWORKS.fullmatch(name.partition(".")[0]):
                return original(loader, name)
            with suppress(OSError):
                text = loader.get_data(loader.path)
                # An installed package may hold the loop, as behind a console script.
                if is_users_own(loader.path) or (b"backward(" in text and b".step(" in text):
                    return source.compile_script(text, loader.path)
            return original(loader, name)

        add(runpy, compile=lambda text, file_name, _: source.compile_script(text, file_name))

    def note_items(self, items: Any) -> Any:
        self._items = items
        return items

    def turns(self, key: Key, *iterable: Any) -> Iterator[Any]:
        """A `while` has no iterable."""
        items, self._items = self._items, None
        iterator = iter(iterable[0]) if iterable else itertools.repeat(None)
        if (os.getpid(), threading.get_ident()) != self._owner:
            return iterator
        items = items.iterable if type(items).__module__.startswith("tqdm") else items
        length = length_of(items) if isinstance(items, Sized) else None
        return self._follow(Loop(key, items, math.inf if length is None else length, self._pacer.position), iterator)

    def pulled(self, iterator: Any) -> Any:
        """For `next(batches)`. Once the peak has settled, a generator is read ahead and serves its largest item."""
        is_ours = (os.getpid(), threading.get_ident()) == self._owner and self._active and torch.is_grad_enabled()
        if not (is_ours and isinstance(iterator, GeneratorType)):
            return iterator
        if iterator in self._searched:
            return self._searched[iterator] or iterator
        has_begun = inspect.getgeneratorstate(iterator) == inspect.GEN_SUSPENDED
        pacer, served = self._pacer, self._loaders.served
        item = list(itertools.islice(iterator, 1))
        if self._loaders.served > served:
            self._searched[iterator] = None
        elif item and has_begun and pacer.may_intervene:
            passes = max(pacer.steps[-1].passes, 1)
            limit = ((pacer.planned_steps or math.inf) - pacer.position) * passes
            stream = Stream(iterator, pacer.recorder, limit)
            self._loaders.note_stream(stream)
            largest = stream.largest[:1] * (2 * passes if len(stream.largest) > 1 else 0)
            # The search may have used it up, and the script still has steps to take.
            again = stream.largest[-1:] if stream.is_whole else []
            self._searched[iterator] = itertools.chain(largest, weakref.proxy(iterator), itertools.cycle(again))
            pacer.has_skipped = True
            pacer.hold()
        elif item and has_begun:
            pacer.ask_for_turn()
        return iter(item)

    def before_step(self) -> None:
        self.branches.is_early = False
        for loop in self._active:
            loop.has_begun_step = True
        if (stage := tuple(loop.key for loop in self._active)) not in self._stages:
            self._stages.add(stage)
            self._pacer.begin_stage()

    def _follow(self, loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
        """It holds no item while the script works on it, since that would keep a batch on the card."""
        pacer, has_cut = self._pacer, False
        self._active.append(loop)
        try:
            while not has_cut and (item := self._next(loop, iterator)):
                steps = len(pacer.steps)
                yield item.pop()
                loop.turns += 1
                if len(pacer.steps) > steps and loop.has_begun_step:
                    self._loaders.note_turn()
                    self._measure(loop)
                    has_cut = self._has_shown_enough(loop)
            if has_cut:
                yield from self._last_turns(loop, iterator)
            elif loop.steps_each and not pacer.has_skipped and len(self._active) == 1:
                pacer.is_rising, pacer.has_run_whole = False, True
                self.sizes.forget()
        finally:
            self._active.remove(loop)
            loop.items = ()  # Counters remember the loop, and its items may be tensors on the GPU.
        is_last = loop.steps_each and pacer.is_settled and not self._active
        if is_last and not source.ahead(sys._getframe(1), in_loop=True).may_use_card:
            self._stop()

    def _next(self, loop: Loop, iterator: Iterator[Any]) -> list[Any]:
        served = self._loaders.served
        item = list(itertools.islice(iterator, 1))
        loop.reads_loader |= self._loaders.served > served
        return item

    def _measure(self, loop: Loop) -> None:
        pacer = self._pacer
        loop.steps_each = (pacer.position - loop.start) / loop.turns
        loop.length = min(loop.length, self._loaders.stream_length(loop.items) or math.inf)
        for outer in self._active[: self._active.index(loop)]:
            outer.is_outer = True
        if not (pacer.framework_skips or any(each.is_ending for each in self._active)):
            self._plan()

    def _plan(self) -> None:
        position, end, whole = self._pacer.position, self._pacer.position, 0.0
        for loop in reversed(self._active):
            if steps_each := loop.steps_each or whole:
                turns_left = loop.length - loop.turns - (loop is not self._active[-1])
                end = min(end + steps_each * turns_left if turns_left else end, max(loop.exit_step, position))
                whole = end - loop.start
        self._pacer.planned_steps = round(end) if math.isfinite(end) else None

    def _has_shown_enough(self, loop: Loop) -> bool:
        is_wanted, loop.is_wanted = loop.is_wanted, False
        held_bytes, loop.held_bytes = loop.held_bytes, self._pacer.card.allocated_bytes
        if is_wanted or not self._pacer.may_skip or self._pacer.framework_skips or loop.turns == loop.length:
            return False
        if not loop.is_outer:
            return True
        if not isinstance(loop.items, range) and loop.length <= _MAX_SETTINGS:
            return False
        may_leak = 0 < held_bytes < loop.held_bytes
        return loop.turns >= (_EPOCHS_FOR_A_LEAK if may_leak else 1 if self._pacer.is_out_of_patience else _EPOCHS)

    def _last_turns(self, loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
        """The largest item and the last ones, which is where a schedule ends. Then the script's own way out."""
        pacer, count = self._pacer, math.ceil(1 / loop.steps_each)
        left, last = loop.length - loop.turns, []
        exit_step = min(each.exit_step for each in self._active)
        left = min(left, max(exit_step - pacer.position, 0) / loop.steps_each)
        rises_ever_faster = pacer.tracker.rises() and pacer.tracker.last_gain_exceeds(1.5)
        if rises_ever_faster or loop.reads_loader or isinstance(loop.items, itertools.count | None):
            pass
        elif isinstance(loop.items, range):
            last = _pass_over(loop.items[loop.turns :], iterator, round(left), count)
        elif loop.key not in self._read_ahead:
            self._read_ahead.add(loop.key)
            stream = Stream(iterator, pacer.recorder, left, count)
            self._loaders.note_stream(stream)
            last = [*stream.largest[:1] * count, *stream.last]
            if stream.is_whole and math.isinf(left):
                left, loop.length = stream.count, loop.turns + stream.count
                self._plan()
        steps = (left - len(last)) * loop.steps_each
        loop.is_ending, loop.has_gap = True, steps > 0
        pacer.has_skipped = True
        pacer.skipped_steps += max(steps, 0) if math.isfinite(steps) else 0
        takes_exits = loop.items is None or loop is self._active[0]
        if takes_exits and not last and loop.exits:
            last = list(itertools.islice(iterator, count))
        self.branches.takes_exits |= takes_exits
        try:
            last.reverse()
            while last:
                yield last.pop()
        finally:
            self.branches.takes_exits &= not takes_exits


def _instead(report: Callable[..., Any], _: Any, *args: Any) -> Any:
    return report(*args)


def _pass_over(rest: range, iterator: Iterator[Any], left: int, count: int) -> list[Any]:
    """The last `count` of the next `left` items."""
    start = max(left - count, 0)
    if type(iterator) is type(iter(rest)):  # Nothing wraps the range.
        return list(rest[start:left])
    return list(itertools.islice(iterator, start, left)) if left <= _MAX_TURNS_PASSED_OVER else []
