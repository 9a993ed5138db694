"""Compare a simulated run with the failure in a log, at any sequence length and batch size.

A step makes the same requests at every size, and each is constant, linear or quadratic in the length. So traces at two
lengths and two batches stand for thousands, and the length at which a request has a given size is a quadratic's root.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memfit.allocator.blocks import Block, block_bytes, segment_bytes
from memfit.allocator.caching import CachingAllocator, CardFull
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.trace import Allocation, Phase, Trace
from memfit.core.units import GIB, KIB, MIB
from memfit.diagnosis.messages import Figures
from memfit.diagnosis.stacks import Frame

NEAR_SHARE = 0.15
"""How far another release of the libraries, or another loop, may move the allocated total."""
_SLIVER_SHARE = 0.03
"""What the allocator may add to the tensors, by not splitting a block that is under 1 MiB too long."""
SCALING_ERROR_BYTES = 64 * MIB
"""Kernels pad some tensors to a multiple of 8 or 32, which no curve follows."""
_STEPS_REPLAYED = 4  # The cache can go on splitting after the requests have begun to repeat.
_QUADRATIC_RATIO = 3.2  # At twice the length. A count of chunks less one may nearly triple.


class Curve(NamedTuple):
    """Bytes, by the length."""

    square: float
    linear: float
    constant: float

    def at(self, seq: float) -> float:
        return (self.square * seq + self.linear) * seq + self.constant

    def reaches(self, size_bytes: float) -> float:
        """The length from which it is above that size. The form also holds where there is no square."""
        rise = size_bytes - self.constant
        if rise < 0:
            return 0.0
        slope = self.linear + math.sqrt(max(self.linear**2 + 4 * self.square * rise, 0))
        return 2 * rise / slope if slope > 1e-6 else math.inf


class Scaling:
    def __init__(self, trace: Trace, seq: int, batch: int, longer: Trace | None, wider: Trace | None) -> None:
        """`longer` has twice the length and `wider` twice the batch. Without one, that size is the only one."""
        self.trace, self._batch = trace, batch
        sizes = [each.size_bytes for each in trace.allocations]
        doubled = zip(trace.allocations, _sizes_in(longer, trace), strict=True)
        self._curves = [_fitted(allocation, seq, size) for allocation, size in doubled]
        self._is_per_example = [wide > 1.5 * size for size, wide in zip(sizes, _sizes_in(wider, trace), strict=True)]

    def curves(self, batch: int) -> list[Curve]:
        times = batch / self._batch
        return [
            Curve(*(times * term for term in curve)) if is_per_example and times != 1 else curve
            for curve, is_per_example in zip(self._curves, self._is_per_example, strict=True)
        ]


def _requests(trace: Trace, curves: list[Curve]) -> Iterator[tuple[int, Curve]]:
    """Each allocation in turn, with what is in use just before it."""
    square = linear = constant = 0.0
    for event in (event for step in trace.steps for event in step):
        if event >= 0:
            yield event, Curve(square, linear, constant)
        sign, curve = (1, curves[event]) if event >= 0 else (-1, curves[~event])
        square, linear, constant = square + sign * curve[0], linear + sign * curve[1], constant + sign * curve[2]


def _sizes_in(other: Trace | None, trace: Trace) -> list[int]:
    """Requests are paired by where they were made, since a kernel may take scratch space at only one of the sizes."""
    found = dict(_keyed(other)) if other else {}
    return [found.get(key, size) for key, size in _keyed(trace)]


def _keyed(trace: Trace) -> Iterator[tuple[object, int]]:
    seen: Counter[object] = Counter()
    for each in trace.allocations:
        place = each.site, each.dtype, len(each.shape)
        seen[place] += 1
        yield (place, seen[place]), each.size_bytes


def _fitted(allocation: Allocation, seq: int, doubled_bytes: int) -> Curve:
    size_bytes = allocation.size_bytes
    if doubled_bytes <= size_bytes:
        return Curve(0, 0, size_bytes)
    if doubled_bytes > _QUADRATIC_RATIO * size_bytes and allocation.dtype:
        square = (doubled_bytes - 2 * size_bytes) / (2 * seq**2)
        return Curve(square, size_bytes / seq - square * seq, 0)
    return Curve(0, (doubled_bytes - size_bytes) / seq, 2 * size_bytes - doubled_bytes)


class Lead(NamedTuple):
    """The lengths at which one request of a run is the log's."""

    event: int
    held: Curve
    lengths: range
    close_lengths: range
    """Those at which the log's allocated total may be met exactly, with nothing before it too large for the GPU."""


