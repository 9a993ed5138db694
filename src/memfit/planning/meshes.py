"""The fastest layout on several devices. Each stage costs more than the one before, and looks at fewer layouts.

1. Arithmetic bounds rule out those that cannot fit or cannot win, and order the rest.
2. The likeliest are sized on a shortened model, with few savers.
3. The best of those get the whole search for savers and kernels.
4. The winner is simulated in full.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from memfit.core.errors import InputError, MemfitError, SimulationError
from memfit.core.forecast import Forecast
from memfit.core.job import STRATEGIES
from memfit.core.plan import LostLayout, can_train
from memfit.parallel.zero import stage_of
from memfit.planning.candidates import Candidate
from memfit.planning.knobs import Batches, Problem, attention_choices
from memfit.planning.layouts import MOST_STAGES, Layout, handicap, layouts_of, setting_of
from memfit.planning.losers import Trial, why_they_lost
from memfit.planning.outline import Survey
from memfit.planning.search import Search
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.planning.probes import survey

_MOST_MISSES = 3
_DEEP_BLOCKS = 48
_SIZED, _DEEP_SIZED = 10, 6
_FINALISTS, _DEEP_FINALISTS = 4, 1
_ALIKE, _AS_PROMISED = 1.01, 1.1
_MOST_OFF = 1.3  # A pipeline is slow to try, so one that arithmetic expects to lose by more is not.
_OF_THE_SURVEY = "attention", "optimizer_impl", "kernels", "lean_dropout", "no_cudnn_attention"


def surveyed(problem: Problem) -> Survey:
    """On one device, with the attention kernel that is likely to be the fastest."""
    pinned = {name: value for name, value in problem.pinned.items() if name in _OF_THE_SURVEY}
    search = Search(dataclasses.replace(problem, pinned=pinned, libraries=()), [(1, 1), (2, 1)])
    candidates, choices = search.candidates, attention_choices(search.candidates.traits, problem.device, problem.bounds)
    kernels = sorted(choices[0], key=lambda each: each.get("attention") != "flash")
    for setting in (*kernels * (not problem.pinned.get("compile")), {}):  # The flash kernel cannot be compiled.
        if recipe := candidates.usable(search.splits[0], setting):
            break
    assert recipe is not None
    return dataclasses.replace(problem.simulate(survey, recipe, candidates.shortens), setting=setting)


@dataclass
class MeshSearch:
    problem: Problem
    batches: Batches
    survey: Survey
    search: Search | None = None
    """Of the best layout so far. None for a pipeline, which has a search of its own."""
    _trials: dict[Layout, Trial] = field(default_factory=dict)
    _is_sized: bool = False

    def __post_init__(self) -> None:
        self.layouts, self._lost = layouts_of(self.problem, self.batches, self.survey)
        self._is_deep = self.survey.traits.blocks >= _DEEP_BLOCKS

    def with_job(self, **options: Any) -> "MeshSearch":
        problem = self.problem.with_job(**options)
        return MeshSearch(problem, self.batches, surveyed(problem))

    @property
    def confirmed(self) -> list[Forecast]:
        forecasts = (each for trial in self._trials.values() for each in trial.forecasts if each.fits)
        return sorted(forecasts, key=self._cost)

    @property
    def promising(self) -> Candidate | None:
        return min(self._fitting(), key=lambda each: each.cost, default=None)

    @property
    def has_tried_any(self) -> bool:
        return any(not trial.refusal for trial in self._trials.values())

    def ranked(self) -> list[Candidate]:
        """The best of each layout that was sized and should fit, fastest first."""
        if not self._is_sized:
            self._is_sized = True
            self._size_the_likeliest()
            self._drop_needless_views()
        return sorted(self._fitting(), key=lambda each: each.cost)

    def least_load(self) -> float:
        """Above 1, nothing is expected to fit. Where no layout was worth sizing, it comes from the bounds."""
        self.ranked()
        loads = [trial.load for trial in self._trials.values() if trial.load < math.inf]
        return min(loads or (max(each.figures.likely_load, _ALIKE) for each in self.layouts), default=math.inf)

    def run(self, runners_up: int = 0) -> list[Forecast]:
        """The winner and the runners-up, all with their margin. Empty if nothing is known to fit."""
        self.ranked()
        runners_up *= not self._is_deep  # Each takes as long as the winner, and the report has their sizes anyway.
        for _ in range(_MOST_MISSES):
            self._search_finalists()
            if not self._confirm_in_order(runners_up):
                break
            # Others were passed over, or their sizing cut short, for those that have now fallen behind.
            self._trials = {layout: trial for layout, trial in self._trials.items() if not trial.was_cut_short}
            self._size_the_likeliest()
        if results := self.confirmed:
            trial = next(each for each in self._trials.values() if results[0] in each.forecasts)
            self.search = trial.search
            if trial.search and len(results) == 1 and runners_up:
                return trial.search.run(runners_up)
        elif trial_in_doubt := next((each for each in self._trials.values() if each.is_unknown), None):
            self.search, results = trial_in_doubt.search, trial_in_doubt.forecasts
        return results[: 1 + runners_up]

    def least(self) -> Forecast:
        """For when nothing fits: the recipe that needs the least, in the leanest layout."""
        tried = [(trial.forecasts[0], trial.search) for trial in self._trials.values() if trial.forecasts]
        if not any(forecast.is_worth_trying for forecast, _ in tried):
            with suppress(InputError) if tried else nullcontext():  # Only a pipeline may divide the batch.
                tried.append(((search := self.leanest()).run()[0], search))
        forecast, self.search = min(tried, key=lambda each: (not each[0].is_worth_trying, -each[0].headroom_bytes))
        return forecast

    def leanest(self, splits_sequences: bool = False) -> Search:
        """In the layout that needs the least of those that the model can take."""

        def need(layout: Layout) -> tuple[float, ...]:
            load = self._trials[layout].load if layout in self._trials else math.inf
            return -layout.axes[1] * splits_sequences, load, layout.figures.likely_load * layout.handicap

        for layout in sorted(self.layouts, key=need):
            if not (layout.is_pipeline or self._is_refused(layout)):
                try:
                    return Search(self.problem.pinning(layout.setting), self.batches.splits(layout.recipe.copies))
                except (InputError, SimulationError) as error:
                    self._trials[layout] = Trial(refusal=error)
        raise self._why_none()

    def losers(self, best: Forecast) -> tuple[LostLayout, ...]:
        return why_they_lost(best, self._cost(best), self.layouts, self._trials, self._lost)

    def _size_the_likeliest(self) -> None:
        """After a miss the leanest comes next, since nothing fits if that does not."""
        left = [each for each in self.layouts if not (each.is_too_large or each.is_pipeline)]
        sized = misses = 0
        while sized < (_DEEP_SIZED if self._is_deep else _SIZED) and (self.promising or misses <= _MOST_MISSES):
            to_beat = self.promising.cost if self.promising else math.inf
            left = [each for each in left if each.figures.seconds * each.handicap < to_beat and self._is_new(each)]
            if not left:
                return
            if misses > 1 and not self.promising:
                layout = min(left, key=lambda each: each.figures.likely_load * each.handicap)
            else:
                layout = min(left, key=_likely_cost)
            trial = self._trials[layout] = self._sized(layout, to_beat / layout.handicap)
            sized, misses = sized + (not trial.refusal), misses + trial.is_too_large

    def _drop_needless_views(self) -> None:
        """A Trainer cannot take --bucket-view, so it is only for where plain DDP is short of memory."""
        plain = (each.recipe for each, trial in self._trials.items() if not trial.is_hindered)
        twins = {
            dataclasses.replace(each, bucket_view=True)
            for each in plain
            if each.parallel == "ddp" and not each.bucket_view
        }
        self.layouts = [each for each in self.layouts if each.recipe not in twins]
        self._trials = {each: trial for each, trial in self._trials.items() if each.recipe not in twins}

    def _sized(self, layout: Layout, to_beat: float) -> Trial:
        problem = dataclasses.replace(self.problem, libraries=()).pinning(layout.setting)
        kernel = {name: value for name, value in self.survey.setting.items() if name not in problem.pinned}
        try:
            search = Search(problem.pinning(kernel), [layout.split])
            return _trial(layout, search, search.candidates.roughly(*layout.split, to_beat), to_beat)
        except MemfitError as error:  # A broken DeepSpeed that nobody asked for must not cost the user a plan.
            if not isinstance(error, (InputError, SimulationError)) and not stage_of(layout.recipe):
                raise
            return Trial(refusal=error)

    def _is_new(self, layout: Layout) -> bool:
        """Not if one with the same mesh was sized, and this has neither less traffic nor room that that one lacked."""
        for other, trial in self._trials.items():
            if _family(other) == _family(layout) and not trial.refusal:
                mine, theirs = layout.figures, other.figures
                has_no_more_room = mine.state_bytes >= theirs.state_bytes and layout.split[0] >= other.split[0]
                is_no_faster = mine.seconds * _ALIKE >= theirs.seconds and layout.split[0] <= other.split[0]
                if (has_no_more_room and trial.is_too_large) or (
                    is_no_faster and (has_no_more_room or not trial.is_hindered)
                ):
                    return False
        return not self._is_refused(layout)

    def _is_refused(self, layout: Layout) -> bool:
        """What a strategy refuses on one mesh, it refuses on its multiples."""
        return any(
            trial.refusal
            and other.recipe.parallel == layout.recipe.parallel
            and all(mine % theirs == 0 for mine, theirs in zip(layout.axes, other.axes, strict=True))
            for other, trial in self._trials.items()
        )

    def _search_finalists(self) -> None:
        """A layout can at best reach its time without savers, less the share that kernel libraries saved another."""
        best_cost, searched, share = math.inf, 0, 1.0
        for layout in self._finalists():
            if (trial := self._trials.get(layout)) is None:
                known_cost = min(best_cost, self.promising.cost if self.promising else math.inf)
                if max(layout.figures.seconds * layout.handicap, _likely_cost(layout) / _MOST_OFF) >= known_cost:
                    continue
                self._trials[layout] = self._pipeline(layout, known_cost / layout.handicap)
            elif not (trial.is_searched or trial.forecasts) and searched < (
                _DEEP_FINALISTS if self._is_deep else _FINALISTS
            ):
                if trial.least_seconds * share * layout.handicap * _ALIKE >= best_cost:
                    continue
                search, searched = Search(self.problem.pinning(layout.setting), [layout.split]), searched + 1
                if found := search.ranked(best_cost / layout.handicap):
                    self._trials[layout] = dataclasses.replace(_trial(layout, search, found), is_searched=True)
                    share = min(share, found[0].cost / trial.least_seconds)
            best_cost = min(best_cost, self._trials[layout].cost)

    def _finalists(self) -> list[Layout]:
        """A pipeline cannot be sized on a shortened model, so arithmetic gives it its place."""
        costs = {layout: trial.cost for layout, trial in self._trials.items() if trial.cost < math.inf}
        pipelines = (each for each in self.layouts if 1 < each.recipe.mesh.pipeline <= MOST_STAGES)
        possible = sorted((each for each in pipelines if not each.is_too_large), key=_likely_cost)
        costs |= {each: _likely_cost(each) for each in possible[: 1 if self._is_deep else 2]}
        return sorted(costs, key=costs.__getitem__)

    def _pipeline(self, layout: Layout, known_seconds: float) -> Trial:
        search = STRATEGIES[str(layout.recipe.parallel)].search
        problem = dataclasses.replace(self.problem, libraries=()).pinning(layout.setting)
        splits = [layout.split] if self._is_deep else self.batches.splits(layout.recipe.copies)
        try:
            forecast = search(problem, splits, known_seconds)
        except (InputError, SimulationError) as error:
            return Trial(refusal=error)
        if forecast is None:
            return Trial()
        return Trial(cost=self._cost(forecast) if forecast.fits else math.inf, forecasts=[forecast])

    def _confirm_in_order(self, runners_up: int) -> bool:
        """Returns whether the shortened model promised more than the winner, if there is one, has kept."""
        hoped_cost, misses = self.promising.cost if self.promising else math.inf, 0
        for layout, trial in sorted(self._trials.items(), key=lambda item: item[1].cost):
            settings = {repr(setting_of(each.recipe)) for each in self.confirmed}
            best_cost = self._cost(self.confirmed[0]) if settings else math.inf
            may_win = trial.cost * _ALIKE < best_cost
            if trial.cost == math.inf or misses == _MOST_MISSES or not (may_win or len(settings) <= runners_up):
                break
            if not trial.forecasts and (may_win or repr(layout.setting) not in settings):
                self._confirm(layout, trial, is_winner=may_win)
                if not settings and trial.is_unknown and max(layout.axes) == 1 and can_train(layout.recipe):
                    return False  # No more complex layout would settle it.
                misses += trial.cost == math.inf
        return hoped_cost * _AS_PROMISED < min(map(self._cost, self.confirmed), default=math.inf)

    def _confirm(self, layout: Layout, trial: Trial, is_winner: bool) -> None:
        """A runner-up gets one try."""
        if trial.forecasts or not (trial.search and trial.best):
            return
        try:
            if is_winner and not trial.is_searched:
                trial.search = Search(self.problem.pinning(layout.setting), [layout.split])
            trial.forecasts = trial.search.run() if is_winner else [trial.search.confirm(trial.best)]
        except (InputError, SimulationError) as error:  # It took the shortened model, and refuses the whole one.
            trial.refusal = error
        trial.cost = self._cost(trial.forecasts[0]) if trial.forecasts and trial.forecasts[0].fits else math.inf
        trial.is_too_large = trial.cost == math.inf and not (trial.refusal or trial.is_unknown)

    def _fitting(self) -> Iterator[Candidate]:
        for trial in self._trials.values():
            if trial.best and trial.cost < math.inf:
                yield dataclasses.replace(trial.best, cost=trial.cost)

    def _cost(self, forecast: Forecast) -> float:
        return self.problem.cost(forecast.recipe, forecast.step_seconds) * handicap(self.problem, forecast.recipe)

    def _why_none(self) -> Exception:
        """The first reason is that of the simplest layout."""
        if refusal := next((trial.refusal for trial in self._trials.values() if trial.refusal), None):
            return refusal
        if not self._lost:
            return InputError("No layout agrees with these flags. Give fewer.")
        simplest = min(self._lost, key=lambda each: (each.options["parallel"] != "ddp", len(each.options)))
        others = " No other layout of these devices suits the job either." * (len(self._lost) > 1)
        return InputError(simplest.text + others)


def _family(layout: Layout) -> tuple[object, ...]:
    """Two flags also save copies on the GPU. That is worth a probe only in the simplest layouts."""
    recipe = layout.recipe
    return recipe.parallel, layout.axes, max(layout.axes) == 1 and (recipe.bucket_view, recipe.keep_gathered)


def _likely_cost(layout: Layout) -> float:
    return layout.figures.likely_seconds * layout.handicap


def _trial(layout: Layout, search: Search, found: list[Candidate], to_beat: float = math.inf) -> Trial:
    candidates = search.candidates
    fitting = [each for each in found if candidates.load(each) <= 1]
    best = min(fitting, key=lambda each: each.cost) if fitting else min(found, key=candidates.load)
    least_seconds = candidates.least_seconds(found)
    cost = best.cost * layout.handicap if fitting else math.inf
    return Trial(search, best, cost, candidates.load(best), least_seconds, not fitting and least_seconds < to_beat)
