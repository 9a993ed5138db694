"""Stand between a script and its DataLoaders: serve the longest batches early, and cut loops short once they repeat."""

import copy
import itertools
import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from memfit.core.errors import summarise
from memfit.core.forecast import Finding, Leak
from memfit.core.patches import around
from memfit.scripts.watching.leaks import steps_to_fill
from memfit.scripts.watching.longest import Search, Stream, collate, find_longest, is_capped, length_of
from memfit.scripts.watching.pacing import PATIENCE_ALLOCATIONS, Pacer
from memfit.simulator.imports import when_imported

_USUAL_STEPS = 2  # Run before the longest batches, where the script is long enough to have both.
_STEPS_FOR_BOTH = 6
_EVALUATION_BATCHES = 10
_LONGEST_EVALUATION_BATCHES = 2, 3
_GROWTH_FROM_BATCH = 6
_NEGLIGIBLE_SHARE = 0.001
_CAP_LENGTHS = "Padding or truncating to a fixed length would settle it, as would --steps all."


class Batches:
    """The shapes of the batches that a script trains on, and the peak that each batch size reaches."""

    def __init__(self) -> None:
        self.peak_by_size: dict[int, int | None] = {}
        self.errors_seen = self.most_elements = 0
        self._shapes: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)
        """Those that each module has trained on, since two networks may each have a fixed shape of their own."""
        self._own_sizes: defaultdict[int, list[int]] = defaultdict(list)
        """The same in elements, without the steps whose sizes memfit chose."""
        self._in_pass: tuple[int, tuple[int, ...]] | None = None
        self._largest_by_size: dict[int, tuple[int, ...]] = {}
        self._size: int | None = None

    @property
    def largest_shape(self) -> tuple[int, ...]:
        """Of those that fitted, if any did."""
        fitted = [shape for size, shape in self._largest_by_size.items() if self.peak_by_size[size] is not None]
        return max(fitted or self._largest_by_size.values(), key=math.prod, default=())

    @property
    def lengths_vary(self) -> bool:
        examples = ({shape[1:] for shape in shapes} for shapes in self._shapes.values())
        return any(len(shapes) > len(set(map(len, shapes))) for shapes in examples)

    @property
    def sizes_vary(self) -> bool:
        """In any dimension: packed and graph batches vary in their first."""
        return any(len(set(shapes)) > 1 for shapes in self._shapes.values())

    @property
    def is_open_ended(self) -> bool:
        """Sizes go up and down, and show no limit."""
        series = self._own_sizes.values()
        return any(len(set(sizes)) > 2 and _wanders(sizes) and not is_capped(Counter(sizes)) for sizes in series)

    def note_backward(self, is_chosen: bool) -> int:
        """The number of elements in the batch."""
        if self._in_pass is None:
            return 0
        (module, shape), self._in_pass = self._in_pass, None
        self._shapes[module].append(shape)
        self._own_sizes[module] += [] if is_chosen else [math.prod(shape)]
        self.most_elements = max(self.most_elements, math.prod(shape))
        return math.prod(shape)

    def begin(self, module: torch.nn.Module, batch: torch.Tensor | None, oom_errors: int) -> None:
        if oom_errors > self.errors_seen:
            self.note_failure()
        self.errors_seen = oom_errors
        self._size = len(batch) if batch is not None and batch.dim() else None
        if batch is not None and self._size is not None:
            self.peak_by_size.setdefault(self._size, 0)
            self._in_pass = id(module), tuple(batch.shape)
            shapes = tuple(batch.shape), self._largest_by_size.get(self._size, ())
            self._largest_by_size[self._size] = max(shapes, key=math.prod)

    def note_peak(self, peak_bytes: int) -> None:
        if self._size is not None and (earlier := self.peak_by_size[self._size]) is not None:
            self.peak_by_size[self._size] = max(earlier, peak_bytes)

    def note_failure(self) -> None:
        if self._size is not None:
            self.peak_by_size[self._size] = None


