"""Tokenize chats, and prompts with their completions, marking the tokens that the loss is taken on."""

import bisect
import re
from collections.abc import Iterable, Iterator
from typing import Any

from memfit.core.errors import InputError, summarise
from memfit.data.answer_spans import AnswerFinder
from memfit.data.records import Chat, Pair
from memfit.data.setup import Setup
from memfit.data.store import Row
from memfit.data.tally import Tally

Marked = tuple[list[int], list[int]]
"""Ids, and for each whether it is part of an answer."""
_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def ensure_template(setup: Setup) -> list[str]:
    """Returns a note if the tokenizer had to be given one."""
    if setup.tokenizer.chat_template:
        return []
    opening = "{{ bos_token }}" if setup.frame[0] == [setup.tokenizer.bos_token_id] else ""
    setup.tokenizer.chat_template = opening + _PLAIN_TEMPLATE
    return ["The tokenizer has no chat template. A plain one ('User: ...', 'Assistant: ...') is used and saved."]


def encode_chats(records: Iterable[Chat | Pair], setup: Setup, tally: Tally) -> Iterator[Row]:
    tokenizer, finder = setup.tokenizer, None
    for record in records:
        if isinstance(record, Pair) and not tokenizer.chat_template:
            ids, marks = _joined(record, setup)
        elif not tokenizer.chat_template:
            raise InputError(
                f"{record.where}: this row is a chat, with a system prompt, history or tools, and the tokenizer has no "
                "chat template. Move it to the top of the file, and every row is read as a chat."
            )
        else:
            chat = _as_chat(record)
            try:
                finder = finder or AnswerFinder(tokenizer)
                text = finder.render(chat.messages, **chat.template_arguments)
                left_out = not setup.options.legacy_reading and finder.left_out(
                    chat.messages, text, **chat.template_arguments
                )
                ids, marks = _templated(chat, text, finder, setup)
            except Exception as error:
                raise InputError(
                    f"{record.where}: the model's chat template refuses this chat. {summarise(error)}"
                ) from error
            if left_out:
                advice = "Remove that part, or give a --tokenizer whose template writes it"
                tally.lose(f"lose their {left_out} in the chat template", record.where, advice)
                continue
        if not any(marks[1 : setup.seq]):  # Nothing predicts the first token.
            if len(ids) > setup.seq:
                tally.lose(f"have no answer within --seq {setup.seq:,}", record.where, "Shorten it, or raise --seq")
            else:
                tally.lose("have no answer", record.where)
            continue
        if len(ids) > setup.seq:
            tally.cut("--seq", setup.seq, record.where)
        yield {"input_ids": ids[: setup.seq], "is_answer": bytes(marks[: setup.seq])}


def _as_chat(record: Chat | Pair) -> Chat:
    if isinstance(record, Chat):
        return record
    messages = [{"role": "user", "content": record.source}, {"role": "assistant", "content": record.target}]
    return Chat(record.where, messages, {})


def _joined(record: Pair, setup: Setup) -> Marked:
    """Tokenized apart, as they are when the model is prompted."""
    texts = [setup.clipped(text, setup.seq) for text in (record.source, record.target)]
    encoded = setup.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    prompt, completion = setup.frame[0] + encoded[0], encoded[1] + setup.ending
    return prompt + completion, [0] * len(prompt) + [1] * len(completion)


def _templated(chat: Chat, text: str, finder: AnswerFinder, setup: Setup) -> Marked:
    tokenizer, messages, options = setup.tokenizer, chat.messages, chat.template_arguments
    answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    learned = [turn for turn in answers if messages[turn].get("weight") != 0 or setup.options.legacy_reading]
    start = setup.clipped(text, setup.seq)
    is_marked = tokenizer.is_fast and _GENERATION_MARK.search(tokenizer.get_chat_template(tools=options.get("tools")))
    if is_marked and learned == answers and start == text:  # The marks cover every answer, of the whole text.
        encoded = tokenizer.apply_chat_template(
            messages,
            return_dict=True,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"verbose": False},
            **options,
        )
        return encoded["input_ids"], encoded["assistant_masks"]
    encoded = tokenizer(start, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
    ids = encoded["input_ids"]
    marks, last = [0] * len(ids), 0
    for span in finder.spans(messages, text, learned, **options):
        first, last = _tokens_of(span, start, encoded, tokenizer)
        if first >= setup.seq:
            break
        marks[first:last] = [1] * len(marks[first:last])
    never_stops = 0 < last <= min(len(ids), setup.seq) and ids[last - 1] not in finder.turn_ends
    if never_stops and messages[-1]["role"] == "assistant":  # The template has no token to end a turn with.
        return ids[:last] + setup.ending, marks[:last] + [1] * len(setup.ending)
    return ids, marks


def _tokens_of(span: tuple[int, int], text: str, encoded: Any, tokenizer: Any) -> tuple[int, int]:
    if not tokenizer.is_fast:
        first, last = (len(tokenizer(text[:end], add_special_tokens=False, verbose=False)["input_ids"]) for end in span)
        return first, last
    offsets = encoded["offset_mapping"]
    first = bisect.bisect_right(offsets, span[0], key=lambda offset: offset[1])
    return first, bisect.bisect_left(offsets, span[1], key=lambda offset: offset[0])
