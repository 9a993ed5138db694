"""Chats in OpenAI's form (role, content) and ShareGPT's (from, value)."""

import re
from collections.abc import Collection
from typing import Any

from memfit.data.reading.cells import CellError, as_structure, as_text, is_missing
from memfit.data.reading.labels import spell_label
from memfit.data.reading.names import ANY_SYSTEM, HISTORY, TEMPLATE_ARGUMENTS, key
from memfit.data.reading.notes import Notes, excerpt

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_TEMPLATE_KWARGS = "chattemplatekwargs"
# As OpenAI, Axolotl, ms-swift, TRL, LLaMA-Factory and torchtune mark what is to be learned, and the value that says no.
_MARKS = {"masked": True} | dict.fromkeys(
    ("weight", "train", "training", "traindetail", "loss", "lossmask", "lossscale", "label", "labels", "ktotag"), False
)
_LABELS = ("label", "labels")
ROW_MARKS = (*_LABELS, "ktotag", "weight")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_DOUBTFUL_LABELS = re.compile(  # The last are false as Excel saves it in other languages.
    r"(?i)0|-1|no|bad|reject(ed)?|negative|incorrect|wrong|undesir(able|ed)|fail(ed)?|falsch|faux|falso|onwaar"
)
_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bard bing bot model ai functioncall",
    "tool": "tool function observation ipython",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}


def holds_messages(value: Any) -> bool:
    turns = as_structure(value)
    first = turns[0] if isinstance(turns, list) and turns else None
    return isinstance(first, dict) and any(key(name) in _ROLE_KEYS for name in first)


def as_messages(value: Any, where: str, notes: Notes) -> list[dict[str, Any]]:
    turns = as_structure(value)
    if not isinstance(turns, list):
        raise CellError(f'messages are a list such as [{{"role": "user", "content": "Hi"}}], not {excerpt(value)}')
    return [_message(turn, f"message {number}", where, notes) for number, turn in enumerate(turns, 1)]


def chat_columns(cells: dict[str, Any], used: Collection[str]) -> list[str]:
    """Those that hold more of a chat than a prompt and its completion."""
    known = (*ANY_SYSTEM, *HISTORY, *TEMPLATE_ARGUMENTS, _TEMPLATE_KWARGS)
    return [one for one in known if one not in used and not is_missing(cells.get(one)) and as_structure(cells[one])]


def as_history(value: Any, where: str, notes: Notes) -> list[dict[str, Any]]:
    """Takes messages, or Alpaca's pairs of a question and its answer."""
    turns = as_structure(value)
    if holds_messages(turns):
        return as_messages(turns, where, notes)
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise CellError(
            f'the history is {excerpt(value)}. Write it as [["question", "answer"], ...], or rename the column to '
            "leave it out"
        )
    return [
        {"role": role, "content": as_text(text, "history", where, notes)}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def template_arguments(cells: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for column in (column for column in columns if column not in (*ANY_SYSTEM, *HISTORY)):
        value, name = as_structure(cells[column]), TEMPLATE_ARGUMENTS.get(column)
        members = value if name and isinstance(value, list) else [value]
        if not all(isinstance(member, dict) for member in members):
            raise CellError(
                f"{column} is {excerpt(value)}. Write it as JSON objects, or rename the column to leave it out"
            )
        arguments |= {name: members} if name else value
    return arguments


def is_rejected(cells: dict[str, Any], used: Collection[str]) -> bool:
    """Whether a row marks its answer as one not to learn. Its `label` may also be a mere topic."""
    marks = {
        name: spell_label(cells[name]) for name in ROW_MARKS if name not in used and not is_missing(cells.get(name))
    }
    for name in (name for name in _LABELS if _DOUBTFUL_LABELS.fullmatch(marks.get(name, ""))):
        raise CellError(
            f"the label {cells[name]!r} may mark a bad answer. Write false for those and true for the others, or "
            "rename the column to train on all"
        )
    return _is_unwanted({name: mark for name, mark in marks.items() if name not in _LABELS or mark == "false"})


def weighted(message: dict[str, Any]) -> dict[str, Any]:
    """With `weight` 0 in place of any mark that keeps it out of the loss."""
    marks = {key(name): value for name, value in message.items() if key(name) in _MARKS}
    rest = {name: value for name, value in message.items() if key(name) not in _MARKS}
    return rest | ({"weight": 0} if message["role"] == "assistant" and _is_unwanted(marks) else {})


def _is_unwanted(marks: dict[str, Any]) -> bool:
    for name, value in marks.items():
        if spell_label(value) not in _TRUTHS:
            raise CellError(
                f"the {name} is {excerpt(value)}, but an answer is learned or not. Give 1 or 0, or rename the key"
            )
    return any(_TRUTHS[spell_label(value)] == _MARKS[name] for name, value in marks.items())


def _message(turn: Any, place: str, where: str, notes: Notes) -> dict[str, Any]:
    fields = {key(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    spelling = next((fields[name] for name in _ROLE_KEYS if fields.get(name) is not None), None)
    if spelling is None or not fields.keys() & {*_CONTENT_KEYS, "toolcalls", "functioncall"}:
        raise CellError(f"{place} needs a role and a content, but is {excerpt(turn)}")
    if key(str(spelling)) not in _ROLES:
        raise CellError(f"{place} has the role {excerpt(spelling)}. Use system, user, assistant or tool")
    content = next((fields[name] for name in _CONTENT_KEYS if fields.get(name) is not None), None)
    if isinstance(content, list):
        content = "".join(_text_of(part, place) for part in content)
    # Tool calls and the like are for the chat template. Parquet gives every message every key, as null.
    rest = {name: value for name, value in turn.items() if key(name) not in _ROLE_KEYS + _CONTENT_KEYS}
    return {
        "role": _ROLES[key(str(spelling))],
        "content": as_text(content, f"content of {place}", where, notes),
        **{name: value for name, value in rest.items() if value is not None},
    }


def _text_of(part: Any, place: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise CellError(f"{place} holds {excerpt(part)}, and memfit trains chats on text only. Remove that part")
    return text
