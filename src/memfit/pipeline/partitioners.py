"""Choose where to cut a row of units, and which card gets each stage. This is arithmetic only.

`contiguous` is PipeDream's optimal split (Narayanan et al., 2019). `mixed` follows FTPipe's mixed-pipe (Eliad et al.,
2021): it cuts more stages than there are cards, packs them, and improves the packing step by step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise, product
from typing import NamedTuple

from memfit.core.partition import Stage, most_in_flight, timetable

_STAGES_PER_CARD = 1.25, 1.5, 2, 3
_MOST_STAGES = 64


@dataclass(frozen=True)
class Unit:
    """A piece of the model, after which a cut may lie. Its figures are for one micro-batch."""

    last: str
    """The module with which it ends."""
    opens: str | None
    """The block in the middle of which it ends, if any."""
    forward_seconds: float
    backward_seconds: float
    kept_bytes: int
    """From forward until backward."""
    rise_bytes: int
    """Above that, at the most."""
    state_bytes: int
    """Its own weights, with their gradients and optimizer state."""
    update_seconds: float
    """Its share of the optimizer's step."""
    cut_bytes: int
    cut_seconds: float
    """What a cut after it carries, and what that costs each side in each direction."""


@dataclass(frozen=True)
class Tie:
    """A weight that several units use. Each card that has any of them holds it once."""

    state_bytes: int
    units: frozenset[int]


@dataclass(frozen=True)
class Graph:
    units: tuple[Unit, ...]
    ties: tuple[Tie, ...]


class Placement(NamedTuple):
    bounds: tuple[int, ...]
    """Stage `n` has the units from `bounds[n]` up to `bounds[n + 1]`."""
    ranks: tuple[int, ...]

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Each stage's rank, start and end."""
        return zip(self.ranks, self.bounds, self.bounds[1:], strict=False)


def step_seconds(stages: Sequence[Stage], schedule: str, micro_batches: int) -> float:
    """Without the update. An asynchronous pipeline never empties, so its busiest rank sets the pace."""
    if schedule != "async":
        return max(turn.end_seconds for turn in timetable(stages, schedule, micro_batches))
    ranks = {stage.rank for stage in stages}
    return micro_batches * max(
        sum(s.forward_seconds + s.backward_seconds for s in stages if s.rank == r) for r in ranks
    )


