"""Changes to what is learned: what each would buy, and which to take where the user allows them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from memfit.core.errors import InputError, SimulationError
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.limits import MAX_TOKENS
from memfit.core.plan import Change, TradeOff
from memfit.planning.candidates import Candidate
from memfit.planning.knobs import Problem, Split
from memfit.planning.search import Search, lacking_bytes

Options = dict[str, Any]

LORA_RANK = 16
_WORTH_TAKING = 1.05


class _Prospect(NamedTuple):
    search: Search
    seconds: float
    """Infinite if nothing fits."""
    least_load: float
    """Zero if something does."""


def changes_to(job: Job, problem: Problem) -> Iterator[tuple[Change, Options]]:
    """From the mildest up. A shorter length is apart from these."""
    has_bf16 = not problem.device.emulates_bf16
    if job.precision == "fp32":
        yield "precision", {"precision": "amp-bf16" if has_bf16 else "amp-fp16"}
    if has_bf16 and job.precision not in ("bf16", "fp16"):
        yield "precision", {"precision": "bf16"}
    if job.optimizer in ("adam", "adamw") and job.lora is None:
        yield "adamw-8bit", {"optimizer": "adamw-8bit"}
    if job.lora is None:
        yield "lora", {"lora": LORA_RANK}
    if job.quantize is None:
        adapters = {} if job.lora else {"lora": LORA_RANK}
        yield "nf4", adapters | {"quantize": "nf4"} | ({"no_upcast": True} if job.precision in ("bf16", "fp16") else {})


def take_allowed(search: Search, allowed: tuple[Change, ...]) -> tuple[Search, Options]:
    """A change is taken if the job needs it to fit, or is clearly faster with it."""
    offered = [options for change, options in changes_to(search.problem.job, search.problem) if change in allowed]
    if not offered:
        return search, {}
    prospects: dict[str, _Prospect] = {}

    def prospect(changes: list[Options]) -> _Prospect:
        if (key := repr(_merged(changes))) not in prospects:
            prospects[key] = _prospect(search, _merged(changes))
        return prospects[key]

    def gains(more: list[Options], fewer: list[Options]) -> bool:
        new, old = prospect(more), prospect(fewer)
        return new.seconds * _WORTH_TAKING < old.seconds or new.least_load < old.least_load

    taken: list[Options] = []
    for options in offered:
        if gains([*taken, options], taken):
            taken.append(options)
    for options in list(taken):  # A later change may have made an earlier one needless.
        if not gains(taken, others := [each for each in taken if each is not options]):
            taken = others
    return prospect(taken).search, _merged(taken)


def beside_a_winner(search: Search, recipe: Recipe) -> Iterator[TradeOff]:
    """Each change alone, with the winner's recipe. Offloading the optimizer's state would hide what they save of it."""
    offload = tuple(each for each in recipe.offload if each != "optimizer")
    recipe = dataclasses.replace(recipe, offload=offload, alloc_conf=search.problem.pinned.get("alloc_conf", ""))
    job = search.candidates.traits.job
    shorter: list[tuple[Change, Options]] = [("seq", {"seq": job.seq // 2})] if job.seq and job.seq > 1 else []
    before = search.candidates.sized(recipe)
    for change, options in (*changes_to(job, search.problem), *shorter):
        pinned = dataclasses.replace(search.problem, pinned=_savers_of(recipe))
        changed = _search_with(search, options, pinned, [(recipe.batch, recipe.grad_accum)])
        after = changed and changed.candidates.sized(Recipe(recipe.batch, recipe.grad_accum, **pinned.pinned))
        if before and after:
            yield _trade_off((change,), options, before, after, makes_it_fit=False)


def ways_out(search: Search) -> Iterator[TradeOff]:
    """Nothing fits. Each change alone, then more and more of them together until something does."""
    job, before = search.candidates.traits.job, search.leanest()

    def tried(changes: tuple[Change, ...], options: Options) -> TradeOff | None:
        if (changed := _search_with(search, options)) is None:
            return None
        after = changed.leanest()
        fits = changed.candidates.load(after) <= 1 and changed.confirm(after).fits
        return _trade_off(changes, options, before, after, fits)

    found = list(filter(None, (tried((change,), options) for change, options in changes_to(job, search.problem))))
    yield from found
    useful = [each for each in found if each.saved_bytes > 0]
    for count in range(2, len(useful) + 1) if not any(each.makes_it_fit for each in found) else ():
        changes = tuple(dict.fromkeys(each.changes[0] for each in useful[:count]))
        options = _merged([each.options for each in useful[:count]])
        if "lora" in options:  # The adapters' state is small in any case.
            options.pop("optimizer", None)
            changes = tuple(change for change in changes if change != "adamw-8bit")
        together = tried(changes, options)
        if together and (together.makes_it_fit or count == len(useful)):
            yield together
            break
    has_room = before.floor_bytes < search.candidates.budget_bytes
    shorter = longest(search.problem, search.splits[:1], at_most=job.seq) if job.seq and has_room else None
    if shorter and shorter.fits and (changed := _search_with(search, {"seq": shorter.seq})):
        yield _trade_off(("seq",), {"seq": shorter.seq}, before, changed.leanest(), makes_it_fit=True)


def _prospect(search: Search, options: Options) -> _Prospect:
    changed = _search_with(search, options) if options else search
    if changed is None:
        return _Prospect(search, math.inf, math.inf)
    if ranked := changed.ranked():
        return _Prospect(changed, ranked[0].seconds, 0)
    return _Prospect(changed, math.inf, changed.least_load())


def _search_with(
    search: Search, options: Options, problem: Problem | None = None, splits: list[Split] | None = None
) -> Search | None:
    try:
        return Search((problem or search.problem).with_job(**options), splits or search.splits)
    except (InputError, SimulationError):  # It does not suit this model, or the rest of the job.
        return None


def _savers_of(recipe: Recipe) -> Options:
    """Without the optimizer's implementation, which a changed job may not have."""
    own = {name: value for name, value in vars(recipe).items() if value}
    return {name: value for name, value in own.items() if name not in ("batch", "grad_accum", "optimizer_impl")}


def _merged(changes: list[Options]) -> Options:
    return {name: value for options in changes for name, value in options.items()}


def _trade_off(
    changes: tuple[Change, ...], options: Options, before: Candidate, after: Candidate, makes_it_fit: bool
) -> TradeOff:
    return TradeOff(
        changes, options, before.peak_bytes - after.peak_bytes, before.seconds / after.seconds, makes_it_fit
    )


# JOINED: The longest length, or the largest micro-batch, that any recipe fits.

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
