"""Offload: CPU ops on unmaterialised tensors compute nothing, and their results count as RAM and take none.

PyTorch's CPU kernels are replaced, only while a job offloads. A dispatch mode would also see the GPU's ops, and would
change what autograd does in place there.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from memfit.core.device import Kernel
from memfit.simulator import internals, state
from memfit.simulator.call import Call
from memfit.simulator.host import MIN_UNMATERIALISED_BYTES
from memfit.simulator.internals import Op, tree_map_only
from memfit.simulator.values import tensors_in
from memfit.simulator.work import touched_bytes

# The large floats that these make on the host are weights, gradients or state. Anyone else's may be data.
_OFFLOADERS = "deepspeed.", "torch.distributed.", "torch.nn.modules.module", "torch.optim.", "accelerate.utils.fsdp"
_GO_BETWEENS = "memfit.core.patches", "memfit.simulator.cuda_", "memfit.simulator.device", "torch.utils._", "torch._"
_FACTORIES = "empty.memory_format", "empty_strided", "zeros", "ones", "full"
_READ_NO_VALUES = "_unsafe_view", "lift", "record_stream", "is_", "_has_", "sym_", "_assert", "_pin_memory"
_kept = ExitStack()


@functools.cache
def install() -> None:
    """For the rest of a script's process."""
    _kept.enter_context(offloading())
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if any(weight.is_cpu for group in optimizer.param_groups for weight in group["params"]):
        state.current().host.note_offloaded()


@contextmanager
def offloading() -> Iterator[None]:
    """For one simulation. Where the simulated device is the CPU, there is no other place to offload to."""
    host = state.current().host
    if host.is_offloading or state.current().device.backend == "cpu":
        yield
        return
    kernels: dict[Op, Any] = dict.fromkeys(filter(_computes, internals.cpu_ops()), _run)
    kernels |= {internals.find_op(name): _make for name in _FACTORIES}
    kernels |= {internals.find_op("_pin_memory"): _pin, internals.find_op("is_pinned"): _is_pinned}
    with internals.temporary_kernels() as library:
        with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
            for op, kernel in kernels.items():
                real = torch.library.get_kernel(op, "CPU")
                library.impl(op, functools.partial(kernel, op, real), "CPU", with_keyset=True, allow_override=True)
        host.is_offloading = True
        try:
            yield
        finally:
            host.is_offloading = False


def note_work(*tensors: torch.Tensor) -> None:
    """One pass of the CPU over each. Name twice one that is both read and written."""
    if (kernels := state.current().recorder.kernels) is not None:
        kernels.append(Kernel("on-host", "", sum(map(touched_bytes, tensors)), 0))


def is_offloaders_call(depth: int = 1) -> bool:
    """Whether the code that asks for a tensor on the host is a library that offloads, and so never shows its values."""
    if not state.current().host.is_offloading:
        return False
    frame: Any = sys._getframe(depth)
    while frame and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_OFFLOADERS)


def _computes(op: Op) -> bool:
    schema = internals.schema(op)
    return (
        any("Tensor" in str(argument.type) and not argument.is_out for argument in schema.arguments)
        and not (op.is_view or torch.Tag.inplace_view in op.tags or op.__name__.startswith(_READ_NO_VALUES))
        and not op.__name__.startswith(("set_", "resize_"))
    )


def _make(op: Op, real: Any, keys: Any, *args: Any, **options: Any) -> torch.Tensor:
    pins, host = options.pop("pin_memory", False), state.current().host
    is_bulk = is_offloaders_call(depth=2) and _is_bulk(outline := op(*args, **options | {"device": "meta"}))
    tensor = host.unmaterialised_like(outline) if is_bulk else real.call_boxed(keys, *args, **options)
    return host.mark_pinned(tensor) if pins else tensor


