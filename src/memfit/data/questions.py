"""Sources with their targets, and questions about contexts.

Each answer is checked against its context. A long context becomes several overlapping windows, each with the question
before it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from memfit.core.errors import InputError
from memfit.data.columns import Cells, as_structure, is_missing, key, spell
from memfit.data.records import Notes, Pair, Question, RowError, UnusableRowError, excerpt
from memfit.data.store import Example
from memfit.data.text import truncated
from memfit.data.tokenizing import Setup, in_groups
from memfit.models.positions import has_global_attention
from memfit.tasks.question_answering import question_tokens

_MAX_CHARACTERS = 2**21  # A context is tokenized whole, at some 300 bytes of RAM for each.


def read_question(cells: Cells, must_be_spans: bool) -> Question:
    """An answer that is not in the context starts at -1, which only generation can use."""
    question, context, value = cells.text("question").strip(), cells.text("context"), cells.parts["answers"]
    if is_missing(value) and not (cells.is_legacy or spell(cells.all.get("isimpossible")) in ("true", "1")):
        raise UnusableRowError("with a blank answer", "Give the answer, or [] if the context holds none")
    if isinstance(starts := cells.parts.get("starts"), str) and re.fullmatch(r"\s*\[[-\d\s,]*\]\s*", starts):
        starts = re.findall(r"-?\d+", starts)
    indent, context, placed = _indent(context), context.strip(), []
    for given, cell in _starts_and_texts(_parsed(value), starts):
        if text := cells.as_text(cell, "answer"):
            start = None if (start := _start(given)) is None else max(0, start + _indent(text) - indent)
            placed.append((_place(text.strip(), start, context, cells, must_be_spans), text.strip()))
    strays = [excerpt(text) for start, text in placed if start < 0 and must_be_spans]
    if strays and len(strays) == len(placed):
        advice = f"Fix the answer {strays[0]}. To generate answers, give --task causal-lm or seq2seq"
        raise UnusableRowError("whose answer is not in the context", advice)
    if strays:
        what = "Left out answers that are not in the context from {} question(s) with others"
        cells.notes.lose(what, cells.where, f"the answer {strays[0]} is not in the context. Fix or remove it")
    if not placed:
        cells.notes.count("Read {} question(s) with no answer as unanswerable", cells.where)
    return Question(cells.where, question, context, tuple(one for one in placed if one[0] >= 0 or not must_be_spans))


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _place(text: str, start: int | None, context: str, cells: Cells, is_counted: bool) -> int:
    if start is not None and context.startswith(text, start):
        return start
    places = [found.start() for found in re.finditer(re.escape(text), context)]
    if is_counted and places and start is not None:
        cells.notes.count("Moved {} answer(s) with a wrong start to the nearest place that has its text", cells.where)
    elif is_counted and len(places) > 1:
        cells.notes.count("Took the first of several places in the context for {} answer(s) with no start", cells.where)
    if start is None:  # Not the "one" in "stone", if it is also there as a word.
        neighbours = {at: context[max(0, at - 1) : at] + context[at + len(text) : at + len(text) + 1] for at in places}
        places = [at for at in places if not any(map(str.isalnum, neighbours[at]))] or places
    return min(places, key=lambda place: abs(place - (start or 0)), default=-1)


def _parsed(value: Any) -> Any:
    parsed = as_structure(value)
    if isinstance(parsed, str) and re.match(r"""\s*\[?\s*\{\s*["']""", parsed):
        raise RowError(f"the answers {excerpt(value)} are not valid JSON")
    if not (isinstance(value, str) and isinstance(parsed, list)):
        return parsed
    if len(parsed) == 1 and isinstance(parsed[0], str):  # numpy writes ['a' 'b'], which Python would join into one.
        texts = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", value)
        return as_structure(f"[{', '.join(texts)}]")
    is_citation = any(type(one) is int for one in parsed)
    return value if is_citation else parsed


def _starts_and_texts(value: Any, starts: Any) -> list[tuple[Any, Any]]:
    """Takes a text, a list of texts, a list of objects, or an object of lists."""
    if isinstance(value, dict):
        fields = {key(name): cell for name, cell in value.items()}
        if "text" not in fields:
            raise RowError(f"an answer has a text and an answer_start, but this is {excerpt(value)}")
        return _starts_and_texts(fields["text"], fields.get("answerstart", fields.get("start")))
    texts = value if isinstance(value, list) else [value]
    if texts and all(isinstance(one, dict) for one in texts):
        return [pair for one in texts for pair in _starts_and_texts(one, None)]
    if not isinstance(starts, list):
        starts = [None] * len(texts) if is_missing(starts) else [starts]
    if texts and len(starts) != len(texts) and not (len(texts) == 1 and is_missing(texts[0])):
        raise RowError(f"there are {len(texts)} answers and {len(starts)} starts. Give each answer one start")
    return list(zip(starts, texts, strict=False))


def _start(value: Any) -> int | None:
    try:
        start = -1 if is_missing(value) else int(spell(value))
    except ValueError:
        raise RowError(f"the answer's start is {excerpt(value)}, not a whole number of characters") from None
    return start if start >= 0 else None


def encode_pairs(records: Iterable[Pair], setup: Setup, notes: Notes) -> Iterator[Example]:
    for group in in_groups(records):
        texts = [(setup.options.prefix or "") + setup.clipped(record.source, setup.seq) for record in group]
        sources = setup.tokenizer(texts, verbose=False)["input_ids"]
        targets = _encode_targets([(record.where, record.target) for record in group], setup, notes)
        for record, source, target in zip(group, sources, targets, strict=True):
            if not source or not target:
                notes.lose_example("have no tokens", record.where)
                continue
            if len(source) > setup.seq:
                notes.truncate("--seq", setup.seq, record.where)
                source = truncated(source, setup.seq, setup.frame[1])
            yield {"input_ids": source, "target_ids": target, "reference": record.target.encode()}


def _encode_targets(targets: list[tuple[str, str]], setup: Setup, notes: Notes) -> Iterator[list[int]]:
    """Takes each one's place and text."""
    limit = setup.job.target_seq
    assert limit is not None
    encoded = setup.tokenizer(text_target=[setup.clipped(text, limit) for _, text in targets], verbose=False)
    for (where, _), ids in zip(targets, encoded["input_ids"], strict=True):
        ids += [] if setup.frame[1] else setup.ending
        if len(ids) > limit:
            notes.truncate("--target-seq", limit, where)
            ids = truncated(ids, limit, ids[len(ids) - len(setup.ending) :])
        yield ids


class _Tokens(NamedTuple):
    """A question with its whole context."""

    ids: list[int]
    types: list[int]
    question: list[int]
    """The places of its tokens."""
    context: range
    offsets: list[tuple[int, int]]
    """For each token of the context, its characters there."""


def encode_questions(records: Iterable[Question], setup: Setup, notes: Notes) -> Iterator[Example]:
    if not setup.tokenizer.is_fast:
        raise InputError(
            f"Questions need the characters of each token, which {type(setup.tokenizer).__name__} does not give. "
            "Choose another with --tokenizer."
        )
    for group in in_groups(record for record in records if _is_short_enough(record, notes)):
        for record, tokens in zip(group, _tokenize(group, setup), strict=True):
            if tokens.context:
                yield from _examples(record, tokens, setup, notes)
            else:
                notes.lose_example("have an empty context", record.where)


def _is_short_enough(record: Question, notes: Notes) -> bool:
    if is_long := len(record.question) + len(record.context) > _MAX_CHARACTERS:
        notes.lose_example(f"have over {_MAX_CHARACTERS:,} characters", record.where, "Split its context")
    return not is_long


def _tokenize(group: list[Question], setup: Setup) -> Iterator[_Tokens]:
    """As a pair, or for a decoder as `question: ... context: ...` (Raffel et al. 2020, appendix D)."""
    opening, middle = f"{setup.options.prefix or ''}question: ", " context: "
    if setup.job.target_seq:
        texts = [[opening + record.question + middle + record.context for record in group]]
    else:
        texts = [[record.question for record in group], [record.context for record in group]]
    encoded = setup.tokenizer(*texts, return_offsets_mapping=True, return_token_type_ids=True, verbose=False)
    for row, (record, offsets) in enumerate(zip(group, encoded["offset_mapping"], strict=True)):
        parts, shift = encoded.sequence_ids(row), 0
        if setup.job.target_seq:
            shift = (question_end := len(opening + record.question)) + len(middle)
            parts = [0 if len(opening) < end <= question_end else 1 if end > shift else None for _, end in offsets]
        question, context = ([place for place, part in enumerate(parts) if part == wanted] for wanted in (0, 1))
        places = range(context[0], context[-1] + 1) if context else range(0)
        offsets = [(max(0, first - shift), last - shift) for first, last in offsets[places.start : places.stop]]
        yield _Tokens(encoded["input_ids"][row], encoded["token_type_ids"][row], question, places, offsets)


def _examples(record: Question, tokens: _Tokens, setup: Setup, notes: Notes) -> Iterator[Example]:
    head, tail = _head(record, tokens, setup, notes), range(tokens.context.stop, len(tokens.ids))
    windows = _windows(len(tokens.context), setup.seq - len(head) - len(tail), record.where, setup)
    start, text = record.answers[0] if record.answers else (0, "")
    answer = [at for at, (first, last) in enumerate(tokens.offsets) if text and first - len(text) < start < last]
    holding = [bool(answer) and answer[0] in window and answer[-1] in window for window in windows]
    if record.answers and not any(holding) and not setup.is_evaluation:
        notes.lose_example("have an answer that no window holds whole", record.where, "Raise --stride or --seq")
        return
    if len(windows) > 1:
        notes.count_example(f"are split into overlapping windows of --seq {setup.seq:,}", record.where)
    targets = setup.job.target_seq and list(_encode_targets([(record.where, ""), (record.where, text)], setup, notes))
    for window, holds in zip(windows, holding, strict=True):
        places = [*head, *tokens.context[window.start : window.stop], *tail]
        ids = [tokens.ids[place] for place in places]
        example: dict[str, Any] = {"input_ids": ids}
        nowhere = ids.index(setup.tokenizer.cls_token_id) if setup.tokenizer.cls_token_id in ids else 0
        if targets:
            example["target_ids"] = targets[holds]
        else:
            shift = len(head) - window.start
            example["span"] = [answer[0] + shift, answer[-1] + shift] if holds else [nowhere, nowhere]
            if setup.takes_token_types:
                example["types"] = bytes(tokens.types[place] for place in places)
        if setup.is_evaluation:  # What turns a prediction into words, and the answers to compare those with.
            offsets = tokens.offsets[window.start : window.stop]
            first = offsets[0][0]
            scoring = {
                "answers": [text for _, text in record.answers],
                "is_last": window is windows[-1],
                "nowhere": nowhere,
                "context_start": len(head),
                "context": record.context[first : offsets[-1][1]],
            }
            example["scoring"] = json.dumps(scoring).encode()
            example["offsets"] = [end - first for offset in offsets for end in offset]
        yield example


def _head(record: Question, tokens: _Tokens, setup: Setup, notes: Notes) -> list[int]:
    """The places of what comes before the context."""
    limit = setup.seq // 2
    if has_global_attention(setup.model.config) and setup.job.global_tokens is None and not setup.job.target_seq:
        limit = max(1, question_tokens(setup.seq) - 1)  # Each attends everywhere, and the forecast counts this many.
    if dropped := set(tokens.question[limit:]):
        if "--seq" not in setup.given_lengths:
            raise InputError(
                f"{record.where}: the question has {len(tokens.question):,} tokens, and a window has room for {limit}. "
                f"Shorten it, or give --seq {setup.seq} to truncate such questions."
            )
        notes.count_example(f"have their question truncated to {limit} tokens", record.where)
    return [place for place in range(tokens.context.start) if place not in dropped]


def _windows(length: int, room: int, where: str, setup: Setup) -> list[range]:
    if room < 1:
        raise InputError(f"{where}: --seq {setup.seq} leaves no room for the context after the question. Raise it.")
    if length <= room:
        return [range(length)]
    overlap = setup.options.stride or min(setup.seq // 4, room // 2)
    if overlap >= room:
        raise InputError(
            f"{where}: --seq {setup.seq} leaves {room} tokens for the context, so its windows cannot share "
            f"--stride {overlap}. Lower --stride, or raise --seq."
        )
    return [range(start, min(start + room, length)) for start in range(0, length - overlap, room - overlap)]
