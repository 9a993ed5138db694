"""A pass over the parts of a source, whatever they are."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.job import Task
from memfit.data.reading.labels import settle_spellings
from memfit.data.reading.notes import Notes
from memfit.data.reading.parts import EmptyError, Part
from memfit.data.reading.splits import Role
from memfit.data.records import Chat, Labelled, Pair, Picture, Question, Record, Text

_KINDS: dict[type[Record], tuple[str, Task]] = {
    Text: ("texts", "causal-lm"),
    Chat: ("chats", "causal-lm"),
    Pair: ("sources and targets", "seq2seq"),
    Labelled: ("labelled texts", "sequence-classification"),
    Question: ("questions", "seq2seq"),
    Picture: ("images", "image-classification"),
}


class Source(ABC):
    def __init__(self, name: str, options: Data) -> None:
        self.name = name
        self.path: Path | None = None
        """The file, where the source is a single one that is not compressed."""
        self.files: list[Path] = []
        """Those whose examples it reads."""
        self._options = options
        self._held_out: Role | None = None
        self._notes = Notes()
        self._done = 0
        self._current: tuple[Part, int] | None = None

    def kind(self, task: Task | None) -> type[Record]:
        """What `records` yields for a task, or what the data looks like by itself."""
        for _, part, _ in self._parts(task, Notes()):
            with suppress(EmptyError):
                return part.kind(task)
        raise self._empty()

    def records(self, task: Task) -> Iterator[Record]:
        kind = self.kind(task)
        self._notes = Notes(self._options.refuses_unusable)
        records = self._pass(task, kind, self._notes)
        if kind in (Labelled, Picture) and not self.label_names:
            return settle_spellings(records, self._notes, self._options.legacy_reading)
        return records

    def _pass(self, task: Task, kind: type[Record], notes: Notes) -> Iterator[Record]:
        is_empty, self._done = True, 0
        for name, part, size in self._parts(task, notes):
            self._current = part, size
            try:
                if (other := part.kind(task)) is not kind:
                    raise InputError(
                        f"{name} holds {_KINDS[other][0]}, but the files before it hold {_KINDS[kind][0]}. "
                        "Keep one kind in the folder."
                    )
                for record in part.records(task, notes):
                    is_empty = False
                    yield record
            except EmptyError:
                notes.count("Skipped {} empty file(s)", name)
            self._done, self._current = self._done + size, None
        self._done = self._size
        if is_empty:
            raise InputError(f"{self.name} has no example that can be used. {' '.join(notes.counted())}".strip())

    @property
    def notes(self) -> list[str]:
        """What the latest pass inferred and skipped."""
        return self._notes.sentences()

    def progress(self) -> tuple[int, int | None]:
        """In bytes as stored, or in rows of a hub data set."""
        within = round(self._current[0].share_read() * self._current[1]) if self._current else 0
        return self._done + within, self._size

    def signature(self) -> str:
        """Changes with the content and with the flags that say how to read it, and not with where it lies."""
        options = self._options
        flags = (options.encoding, options.text_column, options.pair_column, options.label_column, options.line_by_line)
        digest = hashlib.sha256(repr(flags).encode())
        for part in self._digests():
            digest.update(part)
        return digest.hexdigest()

    @cached_property
    def label_names(self) -> tuple[str, ...] | None:
        """Where the source itself names or orders its classes. Its records' labels are then among these."""
        with suppress(InputError):  # Whatever is wrong is said by the pass, and reading raw bytes needs no labels.
            for _, part, _ in self._parts("sequence-classification", Notes()):
                return part.label_names()
        return None

    @property
    def has_only_test_split(self) -> bool:
        return self._held_out == "test"

    @cached_property
    def has_evaluation_split(self) -> bool:
        """A validation split. Its loss picks the best checkpoint, which a test split must never do."""
        if not (self.has_only_test_split and self._options.legacy_reading):
            return self._held_out == "validation"
        try:
            task = _KINDS[kind := self.kind(None)][1]
        except InputError:
            return True
        try:
            evaluation = self._evaluation()
            return evaluation.kind(None) is kind and next(evaluation.records(task), None) is not None
        except InputError:
            return False

    def _evaluation(self) -> "Source":
        return self

    def _empty(self) -> InputError:
        return InputError(f"{self.name} is empty: it has no text, and no rows under a header. Give data to train on.")

    @property
    @abstractmethod
    def _size(self) -> int: ...

    @abstractmethod
    def _parts(self, task: Task | None, notes: Notes) -> Iterator[tuple[str, Part, int]]:
        """Each one's name, reader and share of the size."""

    @abstractmethod
    def _digests(self) -> Iterator[bytes]: ...