def _wanders(sizes: list[int]) -> bool:
    """As data does. A schedule, or a search for the batch size, seldom changes its direction."""
    falls = [later < earlier for earlier, later in itertools.pairwise(sizes) if later != earlier]
    return sum(one != other for one, other in itertools.pairwise(falls)) >= max(2, len(falls) // 100)


class _Baseline(NamedTuple):
    """Where an evaluation stood part-way through, from which its growth is measured."""

    bytes_by_gpu: dict[int, int]
    blocks: int
    allocations: int


class _Feed:
    """One pass over a loader."""

    def __init__(self, loader: DataLoader[Any], batches: Any, loaders: "Loaders") -> None:
        self.loader, self.batches, self._loaders = loader, batches, loaders
        self.served = 0
        self.first_step = len(loaders.pacer.steps)
        self.evaluates = False
        self.baseline: _Baseline | None = None
        self.read_ahead: deque[Any] = deque()
        self.has_gap = False
        """More was read ahead than could be kept."""
        self.turn = loaders.turns

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batches"), name)

    def __next__(self) -> Any:
        return self._loaders.next_batch(self)


class Loaders:
    def __init__(self, pacer: Pacer, after_evaluation: Callable[[], None]) -> None:
        self.pacer, self._recorder, self._card = pacer, pacer.recorder, pacer.card
        self._after_evaluation = after_evaluation
        self.evaluation_leaks: list[Leak] = []
        """Evaluations that were left while their memory was still growing."""
        self.served = self.turns = 0
        self._latest: Callable[[], _Feed | None] = lambda: None
        self._training: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._searches: weakref.WeakKeyDictionary[DataLoader[Any], Search] = weakref.WeakKeyDictionary()
        self._stream_lengths: weakref.WeakKeyDictionary[DataLoader[Any], int] = weakref.WeakKeyDictionary()
        self._doubts: dict[str, str] = {}
        self._has_read_ahead = False
        self._serves_until_step: int | None = None
        self._longest_served = 0
        self._longest_sizes: list[int] = []
        self._always_grows = pacer.card.grows

    @property
    def serves_longest(self) -> bool:
        """A framework may fetch one batch ahead, so the longest ones reach one step further than they are served."""
        return self._serves_until_step is not None and len(self.pacer.steps) <= self._serves_until_step

    @property
    def is_evaluating(self) -> bool:
        feed = self._latest()
        return feed is not None and bool(self._training) and feed.loader not in self._training

    def install(self) -> None:
        @around(DataLoader, "__iter__")
        def iterate(original: Any, loader: DataLoader[Any]) -> _Feed:
            return _Feed(loader, original(loader), self)

        @when_imported("torchdata.stateful_dataloader", since=(0, 8))
        def follow_stateful(module: Any) -> None:
            around(module.StatefulDataLoader, "__iter__")(iterate)

    def stream_length(self, loader: Any) -> int | None:
        return self._stream_lengths.get(loader) if isinstance(loader, DataLoader) else None

    def note_turn(self) -> None:
        """One of the script's own loops has taken a step. That loop is the one to cut, and not a loader it draws on."""
        self.turns += 1

    def note_stream(self, stream: Stream) -> None:
        self._has_read_ahead = True
        if not stream.is_capped:
            read = f"read {stream.count:,} batches ahead"
            self._doubts["data-streamed"] = (
                f"The data is streamed and its sequence lengths vary. memfit {read}, and a later one may be longer."
            )

    def note_training(self) -> None:
        if (feed := self._latest()) is not None and not feed.evaluates:
            self._training.add(feed.loader)

    def note_evaluation(self) -> None:
        if (feed := self._latest()) is not None and feed.loader not in self._training:
            feed.evaluates = True

    def note_pass(self, size: int) -> bool:
        """Whether it may have run on one of the longest batches."""
        self._longest_sizes += [size] * self.serves_longest
        return self.serves_longest

    def after_step(self) -> None:
        if self._serves_until_step is not None and not self.serves_longest:
            self._card.grows = self._always_grows

    @property
    def shows_longest(self) -> bool:
        return bool(self._longest_served or self._has_read_ahead)

    def findings(self, batches: Batches) -> Iterator[Finding]:
        """For a run that did not meet all of its data."""
        sizes = self._longest_sizes[1 : self._longest_served]  # The first may have been fetched before them.
        is_truncated = self._has_read_ahead and len(sizes) > 1 and set(sizes) == {max(self._longest_sizes)}
        if not is_truncated and (batches.sizes_vary or len(self._longest_sizes) < 2):
            yield from (Finding(code, f"{text} {_CAP_LENGTHS}", "no-verdict") for code, text in self._doubts.items())
        if batches.is_open_ended and not (self.shows_longest or self._doubts or self._recorder.oom_errors):
            text = "Sequence lengths vary, and with no DataLoader to search, a later batch may be longer."
            yield Finding("lengths-vary", f"{text} {_CAP_LENGTHS}", "no-verdict")
        if self._longest_served and not self._longest_sizes:
            text = "Sequence lengths vary, and the run was stopped before it met the longest batch."
            yield Finding("longest-batch-not-reached", f"{text} --steps 4 would settle it.", "no-verdict")

    def next_batch(self, feed: _Feed) -> Any:
        trains = feed.loader in self._training
        try:
            if self._cuts_epoch(feed) if trains else feed.evaluates and self._cuts_evaluation(feed):
                self.pacer.has_skipped = True
                raise StopIteration
            self.pacer.has_skipped |= feed.has_gap and not feed.read_ahead
            batch = feed.read_ahead.popleft() if feed.read_ahead else next(feed.batches)
        except StopIteration:
            if feed.evaluates:
                self._end_evaluation(feed)
            raise
        self._latest = weakref.ref(feed)
        feed.served += 1
        self.served += 1
        longest = self._longest_for_training(feed) if trains else self._longest_for_evaluation(feed)
        if longest is None:
            return batch
        if _is_stream(feed.loader):
            feed.read_ahead.appendleft(batch)
            return copy.deepcopy(longest)
        return collate(feed.loader, longest)

    def _cuts_epoch(self, feed: _Feed) -> bool:
        pacer = self.pacer
        is_nested = feed.turn == self.turns and len(pacer.steps) > feed.first_step
        return is_nested and pacer.skips_to_end and not pacer.framework_skips

    def _longest_for_training(self, feed: _Feed) -> Any:
        steps = len(self.pacer.steps)
        if feed.loader not in self._searches:
            if self.pacer.is_tuning or (steps < _USUAL_STEPS and self._has_steps_for_both(feed)):
                return None
            if self._search(feed).batches:
                self._serves_until_step = max(steps, 1) + 2 + _is_stream(feed.loader)
                # The script would meet this batch hours later: show all that it needs, unless it handles the error.
                self._card.grows |= not self._recorder.oom_errors
        batches = self._searches[feed.loader].batches
        if not batches or steps >= (self._serves_until_step or 0):
            return None
        self._longest_served += 1
        return batches[(self._longest_served - 1).bit_count() % 2]  # Each kind comes both first and later in a step.

    def _has_steps_for_both(self, feed: _Feed) -> bool:
        pacer = self.pacer
        passes = pacer.steps[-1].passes if pacer.steps else feed.served
        planned = pacer.planned_steps or (length_of(feed.loader) or _STEPS_FOR_BOTH * passes) // passes
        return min(planned, pacer.limit if isinstance(pacer.limit, int) else planned) >= _STEPS_FOR_BOTH

    def _longest_for_evaluation(self, feed: _Feed) -> Any:
        """Only where the evaluation will be cut short, since its metrics may count on its order."""
        is_long = (length_of(feed.loader) or math.inf) > _EVALUATION_BATCHES
        if not (feed.evaluates and self.pacer.skipping and is_long and feed.served - 1 in _LONGEST_EVALUATION_BATCHES):
            return None
        batches = (self._searches.get(feed.loader) or self._search(feed)).batches
        return batches[feed.served % 2] if batches else None

    def _search(self, feed: _Feed) -> Search:
        try:
            search = self._read_ahead(feed) if _is_stream(feed.loader) else find_longest(feed.loader)
        except Exception as error:
            search = Search()
            self._doubts["data-not-searched"] = (
                f"The data could not be searched for its longest batch. {summarise(error)}"
            )
        if not search.is_capped:
            reach = f"only {search.scanned:,} of its {search.examples:,} examples"
            self._doubts["data-partly-searched"] = (
                f"The data is slow to read, so {reach} were searched for the longest batch."
            )
        self._searches[feed.loader] = search
        return search

    def _read_ahead(self, feed: _Feed) -> Search:
        pacer, limit = self.pacer, (length_of(feed.loader) or math.inf) - feed.served
        if pacer.limit == "all":
            return Search()
        if pacer.planned_steps and pacer.steps and not feed.evaluates:
            limit = min(limit, (pacer.planned_steps - pacer.position) * math.ceil(feed.served / len(pacer.steps)))
        stream = Stream(feed.batches, self._recorder, limit)
        self.note_stream(stream)
        feed.read_ahead, feed.has_gap = stream.first, stream.count > len(stream.first)
        if stream.has_ended:
            self._stream_lengths[feed.loader] = feed.served + stream.count
        return Search(stream.largest if len(stream.largest) > 1 else [])

    def _cuts_evaluation(self, feed: _Feed) -> bool:
        bytes_by_gpu, allocations = self._card.bytes_by_gpu, len(self._recorder.allocations)
        if feed.served == _GROWTH_FROM_BATCH:
            feed.baseline = _Baseline(bytes_by_gpu, len(self._recorder.held_since(0)), allocations)
        if feed.baseline is None or feed.served <= _GROWTH_FROM_BATCH + 1:
            return False
        leaks = (self._growth(feed, feed.baseline, *each) for each in bytes_by_gpu.items())
        leak = min(filter(None, leaks), key=lambda each: each.fills_at, default=None)
        if not self._card.has_grown:  # Past that, it has no room to measure.
            self.evaluation_leaks[:] = [leak] if leak else []
        out_of_patience = allocations - feed.baseline.allocations > PATIENCE_ALLOCATIONS
        has_repeated = self.pacer.skipping and feed.served >= _EVALUATION_BATCHES and leak is None
        cuts = has_repeated or (out_of_patience and self.pacer.limit is None)
        feed.baseline = None if cuts else feed.baseline
        return cuts

    def _growth(self, feed: _Feed, start: _Baseline, gpu: int, held_bytes: int) -> Leak | None:
        device = self._card.device
        planned = length_of(feed.loader) or self.stream_length(feed.loader)
        growth_bytes = (held_bytes - start.bytes_by_gpu.get(gpu, 0)) // (feed.served - _GROWTH_FROM_BATCH)
        if growth_bytes <= 0 or growth_bytes * (planned or 10**6) < _NEGLIGIBLE_SHARE * device.memory_bytes:
            return None
        lines: Counter[str] = Counter()
        for index in self._recorder.held_since(start.allocations):
            allocation = self._recorder.allocations[index]
            lines[allocation.site.lines] += allocation.size_bytes * (allocation.gpu == gpu)
        # Growth in no more blocks means that each batch is concatenated to the others, which then exist twice.
        copies = 2 if len(self._recorder.held_since(0)) <= start.blocks else 1
        spare_bytes = device.usable_bytes - held_bytes - (copies - 1) * growth_bytes * feed.served
        fills_at = feed.served + steps_to_fill(spare_bytes, copies * growth_bytes)
        line = max(lines, key=lines.__getitem__, default="")
        return Leak("evaluation batch", line, growth_bytes, fills_at, planned, gpu)

    def _end_evaluation(self, feed: _Feed) -> None:
        if feed.baseline is not None and not self._card.has_grown:  # It ran whole, so its growth is in the peak.
            self.evaluation_leaks.clear()
        self._after_evaluation()


def _is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)
