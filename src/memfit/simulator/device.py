"""Run code on the simulated device, a `PrivateUse1` backend written in Python, as a given real one would run it."""

import copy
import functools
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from memfit.core.device import Device, Kernel
from memfit.core.patches import answering, replacing
from memfit.core.trace import Kind
from memfit.simulator import autocast, gpus, host_ops, internals, state, storage, streams
from memfit.simulator.call import ANY_ELEMENTWISE, run_op
from memfit.simulator.guesses import host_copy, read
from memfit.simulator.host import MIN_UNMATERIALISED_BYTES
from memfit.simulator.internals import Op
from memfit.simulator.layout import is_dense
from memfit.simulator.rules import cpu, cuda
from memfit.simulator.state import Simulation

_METADATA_OPS = (
    "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to "
    "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor"
)
_pytorchs_deep_copy = torch.Tensor.__deepcopy__


@contextmanager
def simulate(device: Device, name: str = state.DEVICE_TYPE) -> Iterator[Simulation]:
    """Record what tensors on `simulation.torch_device` allocate.

    The first call takes over `torch.accelerator` for good, so this belongs in a worker process.
    A process can know the device by one `name` only.
    """
    register(name)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 100_000))  # Reading a value recurses through its history.
    platform = cpu if device.backend == "cpu" else cuda
    for op_name in platform.RULES.keys() - {ANY_ELEMENTWISE}:  # The rule of a renamed op would never run.
        internals.find_op(op_name)
    state.running.append(Simulation(device, platform.RULES))
    try:
        with (
            internals.temporary_kernels() as library,
            autocast.installed(platform.AUTOCAST, library),
            cpu.counting_rng_states() if platform is cpu else nullcontext(),
            replacing(torch.Tensor, record_stream=streams.record_stream, __deepcopy__=_deep_copy),
            torch.autograd.set_multithreading_enabled(False),  # One thread makes the order of events repeatable.
        ):
            # The real device has a kernel for these, where PyTorch would give ours a decomposition.
            for op_name in platform.OWN_KERNELS:
                library.impl(op_name, functools.partial(run_op, internals.find_op(op_name)), "PrivateUse1")
            # These lie above autograd, and their C++ asks which device it is on, so it would take the wrong branch.
            for op_name, function in platform.COMPOSITES.items():
                library.impl(op_name, function, "PrivateUse1")
                library.impl(op_name, function, "AutogradPrivateUse1")
            yield state.current()
    finally:
        state.running.pop()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Make new tensors on the simulated device without counting them, as if they were still on the host."""
    simulation = state.current()
    simulation.recording = False
    try:
        with simulation.torch_device:
            yield
    finally:
        simulation.recording = True


def move_to_device(module: torch.nn.Module) -> None:
    """Count a module that was built under `unrecorded`, in the order in which `Module.to` would move it."""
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
        weights.content, weights.is_unwritten = None, False


def record_tensor(tensor: torch.Tensor) -> None:
    """Count a tensor that was made under `unrecorded`. One on the host is ignored."""
    if storage.is_simulated(tensor := internals.local(tensor)):
        storage.record(tensor)


def label(tensor: torch.Tensor, kind: Kind, module: str | None = None) -> None:
    """Say what a tensor is for. One on the host is ignored."""
    tensor = internals.local(tensor)
    if storage.is_simulated(tensor) and (index := storage.storage_of(tensor).index) is not None:
        state.current().recorder.label(index, kind, module)


def _device_module() -> Any:
    """`torch.sim`: what autocast, gradient checkpointing, seeding and offload ask of a device type."""
    return types.SimpleNamespace(
        **streams.FUNCTIONS,
        is_available=answering(True),
        is_initialized=answering(True),
        device_count=answering(1),
        current_device=answering(0),
        set_device=answering(None),
        device=answering(nullcontext()),
        get_amp_supported_dtype=answering([torch.float16, torch.bfloat16]),
        # Random values are never known, so there is no generator.
        get_rng_state=lambda _=None: torch.empty(0, dtype=torch.uint8, device="cpu"),
        set_rng_state=answering(None),
        manual_seed_all=answering(None),
        _is_in_bad_fork=answering(False),
    )


@functools.cache
def register(name: str) -> list[torch.library.Library]:
    """The cache both makes this happen once and keeps the kernels, which last as long as their libraries."""
    internals.register_backend(name, _device_module())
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


def _deep_copy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    """PyTorch's own copies the storage's bytes, and here there are none."""
    simulation = state.current()
    lacks_data = tensor.device.type == simulation.torch_device.type or simulation.host.is_unmaterialised(tensor)
    if not (lacks_data and internals.local(tensor) is tensor and tensor.is_leaf):
        return _pytorchs_deep_copy(tensor, memo)
    twin = tensor.detach().clone().as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
    twin.grad = copy.deepcopy(tensor.grad, memo)
    vars(twin).update(copy.deepcopy(vars(tensor), memo))
    return twin


def _change_metadata(op: Op, *args: Any, **kwargs: Any) -> Any:
    state.current().recorder.sites.note_view()
    return internals.run_cpu_kernel(op, *args, **kwargs)


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    kernels = state.current().recorder.kernels
    if kernels is not None and storage.is_simulated(source) != storage.is_simulated(target):
        kernels.append(Kernel("to-device" if storage.is_simulated(target) else "to-host", "", target.nbytes, 0))
    if not storage.is_simulated(target):
        if not non_blocking:
            streams.synchronize(source.device)
        return _copy_to_host(source, target)
    if len(state.current().recorder.gpus) > 1 and not source.is_cpu and source.device != target.device:
        _send(source, target)
    run_op(torch.ops.aten.copy_.default, target, source)
    if source.is_conj() or source.is_neg():  # Known values do not carry those flags.
        storage.storage_of(target).content = None
    return target


def _send(source: torch.Tensor, target: torch.Tensor) -> None:
    """From one GPU to another. Without peer access, which most PCIe cards lack, only plain bytes can be copied, so each
    side may stage them: `copy_kernel_cuda` in aten/src/ATen/native/cuda/Copy.cu, 2.13.
    """
    is_same_type = source.dtype == target.dtype
    if not (is_same_type and source.stride() == target.stride() and is_dense(source.shape, source.stride())):
        is_ready = (target, is_same_type and target.is_contiguous()), (source, source.is_contiguous())
        _ = [storage.empty(target.shape, source.dtype, device=each.device) for each, ready in is_ready if not ready]
    gpus.note_sent(source.nbytes)


def _copy_to_host(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    simulation = state.current()
    is_floats = source.is_floating_point() and source.numel() > 1
    if is_floats and host_ops.is_offloaders_call() and not storage.is_known(source):
        return simulation.host.mark_unmaterialised(target)
    is_bulk = source.nbytes >= MIN_UNMATERIALISED_BYTES and source.is_floating_point()
    if not (simulation.host.is_unmaterialised(target) or (is_bulk and read(source) is None)):
        return target.copy_(host_copy(source))
    if simulation.runs_script:  # memfit's own offload never reads what it has moved.
        simulation.guess(f"The values copied to the host at {simulation.where()} are unknown, and mean nothing there.")
    return simulation.host.mark_unmaterialised(target)
