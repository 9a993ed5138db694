"""Run a job on the simulated GPU until its memory settles, and forecast it from that trace."""

import dataclasses
import gc
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from transformers.initialization import no_init_weights
from transformers.integrations import sdpa_attention

from memfit.core.device import Device, Kernel
from memfit.core.errors import InputError, SimulationError, summarise
from memfit.core.forecast import Forecast
from memfit.core.job import TOKEN_TASKS, Job, Recipe
from memfit.core.patches import is_at_least, replacing
from memfit.core.trace import Allocation, Phase, Trace
from memfit.estimation.findings import (
    job_assumptions,
    job_findings,
    job_warnings,
    mask_may_help,
    unpadded_warnings,
    worse_padding,
)
from memfit.estimation.forecast import SimulatedRun, make_forecast
from memfit.estimation.host import counting_pinned_buffers, host_bytes_by_stage
from memfit.models.sources import ModelSource
from memfit.pipeline.channel import Channel
from memfit.process.ranks import threads_per_rank
from memfit.simulator.collectives import among_ranks
from memfit.simulator.device import label, move_to_device, off_the_record, put_on_the_record, simulate
from memfit.simulator.internals import local
from memfit.simulator.state import Simulation
from memfit.training.optimizers import make_optimizer
from memfit.training.step import TrainingStep
from memfit.training.workload import MIN_STEPS, Workload

# JOINED: Load a job on the simulated GPU, take its steps on request, and say what each allocation was for.

BUCKETS = "(DDP's buckets)"


class SimulatedJob:
    """A job that is loaded on the simulated device, and takes steps on request."""

    def __init__(self, simulation: Simulation, workload: Workload) -> None:
        self.simulation, self.recorder, self.workload = simulation, simulation.recorder, workload
        self.step = workload.training_step(simulation.torch_device)
        self.names = {module: name for name, module in workload.base_model.named_modules()}
        self.phase_starts: dict[int, list[int]] = {}
        self._owners: dict[torch.Tensor, str] = {}
        for module, name in reversed(self.names.items()):
            self._owners |= dict.fromkeys(module.parameters(recurse=False), name)
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                label(tensor, "weights", name)
        for index, allocation in enumerate(self.recorder.allocations):
            if allocation.site.line.startswith("ddp.py"):
                self.recorder.label(index, "gradients", BUCKETS)

    def train(self, micro_batches: int | None = None) -> None:
        self.recorder.begin_step()
        self.recorder.sites.phase = "forward"
        self._take_step(micro_batches)
        for parameter, tensor in _optimizer_state(self.step):
            label(tensor, "optimizer_state", self._owners.get(parameter))
        gc.collect()

    def enter(self, phase: Phase) -> None:
        self.recorder.sites.phase = phase
        starts = self.phase_starts.setdefault(self.recorder.sites.step, [])
        starts.append(self.recorder.position)
        # A pipeline's rank may take two turns of one phase in a row, and each is a section.
        self.recorder.mark(f"turn {len(starts)}" if self.workload.recipe.partition else "")
        for parameter in self.step.parameters:
            if parameter.grad is not None:
                label(parameter.grad, "gradients", self._owners.get(parameter))
        for weight, gradient in self.step.strategy.waiting_gradients():
            label(gradient, "gradients", self._owners.get(weight))

    def _take_step(self, micro_batches: int | None) -> None:
        batches = self.workload.load_batches(self.step.device)
        for batch in batches:
            for tensor in batch.values():
                label(tensor, "activations", "(batch)")
        self.workload.run_step(self.step, batches[:micro_batches], self.enter)


@contextmanager
def simulating(
    source: ModelSource,
    job: Job,
    recipe: Recipe,
    device: Device,
    edit: Callable[[Any], None] | None = None,
    channel: Channel | None = None,
) -> Iterator[SimulatedJob]:
    """`edit` may change the model before its savers and adapters go on."""
    with (
        simulate(device) as simulation,
        _as_first_rank(recipe),
        _collecting_only_on_request(),
        _hiding_this_machine(device),
    ):
        with off_the_record(), no_init_weights():
            workload = Workload.build(source, job, recipe, device, edit=edit)
        is_offloaded = simulation.offloads_shards = offloads_shards(recipe, device)
        run = SimulatedJob(simulation, workload.loaded(simulation.torch_device, move_to_device, channel))
        host_work = sizing_host_work(simulation, run.step) if is_offloaded else nullcontext()
        with _admitting_guesses(simulation), counting_pinned_buffers(simulation.host), host_work:
            if workload.job.resume and not is_offloaded:
                _load_optimizer_state(run.step, simulation)
            with run.recorder.following(run.names):
                yield run


