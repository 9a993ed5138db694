"""What a tensor says and does about CUDA and pinned memory."""

import copy
import functools
from typing import Any

import torch

from memfit.simulator import storage
from memfit.simulator.call import Call
from memfit.simulator.face import internals
from memfit.simulator.face.patching import around, replace
from memfit.simulator.guesses import read_or_guess
from memfit.simulator.internals import has_storage, local
from memfit.simulator.state import Simulation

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


def on_card(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cuda"


def install(simulation: Simulation) -> None:
    replace(torch.Tensor, is_cuda=property(on_card), cuda=_cuda)
    _answer_for_pinned_memory(simulation)
    _answer_for_legacy_types()
    _answer_for_default_autocast()

    @around(torch.Tensor, "__deepcopy__")
    def deep_copy(original: Any, tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        lacks_data = local(tensor) is tensor and (on_card(tensor) or simulation.host.is_hollow(tensor))
        if not (lacks_data and tensor.is_leaf):
            return original(tensor, memo)
        twin = tensor.detach().clone().as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
        twin.grad = copy.deepcopy(tensor.grad, memo)
        vars(twin).update(copy.deepcopy(vars(tensor), memo))
        return twin

    @around(torch.Tensor, "__reduce_ex__")
    def reduce(original: Any, tensor: torch.Tensor, protocol: int) -> Any:
        return (_cuda, (tensor.detach().cpu(),)) if on_card(tensor) else original(tensor, protocol)

    def host_copy(tensor: torch.Tensor) -> torch.Tensor:
        if not (has_storage(tensor) and storage.is_simulated(tensor)):
            return tensor
        return read_or_guess(Call(torch.ops.aten.copy_.default, (), {}), tensor)

    internals.print_through(host_copy)


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return tensor.to("cuda" if device is None else device, **options)


def _answer_for_pinned_memory(simulation: Simulation) -> None:
    host = simulation.host

    def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
        return tensor if host.is_pinned(tensor) else host.mark_pinned(tensor.clone())

    replace(torch.Tensor, pin_memory=pin_memory, is_pinned=lambda tensor, device=None: host.is_pinned(tensor))
    internals.fix_factory_list()

    @around(torch, *_FACTORIES.split())
    @around(torch.Tensor, "new_empty", "new_zeros", "new_ones", "new_full")
    def make(original: Any, *args: Any, pin_memory: bool | None = False, **kwargs: Any) -> torch.Tensor:
        tensor = original(*args, **kwargs)
        return host.mark_pinned(tensor) if pin_memory else tensor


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
    dtype: torch.dtype
    host_type: Any

    def __call__(cls, *args: Any, **_: Any) -> torch.Tensor:
        return cls.host_type(*args).to("cuda")

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and on_card(instance) and instance.dtype == cls.dtype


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
