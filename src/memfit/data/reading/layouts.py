"""Which columns make which kind of record, for each task."""

from collections.abc import Callable
from typing import NamedTuple

from memfit.core.errors import InputError
from memfit.core.job import Task
from memfit.data.reading import names
from memfit.data.reading.chats import chat_columns, holds_messages
from memfit.data.reading.columns import Columns
from memfit.data.reading.pictures import holds_image
from memfit.data.records import Chat, Labelled, Pair, Picture, Question, Record, Text


class Layout(NamedTuple):
    kind: type[Record]
    columns: dict[str, str]
    """The column that plays each part."""


def _layout(kind: type[Record], **columns: str | None) -> Layout:
    return Layout(kind, {part: column for part, column in columns.items() if column})


def _text(columns: Columns) -> Layout | None:
    if columns.label or columns.pair:
        return None
    if text := columns.text or columns.one_of(names.TEXT, "--text-column"):
        return _layout(Text, text=text)
    lone = columns.only_other()
    if not lone or lone in names.LABEL or not isinstance(columns.examples.get(lone), str):
        return None
    is_first_example = len(columns.names[lone].split()) > 3  # The file has no header.
    return None if is_first_example else _layout(Text, text=lone)


def _any_text(columns: Columns) -> Layout | None:
    return _layout(Text, text=columns.text) if columns.text else _text(columns)


def _chat(columns: Columns) -> Layout | None:
    chats = [column for column, example in columns.examples.items() if holds_messages(example)]
    system = columns.one_of(names.SYSTEM, "--text-column")
    if columns.text and not columns.label:
        return _layout(Chat, messages=columns.text, system=system) if columns.text in chats else None
    known = [column for column in names.MESSAGES if column in columns.names]
    if known and not columns.label and (known[0] in chats or known[0] in names.MESSAGES[:2]):
        return _layout(Chat, messages=known[0], system=system)
    pair = _pair(columns)
    has_more = pair and not columns.is_legacy and chat_columns(columns.examples, pair.columns.values())
    if pair and (system or has_more or any(column in chats for column in pair.columns.values())):
        return _layout(Chat, **pair.columns, system=system)
    return _layout(Chat, messages=chats[0], system=system) if len(chats) == 1 and not columns.label else None


def _pair(columns: Columns) -> Layout | None:
    """What a language model takes as a prompt and its completion."""
    if columns.text and not columns.label:
        return None
    known = [*names.SOURCES_AND_TARGETS, *(pair for pair in names.DOCUMENTS_AND_SUMMARIES if pair[0] != "text")]
    return _source_and_target(columns, known)


def _any_pair(columns: Columns) -> Layout | None:
    return _source_and_target(columns, [*names.SOURCES_AND_TARGETS, *names.DOCUMENTS_AND_SUMMARIES])


def _source_and_target(columns: Columns, known: list[tuple[str, str]]) -> Layout | None:
    if "text" in columns.names and not columns.text:  # Beside a text, `source` says where it came from.
        known = [pair for pair in known if pair[0] != "source"]
    source, target = columns.pair_of(known, columns.text, columns.label) or (columns.text, columns.label)
    languages = [column for column in columns.names if column.startswith("translation.")]
    if len(languages) > 1 and not (source or target):
        first, second = (columns.names[column].partition(".")[2] for column in languages[:2])
        raise InputError(
            f"{columns.table} holds translations, but not which way to translate. Give --text-column {first} "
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
        further = columns.one_of(names.FURTHER_INPUT, "--pair-column", besides=[target])
    return _layout(Pair, source=source, input=further, target=target)


def _question(columns: Columns) -> Layout | None:
    question = columns.text or columns.one_of(names.QUESTION, "--text-column")
    if not question:
        return None
    context = columns.pair or columns.one_of(names.CONTEXT, "--pair-column")
    answers = columns.label or columns.one_of(names.ANSWERS, "--label-column")
    if not context or not answers:
        return None
    starts = None if isinstance(columns.examples.get(answers), dict) else columns.one_of(names.ANSWER_START, "a start")
    return _layout(Question, question=question, context=context, answers=answers, starts=starts)


def _squad(columns: Columns) -> Layout | None:
    """Where other kinds would do too, flags alone do not make a question, nor does a yes or no an answer."""
    layout = _question(columns)
    if not layout or isinstance(columns.examples.get(layout.columns["answers"]), bool):
        return None
    has_known_name = layout.columns["question"] in names.QUESTION or layout.columns["answers"] in names.ANSWERS
    return layout if has_known_name else None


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
    return _layout(Labelled, text=text, pair=pair, label=label) if text and label else None


def _plainly_labelled(columns: Columns) -> Layout | None:
    has_label = (
        columns.label or set(names.LABEL) & set(columns.names) or isinstance(columns.examples.get("answer"), bool)
    )
    return _labelled(columns) if has_label else None


def _named_pair(columns: Columns) -> Layout | None:
    """Without a task, a target is a label if it is named like one, or is not text."""
    layout = _any_pair(columns)
    if not layout:
        return None
    source, target = layout.columns["source"], layout.columns["target"]
    example = columns.examples.get(target)
    if (source, target) in names.SOURCES_AND_TARGETS:
        return None if isinstance(example, bool) else layout
    return layout if isinstance(example, str) and (target not in names.LABEL or len(example.split()) > 2) else None


def _picture(columns: Columns) -> Layout | None:
    images = [column for column, example in columns.examples.items() if holds_image(example) and "." not in column]
    image = columns.text or (images[0] if len(images) == 1 else columns.one_of(names.IMAGE, "--text-column"))
    label = image and (columns.label or columns.one_of(names.LABEL, "--label-column") or columns.only_other(image))
    return _layout(Picture, image=image, label=label) if image and label else None


def _plainly_picture(columns: Columns) -> Layout | None:
    layout = _picture(columns) if any(holds_image(example) for example in columns.examples.values()) else None
    return layout if layout and holds_image(columns.examples.get(layout.columns["image"])) else None


_FINDERS: dict[Task | None, tuple[tuple[Callable[[Columns], Layout | None], ...], str]] = {
    "causal-lm": ((_chat, _pair, _text), "text, messages, or prompt and completion"),
    "masked-lm": ((_any_text, _text), "text"),
    "seq2seq": ((_squad, _any_pair), "source and target, or question, context and answers"),
    "question-answering": ((_question,), "question, context and answers"),
    "sequence-classification": ((_labelled,), "text and label, or sentence1, sentence2 and label"),
    "image-classification": ((_picture,), "image and label"),
    None: (
        (_chat, _squad, _plainly_picture, _named_pair, _plainly_labelled, _text),
        "text, text and label, messages, or prompt and completion",
    ),
}


def find_layout(columns: Columns, task: Task | None) -> Layout:
    if {"role", "content"} <= set(columns.names) and not columns.text:
        raise InputError(
            f'{columns.table} has one message in each row. Give each chat a row: {{"messages": [...]}}. To train on '
            "the messages as plain texts, give --text-column content."
        )
    finders, needed = _FINDERS[task]
    for finder in finders:
        if layout := finder(columns):
            return layout
    flags = {
        "masked-lm": "--text-column",
        "question-answering": "--text-column, --pair-column and --label-column",
        "causal-lm": "--text-column (and --label-column for a completion)",
    }.get(task or "", "--text-column and --label-column")
    raise InputError(
        f"{columns.table} has the columns {columns.listed()}, but {task or 'memfit'} needs {needed}. Name them with "
        f"{flags}, by number if there is no header, or give another --task."
    )
