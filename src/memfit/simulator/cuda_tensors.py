"""The CUDA shim's tensor methods: CUDA, pinned memory, and weights on the host.

Those weights are unmaterialised: making, initialising, casting and copying them takes neither RAM nor time. This
replaces methods and uses no dispatch mode, because any such mode changes what autograd does in place.
"""

import functools
import sys
from typing import Any

import torch

from memfit.core.patches import around, replace
from memfit.simulator import host_ops, internals, state, storage
from memfit.simulator.device import forget_values
from memfit.simulator.guesses import host_copy, read
from memfit.simulator.host import MIN_UNMATERIALISED_BYTES, HostMemory
from memfit.simulator.internals import has_storage

_FACTORIES = "empty zeros ones full tensor rand randn randint randperm arange empty_strided"
_FACTORIES += " empty_like zeros_like ones_like full_like rand_like randn_like"
_LEGACY_TYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_WRITES = """
    normal_ uniform_ bernoulli_ exponential_ fill_ zero_ erfinv_ clamp_ add_ sub_ mul_ div_
    __iadd__ __isub__ __imul__ __itruediv__
"""
_INITIALISERS = "trunc_normal_", "orthogonal_", "sparse_", "eye_", "dirac_"  # The rest only call the writes.
_SCALINGS = "__mul__", "__rmul__", "__truediv__"
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}


def install() -> None:
    replace(torch.Tensor, is_cuda=property(_on_card))
    around(torch.Tensor, "cuda")(lambda _, *args, **kwargs: _cuda(*args, **kwargs))
    internals.print_through(lambda each: host_copy(each) if has_storage(each) and storage.is_simulated(each) else each)
    _answer_for_pinned_memory()
    _answer_for_legacy_types()
    _answer_for_default_autocast()
    _create_unmaterialised()
    _skip_writes()
    _keep_unmaterialised()

    @around(torch.Tensor, "__reduce_ex__")
    def reduce(original: Any, tensor: torch.Tensor, protocol: int) -> Any:
        return (_cuda, (tensor.detach().cpu(), tensor.get_device())) if _on_card(tensor) else original(tensor, protocol)


def _host() -> HostMemory:
    return state.current().host


