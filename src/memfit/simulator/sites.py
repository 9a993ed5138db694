"""Where the running op was called from: step, phase, module and source line."""

import contextlib
import functools
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch

from memfit.core.trace import Phase, Site
from memfit.simulator import internals

_TORCH = Path(torch.__file__).parent
_MEMFIT = Path(__file__).parents[1]
_PLUMBING = (
    _TORCH,
    *(_MEMFIT / package for package in ("simulator", "profiling", "integrations", "parallel/pipeline")),
)
# Every op passes through a dispatch mode, and much of the plumbing through a context manager.
_PASSED_THROUGH = _MEMFIT / "savers" / "selective.py", Path(contextlib.__file__)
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
