"""One file on disk, as bytes or as text, and the kinds of file that memfit refuses."""

import codecs
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from memfit.core.compression import damage_errors, decompressed
from memfit.core.errors import InputError

PIECE_BYTES = 1 << 16
CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
ARROW_SUFFIXES = (".arrow", ".feather")
TABLE_SUFFIXES = (*CSV_SUFFIXES, ".json", *JSON_LINES_SUFFIXES, *PARQUET_SUFFIXES, *ARROW_SUFFIXES)
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")

_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding: --encoding cp1252, utf-16, utf-16-le or utf-32"
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or plain text",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or plain text",
    rb"%PDF-": "a PDF. Save its text as a plain text file",
    rb"\{\\rtf": "rich text. Save it as plain text",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `zstd -d`",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it, and give the folder",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a single image. Give a folder that holds a folder of images for each class",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
}
_WEB_PAGE = re.compile(
    rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)?<(!doctype\s+html|(html|head|body|error)[\s>])"
)


def format_suffix(path: Path) -> str:
    """`.csv` for `Train.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in (".gz", ".gzip", ".bz2", ".xz") else path).suffix.lower()


class File:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.name, self.encoding = path, str(path), encoding or "utf-8"
        self.read_bytes = 0
        """How far its latest reader has come."""

    @contextmanager
    def open(self) -> Iterator[tuple[io.BufferedReader, IO[bytes]]]:
        """The bytes as they are stored, and decompressed."""
        try:
            with self.path.open("rb") as stored:
                yield stored, decompressed(stored, stored.peek(10))
        except damage_errors() as error:
            if cause := getattr(error, "strerror", None):
                raise InputError(f"{self.name} cannot be read: {cause}.") from error
            raise InputError(f"{self.name} is damaged or cut short: {error}. Copy or compress it again.") from error

    @cached_property
    def size_bytes(self) -> int:
        with self.open() as (stored, _):
            return stored.seek(0, io.SEEK_END)

    def digest(self, name: str) -> bytes:
        with self.open() as (stored, _):
            start = hashlib.sha256(name.encode(errors="replace") + b"\0")
            return hashlib.file_digest(stored, lambda: start).digest()

    def blocks(self, size_bytes: int) -> Iterator[bytes]:
        with self.open() as (stored, stream):
            while block := stream.read(size_bytes):
                self.read_bytes = stored.tell()
                yield block

    def first_bytes(self) -> bytes:
        return next(self.blocks(4096), b"")

    def pieces(self) -> Iterator[str]:
        """The text, cut anywhere, with `\\n` for every line end."""
        line, is_ascii = 1, True
        try:
            "a".encode(self.encoding)  # Unlike the decoder, this refuses codecs that are not for text, such as `hex`.
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)(), translate=True)
            for block in self.blocks(PIECE_BYTES):
                if is_ascii:
                    self._refuse_misnamed_utf8(block)
                    is_ascii = block.isascii()
                piece = decoder.decode(block)
                if "\0" in piece:
                    raise self._not_decoded(line, piece.partition("\0")[0], "a zero byte, which is not")
                if line == 1 and piece.startswith("\ufffe"):
                    raise UnicodeError("its byte order is the reverse")
                line += piece.count("\n")
                # Files that were joined keep their byte order marks, and DOS tools end a file with Ctrl-Z.
                yield piece.replace("\ufeff", "").removesuffix("\x1a")
            yield decoder.decode(b"", final=True)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown. Give a name such as cp1252.") from None
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(self.encoding, "ignore")
            raise self._not_decoded(line, before, "bytes that are not") from error
        except UnicodeError as error:
            raise InputError(f"{self.name} is not {self.encoding}: {error}. {_ENCODING_ADVICE}.") from error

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

    def why_not_text(self) -> str | None:
        start = self.first_bytes()
        for magic, cause in _NOT_TEXT.items():
            if re.match(magic, start):
                return cause
        if start.count(0) > max(2, len(start) / 1000) and not re.match(r"(?i)utf.?(16|32)", self.encoding):
            return (
                f"not {self.encoding} text: it has zero bytes, as UTF-16 and UTF-32 do. Give --encoding utf-16 or "
                "utf-32. If it is no text at all, a language model can read it with --tokenizer bytes"
            )
        return None

    def refuse_web_page(self) -> None:
        is_data = format_suffix(self.path) in (*TABLE_SUFFIXES, ".txt", ".md", ".zip", "")
        if is_data and _WEB_PAGE.match(self.first_bytes()):
            raise InputError(
                f"{self.name} is a web page, so its download probably failed, as at a sign-in page. Download it "
                "again. To train on the page itself, give it the suffix .html."
            )

    def _refuse_misnamed_utf8(self, block: bytes) -> None:
        """Other encodings decode almost any bytes, so `café` in UTF-8 would silently become `cafÃ©`."""
        if codecs.lookup(self.encoding).name.startswith("utf-8") or b"\0" in block:
            return
        with suppress(UnicodeDecodeError):
            if not codecs.utf_8_decode(block)[0].isascii() or "\n".encode(self.encoding) != b"\n":
                raise InputError(
                    f"{self.name} is UTF-8, and --encoding {self.encoding} would garble it. Leave --encoding out, and "
                    "save any other data files as UTF-8 too."
                )

    def _not_decoded(self, line: int, before: str, cause: str) -> InputError:
        *lines, start = re.split(r"\r\n?|\n", before)
        place = f"after {start[-30:]!r} it has " if start else ""
        return InputError(f"{self.name}, line {line + len(lines)}: {place}{cause} {self.encoding}. {_ENCODING_ADVICE}.")
