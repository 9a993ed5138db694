"""Answer a Goal for a job, on one device or on each of several."""

import dataclasses
import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import LAYOUT_OPTIONS, Recipe, reconcile
from memfit.core.limits import MAX_DEVICES
from memfit.core.plan import Advice, Goal, TradeOff
from memfit.pipeline.search import fastest_pipeline
from memfit.planning import trade_offs
from memfit.planning.candidates import Candidate
from memfit.planning.knobs import Problem, Setting, Split, shared_out, splits_of, splits_that_agree
from memfit.planning.search import Search
from memfit.planning.trade_offs import largest_batch, longest
from memfit.reports.flags import spell_options

RUNNERS_UP = 2


class _Outcome(NamedTuple):
    """Of the search in one layout."""

    results: list[Forecast]
    search: Search
    taken: trade_offs.Options

    @property
    def has_margin(self) -> bool:
        return self.results[0].fits


@dataclass
class Planner:
    """It keeps what it has found so far, for a caller that is interrupted."""

    problem: Problem
    """Its pinned settings may include the batch and the accumulation."""
    devices: Sequence[Device]
    goal: Goal
    explains: bool = True
    """Also find the runners-up and the trade-offs."""
    adds_devices: bool = False
    """If one device is not enough, find the fewest that are."""
    _finished: list[Advice] = field(default_factory=list)
    _search: Search | None = None
    _taken: trade_offs.Options = field(default_factory=dict)

    def __post_init__(self) -> None:
        pinned = dict(self.problem.pinned)
        self._notes: list[str] = []
        layout = Recipe(**{name: pinned[name] for name in LAYOUT_OPTIONS if name in pinned})
        self._ranks, self._is_pipeline = layout.copies, layout.parallel == "pipeline"
        self._may_pipe = layout.devices > 1 and pinned.keys().isdisjoint({"grad_accum", *LAYOUT_OPTIONS[1:]})
        if self._is_pipeline and (self.goal.maximize or self.goal.allow):
            raise InputError(
                "--maximize and --allow do not search pipelines. Leave them out, or try `memfit estimate`."
            )
        self.goal.check_shares(self._ranks)
        self._splits = self._read_splits(pinned.pop("batch", None), pinned.pop("grad_accum", None))
        if pinned.get("step_in_backward") and self._splits:
            self._splits = [split for split in self._splits if split[1] == 1] or self._splits
        self.problem = dataclasses.replace(self.problem, pinned=pinned)
        if self.goal.maximize and self.goal.allow:
            raise InputError("--allow is for the fastest recipe. With --maximize, give the changes as flags instead.")
        for device in self.devices:
            if device.speed is None:
                raise InputError(
                    f"{device.name} has no speed, so its recipes cannot be ranked. Start from a listed card."
                )

    def report_to(self, progress: Callable[[str], None]) -> None:
        self.problem = dataclasses.replace(self.problem, progress=progress)

    def advise(self) -> Advice:
        for device in self.devices:
            self._finished.append(self._for_device(dataclasses.replace(self.problem, device=device)))
        return self._together(self._finished)

    def so_far(self) -> Advice | Candidate | None:
        """Confirmed results if there are any, or else a candidate that only the outlines vouch for."""
        if self._finished:
            return self._together(self._finished)
        if self._search and self._search.confirmed:
            return self._together([Advice(self.goal, tuple(self._search.confirmed), taken=self._taken)])
        return self._search.promising if self._search else None

    def _read_splits(self, batch: int | None, grad_accum: int | None) -> list[Split] | None:
        """None leaves the batch free, for `--maximize batch`."""
        goal = self.goal
        if goal.maximize == "batch" and (batch or grad_accum):
            raise InputError("--maximize batch chooses the micro-batch. Leave --batch and --grad-accum out.")
        if goal.global_batch is None and goal.maximize == "batch":
            return None
        usual = 1 if goal.maximize else Recipe.batch
        total = goal.global_batch or (batch or usual) * (grad_accum or 1) * self._ranks
        if not (goal.global_batch or batch):
            self._notes.append(f"No --global-batch was given, so it is taken as {total}.")
        return splits_that_agree(total, self._ranks, batch, grad_accum)

    def _for_device(self, problem: Problem) -> Advice:
        goal, splits = self.goal, self._splits
        if goal.maximize:
            leanest = leanest_search(problem, splits or [(1, 1)]).problem if self._ranks > 1 else problem
            best = longest(leanest, splits) if splits and goal.maximize == "seq" else largest_batch(leanest, splits)
            return Advice(goal, (best,))
        assert splits is not None
        if self._is_pipeline:
            return Advice(goal, tuple(filter(None, [fastest_pipeline(problem, splits)])))
        explains = self.explains and len(self.devices) == 1 and problem.rehearse is None
        advice = self._fastest(problem, splits, explains)
        if self._may_pipe and problem.bounds.may_choose_layout and not advice.taken:
            advice = self._beside_a_pipeline(problem, splits, advice)
        may_add = explains and self.adds_devices and "devices" not in problem.pinned and problem.device.backend != "cpu"
        if may_add and advice.results[0].verdict == "does-not-fit":
            self._finished.append(advice)  # For an interruption.
            advice = on_fewest_devices(problem, splits, advice, functools.partial(self._fastest, explains=False))
            self._finished.pop()
        return advice

    def _beside_a_pipeline(self, problem: Problem, splits: list[Split], advice: Advice) -> Advice:
        best = advice.results[0]
        if self._search and self._search.candidates.traits.has_batch_norm:
            return advice
        every = [(batch, grad_accum * self._ranks) for batch, grad_accum in splits]
        try:
            piped = fastest_pipeline(problem, every, (best.fits and best.step_seconds) or math.inf)
        except InputError as refusal:
            return dataclasses.replace(advice, notes=(*advice.notes, f"No pipeline was weighed. {refusal}"))
        if piped is None or not piped.fits or _merit(piped) >= _merit(best):
            return advice
        others = [each for each in advice.results if each.fits]
        return dataclasses.replace(advice, results=(piped, *others[:RUNNERS_UP]), trade_offs=())

    def _search_layouts(self, problem: Problem, splits: list[Split], runners_up: int) -> _Outcome:
        """With several layouts, the runners-up are the best of the next ones."""
        if problem.pinned.get("devices", 1) == 1:
            layouts = [Search(problem, splits)]
        else:
            layouts = list(searches(problem, splits)) if self.goal.allow else by_promise(problem, splits)
        outcomes = []
        for layout in layouts:
            self._search, self._taken = trade_offs.take_allowed(layout, self.goal.allow)
            results = self._search.run(runners_up if len(layouts) == 1 else 0)
            outcomes.append(_Outcome(results, self._search, self._taken))
            if not self.goal.allow and sum(each.has_margin for each in outcomes) > runners_up:
                break
        best, *rest = sorted(outcomes, key=lambda each: _merit(each.results[0]))
        self._search, self._taken = best.search, best.taken
        others = [each.results[0] for each in rest if each.has_margin and each.taken == best.taken]
        return best._replace(results=[*best.results, *others][: 1 + runners_up])

    def _fastest(self, problem: Problem, splits: list[Split], explains: bool) -> Advice:
        goal = self.goal
        results, search, taken = self._search_layouts(problem, splits, RUNNERS_UP if explains else 0)
        if results[0].verdict == "unknown":
            return Advice(goal, (results[0],), taken=taken)
        if not results[0].is_worth_trying and "seq" in goal.allow and results[0].seq:
            shorter = longest(search.problem, splits, at_most=results[0].seq)
            if shorter.is_worth_trying:
                return Advice(goal, (shorter,), taken=taken | {"seq": shorter.seq}, notes=tuple(_remarks(search)))
        offers: Iterator[TradeOff] = iter(())
        if explains and (results[0].is_worth_trying or results[0].peak_site.phase != "evaluation"):
            fits = results[0].fits
            offers = trade_offs.beside_a_winner(search, results[0].recipe) if fits else trade_offs.ways_out(search)
        return Advice(goal, tuple(results), tuple(offers), taken, tuple(_remarks(search)), sketches=search.sketches)

    def _together(self, each: list[Advice]) -> Advice:
        """Several devices are ranked: those that fit, from the smallest up."""
        ranked = sorted(each, key=lambda advice: self._rank(advice.results[0]))
        results = ranked[0].results if len(self.devices) == 1 else tuple(advice.results[0] for advice in ranked)
        return dataclasses.replace(ranked[0], results=results, notes=(*self._notes, *ranked[0].notes))

    def _rank(self, forecast: Forecast) -> tuple[float, ...]:
        if not forecast.is_worth_trying:
            return math.inf, -forecast.headroom_bytes
        reached = {"seq": forecast.seq or 0, "batch": forecast.batch, None: 0}[self.goal.maximize]
        return forecast.verdict == "tight", -reached, forecast.device.memory_bytes, forecast.step_seconds or 0