@dataclass
class Cutter:
    graph: Graph
    budgets_bytes: Sequence[int]
    schedule: str
    micro_batches: int
    may_open: bool

    def __post_init__(self) -> None:
        units = self.graph.units
        self._sums = {
            name: list(accumulate((getattr(unit, name) for unit in units), initial=0))
            for name in ("forward_seconds", "backward_seconds", "update_seconds", "kept_bytes", "state_bytes")
        }
        self._rises = [
            [0] * start + list(accumulate((u.rise_bytes for u in units[start:]), max)) for start in range(len(units))
        ]
        self.cuts = [0, *(number + 1 for number, unit in enumerate(units) if self.may_open or not unit.opens)]

    def contiguous(self, by_memory: bool = False) -> Placement:
        """The split whose busiest card is least busy, of those that fit. If none fits, the one that is least over."""
        count = len(self.budgets_bytes)

        def fullness(rank: int, start: int, end: int) -> float:
            return self._bytes([(start, end, count - 1 - rank)]) / self.budgets_bytes[rank]

        def load(rank: int, start: int, end: int) -> float:
            return sum(self._seconds(start, end)) if fullness(rank, start, end) <= 1 else math.inf

        bounds = (not by_memory and self._least_worst(count, load)) or self._least_worst(count, fullness)
        return Placement(bounds, tuple(range(count)))

    def interleaved(self) -> Placement:
        ranks = tuple(range(len(self.budgets_bytes))) * 2
        return self._improved(Placement(self._even(len(ranks)), ranks), may_move=False)

    def mixed(self) -> Iterator[Placement]:
        cards = len(self.budgets_bytes)
        most = self.micro_batches // 2 + 1 if self.schedule == "async" else _MOST_STAGES
        counts = {min(math.ceil(share * cards), len(self.cuts) - 1, max(most, cards)) for share in _STAGES_PER_CARD}
        for count in sorted({cards, *counts}):
            # Dealt out and back, so that the embeddings and a head that is tied to them tend to meet.
            ranks = tuple(min(n % (2 * cards), 2 * cards - 1 - n % (2 * cards)) for n in range(count))
            bounds, ranks = _merged(self._improved(Placement(self._even(count), ranks), may_move=True))
            if len(set(self.budgets_bytes)) == 1:  # Equal cards are numbered in the order in which they start.
                ranks = tuple(map(list(dict.fromkeys(ranks)).index, ranks))
            yield Placement(bounds, ranks)

    def step_seconds(self, placement: Placement) -> float:
        stages = [Stage(rank, (), 0, (), *self._seconds(start, end)) for rank, start, end in placement.spans()]
        return step_seconds(stages, self.schedule, self.micro_batches)

    def bytes_by_rank(self, placement: Placement) -> list[int]:
        spans: list[list[tuple[int, int, int]]] = [[] for _ in self.budgets_bytes]
        for number, (rank, start, end) in enumerate(placement.spans()):
            spans[rank].append((start, end, len(placement.ranks) - 1 - number))
        return list(map(self._bytes, spans))

    def fullness(self, placement: Placement) -> float:
        return max(
            used / budget for used, budget in zip(self.bytes_by_rank(placement), self.budgets_bytes, strict=True)
        )

    def loads(self, placement: Placement) -> list[float]:
        seconds = [0.0] * len(self.budgets_bytes)
        for rank, start, end in placement.spans():
            seconds[rank] += sum(self._seconds(start, end))
        return seconds

    def _total(self, name: str, start: int, end: int) -> float:
        return self._sums[name][end] - self._sums[name][start]

    def _seconds(self, start: int, end: int) -> tuple[float, float]:
        units = self.graph.units
        messages = units[end - 1].cut_seconds + (units[start - 1].cut_seconds if start else 0)
        forward, backward = (self._total(name, start, end) for name in ("forward_seconds", "backward_seconds"))
        backward += self._total("update_seconds", start, end) / self.micro_batches
        recomputes = self.schedule == "async" and end < len(units)
        return forward + messages, backward + messages + forward * recomputes

    def _bytes(self, spans: list[tuple[int, int, int]]) -> int:
        """Of one card, which has stages from a start to an end, each at some depth."""
        units, total, rise = self.graph.units, 0.0, 0.0
        for start, end, depth in spans:
            kept = self._total("kept_bytes", start, end)
            recomputed = kept * (self.schedule == "async")
            held = kept - recomputed + (units[start - 1].cut_bytes if start else 0)
            rise = max(rise, self._rises[start][end - 1] + recomputed)
            in_flight = most_in_flight(self.schedule, depth, len(self.budgets_bytes), self.micro_batches)
            total += self._total("state_bytes", start, end) + in_flight * held
        for tie in self.graph.ties:
            total += tie.state_bytes * any(start <= unit < end for start, end, _ in spans for unit in tie.units)
        return int(total + rise)

    def _even(self, count: int) -> tuple[int, ...]:
        return self._least_worst(count, lambda _, start, end: sum(self._seconds(start, end)))

    def _least_worst(self, count: int, cost: Callable[[int, int, int], float]) -> tuple[int, ...]:
        """The bounds of so many stages whose greatest cost is least. Empty if every choice has an infinite one."""
        best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, (0,))}
        for number in range(count):
            later: dict[int, tuple[float, float, tuple[int, ...]]] = {}
            for start, (worst, squares, bounds) in best.items():
                for end in (cut for cut in self.cuts if cut > start):
                    if (own := cost(number, start, end)) == math.inf:
                        break
                    found = max(worst, own), squares + own**2, (*bounds, end)  # Squares even out the other stages.
                    later[end] = min(found, later.get(end, found))
            best = later
        return best[self.cuts[-1]][2] if self.cuts[-1] in best else ()

    def _improved(self, placement: Placement, may_move: bool) -> Placement:
        def badness(candidate: Placement) -> tuple[float, float]:
            joined = _merged(candidate)
            sizes = zip(self.bytes_by_rank(joined), self.budgets_bytes, strict=True)
            return sum(max(used - budget, 0) for used, budget in sizes), sum(load**4 for load in self.loads(joined))

        def neighbours() -> Iterator[Placement | None]:
            """Each is made from the placement as it is by then."""
            count = len(placement.ranks)
            for (first, end), way in product(combinations(range(1, count + 1), 2), (-1, 1)):
                yield self._shifted(placement, range(first, end), way)
            if may_move:
                for number, rank in product(range(count), range(len(self.budgets_bytes))):
                    yield _reassigned(placement, {number: rank})
                for one, other in combinations(range(count), 2):
                    yield _reassigned(placement, {one: placement.ranks[other], other: placement.ranks[one]})

        least, has_improved = badness(placement), True
        while has_improved:
            has_improved = False
            for candidate in filter(None, neighbours()):
                if (found := badness(candidate)) < least:
                    placement, least, has_improved = candidate, found, True
        return placement

    def _shifted(self, placement: Placement, numbers: range, way: int) -> Placement | None:
        """Moving a run of cuts together passes work between stages that are far apart."""
        bounds = tuple(
            self.cuts[self.cuts.index(bound) + way] if number in numbers else bound
            for number, bound in enumerate(placement.bounds)
        )
        return Placement(bounds, placement.ranks) if all(start < end for start, end in pairwise(bounds)) else None


def _reassigned(placement: Placement, rank_by_stage: dict[int, int]) -> Placement | None:
    """None if that would leave a card idle."""
    ranks = tuple(rank_by_stage.get(number, rank) for number, rank in enumerate(placement.ranks))
    return Placement(placement.bounds, ranks) if set(placement.ranks) <= set(ranks) else None


def _merged(placement: Placement) -> Placement:
    """Neighbours on one card are one stage."""
    ranks = placement.ranks
    firsts = [number for number in range(len(ranks)) if not number or ranks[number] != ranks[number - 1]]
    return Placement((*(placement.bounds[n] for n in firsts), placement.bounds[-1]), tuple(ranks[n] for n in firsts))
