"""Write down each allocation and release as a Trace, with the step, phase, module and source line that made it."""

import bisect
import contextlib
import functools
import itertools
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from memfit.core.device import Kernel
from memfit.core.trace import Allocation, Kind, Phase, Section, Site, Trace
from memfit.simulator import internals
from memfit.simulator.card import LiveCard

_FIRST_TIMED_STEP = 2  # The first also makes the optimizer's state, and is never the last.
_one_thread = threading.RLock()  # A script may move batches to the card in a thread of its own.

# Prefixes, since thousands of files are asked about and pathlib is slow.
_TORCH, _MEMFIT = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
NAMED_FOLDERS = (
    *(f"{_TORCH}{folder}{os.sep}" for folder in ("optim", f"nn{os.sep}utils", "amp")),
    *(f"{_MEMFIT}{folder}{os.sep}" for folder in ("savers", "training", "tasks", "parallel")),
)
"""The lines of PyTorch and memfit only pass a model's ops on, except these, which do work of their own."""
_NOT_THE_USERS = _MEMFIT, sysconfig.get_path("stdlib") + os.sep, "<"
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "transformers_modules"}


class FailedRequest(NamedTuple):
    """A request that the card could not serve, and how many events of its step came before it."""

    request: Allocation
    position: int


@dataclass(eq=False)
class Diversion:
    """Sends allocations to a private pool: those of one thread or, for a capture, of all."""

    pool: int
    thread: str | None
    keeps_cache: bool
    """A full card does not empty its cache and retry."""


@dataclass(eq=False)
class Capture(Diversion):
    """The work of a CUDA graph, which is done only when it is replayed."""

    kernels: list[Kernel] = field(default_factory=list)
    callbacks: list[tuple[int, Callable[[], None]]] = field(default_factory=list)
    """Each follows that many kernels."""


class _Thread(threading.local):
    gpu = 0
    """Its current device."""
    name = "main"


class _Mark(NamedTuple):
    micro_batch: int
    phase: Phase
    place: str
    position: int
    kernels: list[Kernel]


