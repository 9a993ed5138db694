"""What the search on several devices learned of each layout, and from that, why each kind of layout lost."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from memfit.core.forecast import Forecast
from memfit.core.job import MESH_OPTIONS, Recipe
from memfit.core.plan import Basis, LostLayout, can_train
from memfit.core.units import format_bytes, format_seconds
from memfit.parallel.strategy import strategy_of
from memfit.planning.candidates import Candidate
from memfit.planning.layouts import MOST_STAGES, UNTRAINABLE_HANDICAP, Layout, setting_of
from memfit.planning.search import Search, lacking_bytes

_MAY_HAVE_WON = 1.02  # The shortened model's times are no closer than this to the whole one's.


@dataclass
class Trial:
    search: Search | None = None
    best: Candidate | None = None
    """Its fastest recipe that should fit, or else its leanest."""
    cost: float = math.inf
    """With the layout's handicap. Infinite unless it should fit."""
    load: float = math.inf
    least_seconds: float = math.inf
    """Of any recipe that was sized, whether or not it fits."""
    is_too_large: bool = False
    is_searched: bool = False
    """It has had all the savers and kernels."""
    forecasts: list[Forecast] = field(default_factory=list)
    refusal: Exception | None = None

    @property
    def is_unknown(self) -> bool:
        return bool(self.forecasts) and self.forecasts[0].verdict == "unknown"

    @property
    def was_cut_short(self) -> bool:
        """It needs more savers than were tried, since without them it was already too slow to win."""
        return 1 < self.load < math.inf and not (self.is_too_large or self.forecasts)

    @property
    def is_hindered(self) -> bool:
        """More room would make it faster."""
        return self.best is None or self.load > 1 or self.best.seconds > self.least_seconds


def why_they_lost(
    best: Forecast, cost: float, layouts: Iterable[Layout], trials: dict[Layout, Trial], lost: Iterable[LostLayout]
) -> tuple[LostLayout, ...]:
    """The one that came nearest of each kind, from the simplest up. `cost` is the winner's, with its handicap."""
    refusals = {_kind(each.recipe): trial.refusal for each, trial in trials.items() if trial.refusal}
    found = list(lost)
    for layout in layouts:
        if layout in trials:
            found.append(_tried(layout, trials[layout], best, cost))
        elif _kind(layout.recipe) not in refusals:
            found.append(_untried(layout, best, cost))
    own, nearest = _complexity(best.recipe), {}
    for each in sorted(found, key=_distance, reverse=True):
        recipe = Recipe(**each.options)
        is_smaller_mesh = _kind(recipe) == _kind(best.recipe) and _complexity(recipe) < own
        if is_smaller_mesh or _kind(recipe) != _kind(best.recipe):
            order = _complexity(recipe)
            nearest[_kind(recipe), is_smaller_mesh and order] = order, each._replace(is_simpler=order <= own)
    return tuple(each for _, each in sorted(nearest.values(), key=lambda pair: (pair[0], pair[1].options["parallel"])))


def _kind(recipe: Recipe) -> tuple[object, ...]:
    axes = tuple(name for name in MESH_OPTIONS if getattr(recipe, name))
    return recipe.parallel, axes, bool(recipe.shard_group and not axes), recipe.mesh.pipeline > MOST_STAGES


def _complexity(recipe: Recipe) -> tuple[int, ...]:
    mesh = recipe.mesh
    axes = [size for size in (mesh.pipeline, mesh.context, mesh.tensor, mesh.expert) if size > 1]
    is_hybrid = bool(recipe.shard_group and not axes)
    return len(axes), not can_train(recipe), strategy_of(recipe).splits_model, is_hybrid, math.prod(axes)


def _distance(lost: LostLayout) -> tuple[float, ...]:
    """What was sized tells more than a bound, and a bound more than a refusal."""
    order = "slower", "no-clear-gain", "not-tried", "does-not-fit", "not-installed", "refused", "does-not-divide"
    is_roomless = lost.basis == "bound" and lost.reason == "does-not-fit"
    evidence = 3 if lost.basis is None else 2 if is_roomless else lost.basis == "bound"
    place = 0 if lost.step_seconds else order.index(lost.reason)
    inner = math.prod(lost.options.get(name, 1) for name in MESH_OPTIONS)
    return evidence, place, lost.lacking_bytes or lost.step_seconds or 0, len(lost.options), inner


