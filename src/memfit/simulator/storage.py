"""Tensors that have sizes, strides and lifetimes, and no data."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from memfit.simulator import gpus, internals, state
from memfit.simulator.layout import Layout, contiguous_stride, dtype_name, span
from memfit.simulator.recorder import Recorder
from memfit.simulator.values import MAX_COMPUTED_BYTES, Content, Operand, copy_of

# Never dereferenced. They differ because libraries tell tied weights apart by address.
_addresses = itertools.count(2**32, 512)


class Storage(weakref.ref[torch.UntypedStorage]):
    """What is known of one storage, for as long as it lives."""

    __slots__ = ("content", "error", "index", "is_unwritten", "key", "recorder", "size_bytes", "upper_bound")

    key: int
    size_bytes: int
    recorder: Recorder
    index: int | None
    """Its place in the trace, unless it is empty or is not recorded."""
    content: Content | None
    """None when the values are unknown."""
    upper_bound: float | None
    """Unknown values that count a mask's elements are at most this."""
    is_unwritten: bool
    error: str | None
    """Why it may no longer be used: a CUDA graph has overwritten it."""


_storages: dict[int, Storage] = {}


def _released(storage: Any) -> None:
    del _storages[storage.key]
    if storage.index is not None:
        storage.recorder.release(storage.index)


def storage_of(tensor: torch.Tensor) -> Storage:
    return _storages[internals.storage_key(tensor)]


def storage_with_key(key: int) -> Storage:
    return _storages[key]


def live_storages() -> list[Storage]:
    return list(_storages.values())


def is_simulated(tensor: torch.Tensor) -> bool:
    return internals.storage_key(tensor) in _storages


def is_known(tensor: torch.Tensor) -> bool:
    storage = _storages.get(internals.storage_key(tensor))
    if storage is None:
        is_readable = tensor.is_cpu and tensor.nbytes <= MAX_COMPUTED_BYTES  # C++ may wrap one of our addresses anew.
        return is_readable and not state.current().host.is_unmaterialised(tensor)
    if storage.error:
        raise RuntimeError(storage.error)
    return storage.content is not None or not tensor.numel()


def upper_bound(tensor: torch.Tensor) -> float | None:
    """What an unknown tensor holds if it is a mask, or counts one, and that mask is all true."""
    return 1 if tensor.dtype == torch.bool else storage_of(tensor).upper_bound if is_simulated(tensor) else None


def operand(tensor: torch.Tensor) -> Operand:
    """What a known tensor holds now, whatever is written to it later."""
    if is_simulated(tensor):
        return Operand(storage_of(tensor).content or copy_of(torch.empty(0, device="cpu")), Layout.of(tensor))
    if tensor.nbytes < tensor.untyped_storage().nbytes():  # A batch is often a slice of a whole data set.
        tensor = tensor.detach().clone()
    return Operand(copy_of(tensor), Layout.of(tensor))


def record(tensor: torch.Tensor) -> None:
    """Count a storage as allocated, unless it is already."""
    storage = storage_of(tensor)
    if storage.index is None and storage.size_bytes:
        shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
        storage.index = storage.recorder.allocate(storage.size_bytes, shape, dtype, tensor.get_device())


def release_data(tensor: torch.Tensor) -> None:
    """Count a storage as released while it lives on, as resizing it to nothing would. `record` brings it back."""
    storage = storage_of(tensor)
    if storage.index is not None:
        storage.recorder.release(storage.index)
    storage.index, storage.content = None, None


def empty_strided(
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype | None = None,
    device: Any = None,
    *,
    address: int | None = None,
    **_: Any,
) -> Any:
    """`address` is that of an earlier tensor, for a CUDA graph's output."""
    simulation = state.current()
    if gpu := simulation.recorder.thread.gpu if device is None or device.index is None else device.index:
        gpus.require(gpu)
    dtype = dtype or torch.get_default_dtype()
    if shape and min(shape) < 0:
        raise RuntimeError(f"Trying to create a tensor with a negative dimension: {list(shape)}")
    size_bytes = span(shape, stride) * dtype.itemsize
    device, address = simulation.torch_device, address or next(_addresses)
    tensor, keeper = internals.tensor_without_data(address, size_bytes, device, dtype, shape, stride, gpu)
    storage = Storage(keeper, _released)
    storage.key, storage.size_bytes, storage.recorder = internals.storage_key(tensor), size_bytes, simulation.recorder
    storage.index, storage.content, storage.upper_bound, storage.is_unwritten = None, None, None, True
    storage.error = None
    _storages[storage.key] = storage
    if size_bytes and simulation.recording:
        storage.index = simulation.recorder.allocate(size_bytes, tuple(shape), dtype_name(dtype), gpu)
    return tensor


def empty(shape: Sequence[int], dtype: torch.dtype | None = None, memory_format: Any = None, **options: Any) -> Any:
    return empty_strided(shape, _stride(shape, memory_format), dtype, options.get("device"))


def resize(tensor: torch.Tensor, shape: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    return restride(tensor, shape, _stride(shape, memory_format))


def restride(tensor: torch.Tensor, shape: Sequence[int], stride: Sequence[int]) -> torch.Tensor:
    """Give a tensor another shape, and a new storage if its own is too small."""
    offset = int(tensor.storage_offset())
    if (offset + span(shape, stride)) * tensor.element_size() <= storage_of(tensor).size_bytes:
        return internals.set_storage(tensor, tensor.untyped_storage(), offset, shape, stride)
    larger = empty_strided(shape, stride, tensor.dtype, tensor.device)
    return internals.set_storage(tensor, larger.untyped_storage(), 0, shape, stride)


def _stride(shape: Sequence[int], memory_format: Any) -> tuple[int, ...]:
    if memory_format is None or memory_format == torch.contiguous_format:
        return contiguous_stride(shape)
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()
