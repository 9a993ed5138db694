"""The view model: what a report says, as plain text in blocks. Renderers decide only how it looks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from memfit.core.forecast import TimelinePoint, Verdict
from memfit.core.partition import Turn


@dataclass(frozen=True)
class Headline:
    verdict: Verdict
    text: str
    details: tuple[str, ...] = ()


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
    columns: tuple[str, ...]
    """Headings. One that ends in `>` holds figures, which are set flush right and never wrapped."""
    rows: tuple[tuple[Cell, ...], ...]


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
    """What the process holds beside the allocator's segments."""
    limits: tuple[Limit, ...] = ()
    reach_bytes: int = 0
    """The chart is at least this high, so that two can share a scale."""


@dataclass(frozen=True)
class Notes:
    title: str
    items: tuple[str, ...]
    urgent: bool = False


@dataclass(frozen=True)
class Code:
    """Lines to copy, which are never wrapped."""

    title: str
    lines: tuple[str, ...]


Block = Headline | Table | Timeline | Notes | Code


@dataclass(frozen=True)
class Axis:
    label: str
    unit: Literal["bytes", "seconds", "size", "step", "number"]
    """A `size` is a batch or a length, whose values usually double."""


WHOLE_DEVICE, STEP_TIME = Axis("whole device", "bytes"), Axis("step", "seconds")


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    hint: str = ""
    """Shown under the pointer."""
    label: str = ""
    is_unmaterialised: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    points: tuple[Point, ...]
    style: Literal["joined", "apart", "faint", "curve"] = "joined"


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: tuple[Series, ...]
    limits: tuple[Limit, ...] = ()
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
    """What a page has room for, and a terminal has not."""

    blocks: tuple["Section | Chart | Tree", ...]
    subject: str = ""
    """What they are all about, where that is not the whole report."""


Section = Block | OnPage


@dataclass(frozen=True)
class Report:
    title: str
    sections: Sequence[Section]


def for_terminal(view: Iterable[Section]) -> list[Block]:
    return [section for section in view if not isinstance(section, OnPage)]


def notes(title: str, texts: Iterable[str], urgent: bool = False) -> list[Notes]:
    """Each text once, and no block if there is none."""
    items = tuple(dict.fromkeys(texts))
    return [Notes(title, items, urgent)] if items else []
