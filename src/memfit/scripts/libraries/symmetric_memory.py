"""Symmetric memory, on which asynchronous tensor parallelism runs: buffers that a group's GPUs read from each other.

PyTorch's fused ops are Python, and run as they are. This stands in for the C++ class beneath them.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.errors import SimulationError
from memfit.core.patches import answering, replace
from memfit.scripts.libraries import Script
from memfit.simulator import state, storage
from memfit.simulator.device import label
from memfit.simulator.imports import when_imported

_FUSED_OPS = "fused_all_gather_matmul fused_all_gather_scaled_matmul fused_matmul_reduce_scatter"
_FUSED_OPS += " fused_scaled_matmul_reduce_scatter"
_ASSUMED = (
    "Symmetric memory lies outside PyTorch's allocator, and is counted here as allocated. Multicast is not used, and "
    "the copies between GPUs are taken to hide behind the matmuls."
)


class _Refusing(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise SimulationError(f"memfit cannot simulate symmetric memory's `{name}`, at {state.current().where()}.")


class SymmetricMemory(metaclass=_Refusing):
    """torch/csrc/distributed/c10d/init.cpp, 2.13. Every rank's buffer is this one's, which takes no more memory."""

    set_group_info = set_backend = barrier = put_signal = wait_signal = staticmethod(answering(None))
    has_multicast_support = staticmethod(answering(False))

    def __init__(self, tensor: torch.Tensor, group: Any) -> None:
        self._bytes, self.rank, self.world_size = tensor.detach().view(-1).view(torch.uint8), group.rank(), group.size()

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)

    @staticmethod
    def empty_strided_p2p(size: Any, stride: Any, dtype: Any, device: Any, group_name: str | None = None) -> Any:
        state.current().assume(_ASSUMED)
        tensor = storage.empty_strided(size, stride, dtype, device)
        label(tensor, "temporaries", "(symmetric memory)")
        tensor.group_name = group_name
        return tensor

    @classmethod
    def rendezvous(cls, tensor: Any, group_name: str | None = None) -> "SymmetricMemory":
        c10d: Any = dist.distributed_c10d
        return cls(tensor, c10d._resolve_process_group(group_name or tensor.group_name))

    def get_buffer(self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0) -> torch.Tensor:
        start = storage_offset * dtype.itemsize
        return self._bytes[start : start + math.prod(sizes) * dtype.itemsize].view(dtype).view(sizes)

    get_remote_tensor = get_buffer


def install(_: Script) -> None:
    @when_imported("torch.distributed._symmetric_memory")
    def stand_in(module: ModuleType) -> None:
        replace(module, _SymmetricMemory=SymmetricMemory, _should_use_implicit_mempool=answering(False))
        replace(torch.cuda, _sleep=answering(None))
        for name in _FUSED_OPS.split():  # They are registered for the real CUDA backend.
            torch.library.impl(f"symm_mem::{name}", "PrivateUse1", getattr(module, f"_{name}"))
