"""`--maximize`: the longest sequence, or the largest micro-batch, that any recipe fits.

A size's load is the share of its budget that the leanest recipe takes, so a size fits if that is at most 1.
"""

import functools
from collections.abc import Callable

from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.limits import MAX_TOKENS
from memfit.planning.knobs import Problem, Split
from memfit.planning.search import ATTEMPTS, EXTRA_CUT_SHARE, Search, lacking_bytes

_SHORTEST_SEQ = 16
_SIZE_STEPS = 128  # Large sizes are round numbers, less than a hundredth apart.
_GROWTH = 16
_MOST_FRAGMENTATION = 0.15
_NEARLY_FULL = 0.97

_Rounding = Callable[[int], int]


def longest(problem: Problem, splits: list[Split], at_most: int | None = None) -> Forecast:
    """If nothing fits, the forecast is for the shortest length."""
    whole = problem.pinning({"context_parallel": None})  # It may not divide the usual length.
    traits = Search(whole.with_job(seq=None, global_tokens=None), splits[:1]).candidates.traits
    if traits.job.seq is None:
        raise InputError(f"--maximize seq: {traits.job.task} has no sequence length. Try --maximize batch.")
    limit = min(filter(None, (at_most, traits.longest_seq, MAX_TOKENS // splits[0][0])))
    global_tokens = problem.job.global_tokens
    shortest = min(max(_SHORTEST_SEQ, global_tokens if isinstance(global_tokens, int) else 0), limit)
    parts = problem.pinned.get("context_parallel") or 1

    def search_at(seq: int) -> Search:
        return Search(problem.with_job(seq=max(seq - seq % parts, parts)), splits)

    return _largest(search_at, shortest, limit, lambda seq: _round(seq, 8))


def largest_batch(problem: Problem, splits: list[Split] | None) -> Forecast:
    """Among `splits`, or else any batch with no accumulation."""
    if splits:
        return _largest(lambda place: Search(problem, [splits[place - 1]]), 1, len(splits), lambda place: place)
    job = Search(problem, [(1, 1)]).candidates.traits.job
    limit = MAX_TOKENS // max(job.seq or 1, job.target_seq or 1)
    return _largest(lambda batch: Search(problem, [(batch, 1)]), 1, limit, _round)


def _largest(search_at: Callable[[int], Search], low: int, high: int, rounded: _Rounding) -> Forecast:
    """Outlines say which size to try. Each size that fails its full simulation lowers the load that they may reach."""
    search_at = functools.cache(search_at)
    outlined_load = functools.cache(lambda size: search_at(size).least_load())

    def largest_within(load: float) -> int:
        return _solve(lambda size: outlined_load(size) / load, low, high, rounded)

    allowed_load = 1 - _fragmentation_share(search_at(largest_within(1)))
    for attempt in range(1, ATTEMPTS + 1):
        size = largest_within(allowed_load)
        if size == low and attempt > 1:
            break
        search = search_at(size)
        search.candidates.budget_bytes = int(search.candidates.budget_bytes * allowed_load)
        forecast = search.run(attempts=1)[0]
        if forecast.verdict in ("fits", "unknown") or size == low:
            return forecast
        high = size - 1
        if forecast.peak_site.phase == "evaluation":  # Outlines do not see it.
            break
        over_share = lacking_bytes(forecast) / forecast.peak_reserved_bytes
        allowed_load = outlined_load(size) * (1 - over_share - EXTRA_CUT_SHARE * attempt**3)
    # The outlines are too far off, so full simulations find the size alone.
    return search_at(_solve(lambda size: _simulated_load(search_at(size)), low, high, rounded)).run()[0]


def _fragmentation_share(search: Search) -> float:
    stranded_bytes = search.candidates.stranded_bytes(search.leanest())
    return min(stranded_bytes / max(search.candidates.budget_bytes, 1), _MOST_FRAGMENTATION)


def _simulated_load(search: Search) -> float:
    forecast = search.confirm_leanest()
    load = 1 + (forecast.margin_bytes - forecast.headroom_bytes) / forecast.device.memory_bytes
    # A retry, or the host's memory, can fail a size that leaves the margin.
    return load if forecast.fits else max(load, 1 + EXTRA_CUT_SHARE)


def _solve(load: Callable[[int], float], low: int, high: int, rounded: _Rounding) -> int:
    """The largest size that fits, or `low` if none does. It grows the size until one fails, and then narrows down."""
    if load(low) > 1:
        return low
    while low < high:
        larger = min(high, low * _GROWTH)
        if load(larger) > 1:
            return _narrow(load, low, larger, rounded)
        low = larger
    return low


def _narrow(load: Callable[[int], float], fits: int, fails: int, rounded: _Rounding) -> int:
    """Memory is nearly linear in the size, so interpolation needs few tries."""
    bisects = False
    while True:
        width = fails - fits
        share = 0.5 if bisects else (1 - load(fits)) / (load(fails) - load(fits))
        next_round_size = next(size for size in range(fits + 1, 2 * fits + 16) if rounded(size) == size)
        size = max(rounded(fits + int(share * width)), next_round_size)
        if size >= fails:
            return fits
        fits, fails = (size, fails) if load(size) <= 1 else (fits, size)
        # Where memory curves, interpolation creeps up from one side. A bisection between its steps ends that.
        bisects = not bisects and fails - fits > width / 2 and load(fits) < _NEARLY_FULL


def _round(size: int, least_step: int = 1) -> int:
    step = max(least_step, 1 << (size // _SIZE_STEPS).bit_length() >> 1)
    return size // step * step
