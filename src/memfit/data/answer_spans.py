"""Find the assistant's answers in a chat that any template has rendered.

Rendering a chat turn by turn does not work: many templates write earlier turns differently once a later one exists.
So the whole chat is rendered again with one answer replaced, and the answer is what differs.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

Messages = list[dict[str, Any]]
_STAND_IN = "\ue000"  # For private use, so no answer starts or ends with it.
_REASONING = ("reasoning_content", "reasoning", "thinking")  # Templates drop that of earlier answers on purpose.
_MAX_PREAMBLE = 64  # Characters that a template puts between its prompt and the answer, such as an empty <think>.


class AnswerFinder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        specials = {token.content for token in tokenizer.added_tokens_decoder.values()} | {tokenizer.eos_token}
        longest_first = sorted((token for token in specials if token and token.strip()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.turn_ends = set(tokenizer.convert_tokens_to_ids(longest_first))
        question = [{"role": "user", "content": "?"}]
        prompt = self.render(question, add_generation_prompt=True)
        self._prompt = prompt[_shared_start(prompt, self.render(question)) :].rstrip(" ")

    def render(self, messages: Messages, **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def spans(self, messages: Messages, text: str, turns: list[int], **options: Any) -> Iterator[tuple[int, int]]:
        """Those answers' characters in `text`, from the generation prompt to the token that ends the turn."""
        for turn in turns:
            stand_in = {"role": "assistant", "content": _STAND_IN}
            other = self.render([*messages[:turn], stand_in, *messages[turn + 1 :]], **options)
            if other == text:  # The template leaves this turn out.
                continue
            start = _shared_start(text, other)
            stop = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
            if end_of_turn := self._end_of_turn.match(text, stop):
                stop = end_of_turn.end()
            prompt_start = text.rfind(self._prompt, max(0, start - _MAX_PREAMBLE - len(self._prompt)), start)
            yield start if prompt_start < 0 else prompt_start + len(self._prompt), stop

    def left_out(self, messages: Messages, text: str, **options: Any) -> str | None:
        """A part of the chat that changes nothing in `text`. Templates pass over what they were not written for."""
        for name in {"tools", "documents"} & options.keys():
            if self.render(messages, **options | {name: None}) == text:
                return name
        place = 0
        for turn, message in enumerate(messages):
            changes: dict[str, dict[str, Any]] = {
                name: {key: value for key, value in message.items() if key != name}
                for name in ("tool_calls", "function_call", *(_REASONING if turn == len(messages) - 1 else ()))
                if message.get(name) and str(message[name]).strip()
            }
            found = text.find(message["content"].strip(), place)
            place = max(place, found)
            if found < 0 and message["role"] != "assistant":  # It may only have been escaped.
                changes[f"{message['role']} message"] = message | {"content": _STAND_IN}
            for name, changed in changes.items():
                if self.render([*messages[:turn], changed, *messages[turn + 1 :]], **options) == text:
                    return name
        return None


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are not paths)
