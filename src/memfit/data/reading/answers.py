"""The answers to a question, in any of SQuAD's forms, each checked against its context."""

import re
from typing import Any

from memfit.data.reading.cells import CellError, SkippedError, as_structure, as_text, is_missing
from memfit.data.reading.labels import spell_label
from memfit.data.reading.names import key
from memfit.data.reading.notes import Notes, excerpt

Answer = tuple[int | None, str]


def as_answers(value: Any, starts: Any, where: str, notes: Notes) -> list[Answer]:
    """Takes a text, a list of texts, a list of objects, or an object of lists."""
    answers = []
    for start, cell in _starts_and_texts(_parsed(value), _parsed_starts(starts)):
        text = as_text(cell, "answer", where, notes)
        if text:
            place = _start(start)
            answers.append((None if place is None else place + len(text) - len(text.lstrip()), text.strip()))
    return answers


def place_answers(
    answers: list[Answer], context: str, must_be_spans: bool, where: str, notes: Notes
) -> tuple[tuple[int, str], ...]:
    """An answer that is not in the context starts at -1, which only generation can use."""
    placed = []
    for start, text in answers:
        if start is None or not context.startswith(text, start):
            places = [found.start() for found in re.finditer(re.escape(text), context)]
            if must_be_spans and places and start is not None:
                notes.count("Moved {} answer(s) with a wrong start to the nearest place that has its text", where)
            elif must_be_spans and len(places) > 1:
                notes.count("Took the first of several places in the context for {} answer(s) with no start", where)
            if start is None:  # Not the "one" in "stone", if it is also there as a word.
                places = [at for at in places if _stands_alone(context, at, at + len(text))] or places
            start = _nearest(places, start or 0)
        placed.append((start, text))
    usable = [answer for answer in placed if answer[0] >= 0 or not must_be_spans]
    if placed and not usable:
        advice = f"Mend the answer {excerpt(placed[0][1])}. To generate answers, give --task causal-lm or seq2seq"
        raise SkippedError("whose answer is not in the context", advice)
    if len(usable) < len(placed):
        stray = next(text for start, text in placed if start < 0)
        what = "Left out answers that are not in the context from {} question(s) with others"
        notes.lose(what, where, f"the answer {excerpt(stray)} is not in the context. Mend or remove it")
    if not placed:
        notes.count("Read {} question(s) with no answer as unanswerable", where)
    return tuple(usable)


def _nearest(places: list[int], start: int) -> int:
    return min(places, key=lambda place: abs(place - start), default=-1)


def _stands_alone(context: str, start: int, end: int) -> bool:
    return not (context[max(0, start - 1) : start].isalnum() or context[end : end + 1].isalnum())


def _parsed(value: Any) -> Any:
    parsed = as_structure(value)
    if isinstance(parsed, str) and re.match(r"""\s*\[?\s*\{\s*["']""", parsed):
        raise CellError(f"the answers {excerpt(value)} are not valid JSON")
    is_citation = isinstance(value, str) and isinstance(parsed, list) and any(type(one) is int for one in parsed)
    if isinstance(value, str) and isinstance(parsed, list) and len(parsed) == 1 and isinstance(parsed[0], str):
        # numpy writes ['a' 'b'], which Python would join into one string.
        texts = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", value)
        return as_structure(f"[{', '.join(texts)}]")
    return value if is_citation else parsed


def _parsed_starts(starts: Any) -> Any:
    if isinstance(starts, str) and re.fullmatch(r"\s*\[[-\d\s,]*\]\s*", starts):
        return re.findall(r"-?\d+", starts)
    return starts


def _starts_and_texts(value: Any, starts: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        fields = {key(name): cell for name, cell in value.items()}
        if "text" not in fields:
            raise CellError(f"an answer has a text and an answer_start, but this is {excerpt(value)}")
        return _starts_and_texts(fields["text"], fields.get("answerstart", fields.get("start")))
    texts = value if isinstance(value, list) else [value]
    if texts and all(isinstance(one, dict) for one in texts):
        return [pair for one in texts for pair in _starts_and_texts(one, None)]
    places = starts
    if not isinstance(starts, list):
        places = [None] * len(texts) if is_missing(starts) else [starts]
    if texts and len(places) != len(texts) and not (len(texts) == 1 and is_missing(texts[0])):
        raise CellError(f"there are {len(texts)} answers and {len(places)} starts. Give each answer one start")
    return list(zip(places, texts, strict=False))


def _start(value: Any) -> int | None:
    if is_missing(value):
        return None
    try:
        start = int(spell_label(value))
    except ValueError:
        raise CellError(f"the answer's start is {excerpt(value)}, not a whole number of characters") from None
    return start if start >= 0 else None
