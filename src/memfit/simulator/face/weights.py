"""Weights on the host are hollow: making, initialising, casting and copying them takes neither RAM nor time.

This replaces methods and uses no dispatch mode, because any such mode changes what autograd does in place.
"""

import sys
from typing import Any

import torch

from memfit.simulator import storage
from memfit.simulator.face import internals
from memfit.simulator.face.patching import around
from memfit.simulator.face.tensors import on_card
from memfit.simulator.guesses import read
from memfit.simulator.host import MIN_HOLLOW_BYTES, HostMemory
from memfit.simulator.session import forget_values

_WRITES = """
    normal_ uniform_ bernoulli_ exponential_ fill_ zero_ erfinv_ clamp_ add_ sub_ mul_ div_
    __iadd__ __isub__ __imul__ __itruediv__
"""
_INITIALISERS = "trunc_normal_", "orthogonal_", "sparse_", "eye_", "dirac_"  # The rest only call the writes.
_SCALINGS = "__mul__", "__rmul__", "__truediv__"
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}


def install(host: HostMemory) -> None:
    _make_hollow(host)
    _skip_writes(host)
    _keep_hollow(host)


def _is_bulk(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and tensor.nbytes >= MIN_HOLLOW_BYTES
    )


def _needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _make_hollow(host: HostMemory) -> None:
    @around(torch.nn.Parameter, "__new__")
    def make_parameter(original: Any, cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        if _is_bulk(data) and data.is_cpu and not host.is_hollow(data):
            data = host.hollow_like(data)
        elif type(data) is torch.Tensor and on_card(data):
            forget_values(data)
        return original(cls, data, requires_grad)

    @around(torch, "empty", "rand", "randn")
    def make(original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if _in_a_constructor() and kwargs.keys() <= {"dtype", "device"}:
            device = torch.get_default_device() if kwargs.get("device") is None else torch.device(kwargs["device"])
            if device.type == "cpu" and _is_bulk(shape := original(*args, **kwargs | {"device": "meta"})):
                return host.hollow_like(shape)
        return original(*args, **kwargs)


def _in_a_constructor() -> bool:
    """Tensors made elsewhere are data, which the script may look at."""
    caller = sys._getframe(3)
    return caller.f_code.co_name == "__init__" and isinstance(caller.f_locals.get("self"), torch.nn.Module)


def _skip_writes(host: HostMemory) -> None:
    @around(torch.Tensor, *_WRITES.split())
    @around(torch.nn.init, *_INITIALISERS)
    def write(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_initialiser = original.__name__ in _INITIALISERS
        if host.is_hollow(tensor) and (is_initialiser or not _needs_gradient(tensor, *args)):
            return tensor
        if is_initialiser and on_card(tensor):  # Some loop until their random numbers pass a test.
            forget_values(tensor)
            return tensor
        return original(tensor, *args, **kwargs)

    @around(torch.Tensor, "copy_")
    def copy(original: Any, target: torch.Tensor, source: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        on_host = target.is_cpu and isinstance(source, torch.Tensor) and source.is_cpu
        is_hollow = on_host and (host.is_hollow(target) or (host.is_hollow(source) and _is_bulk(target)))
        if is_hollow and not _needs_gradient(target, source):
            source.expand_as(target)  # Its check of the shapes is still wanted.
            return host.mark_hollow(target)
        return original(target, source, *args, **kwargs)


def _keep_hollow(host: HostMemory) -> None:
    tensor_class: Any = torch.Tensor

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def is_plain_hollow(tensor: torch.Tensor) -> bool:
        return host.is_hollow(tensor) and _is_bulk(tensor) and not _needs_gradient(tensor)

    @around(torch.Tensor, "to")
    def to(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("non_blocking", None)  # It would ask for pinned memory.
        if not (on_card(tensor) or is_plain_hollow(tensor)):
            return original(tensor, *args, **kwargs)
        device, dtype, memory_format = internals.parse_to(*args, **kwargs)
        if (device or tensor.device).type != "cpu":
            return original(tensor, *args, **kwargs)
        if on_card(tensor) and not (_is_bulk(tensor) and storage.is_simulated(tensor) and read(tensor) is None):
            return original(tensor, device, dtype, memory_format=memory_format)
        before = on_meta(tensor)
        copies = on_card(tensor) or kwargs.get("copy", False)
        after = original(before, dtype or tensor.dtype, copy=copies, memory_format=memory_format)
        return tensor if after is before else host.hollow_like(after).copy_(tensor)

    @around(torch.Tensor, "cpu")
    def cpu(original: Any, tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return tensor_class.to(tensor, "cpu", **kwargs) if on_card(tensor) else original(tensor, **kwargs)

    @around(torch.Tensor, "clone", "contiguous", *_CASTS)
    def remake(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not is_plain_hollow(tensor):
            return original(tensor, *args, **kwargs)
        before = on_meta(tensor)
        after = original(before, *args, **kwargs)
        return tensor if after is before else host.hollow_like(after)

    @around(torch.Tensor, *_SCALINGS)
    def scale(original: Any, tensor: torch.Tensor, factor: Any) -> Any:
        if isinstance(factor, (int, float)) and is_plain_hollow(tensor):
            return host.hollow_like(original(on_meta(tensor), factor))
        return original(tensor, factor)
