"""How work reaches a device. PyTorch runs each op as it is called, and XLA first gathers them into a graph."""

import ctypes
import os
import pkgutil
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psutil
import torch

from memfit.allocator.replay import MAPPED_BYTES
from memfit.core.measurement import Cause
from memfit.core.xla import XLA, XlaMetrics
from memfit.data.corpus import Extent
from memfit.simulator.internals import local
from memfit.tasks.batches import Batch
from memfit.training.step import TrainingStep


class Engine:
    """This one is PyTorch's own."""

    step_class: type[TrainingStep] = TrainingStep
    phases: tuple[str, ...] = "data", "transfer", "forward", "backward", "optimizer"
    slow_steps = 1
    """The first also sets up kernels and the optimizer's state."""
    steps_to_measure = 2

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waits_to_time = device.type != "cpu"
        self.metrics: XlaMetrics | None = None

    def place(self, model: torch.nn.Module) -> None:
        model.to(self.device)

    def send(self, model: Any, batch: Batch, rows: int, extent: Extent) -> Batch:
        """`rows` and `extent` are the most that a batch of these examples has."""
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def own_randomness(self) -> AbstractContextManager[None]:
        """Afterwards the generators are as they were."""
        if self.device.type == "cpu":
            return torch.random.fork_rng(devices=[])
        return torch.random.fork_rng(devices=[self.device], device_type=self.device.type)

    def counting(self, step: int, warn: Callable[[str], None]) -> AbstractContextManager[None]:
        """Held through each training step, to keep `metrics`."""
        return nullcontext()

    def end_phase(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def memory_bytes(self) -> int:
        if self.device.type == "cpu":
            return psutil.Process().memory_info().rss
        return torch.accelerator.max_memory_allocated(self.device.index)

    def predict(self, model: Any, inputs: Batch, rows: int, wants_logits: bool) -> Any:
        """The model's output for the first `rows`, which are those that `send` was given."""
        return model(**inputs)

    def for_generation(self, model: Any) -> tuple[Any, torch.device]:
        return model, self.device

    def are_finite(self, weights: Iterable[torch.Tensor]) -> bool:
        return all(local(weight).isfinite().all() for weight in weights)

    def weights_to_save(self, model: Any) -> dict[str, Any] | None:
        """None where the model can save its own."""
        return None


def engine_for(device: torch.device) -> Engine:
    return (pkgutil.resolve_name("memfit.training.xla.engine:XlaEngine") if device.type == XLA else Engine)(device)


# JOINED: Tell running out of memory from other errors. Only the GPU's caching allocator has an error type for it.

_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc")
# The driver, cuBLAS, cuDNN and their AMD twins; Intel's runtime; a tensor larger than Metal's largest buffer; XLA.
_DEVICE = re.compile(r"out of memory|_STATUS_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY|Invalid buffer size|RESOURCE_EXHAUSTED")


def find_oom(error: BaseException | None) -> tuple[Cause, BaseException] | None:
    """Which memory ran out, and the error that says so. That may be the cause of another."""
    while error is not None:
        text = str(error) if isinstance(error, RuntimeError) else ""
        if isinstance(error, MemoryError) or _HOST.search(text):
            return "out-of-ram", error
        if isinstance(error, torch.OutOfMemoryError) or _DEVICE.search(text):
            return "out-of-memory", error
        error = error.__cause__
    return None


# JOINED: Keep the memory that a step on the CPU frees, since the next step asks for it again.
#
# glibc gives the top of its heap back to the system whenever 64 MiB there are free, as they often are when a step
# ends. Each page then costs a fault and a clearing in the next step. PyTorch's own cache does this job on a GPU.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
# The most that glibc raises them to by itself: mallopt(3). Setting either ends that, so they are left there.
_USUAL_KEPT_BYTES = 2 * MAPPED_BYTES
_KEPT_BYTES = 512 * 2**20


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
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
