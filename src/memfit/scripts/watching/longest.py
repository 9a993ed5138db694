"""Find the worst batches that a DataLoader can yield, by the lengths of its examples."""

import copy
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler, TensorDataset

from memfit.core.units import MIB
from memfit.simulator.recorder import Recorder

SCAN_SECONDS, _WHOLE_SCAN_SECONDS = 20, 90
"""The longer is spent only where that is enough to read everything."""
_MAX_KEPT_BATCHES, _MAX_KEPT_SIZE = 4096, 32 * MIB
_ALLOCATIONS_IN_A_BATCH, _MAX_ALLOCATIONS = 16, 50_000
_MAX_EXAMPLES = 5_000_000
_SAMPLE = 64
_MIN_TEXT_CHARACTERS = 128  # Beside numbers, a shorter string is taken for a name or a path.

Lengths = tuple[int, ...]
"""One figure for each field of an example."""


@dataclass(frozen=True)
class Search:
    batches: list[Any] = field(default_factory=list)
    """The indices of each, or a stream's batches themselves. Empty if lengths do not vary."""
    scanned: int = 0
    examples: int = 0
    is_capped: bool = True
    """The examples that were not read can be taken to be no longer."""


class Stream:
    """Reads ahead in an iterator, and keeps its first items, its two largest and its last."""

    def __init__(self, items: Iterator[Any], recorder: Recorder, limit: float, last: int = 0) -> None:
        self.first: deque[Any] = deque()
        self.last: deque[Any] = deque(maxlen=last)
        self.count, self.is_whole, self.has_ended = 0, True, False
        self._sizes: Counter[int] = Counter()
        largest: dict[int, Any] = {}
        start, allocations, total = time.monotonic(), len(recorder.allocations), 0
        for item in items:
            size = item if type(item) is int else sum(_lengths(item))
            self._sizes[size] += 1
            self.count, total, on_card = self.count + 1, total + size, len(recorder.allocations) - allocations
            if not last and (
                self.count == 1 or (self.count <= _MAX_KEPT_BATCHES and total < _MAX_KEPT_SIZE and not on_card)
            ):
                self.first.append(item)
            self.last.append(item)
            largest.setdefault(size, item)
            if len(largest) > 2:
                del largest[min(largest)]
            if self.count >= limit:
                break
            seconds = time.monotonic() - start
            allowed = _WHOLE_SCAN_SECONDS if seconds / self.count * limit < _WHOLE_SCAN_SECONDS else SCAN_SECONDS
            if seconds > allowed or on_card > min(_ALLOCATIONS_IN_A_BATCH * self.count, _MAX_ALLOCATIONS):
                self.is_whole = False
                break
        else:
            self.has_ended = True
        self.largest = [largest[size] for size in sorted(largest, reverse=True)]

    @property
    def is_capped(self) -> bool:
        return self.is_whole or is_capped(self._sizes)


def length_of(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, OverflowError):
        return None


def is_capped(sizes: Counter[int]) -> bool:
    """Packing makes all lengths equal, and truncation heaps them up at the limit."""
    counts = [sizes[size] for size in sorted(sizes, reverse=True)[:4]]
    return len(counts) < 2 or counts[0] > 2 * max(counts[1:]) + 2


