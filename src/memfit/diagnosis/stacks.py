"""What a stack tells: the phase, what was being made, and some of the run's settings. The rules are `stacks.toml`."""

import functools
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NamedTuple

from memfit.core.diagnosis import Cause, Confidence, Stage


class Frame(NamedTuple):
    path: str
    line: int
    function: str
    source: str = ""
    above: str = ""
    """The line of code before `source`, which IPython and rich print."""

    @property
    def file(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def text(self) -> str:
        return f"{self.path}::{self.function}::{self.source}".lower()

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' * bool(self.line)} in {self.function}" if self.path else self.source


@dataclass(frozen=True)
class Site:
    causes: list[Cause]
    says: str
    confidence: Confidence = "high"
    frame: str = ""
    last: str = ""
    phases: list[Stage] = field(default_factory=list)
    by_size: bool = False
    outside_allocator: bool = False
    remedy: str = ""
    is_only_remedy: bool = False
    """The cause's usual ones do not apply here."""


def phase_of(frames: Sequence[Frame]) -> Stage:
    table = rows("stacks.toml")
    for row in table["enclosing"]:
        if _shows(row["frame"], frames):
            return row["phase"]
    phases = (row["phase"] for frame in reversed(frames) for row in table["innermost"] if _shows(row["frame"], [frame]))
    phase: Stage = next(phases, "unknown")
    return "backward" if phase in ("forward", "loss") and "backward" in phases else phase  # It is being recomputed.


def asking(frames: Sequence[Frame]) -> Sequence[Frame]:
    """The frame that asked for the memory, and the plumbing under it."""
    plumbing = rows("stacks.toml")["plumbing"]
    own = (at for at in reversed(range(len(frames))) if not _shows(plumbing, [frames[at]]))
    return frames[next(own, max(len(frames) - 1, 0)) :]


def site_of(frames: Sequence[Frame], phase: Stage, is_outside_allocator: bool = False) -> Site | None:
    last = asking(frames)
    for site in (Site(**row) for row in rows("stacks.toml")["site"]):
        applies = phase in (site.phases or [phase]) and (is_outside_allocator or not site.outside_allocator)
        if applies and (_shows(site.frame, frames) or _shows(site.last, last)):
            return site
    return None


def traits_of(frames: Sequence[Frame]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for row in rows("stacks.toml")["trait"]:
        is_above = "above" in row and any(re.search(row["above"], frame.above) for frame in frames)
        settings |= row["settings"] if is_above or _shows(row["frame"], frames) else {}
    # A checkpointed block is always called through torch/utils/checkpoint.py.
    if sum(frame.file.startswith("modeling_") and frame.function.endswith("forward") for frame in frames) > 1:
        settings.setdefault("checkpointing", False)
    return settings


def _shows(pattern: str, frames: Sequence[Frame]) -> bool:
    search = re.compile(pattern).search
    return bool(pattern) and any(search(frame.text) for frame in frames)


# JOINED: The package's tables, which are TOML files beside the code that reads them.


@functools.cache
def rows(file: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(file).read_text(encoding="utf-8"))
