"""Each kind of real device's memory API, behind one interface: mark moments, then read what each one saw."""

import ctypes
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from memfit.core.device import Backend
from memfit.core.hardware import card_as_device, this_cpu
from memfit.core.measurement import Hardware
from memfit.simulator.internals import memory_changes

_MARK = "memfit: mark"
_SNAPSHOT_EVENTS = 500_000  # The latest ones. PyTorch's viewer cannot open many more.


class Reading(NamedTuple):
    """The figures at a mark, and the peaks since the mark before it."""

    allocated_bytes: int
    reserved_bytes: int
    driver_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int


class Meter(ABC):
    kind: str
    api: Any
    """`torch.cuda` or its like."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.readings: list[Reading] = []
        """One for each mark. They are all there once `running` has ended."""
        self.retries = 0

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.kind, self.index)

    def select(self) -> None:
        self.api.set_device(self.index)

    def synchronize(self) -> None:
        self.api.synchronize(self.index)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def mark(self) -> None: ...

    @abstractmethod
    def describe(self) -> Hardware: ...


class CpuMeter(Meter):
    """The CPU's allocator keeps no statistics, but tells the profiler of every change. It has no cache."""

    kind, api = "cpu", torch.cpu

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    @contextmanager
    def running(self) -> Iterator[None]:
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        with (
            counting_in_all_threads() if has_ranks else nullcontext(),
            profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        ):
            yield
        changes = changes_of_total(profiler) if has_ranks else memory_changes(profiler)
        times = [time_ns for time_ns, _ in changes]
        totals = [0, *accumulate(size_bytes for _, size_bytes in changes)]
        ends = [bisect_right(times, time_ns) for time_ns in mark_times_ns(profiler, _MARK)]
        for start, end in pairwise([0, *ends]):
            now_bytes, peak_bytes = totals[end], max(totals[start : end + 1])
            self.readings.append(Reading(now_bytes, now_bytes, now_bytes, peak_bytes, peak_bytes))

    def mark(self) -> None:
        with record_function(_MARK):
            pass

    def describe(self) -> Hardware:
        return this_cpu()


class GpuMeter(Meter):
    counter = "allocated_bytes"
    """The statistic that readings give as allocated."""

    def mark(self) -> None:
        stats = self._take_stats()
        self.retries = stats.get("num_alloc_retries", 0)
        allocated, reserved = f"{self.counter}.all", "reserved_bytes.all"
        now = stats[f"{allocated}.current"], stats[f"{reserved}.current"], self._driver_bytes()
        self.readings.append(Reading(*now, stats[f"{allocated}.peak"], stats[f"{reserved}.peak"]))

    def _take_stats(self) -> Mapping[str, int]:
        stats = self.api.memory_stats(self.index)
        self.api.reset_peak_memory_stats(self.index)
        return stats

    def _driver_bytes(self) -> int:
        """For the whole card, so other processes count."""
        free_bytes, total_bytes = self.api.mem_get_info(self.index)
        return total_bytes - free_bytes


class CudaMeter(GpuMeter):
    """ROCm too, which answers under the same names."""

    kind, api = "cuda", torch.cuda

    def describe(self) -> Hardware:
        card = torch.cuda.get_device_properties(self.index)
        backend: Backend = "rocm" if torch.version.hip else "cuda"
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        memory = card.total_memory, self._driver_bytes()
        device = card_as_device(card.name, backend, (card.major, card.minor), card.multi_processor_count, *memory)
        return Hardware(f"cuda:{self.index}", card.name, *memory, runtime, device)


class XpuMeter(GpuMeter):
    kind, api = "xpu", torch.xpu

    def describe(self) -> Hardware:
        card = torch.xpu.get_device_properties(self.index)
        runtime = f"XPU driver {card.driver_version}"
        return Hardware(f"xpu:{self.index}", card.name, card.total_memory, self._driver_bytes(), runtime, None)


class MpsMeter(GpuMeter):
    """`torch.mps` has no peaks. `torch.accelerator` reads them from the same allocator."""

    kind, api = "mps", torch.mps

    def select(self) -> None:
        """There is only one."""

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def describe(self) -> Hardware:
        title, memory_bytes = torch.backends.mps.get_name(), torch.mps.recommended_max_memory()
        return Hardware("mps:0", title, memory_bytes, self._driver_bytes(), "Metal", None)

    def _take_stats(self) -> Mapping[str, int]:
        stats = torch.accelerator.memory_stats(self.index)
        torch.accelerator.reset_peak_memory_stats(self.index)
        return stats

    def _driver_bytes(self) -> int:
        return torch.mps.driver_allocated_memory()


METERS: dict[str, type[Meter]] = {"cuda": CudaMeter, "xpu": XpuMeter, "mps": MpsMeter, "cpu": CpuMeter}
"""In order of preference."""


# The rest relies on private names of PyTorch. tests/measurement exercises each.


def mark_times_ns(profiler: Any, name: str) -> list[int]:
    """When each `record_function(name)` began, on the clock of the profile's memory events."""
    return sorted(event.start_ns() for event in profiler.profiler.kineto_results.events() if event.name() == name)


@contextmanager
def counting_in_all_threads() -> Iterator[None]:
    """gloo frees tensors in threads that no profiler hears. This flag of c10/core/CPUAllocator.cpp counts those too."""
    library = next(Path(torch.__file__).parent.glob("lib/*c10.[sd]*"))
    flag = ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_report_cpu_memory_usage")
    flag.value = True
    try:
        yield
    finally:
        flag.value = False


def changes_of_total(profiler: Any) -> list[tuple[int, int]]:
    """Nanoseconds, and by how much the allocator's own total has changed since the event before."""
    totals, waiting = [], list(profiler.profiler.kineto_results.experimental_event_tree())
    while waiting:
        event = waiting.pop()
        waiting += event.children
        if event.name == "[memory]":
            totals.append((event.start_time_ns, event.extra_fields.total_allocated, event.extra_fields.alloc_size))
    totals.sort()
    first = [(time_ns, size_bytes) for time_ns, _, size_bytes in totals[:1]]
    return first + [(after[0], after[1] - before[1]) for before, after in pairwise(totals)]


def record_history(backend: Any) -> None:
    """`backend` is `torch.cuda` or `torch.xpu`."""
    backend.memory._record_memory_history("all", stacks="python", max_entries=_SNAPSHOT_EVENTS)


def dump_snapshot(backend: Any, file: str) -> None:
    backend.memory._dump_snapshot(file)