def _tried(layout: Layout, trial: Trial, best: Forecast, cost: float) -> LostLayout:
    options = setting_of(layout.recipe)
    if trial.refusal:
        return LostLayout(options, "refused", str(trial.refusal))
    if trial.forecasts:
        forecast = trial.forecasts[0]
        if forecast.fits:
            return _slower(forecast.recipe, forecast.step_seconds or 0, "simulated", best)
        host_bytes = forecast.peak_host_bytes - forecast.device.host_room_bytes(forecast.recipe)
        return _too_large(forecast.recipe, lacking_bytes(forecast), host_bytes, "simulated")
    if not (trial.best and trial.search):
        text = "By the sizes and times of its blocks, no partition both fits and is faster."
        return LostLayout(options, "no-clear-gain", text, "shortened")
    if trial.is_too_large:
        candidates = trial.search.candidates
        host_bytes = trial.best.host_bytes - candidates.problem.device.host_room_bytes(layout.recipe)
        return _too_large(layout.recipe, trial.best.peak_bytes - candidates.budget_bytes, host_bytes, "shortened")
    bare = ", without kernel libraries" * (best.recipe.has_cuda_kernels and not trial.best.recipe.has_cuda_kernels)
    seconds, how = (
        trial.best.seconds,
        "" if trial.is_searched else ", with the simplest savers" * trial.is_hindered + bare,
    )
    if trial.load > 1:
        seconds, how = trial.least_seconds, f", before the savers that it needs{bare}"
    if seconds * layout.handicap * _MAY_HAVE_WON < cost:
        text = f"A step takes {format_seconds(seconds)}{how}. The search ended before it. Give these flags to try it."
        return LostLayout(options | {"batch": layout.recipe.batch}, "not-tried", text, "shortened", seconds)
    return _slower(layout.recipe, seconds, "shortened", best, how)


def _untried(layout: Layout, best: Forecast, cost: float) -> LostLayout:
    figures, options = layout.figures, setting_of(layout.recipe)
    if figures.lacking_bytes:
        text = f"Weights, gradients and optimizer state alone are {format_bytes(figures.lacking_bytes)} too large."
        return LostLayout(options, "does-not-fit", text, "bound", lacking_bytes=figures.lacking_bytes)
    if figures.lacking_host_bytes:
        return _too_large(layout.recipe, 0, figures.lacking_host_bytes, "bound")
    if best.fits and figures.seconds * layout.handicap >= cost:
        how = ", since it must offload the optimizer" * figures.offloads
        return _slower(layout.recipe, figures.seconds, "bound", best, how)
    why = "Others looked better." if best.fits else "Others need less memory."
    if layout.recipe.mesh.pipeline > MOST_STAGES:
        why = f"Past {MOST_STAGES} stages a pipeline takes minutes to plan. Give these flags to try it."
    text = f"A step takes at least {format_seconds(figures.seconds)}. {why}"
    return LostLayout(options, "not-tried", text, "bound", figures.seconds)


def _slower(recipe: Recipe, seconds: float, basis: Basis, best: Forecast, how: str = "") -> LostLayout:
    ratio, options = seconds / (best.step_seconds or seconds), setting_of(recipe) | {"batch": recipe.batch}
    takes = f"A step takes {'at least ' * (basis == 'bound')}{format_seconds(seconds)}"
    if ratio > 1.005:
        more = f"{ratio:.1f} times as long" if ratio >= 2 else f"{ratio - 1:.0%} longer"
        return LostLayout(options, "slower", f"{takes}, {more}{how}.", basis, seconds)
    needed = f"`memfit train` cannot run it, so it must be {UNTRAINABLE_HANDICAP - 1:.0%} faster"
    why = "That is no clear gain" if can_train(recipe) else needed
    return LostLayout(options, "no-clear-gain", f"{takes}{how}. {why}.", basis, seconds)


def _too_large(recipe: Recipe, gpu_bytes: int, host_bytes: float, basis: Basis) -> LostLayout:
    options = setting_of(recipe) | {"batch": recipe.batch}
    if host_bytes > 0 >= gpu_bytes:
        return LostLayout(options, "does-not-fit", f"It lacks {format_bytes(int(host_bytes))} of host RAM.", basis)
    text = f"It lacks {format_bytes(gpu_bytes)}, with the margin." if gpu_bytes > 0 else "It is not known to fit."
    return LostLayout(options, "does-not-fit", text, basis, lacking_bytes=max(gpu_bytes, 0))
