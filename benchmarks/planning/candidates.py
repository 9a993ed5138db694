"""The plan beside every recipe that fits, all really run, on models of two layers."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import memfit
from benchmarks.planning._jobs import Case, cases
from benchmarks.planning._timing import timed
from benchmarks.running import Lines, Options, table, target
from memfit import Recipe
from memfit.core.catalogue import find_device
from memfit.estimation.forecast import margin_bytes
from memfit.reports.flags import recipe_flags

_FAMILIES, _SHAPES, _BUDGET_SHARES = ("llama", "bert", "longformer"), {2: 256}, (0.7, 0.4)
_TIMED_TOGETHER = 10


def run(options: Options) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        jobs = (case for case in cases(Path(folder), _SHAPES, num_hidden_layers=2) if case.family in _FAMILIES)
        if not options.quick:
            memfit.calibrate("cpu")
        rows = [row for case in options.some(jobs) for row in _compare(case, options)]
    shown = ((*row[:-1], f"{row[-1]:.1%}") for row in rows)
    yield from table("Plans", "job | budget | candidates | plan | time lost", shown)
    yield target("Time lost to the fastest candidate", max(row[-1] for row in rows), at_most=0.05)


def _compare(case: Case, options: Options) -> Iterator[tuple[Case, float, int, str, float]]:
    forecasts = [case.estimate(**recipe) for recipe in options.some(_all_recipes(case))]
    plain_bytes, first = case.estimate(batch=case.global_batch).peak_allocated_bytes, None
    for share in options.some(_BUDGET_SHARES):
        budget = int(share * plain_bytes)
        room_bytes = budget - margin_bytes(find_device("cpu", budget))
        recipes = [each.recipe for each in forecasts if each.peak_allocated_bytes <= room_bytes]
        if (plan := case.plan(budget)) is None:
            assert not recipes, f"{case} has recipes that fit {share:.0%}, and no plan."
            continue
        first = first or _relative_times(case, recipes or [plan.recipe])  # Those of a smaller budget are among them.
        # The least of many noisy times is too low, so the leaders run again beside the plan.
        leaders = sorted(recipes, key=first.__getitem__)[:4]
        again = timed(case, list(dict.fromkeys([plan.recipe, *leaders])), steps=1 if options.quick else 10)
        yield case, share, len(recipes), recipe_flags(plan.recipe), again[plan.recipe] / min(again.values()) - 1


def _relative_times(case: Case, recipes: list[Recipe]) -> dict[Recipe, float]:
    """A few at a time, each time beside the first. A hundred at once would evict each other from the cache."""
    reference, *others = recipes
    times = {reference: 1.0}
    for start in range(0, len(others), _TIMED_TOGETHER):
        seconds = timed(case, [reference, *others[start : start + _TIMED_TOGETHER]], steps=2)
        times |= {recipe: each / seconds[reference] for recipe, each in seconds.items()}
    return times


def _all_recipes(case: Case) -> Iterator[dict[str, Any]]:
    """Dropout is lean in all of them, as in the planner's. Llama has none."""
    attentions = ("eager", "windowed" if case.family == "longformer" else "sdpa")
    losses = ({}, {"loss": "chunked"}, {"chunk_tokens": 128}, {"chunk_tokens": 256})
    modes = [
        {"checkpoint_blocks": blocks, "checkpoint_mode": mode}
        for blocks in ("0", "0-1")
        for mode in (None, "selective")
    ]
    knobs = case.splits(), attentions, losses, (False, True), [{}, *modes]
    for split, attention, loss, tiling, checkpointing in itertools.product(*knobs):
        savers = {"attention": attention, "tiling": tiling, "lean_dropout": case.family != "llama"}
        yield split | savers | loss | checkpointing
