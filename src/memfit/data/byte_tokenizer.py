"""A tokenizer whose 256 ids are the bytes, in a form that transformers saves and loads."""

from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SYMBOLS = 256
_PAD, _END = "\x00", "\x03"  # ASCII's NUL and "end of text". In a text they still stand for their own bytes.


def byte_tokenizer(ends_texts: bool) -> Any:
    backend = Tokenizer(models.BPE(_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    if ends_texts:
        backend.post_processor = processors.TemplateProcessing(
            single=["$A", _END], pair=["$A", _END, "$B:1", f"{_END}:1"], special_tokens=[(_END, ord(_END))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=_PAD, eos_token=_END, model_input_names=["input_ids", "attention_mask"]
    )


def is_byte_tokenizer(tokenizer: Any) -> bool:
    return len(tokenizer) == SYMBOLS and tokenizer.get_vocab() == _vocabulary()


def _vocabulary() -> dict[str, int]:
    """GPT-2's spelling of bytes, which ByteLevel expects: those that print as themselves, the rest from U+0100 on."""
    unprintable = [byte for byte in range(SYMBOLS) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    spelling = {byte: chr(SYMBOLS + place) for place, byte in enumerate(unprintable)}
    spelling |= {ord(_PAD): _PAD, ord(_END): _END}
    return {spelling.get(byte, chr(byte)): byte for byte in range(SYMBOLS)}
