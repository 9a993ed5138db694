"""Run code on the simulated device, as a given real one would run it."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memfit.core.device import Device
from memfit.core.trace import Kind
from memfit.simulator import autocast, backend, internals, state, storage, streams
from memfit.simulator.call import ANY_ELEMENTWISE, run_op
from memfit.simulator.face.patching import replacing
from memfit.simulator.rules.platforms import platform_of
from memfit.simulator.state import Simulation


@contextmanager
def simulate(device: Device, name: str = state.DEVICE_TYPE) -> Iterator[Simulation]:
    """Record what tensors on `simulation.torch_device` allocate.

    The first call takes over `torch.accelerator` for good, so this belongs in a worker process.
    A process can know the device by one `name` only.
    """
    backend.register(name)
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
