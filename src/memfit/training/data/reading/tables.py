"""The rows of any table, as records."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.job import Task
from memfit.training.data.reading.answers import as_answers, place_answers
from memfit.training.data.reading.cells import CellError, SkippedError, as_text, is_missing, located
from memfit.training.data.reading.chats import (
    as_history,
    as_messages,
    chat_columns,
    holds_messages,
    is_rejected,
    template_arguments,
    weighted,
)
from memfit.training.data.reading.columns import Columns, flatten
from memfit.training.data.reading.labels import as_label, spell_label
from memfit.training.data.reading.layouts import Layout, find_layout
from memfit.training.data.reading.names import FURTHER_INPUT, HISTORY, KNOWN, QUESTION, ROW_NUMBERS, SYSTEM, TEXT, key
from memfit.training.data.reading.notes import Notes, excerpt
from memfit.training.data.reading.parts import EmptyError, Row, Table
from memfit.training.data.reading.pictures import as_image
from memfit.training.data.records import Chat, Labelled, Pair, Picture, Question, Record, Text

_SAMPLE_ROWS = 100
_OPTIONAL_PARTS = ("input", "system", "starts")
_PROMPT_PARTS = (*FURTHER_INPUT, *QUESTION, "instruction", "prompt")
_LAST_ANSWERS = ("completion", "response", "output", "answer")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


class TablePart:
    def __init__(self, table: Table, options: Data, folder: Path) -> None:
        self._table = table
        self._options = options
        self._folder = folder

    def kind(self, task: Task | None) -> type[Record]:
        return find_layout(self._columns, task).kind

    def share_read(self) -> float:
        return self._table.share_read()

    def label_names(self) -> tuple[str, ...] | None:
        if self._class_names:
            for task in ("image-classification", "sequence-classification"):
                with suppress(InputError, EmptyError):
                    return self._class_names.get(find_layout(self._columns, task).columns["label"])
        return None

    def records(self, task: Task, notes: Notes) -> Iterator[Record]:
        layout = find_layout(self._columns, task)
        notes.say(self._table.name, self._describe(layout))
        for row in self._table.rows(notes):
            try:
                yield self._record(layout, _Cells(row, layout, self._columns, notes), task)
            except SkippedError as reason:
                if reason.advice:
                    problem = f"this is a row {reason}: {excerpt(row.cells, 100)}. {reason.advice}"
                    notes.lose(f"Skipped {{}} row(s) {reason}", row.where, problem)
                else:
                    notes.skip(str(reason), row.where)
            except CellError as error:
                raise located(row.where, error) from error

    @cached_property
    def _columns(self) -> Columns:
        rows = list(islice(self._table.rows(Notes()), _SAMPLE_ROWS))
        if not rows:
            raise EmptyError
        return Columns(self._table.name, rows, self._options)

    @cached_property
    def _class_names(self) -> dict[str, tuple[str, ...]]:
        named, is_legacy = self._table.class_names().items(), self._options.legacy_reading
        return {key(column): tuple(spell_label(name, is_legacy) for name in names) for column, names in named}

    def _describe(self, layout: Layout) -> str:
        columns = self._columns
        parts = ", ".join(f"{part} from {columns.listed([column])}" for part, column in layout.columns.items())
        used = [*layout.columns.values()]
        used += chat_columns(columns.examples, used) if layout.kind is Chat else []
        unused = columns.unused(used)
        return f"{parts}.{f' Not used: {columns.listed(unused)}.' if unused else ''}"

    def _record(self, layout: Layout, cells: "_Cells", task: Task) -> Record:
        where = cells.where
        if layout.kind is Text:
            return Text(where, cells.document())
        if layout.kind in (Chat, Pair) and not self._options.legacy_reading:
            cells.check_answer(is_chosen=bool(self._options.text_column and self._options.label_column))
        if layout.kind is Chat or (layout.kind is Pair and task == "causal-lm" and cells.more_of_chat()):
            return cells.chat()
        if layout.kind is Question:
            return cells.question(must_be_spans=task == "question-answering")
        if layout.kind is Pair:
            if more := cells.more_of_chat():
                raise CellError(f"{task} has no place for the {more[0]}. Put it in the source, or rename its column")
            source, target = cells.source(), cells.text("target")
            # A language model reads the two as one text, so the space between them is part of the data.
            return Pair(where, source, target) if task == "causal-lm" else Pair(where, source.strip(), target.strip())
        label = as_label(
            cells.values["label"], self._class_names.get(layout.columns["label"]), self._options.legacy_reading
        )
        if layout.kind is Picture:
            return Picture(where, as_image(cells.values["image"], self._folder), label)
        pair = cells.text("pair").strip() if "pair" in layout.columns else None
        return Labelled(where, cells.text("text").strip(), pair, label)


class _Cells:
    """One row's values, by the part that each plays."""

    def __init__(self, row: Row, layout: Layout, columns: Columns, notes: Notes) -> None:
        self.where = row.where
        self._notes = notes
        cells = {key(name): value for name, value in flatten(row.cells).items()}
        self._cells, self._used, self._is_legacy = cells, set(layout.columns.values()), columns.is_legacy
        if all(
            is_missing(value) for column, value in cells.items() if column not in ROW_NUMBERS or column in self._used
        ):
            raise SkippedError("with nothing in any column", advice=None)
        self.values: dict[str, Any] = {part: cells.get(column) for part, column in layout.columns.items()}
        for column in sorted(cells.keys() - columns.names.keys()):
            if column == "input" and layout.columns.get("source") == "instruction":
                self.values.setdefault("input", cells[column])
            elif column in SYSTEM and layout.kind in (Chat, Pair):
                self.values.setdefault("system", cells[column])
            elif column in KNOWN and not is_missing(cells[column]):
                notes.count(f"Did not use {column!r} in {{}} row(s), since the first {_SAMPLE_ROWS} lack it", row.where)
        for part, column in layout.columns.items():
            is_in_null_object = cells.get(column.partition(".")[0], 0) is None
            if column not in cells and part not in _OPTIONAL_PARTS and not is_in_null_object:
                found = ", ".join(map(repr, islice(row.cells, 20)))
                raise CellError(f"the row has no {columns.listed([column])}, only {found}. Add it, or remove the row")

    def text(self, part: str) -> str:
        text = as_text(self.values.get(part), part, self.where, self._notes)
        if not text and part not in _OPTIONAL_PARTS:
            raise SkippedError(f"with no {'second text' if part == 'pair' else part}")
        return text

    def document(self) -> str:
        """An empty one loses nothing, unless the row has its text in another column."""
        if is_missing(self.values["text"]) and all(is_missing(self._cells.get(column)) for column in TEXT):
            raise SkippedError("with no text", advice=None)
        return self.text("text")

    def more_of_chat(self) -> list[str]:
        return [] if self._is_legacy else chat_columns(self._cells, self._used)

    def check_answer(self, is_chosen: bool) -> None:
        """It must be one to learn, and have all of its prompt, unless flags have chosen the columns."""
        if is_rejected(self._cells, self._used):
            raise SkippedError("whose answer is marked as not to be learned", advice=None)
        if is_chosen:
            return
        for column in (column for column in _MEDIA if self._cells.get(column) and column not in self._used):
            raise CellError(f"memfit trains chats on text only, and this has {column}. Remove or rename that column")
        if not isinstance(self.values.get("source"), str) or holds_messages(self.values["source"]):
            return
        for column in _PROMPT_PARTS:
            value = self._cells.get(column)
            if isinstance(value, str) and column not in self._used and value.strip() not in self.source():
                raise CellError(
                    f"the {column} {excerpt(value)} would be left out of the prompt. Add it with --pair-column "
                    f"{column}, or choose the columns with --text-column and --label-column"
                )

    def source(self) -> str:
        source, further = self.text("source"), self.text("input")
        return f"{source.rstrip()}\n\n{further}" if further else source

    def chat(self) -> Chat:
        if "messages" not in self.values:
            unlearned = {} if self._is_legacy else {"weight": 0}  # A prompt may hold earlier answers.
            messages = [turn | unlearned for turn in self._turns("source", "user")] + self._turns("target", "assistant")
        elif is_missing(self.values["messages"]):
            raise SkippedError("with no messages")
        else:
            messages = as_messages(self.values["messages"], self.where, self._notes)
        more = self.more_of_chat()
        if not self._is_legacy:
            messages = self._whole(messages, more)
        answers = [one for one in messages if one["role"] == "assistant"]
        if not any(one["content"] or one.get("tool_calls") or one.get("function_call") for one in answers):
            raise SkippedError("with no answer from the assistant")
        if not self._is_legacy and all(one.get("weight") == 0 for one in answers):
            raise SkippedError("whose answer is marked as not to be learned", advice=None)
        if any(one["role"] == "user" and not one["content"] for one in messages):
            raise SkippedError("with an empty message from the user")
        if (system := self.text("system")) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system and system.strip() not in messages[0]["content"] and not self._is_legacy:
            raise SkippedError("with two different system prompts", "Keep either the column or the message")
        return Chat(self.where, messages, template_arguments(self._cells, more))

    def _whole(self, messages: list[dict[str, Any]], more: list[str]) -> list[dict[str, Any]]:
        """With the turns that other columns hold."""
        if systems := [column for column in more if column in SYSTEM]:
            self.values["system"] = self.values.get("system") or self._cells[systems[0]]
        first = int(bool(messages) and messages[0]["role"] == "system")
        for column in (column for column in more if column in HISTORY):
            messages[first:first] = as_history(self._cells[column], self.where, self._notes)
        last = next((column for column in _LAST_ANSWERS if not is_missing(self._cells.get(column))), None)
        if last and messages and messages[-1]["role"] == "user":
            self.values["target"] = self._cells[last]
            messages += self._turns("target", "assistant")
        return [weighted(message) for message in messages]

    def question(self, must_be_spans: bool) -> Question:
        question, context = self.text("question").strip(), self.text("context")
        is_impossible = spell_label(self._cells.get("isimpossible")) in ("true", "1")
        if is_missing(self.values["answers"]) and not (is_impossible or self._is_legacy):
            raise SkippedError("with a blank answer", "Give the answer, or [] if the context holds none")
        answers = as_answers(self.values["answers"], self.values.get("starts"), self.where, self._notes)
        indent = len(context) - len(context.lstrip())
        answers = [(None if start is None else max(0, start - indent), text) for start, text in answers]
        placed = place_answers(answers, context.strip(), must_be_spans, self.where, self._notes)
        return Question(self.where, question, context.strip(), placed)

    def _turns(self, part: str, role: str) -> list[dict[str, Any]]:
        if isinstance(self.values[part], list) or holds_messages(self.values[part]):
            return as_messages(self.values[part], self.where, self._notes)
        return [{"role": role, "content": self.source() if part == "source" else self.text(part)}]
