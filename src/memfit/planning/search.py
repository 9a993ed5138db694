"""The fastest recipe for one job in one layout. Outlines propose, and only a full simulation says "fits"."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from memfit.core.errors import InputError, MemfitError
from memfit.core.forecast import Forecast
from memfit.core.job import Recipe
from memfit.core.plan import Library, Sketch
from memfit.planning.candidates import Candidate, Candidates
from memfit.planning.knobs import CLEARLY_FASTER, Problem, Split
from memfit.planning.libraries import NO_GAIN
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.planning.probes import confirm

ATTEMPTS = 4
EXTRA_CUT_SHARE = 0.005
_ROOMY_LOAD = 0.96  # A runner-up gets one try, so it should leave room for fragmentation.
_MOST_COMPILING_SAVES = 0.5  # Of the activations. It is a guess, and only spares hopeless tries.


@dataclass
class Search:
    problem: Problem
    splits: list[Split]
    promising: Candidate | None = None
    """The best that the outlines have shown so far."""

    def __post_init__(self) -> None:
        try:
            self.candidates = Candidates(self.problem, *self.splits[0])
        except InputError:
            if len(self.splits) == 1:
                raise
            self.splits = self.splits[1:]  # A batch norm may refuse a single example.
            self.candidates = Candidates(self.problem, *self.splits[0])
        if self.candidates.traits.has_batch_norm:  # Its statistics are those of the micro-batch.
            self.splits = self.splits[-1:]
        self._forecasts: dict[Recipe, Forecast] = {}
        self._unseen_bytes: dict[Recipe, int] = {}
        self._considered: dict[Recipe, Candidate] = {}

    def with_job(self, **options: Any) -> "Search":
        return Search(self.problem.with_job(**options), self.splits)

    @property
    def confirmed(self) -> list[Forecast]:
        """Those that a full simulation has shown to leave the margin, fastest first."""
        fitting = (each for each in self._forecasts.values() if each.fits)
        return sorted(fitting, key=lambda each: self.problem.cost(each.recipe, each.step_seconds))

    @property
    def sketches(self) -> tuple[Sketch, ...]:
        device = self.problem.device
        return tuple(
            Sketch(recipe, each.peak_bytes + device.in_layout(recipe).outside_bytes, each.seconds)
            for recipe, each in self._considered.items()
            if not recipe.compile  # Its outline is eager.
        )

    def ranked(self, known_cost: float = math.inf) -> list[Candidate]:
        """Those that should fit, fastest first. Savers are not probed where they cannot beat `known_cost`."""
        fitting: list[Candidate] = []
        may_tile = True
        for split in self.splits:
            to_beat = min(fitting[0].cost if fitting else math.inf, known_cost)
            found = self.candidates.at(*split, to_beat, may_tile)
            self._considered |= {each.recipe: each for each in found}
            new = [each for each in found if self.candidates.load(each) <= 1]
            fitting = sorted([*fitting, *new], key=lambda each: each.cost)
            self.promising = fitting[0] if fitting else None
            # Tiles are slow to probe, and trade time for memory at much the same price whatever the batch.
            if new and any(each.recipe.tiling and each.recipe.checkpointing for each in found):
                may_tile = fitting[0].recipe.tiling
            # Memory grows with the batch. Once it forces savers that cost more than it gains, no larger one can win.
            is_cramped = not new or min(each.cost for each in new) > min(each.cost for each in found)
            if is_cramped and (not fitting or fitting[0].cost >= to_beat):
                break
        return fitting

    def leanest(self) -> Candidate:
        return self.candidates.leanest(*self.splits[0])

    def least_load(self) -> float:
        """Above 1, the outlines say that nothing fits."""
        return self.candidates.load(self.leanest())

    def run(self, runners_up: int = 0, attempts: int = ATTEMPTS) -> list[Forecast]:
        """The winner and the runners-up, all with their margin. Failing that, the one that needs the least."""
        least_tried_bytes = math.inf
        while attempts and (ranked := [each for each in self.ranked() if each.recipe not in self._forecasts]):
            if (forecast := self._confirm_or_rule_out(ranked[0])) is None:
                continue
            attempts -= 1
            if forecast.fits:
                if not forecast.recipe.compile:
                    self._add_runners_up(ranked, runners_up)
                elif runners_up:
                    self._spend_what_compiling_saved(ranked[0], forecast)
                return self.confirmed
            if forecast.verdict == "unknown":  # No other recipe would settle it.
                return [forecast]
            host_bytes = forecast.device.host_memory_bytes or math.inf
            if forecast.recipe.parallel and forecast.host_bytes_by_stage.get("load", 0) > host_bytes:
                return [forecast]  # Only another layout would.
            self._learn(ranked[0], forecast)
            if forecast.peak_site.phase != "evaluation":
                least_tried_bytes = min(least_tried_bytes, ranked[0].peak_bytes + self._unseen_bytes[ranked[0].recipe])
        if self.leanest().peak_bytes < least_tried_bytes:
            self.confirm_leanest()
        return [min(self._forecasts.values(), key=_need)]

    def compiled(self, results: list[Forecast], is_asked: bool) -> list[Forecast]:
        """With the first of them compiled, if that is better. Unless asked, only where nothing fits and that might."""
        best, reasons = results[0], self.problem.passed_over
        if best.verdict == "unknown" or (best.fits and not is_asked):
            return results
        candidate = next(self._considered[recipe] for recipe, each in self._forecasts.items() if each is best)
        if not (best.fits or self._compiling_may_fit(candidate, best)):
            reasons["compile"] = "not tried, since it could not save enough"
            return results
        reasons["compile"] = NO_GAIN
        # While it is traced, transformers makes a mask, which the flash kernel does not take.
        attention = None if candidate.recipe.attention == "flash" else candidate.recipe.attention
        recipe = replace(candidate.recipe, compile=True, attention=attention)
        rival = self._confirm_or_rule_out(replace(candidate, recipe=recipe), ["compile"])
        is_better = rival and rival.fits and self.confirmed[0] is rival
        return [rival, *(each for each in results if each.fits)] if rival and is_better else results

    def _compiling_may_fit(self, candidate: Candidate, forecast: Forecast) -> bool:
        """It saves activations, of which checkpointing and tiles leave few. Evaluation is not compiled."""
        if candidate.recipe.checkpointing or candidate.recipe.tiling or forecast.peak_site.phase == "evaluation":
            return False
        saved_bytes = _MOST_COMPILING_SAVES * (candidate.peak_bytes - candidate.floor_bytes)
        return saved_bytes >= lacking_bytes(forecast) > 0

    def confirm_leanest(self) -> Forecast:
        return self._confirm_or_rule_out(self.leanest()) or self.confirm_leanest()

    def _confirm_or_rule_out(self, candidate: Candidate, suspects: list[Library] | None = None) -> Forecast | None:
        """A library that nobody asked for must not cost the user a verdict. None if it did, and is now ruled out."""
        if not (suspects := suspects or self.problem.added_libraries(candidate.recipe)):
            return self.confirm(candidate)
        try:
            forecast = self.confirm(candidate)
        except MemfitError as error:
            reason = str(error)
        else:
            if forecast.verdict != "unknown":
                return forecast
            del self._forecasts[candidate.recipe]
            reason = " ".join(each.text for each in forecast.findings if each.effect == "no-verdict")
        self.candidates.rule_out(suspects, reason)
        return None

    def confirm(self, candidate: Candidate) -> Forecast:
        problem, recipe = self.problem, candidate.recipe
        if recipe not in self._forecasts:
            work = "Compiling and simulating" if recipe.compile else "Simulating"
            problem.progress(f"{work} batch {recipe.batch} in full on {problem.device.name}")
            by_flags = forecast = problem.simulate(confirm, recipe, tunes_allocator="alloc_conf" not in problem.pinned)
            if problem.simulate_trainer and forecast.is_worth_trying:
                problem.progress(f"Simulating the trainer itself at batch {recipe.batch}")
                forecast = max(forecast, problem.simulate_trainer(forecast), key=_need)
            self._forecasts[recipe], self._considered[recipe] = forecast, candidate
            self._unseen_bytes[recipe] = max(forecast.peak_allocated_bytes - by_flags.peak_allocated_bytes, 0)
        return self._forecasts[recipe]

    def _learn(self, candidate: Candidate, forecast: Forecast) -> None:
        """An outline sees no fragmentation, no evaluation and no trainer. What it missed here comes off a budget."""
        candidates, over_bytes = self.candidates, lacking_bytes(forecast)
        unseen_bytes_per_row = self._unseen_bytes[candidate.recipe] // candidate.recipe.batch
        is_in_evaluation = forecast.peak_site.phase == "evaluation"
        if is_in_evaluation and not candidate.recipe.defers_logits and self._may_chunk():
            candidates.must_chunk = True
        elif is_in_evaluation:  # Recipes then lower it only by what they keep between steps.
            candidates.resident_budget_bytes = candidate.resident_bytes - max(over_bytes, 1)
        elif unseen_bytes_per_row > candidates.unseen_bytes_per_row:
            candidates.unseen_bytes_per_row = unseen_bytes_per_row
        else:
            candidates.budget_bytes = int(candidate.peak_bytes * (1 - EXTRA_CUT_SHARE)) - over_bytes

    def _may_chunk(self) -> bool:
        return any(each.recipe.defers_logits for each in self.candidates.at(*self.splits[0]))

    def _spend_what_compiling_saved(self, candidate: Candidate, forecast: Forecast) -> None:
        """Outlines are eager, and so may have asked for needless savers. Compiling is slow, so there is one try."""
        self.candidates.budget_bytes += max(candidate.peak_bytes - forecast.peak_allocated_bytes, 0)
        if (faster := self.ranked()[0]).cost * CLEARLY_FASTER < candidate.cost:
            self.confirm(faster)

    def _add_runners_up(self, ranked: list[Candidate], count: int) -> None:
        """Each must differ in kind from those before it, and not merely add savers that nothing needs."""
        shown, winner = ranked[:1], ranked[0].recipe
        if winner.checkpointing and winner.grad_accum > 1:  # Each then costs as much as four plain simulations.
            count = min(count, 1)
        added = self.problem.added_libraries
        # First the fastest that needs no package, if the winner needs one, or else the fastest that has one.
        roomy = (each for each in ranked if self.candidates.load(each) <= _ROOMY_LOAD)
        other_side = [each for each in roomy if bool(added(each.recipe)) != bool(added(winner))][:1]
        other_side *= bool(added(winner)) or self.problem.offers_libraries
        for candidate in [*other_side, *(each for each in ranked[1:] if {*added(each.recipe)} <= {*added(winner)})]:
            if len(shown) > count:
                return
            batch, kind = candidate.recipe.batch, _kind(candidate.recipe)
            is_new = not any(each.recipe.batch == batch and _kind(each.recipe) <= kind for each in shown)
            if is_new or (candidate in other_side and candidate not in shown):
                shown.append(candidate)
                with suppress(InputError):  # A saver that took the shortened model refuses the whole one.
                    self._confirm_or_rule_out(candidate)


def lacking_bytes(forecast: Forecast) -> int:
    """How much more memory would leave its margin."""
    return max(forecast.margin_bytes - forecast.headroom_bytes, 0)


def _kind(recipe: Recipe) -> set[str]:
    marks = {
        "chunked": recipe.loss == "chunked",
        "tiling": recipe.tiling,
        recipe.checkpoint_mode or "full": recipe.checkpointing,
        "step in backward": recipe.step_in_backward,
        recipe.kernels or "": recipe.kernels,
    }
    return {*(name for name, is_on in marks.items() if is_on), *recipe.offload}


def _need(forecast: Forecast) -> tuple[int, ...]:
    host_budget_bytes = forecast.device.host_memory_bytes or math.inf
    strains_host = forecast.peak_host_bytes > host_budget_bytes
    return not forecast.fits, not forecast.is_worth_trying, strains_host, forecast.peak_device_bytes