def _on_card(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cuda"


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return tensor.to("cuda" if device is None else device, **options)


def _answer_for_pinned_memory() -> None:
    @around(torch.Tensor, "pin_memory")
    def pin_memory(_: Any, tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
        return tensor if _host().is_pinned(tensor) else _host().mark_pinned(tensor.clone())

    around(torch.Tensor, "is_pinned")(lambda _, tensor, device=None: _host().is_pinned(tensor))
    internals.fix_factory_list()

    @around(torch, *_FACTORIES.split())
    @around(torch.Tensor, "new_empty", "new_zeros", "new_ones", "new_full")
    def make(original: Any, *args: Any, pin_memory: bool | None = False, **kwargs: Any) -> torch.Tensor:
        tensor = original(*args, **kwargs)
        return _host().mark_pinned(tensor) if pin_memory else tensor


def _answer_for_legacy_types() -> None:
    """`torch.cuda.FloatTensor` and `Tensor.type` name the real CUDA backend in C++."""
    for name, dtype in _LEGACY_TYPES.items():
        fields = {"dtype": dtype, "is_cuda": True, "host_type": getattr(torch, f"{name}Tensor")}
        legacy_type = _LegacyType(f"{name}Tensor", (), fields | {"__module__": "torch.cuda"})
        replace(torch.cuda, **{legacy_type.__name__: legacy_type})

    @around(torch.Tensor, "type")
    def convert(original: Any, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
            dtype = getattr(torch.cuda, dtype.rpartition(".")[2])
        if isinstance(dtype, _LegacyType):
            return tensor.to("cuda", dtype.dtype)
        return tensor.to(dtype) if isinstance(dtype, torch.dtype) else original(tensor, dtype, *args, **kwargs)


class _LegacyType(type):
    __module__, __qualname__ = "torch", "tensortype"  # Dynamo knows PyTorch's by that name.
    dtype: torch.dtype
    host_type: Any

    def __call__(cls, *args: Any, **_: Any) -> torch.Tensor:
        return cls.host_type(*args).to("cuda")

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and _on_card(instance) and instance.dtype == cls.dtype


def _answer_for_default_autocast() -> None:
    """With no device named, these mean the real CUDA backend."""

    @around(torch, "is_autocast_enabled")
    def is_enabled(original: Any, device_type: str = "cuda") -> bool:
        return original(device_type)

    @around(torch, "set_autocast_enabled")
    def set_enabled(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*(("cuda", *args) if len(args) == 1 and not kwargs else args), **kwargs)

    replace(torch, get_autocast_gpu_dtype=functools.partial(torch.get_autocast_dtype, "cuda"))
    replace(torch, set_autocast_gpu_dtype=functools.partial(torch.set_autocast_dtype, "cuda"))


def _is_bulk(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and tensor.nbytes >= MIN_UNMATERIALISED_BYTES
    )


def _needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _create_unmaterialised() -> None:
    @around(torch.nn.Parameter, "__new__")
    def make_parameter(original: Any, cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        if _is_bulk(data) and data.is_cpu and not _host().is_unmaterialised(data):
            data = _host().unmaterialised_like(data)
        elif type(data) is torch.Tensor and _on_card(data):
            forget_values(data)
        return original(cls, data, requires_grad)

    @around(torch, "empty", "rand", "randn")
    def make(original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if _in_a_constructor() and kwargs.keys() <= {"dtype", "device"}:
            device = torch.get_default_device() if kwargs.get("device") is None else torch.device(kwargs["device"])
            if device.type == "cpu" and _is_bulk(shape := original(*args, **kwargs | {"device": "meta"})):
                return _host().unmaterialised_like(shape)
        return original(*args, **kwargs)


def _in_a_constructor() -> bool:
    """Tensors made elsewhere are data, which the script may look at."""
    caller = sys._getframe(3)
    return caller.f_code.co_name == "__init__" and isinstance(caller.f_locals.get("self"), torch.nn.Module)


def _skip_writes() -> None:
    @around(torch.Tensor, *_WRITES.split())
    @around(torch.nn.init, *_INITIALISERS)
    def write(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_initialiser = original.__name__ in _INITIALISERS
        is_timed = _host().is_offloading and not is_initialiser  # An offloaded optimizer's work.
        is_skipped = _host().is_unmaterialised(tensor) and not is_timed
        if is_skipped and (is_initialiser or not _needs_gradient(tensor, *args)):
            return tensor
        if is_initialiser and _on_card(tensor):  # Some loop until their random numbers pass a test.
            forget_values(tensor)
            return tensor
        return original(tensor, *args, **kwargs)

    @around(torch.Tensor, "copy_")
    def copy(original: Any, target: torch.Tensor, source: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        on_host = target.is_cpu and isinstance(source, torch.Tensor) and source.is_cpu
        is_unmaterialised = on_host and (
            _host().is_unmaterialised(target) or (_host().is_unmaterialised(source) and _is_bulk(target))
        )
        if is_unmaterialised and not _needs_gradient(target, source):
            source.expand_as(target)  # Its check of the shapes is still wanted.
            return _host().mark_unmaterialised(target)
        return original(target, source, *args, **kwargs)


def _keep_unmaterialised() -> None:
    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def is_plain_unmaterialised(tensor: torch.Tensor) -> bool:
        return _host().is_unmaterialised(tensor) and _is_bulk(tensor) and not _needs_gradient(tensor)

    @around(torch.Tensor, "to")
    def to(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if _host().is_offloading and host_ops.is_offloaders_call():  # Its kernels can pin.
            return original(tensor, *args, **kwargs)
        kwargs.pop("non_blocking", None)  # It would ask for pinned memory.
        if not (_on_card(tensor) or is_plain_unmaterialised(tensor)):
            return original(tensor, *args, **kwargs)
        device, dtype, memory_format = internals.parse_to(*args, **kwargs)
        if (device or tensor.device).type != "cpu":
            return original(tensor, *args, **kwargs)
        if _on_card(tensor) and not (_is_bulk(tensor) and storage.is_simulated(tensor) and read(tensor) is None):
            return original(tensor, device, dtype, memory_format=memory_format)
        before = on_meta(tensor)
        copies = _on_card(tensor) or kwargs.get("copy", False)
        after = original(before, dtype or tensor.dtype, copy=copies, memory_format=memory_format)
        return tensor if after is before else _host().unmaterialised_like(after).copy_(tensor)

    @around(torch.Tensor, "cpu")
    def cpu(original: Any, tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return torch.Tensor.to(tensor, "cpu", **kwargs) if _on_card(tensor) else original(tensor, **kwargs)

    @around(torch.Tensor, "clone", "contiguous", *_CASTS)
    def remake(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not is_plain_unmaterialised(tensor):
            return original(tensor, *args, **kwargs)
        before = on_meta(tensor)
        after = original(before, *args, **kwargs)
        return tensor if after is before else _host().unmaterialised_like(after)

    @around(torch.Tensor, *_SCALINGS)
    def scale(original: Any, tensor: torch.Tensor, factor: Any) -> Any:
        if isinstance(factor, (int, float)) and is_plain_unmaterialised(tensor):
            # Not by the op itself: its meta kernel imports Dynamo, which leaves every caller's tensors in a cycle.
            return _host().unmaterialised_like(torch.empty_like(on_meta(tensor)))
        return original(tensor, factor)
