"""Writes down each allocation and release, and what it was for, as a Trace."""

import contextlib
import functools
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from memfit.core.device import Kernel
from memfit.core.trace import Allocation, Kind, Phase, Section, Site, Trace
from memfit.simulator import internals
from memfit.simulator.card import LiveCard

_FIRST_TIMED_STEP = 2  # The first also makes the optimizer's state, and is never the last.
_one_thread = threading.RLock()  # A script may move batches to the card in a thread of its own.


class Refusal(NamedTuple):
    """A request that the card could not serve, and how many events of its step came before it."""

    request: Allocation
    position: int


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
        self.stream = 0
        self.card: LiveCard | None = None
        """With one, requests are served as they come, and can fail."""
        self.refusals: list[Refusal] = []
        self.kernels: list[Kernel] | None = None
        """Those of the section under way. None until one is marked, so that untimed work costs nothing."""
        self._marks: list[_Mark] = []
        self._steps: list[list[int]] = [[]]
        self._made_in_forward: set[int] = set()
        self._cache_emptied_before: set[int] = set()
        self._synchronized_before: set[int] = set()

    @property
    def position(self) -> int:
        """The number of events so far in this step."""
        return len(self._steps[-1])

    def allocate(self, size_bytes: int, shape: tuple[int, ...] = (), dtype: str = "") -> int:
        request = Allocation(size_bytes, "temporaries", self.sites.current(), shape, dtype, self.stream)
        with _one_thread:
            index = len(self.allocations)
            if self.card:
                self._serve(self.card, index, request)
            self.allocations.append(request)
            self._steps[-1].append(index)
        if dtype and self.sites.modules:
            self._made_in_forward.add(index)
        return index

    def _serve(self, card: LiveCard, index: int, request: Allocation) -> None:
        try:
            card.allocate(index, request.size_bytes, request.stream)
        except torch.OutOfMemoryError:
            self.refusals.append(Refusal(request, self.position))
            self._cache_emptied_before.add(index)  # The allocator did that before it gave up.
            raise

    def release(self, index: int) -> None:
        self._steps[-1].append(~index)
        self._made_in_forward.discard(index)
        if self.card:
            self.card.release(index)

    def empty_cache(self) -> None:
        self._cache_emptied_before.add(len(self.allocations))
        if self.card:
            self.card.allocator.empty_cache()

    def synchronize(self) -> None:
        self._synchronized_before.add(len(self.allocations))
        if self.card:
            self.card.allocator.synchronize()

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
        self._marks, self.kernels = [], None
        self.synchronize()

    def mark(self, place: str = "") -> None:
        """Begin a section, in the present phase."""
        if self.sites.step < _FIRST_TIMED_STEP:
            return
        phase, last = self.sites.phase, self._marks[-1] if self._marks else None
        micro_batch = last.micro_batch + ((last.phase, phase) == ("backward", "forward")) if last else 0
        if last and (last.micro_batch, last.phase, last.place) == (micro_batch, phase, place):
            return
        self.kernels = []
        self._marks.append(_Mark(micro_batch, phase, place, self.position, self.kernels))

    def trace(self) -> Trace:
        emptied, synchronized = frozenset(self._cache_emptied_before), frozenset(self._synchronized_before)
        steps = tuple(map(tuple, self._steps))
        ends = [*(mark.position for mark in self._marks[1:]), self.position]
        sections = tuple(
            Section(mark.micro_batch, mark.phase, mark.place, steps[-1][mark.position : end], tuple(mark.kernels))
            for mark, end in zip(self._marks, ends, strict=False)
        )
        return Trace(tuple(self.allocations), steps, emptied, synchronized, sections=sections)

    @contextmanager
    def following(self, names: Mapping[torch.nn.Module, str]) -> Iterator[None]:
        """Credit allocations to modules. What outlives a forward pass, or a recomputation, is an activation."""
        stack = self.sites.modules

        def enter(module: torch.nn.Module, _: Any) -> None:
            stack.append(names.get(module, stack[-1] if stack else ""))

        def leave(*_: Any) -> None:
            del stack[-1:]  # It is empty if an earlier hook raised.
            while not stack and self._made_in_forward:
                if self.allocations[index := self._made_in_forward.pop()].kind != "weights":  # FSDP gathered it.
                    self.label(index, "activations")

        hooks = torch.nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True):
            yield


# JOINED: Where the running op was called from: step, phase, module and source line.

_TORCH = Path(torch.__file__).parent
_MEMFIT = Path(__file__).parents[1]
_PLUMBING = (
    _TORCH,
    *(_MEMFIT / package for package in ("core", "simulator", "estimation", "process", "scripts", "pipeline")),
)
# Every op passes through a dispatch mode, and much of the plumbing through a context manager.
_PASSED_THROUGH = _MEMFIT / "savers" / "selective.py", _MEMFIT / "models" / "parts.py", Path(contextlib.__file__)
# A reader wants to see these of PyTorch's lines, since no model's line is above them.
_WORTH_NAMING = (_TORCH / "optim", _TORCH / "nn" / "utils", _TORCH / "amp")
_LIBRARIES = (_MEMFIT, Path(sysconfig.get_path("stdlib")))
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "transformers_modules"}


class SiteTracker:
    """Backward has no Python frames, so an autograd node is traced to the line that made it, by its number."""

    def __init__(self) -> None:
        self.step = 0
        self.phase: Phase = "load"
        self.modules: list[str] = []
        self.finds_script_lines = False
        self._origins: dict[int, tuple[str, str, str]] = {}

    def current(self) -> Site:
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
    path = Path(file_name)
    is_installed = any(folder in path.parents for folder in _LIBRARIES) or not _LIBRARY_FOLDERS.isdisjoint(path.parts)
    return not is_installed and not file_name.startswith("<")


@functools.cache
def _is_worth_naming(file_name: str) -> bool:
    if Path(file_name) in _PASSED_THROUGH:
        return False
    parents = Path(file_name).parents
    return not any(folder in parents for folder in _PLUMBING) or any(folder in parents for folder in _WORTH_NAMING)


def reading_frame() -> FrameType:
    """The innermost that is neither PyTorch's nor memfit's."""
    frame = sys._getframe(1)
    while frame.f_back and not {_TORCH, _MEMFIT}.isdisjoint(Path(frame.f_code.co_filename).parents):
        frame = frame.f_back
    return frame


def _innermost_line(is_wanted: Callable[[str], bool]) -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if is_wanted(code.co_filename):
            file_name = code.co_filename.replace("\\", "/").rpartition("/")[2]
            return sys.intern(f"{file_name}:{frame.f_lineno} in {code.co_name}")
        frame = frame.f_back
    return ""