def _load_optimizer_state(step: TrainingStep, simulation: Simulation) -> None:
    """Through the optimizer's own `load_state_dict`, since that decides what reaches the card."""
    host, plain_copy = simulation.host, torch.Tensor.copy_

    def read(tensor: torch.Tensor) -> torch.Tensor:
        if simulation.device.backend != "cpu" and local(tensor) is tensor and not tensor.is_cpu:
            return host.unmaterialised_like(tensor)
        put_on_the_record(tensor)  # Shards are read in place, and the CPU's state has no other place to be.
        return tensor

    def copy_(target: torch.Tensor, source: torch.Tensor, **options: Any) -> torch.Tensor:
        return target if host.is_unmaterialised(target) else plain_copy(target, source, **options)

    def deepcopy(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        return tensor if host.is_unmaterialised(tensor) else tensor.clone()

    with off_the_record():
        for parameter in step.parameters:
            parameter.grad = torch.empty_like(parameter)
        step.optimizer.step()
        step.optimizer.zero_grad()
        checkpoint = step.optimizer.state_dict()
    checkpoint["state"] = _mapped(read, checkpoint["state"])
    step.optimizer.state.clear()
    with replacing(torch.Tensor, copy_=copy_, __deepcopy__=deepcopy):  # Or the checkpoint would take real RAM.
        step.optimizer.load_state_dict(checkpoint)
    del checkpoint
    gc.collect()
    host.take_peak_bytes()  # The checkpoint is counted as a stage of its own.


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _mapped(function, value) for key, value in state.items()}
    return function(state) if isinstance(state, torch.Tensor) else state


def _optimizer_state(step: TrainingStep) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for parameter, state in step.optimizer.state.items():
        yield from ((parameter, value) for value in state.values() if isinstance(value, torch.Tensor))


@contextmanager
def _admitting_guesses(simulation: Simulation) -> Iterator[None]:
    """When a model fails after it was given a guessed value, the guess may be to blame and not the user."""
    try:
        yield
    except InputError as error:
        if error.__cause__ is None or simulation.last_guess is None:
            raise
        message = f"The model failed after a guess. {simulation.last_guess} Then: {summarise(error.__cause__)}"
        raise SimulationError(message) from error


@contextmanager
def _as_first_rank(recipe: Recipe) -> Iterator[None]:
    if recipe.parallel is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(threads_per_rank(recipe.devices))  # A CPU's kernels keep scratch space for each.
    try:
        with nullcontext() if recipe.parallel == "pipeline" else among_ranks(recipe.devices):
            yield
    finally:
        torch.set_num_threads(threads)


def _hiding_this_machine(device: Device) -> AbstractContextManager[object]:
    """transformers groups attention heads differently on a machine that has Apple's or Intel's GPU, as laptops do."""
    if device.backend == "cpu":
        return nullcontext()
    mps = {"_is_torch_mps_available": False} if is_at_least("transformers", 5, 18) else {}
    return replacing(sdpa_attention, _is_torch_xpu_available=False, **mps)


@contextmanager
def _collecting_only_on_request() -> Iterator[None]:
    """When the collector runs is chance. Without it, tensors caught in cycles last the whole step: the safe side."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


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
    source: ModelSource, job: Job, recipe: Recipe, device: Device, channel: Channel | None = None
) -> SimulatedRun:
    """With a `post`, one rank of a pipeline, on its first two micro-batches."""
    device = device.in_layout(recipe)
    with simulating(source, job, recipe, device, channel=channel) as run:
        simulation, workload = run.simulation, run.workload
        if channel and device.backend != "cpu":
            device = device.in_layout(recipe, workload.strategy.communicators)
            workload = dataclasses.replace(workload, card=device)
        evaluation_pile = _until_settled(run, PIPELINE_MICRO_BATCHES if channel else None)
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


def _until_settled(run: SimulatedJob, micro_batches: int | None) -> list[torch.Tensor]:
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


# JOINED: Under FSDP's CPU offload, shards, gradients and the optimizer live on the host. That work is sized, and not
# run.


def offloads_shards(recipe: Recipe, device: Device) -> bool:
    return recipe.parallel == "fsdp" and "optimizer" in recipe.offload and device.backend != "cpu"


@contextmanager
def sizing_host_work(simulation: Simulation, step: TrainingStep) -> Iterator[None]:
    shards = [torch.nn.Parameter(torch.empty_like(local(weight), device="meta")) for weight in step.parameters]
    for shard in shards:
        shard.grad = torch.empty_like(shard)
    optimizer = make_optimizer(shards, step.job, "single")
    optimizer.step()
    state = [
        simulation.host.unmaterialised_like(tensor) for values in optimizer.state.values() for tensor in values.values()
    ]
    # Weights and state are read and written, and gradients are read.
    moved_bytes = 3 * sum(shard.nbytes for shard in shards) + 2 * sum(tensor.nbytes for tensor in state)

    def update() -> None:
        if simulation.recorder.kernels is not None:
            simulation.recorder.kernels.append(Kernel("on-host", "", moved_bytes, 0))
        step.optimizer.zero_grad()

    def add(target: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return target if simulation.host.is_unmaterialised(target) else target.add_(other)

    with mock.patch.object(step, "update", update), replacing(torch.Tensor, __iadd__=add):
        yield
