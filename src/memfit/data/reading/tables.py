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
from memfit.data.reading.answers import as_answers, place_answers
from memfit.data.reading.cells import CellError, SkippedError, as_structure, as_text, is_missing, located
from memfit.data.reading.chats import (
    ROW_MARKS,
    as_history,
    as_messages,
    chat_columns,
    holds_messages,
    is_rejected,
    template_arguments,
    weighted,
)
from memfit.data.reading.columns import Columns, flatten
from memfit.data.reading.labels import DECIMAL, as_label, spell_label
from memfit.data.reading.layouts import Layout, find_layout
from memfit.data.reading.names import (
    ANY_SYSTEM,
    FURTHER_INPUT,
    HISTORY,
    KNOWN,
    QUESTION,
    ROW_NUMBERS,
    SPLIT,
    SYSTEM,
    TEXT,
    key,
)
from memfit.data.reading.notes import Notes, excerpt
from memfit.data.reading.parts import EmptyError, Row, Table
from memfit.data.reading.pictures import as_image
from memfit.data.reading.splits import exact_role
from memfit.data.records import Chat, Labelled, Pair, Picture, Question, Record, Text

_SAMPLE_ROWS = 100
_OPTIONAL_PARTS = ("input", "system", "starts")
_PROMPT_PARTS = (*FURTHER_INPUT, *QUESTION, "instruction", "prompt")
_LAST_ANSWERS = ("completion", "response", "output", "answer")
_CHOICES = ("choices", "choices.text", "options")
_DOUBTFUL_MARKS = ("weight", "sample_weight", "train", "correct", "is_correct")
_NO = ("false", "0")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


class TablePart:
    def __init__(self, table: Table, options: Data, folder: Path) -> None:
        self._table = table
        self._options = options
        self._folder = folder
        self._has_fractions: dict[str, bool] = {}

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
        used, splits = set(layout.columns.values()), set[tuple[str, bool]]()
        for row in self._table.rows(notes):
            try:
                cells = _Cells(row, layout, self._columns, notes, used)
                if not self._options.legacy_reading:
                    cells.check_split(splits)
                yield self._record(layout, cells, task)
            except SkippedError as reason:
                if reason.advice:
                    problem = f"this is a row {reason}: {excerpt(row.cells, 100)}. {reason.advice}"
                    notes.lose(f"Skipped {{}} row(s) {reason}", row.where, problem)
                else:
                    notes.skip(str(reason), row.where)
            except CellError as error:
                raise located(row.where, error) from error
        notes.say(self._table.name, self._describe(layout, used))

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

    def _label(self, value: Any, column: str) -> str:
        label = as_label(value, self._class_names.get(column), self._options.legacy_reading)
        if self._options.legacy_reading or not (isinstance(value, str) and DECIMAL.fullmatch(value.strip())):
            return label
        if "." not in label and column not in self._has_fractions:
            cells = (
                {key(name): cell for name, cell in flatten(row.cells).items()} for row in self._table.rows(Notes())
            )
            self._has_fractions[column] = any(DECIMAL.fullmatch(spell_label(row.get(column))) for row in cells)
        return value.strip() if self._has_fractions.get(column) else label  # Beside 401.9, 250.0 is not 250.00.

    def _describe(self, layout: Layout, used: set[str]) -> str:
        columns = self._columns
        parts = ", ".join(f"{part} from {columns.listed([column])}" for part, column in layout.columns.items())
        unused = columns.unused(used)
        return f"{parts}.{f' Not used: {columns.listed(unused)}.' if unused else ''}"

    def _record(self, layout: Layout, cells: "_Cells", task: Task) -> Record:
        where = cells.where
        if not self._options.legacy_reading:
            if layout.kind in (Chat, Pair):
                cells.check_answer(is_chosen=bool(self._options.text_column and self._options.label_column))
            cells.check_marks()
        if layout.kind is Text:
            return Text(where, cells.document())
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
        label = self._label(cells.values["label"], layout.columns["label"])
        if layout.kind is Picture:
            return Picture(where, as_image(cells.values["image"], self._folder), label)
        pair = cells.text("pair").strip() if "pair" in layout.columns else None
        return Labelled(where, cells.text("text").strip(), pair, label)


class _Cells:
    """One row's values, by the part that each plays."""

    def __init__(self, row: Row, layout: Layout, columns: Columns, notes: Notes, ever_used: set[str]) -> None:
        self.where = row.where
        self._ever_used = ever_used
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

    def check_split(self, seen: set[tuple[str, bool]]) -> None:
        """`seen` has each column that names a split, and whether it has named the training split or another."""
        for column in SPLIT:
            if column not in self._used and (role := exact_role(str(self._cells.get(column)).strip())):
                seen.add((column, role == "train"))
                if (column, role != "train") in seen:
                    raise CellError(
                        f"by its column {column!r}, the table holds both training and held-out rows. Save each split "
                        "as a file, such as train.csv and test.csv, or rename the column to use them all"
                    )

    def check_marks(self) -> None:
        """These may say that a row is bad, or only describe it."""
        for name in _DOUBTFUL_MARKS:
            if key(name) in self._cells.keys() - self._used and spell_label(self._cells[key(name)]) in _NO:
                raise SkippedError(f"whose {name} is false or 0", "To use such rows, rename that column")

    def check_answer(self, is_chosen: bool) -> None:
        """It must be one to learn, and have all of its prompt, unless flags have chosen the columns."""
        if is_rejected(self._cells, self._used):
            self._ever_used.update(one for one in ROW_MARKS if spell_label(self._cells.get(one)) in _NO)
            raise SkippedError("whose answer is marked as not to be learned", advice=None)
        if is_chosen:
            return
        for column in (column for column in _MEDIA if self._cells.get(column) and column not in self._used):
            raise CellError(f"memfit trains chats on text only, and this has {column}. Remove or rename that column")
        is_plain = isinstance(self.values.get("source"), str) and not holds_messages(self.values["source"])
        for column in (*_PROMPT_PARTS, *_CHOICES) if is_plain else ("context",):
            value = as_structure(self._cells.get(column)) if column in _CHOICES else self._cells.get(column)
            if column in self._used or not isinstance(value, list if column in _CHOICES else str):
                continue
            if is_plain:
                prompt = self.source()
            else:
                turns = as_structure(self.values.get("messages", self.values.get("source")))
                prompt = "".join(turn["content"] for turn in as_messages(turns or [], self.where, Notes()))
            if any(str(part).strip() not in prompt for part in (value if isinstance(value, list) else [value])):
                can_add = is_plain and isinstance(value, str) and "input" not in self.values
                raise CellError(
                    f"the {column} {excerpt(value)} would be left out of the prompt. "
                    f"{f'Add it with --pair-column {column}' if can_add else 'Write it into the prompt'}, or rename "
                    "its column to leave it out"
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
        self._ever_used.update(more)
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
        if systems := [column for column in more if column in ANY_SYSTEM]:
            self.values["system"] = self.values.get("system") or self._cells[systems[0]]
        first = int(bool(messages) and messages[0]["role"] == "system")
        for column in (column for column in more if column in HISTORY):
            messages[first:first] = as_history(self._cells[column], self.where, self._notes)
        last = next((column for column in _LAST_ANSWERS if not is_missing(self._cells.get(column))), None)
        if last and messages and messages[-1]["role"] == "user":
            self.values["target"] = self._cells[last]
            self._ever_used.add(last)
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
