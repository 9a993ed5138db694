"""The longest length, or the largest micro-batch, that any recipe fits."""

import functools
from collections.abc import Callable

from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.limits import MAX_TOKENS
from memfit.planning.problem import Problem
from memfit.planning.search import Search, lacking_bytes
from memfit.planning.splits import Split

_SHORTEST_SEQ = 16
_SIZE_STEPS = 128  # Large sizes are round numbers, less than a hundredth apart.
_GROWTH = 16
_ATTEMPTS = 4
_MOST_STRANDED = 0.15
_EXTRA_CUT_SHARE = 0.005
_NEARLY_FULL = 0.97


def longest(problem: Problem, splits: list[Split], at_most: int | None = None) -> Forecast:
    """If nothing fits, the forecast is for the shortest length."""
    traits = Search(problem.with_job(seq=None, global_tokens=None), splits[:1]).candidates.traits
    if traits.job.seq is None:
        raise InputError(f"--maximize seq: {traits.job.task} has no length. Try --maximize batch.")
    limits = at_most, traits.longest_seq, MAX_TOKENS // splits[0][0]
    global_tokens = problem.job.global_tokens
    limit = min(filter(None, limits))
    shortest = min(max(_SHORTEST_SEQ, global_tokens if isinstance(global_tokens, int) else 0), limit)
    return _largest(lambda seq: Search(problem.with_job(seq=seq), splits), shortest, limit, _round_length)


def largest_batch(problem: Problem, splits: list[Split] | None) -> Forecast:
    """Among `splits`, or else any batch with no accumulation."""
    if splits:
        return _largest(lambda place: Search(problem, [splits[place - 1]]), 1, len(splits), lambda place: place)
    job = Search(problem, [(1, 1)]).candidates.traits.job
    limit = MAX_TOKENS // max(job.seq or 1, job.target_seq or 1)
    return _largest(lambda batch: Search(problem, [(batch, 1)]), 1, limit, _round_size)


def _largest(search_at: Callable[[int], Search], low: int, high: int, rounded: Callable[[int], int]) -> Forecast:
    """Outlines say which size to try. Each one that fails its full simulation lowers what they may promise.

    Where they are too far off for that, as when evaluation sets the peak, full simulations find the size alone.
    """
    sizes = _Sizes(search_at)
    sizes.allow_for_fragmentation(_solve(sizes.load, low, high, rounded))
    for attempt in range(1, _ATTEMPTS + 1):
        size = _solve(sizes.load, low, high, rounded)
        if size == low and attempt > 1:
            break
        forecast = sizes.fastest(size)
        if forecast.verdict in ("fits", "unknown") or size == low:
            return forecast
        high = size - 1
        if forecast.peak_site.phase == "evaluation":
            break
        sizes.learn(size, forecast, extra_share=_EXTRA_CUT_SHARE * attempt**3)
    return sizes.search_at(_solve(sizes.simulated_load, low, high, rounded)).run()[0]


class _Sizes:
    """How much of its budget the leanest recipe takes at each size."""

    def __init__(self, search_at: Callable[[int], Search]) -> None:
        self.search_at = functools.cache(search_at)
        self._loads: dict[int, float] = {}
        self._allowed_load = 1.0

    def load(self, size: int) -> float:
        """By the outlines."""
        if size not in self._loads:
            self._loads[size] = self.search_at(size).least_load()
        return self._loads[size] / self._allowed_load

    def simulated_load(self, size: int) -> float:
        search = self.search_at(size)
        forecast = search.confirm(search.leanest())
        load = 1 + (forecast.margin_bytes - forecast.headroom_bytes) / forecast.device.memory_bytes
        # A retry, or the host's memory, can fail a size that leaves the margin.
        return load if forecast.fits else max(load, 1 + _EXTRA_CUT_SHARE)

    def allow_for_fragmentation(self, size: int) -> None:
        search = self.search_at(size)
        stranded_bytes = search.candidates.stranded_bytes(search.leanest())
        self._allowed_load -= min(stranded_bytes / max(search.candidates.budget_bytes, 1), _MOST_STRANDED)

    def fastest(self, size: int) -> Forecast:
        search = self.search_at(size)
        search.candidates.budget_bytes = int(search.candidates.budget_bytes * self._allowed_load)
        return search.run(attempts=1)[0]

    def learn(self, size: int, failed: Forecast, extra_share: float) -> None:
        over_share = lacking_bytes(failed) / failed.peak_reserved_bytes
        self._allowed_load = self._loads[size] * (1 - over_share - extra_share)


def _solve(load: Callable[[int], float], low: int, high: int, rounded: Callable[[int], int]) -> int:
    """The largest size with a load of at most 1. Memory is nearly linear in it, so interpolation needs few tries."""
    if load(low) > 1:
        return low
    while low < high and load(above := min(high, low * _GROWTH)) <= 1:
        low = above
    if low >= high:
        return low
    high, halves = above, False
    while True:
        share = 0.5 if halves else (1 - load(low)) / (load(high) - load(low))
        size = max(rounded(low + int(share * (high - low))), _next(low, rounded))
        if size >= high:
            return low
        width = high - low
        low, high = (size, high) if load(size) <= 1 else (low, size)
        # Where memory curves, interpolation creeps up from one side. A bisection between its steps ends that.
        halves = not halves and high - low > width / 2 and load(low) < _NEARLY_FULL


def _next(size: int, rounded: Callable[[int], int]) -> int:
    return next(above for above in range(size + 1, 2 * size + 16) if rounded(above) == above)


def _round_size(size: int, least_step: int = 1) -> int:
    step = max(least_step, 1 << (size // _SIZE_STEPS).bit_length() >> 1)
    return size // step * step


def _round_length(seq: int) -> int:
    return _round_size(seq, least_step=8)
