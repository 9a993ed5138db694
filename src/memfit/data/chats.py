"""Read chats, in OpenAI's form (role, content) or ShareGPT's (from, value), and prompts with their completions."""

import re
from collections.abc import Collection
from typing import Any

from memfit.data.columns import QUESTION, SYSTEM, Cells, as_structure, is_missing, key, spell
from memfit.data.records import Chat, Pair, RowError, UnusableRowError, excerpt

Messages = list[dict[str, Any]]
FURTHER_INPUT = ("input", "context")
"""Beside an instruction or a question, as in Alpaca and Dolly."""

# Columns, by their `key`.
_SYSTEM = (*SYSTEM, "systemmessage", "systeminstruction")
_HISTORY = ("history", "chathistory", "conversationhistory")
_TEMPLATE_ARGUMENTS = {"tools": "tools", "functions": "tools", "documents": "documents", "chattemplatekwargs": None}
_PROMPT_PARTS = (*FURTHER_INPUT, *QUESTION, "instruction", "prompt")
_CHOICES = ("choices", "choices.text", "options")
_LAST_ANSWERS = ("completion", "response", "output", "answer")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_LABELS = ("label", "labels")

# The keys of a message.
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")
_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bard bing bot model ai functioncall",
    "tool": "tool function observation ipython",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
# As OpenAI, Axolotl, ms-swift, TRL, LLaMA-Factory and torchtune mark what is to be learned, and the value that says no.
_MARKS = {"masked": True} | dict.fromkeys(
    ("weight", "train", "training", "traindetail", "loss", "lossmask", "lossscale", "label", "labels", "ktotag"), False
)
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_DOUBTFUL_LABELS = re.compile(  # The last are false as Excel saves it in other languages.
    r"(?i)0|-1|no|bad|reject(ed)?|negative|incorrect|wrong|undesir(able|ed)|fail(ed)?|falsch|faux|falso|onwaar"
)
_NOT_LEARNED = "whose answer is marked as not to be learned"


def holds_messages(value: Any) -> bool:
    turns = as_structure(value)
    first = turns[0] if isinstance(turns, list) and turns else None
    return isinstance(first, dict) and any(key(name) in _ROLE_KEYS for name in first)


def chat_columns(values: dict[str, Any], used: Collection[str] = ()) -> list[str]:
    """Those that hold more of a chat than a prompt and its completion."""
    known = (*_SYSTEM, *_HISTORY, *_TEMPLATE_ARGUMENTS)
    return [one for one in known if one not in used and not is_missing(values.get(one)) and as_structure(values[one])]


def read_pair(cells: Cells) -> Pair:
    if more := _more_of_chat(cells):
        raise RowError(f"the model's source has no place for the {more[0]}. Write it into that, or rename its column")
    return Pair(cells.where, _source(cells).strip(), cells.text("target").strip())


def read_prompt(cells: Cells) -> Pair | Chat:
    """A language model reads the two as one text, so the space between them is part of the data."""
    return read_chat(cells) if _more_of_chat(cells) else Pair(cells.where, _source(cells), cells.text("target"))


