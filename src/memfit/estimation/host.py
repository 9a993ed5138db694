"""The host RAM that a GPU job's tensors pass through, as the transformers Trainer moves them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from unittest import mock

import torch

from memfit.core.forecast import HostStage
from memfit.savers import devices
from memfit.simulator.host import HostMemory
from memfit.simulator.internals import local
from memfit.training.workload import Workload

SHARD_BYTES = 50 * 10**9  # `max_shard_size` of transformers' `save_pretrained`, 5.x


def host_bytes_by_stage(
    workload: Workload, optimizer: torch.optim.Optimizer, evaluation_pile: list[torch.Tensor], host: HostMemory
) -> dict[HostStage, int]:
    """For one machine, whose ranks load together. Only the first rank saves the weights."""
    model, job, ranks = workload.model, workload.job, workload.card.local_ranks(workload.recipe)
    weights = _sizes([*model.parameters(), *model.buffers()])
    trained = _sizes(parameter for parameter in model.parameters() if parameter.requires_grad)
    state = _sizes(value for values in optimizer.state.values() for value in values.values())
    shard_bytes = min(sum(trained), SHARD_BYTES)
    stages: dict[HostStage, int] = {
        # A model to be quantized goes to the card weight by weight. Any other is whole on the host first.
        "load": ranks * (max(weights) if job.quantize else sum(weights)),
        # safetensors brings a whole shard to the host; `torch.save` brings the optimizer's state tensor by tensor.
        "save": max(shard_bytes, *state, 0),
    }
    if workload.strategy.is_sharded:  # Tables of tokens load whole, and each rank copies out its state to save it.
        largest_bytes = max(parameter.nbytes for parameter in model.parameters())
        stages = {"load": stages["load"] + 2 * ranks * largest_bytes, "save": max(largest_bytes, ranks * sum(state))}
    if job.resume:
        copies = 1 + (job.optimizer == "adamw-8bit" and "optimizer" not in workload.recipe.offload)  # It deep-copies.
        stages["resume"] = ranks * max(shard_bytes, copies * sum(state))
    if evaluation_pile:
        # NumPy has no bf16, so that is copied once more, as fp32.
        stages["evaluation"] = sum(t.nbytes * (3 if t.dtype == torch.bfloat16 else 1) for t in evaluation_pile)
    if workload.recipe.offload:
        # Pinned memory goes back to PyTorch's cache and not to the system, so it is there at every later stage.
        stages = {stage: size + ranks * host.peak_bytes * (stage != "load") for stage, size in stages.items()}
        stages["offload"] = ranks * host.peak_bytes
    return stages


def counting_pinned_buffers(host: HostMemory) -> AbstractContextManager[object]:
    """The simulated device cannot pin memory, so offload's buffers are made here: counted as pinned, taking no RAM."""
    return mock.patch.object(
        devices, "host_buffer", lambda tensor, _: host.mark_pinned(host.unmaterialised_like(tensor))
    )


def _sizes(values: Iterable[object]) -> list[int]:
    """A pipeline's stand-in for another rank's weight has next to no storage."""
    tensors = (local(value) for value in values if isinstance(value, torch.Tensor))
    return [min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors]
