"""Questions about contexts. A long context becomes several overlapping windows, each with the question before it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from memfit.core.errors import InputError
from memfit.data.portions import grouped
from memfit.data.records import Question
from memfit.data.sentences import encode_targets
from memfit.data.setup import Setup
from memfit.data.store import Row
from memfit.data.tally import Tally
from memfit.models.config import has_global_attention
from memfit.tasks.batches import question_tokens

_MAX_CHARACTERS = 2**21  # A context is tokenized whole, at some 300 bytes of RAM for each.


@dataclass(frozen=True)
class _Tokens:
    """A question with its whole context."""

    ids: list[int]
    types: list[int]
    question: list[int]
    """The places of its tokens."""
    context: range
    offsets: list[tuple[int, int]]
    """For each token of the context, its characters there."""


def encode_questions(records: Iterable[Question], setup: Setup, tally: Tally) -> Iterator[Row]:
    return _encode(records, setup, tally, is_scored=False)


def encode_scored_questions(records: Iterable[Question], setup: Setup, tally: Tally) -> Iterator[Row]:
    """With the text that turns a prediction into words, and the answers to compare those with."""
    return _encode(records, setup, tally, is_scored=True)


def _encode(records: Iterable[Question], setup: Setup, tally: Tally, is_scored: bool) -> Iterator[Row]:
    if not setup.tokenizer.is_fast:
        raise InputError(
            f"Questions need the characters of each token, which {type(setup.tokenizer).__name__} does not give. "
            "Choose another with --tokenizer."
        )
    tokenize = _as_t5_text if setup.job.task == "seq2seq" else _as_pairs
    for group in grouped(record for record in records if _is_short_enough(record, tally)):
        for record, tokens in zip(group, tokenize(group, setup), strict=True):
            if not tokens.context:
                tally.lose("have an empty context", record.where)
                continue
            yield from _rows(record, tokens, setup, tally, is_scored)


def _is_short_enough(record: Question, tally: Tally) -> bool:
    if is_long := len(record.question) + len(record.context) > _MAX_CHARACTERS:
        tally.lose(f"have over {_MAX_CHARACTERS:,} characters", record.where, "Split its context")
    return not is_long


def _rows(record: Question, tokens: _Tokens, setup: Setup, tally: Tally, is_scored: bool) -> Iterator[Row]:
    head = _head(record, tokens, setup, tally)
    tail = list(range(tokens.context.stop, len(tokens.ids)))
    windows = _windows(len(tokens.context), setup.seq - len(head) - len(tail), record.where, setup)
    answer = _answer_tokens(record, tokens)
    holding = [bool(answer) and answer[0] in window and answer[-1] in window for window in windows]
    if record.answers and not any(holding) and not is_scored:
        tally.lose("have an answer that no window holds whole", record.where, "Raise --stride or --seq")
        return
    if len(windows) > 1:
        tally.count(f"are split into overlapping windows of --seq {setup.seq:,}", record.where)
    targets = []
    if setup.job.task == "seq2seq":
        texts = ["", record.answers[0][1] if record.answers else ""]
        targets = encode_targets(texts, [record.where] * 2, setup, tally)
    for window, holds in zip(windows, holding, strict=True):
        places = [*head, *tokens.context[window.start : window.stop], *tail]
        ids = [tokens.ids[place] for place in places]
        row: dict[str, Any] = {"input_ids": ids}
        nowhere = ids.index(setup.tokenizer.cls_token_id) if setup.tokenizer.cls_token_id in ids else 0
        if targets:
            row["target_ids"] = targets[holds]
        else:
            shift = len(head) - window.start
            row["span"] = [answer[0] + shift, answer[-1] + shift] if holds else [nowhere, nowhere]
            if setup.takes_token_types:
                row["types"] = bytes(tokens.types[place] for place in places)
        if is_scored:
            offsets = tokens.offsets[window.start : window.stop]
            first = offsets[0][0]
            scoring = {
                "answers": [text for _, text in record.answers],
                "is_last": window is windows[-1],
                "nowhere": nowhere,
                "context_start": len(head),
                "context": record.context[first : offsets[-1][1]],
            }
            row["scoring"] = json.dumps(scoring).encode()
            row["offsets"] = [end - first for offset in offsets for end in offset]
        yield row


def _head(record: Question, tokens: _Tokens, setup: Setup, tally: Tally) -> list[int]:
    """The places of what comes before the context."""
    limit = setup.seq // 2
    if has_global_attention(setup.model.config) and setup.job.global_tokens is None and setup.job.task != "seq2seq":
        limit = max(1, question_tokens(setup.seq) - 1)  # Each attends everywhere, and the forecast counts this many.
    if dropped := set(tokens.question[limit:]):
        if "--seq" not in setup.given_lengths:
            raise InputError(
                f"{record.where}: the question has {len(tokens.question):,} tokens, and a window has room for {limit}. "
                f"Shorten it, or give --seq {setup.seq} to truncate such questions."
            )
        tally.count(f"have their question truncated to {limit} tokens", record.where)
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


def _answer_tokens(record: Question, tokens: _Tokens) -> list[int]:
    if not record.answers:
        return []
    start, text = record.answers[0]
    start, stop = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    return [place for place, (first, last) in enumerate(tokens.offsets) if last > start and first < stop]


def _as_pairs(group: list[Question], setup: Setup) -> Iterator[_Tokens]:
    questions, contexts = [record.question.strip() for record in group], [record.context for record in group]
    encoded = setup.tokenizer(
        questions, contexts, return_offsets_mapping=True, return_token_type_ids=True, verbose=False
    )
    for row in range(len(group)):
        parts = encoded.sequence_ids(row)
        question, context = ([place for place, part in enumerate(parts) if part == wanted] for wanted in (0, 1))
        yield _tokens(encoded, row, question, context, context_start=0)


def _as_t5_text(group: list[Question], setup: Setup) -> Iterator[_Tokens]:
    """`question: ... context: ...`, as in Raffel et al. 2020, appendix D."""
    opening, middle = f"{setup.options.prefix or ''}question: ", " context: "
    heads = [opening + record.question.strip() + middle for record in group]
    texts = [head + record.context for head, record in zip(heads, group, strict=True)]
    encoded = setup.tokenizer(texts, return_offsets_mapping=True, return_token_type_ids=True, verbose=False)
    for row, head in enumerate(heads):
        ends = [end for _, end in encoded["offset_mapping"][row]]
        question = [place for place, end in enumerate(ends) if len(opening) < end <= len(head) - len(middle)]
        yield _tokens(encoded, row, question, [place for place, end in enumerate(ends) if end > len(head)], len(head))


def _tokens(encoded: Any, row: int, question: list[int], context: list[int], context_start: int) -> _Tokens:
    places = range(context[0], context[-1] + 1) if context else range(0)
    offsets = encoded["offset_mapping"][row][places.start : places.stop]
    offsets = [(max(0, first - context_start), last - context_start) for first, last in offsets]
    return _Tokens(encoded["input_ids"][row], encoded["token_type_ids"][row], question, places, offsets)
