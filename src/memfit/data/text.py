"""Plain text: an example for each line, or one stream of tokens or raw bytes that is served in blocks."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from memfit.core.errors import InputError
from memfit.core.units import MIB
from memfit.data.batches import Examples, LanguageCollator, generator
from memfit.data.columns import TEXT, Cells, is_missing
from memfit.data.files import File
from memfit.data.records import Notes, Text, UnusableRowError
from memfit.data.store import Array, Example, Store, cached_store
from memfit.data.tokenizing import Setup, in_groups, is_byte_tokenizer
from memfit.tasks.base.batches import Batch, Extent

_PIECE_CHARACTERS = 2**14
_NEGLIGIBLE_SHARE = 0.01
# Tokenizers start a token at a lone space, so a cut there gives the tokens of the uncut text.
_LAST_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


def read_text(cells: Cells) -> Text:
    """An empty one loses nothing, unless the row has its text in another column."""
    if is_missing(cells.parts["text"]) and all(is_missing(cells.all.get(column)) for column in TEXT):
        raise UnusableRowError("with no text", advice=None)
    return Text(cells.where, cells.text("text"))


def read_lines(file: File) -> Iterator[Text]:
    lines = enumerate(map(str.strip, file.lines()), 1)
    return (Text(f"{file.name}, line {number}", line) for number, line in lines if line)


def read_document(file: File) -> Iterator[Text]:
    held = ""
    for piece in file.pieces():
        if held and piece.strip():
            yield Text(file.name, held, ends_document=False)
            held = ""
        held += piece
    yield Text(file.name, held.rstrip() + "\n")  # Editors differ on how a file ends, which must not change examples.


def encode_lines(records: Iterable[Text], setup: Setup, notes: Notes) -> Iterator[Example]:
    before, after = setup.frame if setup.masks_tokens else (setup.frame[0], setup.ending)
    for group in in_groups(records):
        texts = [setup.clipped(record.text, setup.seq).rstrip("\r\n") for record in group]
        for record, words in zip(group, setup.ids(texts), strict=True):
            ids = before + words + after
            if not words or (len(ids) < 2 and not setup.masks_tokens):
                notes.count_example("have no token to predict, and are skipped", record.where)
                continue
            if len(ids) > setup.seq:
                notes.truncate("--seq", setup.seq, record.where)
                # A causal model must not learn to stop where a line was cut.
                ids = truncated(ids, setup.seq, after if setup.masks_tokens else [])
            yield {"input_ids": ids}


def truncated(ids: list[int], length: int, ending: list[int]) -> list[int]:
    return (ids[: max(0, length - len(ending))] + ending)[:length]


def encode_stream(records: Iterable[Text], setup: Setup, notes: Notes) -> Iterator[Example]:
    opening, starts_document = [] if setup.masks_tokens else setup.frame[0], True
    for group in in_groups(_pieces(records)):
        stream: list[int] = []
        for piece, ids in zip(group, setup.ids([piece.text for piece in group]), strict=True):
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


class RawBytes:
    """A file that is read and not mapped: a mapped file that its owner shortens kills the process."""

    def __init__(self, path: Path, digest: str) -> None:
        self._path, self.token_count, self.digest = path.resolve(), path.stat().st_size, digest

    def tokens(self, start: int, stop: int) -> Array:
        try:
            content = np.fromfile(self._path, np.uint8, stop - start, offset=start)
        except OSError as error:
            raise InputError(f"{self._path} can no longer be read: {error}. Put it back, then resume.") from error
        if len(content) < stop - start:
            raise InputError(f"{self._path} became shorter during the run. Put it back as it was, then resume.")
        return content


def open_bytes(file: File, digest: str, setup: Setup) -> Store | RawBytes:
    """A compressed file has no random access, so it is decompressed into the cache."""
    if not setup.options.legacy_reading:
        file.refuse_web_page()
    with file.open() as (stored, stream):
        if stream is stored:
            return RawBytes(file.path, digest)

    def blocks() -> Iterator[Example]:
        for block in itertools.chain([b""], file.blocks(MIB)):  # An empty file still has the column.
            setup.progress(f"Decompressing {file.name}", file.read_bytes, file.size_bytes)
            yield {"input_ids": block}

    return cached_store(("decompressed", digest), blocks())


class Blocks(Examples):
    """The blocks of the stream's `span`. In training on bytes, each is a window at a random place."""

    def __init__(self, name: str, stream: Store | RawBytes, span: range, setup: Setup) -> None:
        self._stream, self._span, self.digest = stream, span, (stream.digest, len(span))
        self.is_bytes = is_byte_tokenizer(setup.tokenizer)
        self._is_random = self.is_bytes and not setup.is_evaluation
        self._before, self._after = setup.frame if setup.masks_tokens else ([], [])
        self._collate = LanguageCollator(setup, has_mask=False)
        self._width = setup.seq - len(self._before) - len(self._after)
        unit = "bytes" if self.is_bytes else "tokens"
        if len(span) < 2:
            amount = f"has too few {unit} ({len(span)})" if stream.token_count else "is empty"
            raise InputError(f"{name} {amount}: there is nothing to predict. Give more text.")
        if setup.is_evaluation:
            self._width = min(self._width, len(span))
        elif len(span) < self._width:
            raise InputError(
                f"{name} has {len(span):,} {unit} to train on, fewer than one block of {setup.seq:,}. "
                f"Give more text, --seq {len(span)} or less, or --line-by-line."
            )
        self.extent = Extent(len(self._before) + self._width + len(self._after), None, is_padded=False)
        left = 0 if self._is_random else len(span) % self._width
        may_overlap = not (setup.is_evaluation or setup.options.legacy_reading)  # Evaluation would score it twice.
        self._overlaps = may_overlap and left > _NEGLIGIBLE_SHARE * len(span)
        shape = "random windows of {:,} to an epoch" if self._is_random else "blocks of {:,}"
        self.note = f"{name}: {len(span):,} {unit}, in {len(self):,} {shape.format(self.extent.seq)}."
        if self._overlaps:
            self.note += " The last overlaps the one before it."
        elif left:
            self.note += f" The last {left:,} {unit} do not fill a block, and are skipped."

    def __len__(self) -> int:
        return len(self._span) // self._width + self._overlaps

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        return self._collate([self._block(index, seed) for index in indices], indices, seed)

    def _block(self, index: int, seed: int) -> Array:
        start = min(index * self._width, len(self._span) - self._width)
        if self._is_random:
            start = int(generator(seed, index).integers(len(self._span) - self._width, endpoint=True))
        ids = self._stream.tokens(self._span[start], self._span[start] + self._width)
        return np.concatenate([self._before, ids, self._after]).astype(np.int64)