class Recorder:
    def __init__(self) -> None:
        self.sites = SiteTracker()
        self.allocations: list[Allocation] = []
        self.thread = _Thread()
        self.gpus = {0}
        """The first, and each that has been selected or given a tensor."""
        self.streams: dict[int, int] = {}
        """The current one of each GPU, if it has ever been set."""
        self.beside: set[int] = set()
        """GPUs that compute while another does, so that only launching their kernels takes time."""
        self.card: LiveCard | None = None
        """With one, requests are served as they come, and can fail."""
        self.oom_errors: list[FailedRequest] = []
        self.diversions: list[Diversion] = []
        self.capture: Capture | None = None
        """The one under way, which is also among the diversions."""
        self.graph_kernels = 0
        """In the CUDA graphs that are alive."""
        self.kernels: list[Kernel] | None = None
        """Those of the capture or section under way. None until one is marked, so that untimed work costs nothing."""
        self._workspaces: dict[tuple[str, int, int], list[int]] = {}
        self._pools_released_before: dict[int, tuple[int, ...]] = {}
        self.is_timing = True
        self._marks: list[_Mark] = []
        self._steps: list[list[int]] = [[]]
        self._held: dict[int, None] = {}
        self._cache_emptied_before: set[tuple[int, int]] = set()  # A GPU, and the number of the next allocation.
        self._synchronized_before: set[tuple[int, int]] = set()

    @property
    def stream(self) -> int:
        return self.streams.get(self.thread.gpu, 0)

    @property
    def position(self) -> int:
        """The number of events so far in this step."""
        return len(self._steps[-1])

    @property
    def is_capturing(self) -> bool:
        """Any stream but the default one is taken to have joined the capture."""
        return self.capture is not None and self.stream != 0

    def allocate(self, size_bytes: int, shape: tuple[int, ...] = (), dtype: str = "", gpu: int | None = None) -> int:
        gpu, site = self.thread.gpu if gpu is None else gpu, self.sites.current()
        request = Allocation(size_bytes, "temporaries", site, shape, dtype, self.streams.get(gpu, 0), gpu=gpu)
        for each in reversed(self.diversions):
            if self.is_capturing if each is self.capture else each.thread == current_thread():
                return self._add(request._replace(pool=each.pool, is_captured=each.keeps_cache or self.is_capturing))
        return self._add(request)

    def restore(self, earlier: int) -> int:
        """Take the block of an allocation in a private pool again."""
        return self._add(self.allocations[earlier]._replace(site=self.sites.current(), restores=earlier))

    def _add(self, request: Allocation) -> int:
        with _one_thread:
            index = len(self.allocations)
            if self.card:
                self._serve(self.card, index, request)
            self.allocations.append(request)
            self._steps[-1].append(index)
            self._held[index] = None
        return index

    def _serve(self, card: LiveCard, index: int, request: Allocation) -> None:
        try:
            card.allocate(index, request)
        except torch.OutOfMemoryError:
            self.oom_errors.append(FailedRequest(request, self.position))
            if not request.is_captured:
                self._cache_emptied_before.add((request.gpu, index))  # The allocator did that before it gave up.
            raise

    def release(self, index: int) -> None:
        self._steps[-1].append(~index)
        self._held.pop(index, None)
        if self.card:
            self.card.release(index)

    def held_since(self, first: int) -> list[int]:
        """The allocations from the given one on that are still in use."""
        held = reversed(list(self._held))  # A copy, since a tensor can die in any thread.
        return list(itertools.takewhile(lambda index: index >= first, held))

    def take_workspace(self, sizes_bytes: Iterable[int]) -> None:
        """cuBLAS keeps one for each thread, stream and GPU: aten/src/ATen/cuda/CublasHandlePool.cpp, 2.13."""
        if (key := (current_thread(self.thread.name), self.stream, self.thread.gpu)) not in self._workspaces:
            self._workspaces[key] = [self.allocate(size_bytes) for size_bytes in sizes_bytes]
            for index in self._workspaces[key]:
                self.label(index, "temporaries", "(cuBLAS workspace)")

    def release_workspaces(self, stream: int | None = None) -> None:
        for key in [key for key in self._workspaces if stream in (None, key[1])]:
            for index in self._workspaces.pop(key):
                self.release(index)

    def release_pool(self, pool: int) -> None:
        index = len(self.allocations)
        self._pools_released_before[index] = (*self._pools_released_before.get(index, ()), pool)
        if self.card:
            self.card.release_pool(pool)

    def on_replay(self, callback: Callable[[], None]) -> None:
        """If a CUDA graph is being captured, each replay calls that at this point of its work."""
        if self.capture:
            self.capture.callbacks.append((len(self.capture.kernels), callback))

    def empty_cache(self) -> None:
        if self.is_capturing:
            return
        for gpu in list(self.gpus):
            self._cache_emptied_before.add((gpu, len(self.allocations)))
            if self.card:
                self.card.allocator_of(gpu).empty_cache()

    def refuse_in_capture(self) -> None:
        """For whatever makes the host wait for the GPU."""
        if self.is_capturing:
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")

    def synchronize(self, *gpus: int) -> None:
        """Wait for these, or for the current one."""
        self.refuse_in_capture()
        for gpu in gpus or (self.thread.gpu,):
            self._synchronized_before.add((gpu, len(self.allocations)))
            if self.card:
                self.card.allocator_of(gpu).synchronize()

    def record_stream(self, index: int, stream: int) -> None:
        allocation = self.allocations[index]
        self.allocations[index] = allocation._replace(used_on=(*allocation.used_on, stream))
        if self.card:
            self.card.record_stream(index, stream)

    def label(self, index: int, kind: Kind, module: str | None = None) -> None:
        allocation = self.allocations[index]
        site = allocation.site if module is None else allocation.site._replace(module=module)
        self.allocations[index] = allocation._replace(kind=kind, site=site)

    def begin_step(self) -> None:
        self.sites.step += 1
        self._steps.append([])
        self._marks, self.kernels = [], self.capture.kernels if self.capture else None
        if not self.is_capturing:
            self.synchronize(*self.gpus)

    def mark(self, place: str = "") -> None:
        """Begin a section, in the present phase."""
        if self.sites.step < _FIRST_TIMED_STEP or not self.is_timing or self.capture:
            return
        phase, last = self.sites.phase, self._marks[-1] if self._marks else None
        micro_batch = last.micro_batch + ((last.phase, phase) == ("backward", "forward")) if last else 0
        if last and (last.micro_batch, last.phase, last.place) == (micro_batch, phase, place):
            return
        self.kernels = []
        self._marks.append(_Mark(micro_batch, phase, place, self.position, self.kernels))

    def stop_timing(self) -> None:
        self.is_timing, self.kernels = False, self.capture.kernels if self.capture else None

    def sections(self) -> tuple[Section, ...]:
        """Those of the present step."""
        events, ends = self._steps[-1], [*(mark.position for mark in self._marks[1:]), self.position]
        return tuple(
            Section(mark.micro_batch, mark.phase, mark.place, tuple(events[mark.position : end]), tuple(mark.kernels))
            for mark, end in zip(self._marks, ends, strict=False)
        )

    def trace(self) -> Trace:
        emptied, synchronized = map(self._next_allocations, (self._cache_emptied_before, self._synchronized_before))
        steps, released = tuple(map(tuple, self._steps)), dict(self._pools_released_before)
        allocations, sections = tuple(self.allocations), self.sections()
        return Trace(allocations, steps, emptied, synchronized, sections=sections, pools_released_before=released)

    def _next_allocations(self, moments: set[tuple[int, int]]) -> frozenset[int]:
        """For each, the first that its GPU serves from then on."""
        if len(self.gpus) == 1:
            return frozenset(index for _, index in list(moments))
        served = {gpu: [at for at, each in enumerate(self.allocations) if each.gpu == gpu] for gpu in list(self.gpus)}
        places = ((served.get(gpu, []), index) for gpu, index in list(moments))
        return frozenset(own[at] for own, index in places if (at := bisect.bisect_left(own, index)) < len(own))