def _merit(forecast: Forecast) -> tuple[float, ...]:
    is_safe = forecast.fits
    return (
        not is_safe,
        not forecast.is_worth_trying,
        (forecast.step_seconds or 0) if is_safe else -forecast.headroom_bytes,
    )


def _remarks(search: Search) -> Iterator[str]:
    traits = search.candidates.traits
    if traits.has_batch_norm:
        yield "The model has batch norms, so smaller micro-batches and checkpointing would change what it learns."
    if traits.has_router_loss:
        yield "The experts' balancing loss is taken over each micro-batch, so it depends a little on their size."
    if traits.kernels_differ:
        yield "Eager and fused attention differ in result for this model, so the plan keeps the one that it has."


# JOINED: When one device is not enough: the fewest that are.


def on_fewest_devices(
    problem: Problem, splits: list[Split], on_one: Advice, fastest: Callable[[Problem, list[Split]], Advice]
) -> Advice:
    """Only counts that divide the global batch keep the training the same."""
    if problem.pinned.get("step_in_backward"):
        return _with_note(on_one, "--step-in-backward keeps the job on one device. Leave it out to try more.")
    divisors = (count for count, _ in splits_of(math.prod(splits[0])))
    counts = [count for count in divisors if 1 < count <= MAX_DEVICES and shared_out(splits, count)]

    def among(count: int) -> tuple[Problem, list[Split]]:
        return problem.pinning({"devices": count}), shared_out(splits, count)

    def may_fit(count: int) -> bool:
        return leanest_search(*among(count)).least_load() <= 1

    if enough := next(filter(may_fit, _falling(counts)), None):
        for count in counts[bisect_left(counts, True, hi=counts.index(enough), key=may_fit) :]:
            advice = fastest(*among(count))
            if advice.results[0].fits:
                return dataclasses.replace(advice, notes=(*_why_so_many(count, on_one), *advice.notes))
    tried = f"Nor does it fit on up to {counts[-1]} devices. " if counts else ""
    return _with_note(on_one, f"{tried}More devices need a larger --global-batch.")


