"""Run code on the simulated device, as a given real one would run it."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memfit.core.device import Device, Kernel
from memfit.core.patches import replacing
from memfit.core.trace import Kind
from memfit.simulator import autocast, internals, state, storage, streams
from memfit.simulator.call import ANY_ELEMENTWISE, Call, run_op
from memfit.simulator.guesses import read, read_or_guess
from memfit.simulator.host import MIN_UNMATERIALISED_BYTES
from memfit.simulator.internals import Op
from memfit.simulator.rules.platforms import platform_of
from memfit.simulator.state import Simulation


@contextmanager
def simulate(device: Device, name: str = state.DEVICE_TYPE) -> Iterator[Simulation]:
    """Record what tensors on `simulation.torch_device` allocate.

    The first call takes over `torch.accelerator` for good, so this belongs in a worker process.
    A process can know the device by one `name` only.
    """
    register(name)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 100_000))  # Reading a value recurses through its history.
    platform = platform_of(device)
    for op_name in platform.rules.keys() - {ANY_ELEMENTWISE}:  # The rule of a renamed op would never run.
        internals.find_op(op_name)
    state.running.append(Simulation(device, platform.rules))
    try:
        with (
            internals.temporary_kernels() as library,
            autocast.installed(platform.autocast, library),
            platform.context(),
            replacing(torch.Tensor, record_stream=streams.record_stream),
            torch.autograd.set_multithreading_enabled(False),  # One thread makes the order of events repeatable.
        ):
            for name in platform.own_kernels:
                library.impl(name, functools.partial(run_op, internals.find_op(name)), "PrivateUse1")
            for name, function in platform.composites.items():
                library.impl(name, function, "PrivateUse1")
                library.impl(name, function, "AutogradPrivateUse1")
            yield state.current()
    finally:
        state.running.pop()


@contextmanager
def off_the_record() -> Iterator[None]:
    """Make new tensors on the simulated device without counting them, as if they were still on the host."""
    simulation = state.current()
    simulation.recording = False
    try:
        with simulation.torch_device:
            yield
    finally:
        simulation.recording = True


def move_to_device(module: torch.nn.Module) -> None:
    """Count a module that was built off the record, in the order in which `Module.to` would move it."""
    for child in module.children():
        move_to_device(child)
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if internals.local(tensor) is not tensor:  # FSDP has placed it.
            continue
        if not storage.is_simulated(tensor):  # A few constructors ignore the default device.
            tensor.data = tensor.data.to(state.current().torch_device)
        storage.record(tensor)
        if isinstance(tensor, torch.nn.Parameter):  # However it was initialised, a checkpoint replaces it.
            forget_values(tensor)


def forget_values(tensor: torch.Tensor) -> None:
    """One on the host is ignored."""
    if storage.is_simulated(tensor):
        weights = storage.storage_of(tensor)
        weights.content, weights.blank = None, False


def put_on_the_record(tensor: torch.Tensor) -> None:
    """Count a tensor that was made off the record. One on the host is ignored."""
    if storage.is_simulated(tensor := internals.local(tensor)):
        storage.record(tensor)


def label(tensor: torch.Tensor, kind: Kind, module: str | None = None) -> None:
    """Say what a tensor is for. One on the host is ignored."""
    tensor = internals.local(tensor)
    if storage.is_simulated(tensor) and (index := storage.storage_of(tensor).index) is not None:
        state.current().recorder.label(index, kind, module)


# JOINED: Register the simulated device with PyTorch, as a `PrivateUse1` backend written in Python.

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
    if simulation.offloads_shards and source.is_floating_point() and source.dim():
        if not simulation.host.is_unmaterialised(target):  # It is new, and its own pages would count under `ulimit -v`.
            pages = simulation.host.unmaterialised_like(target).untyped_storage()
            internals.set_storage(target, pages, 0, target.shape, target.stride())
        return simulation.host.mark_pinned(target)
    is_bulk = source.nbytes >= MIN_UNMATERIALISED_BYTES and source.is_floating_point()
    if not (simulation.host.is_unmaterialised(target) or (is_bulk and read(source) is None)):
        return target.copy_(read_or_guess(Call(torch.ops.aten.copy_.default, (target, source), {}), source))
    if simulation.runs_script:  # memfit's own offload never reads what it parks.
        simulation.guess(f"The values copied to the host at {simulation.where()} are unknown, and mean nothing there.")
    return simulation.host.mark_unmaterialised(target)
