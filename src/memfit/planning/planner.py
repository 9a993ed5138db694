"""Answer a Goal for a job, on one device or on each of several."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import LAYOUT_OPTIONS, MESH_OPTIONS, Recipe
from memfit.core.limits import MAX_DEVICES
from memfit.core.plan import Advice, Goal, TradeOff, requirements
from memfit.parallel.strategy import strategy_of
from memfit.planning import trade_offs
from memfit.planning.candidates import Candidate
from memfit.planning.knobs import LIBRARIES, Batches, Problem, divisors
from memfit.planning.layouts import setting_of
from memfit.planning.libraries import library_notes, may_compile
from memfit.planning.maximize import largest_batch, longest
from memfit.planning.meshes import MeshSearch, surveyed
from memfit.planning.search import Search
from memfit.reports.flags import spell_options

_RUNNERS_UP = 2
_MOST_MISSES = 3
_CLEARLY_LEANER = 0.97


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
    """If its number of devices is not enough, find the fewest that are."""
    _finished: list[Advice] = field(default_factory=list)
    _search: Search | MeshSearch | None = None
    _taken: trade_offs.Options = field(default_factory=dict)

    def __post_init__(self) -> None:
        pinned = dict(self.problem.pinned)
        self._notes: list[str] = []
        layout = Recipe(**{name: pinned[name] for name in LAYOUT_OPTIONS if name in pinned})
        self._copies, self._own_search = layout.copies, strategy_of(layout).search
        if self._own_search and (self.goal.maximize or self.goal.allow):
            raise InputError(
                f"--maximize and --allow do not work with --parallel {layout.parallel}. "
                "Leave them out, or try `memfit estimate`."
            )
        self._chooses_layout = layout.devices > 1 and self.problem.bounds.may_choose_layout and not self._own_search
        if self.goal.maximize == "batch":  # A micro-batch that several devices share would be another question.
            pinned = dict.fromkeys(MESH_OPTIONS if self._chooses_layout else ()) | pinned
        has_axis = not pinned.keys() >= {*MESH_OPTIONS[:2]} and (
            "parallel" not in pinned or strategy_of(layout).takes_mesh
        )
        self._batches = self._read_batches(
            pinned.pop("batch", None), pinned.pop("grad_accum", None), self._chooses_layout and has_axis
        )
        if pinned.get("step_in_backward") and self._batches and self._batches.batch in (None, self._batches.total):
            self._batches = self._batches._replace(grad_accum=self._batches.grad_accum or 1)
        allowed = (name for name in LIBRARIES if name in self.problem.bounds.libraries and self.goal.may_use(name))
        libraries = tuple(name for name in allowed if not (name == "compile" and self.goal.maximize))
        self.problem = dataclasses.replace(
            self.problem,
            pinned=pinned,
            libraries=() if self._own_search else libraries,
            bounds=dataclasses.replace(self.problem.bounds, may_use_deepspeed=self.goal.may_use("deepspeed")),
        )
        if self.goal.maximize and self.goal.allow:
            raise InputError("--allow is for the fastest recipe. With --maximize, give the changes as flags instead.")
        for device in self.devices:
            if device.speed is None:
                raise InputError(
                    f"{device.name} has no speed, so its recipes cannot be ranked. Start from a listed GPU."
                )

    def report_to(self, progress: Callable[[str], None]) -> None:
        self.problem = dataclasses.replace(self.problem, progress=progress)

    def advise(self) -> Advice:
        for device in self.devices:
            advice = self._for_device(problem := dataclasses.replace(self.problem, device=device, passed_over={}))
            self._finished.append(_with_notes(advice, *library_notes(problem, advice.results[0].recipe)))
        return self._together(self._finished)

    def fitting_layouts(self, count: int) -> list[Forecast]:
        """The best recipes of the fastest layouts that fit, if any does."""
        assert self._batches is not None
        results = MeshSearch(self.problem, self._batches, surveyed(self.problem)).run(count - 1)
        by_layout = {repr(setting_of(each.recipe)): each for each in reversed(results) if each.fits}
        return sorted(by_layout.values(), key=results.index)

    def so_far(self) -> Advice | Candidate | None:
        """Confirmed results if there are any, or else a candidate that only the outlines vouch for."""
        if self._finished:
            return self._together(self._finished)
        if self._search and self._search.confirmed:
            return self._together([Advice(self.goal, tuple(self._search.confirmed), taken=self._taken)])
        return self._search.promising if self._search else None

    def _read_batches(self, batch: int | None, grad_accum: int | None, may_have_fewer_copies: bool) -> Batches | None:
        """None leaves the batch free, for `--maximize batch`."""
        goal, copies = self.goal, self._copies
        if goal.maximize == "batch" and (batch or grad_accum):
            raise InputError("--maximize batch chooses the micro-batch. Leave --batch and --grad-accum out.")
        if goal.global_batch is None and goal.maximize == "batch":
            return None
        usual = 1 if goal.maximize else Recipe.batch
        total = goal.global_batch or (batch or usual) * (grad_accum or 1) * copies
        if not (goal.global_batch or batch):
            self._notes.append(f"No --global-batch was given, so it is taken as {total}.")
        batches = Batches(total, batch, grad_accum)
        if not may_have_fewer_copies or (total > copies and math.gcd(total, copies) == 1):
            goal.check_shares(copies)
        if not may_have_fewer_copies:
            batches.splits(copies)
        elif total % ((batch or 1) * (grad_accum or 1)):
            batches.splits(math.gcd(total, copies))  # It raises, since no layout can split this.
        return batches

    def _for_device(self, problem: Problem) -> Advice:
        if self.goal.maximize:
            return Advice(self.goal, (self._largest(problem),))
        batches = self._batches
        assert batches is not None
        if self._own_search:
            found = self._own_search(problem, batches.splits(self._copies), math.inf)
            return Advice(self.goal, tuple(filter(None, [found])))
        explains = self.explains and len(self.devices) == 1 and problem.simulate_trainer is None
        if self._chooses_layout:
            advice = self._on_a_mesh(MeshSearch(problem, batches, surveyed(problem)), explains)
        else:
            advice = self._in_one_layout(Search(problem, batches.splits(self._copies)), explains)
        assert advice is not None
        may_add = explains and self.adds_devices and problem.device.backend != "cpu"
        if may_add and advice.results[0].verdict == "does-not-fit":
            self._finished.append(advice)  # For an interruption.
            advice = on_fewest_devices(problem, batches, advice, lambda mesh: self._on_a_mesh(mesh, False, True))
            self._finished.pop()
        return advice

    def _largest(self, problem: Problem) -> Forecast:
        batches, of_seq = self._batches, self.goal.maximize == "seq"
        if self._chooses_layout:
            one_each = batches or Batches(self._copies)
            problem = MeshSearch(problem, one_each, surveyed(problem)).leanest(splits_sequences=of_seq).problem
        splits = batches and batches.splits(Recipe(**problem.pinned).copies)
        return longest(problem, splits) if splits and of_seq else largest_batch(problem, splits)

    def _in_one_layout(self, search: Search, explains: bool) -> Advice:
        search, self._taken = trade_offs.take_allowed(search, self.goal.allow)
        self._search = search
        return self._advice(search.run(_RUNNERS_UP if explains else 0), search, explains)

    def _on_a_mesh(self, mesh: MeshSearch, explains: bool, must_fit: bool = False) -> Advice | None:
        mesh, self._taken = trade_offs.take_allowed(mesh, self.goal.allow)
        self._search = mesh
        if not (results := mesh.run(_RUNNERS_UP if explains else 0)) and must_fit:
            return None
        results = results or [mesh.least()]
        if mesh.search is None:
            advice = Advice(self.goal, tuple(results), taken=self._taken)
        else:
            advice = self._advice(results, mesh.search, explains)
        return dataclasses.replace(advice, layouts=mesh.losers(results[0]))

    def _advice(self, results: list[Forecast], search: Search, explains: bool) -> Advice:
        goal, taken = self.goal, self._taken
        if may_compile(search.problem):
            results = search.compiled(results, is_asked=bool(goal.libraries))[: 1 + _RUNNERS_UP]
        if results[0].verdict == "unknown":
            return Advice(goal, (results[0],), taken=taken)
        if not results[0].is_worth_trying and "seq" in goal.allow and results[0].seq:
            shorter = longest(search.problem, search.splits, at_most=results[0].seq)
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
        notes = (*self._notes, *ranked[0].notes)
        return dataclasses.replace(ranked[0], results=results, notes=notes, packages=requirements(results[:1]))

    def _rank(self, forecast: Forecast) -> tuple[float, ...]:
        if not forecast.is_worth_trying:
            return math.inf, -forecast.headroom_bytes
        reached = {"seq": forecast.seq or 0, "batch": forecast.batch, None: 0}[self.goal.maximize]
        return forecast.verdict == "tight", -reached, forecast.device.memory_bytes, forecast.step_seconds or 0


def _remarks(search: Search) -> Iterator[str]:
    traits = search.candidates.traits
    if traits.has_batch_norm:
        yield "The model has batch norms, so smaller micro-batches and checkpointing would change what it learns."
    if traits.has_router_loss:
        yield "The experts' balancing loss is taken over each micro-batch, so it depends a little on their size."
    if traits.kernels_differ:
        yield "Eager and fused attention give different results for this model, so the plan keeps its default."


def on_fewest_devices(
    problem: Problem, batches: Batches, so_far: Advice, fastest: Callable[[MeshSearch], Advice | None]
) -> Advice:
    """For when the devices so far are not enough. The global batch stays the same."""
    if problem.pinned.get("step_in_backward"):
        return _with_notes(so_far, "--step-in-backward keeps the job on one device. Leave it out to try more.")
    first, survey = problem.pinned.get("devices", 1), surveyed(problem)
    doublings = [first << power for power in range(MAX_DEVICES.bit_length())]
    counts = {copies * each for copies in divisors(batches.total) for each in doublings}
    tried, enough, misses, last_load = first, 0.0, 0, math.inf
    for count in sorted(each for each in counts if first < each <= MAX_DEVICES):
        if count < enough and count not in doublings:
            continue
        mesh = MeshSearch(problem.pinning({"devices": count}), batches, survey)
        if not mesh.layouts:
            continue
        if advice := fastest(mesh):
            return dataclasses.replace(advice, notes=(*_why_so_many(count, so_far), *advice.notes))
        tried, load = count, mesh.least_load()
        enough = count * min(load, 2)  # Memory falls no faster than devices are added.
        if count in doublings and mesh.has_tried_any:
            misses, last_load = misses + (load <= 1 or load > _CLEARLY_LEANER * last_load), load
        if misses == _MOST_MISSES:
            break
    if tried == first:
        return _with_notes(so_far, "No layout on more devices suits this model and global batch.")
    return _with_notes(so_far, f"It does not fit on up to {tried:,} devices either.")


def _why_so_many(count: int, on_one: Advice) -> Iterator[str]:
    before = on_one.results[0].recipe.devices
    too_few = "One device is" if before == 1 else f"{before} devices are"
    yield f"{too_few} not enough, and {count} are the fewest that fit and keep the global batch."
    if ways := [spell_options(each.options) for each in on_one.trade_offs if each.makes_it_fit]:
        fewer = "one device" if before == 1 else before
        yield f"It would fit on {fewer} with a change to what is learned: {'; or '.join(ways)}."


def _with_notes(advice: Advice, *notes: str) -> Advice:
    return dataclasses.replace(advice, notes=(*advice.notes, *notes))
