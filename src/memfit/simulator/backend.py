"""Register the simulated device with PyTorch, as a `PrivateUse1` backend written in Python."""

import contextlib
import functools
from typing import Any

import torch

from memfit.core.speed import Kernel
from memfit.simulator import internals, state, storage, streams
from memfit.simulator.call import Call, run_op
from memfit.simulator.guesses import read, read_or_guess
from memfit.simulator.host import MIN_HOLLOW_BYTES
from memfit.simulator.internals import Op

_METADATA_OPS = (
    "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to "
    "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor"
)


class DeviceModule:
    """`torch.sim`: what autocast, checkpointing, seeding and offload ask of a device type."""

    Stream, Event = streams.Stream, streams.Event
    current_stream, default_stream = staticmethod(streams.current_stream), staticmethod(streams.default_stream)
    stream, set_stream = staticmethod(streams.stream), staticmethod(streams.set_stream)
    synchronize = staticmethod(streams.synchronize)

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, _: Any) -> None:
        """There is only one."""

    def device(self, _: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, _: Any = None) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_rng_state(self, *_: Any) -> None:
        """Random values are never known, so there is no generator."""

    manual_seed_all = set_rng_state

    def _is_in_bad_fork(self) -> bool:
        return False


@functools.cache
def register(name: str) -> list[torch.library.Library]:
    """The cache both makes this happen once and keeps the kernels, which last as long as their libraries."""
    internals.register_backend(name, DeviceModule())
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(run_op, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    aten = torch.library.Library("aten", "IMPL")
    aten.impl("empty_strided", storage.empty_strided, "PrivateUse1")
    aten.impl("empty.memory_format", storage.empty, "PrivateUse1")
    aten.impl("resize_", storage.resize, "PrivateUse1")
    aten.impl("_copy_from", _copy, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # They resolve their flag by copying, which would come back to them.
        aten.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for op_name in _METADATA_OPS.split():
        aten.impl(op_name, functools.partial(_change_metadata, internals.find_op(op_name)), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # Without it, `Module.to` unties weights.
        aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    return [everything, aten]


def _change_metadata(op: Op, *args: Any, **kwargs: Any) -> Any:
    state.current().recorder.sites.note_view()
    return internals.run_cpu_kernel(op, *args, **kwargs)


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    kernels = state.current().recorder.kernels
    if kernels is not None and storage.is_simulated(source) != storage.is_simulated(target):
        kernels.append(Kernel("to-device" if storage.is_simulated(target) else "to-host", "", target.nbytes, 0))
    if not storage.is_simulated(target):
        if not non_blocking:
            streams.synchronize()
        return _copy_to_host(source, target)
    run_op(torch.ops.aten.copy_.default, target, source)
    if source.is_conj() or source.is_neg():  # Known values do not carry those flags.
        storage.storage_of(target).content = None
    return target


def _copy_to_host(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    simulation = state.current()
    if simulation.parks_shards and source.is_floating_point() and source.dim():
        if not simulation.host.is_hollow(target):  # It is new, and its own pages would count under `ulimit -v`.
            pages = simulation.host.hollow_like(target).untyped_storage()
            internals.set_storage(target, pages, 0, target.shape, target.stride())
        return simulation.host.mark_pinned(target)
    is_bulk = source.nbytes >= MIN_HOLLOW_BYTES and source.is_floating_point()
    if not (simulation.host.is_hollow(target) or (is_bulk and read(source) is None)):
        return target.copy_(read_or_guess(Call(torch.ops.aten.copy_.default, (target, source), {}), source))
    if simulation.runs_script:  # memfit's own offload never reads what it parks.
        simulation.guess(f"The values copied to the host at {simulation.where()} are unknown, and mean nothing there.")
    return simulation.host.mark_hollow(target)