def current_thread(name: str = "main") -> str:
    """On a GPU, backward has a thread of its own."""
    return name if internals.running_node_number() is None else "autograd"


class SiteTracker:
    """Backward has no Python frames, so an autograd node is traced to the line that made it, by its number."""

    def __init__(self) -> None:
        self.step = 0
        self.phase: Phase = "load"
        self.modules: list[str] = []
        self.finds_script_lines = False
        self.compiled: tuple[str, str, str] | None = None
        """The module and lines that the running part of a compiled graph was made from."""
        self._origins: dict[int, tuple[str, str, str]] = {}

    def current(self) -> Site:
        if self.compiled:
            return Site(self.step, self.phase, *self.compiled)
        node = None if self.modules else internals.running_node_number()
        if node is not None:
            return Site(self.step, self.phase, *self._origins.get(node, ("", "", "")))
        origin = (
            self.modules[-1] if self.modules else "",
            _innermost_line(_is_worth_naming),
            _innermost_line(is_users_own) if self.finds_script_lines else "",
        )
        self._origins.setdefault(internals.next_node_number() - 1, origin)
        return Site(self.step, self.phase, *origin)

    def note_view(self) -> None:
        """A view allocates nothing, but its backward may."""
        if self.phase == "forward" and internals.next_node_number() - 1 not in self._origins:
            self.current()


@functools.cache
def is_users_own(file_name: str) -> bool:
    return not file_name.startswith(_NOT_THE_USERS) and _LIBRARY_FOLDERS.isdisjoint(file_name.split(os.sep))  # noqa: PTH206


@functools.cache
def _is_worth_naming(file_name: str) -> bool:
    return file_name.startswith(NAMED_FOLDERS) or not file_name.startswith((_TORCH, _MEMFIT, contextlib.__file__))


def reading_frame() -> FrameType:
    """The innermost that is neither PyTorch's nor memfit's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _MEMFIT)):
        frame = frame.f_back
    return frame


def _innermost_line(is_wanted: Callable[[str], bool]) -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if is_wanted(code.co_filename) and code.co_name != "__torch_dispatch__":  # A mode sees every op.
            file_name = code.co_filename.replace("\\", "/").rpartition("/")[2]
            return sys.intern(f"{file_name}:{frame.f_lineno} in {code.co_name}")
        frame = frame.f_back
    return ""
