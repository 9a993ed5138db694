"""Run a job on the simulated GPU until its memory settles, and forecast it from that trace."""

import dataclasses
import gc
import math

import torch

from memfit.core.device import Device
from memfit.core.forecast import Forecast
from memfit.core.job import TOKEN_TASKS, Job, Recipe
from memfit.core.trace import Allocation, Trace
from memfit.models.sources import ModelSource
from memfit.parallel.pipeline.post import Post
from memfit.profiling.assumptions import job_assumptions
from memfit.profiling.cautions import job_findings, job_warnings, mask_may_help, unpadded_warnings, worse_padding
from memfit.profiling.forecasting import SimulatedRun, make_forecast
from memfit.profiling.host import host_bytes_by_stage
from memfit.profiling.rehearsal import Rehearsal, rehearsing
from memfit.profiling.workload import MIN_STEPS, Workload

MAX_STEPS = 5
PIPELINE_MICRO_BATCHES = 2


def warm_up() -> None:
    """Calling it makes a worker import this module."""


def forecast_job(source: ModelSource, job: Job, recipe: Recipe, device: Device, any_padding: bool = False) -> Forecast:
    """Real data makes batches with padding and without. With `any_padding`, the worse of the two is the forecast."""
    run = simulate_job(source, job, recipe, device)
    forecast = make_forecast(run)
    if not (run.mask_may_help and (forecast.is_worth_trying or any_padding)):
        return forecast
    unpadded = make_forecast(simulate_job(source, dataclasses.replace(job, padding="none"), recipe, device))
    if any_padding:
        return worse_padding(forecast, unpadded)
    return dataclasses.replace(forecast, warnings=(*forecast.warnings, *unpadded_warnings(forecast, unpadded)))


def simulate_job(
    source: ModelSource, job: Job, recipe: Recipe, device: Device, post: Post | None = None
) -> SimulatedRun:
    """With a `post`, one rank of a pipeline, on its first two micro-batches."""
    device = device.in_layout(recipe)
    with rehearsing(source, job, recipe, device, post=post) as run:
        simulation, workload = run.simulation, run.workload
        if post and device.backend != "cpu":
            device = device.in_layout(recipe, workload.spread.communicators)
            workload = dataclasses.replace(workload, card=device)
        evaluation_pile = _until_settled(run, PIPELINE_MICRO_BATCHES if post else None)
        trace, on_gpu = run.recorder.trace(), device.backend != "cpu"
        optimizer = run.step.optimizer
        host_bytes = host_bytes_by_stage(workload, optimizer, evaluation_pile, simulation.host) if on_gpu else {}
        return SimulatedRun(
            job=workload.job,
            recipe=workload.recipe,
            device=device,
            model=workload.summary(),
            trace=_with_logits_labelled(trace, workload),
            host_bytes_by_stage=host_bytes,
            mask_may_help=mask_may_help(workload, simulation.attention_kernels),
            attention_kernels=tuple(simulation.attention_kernels),
            assumptions=(*job_assumptions(source, job, workload), *simulation.assumptions),
            warnings=tuple(job_warnings(source, job, workload, simulation.attention_kernels)),
            phase_starts=run.phase_starts,
            findings=(*job_findings(job, workload, trace), *simulation.findings.values()),
        )


def _until_settled(run: Rehearsal, micro_batches: int | None) -> list[torch.Tensor]:
    """Returns the shapes of what evaluation keeps, as meta tensors."""
    for steps in range(1, MAX_STEPS + 1):
        run.train(micro_batches)
        if steps >= MIN_STEPS and run.recorder.trace().handed_on() is not None:
            break
    if run.workload.job.eval_batch is None:
        return []
    run.enter("evaluation")
    pile = run.workload.evaluate(run.step.device)
    gc.collect()
    run.train(micro_batches)  # Training goes on in the cache that evaluation leaves.
    return pile


def _with_logits_labelled(trace: Trace, workload: Workload) -> Trace:
    """Logits, their copies and their gradients: a row as wide as the vocabulary per token, made outside the blocks."""
    job = workload.job
    if job.task not in TOKEN_TASKS:
        return trace
    vocabulary = getattr(workload.base_model.config.get_text_config(decoder=True), "vocab_size", None)
    length = job.target_seq or job.seq or 0
    row_counts = {workload.recipe.batch * length, workload.recipe.batch * (length - 1)}

    def is_logits(allocation: Allocation) -> bool:
        if allocation.site.phase == "evaluation":
            return len(allocation.shape) > 1 and allocation.shape[-1] == vocabulary
        return (
            vocabulary in allocation.shape
            and math.prod(allocation.shape) / (vocabulary or 1) in row_counts
            and allocation.kind in ("activations", "temporaries")
            and allocation.site.phase != "optimizer"
            and not any(part.isdigit() for part in allocation.site.module.split("."))
            and allocation.shape[0] != vocabulary  # That is the head's own weight, cast or differentiated.
        )

    labelled = tuple(item._replace(kind="logits") if is_logits(item) else item for item in trace.allocations)
    return dataclasses.replace(trace, allocations=labelled)
