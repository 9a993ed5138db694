"""Load a job on the simulated GPU, take its steps on request, and say what each allocation was for."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from transformers.initialization import no_init_weights
from transformers.integrations import sdpa_attention

from memfit.core.device import Device
from memfit.core.errors import InputError, SimulationError, summarise
from memfit.core.job import Job, Recipe
from memfit.core.trace import Phase
from memfit.models.sources import ModelSource
from memfit.parallel.pipeline.post import Post
from memfit.profiling.host import counting_pinned_buffers
from memfit.profiling.launching import threads_per_rank
from memfit.profiling.parked_shards import parks_shards, sizing_host_work
from memfit.profiling.workload import Workload
from memfit.simulator.collectives import among_ranks
from memfit.simulator.face.patching import is_at_least, replacing
from memfit.simulator.internals import local
from memfit.simulator.session import label, move_to_device, off_the_record, put_on_the_record, simulate
from memfit.simulator.state import Simulation
from memfit.training.step import TrainingStep

BUCKETS = "(DDP's buckets)"


class Rehearsal:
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
            if allocation.site.line.startswith("replicated.py"):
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
        for weight, gradient in self.step.spread.waiting_gradients():
            label(gradient, "gradients", self._owners.get(weight))

    def _take_step(self, micro_batches: int | None) -> None:
        batches = self.workload.load_batches(self.step.device)
        for batch in batches:
            for tensor in batch.values():
                label(tensor, "activations", "(batch)")
        self.workload.run_step(self.step, batches[:micro_batches], self.enter)


@contextmanager
def rehearsing(
    source: ModelSource,
    job: Job,
    recipe: Recipe,
    device: Device,
    edit: Callable[[Any], None] | None = None,
    post: Post | None = None,
) -> Iterator[Rehearsal]:
    """`edit` may change the model before its savers and adapters go on."""
    with (
        simulate(device) as simulation,
        _as_first_rank(recipe),
        _collecting_only_on_request(),
        _hiding_this_machine(device),
    ):
        with off_the_record(), no_init_weights():
            workload = Workload.build(source, job, recipe, device, edit=edit)
        is_parked = simulation.parks_shards = parks_shards(recipe, device)
        run = Rehearsal(simulation, workload.loaded(simulation.torch_device, move_to_device, post))
        host_work = sizing_host_work(simulation, run.step) if is_parked else nullcontext()
        with _admitting_guesses(simulation), counting_pinned_buffers(simulation.host), host_work:
            if workload.job.resume and not is_parked:
                _load_optimizer_state(run.step, simulation)
            with run.recorder.following(run.names):
                yield run


def _load_optimizer_state(step: TrainingStep, simulation: Simulation) -> None:
    """Through the optimizer's own `load_state_dict`, since that decides what reaches the card."""
    host, plain_copy = simulation.host, torch.Tensor.copy_

    def read(tensor: torch.Tensor) -> torch.Tensor:
        if simulation.device.backend != "cpu" and local(tensor) is tensor and not tensor.is_cpu:
            return host.hollow_like(tensor)
        put_on_the_record(tensor)  # Shards are read in place, and the CPU's state has no other place to be.
        return tensor

    def copy_(target: torch.Tensor, source: torch.Tensor, **options: Any) -> torch.Tensor:
        return target if host.is_hollow(target) else plain_copy(target, source, **options)

    def deepcopy(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        return tensor if host.is_hollow(tensor) else tensor.clone()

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
