"""Plans, really run within their budgets, and timed beside the usual remedy. CASE: a family. It takes hours.

The usual remedy is the micro-batch, with or without gradient checkpointing, that fits and measures fastest.
"""

import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import memfit
from benchmarks.planning._jobs import BUDGET_SHARES, QUICK_SHAPES, SHAPES, Case, cases
from benchmarks.planning._memory import through_apply, through_train
from benchmarks.planning._timing import timed
from benchmarks.running import Lines, Options, table, target
from memfit.reports.flags import recipe_flags


@dataclass(frozen=True)
class _Planned:
    case: Case
    budget_bytes: int
    plan: memfit.Plan
    speedup: float | None
    """None where no usual remedy fits."""


def run(options: Options) -> Lines:
    if not options.quick:
        memfit.calibrate("cpu")
    planned, errors, shares = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        jobs = cases(Path(folder), QUICK_SHAPES if options.quick else SHAPES)
        # All the timing comes first, so that the runs that measure memory leave no trace in its heap.
        for case in options.some(job for job in jobs if job.family in (options.cases or [job.family])):
            planned += (own := _plan_and_time(case, options))
            predicted = {each.plan.recipe: each.plan.forecast.step_seconds for each in own}
            for recipe, seconds in predicted.items():  # Each alone, as it would run.
                errors.append(abs(seconds / timed(case, [recipe], steps=4)[recipe] - 1))

        def row(each: _Planned) -> tuple[object, ...]:
            peak_bytes = max(through_train(each.case, each.plan), through_apply(each.case, each.plan))
            shares.append(peak_bytes / each.budget_bytes)
            speedup = f"{each.speedup:.2f}" if each.speedup else "no remedy fits"
            return each.case, each.budget_bytes, f"{shares[-1]:.1%}", speedup, recipe_flags(each.plan.recipe)

        yield from table("Plans", "job | budget bytes | used | speed over the remedy's | plan", map(row, planned))
    speedups = [each.speedup for each in planned if each.speedup]
    yield target(f"The fullest of {len(shares)} plans, over its budget", max(shares), at_most=1)
    yield target(f"Geometric mean of {len(speedups)} speeds", statistics.geometric_mean(speedups), at_least=1.2)
    yield target("The lowest speed", min(speedups), at_least=0.97)
    yield target("Median error of a step time, minutes after calibration", statistics.median(errors), at_most=0.1)


def _plan_and_time(case: Case, options: Options) -> list[_Planned]:
    usual = [case.estimate(**split, checkpointing=each) for split in case.splits() for each in (False, True)]
    budgets = [int(share * usual[-2].peak_allocated_bytes) for share in options.some(BUDGET_SHARES)]
    plans = {budget: plan for budget in budgets if (plan := case.plan(budget))}
    remedies = {budget: _remedies(usual, budget) for budget in plans}
    recipes = [*(recipe for each in remedies.values() for recipe in each), *(plan.recipe for plan in plans.values())]
    seconds = timed(case, list(dict.fromkeys(recipes)), steps=4)
    fastest = {budget: min((seconds[recipe] for recipe in each), default=None) for budget, each in remedies.items()}
    return [
        _Planned(case, budget, plan, fastest[budget] and fastest[budget] / seconds[plan.recipe])
        for budget, plan in plans.items()
    ]


def _remedies(usual: list[memfit.Forecast], budget_bytes: int) -> list[memfit.Recipe]:
    """They get the whole budget, with no margin. Checkpointing is not timed at a batch that fits without it."""
    fitting = [each.recipe for each in usual if each.peak_allocated_bytes <= budget_bytes]
    fit_plainly = {recipe.batch for recipe in fitting if not recipe.checkpointing}
    return [recipe for recipe in fitting if not (recipe.checkpointing and recipe.batch in fit_plainly)]
