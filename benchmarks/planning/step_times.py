"""Predicted step times beside real ones.

The steps take turns with the calibration, so that both see the machine at the same speed.
"""

import dataclasses
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch

import memfit
from benchmarks.planning._jobs import QUICK_SHAPES, SHAPES, cases
from benchmarks.planning._timing import real_step
from benchmarks.running import Lines, Options, table, target
from memfit.core.catalogue import find_device
from memfit.measurement.calibration import Bench, speed_from
from memfit.training.devices import keeping_freed_memory

_BUDGET_SHARE, _ROUNDS = 0.7, 7


def run(options: Options) -> Lines:
    cpu, runs = torch.device("cpu"), []
    with tempfile.TemporaryDirectory() as folder:
        for case in options.some(cases(Path(folder), QUICK_SHAPES if options.quick else SHAPES)):
            if plan := case.plan(int(_BUDGET_SHARE * case.estimate(batch=case.global_batch).peak_allocated_bytes)):
                runs.append((case, plan, real_step(case, plan.recipe), []))
        bench, rates = Bench(cpu), []
        with keeping_freed_memory(cpu):
            for _ in range(1 + (3 if options.quick else _ROUNDS)):  # The first round only warms up.
                rates.append({})
                for each, rate in itertools.zip_longest(runs, bench.rates()):
                    rates[-1].update([rate] if rate else [])
                    if each:
                        *_, step, seconds = each
                        start = time.perf_counter()
                        step()
                        seconds.append(time.perf_counter() - start)
        device = dataclasses.replace(find_device("cpu"), speed=speed_from(rates[1:], "this benchmark"))
        times = {
            str(case): (statistics.fmean(seconds[1:]), memfit.estimate(plan, device).step_seconds)
            for case, plan, _, seconds in runs
        }
    rows = ((name, f"{real:.3f}", f"{predicted:.3f}") for name, (real, predicted) in times.items())
    yield from table("A step", "job | measured seconds | predicted", rows)
    errors = (abs(predicted / real - 1) for real, predicted in times.values())
    yield target("Median error", statistics.median(errors), at_most=0.1)
