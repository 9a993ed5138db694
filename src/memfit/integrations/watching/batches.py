"""The shapes of the batches that a script trains on, and the peak that each size reaches."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from memfit.integrations.watching.longest import is_capped


class Batches:
    def __init__(self) -> None:
        self.peak_by_size: dict[int, int | None] = {}
        self.refusals_seen = 0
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
        return math.prod(shape)

    def begin(self, module: torch.nn.Module, batch: torch.Tensor | None, refusals: int) -> None:
        if refusals > self.refusals_seen:
            self.note_failure()
        self.refusals_seen = refusals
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


def first_tensor(args: Iterable[Any], kwargs: Mapping[Any, Any]) -> torch.Tensor | None:
    """A call's main input: the token ids if it names them."""
    for value in (kwargs.get("input_ids"), *args, *kwargs.values()):
        if isinstance(value, Mapping):
            value = first_tensor((), value)
        elif isinstance(value, (list, tuple)):
            value = first_tensor(value[:4], {})
        if isinstance(value, torch.Tensor):
            return value
    return None