def read_chat(cells: Cells) -> Chat:
    if "messages" not in cells.parts:
        unlearned: dict[str, Any] = {} if cells.is_legacy else {"weight": 0}  # A prompt may hold earlier answers.
        messages = [turn | unlearned for turn in _turns(cells, "source")] + _turns(cells, "target")
    elif is_missing(cells.parts["messages"]):
        raise UnusableRowError("with no messages")
    else:
        messages = _as_messages(cells.parts["messages"], cells)
    cells.used.update(more := _more_of_chat(cells))
    if not cells.is_legacy:
        messages = [_weighted(message) for message in _with_other_columns(messages, more, cells)]
    answers = [one for one in messages if one["role"] == "assistant"]
    if not any(one["content"] or one.get("tool_calls") or one.get("function_call") for one in answers):
        raise UnusableRowError("with no answer from the assistant")
    if not cells.is_legacy and all(one.get("weight") == 0 for one in answers):
        raise UnusableRowError(_NOT_LEARNED, advice=None)
    if any(one["role"] == "user" and not one["content"] for one in messages):
        raise UnusableRowError("with an empty message from the user")
    if (system := cells.text("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif system and system.strip() not in messages[0]["content"] and not cells.is_legacy:
        raise UnusableRowError("with two different system prompts", "Keep either the column or the message")
    return Chat(cells.where, messages, _template_arguments(cells, more))


def check_answer(cells: Cells) -> None:
    """It must be one to learn, and have all of its prompt, unless flags have chosen the columns."""
    others = cells.others
    marks = {name: spell(others[name]) for name in (*_LABELS, "ktotag", "weight") if not is_missing(others.get(name))}
    for name in (name for name in _LABELS if _DOUBTFUL_LABELS.fullmatch(marks.get(name, ""))):
        raise RowError(
            f"the label {others[name]!r} may mark a bad answer. Write false for those and true for the others, or "
            "rename the column to train on all"
        )
    # A row's label may also be a mere topic.
    if _is_unwanted(marks := {name: mark for name, mark in marks.items() if name not in _LABELS or mark == "false"}):
        cells.used.update(marks)
        raise UnusableRowError(_NOT_LEARNED, advice=None)
    if cells.columns.text and cells.columns.label:
        return
    for column in filter(others.get, _MEDIA):
        raise RowError(f"memfit trains chats on text only, and this has {column}. Remove or rename that column")
    given = cells.parts.get("messages", cells.parts.get("source"))
    is_plain = "source" in cells.parts and isinstance(given, str) and not holds_messages(given)
    for column in (*_PROMPT_PARTS, *_CHOICES) if is_plain else ("context",):
        value = as_structure(others.get(column)) if column in _CHOICES else others.get(column)
        if not isinstance(value, list if column in _CHOICES else str):
            continue
        prompt = _source(cells) if is_plain else "".join(turn["content"] for turn in _as_messages(given or [], cells))
        if any(str(part).strip() not in prompt for part in (value if isinstance(value, list) else [value])):
            can_add = is_plain and isinstance(value, str) and "input" not in cells.parts
            fix = f"Add it with --pair-column {column}" if can_add else "Write it into the prompt"
            problem = f"the {column} {excerpt(value)} would be left out of the prompt"
            raise RowError(f"{problem}. {fix}, or rename its column to leave it out")


def _more_of_chat(cells: Cells) -> list[str]:
    return [] if cells.is_legacy else chat_columns(cells.others)


def _source(cells: Cells) -> str:
    source, further = cells.text("source"), cells.text("input")
    return f"{source.rstrip()}\n\n{further}" if further else source


def _turns(cells: Cells, part: str) -> Messages:
    if isinstance(cells.parts[part], list) or holds_messages(cells.parts[part]):
        return _as_messages(cells.parts[part], cells)
    if part == "source":
        return [{"role": "user", "content": _source(cells)}]
    return [{"role": "assistant", "content": cells.text(part)}]


def _with_other_columns(messages: Messages, more: list[str], cells: Cells) -> Messages:
    if systems := [column for column in more if column in _SYSTEM]:
        cells.parts["system"] = cells.parts.get("system") or cells.all[systems[0]]
    first = int(bool(messages) and messages[0]["role"] == "system")
    for column in (column for column in more if column in _HISTORY):
        messages[first:first] = _as_history(cells.all[column], cells)
    last = next((column for column in _LAST_ANSWERS if not is_missing(cells.all.get(column))), None)
    if last and messages and messages[-1]["role"] == "user":
        cells.parts["target"] = cells.all[last]
        cells.used.add(last)
        messages += _turns(cells, "target")
    return messages


def _as_history(value: Any, cells: Cells) -> Messages:
    """Takes messages, or Alpaca's pairs of a question and its answer."""
    if holds_messages(turns := as_structure(value)):
        return _as_messages(turns, cells)
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        fix = 'Write it as [["question", "answer"], ...], or rename the column to leave it out'
        raise RowError(f"the history is {excerpt(value)}. {fix}")
    said = (one for turn in turns for one in zip(("user", "assistant"), turn, strict=True))
    return [{"role": role, "content": cells.as_text(text, "history")} for role, text in said]


def _template_arguments(cells: Cells, more: list[str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for column in (column for column in more if column in _TEMPLATE_ARGUMENTS):
        value, name = as_structure(cells.all[column]), _TEMPLATE_ARGUMENTS[column]
        members = value if name and isinstance(value, list) else [value]
        if not all(isinstance(member, dict) for member in members):
            raise RowError(f"{column} is {excerpt(value)}. Write it as JSON objects, or rename it to leave it out")
        arguments |= {name: members} if name else value
    return arguments


def _weighted(message: dict[str, Any]) -> dict[str, Any]:
    """With `weight` 0 in place of any mark that keeps it out of the loss."""
    marks = {key(name): value for name, value in message.items() if key(name) in _MARKS}
    rest = {name: value for name, value in message.items() if key(name) not in _MARKS}
    return rest | ({"weight": 0} if message["role"] == "assistant" and _is_unwanted(marks) else {})


def _is_unwanted(marks: dict[str, Any]) -> bool:
    for name, value in marks.items():
        if spell(value) not in _TRUTHS:
            raise RowError(
                f"the {name} is {excerpt(value)}, but an answer is learned or not. Give 1 or 0, or rename it"
            )
    return any(_TRUTHS[spell(value)] == _MARKS[name] for name, value in marks.items())


def _as_messages(value: Any, cells: Cells) -> Messages:
    if not isinstance(turns := as_structure(value), list):
        raise RowError(f'messages are a list such as [{{"role": "user", "content": "Hi"}}], not {excerpt(value)}')
    return [_message(turn, f"message {number}", cells) for number, turn in enumerate(turns, 1)]


def _message(turn: Any, place: str, cells: Cells) -> dict[str, Any]:
    fields = {key(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    role = next((fields[name] for name in _ROLE_KEYS if fields.get(name) is not None), None)
    if role is None or not fields.keys() & {*_CONTENT_KEYS, "toolcalls", "functioncall"}:
        raise RowError(f"{place} needs a role and a content, but is {excerpt(turn)}")
    if key(str(role)) not in _ROLES:
        raise RowError(f"{place} has the role {excerpt(role)}. Use system, user, assistant or tool")
    content = next((fields[name] for name in _CONTENT_KEYS if fields.get(name) is not None), None)
    if isinstance(content, list):
        content = "".join(_text_of(part, place) for part in content)
    # Tool calls and the like are for the chat template. Parquet gives every message every key, as null.
    rest = {name: one for name, one in turn.items() if key(name) not in _ROLE_KEYS + _CONTENT_KEYS and one is not None}
    return {"role": _ROLES[key(str(role))], "content": cells.as_text(content, f"content of {place}"), **rest}


def _text_of(part: Any, place: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise RowError(f"{place} holds {excerpt(part)}, and memfit trains chats on text only. Remove that part")
    return text
