"""Several GPUs in one process: the current one, and the one that an op runs on.

A backend written in Python has no device guard that works: PyTorch's C++ always takes its current device for the first.
So the current device is kept here. Nothing is installed or checked until a second GPU is used.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memfit.core.device import Kernel
from memfit.core.errors import SimulationError
from memfit.core.patches import around
from memfit.simulator import internals, state
from memfit.simulator.values import tensors_in

_MAY_MIX_GPUS = "copy_", "fill_.Tensor", "_foreach_"
_TAKE_A_NUMBER_FROM_ANY = "masked_fill_.Tensor", "_index_put_impl_", "index_fill_.int_Tensor"


def current() -> int:
    return state.current().recorder.thread.gpu


def index_of(device: Any) -> int:
    """Of a number, a name or a device. Without one, the current GPU."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current() if index is None or index < 0 else require(index)


def require(index: int) -> int:
    simulation = state.current()
    if index not in simulation.recorder.gpus:
        if index >= (count := simulation.device_count()):
            raise SimulationError(
                f"{simulation.where()} uses cuda:{index}, and the script sees {count} GPU{'s' * (count > 1)}. "
                f"Give --devices {index + 1}, and leave that many in CUDA_VISIBLE_DEVICES."
            )
        simulation.recorder.gpus.add(index)
        _follow_current_device()
    return index


def select(device: Any) -> int:
    """Returns the one that was current."""
    thread = state.current().recorder.thread
    previous, thread.gpu = thread.gpu, index_of(device)
    return previous


@contextmanager
def selected(device: Any) -> Iterator[None]:
    previous = select(device)
    try:
        yield
    finally:
        select(previous)


def guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel that does not go through `run_op`: it runs on the GPU of its first argument."""

    def run(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with selected(tensor.get_device()):
            return kernel(tensor, *args, **kwargs)

    return run


def of_op(name: str, arguments: list[Any]) -> int:
    """The GPU of its tensors. An op of PyTorch's refuses those of two."""
    tensors = [tensor for tensor in tensors_in(arguments) if not tensor.is_cpu]
    if not tensors:
        return current()
    first = next((tensor for tensor in tensors if tensor.numel()), tensors[0])
    gpu = first.get_device()
    if "::" not in name and not name.startswith(_MAY_MIX_GPUS):
        for other in tensors:
            if other.get_device() != gpu and other.numel() and (other.dim() or name not in _TAKE_A_NUMBER_FROM_ANY):
                raise mixed_devices(first.device, other.device)
    return gpu


def mixed_devices(one: object, other: object) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {one} and {other}!"
    )


def note_sent(size_bytes: int) -> None:
    """From one GPU to another, which waits for it."""
    if (kernels := state.current().recorder.kernels) is not None:
        kernels.append(Kernel("send", "", size_bytes, 2, is_awaited=True))


@functools.cache
def _follow_current_device() -> torch.library.Library:
    """The cache both makes this happen once and keeps the kernels."""

    @around(torch.autograd.function.BackwardCFunction, "apply")
    def run_backward(original: Any, node: Any, *gradients: Any) -> Any:
        """Autograd has a thread for each GPU, where that one is current."""
        with selected(next((each.device for each in tensors_in(gradients) if state.is_simulated(each.device)), None)):
            return original(node, *gradients)

    def with_index(value: Any) -> Any:
        lacks_index = isinstance(value, torch.device) and value.index is None and state.is_simulated(value)
        return torch.device(value.type, current()) if lacks_index else value

    def to(original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`.cuda()` and `torch.tensor` come here too."""
        return original(*map(with_index, args), **{name: with_index(value) for name, value in kwargs.items()})

    return internals.wrap_composites(("to.device", "to.dtype_layout"), to)
