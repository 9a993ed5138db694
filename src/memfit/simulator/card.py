"""An allocator for each GPU that serves a script while it runs, so that it can read its memory and run out of it."""

import dataclasses
import functools
import os
import threading
from collections import deque

import torch

from memfit.allocator.blocks import Block, segment_bytes
from memfit.allocator.caching import CardFull
from memfit.allocator.statistics import CountingAllocator
from memfit.core.allocator_settings import SETTINGS_VARIABLES, AllocatorSettings
from memfit.core.device import Device
from memfit.core.errors import SimulationError
from memfit.core.trace import Allocation
from memfit.core.units import GIB, KIB, MIB


class LiveCard:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.grows = False
        """A full card grows, and raises nothing. The replay of the trace still finds where it was full."""
        self.errors_first = 0
        """How many OOM errors it raises before it grows."""
        self.has_grown = False
        self.highest_bytes = 0
        """The most that was ever allocated, whatever the script has reset."""
        self._allocators: dict[int, CountingAllocator] = {}
        self._latest_gpu = 0
        self._blocks: dict[int, tuple[CountingAllocator, Block]] = {}
        self._released: deque[int] = deque()  # A tensor can die in any thread, and in the middle of an allocation.
        self._lock = threading.RLock()
        self._peaks_bytes: dict[int, int] = {}

    @functools.cached_property
    def _settings(self) -> AllocatorSettings:
        """Read at first use, since scripts set these variables themselves."""
        return AllocatorSettings.parse(next(filter(None, map(os.environ.get, SETTINGS_VARIABLES)), ""))

    def allocator_of(self, gpu: int) -> CountingAllocator:
        with self._lock:
            while self._released:
                allocator, block = self._blocks.pop(self._released.popleft())
                allocator.release(block)
            if gpu not in self._allocators:
                usable_bytes, total_bytes = self.device.usable_bytes, self.device.memory_bytes
                self._allocators[gpu] = CountingAllocator(usable_bytes, self._settings, total_bytes=total_bytes)
        return self._allocators[gpu]

    @property
    def allocator(self) -> CountingAllocator:
        """That of the GPU which served the latest request."""
        return self.allocator_of(self._latest_gpu)

    @property
    def bytes_by_gpu(self) -> dict[int, int]:
        """What each has allocated."""
        return {gpu: self.allocator_of(gpu).allocated_bytes for gpu in list(self._allocators)}

    @property
    def allocated_bytes(self) -> int:
        """On all the GPUs together, so it grows if any of them does."""
        return sum(self.bytes_by_gpu.values())

    @property
    def segment_changes(self) -> int:
        return sum(allocator.segment_changes for allocator in list(self._allocators.values()))

    def free_bytes(self, gpu: int) -> int:
        return max(self.device.usable_bytes - self.allocator_of(gpu).reserved_bytes, 0)

    def allocate(self, index: int, request: Allocation) -> None:
        with self._lock:
            self._latest_gpu = gpu = request.gpu
            allocator = self.allocator_of(gpu)
            try:
                self._blocks[index] = allocator, allocator.serve(index, request)
            except CardFull:
                if not self.grows or self.errors_first:
                    self.errors_first = max(self.errors_first - 1, 0)
                    raise torch.OutOfMemoryError(self._oom_message(gpu, request.size_bytes)) from None
                allocator.lift_limits()
                self.has_grown = True
                self._blocks[index] = allocator, allocator.serve(index, request)
            if allocator.allocated_bytes > self._peaks_bytes.get(gpu, 0):
                self._peaks_bytes[gpu] = allocator.allocated_bytes
                self.highest_bytes = max(self.highest_bytes, allocator.allocated_bytes)

    def release(self, index: int) -> None:
        self._released.append(index)

    def release_pool(self, private: int) -> None:
        for allocator in list(self._allocators.values()):  # A graph, too, can die in the middle of an allocation.
            allocator.release_pool(private)

    def record_stream(self, index: int, stream: int) -> None:
        allocator, block = self._blocks[index]
        allocator.record_stream(block, stream)

    def take_peaks_bytes(self) -> dict[int, int]:
        """The most that each GPU has allocated since the last call."""
        peaks_bytes, self._peaks_bytes = self._peaks_bytes, {}
        return peaks_bytes

    def set_memory_fraction(self, gpu: int, fraction: float) -> None:
        allocator = self.allocator_of(gpu)
        allocator.configure(dataclasses.replace(allocator.settings, per_process_memory_fraction=fraction))

    def configure(self, text: str) -> None:
        """Change the settings while the script runs. The replay can follow that only before the first request."""
        if self.segment_changes:
            raise SimulationError(
                "The script changes the allocator's settings after using the GPU, which memfit cannot follow. "
                "Set PYTORCH_ALLOC_CONF, or give --alloc-conf."
            )
        self._settings, self._allocators = AllocatorSettings.parse(text), {}

    def _oom_message(self, gpu: int, size_bytes: int) -> str:
        """The wording of c10/cuda/CUDACachingAllocator.cpp, which scripts and libraries match."""
        allocator, device, free_bytes = self.allocator_of(gpu), self.device, self.free_bytes(gpu)
        fraction = allocator.settings.per_process_memory_fraction
        allowed = f"{_size(round(fraction * device.memory_bytes))} allowed; " if fraction < 1 else ""
        _, private_bytes = allocator.private_bytes()  # PyTorch calls the free blocks of these pools allocated.
        held_bytes = allocator.allocated_bytes + private_bytes
        pools = f"with {_size(private_bytes)} allocated in private pools (e.g., CUDA Graphs), " if private_bytes else ""
        return (
            f"{'HIP' if device.backend == 'rocm' else 'CUDA'} out of memory. "
            f"Tried to allocate {_size(segment_bytes(size_bytes, allocator.settings))}. "
            f"GPU {gpu} has a total capacity of {_size(device.memory_bytes)} of which {_size(free_bytes)} is free. "
            f"Including non-PyTorch memory, this process has {_size(device.memory_bytes - free_bytes)} memory "
            f"in use. {allowed}Of the allocated memory {_size(held_bytes)} is allocated by PyTorch, {pools}"
            f"and {_size(allocator.reserved_bytes - held_bytes)} is reserved by PyTorch but "
            "unallocated. If reserved but unallocated memory is large try setting "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See documentation for Memory "
            "Management  (https://docs.pytorch.org/docs/stable/notes/cuda.html"
            "#optimizing-memory-usage-with-pytorch-cuda-alloc-conf)"
        )


def _size(size_bytes: int) -> str:
    for unit_bytes, unit in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes > unit_bytes:
            return f"{size_bytes / unit_bytes:.2f} {unit}"
    return f"{size_bytes} bytes"