class Oom(NamedTuple):
    event: int
    step: int
    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class Target:
    """The failure to reproduce."""

    figures: Figures
    phase: Phase | None
    frame: Frame | None
    """The innermost that is not PyTorch's."""
    room_bytes: int
    settings: AllocatorSettings

    def printed(self, size_bytes: int) -> int:
        """PyTorch reports the segment that it asked the driver for."""
        return segment_bytes(block_bytes(size_bytes), self.settings)

    def is_request(self, size_bytes: int) -> bool:
        """Other tools, and cudaMallocAsync, report the tensor itself."""
        requested = self.figures.requested or 0
        return any(
            abs(size - requested) <= _rounding_bytes(requested) for size in (self.printed(size_bytes), size_bytes)
        )

    def cannot_load(self, trace: Trace) -> bool:
        sizes = trace.allocations
        loaded_bytes = sum(sizes[e].size_bytes if e >= 0 else -sizes[~e].size_bytes for e in trace.steps[0])
        return loaded_bytes > self.room_bytes * (1 + NEAR_SHARE)

    def possible_events(self, trace: Trace) -> set[int]:
        """Line numbers move between releases, and functions seldom do."""
        sites = {index: each.site for index, each in enumerate(trace.allocations)}
        in_phase = {index for index, site in sites.items() if self.phase in (None, site.phase)}
        if self.frame is None:
            return in_phase
        start, end = f"{self.frame.file}:", f" in {self.frame.function.rpartition('.')[2]}"
        return {i for i in in_phase if sites[i].line.startswith(start) and sites[i].line.endswith(end)} or in_phase

    def leads(self, trace: Trace, curves: list[Curve], lengths: range) -> Iterator[Lead]:
        possible, allocated = self.possible_events(trace), self.figures.allocated
        smallest, largest = self._request_bounds()
        near_limit = close_limit = math.inf
        for event, held in _requests(trace, curves):
            size = curves[event]
            if event in possible and (fitting := _between(size, smallest, largest, lengths, near_limit)):
                close = range(0)
                if allocated is not None:
                    low, high = allocated * (1 - _SLIVER_SHARE), allocated + SCALING_ERROR_BYTES
                    close = _between(held, low, high, fitting, close_limit)
                    fitting = _between(held, allocated * (1 - NEAR_SHARE), allocated * (1 + NEAR_SHARE), fitting)
                if fitting:
                    yield Lead(event, held, fitting, close)
            after = Curve(held[0] + size[0], held[1] + size[1], held[2] + size[2])
            close_limit = min(close_limit, after.reaches(self.room_bytes))
            near_limit = min(near_limit, after.reaches(self.room_bytes * (1 + NEAR_SHARE)))

    def replay(self, trace: Trace, sizes: Sequence[int], oldest_first: bool) -> tuple[Oom | None, int]:
        """Where a run with these sizes runs out of memory, and how many events it took to find out."""
        allocator = CachingAllocator(self.room_bytes, self.settings, oldest_first=oldest_first)
        blocks: dict[int, Block] = {}
        work, handed_on = 0, trace.handed_on()
        repeats = [trace.steps[-1]] * (_STEPS_REPLAYED + 1 - len(trace.steps)) * (handed_on is not None)
        for step, events in enumerate((*trace.steps, *repeats)):
            if step >= len(trace.steps):
                blocks.update({earlier: blocks.pop(later) for later, earlier in (handed_on or {}).items()})
            allocator.synchronize()
            for done, event in enumerate(events):
                if event < 0:
                    for stream in trace.allocations[~event].used_on:
                        allocator.record_stream(blocks[~event], stream)
                    allocator.release(blocks.pop(~event))
                    continue
                if event in trace.synchronized_before:
                    allocator.synchronize()
                if event in trace.cache_emptied_before:  # DeepSpeed empties it as it starts.
                    allocator.empty_cache()
                try:
                    blocks[event] = allocator.allocate(sizes[event], trace.allocations[event].stream)
                except CardFull:
                    return Oom(event, step, allocator.allocated_bytes, allocator.reserved_bytes), work + done
            work += len(events)
        return None, work

    def distance(self, oom: Oom, size_bytes: int) -> float:
        """By how many bytes its totals would print otherwise than the log's. Infinite for another request."""
        allocated, reserved = self.figures.allocated, self.figures.reserved
        if allocated is None or not self.is_request(size_bytes):
            return math.inf
        off_reserved = 0 if reserved is None else abs(oom.reserved_bytes - reserved) - 2 * _rounding_bytes(reserved)
        return max(off_reserved, abs(oom.allocated_bytes - allocated) - _rounding_bytes(allocated), 0)

    def agrees_to_the_digit(self, oom: Oom) -> bool:
        """Since 2.1 the unused part is printed by itself, and under a GiB that is to a hundredth of a MiB."""
        unused = self.figures.unused or 0
        return 0 < unused < GIB and abs(oom.reserved_bytes - oom.allocated_bytes - unused) <= 64 * KIB

    def _request_bounds(self) -> tuple[float, float]:
        requested = self.figures.requested or 0
        low, high = requested - _rounding_bytes(requested), requested + _rounding_bytes(requested)
        if requested == self.printed(1):
            return 0, high
        if requested == self.printed(2 * MIB):
            return MIB, high
        may_be_rounded = requested > GIB or requested % (2 * MIB) == 0
        return low - 2 * MIB * may_be_rounded, high


def _rounding_bytes(size_bytes: int) -> float:
    """Half of the last digit that is printed."""
    return 0.00501 * (GIB if size_bytes >= GIB else MIB if size_bytes >= MIB else KIB)


def _between(curve: Curve, low: float, high: float, lengths: range, limit: float = math.inf) -> range:
    """Those of the lengths at which the curve lies between two sizes."""
    first, last = curve.reaches(low), min(curve.reaches(high), limit, lengths.stop)
    if first > last:
        return range(0)
    start, stop = ((bound - lengths.start) / lengths.step for bound in (first, last))
    return lengths[max(math.ceil(start), 0) : max(math.floor(stop + 1e-9) + 1, 0)]
