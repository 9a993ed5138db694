"""Running text: one stream of tokens or bytes, served in blocks of the job's length."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from memfit.core.errors import InputError
from memfit.data.byte_tokenizer import is_byte_tokenizer
from memfit.data.collating import LanguageCollator, generator
from memfit.data.corpus import Extent
from memfit.data.portions import grouped
from memfit.data.raw_bytes import RawBytes
from memfit.data.records import Text
from memfit.data.setup import Setup
from memfit.data.store import Array, Mapped, Row
from memfit.data.tally import Tally
from memfit.tasks.batches import Batch

_PIECE_CHARACTERS = 2**14
_NEGLIGIBLE_SHARE = 0.01
# Tokenizers start a token at a lone space, so a cut there gives the tokens of the uncut text.
_LAST_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


def encode_text(records: Iterable[Text], setup: Setup, tally: Tally) -> Iterator[Row]:
    opening = setup.frame[0] if setup.job.task == "causal-lm" else []
    starts_document = True
    for group in grouped(_pieces(records)):
        # Only the ids are kept. Encodings that outlive the next call fragment the heap, and each call gets slower.
        texts = [piece.text for piece in group]
        encoded = setup.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        stream: list[int] = []
        for piece, ids in zip(group, encoded, strict=True):
            if ids or not starts_document:
                stream += (opening if starts_document else []) + ids + (setup.ending if piece.ends_document else [])
                starts_document = piece.ends_document
        if stream:
            yield {"input_ids": stream}


def _pieces(records: Iterable[Text]) -> Iterator[Text]:
    """Cut by the text alone, so that the tokens do not depend on how a file was read."""
    rest = ""
    for record in records:
        text, start = rest + record.text, 0
        while len(text) - start > _PIECE_CHARACTERS:
            stop = start + _PIECE_CHARACTERS
            cut = next((found.end() for pattern in _LAST_CUTS if (found := pattern.match(text, start, stop))), stop)
            yield Text("", text[start:cut], ends_document=False)
            start = cut
        rest = text[start:]
        if record.ends_document:
            yield Text("", rest)
            rest = ""


class Blocks:
    """The blocks of `stream[span]`. In training on bytes, each is a window at a random place."""

    def __init__(self, name: str, stream: Mapped | RawBytes, span: range, setup: Setup, is_evaluation: bool) -> None:
        self._stream, self._span = stream, span
        self.is_bytes = is_byte_tokenizer(setup.tokenizer)
        self._is_random = self.is_bytes and not is_evaluation
        self._before, self._after = setup.frame if setup.job.task == "masked-lm" else ([], [])
        self._collate = LanguageCollator(setup, has_mask=False)
        self._width = setup.seq - len(self._before) - len(self._after)
        unit = "bytes" if self.is_bytes else "tokens"
        if len(span) < 2:
            amount = "is empty" if not len(stream) else f"has too few {unit} ({len(span)})"
            raise InputError(f"{name} {amount}: there is nothing to predict. Give more text.")
        if is_evaluation:
            self._width = min(self._width, len(span))
        elif len(span) < self._width:
            raise InputError(
                f"{name} has {len(span):,} {unit} to train on, fewer than one block of {setup.seq:,}. "
                f"Give more text, --seq {len(span)} or less, or --line-by-line."
            )
        left = 0 if self._is_random else len(span) % self._width
        # Evaluation would score twice what two blocks share.
        self._overlaps = left > _NEGLIGIBLE_SHARE * len(span) and not (is_evaluation or setup.options.legacy_reading)
        shape = "random windows of {:,} to an epoch" if self._is_random else "blocks of {:,}"
        self.note = f"{name}: {len(span):,} {unit}, in {len(self):,} {shape.format(self.extent.seq)}."
        if self._overlaps:
            self.note += " The last overlaps the one before it."
        elif left:
            self.note += f" The last {left:,} {unit} do not fill a block, and are skipped."

    @property
    def extent(self) -> Extent:
        return Extent(len(self._before) + self._width + len(self._after), None, is_padded=False)

    def __len__(self) -> int:
        return len(self._span) // self._width + self._overlaps

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        return self._collate([self._block(index, seed) for index in indices], indices, seed)

    def _block(self, index: int, seed: int) -> Array:
        start = min(index * self._width, len(self._span) - self._width)
        if self._is_random:
            start = int(generator(seed, index).integers(len(self._span) - self._width, endpoint=True))
        ids = self._stream.read(self._span[start], self._span[start] + self._width)
        return np.concatenate([self._before, ids, self._after]).astype(np.int64)
