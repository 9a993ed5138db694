"""Open a real device or say why it cannot be used, and tell its OOM errors from others."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memfit.allocator.replay import MAPPED_BYTES
from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.measurement import Cause, Hardware
from memfit.core.units import format_bytes
from memfit.core.xla import XLA
from memfit.process.lazy import lazy_imports
from memfit.process.ranks import RankInfo
from memfit.training.engine import Engine
from memfit.training.meters import METERS, Meter

with lazy_imports():  # torch_xla is an extra.
    from memfit.training.xla.engine import XlaEngine, XlaMeter

_BUSY_BELOW_FREE_SHARE = 0.1
_ALTERNATIVES = "--device cpu measures on the CPU, and `memfit estimate` needs no GPU."
_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc")
# The driver, cuBLAS, cuDNN and their AMD twins; Intel's runtime; a tensor larger than Metal's largest buffer; XLA.
_DEVICE = re.compile(r"out of memory|_STATUS_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY|Invalid buffer size|RESOURCE_EXHAUSTED")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
# The most that glibc raises them to by itself: mallopt(3). Setting either ends that, so they are left there.
_USUAL_KEPT_BYTES = 2 * MAPPED_BYTES
_KEPT_BYTES = 512 * 2**20


def probe(name: str | None, rank_info: RankInfo | None = None) -> Hardware:
    """The device called `name`, or of that kind the rank's. For None, the first GPU if there is one, else the CPU."""
    name = name or next(kind for kind, meter in METERS.items() if meter.api.is_available())
    if rank_info and rank_info.size > 1:
        _require_enough(name, rank_info.local_size)
        name = rank_info.device(name)
    meter = open_meter(name)
    try:
        hardware = meter.describe()
    except RuntimeError as error:
        raise MemfitError(f"{name} does not report its memory. {summarise(error)} {_ALTERNATIVES}") from error
    if hardware.memory_bytes - hardware.in_use_bytes < _BUSY_BELOW_FREE_SHARE * hardware.memory_bytes:
        raise MemfitError(
            f"{hardware.torch_name} ({hardware.title}) is busy: {format_bytes(hardware.in_use_bytes)} of "
            f"{format_bytes(hardware.memory_bytes)} is in use. Wait for it, or name another with --device."
        )
    return hardware


def _require_enough(kind: str, wanted: int) -> None:
    if ":" in kind:
        raise InputError(f"--device {kind} is one GPU. Give --device cuda, and choose GPUs with CUDA_VISIBLE_DEVICES.")
    api = METERS[kind].api
    if kind != "cpu" and api.is_available() and wanted > (count := api.device_count()):
        found = f"{count} {kind} device{'s' * (count != 1)}"
        raise InputError(f"--devices is {wanted} on this machine, which has {found}. Give --devices {count}.")


def open_meter(name: str) -> Meter:
    """`name` is a kind, with or without `:N`. The device has run a kernel, so its context exists."""
    kind, _, index = name.partition(":")
    meter = (XlaMeter if kind == XLA else METERS[kind])(int(index or 0))
    if not meter.api.is_available():
        raise InputError(f"--device: torch {torch.__version__} finds no {kind} device here. {_ALTERNATIVES}")
    if meter.index >= (count := meter.api.device_count()):
        found = ", ".join(f"{kind}:{number}" for number in range(count))
        raise InputError(f"--device: there is no {name}. This machine has {found}.")
    try:
        meter.select()
        torch.ones(1, device=meter.torch_device).add_(1)
        meter.synchronize()
        if kind != "cpu":
            meter.api.empty_cache()  # A forecast starts from an empty cache.
    except RuntimeError as error:
        if "busy" in str(error) or "out of memory" in str(error):
            problem = "is busy: another process holds it. Wait for it, or name another with --device."
        else:
            problem = f"cannot run torch {torch.__version__}'s kernels. Install a build of torch that supports it."
        raise MemfitError(f"{name} {problem} {summarise(error)}") from error
    return meter


def engine_for(device: torch.device) -> Engine:
    return XlaEngine(device) if device.type == XLA else Engine(device)


def find_oom(error: BaseException | None) -> tuple[Cause, BaseException] | None:
    """Which memory ran out, and the error that says so. That may be the cause of another.

    Only the GPU's caching allocator has an error type for it.
    """
    while error is not None:
        text = str(error) if isinstance(error, RuntimeError) else ""
        if isinstance(error, MemoryError) or _HOST.search(text):
            return "out-of-ram", error
        if isinstance(error, torch.OutOfMemoryError) or _DEVICE.search(text):
            return "out-of-memory", error
        error = error.__cause__
    return None


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Keep the memory that a step on the CPU frees, as PyTorch's own cache does on a GPU.

    glibc gives the top of its heap back to the system whenever 64 MiB there are free, as they often are when a step
    ends. Each page then costs a fault and a clearing in the next step.
    """
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or is_tuned:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, MAPPED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _USUAL_KEPT_BYTES)
        libc.malloc_trim(0)