def find_longest(loader: DataLoader[Any]) -> Search:
    if isinstance(loader.dataset, TensorDataset):
        return Search()
    with torch.random.fork_rng(devices=[]):
        sampler = _of_every_rank(loader.batch_sampler)
        sampled = sampler or ([index] for index in _of_every_rank(loader.sampler))
        batches = [list(batch) for batch in itertools.islice(sampled, _MAX_EXAMPLES // (loader.batch_size or 1))]
        indices = list(dict.fromkeys(itertools.chain.from_iterable(batches)))
        lengths = _scan(loader.dataset, indices)
    examples = (
        max(len(indices), length_of(loader.dataset) or 0) if len(indices) > 0.99 * _MAX_EXAMPLES else len(indices)
    )
    if len(set(lengths.values())) < 2:
        return Search([], len(lengths), examples)
    if _is_plain(sampler) and not isinstance(sampler.sampler, SequentialSampler):
        worst = _worst_of_any_order(lengths, len(batches[0]))
    else:
        worst = _worst_of(batches, lengths)
    return Search(
        worst, len(lengths), examples, len(lengths) == examples or is_capped(Counter(map(sum, lengths.values())))
    )


def _is_plain(sampler: Any) -> TypeGuard[BatchSampler]:
    """torchdata has a subclass of the same name, which only adds a state."""
    return isinstance(sampler, BatchSampler) and type(sampler).__name__ == "BatchSampler"


def _of_every_rank(sampler: Any) -> Any:
    """The longest batch may fall to a rank that is not run."""
    if isinstance(sampler, DistributedSampler):
        whole = copy.copy(sampler)
        whole.num_replicas, whole.rank, whole.num_samples = 1, 0, sampler.total_size
        return whole
    if _is_plain(sampler):
        return BatchSampler(_of_every_rank(sampler.sampler), sampler.batch_size, sampler.drop_last)
    if type(sampler).__name__ == "BatchSamplerShard":  # Accelerate deals out the batches of another, or parts of each.
        dealt = sampler.batch_sampler
        if sampler.split_batches and _is_plain(dealt):
            return BatchSampler(dealt.sampler, dealt.batch_size // sampler.num_processes, dealt.drop_last)
        return sampler if sampler.split_batches else dealt
    return sampler


def collate(loader: DataLoader[Any], indices: list[Any]) -> Any:
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:
        return loader.collate_fn(dataset[indices[0]])
    fetch_many = getattr(dataset, "__getitems__", None)
    return loader.collate_fn(fetch_many(indices) if fetch_many else [dataset[index] for index in indices])


def _worst_of_any_order(lengths: dict[Any, Lengths], size: int) -> list[list[Any]]:
    """The longest examples, and the same with one short one: a batch with no padding has no mask, or another kernel."""
    by_total = sorted(lengths, key=lambda index: sum(lengths[index]), reverse=True)
    fields = range(min(map(len, lengths.values())))
    longest_in_a_field = [max(by_total, key=lambda index: lengths[index][each]) for each in fields]
    longest_in_a_field.sort(key=lambda index: sum(lengths[index]), reverse=True)
    longest = list(dict.fromkeys([*longest_in_a_field, *by_total[:size]]))
    if size == 1:  # Nothing is padded, so the runner-up takes the second turn.
        return [longest[:1], longest[1:2] or longest[:1]]
    return [longest[:size], [*longest[: size - 1], by_total[-1]]]


def _worst_of(batches: list[list[Any]], lengths: dict[Any, Lengths]) -> list[list[Any]]:
    """The batch with the most places once padded, and the one with the most pairs of them, as attention counts."""

    def padded(batch: list[Any]) -> int:
        return sum(map(max, zip(*(lengths[index] for index in batch), strict=False)))

    scanned = [batch for batch in batches if all(index in lengths for index in batch)]
    return [max(scanned, key=lambda batch: len(batch) * padded(batch) ** power) for power in (1, 2) if scanned]


def _scan(dataset: Any, indices: list[Any]) -> dict[Any, Lengths]:
    if table := _arrow_lengths(dataset):
        return {index: table[index] for index in indices}
    lengths: dict[Any, Lengths] = {}
    start = time.monotonic()
    for index in indices:
        lengths[index] = _lengths(dataset[index])
        seconds = time.monotonic() - start
        too_slow = seconds / len(lengths) * len(indices) > _WHOLE_SCAN_SECONDS
        if too_slow and (seconds > SCAN_SECONDS or (len(lengths) == _SAMPLE and len(set(lengths.values())) == 1)):
            break
    return lengths


def _arrow_lengths(dataset: Any) -> list[Lengths]:
    """A table of `datasets` knows the length of each list without reading it."""
    if type(dataset).__module__ != "datasets.arrow_dataset" or dataset.format["type"] == "custom":
        return []
    import pyarrow.compute

    rows: list[Lengths] = []
    for table in dataset.with_format("arrow").iter(batch_size=10_000):
        lists = [column for column in table.columns if "list<" in str(column.type).partition("item")[0]]
        if not lists or any(not pyarrow.types.is_primitive(column.type.value_type) for column in lists):
            return []
        if not _has_token_ids(table.column_names) and any("string" in str(kind) for kind in table.schema.types):
            return []
        sizes = (pyarrow.compute.list_value_length(column).fill_null(0).to_pylist() for column in lists)
        rows += zip(*sizes, strict=True)
    return rows


def _lengths(example: Any) -> Lengths:
    """Text counts unless its token ids are there too, since the collator or the loop must then be reading it."""
    fields = list(_fields(example))
    numbers = [size_of(each) for each in fields if not isinstance(each, str)]
    if max(numbers, default=0) <= 1:
        return tuple(map(size_of, fields))
    if isinstance(example, Mapping) and _has_token_ids(example):
        return tuple(numbers)
    texts = (len(each) for each in fields if isinstance(each, str))
    return (*numbers, *(length * (length >= _MIN_TEXT_CHARACTERS) for length in texts))


def _has_token_ids(names: Iterable[Any]) -> bool:
    return any(str(name).endswith("input_ids") for name in names)


def _fields(example: Any) -> Iterator[Any]:
    if isinstance(example, Mapping):
        return itertools.chain.from_iterable(map(_fields, example.values()))
    if isinstance(example, tuple) or hasattr(type(example), "__dataclass_fields__"):
        return iter(example if isinstance(example, tuple) else vars(example).values())
    return iter([example])


def size_of(value: Any) -> int:
    if hasattr(value, "shape"):
        return torch.Size(value.shape).numel()
    if hasattr(value, "width") and hasattr(value, "height"):
        return value.width * value.height
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, Sequence):
        is_flat = isinstance(value, (str, bytes)) or not value or isinstance(value[0], (int, float))
        return len(value) if is_flat else sum(map(size_of, value))
    return 1
