"""The host's part in a job given by flags: loading, saving, resuming and offloading, as Trainer does them.

A script does these things itself, and is watched. Here they are sized without being run, and take no real RAM.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from memfit.core.device import Device
from memfit.core.job import BITSANDBYTES_OPTIMIZERS, Recipe
from memfit.core.patches import replacing
from memfit.estimation.tracker import Tracker
from memfit.parallel.cuts import cuts_of
from memfit.parallel.quantized import unquantized_bytes
from memfit.parallel.shards import untrimmed_bytes
from memfit.parallel.strategy import strategy_of
from memfit.parallel.zero import stage_of
from memfit.savers import devices
from memfit.simulator import host_ops
from memfit.simulator.device import record_tensor, unrecorded
from memfit.simulator.internals import local
from memfit.simulator.rules.bitsandbytes import PAGED_OPTIMIZER
from memfit.simulator.state import Simulation
from memfit.training.step import TrainingStep
from memfit.training.workload import Workload

SHARD_BYTES = 50 * 10**9  # `max_shard_size` of transformers' `save_pretrained`, 5.x


def note_trainers_needs(
    tracker: Tracker, workload: Workload, optimizer: torch.optim.Optimizer, kept_outputs: list[torch.Tensor]
) -> None:
    model, job, note = workload.model, workload.job, tracker.note_host
    weights = _sizes([*model.parameters(), *model.buffers()])
    state = _sizes(value for values in optimizer.state.values() for value in values.values())
    shard_bytes = min(sum(_sizes(weight for weight in model.parameters() if weight.requires_grad)), SHARD_BYTES)
    if stage_of(workload.recipe):
        _note_zeros_needs(tracker, workload, state)
    elif workload.wrapper.is_sharded or cuts_of(model):
        # Embeddings load whole, and each rank copies out its state to save it.
        whole = {weight: cut.whole_shape.numel() * weight.itemsize for weight, cut in cuts_of(model).items()}
        largest_bytes = max(whole.get(weight, weight.nbytes) for weight in model.parameters())
        rows_bytes = sum(weights) + unquantized_bytes(model) // workload.recipe.shards
        note("load", rows_bytes + 2 * largest_bytes + untrimmed_bytes(model))
        note("save", largest_bytes, on_every_rank=False)
        note("save", sum(state))
    else:
        # A model to be quantized goes to the card weight by weight. Any other is whole on the host first.
        note("load", max(weights) if job.quantize else sum(weights))
        # safetensors brings a whole shard to the host; `torch.save` brings the optimizer's state tensor by tensor.
        note("save", max([shard_bytes, *state]), on_every_rank=False)
    if job.resume and not stage_of(workload.recipe):
        is_copied = job.optimizer in BITSANDBYTES_OPTIMIZERS and "optimizer" not in workload.recipe.offload
        note("resume", max(shard_bytes, (1 + is_copied) * sum(state)))
    # NumPy has no bf16, so that is copied once more, as fp32.
    kept_bytes = sum(each.nbytes * (3 if each.dtype == torch.bfloat16 else 1) for each in kept_outputs)
    note("evaluation", kept_bytes, on_every_rank=False)
    if workload.recipe.offload:
        note("offload", tracker.simulation.host.peak_bytes)
    if paged := tracker.simulation.findings.get(PAGED_OPTIMIZER):
        note("offload", paged.margin_bytes)


def _note_zeros_needs(tracker: Tracker, workload: Workload, state: list[int]) -> None:
    job, note = workload.job, tracker.note_host
    weights = {
        weight: weight.ds_numel * weight.element_size() if hasattr(weight, "ds_numel") else weight.nbytes
        for weight in workload.model.parameters()
    }
    model_bytes, largest_bytes = sum(weights.values()), max(weights.values())
    widening = 2 if job.precision.startswith("amp") and not job.quantize else 1  # It is loaded in fp32.
    if workload.wrapper.is_sharded or job.quantize:  # Each weight goes from the mapped file to the GPU.
        note("load", widening * largest_bytes)
    else:  # DeepSpeed casts the whole model on the host.
        note("load", widening * model_bytes + largest_bytes)
    if not (workload.recipe.offload or job.optimizer.startswith("paged")):
        note("load", tracker.simulation.host.peak_bytes)  # What the GPU had no room to flatten.
    if workload.wrapper.is_sharded:  # The first rank gathers all the trained weights.
        note("save", sum(size_bytes for each, size_bytes in weights.items() if each.requires_grad), on_every_rank=False)
    else:  # Every rank copies the whole state dict: accelerate/accelerator.py, `get_state_dict`, 1.16.
        note("save", sum(_sizes(workload.model.state_dict().values())))
    if "optimizer" not in workload.recipe.offload:  # Each saves its share of the state, one flat buffer at a time.
        note("save", max(state, default=0))
    if job.resume:
        masters_bytes = 4 * tracker.labels.summary().trainable_parameters // workload.recipe.devices
        note("resume", sum(state) + masters_bytes + model_bytes // workload.recipe.shards)


def _sizes(values: Iterable[object]) -> list[int]:
    """A pipeline's placeholder for another rank's weight has next to no storage."""
    tensors = (local(value) for value in values if isinstance(value, torch.Tensor))
    return [min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors]


def offloads_shards(recipe: Recipe, device: Device) -> bool:
    is_fsdp = strategy_of(recipe).shards_weights and not stage_of(recipe)
    return is_fsdp and "optimizer" in recipe.offload and device.backend != "cpu"


@contextmanager
def simulating_offload(simulation: Simulation) -> Iterator[None]:
    """Under FSDP's CPU offload, shards, gradients and the optimizer live on the host. The savers only park there."""
    host = simulation.host
    with (
        replacing(devices, host_buffer=lambda tensor, _: host.mark_pinned(host.unmaterialised_like(tensor))),
        host_ops.offloading() if simulation.offloads_shards else nullcontext(),
    ):
        yield


def load_optimizer_state(simulation: Simulation, step: TrainingStep) -> None:
    """Through the optimizer's own `load_state_dict`, since that decides what reaches the card."""
    if stage_of(step.recipe):
        return
    host, plain_copy = simulation.host, torch.Tensor.copy_

    def read(tensor: torch.Tensor) -> torch.Tensor:
        if simulation.device.backend != "cpu" and local(tensor) is tensor and not tensor.is_cpu:
            return host.unmaterialised_like(tensor)
        record_tensor(tensor)  # Shards are read in place, and the CPU's state has no other place to be.
        return tensor

    def copy_(target: torch.Tensor, source: torch.Tensor, **options: Any) -> torch.Tensor:
        return target if host.is_unmaterialised(target) else plain_copy(target, source, **options)

    def deepcopy(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        return tensor if host.is_unmaterialised(tensor) else tensor.clone()

    with unrecorded():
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
    host.empty_cache()  # Of the step that made the checkpoint, which was another run's.
    host.take_peak_bytes()  # The checkpoint is counted as a stage of its own.
    if simulation.findings.pop(PAGED_OPTIMIZER, None):
        simulation.assume("bitsandbytes loads a paged optimizer's state into ordinary GPU memory, so it is not paged.")


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _mapped(function, value) for key, value in state.items()}
    return function(state) if isinstance(state, torch.Tensor) else state