def _is_bulk(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.nbytes >= MIN_UNMATERIALISED_BYTES


def _pin(_: Op, __: Any, ___: Any, tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    return state.current().host.mark_pinned(tensor.clone())


def _is_pinned(_: Op, real: Any, keys: Any, tensor: torch.Tensor, device: Any = None) -> bool:
    return state.current().host.is_pinned(tensor) or real.call_boxed(keys, tensor)


def _run(op: Op, real: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    host = state.current().host
    if any(map(host.is_unmaterialised, tensors_in([*args, *kwargs.values()]))):
        call = _HostCall(op, args, kwargs | {"pin_memory": False} if "pin_memory" in kwargs else kwargs)
        if not call.is_real():
            results = call.results()
            return host.mark_pinned(results) if kwargs.get("pin_memory") else results
    return real.call_boxed(keys, *_with_wrapped_numbers(op, args), **kwargs)


def _with_wrapped_numbers(op: Op, args: Any) -> Any:
    """The 2 of `x * 2` reaches Python as a number, and must go back as a tensor that promotes as a number does."""
    places = [place for place in _tensor_places(op) if place < len(args)]
    if not (numbers := [place for place in places if isinstance(args[place], (int, float, complex))]):
        return args
    wrapped = list(args)
    for place in numbers:
        other = next((args[each] for each in places if each != place), args[place])
        dtype = torch.result_type(other, args[place])
        if getattr(other, "ndim", 0) and dtype == other.dtype != torch.bool:  # It may not fit in that type.
            dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(type(args[place]), dtype)
        wrapped[place] = torch.tensor(args[place], dtype=dtype, device="cpu")
    return wrapped


@functools.cache
def _tensor_places(op: Op) -> list[int]:
    return [place for place, each in enumerate(internals.schema(op).arguments) if str(each.type) == "Tensor"]


class _HostCall(Call):
    __slots__ = ()

    def is_real(self) -> bool:
        """Its result is elsewhere, is sized by values, which read as zeros, or is a few that the caller has given."""
        name = self.signature.name
        if (device := self.kwargs.get("device")) is not None and device.type != "cpu":
            return True
        if name.startswith("new_"):
            return self._meta_results().nbytes < MIN_UNMATERIALISED_BYTES
        return self.signature.sized_by_values or (name.endswith("_like") and self.args[0].numel() <= 1)

    def _make_results(self) -> Any:
        signature, host, written = self.signature, self.simulation.host, self._written()
        if signature.name == "copy_":
            self.args[1].expand_as(self.args[0])  # Its check of the shapes is still wanted.
        if signature.has_out and not all(tensor.numel() for tensor in written):
            for tensor, meta in zip(written, tensors_in([self._meta_results()]), strict=False):
                internals.set_storage(tensor, self._like(meta).untyped_storage(), 0, meta.shape, meta.stride())
        for tensor in written:
            if _stays_unknown(tensor) or host.is_unmaterialised(tensor):
                host.mark_unmaterialised(tensor)
            elif signature.overwritten:  # One that is updated keeps its value, as a gradient scaler's flag must.
                tensor.fill_(self._harmless(tensor))
        if signature.returned is None:
            results = tree_map_only(torch.Tensor, self._like, self._meta_results())
            written += tensors_in([results])
        else:
            returned = tuple(map(self._argument, signature.returned))
            results = returned[0] if len(returned) == 1 else returned or None
        if "empty" not in signature.name:
            reads_nothing = signature.name.startswith("new_") or signature.name.endswith("_like")
            note_work(*(() if reads_nothing else self._read()), *written)
        return results

    def _like(self, meta: torch.Tensor) -> torch.Tensor:
        if _stays_unknown(meta):
            return self.simulation.host.unmaterialised_like(meta)
        return torch.empty_like(meta, device="cpu").fill_(self._harmless(meta))

    def _harmless(self, tensor: torch.Tensor) -> bool:
        """A norm of 1 can be divided by. Every value is finite, and none is NaN."""
        return tensor.is_floating_point() or self.signature.name.partition(".")[0] == "all"


def _stays_unknown(tensor: torch.Tensor) -> bool:
    """Norms and flags are there to be read."""
    return tensor.numel() > 1 if tensor.is_floating_point() else tensor.nbytes >= MIN_UNMATERIALISED_BYTES
