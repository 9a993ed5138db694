"""Time real steps of several recipes on a machine whose speed drifts. Linux only.

Each recipe has a process of its own. They all run at once on one core, which hands over between them every few
milliseconds, and each counts its own processor time. So whatever slows the machine slows all alike.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.planning._jobs import Case
from memfit import Job, Recipe
from memfit.core.catalogue import find_device
from memfit.models.sources import find_model
from memfit.tasks.base.resolve import resolve
from memfit.training.devices import keeping_freed_memory
from memfit.training.workload import Workload

_FORKING = multiprocessing.get_context("fork")  # Each starts with the same heap, and without the wait for imports.
_WARM_UP_STEPS = 2
_CPU = torch.device("cpu")


def real_step(case: Case, recipe: Recipe) -> Callable[[], object]:
    resolved = resolve(find_model(case.folder), Job(case.folder, **case.options), recipe, "cpu")
    workload = Workload.build(resolved, find_device("cpu")).loaded(_CPU)
    step = workload.training_step(_CPU)
    return lambda: step(workload.load_batches(_CPU))


def timed(case: Case, recipes: Sequence[Recipe], steps: int) -> dict[Recipe, float]:
    """Each recipe's mean seconds. All go on stepping until the slowest has taken `steps`."""
    seconds, taken = _FORKING.Array("d", len(recipes)), _FORKING.Array("i", len(recipes))
    warm = _FORKING.Barrier(len(recipes))
    processes = [
        _FORKING.Process(target=_step, args=(case, recipe, place, warm, seconds, taken), daemon=True)
        for place, recipe in enumerate(recipes)
    ]
    for process in processes:
        process.start()
    try:
        while min(taken) < steps:
            time.sleep(0.05)
            if not all(process.is_alive() for process in processes):
                raise RuntimeError(f"A recipe failed on {case}.")
        return {recipe: seconds[place] for place, recipe in enumerate(recipes)}
    finally:
        for process in processes:
            process.kill()
            process.join()


def _step(case: Case, recipe: Recipe, place: int, warm: Any, seconds: Any, taken: Any) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    step = real_step(case, recipe)
    with keeping_freed_memory(_CPU):  # As `train` runs it.
        for _ in range(_WARM_UP_STEPS):
            step()
        warm.wait()
        start = time.process_time()
        while True:
            step()
            seconds[place] = (time.process_time() - start) / (taken[place] + 1)
            taken[place] += 1
