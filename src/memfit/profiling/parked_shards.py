"""Under FSDP's CPU offload, shards, gradients and the optimizer live on the host. That work is sized, and not run."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from memfit.core.device import Device
from memfit.core.job import Recipe
from memfit.core.speed import Kernel
from memfit.simulator.face.patching import replacing
from memfit.simulator.internals import local
from memfit.simulator.state import Simulation
from memfit.training.optimizers import make_optimizer
from memfit.training.step import TrainingStep


def parks_shards(recipe: Recipe, device: Device) -> bool:
    return recipe.parallel == "fsdp" and "optimizer" in recipe.offload and device.backend != "cpu"


@contextmanager
def sizing_host_work(simulation: Simulation, step: TrainingStep) -> Iterator[None]:
    shards = [torch.nn.Parameter(torch.empty_like(local(weight), device="meta")) for weight in step.parameters]
    for shard in shards:
        shard.grad = torch.empty_like(shard)
    optimizer = make_optimizer(shards, step.job, "single")
    optimizer.step()
    state = [simulation.host.hollow_like(tensor) for values in optimizer.state.values() for tensor in values.values()]
    # Weights and state are read and written, and gradients are read.
    moved_bytes = 3 * sum(shard.nbytes for shard in shards) + 2 * sum(tensor.nbytes for tensor in state)

    def update() -> None:
        if simulation.recorder.kernels is not None:
            simulation.recorder.kernels.append(Kernel("on-host", "", moved_bytes, 0))
        step.optimizer.zero_grad()

    def add(target: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return target if simulation.host.is_hollow(target) else target.add_(other)

    with mock.patch.object(step, "update", update), replacing(torch.Tensor, __iadd__=add):
        yield
