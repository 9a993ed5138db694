"""Open a file or a stream, whatever it is packed and encoded in, and hand its text over in pieces."""

import codecs
import importlib
import io
import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from memfit.core.errors import InputError
from memfit.core.units import KIB, MIB

PIECE_SIZE = 64 * KIB
MAX_NOTEBOOK_SIZE = 64 * MIB
"""A larger one is read as plain text, so that memory stays bounded."""
_PACKERS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}  # Some builds of Python lack the last two.


@contextmanager
def opened(name: str) -> Iterator[Iterator[bytes]]:
    """`-` is standard input."""
    try:
        if name == "-":
            yield _unpacked(sys.stdin.buffer)
            return
        with Path(name).expanduser().open("rb") as stream:
            yield _unpacked(stream)
    except FileNotFoundError:
        raise InputError(f"There is no file {name!r}. Give a log or a snapshot, or - for standard input.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}. Give a log or a snapshot.") from None


def is_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def decoded(first: bytes, rest: Iterable[bytes]) -> Iterator[str]:
    """Every message is ASCII, so a code page need not be known: its other letters are only replaced."""
    return codecs.iterdecode(chain([first], rest), unicode_encoding(first[:4096]) or "utf-8", "replace")


def pieces_of(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_SIZE] for start in range(0, len(text), PIECE_SIZE))


def outputs_and_code(pieces: Iterator[str]) -> tuple[Iterator[str], str]:
    """Of a notebook, what its cells printed, and their code. Anything else, a cut-off notebook too, is all output."""
    held = [next(pieces, "")]
    if held[0].lstrip("\ufeff \t\r\n").startswith("{") and '"cell' in held[0]:
        while len(held) * PIECE_SIZE <= MAX_NOTEBOOK_SIZE and (piece := next(pieces, None)) is not None:
            held.append(piece)
        with suppress(ValueError, RecursionError, TypeError, KeyError, AttributeError):
            cells = json.loads("".join(held).lstrip("\ufeff"))["cells"]
            code = "\n".join("".join(cell.get("source", "")) for cell in cells if cell.get("cell_type") == "code")
            return pieces_of("\n".join(_printed(each) for cell in cells for each in cell.get("outputs", ()))), code
    return chain(held, pieces), ""


def _printed(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        return "\n".join(output.get("traceback") or [f"{output.get('ename')}: {output.get('evalue')}"])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


def _unpacked(stream: Any) -> Iterator[bytes]:
    start = stream.read(PIECE_SIZE)
    packer = next((importlib.import_module(each) for mark, each in _PACKERS.items() if start.startswith(mark)), None)
    if packer is None:
        yield start
        yield from iter(lambda: stream.read(PIECE_SIZE), b"")
        return
    held = b""
    # What was read before a cut or a damaged block still counts.
    damage = EOFError, OSError, zlib.error, getattr(packer, "LZMAError", OSError)
    with suppress(*damage), packer.open(_Rewound(start, stream)) as file:
        while more := file.read1(PIECE_SIZE - len(held)):
            if len(held := held + more) == PIECE_SIZE:
                yield held
                held = b""
    yield held


class _Rewound(io.RawIOBase):
    """A pipe cannot seek back over the bytes that told its format."""

    def __init__(self, start: bytes, rest: Any) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or self._rest.readinto(buffer)


# JOINED: Tell which of Unicode's encodings a log is in.

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def unicode_encoding(start: bytes) -> str | None:
    """By the byte order mark, or by the zeros that UTF-16 puts beside each Latin letter."""
    for mark, name in _MARKS.items():
        if start.startswith(mark):
            return name
    for name, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if high.count(0) > max(2, len(high) / 10) and low.count(0) <= high.count(0) / 10:
            return name
    return None