def _falling(counts: list[int]) -> Iterator[int]:
    """The most, then about half, and so on. A stack of experts is padded to the ranks, so more can need more."""
    while counts:
        yield (most := counts[-1])
        counts = [count for count in counts if 2 * count <= most]


def _why_so_many(count: int, on_one: Advice) -> Iterator[str]:
    yield f"One device is not enough, and {count} are the fewest that fit and divide the global batch."
    if ways := [spell_options(each.options) for each in on_one.trade_offs if each.makes_it_fit]:
        yield f"One would do with a change to what is learned: {'; or '.join(ways)}."


def _with_note(advice: Advice, note: str) -> Advice:
    return dataclasses.replace(advice, notes=(*advice.notes, note))


# JOINED: The ways to spread a job over several devices, and the search among them.


def layouts(problem: Problem, accumulates: bool) -> list[Problem]:
    """Those that agree with what the user fixed: roughly from the least traffic to the least memory."""
    pinned = problem.pinned
    if pinned.get("devices", 1) == 1 or not problem.bounds.may_choose_layout:
        return [problem]
    found: dict[Recipe, Problem] = {}
    for setting in _settings(problem, accumulates):
        try:
            recipe = reconcile(problem.job, Recipe(**setting | pinned))[1]
        except InputError:
            continue
        layout = {name: getattr(recipe, name) for name in LAYOUT_OPTIONS if getattr(recipe, name)}
        found.setdefault(recipe, problem.pinning(layout))
    return list(found.values()) or [problem]


def _settings(problem: Problem, accumulates: bool) -> Iterator[Setting]:
    yield from ({"parallel": "ddp"}, {"parallel": "ddp", "bucket_view": True})
    devices, node_devices = problem.pinned["devices"], problem.device.links.node_devices
    groups = [node_devices] * (1 < node_devices < devices and devices % node_devices == 0)
    for group, syncs, keeps in product([*groups, None], [False, *[True] * accumulates], (True, False)):
        yield {"parallel": "fsdp", "shard_group": group, "sync_each_batch": syncs, "keep_gathered": keeps}


def searches(problem: Problem, splits: list[Split]) -> Iterator[Search]:
    """One for each layout that the model can take. If it can take none, the first refusal is raised."""
    refusals, choices = [], layouts(problem, accumulates=splits[0][1] > 1)
    for choice in choices:
        try:
            yield Search(choice, splits)
        except InputError as refusal:
            refusals.append(refusal)
    if len(refusals) == len(choices):
        raise refusals[0]


def leanest_search(problem: Problem, splits: list[Split]) -> Search:
    *others, last = layouts(problem, accumulates=splits[0][1] > 1)
    try:
        return Search(last, splits)
    except InputError:
        copies = [each for each in others if each.pinned["parallel"] == "ddp"]
        if not copies:
            raise
        return Search(copies[-1], splits)


def by_promise(problem: Problem, splits: list[Split]) -> list[Search]:
    """The layouts in which something should fit, fastest first. The leanest is there in any case."""
    timed: list[tuple[float, Search]] = []
    for search in searches(problem, splits):
        ranked = search.ranked(min((seconds for seconds, _ in timed), default=math.inf))
        timed.append((ranked[0].seconds if ranked else math.inf, search))
        if ranked and search.problem.pinned.get("parallel") == "ddp" and _is_unhindered(ranked[0].recipe):
            break
    fitting = [search for seconds, search in sorted(timed, key=lambda each: each[0]) if seconds < math.inf]
    return fitting + [timed[-1][1]] * (timed[-1][0] == math.inf)


def _is_unhindered(recipe: Recipe) -> bool:
    """Memory then costs it no time, and sharding would only add traffic."""
    return recipe.grad_accum == 1 and not (recipe.checkpointing or recipe.tiling or recipe.offload)
