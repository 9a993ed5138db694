"""One file on disk, as bytes or as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from memfit.core.errors import InputError

PIECE_CHARACTERS = 1 << 16
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
_UNDECODABLE, _UNDECODABLE_MARK = "memfit.mark", "\udfff"
"""An error handler, and the mark that it leaves in the text, where its line can be counted."""
codecs.register_error(_UNDECODABLE, lambda error: (_UNDECODABLE_MARK, getattr(error, "end", 0)))
_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16"


def format_suffix(path: Path) -> str:
    """`.csv` for `Train.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _PACKED_SUFFIXES else path).suffix.lower()


class File:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.name = str(path)
        self._read_bytes = 0
        self._given_encoding = encoding

    @cached_property
    def encoding(self) -> str:
        """One flag serves all the files, and only UTF-8 has its byte order mark or is valid as it beyond ASCII."""
        if not self._given_encoding or self.first_bytes().startswith(codecs.BOM_UTF8):
            return "utf-8"
        with self.unpacked() as stream, suppress(UnicodeDecodeError):
            pieces = codecs.iterdecode(iter(lambda: stream.read(PIECE_CHARACTERS), b""), "utf-8")
            if sum(not piece.isascii() for piece in pieces):
                return "utf-8"
        return self._given_encoding

    @cached_property
    def size_bytes(self) -> int:
        with self.stored() as stream:
            return stream.seek(0, io.SEEK_END)

    @contextmanager
    def stored(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as stream:
                yield stream
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is damaged or cut short: {error}. Copy or compress it again.") from error
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror or error}.") from error

    @cached_property
    def unpacker(self) -> Callable[[IO[bytes]], Any] | None:
        """Chosen by the first bytes, since browsers unpack files and keep their names."""
        with self.stored() as stream:
            start = stream.read(10)
        return next((unpacker for magic, unpacker in _UNPACKERS.items() if re.match(magic, start)), None)

    @contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        with self.stored() as stream:
            yield self.unpacker(stream) if self.unpacker else stream

    def first_bytes(self) -> bytes:
        with self.unpacked() as stream:
            return stream.read(4096)

    def pieces(self) -> Iterator[str]:
        """The text, cut anywhere, with `\\n` for every line end."""
        line = 1
        with self.stored() as stored:
            stream = self.unpacker(stored) if self.unpacker else stored
            try:
                with io.TextIOWrapper(stream, self.encoding, errors=_UNDECODABLE, newline=None) as text:
                    while piece := text.read(PIECE_CHARACTERS):
                        self._read_bytes = stored.tell()
                        self._check(piece, line)
                        line += piece.count("\n")
                        # Files that were joined keep their byte order marks, and DOS tools end a file with Ctrl-Z.
                        if piece := piece.replace("\ufeff", "").removesuffix("\x1a"):
                            yield piece
            except LookupError:
                raise InputError(f"--encoding {self.encoding} is unknown. Give a name such as cp1252.") from None
            except UnicodeError as error:
                raise InputError(f"{self.name} is not {self.encoding}: {error}. {_ENCODING_ADVICE}-le.") from error

    def lines(self) -> Iterator[str]:
        """Each line, without its end."""
        begun: list[str] = []
        for piece in self.pieces():
            *whole, rest = piece.split("\n")
            if whole:
                whole[0] = "".join([*begun, whole[0]])
                begun.clear()
                yield from whole
            begun.append(rest)
        if last := "".join(begun):
            yield last

    def opening(self) -> str:
        """Enough of the text to tell its format by."""
        return next(self.pieces(), "")

    def share_read(self) -> float:
        """How far the latest reader of the text has come."""
        return self._read_bytes / max(1, self.size_bytes)

    def _check(self, piece: str, first_line: int) -> None:
        for mark, cause in (
            (_UNDECODABLE_MARK, f"bytes that are not {self.encoding}. {_ENCODING_ADVICE}"),
            ("\0", f"a zero byte, which {self.encoding} text never holds. {_ENCODING_ADVICE}"),
        ):
            if (place := piece.find(mark)) >= 0:
                line = first_line + piece.count("\n", 0, place)
                before = piece[max(0, place - 30) : place].rpartition("\n")[2]
                raise InputError(f"{self.name}, line {line}: {f'after {before!r} it has ' if before else ''}{cause}.")
