"""The fastest pipeline for a global batch. Nothing here imports torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import Recipe, reconcile
from memfit.core.limits import MAX_PIPELINE_MICRO_BATCHES, check_tokens
from memfit.planning.knobs import Problem, Setting, Split
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.pipeline.forecast import forecast_pipeline, outline_pipeline

_WORTHWHILE_GAIN = 0.02
_SLACK = 1.05  # An outline's time is this near a simulation's, for the same cut.
# From the fastest to the leanest. A model with no vocabulary refuses the chunked loss.
_SAVERS: tuple[Setting, ...] = (
    {},
    {"loss": "chunked"},
    {"checkpointing": True},
    {"checkpointing": True, "loss": "chunked"},
    {"checkpointing": True, "loss": "chunked", "attention": "efficient"},  # Unpadded, sdpa may pick the math kernel.
)


class _Outlined(NamedTuple):
    recipe: Recipe
    fullness: float
    seconds: float


def fastest_pipeline(problem: Problem, splits: list[Split], known_seconds: float) -> Forecast | None:
    """If none fits, the leanest. None if no pipeline looks faster than `known_seconds`."""
    allowed = [split for split in splits if split[1] <= MAX_PIPELINE_MICRO_BATCHES] or splits
    *smaller, best = _ever_faster(problem, allowed)
    if known_seconds < math.inf and (best.fullness > 1 or best.seconds >= known_seconds):
        return None
    forecast = _confirm(problem, best.recipe)
    # A card that turns out fuller than its outline forces a worse cut, which a smaller batch may not need.
    if smaller and (not forecast.fits or (forecast.step_seconds or 0) > _SLACK * smaller[-1].seconds):
        both = forecast, _confirm(problem, smaller[-1].recipe)
        forecast = min(both, key=lambda each: (not each.fits, each.step_seconds))
    if not forecast.fits and best.fullness <= 1:
        *_, leanest = _outlines(problem, allowed[0])
        forecast = forecast if leanest.recipe == best.recipe else _confirm(problem, leanest.recipe)
    return forecast


def _ever_faster(problem: Problem, splits: list[Split]) -> list[_Outlined]:
    """From the smallest micro-batch up, for as long as a larger one fits and is worth it."""
    found = [_with_fewest_savers(problem, splits[0])]
    for split in splits[1:] if found[0].fullness <= 1 else ():
        try:
            larger = _with_fewest_savers(problem, split)
        except InputError:  # Too few micro-batches for the schedule.
            break
        gain = found[-1].seconds / larger.seconds - 1
        if larger.fullness > 1 or gain < _WORTHWHILE_GAIN:
            break
        found.append(larger)
        if gain < 2 * _WORTHWHILE_GAIN:  # It comes from fixed costs, which the next doubling has only half of.
            break
    return found


def _confirm(problem: Problem, recipe: Recipe) -> Forecast:
    problem.progress(f"Simulating each GPU of a pipeline at batch {recipe.batch}")
    return problem.simulate(forecast_pipeline, recipe, any_padding=True)


def _with_fewest_savers(problem: Problem, split: Split) -> _Outlined:
    """With the first savers that fit, or else the leanest."""
    tried = []
    for outlined in _outlines(problem, split):
        if outlined.fullness <= 1:
            return outlined
        tried.append(outlined)
    return min(tried, key=lambda each: each.fullness)


def _outlines(problem: Problem, split: Split) -> Iterator[_Outlined]:
    has_windows = "attention_window" in problem.source.fields and not problem.job.dense_attention
    usual: Setting = {"parallel": "pipeline", **({"attention": "windowed"} if has_windows else {})}
    recipes = dict.fromkeys(Recipe(*split, **usual | savers | problem.pinned) for savers in _SAVERS)
    for number, recipe in enumerate(recipes):
        problem.progress(f"Partitioning a pipeline at batch {recipe.batch}")
        try:
            check_tokens(*reconcile(problem.job, recipe))
            figures = problem.simulate(outline_pipeline, recipe)
        except InputError:
            if number == 0:
                raise
        else:
            yield _Outlined(recipe, *figures)
