"""FSDP2: each device holds some rows of every weight, and gathers one block at a time."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.models.config import AUTOCAST_DTYPES
from memfit.models.parts import repeated_blocks
from memfit.parallel import internals
from memfit.parallel.strategy import Root, Strategy

_Result = TypeVar("_Result")


class Sharded(Strategy):
    is_sharded = True

    def __init__(
        self,
        model: torch.nn.Module,
        job: Job,
        recipe: Recipe,
        device: torch.device,
        before_each: Callable[[torch.nn.Module], object] | None = None,
    ) -> None:
        """The model is on the host. Each unit goes to the device whole, and all but this rank's rows are dropped."""
        _check(model)
        self._recipe = recipe
        self._root: Any = Root(model)
        self._units: list[Any] = [*_units(model), self._root]
        offloads = "optimizer" in recipe.offload
        options: dict[str, Any] = {
            "mesh": _mesh(recipe, device),
            "reshard_after_forward": not recipe.keep_gathered,
            "mp_policy": _precision(job),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if offloads else OffloadPolicy(),
        }
        for unit in self._units:
            if before_each:
                before_each(unit)
            fully_shard(unit, **options)
            if device.type == "cpu":
                unit.set_custom_all_gather(AllGather())
                unit.set_custom_reduce_scatter(ReduceScatter())

    def train(self, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._root(forward)

    def evaluate(self, work: Callable[[], _Result]) -> _Result:
        results = []  # The root's hooks would search a returned one for tensors.
        self._root(lambda: results.append(work()))
        for unit in self._units:  # No backward follows to do it.
            unit.reshard()
            internals.forget_forward_order(unit)
        return results[0]

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        self._root.set_requires_gradient_sync(is_last or self._recipe.sync_each_batch)
        self._root.set_requires_all_reduce(is_last)
        yield

    def waiting_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for unit in self._units:
            yield from internals.whole_gradients(unit)


def _mesh(recipe: Recipe, device: torch.device) -> DeviceMesh:
    if recipe.shards == recipe.devices:
        return init_device_mesh(device.type, (recipe.devices,))
    shape = recipe.devices // recipe.shards, recipe.shards
    return init_device_mesh(device.type, shape, mesh_dim_names=("copy", "shard"))


def _precision(job: Job) -> MixedPrecisionPolicy:
    """Under autocast, weights are gathered in 16 bits, which halves the traffic. Gradients are summed in 32."""
    if job.precision not in AUTOCAST_DTYPES:
        return MixedPrecisionPolicy()
    return MixedPrecisionPolicy(AUTOCAST_DTYPES[job.precision], torch.float32, cast_forward_inputs=False)


def _units(model: torch.nn.Module) -> list[torch.nn.Module]:
    """A block that shares a weight with another part stays in the root, as tied embeddings do."""
    blocks = repeated_blocks(model)
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_own(block: torch.nn.Module) -> bool:
        inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    return list(filter(is_own, blocks))


def _check(model: torch.nn.Module) -> None:
    if scalars := [name for name, parameter in model.named_parameters() if parameter.dim() == 0]:
        raise InputError(
            f"--parallel fsdp cuts weights by rows, and {scalars[0]} is a single number. Use --parallel ddp."
        )


# JOINED: FSDP's two collectives for the CPU, without copies.
#
# gloo's own work in a copy of the whole buffer, which one of its threads frees at some later moment. That raises the
# peak, and by a different amount in each run.


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, **_: Any) -> None:
        """FSDP has already put this rank's input in its place in the output."""
        for rank, piece in enumerate(_lent(output_tensor).view(torch.uint8).chunk(group.size())):
            dist.broadcast(piece, group=group, group_src=rank)


class ReduceScatter(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, **_: Any) -> None:
        dist.all_reduce(_lent(input_tensor), op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


def _lent(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes, in a tensor that does not keep them alive."""
    return torch.frombuffer((ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)
