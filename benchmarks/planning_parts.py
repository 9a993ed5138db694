"""The measurements behind docs/benchmarks/planning.md. Each part yields rows that can be saved as JSON."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from planning_grid import BUDGET_SHARES, Case, cases
from planning_memory import through_apply, through_train
from planning_timing import timed

import memfit
from memfit import Forecast, Plan, Recipe
from memfit.api.plan import Question
from memfit.api.request import read_devices
from memfit.core.catalogue import find_device
from memfit.estimation.verdict import margin_bytes
from memfit.measurement.calibration import Bench, speed_from
from memfit.models.sources import find_model
from memfit.planning.knobs import splits_of
from memfit.reports.plan import recipe_flags
from memfit.training.engine import keeping_freed_memory
from memfit.training.workload import Workload

Rows = Iterator[dict[str, Any]]

LARGE_MODEL = "llama-3.1-8b"
LARGE_JOBS = (
    ("h100-80gb", {"seq": 4096, "precision": "bf16"}, 32),
    ("rtx-4090", {"seq": 4096, "precision": "bf16", "lora": 16}, 8),
)
LONG_CONTEXT = {
    "precision": "bf16",
    "quantize": "nf4",
    "lora": 32,
    "lora_targets": "all-linear",
    "no_upcast": True,
    "padding": "none",
    "set": {"max_position_embeddings": 2097152},
    "batch": 1,
    "host_memory": "512GiB",
}
SMALL_FAMILIES, SMALL_SHAPE, SMALL_SHARES = ("llama", "bert", "longformer"), {2: 256}, (0.7, 0.4)
_TIMED_TOGETHER = 10


def grid(folder: Path, families: list[str]) -> Rows:
    """All the timing comes first, so that the runs that measure memory leave no trace in its heap."""
    planned = [(case, *_plans_and_times(case)) for case in cases(folder) if case.family in families]
    for case, plans, cells, times in planned:
        peaks: dict[Recipe, tuple[int, int]] = {}
        for plan, cell in zip(plans[::-1], cells[::-1], strict=True):
            if plan and plan.recipe not in peaks:
                peaks[plan.recipe] = through_train(case, plan), through_apply(case, plan)
            cell["peak_bytes"] = plan and peaks[plan.recipe]
        yield {"case": str(case), "cells": cells, "times": times}


def _plans_and_times(case: Case) -> tuple[list[Plan | None], list[dict[str, Any]], list[tuple[float, float]]]:
    usual = [
        _estimate(case, batch=batch, grad_accum=grad_accum, checkpointing=checkpointing)
        for (batch, grad_accum), checkpointing in itertools.product(splits_of(case.global_batch), (False, True))
    ]
    plain = usual[-2]
    budgets = [int(share * plain.peak_allocated_bytes) for share in BUDGET_SHARES]
    plans = [_plan(case, budget) for budget in budgets]
    remedies = [_remedies(usual, budget) for budget in budgets]
    predicted = {each.recipe: each.step_seconds for fitting in remedies for each in fitting}
    predicted |= {plan.recipe: plan.forecast.step_seconds for plan in plans if plan}
    seconds = timed(case, list(predicted), steps=4)
    state_share = 16 * plain.model.parameters / plain.peak_allocated_bytes
    cells = []
    for share, budget, plan, fitting in zip(BUDGET_SHARES, budgets, plans, remedies, strict=True):
        remedy = min((each.recipe for each in fitting), key=seconds.__getitem__, default=None)
        speedup = seconds[remedy] / seconds[plan.recipe] if plan and remedy else None
        flags = {"plan": plan and recipe_flags(plan.recipe), "remedy": remedy and recipe_flags(remedy)}
        cells.append({"share": share, "budget_bytes": budget, "state_share": state_share, "speedup": speedup, **flags})
        print(case, cells[-1], flush=True)
    planned = dict.fromkeys(plan.recipe for plan in plans if plan)
    return plans, cells, [(predicted[recipe], timed(case, [recipe], steps=4)[recipe]) for recipe in planned]


def _remedies(usual: list[Forecast], budget_bytes: int) -> list[Forecast]:
    """They get the whole budget, with no margin. Checkpointing is not timed at a batch that fits without it."""
    fitting = [each for each in usual if each.peak_allocated_bytes <= budget_bytes]
    fit_plainly = {each.batch for each in fitting if not each.recipe.checkpointing}
    return [each for each in fitting if not (each.recipe.checkpointing and each.batch in fit_plainly)]


def every_candidate(folder: Path) -> Rows:
    for case in cases(folder, SMALL_SHAPE, num_hidden_layers=2):
        if case.family not in SMALL_FAMILIES:
            continue
        forecasts = [_estimate(case, **options) for options in _all_recipes(case)]
        plain_bytes = _estimate(case, batch=case.global_batch).peak_allocated_bytes
        budgets = [int(share * plain_bytes) for share in SMALL_SHARES]
        rooms = [budget - margin_bytes(find_device("cpu", budget)) for budget in budgets]
        fitting = [[each.recipe for each in forecasts if each.peak_allocated_bytes <= room] for room in rooms]
        first = _relative_times(case, fitting[0])
        for share, budget, recipes in zip(SMALL_SHARES, budgets, fitting, strict=True):
            if (plan := _plan(case, budget)) is None:
                assert not recipes, f"{case} has recipes that fit {share:.0%}, and no plan."
                continue
            # The least of many noisy times is too low, so the leaders run again beside the plan.
            chosen = plan.recipe
            leaders = sorted(recipes, key=first.__getitem__)[:4]
            again = timed(case, list(dict.fromkeys([chosen, *leaders])), steps=10)
            loss = again[chosen] / min(again.values()) - 1
            fastest = recipe_flags(min(again, key=again.__getitem__))
            row = {"case": str(case), "share": share, "candidates": len(recipes), "loss": loss}
            yield row | {"plan": recipe_flags(chosen), "fastest": fastest}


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
    knobs = splits_of(case.global_batch), attentions, losses, (False, True), [{}, *modes]
    for (batch, grad_accum), attention, loss, tiling, checkpointing in itertools.product(*knobs):
        yield {
            "batch": batch,
            "grad_accum": grad_accum,
            "attention": attention,
            "tiling": tiling,
            "lean_dropout": case.family != "llama",
            **loss,
            **checkpointing,
        }


def times_beside_calibration(folder: Path, rounds: int = 7) -> Rows:
    """One step of a plan follows each of the calibration's own measurements, so both see the same machine."""
    cpu, runs = torch.device("cpu"), []
    for case in cases(folder):
        if plan := _plan(case, int(0.7 * _estimate(case, batch=case.global_batch).peak_allocated_bytes)):
            workload = Workload.build(find_model(case.folder), plan.job, plan.recipe, plan.devices[0]).loaded(cpu)
            runs.append((plan, workload, workload.training_step(cpu), []))
    bench, rates = Bench(cpu), []
    with keeping_freed_memory(cpu):
        for _ in range(1 + rounds):
            rates.append({})
            for run, rate in itertools.zip_longest(runs, bench.rates()):
                rates[-1].update([rate] if rate else [])
                if run:
                    _, workload, step, seconds = run
                    start = time.perf_counter()
                    step(workload.load_batches(cpu))
                    seconds.append(time.perf_counter() - start)
    device = dataclasses.replace(find_device("cpu"), speed=speed_from(rates[1:], "this benchmark"))
    for plan, _, _, seconds in runs:
        yield {"predicted": memfit.estimate(plan, device).step_seconds, "real": statistics.fmean(seconds[1:])}


