"""Tokenize chats, and prompts with their completions, marking the tokens that the loss is taken on.

Rendering a chat turn by turn does not find its answers: many templates write earlier turns differently once a later
one exists. So the whole chat is rendered again with one answer replaced, and the answer is what differs.
"""

import bisect
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from memfit.core.errors import InputError, summarise
from memfit.data.records import Chat, Notes, Pair
from memfit.data.store import Example
from memfit.data.tokenizing import Setup

_Marked = tuple[list[int], list[int]]
"""Ids, and for each whether it is part of an answer."""
_STAND_IN = "\ue000"  # For private use, so no answer starts or ends with it.
_REASONING = ("reasoning_content", "reasoning", "thinking")  # Templates drop that of earlier answers on purpose.
_MAX_PREAMBLE = 64  # Characters that a template puts between its prompt and the answer, such as an empty <think>.
_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def give_plain_template(setup: Setup) -> str:
    """Returns a note."""
    opening = "{{ bos_token }}" if setup.frame[0] == [setup.tokenizer.bos_token_id] else ""
    setup.tokenizer.chat_template = opening + _PLAIN_TEMPLATE
    return "The tokenizer has no chat template. A plain one ('User: ...', 'Assistant: ...') is used and saved."


def encode_chats(records: Iterable[Chat | Pair], setup: Setup, notes: Notes) -> Iterator[Example]:
    template = None
    for record in records:
        if not setup.tokenizer.chat_template:
            ids, marks = _joined(record, setup)
        else:
            chat = _as_chat(record)
            try:
                template = template or _Template(setup)
                text = template.render(chat)
                left_out = not setup.options.legacy_reading and template.left_out(chat, text)
                ids, marks = template.encode(chat, text)
            except Exception as error:
                problem = f"the model's chat template refuses this chat. {summarise(error)}"
                raise InputError(f"{record.where}: {problem}") from error
            if left_out:
                advice = "Remove that part, or give a --tokenizer whose template writes it"
                notes.lose_example(f"lose their {left_out} in the chat template", record.where, advice)
                continue
        if any(marks[1 : setup.seq]):  # Nothing predicts the first token.
            if len(ids) > setup.seq:
                notes.truncate("--seq", setup.seq, record.where)
            yield {"input_ids": ids[: setup.seq], "is_answer": bytes(marks[: setup.seq])}
        elif len(ids) > setup.seq:
            notes.lose_example(f"have no answer within --seq {setup.seq:,}", record.where, "Shorten it, or raise --seq")
        else:
            notes.lose_example("have no answer", record.where)


def _as_chat(record: Chat | Pair) -> Chat:
    if isinstance(record, Chat):
        return record
    messages = [{"role": "user", "content": record.source}, {"role": "assistant", "content": record.target}]
    return Chat(record.where, messages, {})


def _joined(record: Chat | Pair, setup: Setup) -> _Marked:
    """Tokenized apart, as they are when the model is prompted."""
    if isinstance(record, Chat):
        raise InputError(
            f"{record.where}: this row is a chat, with a system prompt, history or tools, and the tokenizer has no "
            "chat template. Move it to the top of the file, and every row is read as a chat."
        )
    source, target = setup.ids([setup.clipped(text, setup.seq) for text in (record.source, record.target)])
    prompt, completion = setup.frame[0] + source, target + setup.ending
    return prompt + completion, [0] * len(prompt) + [1] * len(completion)


class _Template:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._tokenizer = setup, setup.tokenizer
        added = {token.content for token in self._tokenizer.added_tokens_decoder.values()} | {self._tokenizer.eos_token}
        longest_first = sorted((token for token in added if token and token.strip()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._turn_ends = set(self._tokenizer.convert_tokens_to_ids(longest_first))
        question = Chat("", [{"role": "user", "content": "?"}], {})
        prompt = self.render(question, add_generation_prompt=True)
        self._prompt = prompt[_shared_start(prompt, self.render(question)) :].rstrip(" ")

    def render(self, chat: Chat, replaced: dict[int, Any] | None = None, **options: Any) -> str:
        messages = [(replaced or {}).get(turn, message) for turn, message in enumerate(chat.messages)]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **chat.template_arguments | options)

    def left_out(self, chat: Chat, text: str) -> str | None:
        """A part of the chat that changes nothing in `text`. Templates pass over what they were not written for."""
        for name in {"tools", "documents"} & chat.template_arguments.keys():
            if self.render(chat, **{name: None}) == text:
                return name
        place = 0
        for turn, message in enumerate(chat.messages):
            changes: dict[str, dict[str, Any]] = {
                name: {key: value for key, value in message.items() if key != name}
                for name in ("tool_calls", "function_call", *(_REASONING if turn == len(chat.messages) - 1 else ()))
                if message.get(name) and str(message[name]).strip()
            }
            found = text.find(message["content"].strip(), place)
            place = max(place, found)
            if found < 0 and message["role"] != "assistant":  # It may only have been escaped.
                changes[f"{message['role']} message"] = message | {"content": _STAND_IN}
            for name, changed in changes.items():
                if self.render(chat, {turn: changed}) == text:
                    return name
        return None

    def encode(self, chat: Chat, text: str) -> _Marked:
        setup, tokenizer, messages, options = self._setup, self._tokenizer, chat.messages, chat.template_arguments
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        learned = [turn for turn in answers if messages[turn].get("weight") != 0 or setup.options.legacy_reading]
        start = setup.clipped(text, setup.seq)
        is_marked = tokenizer.is_fast and _GENERATION_MARK.search(
            tokenizer.get_chat_template(tools=options.get("tools"))
        )
        if is_marked and learned == answers and start == text:  # The marks cover every answer, of the whole text.
            asked = {"return_dict": True, "return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
            encoded = tokenizer.apply_chat_template(messages, **asked, **options)
            return encoded["input_ids"], encoded["assistant_masks"]
        encoded = tokenizer(start, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
        ids = encoded["input_ids"]
        marks, last = [0] * len(ids), 0
        for span in self._spans(chat, text, learned):
            if tokenizer.is_fast:
                first = bisect.bisect_right(encoded["offset_mapping"], span[0], key=lambda offset: offset[1])
                last = bisect.bisect_left(encoded["offset_mapping"], span[1], key=lambda offset: offset[0])
            else:
                first, last = map(len, setup.ids([start[:end] for end in span]))
            if first >= setup.seq:
                break
            marks[first:last] = [1] * len(marks[first:last])
        never_stops = 0 < last <= min(len(ids), setup.seq) and ids[last - 1] not in self._turn_ends
        if never_stops and messages[-1]["role"] == "assistant":  # The template has no token to end a turn with.
            return ids[:last] + setup.ending, marks[:last] + [1] * len(setup.ending)
        return ids, marks

    def _spans(self, chat: Chat, text: str, turns: list[int]) -> Iterator[tuple[int, int]]:
        """Those answers' characters in `text`, from the generation prompt to the token that ends the turn."""
        for turn in turns:
            other = self.render(chat, {turn: {"role": "assistant", "content": _STAND_IN}})
            if other == text:  # The template leaves this turn out.
                continue
            start = _shared_start(text, other)
            stop = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
            if end_of_turn := self._end_of_turn.match(text, stop):
                stop = end_of_turn.end()
            prompt_start = text.rfind(self._prompt, max(0, start - _MAX_PREAMBLE - len(self._prompt)), start)
            yield start if prompt_start < 0 else prompt_start + len(self._prompt), stop


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are not paths)
