"""The view model: what a report says, as plain text in blocks. Renderers decide only how it looks."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from memfit.core.forecast import TimelinePoint, Verdict
from memfit.core.partition import Turn

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufdd0]")


@dataclass(frozen=True)
class Headline:
    verdict: Verdict
    text: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Share:
    """A cell that is drawn as a bar."""

    fraction: float
    is_gauge: bool = False
    """The fraction is of a capacity, and not of the largest row."""


@dataclass(frozen=True)
class Status:
    """A cell that shows a verdict."""

    verdict: Verdict


Cell = str | Share | Status


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    """Headings. One that ends in `>` holds figures, which are right-aligned and never wrapped."""
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Limit:
    name: str
    size_bytes: int


@dataclass(frozen=True)
class Timeline:
    title: str
    points: tuple[TimelinePoint, ...]
    names_phases: bool = True
    outside_bytes: int = 0
    """What the process holds outside the allocator."""
    limits: Sequence[Limit] = ()
    reach_bytes: int = 0
    """The chart is at least this high, so that two can share a scale."""
    caption: str = "The horizontal axis is the order of allocations, not time. Hover over the chart for figures."


class Notes:
    """A list that has each text once. With none, it is not shown."""

    def __init__(self, title: str, items: Iterable[str | None], urgent: bool = False) -> None:
        self.title, self.items, self.urgent = title, tuple(dict.fromkeys(filter(None, items))), urgent

    def __bool__(self) -> bool:
        return bool(self.items)


@dataclass(frozen=True)
class Code:
    """Lines to copy, which are never wrapped."""

    title: str
    lines: Sequence[str]


Block = Headline | Table | Timeline | Notes | Code


@dataclass(frozen=True)
class Axis:
    label: str
    unit: Literal["bytes", "seconds", "size", "step", "number"]
    """A `size` is a batch size or a sequence length, whose values usually double."""


WHOLE_DEVICE, STEP_TIME = Axis("whole device", "bytes"), Axis("step", "seconds")


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    hint: str = ""
    """Shown under the pointer."""
    label: str = ""
    is_outlined: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    style: Literal["joined", "apart", "faint", "curve"] = "joined"


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    limits: Sequence[Limit] = ()
    caption: str = ""


@dataclass(frozen=True)
class Gantt:
    title: str
    turns: tuple[Turn, ...]
    rank_of_stage: tuple[int, ...]
    caption: str = ""


@dataclass(frozen=True)
class Branch:
    name: str
    size_bytes: int
    note: str = ""
    branches: tuple["Branch", ...] = ()


@dataclass(frozen=True)
class Tree:
    title: str
    root: Branch


Chart = Timeline | Plot | Gantt


@dataclass(frozen=True)
class OnPage:
    """Blocks that only the HTML page shows. Plots, Gantt charts and trees are for the page in any case."""

    blocks: Sequence["Section"]
    subject: str = ""
    """What they are all about, where that is not the whole report."""


Section = Block | Plot | Gantt | Tree | OnPage


@dataclass(frozen=True)
class Report:
    title: str
    sections: Sequence[Section]


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a user's file can never act on a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
