"""For each task's data format: which columns it needs, and how their rows are read and tokenized."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from memfit.core.errors import InputError
from memfit.data import columns as names
from memfit.data.chat_templates import encode_chats
from memfit.data.chats import (
    FURTHER_INPUT,
    chat_columns,
    check_answer,
    holds_messages,
    read_chat,
    read_pair,
    read_prompt,
)
from memfit.data.columns import Cells, Columns, Layout, key, spell
from memfit.data.folders import exact_split
from memfit.data.images import encode_images, holds_image, read_labelled_image
from memfit.data.labels import encode_labelled_texts, read_labelled_text
from memfit.data.questions import encode_pairs, encode_questions, read_question
from memfit.data.records import (
    Chat,
    LabelledImage,
    LabelledText,
    Notes,
    Pair,
    Question,
    Record,
    RowError,
    Text,
    UnusableRowError,
    excerpt,
)
from memfit.data.store import Example
from memfit.data.text import encode_lines, read_text
from memfit.data.tokenizing import Setup
from memfit.tasks.base.task import Task

Encoder = Callable[[Iterable[Any], Setup, Notes], Iterator[Example]]
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_DOUBTFUL_MARKS = ("weight", "sample_weight", "train", "correct", "is_correct")


def _text(columns: Columns) -> Layout | None:
    if columns.label or columns.pair:
        return None
    if text := columns.text or columns.one_of(names.TEXT, "--text-column"):
        return Layout(Text, text=text)
    lone = columns.only_other()
    if not lone or lone in names.LABEL or not isinstance(columns.examples.get(lone), str):
        return None
    is_first_example = len(columns.names[lone].split()) > 3  # The file has no header.
    return None if is_first_example else Layout(Text, text=lone)


def _any_text(columns: Columns) -> Layout | None:
    return Layout(Text, text=columns.text) if columns.text else _text(columns)


def _chat(columns: Columns) -> Layout | None:
    chats = [column for column, example in columns.examples.items() if holds_messages(example)]
    system = columns.one_of(names.SYSTEM, "--text-column")
    if columns.text and not columns.label:
        return Layout(Chat, messages=columns.text, system=system) if columns.text in chats else None
    known = [column for column in names.MESSAGES if column in columns.names]
    if known and not columns.label and (known[0] in chats or known[0] in names.MESSAGES[:2]):
        return Layout(Chat, messages=known[0], system=system)
    pair = _prompt(columns)
    has_more = pair and not columns.is_legacy and chat_columns(columns.examples, pair.parts.values())
    if pair and (system or has_more or any(column in chats for column in pair.parts.values())):
        return Layout(Chat, **pair.parts, system=system)
    return Layout(Chat, messages=chats[0], system=system) if len(chats) == 1 and not columns.label else None


def _prompt(columns: Columns) -> Layout | None:
    """What a language model takes as a prompt and its completion."""
    documents = [pair for pair in names.DOCUMENTS_AND_SUMMARIES if pair[0] != "text"]
    return None if columns.text and not columns.label else _pair(columns, documents)


def _pair(columns: Columns, documents: Iterable[tuple[str, str]] = names.DOCUMENTS_AND_SUMMARIES) -> Layout | None:
    known = [*names.SOURCES_AND_TARGETS, *documents]
    if "text" in columns.names and not columns.text:  # Beside a text, `source` says where it came from.
        known = [pair for pair in known if pair[0] != "source"]
    source, target = columns.pair_of(known, columns.text, columns.label) or (columns.text, columns.label)
    languages = [column for column in columns.names if column.startswith("translation.")]
    if len(languages) > 1 and not (source or target):
        first, second = (columns.names[column].partition(".")[2] for column in languages[:2])
        raise InputError(
            f"{columns.table.name} holds translations, but not which way to translate. Give --text-column {first} "
            f"--label-column {second}, or the reverse."
        )
    if bool(source) != bool(target):
        others = [column for column in languages if column not in (source, target)]
        other = others[0] if len(others) == 1 else columns.only_other(source, target, columns.pair)
        source, target = source or other or columns.one_of(names.TEXT, "--text-column"), target or other
    if not source or not target:
        return None
    further = columns.pair
    if not further and source in ("instruction", *names.QUESTION):
        further = columns.one_of(FURTHER_INPUT, "--pair-column", besides=target)
    return Layout(Pair, source=source, input=further, target=target)


def _clear_pair(columns: Columns) -> Layout | None:
    """Without a task, a target is a label if it is named like one, or is not text."""
    if not (layout := _pair(columns)):
        return None
    example = columns.examples.get(target := layout.parts["target"])
    if (layout.parts["source"], target) in names.SOURCES_AND_TARGETS:
        return None if isinstance(example, bool) else layout
    return layout if isinstance(example, str) and (target not in names.LABEL or len(example.split()) > 2) else None


def _question(columns: Columns) -> Layout | None:
    question = columns.text or columns.one_of(names.QUESTION, "--text-column")
    context = question and (columns.pair or columns.one_of(names.CONTEXT, "--pair-column"))
    answers = context and (columns.label or columns.one_of(names.ANSWERS, "--label-column"))
    if not answers:
        return None
    starts = None if isinstance(columns.examples.get(answers), dict) else columns.one_of(names.ANSWER_START, "a start")
    return Layout(Question, question=question, context=context, answers=answers, starts=starts)


def _clear_question(columns: Columns) -> Layout | None:
    """Where other kinds would do too, flags alone do not make a question, nor does a yes or no an answer."""
    layout = _question(columns)
    if not layout or isinstance(columns.examples.get(layout.parts["answers"]), bool):
        return None
    return layout if layout.parts["question"] in names.QUESTION or layout.parts["answers"] in names.ANSWERS else None


def _labelled(columns: Columns) -> Layout | None:
    label = columns.label or columns.one_of(names.LABEL, "--label-column")
    text, pair = columns.text, columns.pair
    if not text:
        known_pair = columns.pair_of(names.TEXT_PAIRS, None, pair)
        text, pair = known_pair or (columns.one_of(names.TEXT, "--text-column"), pair)
    if label and not text:
        text = columns.only_other(label, pair)
        if any(text in halves for halves in names.TEXT_PAIRS) and text not in (*names.QUESTION, *names.TEXT):
            return None  # Half of a pair: the other half is missing.
    elif text and not label:
        label = columns.only_other(text, pair)
    return Layout(LabelledText, text=text, pair=pair, label=label) if text and label else None


def _clearly_labelled(columns: Columns) -> Layout | None:
    has_label = columns.label or columns.names.keys() & names.LABEL or isinstance(columns.examples.get("answer"), bool)
    return _labelled(columns) if has_label else None


def _image(columns: Columns) -> Layout | None:
    images = [column for column, example in columns.examples.items() if holds_image(example) and "." not in column]
    image = columns.text or (images[0] if len(images) == 1 else columns.one_of(names.IMAGE, "--text-column"))
    label = image and (columns.label or columns.one_of(names.LABEL, "--label-column") or columns.only_other(image))
    return Layout(LabelledImage, image=image, label=label) if label else None


def _clear_image(columns: Columns) -> Layout | None:
    layout = _image(columns) if any(map(holds_image, columns.examples.values())) else None
    return layout if layout and holds_image(columns.examples.get(layout.parts["image"])) else None


@dataclass(frozen=True)
class Format:
    finders: tuple[Callable[[Columns], Layout | None], ...]
    """The first that finds its columns decides."""
    kinds: dict[type[Record], tuple[Callable[[Cells], Record], Encoder]]
    """How each kind of record that they may find is read and tokenized."""
    needs: str
    flags: str = "--text-column and --label-column"
    task: str = "memfit"

    @property
    def has_labels(self) -> bool:
        return LabelledText in self.kinds or LabelledImage in self.kinds

    def layout(self, columns: Columns) -> Layout:
        if {"role", "content"} <= set(columns.names) and not columns.text:
            raise InputError(
                f'{columns.table.name} has one message in each row. Give each chat a row: {{"messages": [...]}}. To '
                "train on the messages as plain texts, give --text-column content."
            )
        for finder in self.finders:
            if layout := finder(columns):
                return layout
        raise InputError(
            f"{columns.table.name} has the columns {columns.listed()}, but {self.task} needs {self.needs}. Name them "
            f"with {self.flags}, by number if there is no header, or give another --task."
        )

    def records(self, columns: Columns, layout: Layout, notes: Notes) -> Iterator[Record]:
        used, splits = set[str](), set[tuple[str, bool]]()
        for row in columns.table.rows(notes):
            cells = Cells(row, columns, layout, notes)
            try:
                cells.check()
                if not cells.is_legacy:
                    _check_other_columns(cells, splits)
                yield self.kinds[layout.kind][0](cells)
            except UnusableRowError as reason:
                what = f"Skipped {{}} row(s) {reason}"
                if reason.advice:
                    notes.lose(what, row.where, f"this is a row {reason}: {excerpt(row.cells, 100)}. {reason.advice}")
                else:
                    notes.count(what, row.where)
            except RowError as error:
                raise InputError(f"{row.where}: {error}.") from error
            used |= cells.used
        parts = ", ".join(f"{part} from {columns.listed([column])}" for part, column in layout.parts.items())
        unused = columns.unused(used)
        notes.say(columns.table.name, f"{parts}.{f' Not used: {columns.listed(unused)}.' if unused else ''}")


# Where a kind of record suits several, the earlier is preferred.
FORMATS = {
    "masked-text": Format((_any_text,), {Text: (read_text, encode_lines)}, "text", "--text-column"),
    "answer-spans": Format(
        (_question,),
        {Question: (partial(read_question, must_be_spans=True), encode_questions)},
        "question, context and answers",
        "--text-column, --pair-column and --label-column",
    ),
    "source-target": Format(
        (_clear_question, _pair),
        {Pair: (read_pair, encode_pairs), Question: (partial(read_question, must_be_spans=False), encode_questions)},
        "source and target, or question, context and answers",
    ),
    "causal-text": Format(
        (_chat, _prompt, _text),
        {Chat: (read_chat, encode_chats), Pair: (read_prompt, encode_chats), Text: (read_text, encode_lines)},
        "text, messages, or prompt and completion",
        "--text-column (and --label-column for a completion)",
    ),
    "labelled-text": Format(
        (_labelled,),
        {LabelledText: (read_labelled_text, encode_labelled_texts)},
        "text and label, or sentence1, sentence2 and label",
    ),
    "labelled-images": Format((_image,), {LabelledImage: (read_labelled_image, encode_images)}, "image and label"),
}
ANY_FORMAT = Format(
    (_chat, _clear_question, _clear_image, _clear_pair, _clearly_labelled, _text),
    {},
    "text, text and label, messages, or prompt and completion",
)
"""For telling what data looks like by itself, before there is a task. It reads no rows."""


def format_of(task: Task) -> Format:
    if task.data_format not in FORMATS:
        raise InputError(f"memfit cannot read data for --task {task.name} yet. Leave --data out to estimate it.")
    return replace(FORMATS[task.data_format], task=task.name)


def _check_other_columns(cells: Cells, splits: set[tuple[str, bool]]) -> None:
    """They may say that a row is held out or bad. `splits` has whether each column has named training, or another."""
    for column in _SPLIT_COLUMNS:
        if split := exact_split(str(cells.others.get(column)).strip()):
            splits.add((column, split == "train"))
            if (column, split != "train") in splits:
                raise RowError(
                    f"by its column {column!r}, the table holds both training and held-out rows. Save each split as a "
                    "file, such as train.csv and test.csv, or rename the column to use them all"
                )
    if cells.layout.kind in (Chat, Pair):
        check_answer(cells)
    for name in _DOUBTFUL_MARKS:
        if key(name) in cells.others and spell(cells.others[key(name)]) in ("false", "0"):
            raise UnusableRowError(f"whose {name} is false or 0", "To use such rows, rename that column")