def search_time() -> Rows:
    """In processor time, with imports done. The single simulation is the cheapest: batch 1, with no savers."""
    for device, job, global_batch in LARGE_JOBS:
        memfit.estimate(LARGE_MODEL, device, batch=1, **job)
        start = _processor_seconds()
        memfit.estimate(LARGE_MODEL, device, batch=1, **job)
        middle = _processor_seconds()
        plan = memfit.plan(LARGE_MODEL, device, global_batch=global_batch, quiet=True, **job)
        seconds = _processor_seconds() - middle
        row = {"device": device, "job": job | {"global_batch": global_batch}, "plan": recipe_flags(plan.recipe)}
        yield row | {"seconds": seconds, "simulations": seconds / (middle - start)}


def long_context(devices: list[str]) -> Rows:
    for device in devices:
        plan = memfit.plan(LARGE_MODEL, device, maximize="seq", margin="5%", quiet=True, **LONG_CONTEXT)
        yield {
            "device": device,
            "seq": plan.job.seq,
            "plan": recipe_flags(plan.recipe),
            **dataclasses.asdict(plan.forecast),
        }


def _estimate(case: Case, **recipe: Any) -> Forecast:
    return memfit.estimate(case.folder, "cpu", **case.options, **recipe)


def _plan(case: Case, budget_bytes: int) -> Plan | None:
    options = case.options | {"global_batch": case.global_batch}
    question = Question.about_model(case.folder, read_devices("cpu", budget_bytes, None), options)
    question.planner.explains = False
    try:
        return question.plan(quiet=True)
    except memfit.DoesNotFitError:
        return None


def _processor_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
