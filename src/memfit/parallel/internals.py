"""Every private PyTorch name that `parallel` and `pipeline` use, and the collectives that FSDP is given on the CPU."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten


def forget_forward_order(unit: Any) -> None:
    """FSDP notes each forward, to prefetch in backward. Those of an evaluation would make it gather for nothing."""
    unit._get_fsdp_state()._comm_ctx.post_forward_order.clear()
    for group in _groups(unit):
        group._post_forward_indices.clear()


def keep_from_ddp(root: torch.nn.Module, weights: set[torch.Tensor]) -> None:
    """DDP neither broadcasts these nor averages their gradients."""
    names = [name for name, weight in root.named_parameters() if weight in weights]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(root, names)


def whole_gradients(unit: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each sharded weight whose gradient waits to be reduced, with that gradient."""
    for weight in (weight for group in _groups(unit) for weight in group.fsdp_params):
        waiting = weight.unsharded_accumulated_grad, getattr(getattr(weight, "_unsharded_param", None), "grad", None)
        yield from ((weight.sharded_param, gradient) for gradient in waiting if gradient is not None)


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def mesh_without_groups(device_type: str, ranks: torch.Tensor) -> Any:
    """It only says where tensors lie, so the ranks need not make it together."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh(device_type, ranks.contiguous(), _init_backend=False)


def use_collectives_in_place(unit: Any) -> None:
    """gloo's own work in a copy of the whole buffer, which one of its threads frees at some later moment.

    That raises the peak, and by a different amount in each run.
    """
    unit.set_custom_all_gather(_AllGather())
    unit.set_custom_reduce_scatter(_ReduceScatter())


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, **_: Any) -> None:
        """FSDP has already put this rank's input in its place in the output."""
        for rank, piece in enumerate(unowned(output_tensor).view(torch.uint8).chunk(group.size())):
            dist.broadcast(piece, group=group, group_src=rank)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, **_: Any) -> None:
        dist.all_reduce(unowned(input_tensor), op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


@contextmanager
def freeing_sums_at_once() -> Iterator[None]:
    """DTensor's all-reduce on the CPU, whose result one of gloo's threads would otherwise hold a while longer."""

    def all_reduce(tensor: torch.Tensor, op: str, group: Any) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        c10d: Any = dist.distributed_c10d
        group = c10d._resolve_process_group(group) if isinstance(group, str) else group
        dist.all_reduce(unowned(total), getattr(dist.ReduceOp, op.upper()), group)
        return total

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_reduce", all_reduce, "CPU")
        yield


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, the same bytes in a flat tensor that does not keep them alive."""
    if not (tensor.is_cpu and tensor.numel()):
        return tensor.view(-1)
    return torch.frombuffer((ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)
