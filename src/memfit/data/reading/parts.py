"""What the formats have in common."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from memfit.core.job import Task
from memfit.data.reading.notes import Notes
from memfit.data.records import Record


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]


class Table(Protocol):
    """A format that has columns."""

    @property
    def name(self) -> str: ...

    def rows(self, notes: Notes) -> Iterator[Row]: ...

    def class_names(self) -> dict[str, tuple[str, ...]]:
        """For each column of numbered classes that the table has names for."""

    def share_read(self) -> float: ...


class Part(Protocol):
    """A file, a hub data set or a set of class folders: one or more make a source."""

    def kind(self, task: Task | None) -> type[Record]: ...

    def records(self, task: Task, notes: Notes) -> Iterator[Record]: ...

    def label_names(self) -> tuple[str, ...] | None: ...

    def share_read(self) -> float: ...


class EmptyError(Exception):
    """A part holds nothing. Among other parts it is skipped; alone it is bad input."""
