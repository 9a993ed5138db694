"""Compare the prediction with the real CPU peak for a small config of every architecture that serves a task.

python benchmarks/architectures.py             all of them; writes docs/benchmarks/architectures.md
python benchmarks/architectures.py llama t5    only these; writes nothing
"""

import dataclasses
import gc
import multiprocessing
import os
import resource
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from architectures_page import TOLERANCE, Outcome, write_page
from small_configs import small_config

from memfit.core.catalogue import find_device
from memfit.core.errors import SimulationError, summarise
from memfit.core.job import Job, Recipe
from memfit.core.units import GIB
from memfit.estimation.estimator import forecast_job
from memfit.measurement.steps import cpu_peak_bytes
from memfit.models.config import make_config
from memfit.models.sources import ModelSource
from memfit.tasks.task import choose_task, model_types

ROOT = Path(__file__).parents[1]
BATCH, SEQ, TARGET_SEQ = 2, 128, 32
SECONDS_EACH = 120
RAM_BYTES = 12 * GIB


@dataclass(frozen=True)
class Case:
    source: ModelSource
    job: Job
    recipe: Recipe


def small_case(model_type: str, **options: Any) -> Case:
    source = ModelSource(small_config(model_type))
    job = Job(model_type, **options)
    task = choose_task(make_config(source, job), job.task)
    if task != "image-classification":
        target_seq = TARGET_SEQ if task == "seq2seq" else None
        job = dataclasses.replace(job, seq=job.seq or SEQ, target_seq=target_seq, extend_positions=True)
    return Case(source, dataclasses.replace(job, task=task), Recipe(batch=BATCH))


def compare(model_type: str) -> Outcome:
    """The real run comes first and alone, so that a failure of ours cannot pass for a model that does not train."""
    measured = _isolated(_measure, model_type)
    if isinstance(measured, str):
        return Outcome(model_type, problem=measured)
    task, measured_bytes = measured
    predicted = _isolated(_predict, model_type)
    if isinstance(predicted, str):
        return Outcome(model_type, task, measured_bytes, problem=predicted)
    return Outcome(model_type, task, measured_bytes, predicted)


def _measure(model_type: str) -> tuple[str | None, int]:
    case = small_case(model_type)
    return case.job.task, cpu_peak_bytes(case.source, case.job, case.recipe)


def _predict(model_type: str) -> int:
    case = small_case(model_type)
    return forecast_job(case.source, case.job, case.recipe, find_device("cpu")).peak_allocated_bytes


def _isolated(function: Callable[[str], Any], model_type: str) -> Any:
    """The function's result, or what went wrong. Some defaults stay huge however they are cut, hence the limits."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_send, args=(theirs, function, model_type))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS_EACH) else f"took more than {SECONDS_EACH} s"
    except EOFError:
        return "the process died"
    finally:
        process.kill()
        process.join()


def _send(connection: Connection, function: Callable[[str], Any], model_type: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (RAM_BYTES, RAM_BYTES))
    try:
        connection.send(function(model_type))
    except Exception as error:
        connection.send(summarise(error if isinstance(error, SimulationError) else error.__cause__ or error))


def main(chosen: list[str]) -> None:
    os.environ |= {"KINETO_LOG_LEVEL": "6", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    gc.freeze()
    outcomes = []
    for model_type in chosen or model_types():
        outcomes.append(outcome := compare(model_type))
        print(outcome, flush=True)
    trained = [outcome for outcome in outcomes if outcome.measured_bytes]
    print(f"{sum(outcome.passes for outcome in trained)} of {len(trained)} that train are within {TOLERANCE:.0%}")
    if not chosen:
        write_page(outcomes, ROOT / "docs/benchmarks/architectures.md", ROOT / "src/memfit/models/unverified.toml")


if __name__ == "__main__":
    main(sys.argv[1:])
