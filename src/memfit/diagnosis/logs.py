"""Read a log of any size as pieces of text, and clean its lines.

Cleaning strips what terminals, launchers, loggers and web pages put around a program's own output. Every repetition
in a pattern here is bounded, so that no text can take more than linear time.
"""

import codecs
import html
import io
import json
import re
import string
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from memfit.core.compression import damage_errors, decompressed
from memfit.core.errors import InputError
from memfit.core.units import KIB, MIB

PIECE_SIZE = 64 * KIB
_MAX_NOTEBOOK_SIZE = 64 * MIB  # A larger one is read as plain text, so that memory stays bounded.

_ESCAPE = r"(?:\x1b|\\(?:x1[bB]|u001[bB]|033|e)|\^\[|#033|[\u241b\ufffd])"
_CODES = re.compile(
    rf"{_ESCAPE}(?:\[[0-9;?]{{0,40}}[A-Za-z]|\][^\x07\x1b\n]{{0,400}}(?:\x07|\x1b\\))"
    r"|\[\d[\d;]{0,40}m|[\x00\ufeff\u200b]"  # Pasting loses the escape itself, and keeps the rest.
    r"|<(?:/?(?:span|b|code|pre|font)|div|p)\b[^<>\n]{0,200}>"
    r'|\{"log": ?"|", ?"stream": ?"std(?:err|out)", ?"time": ?"[^"\n]{1,40}"\}'  # Docker's log file.
)
# In JSON or a repr. A small letter after it is more likely a Windows path: torch\nn.
_ESCAPED_BREAK = re.compile(r"\\{1,2}[nr](?:(?![a-z_])|(?=torch\.))|<br ?/?>|</(?:p|div)>")
_ESCAPED_QUOTE = re.compile(r'\\{1,7}"')
_ESCAPED_LETTER = re.compile(r"\\u([0-2][0-9a-f]{3})")
_WINDOWS_PATH = re.compile(r"\\[A-Za-z]")
_CUT_FRAME = re.compile(r'File "(?![^"]{0,900}", line \d{1,7}, in )')
_ENTITY = re.compile(r"&(?:[a-z]{2,6}|#\d{2,5}|#x[0-9a-fA-F]{2,4});")
_LINK = re.compile(r"\[([^\[\]\n]{1,300})\]\((?:https?|file|vscode[\w-]{0,30}):[^\s)]{0,900}\)")
_SPEAKER = (
    r"\[(?:rank|default) ?\d{1,5}\]:?|\([\w. -]{0,60}pid=\d{1,9}[^()]{0,60}\)|\[\d{1,4},\d{1,5}\]<std(?:err|out)>:"
    r"|\d{1,4}:(?= )|(?!fp16|bf16)[a-z][\w.-]{0,40}\d:(?= )|[\w-]{1,40}\d +\||\[pod/[\w./-]{1,200}\]"
)
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_PREFIX = re.compile(
    rf"\s*(?:(?P<speaker>{_SPEAKER})|>|\[?(?:\d{{4}}[-/])?\d\d[-/]\d\d(?:[-/]\d{{4}})?[T ]{_CLOCK}\]?:?|\[?{_CLOCK}\]?"
    rf"|[EWIF]\d{{4}} {_CLOCK} +\d{{1,20}} [^\s\]]{{1,200}}\]|\[?(?:ERROR|WARNING|INFO|CRITICAL|stderr|stdout)\b\]?:?"
    rf"|[A-Z][a-z]{{2}} {{1,2}}\d\d? {_CLOCK} [\w.-]{{1,64}} [\w.@-]{{1,64}}(?:\[\d{{1,9}}\])?:"  # syslog
    rf"|(?:[^\t]{{1,200}}\t){{2}}(?=\d{{4}}-\d\d-\d\dT{_CLOCK})"  # GitHub's job and step
    r"|\d{1,7}\.\ds\s{1,9}\d{1,7}(?=\s|$)|(?<=stderr|stdout) [FP](?= |$)"  # Kaggle, and Kubernetes
    r"|\[[A-Za-z][\w.-]{0,40}\]:?(?= |$)|#(?= )"
    r"|\[[\w|]{1,40}\.py:\d{1,6}\]|\[ {0,8}\d{1,9}\.\d{6}\]|[E-](?= ))"
)
_MOST_PREFIXES = 12
_BOX_ROW = re.compile(r"[│┃|]( .*)")
_BOX_CODE = re.compile(r"(?:[❱>] *)?\d{1,6}(?: |$)")
_BOX_HEADER = re.compile(r":\d{1,6} ?in ?[\w<]")
_BOX_WITHOUT_FILE = re.compile(r"^in ([\w<>]{1,200}):(\d{1,6})$")
_BOX_SPLIT_NUMBER = re.compile(r"\.py:\d{0,6}$")

_KEPT = (string.ascii_letters + string.digits + ".,;:=()<_-").encode()
_DROPPED = bytes(set(range(256)) - set(_KEPT))
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())


class Line(NamedTuple):
    speaker: str
    """The rank or worker that wrote it, where the log says."""
    text: str


@contextmanager
def opened(name: str) -> Iterator[Iterator[bytes]]:
    """The file's bytes, decompressed, in at least one piece. `-` is standard input."""
    try:
        if name == "-":
            yield _pieces(sys.stdin.buffer)
            return
        with Path(name).expanduser().open("rb") as stream:
            yield _pieces(stream)
    except FileNotFoundError:
        raise InputError(f"There is no file {name!r}. Give a log or a snapshot, or - for standard input.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}. Give a log or a snapshot.") from None


def _pieces(stream: Any) -> Iterator[bytes]:
    buffered = io.BufferedReader(stream)  # Unlike a pipe's own, its `peek` waits for enough bytes to tell the format.
    try:
        file, held = decompressed(buffered, buffered.peek()), b""
        with suppress(*damage_errors() if file is not buffered else ()):  # What came before the damage still counts.
            while more := file.read1(PIECE_SIZE - len(held)):
                if len(held := held + more) == PIECE_SIZE:
                    yield held
                    held = b""
        yield held
    finally:
        if not stream.closed:
            buffered.detach()  # Or it would close standard input.


def decoded(pieces: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Every OOM message is ASCII, so a byte that cannot be decoded is only replaced. Crashes leave runs of zeros."""
    try:
        b"\n".decode(encoding, "replace")  # Unlike `iterdecode`, it refuses a codec that is not for text.
        yield from (text.replace("\0", "") for text in codecs.iterdecode(pieces, encoding, "replace"))
    except LookupError:
        raise InputError(f"--encoding: {encoding!r} is not a text encoding. Give one such as utf-16.") from None
    except UnicodeError as error:
        raise InputError(f"--encoding: the log is not {encoding} text ({error}). Leave the flag out.") from None


def pieces_of(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_SIZE] for start in range(0, len(text), PIECE_SIZE))


def outputs_and_code(pieces: Iterator[str]) -> tuple[Iterator[str], str]:
    """Of a notebook, what its cells printed, and their code. Anything else, a cut-off notebook too, is all output."""
    held = [next(pieces, "")]
    if held[0].lstrip("\ufeff\ufffd \t\r\n").startswith("{") and '"cell' in held[0]:
        while len(held) * PIECE_SIZE <= _MAX_NOTEBOOK_SIZE and (piece := next(pieces, None)) is not None:
            held.append(piece)
        with suppress(ValueError, RecursionError, TypeError, KeyError, AttributeError):
            cells = json.loads("".join(held).lstrip("\ufeff\ufffd"))["cells"]
            code = "\n".join("".join(cell.get("source", "")) for cell in cells if cell.get("cell_type") == "code")
            return pieces_of("\n".join(_printed(each) for cell in cells for each in cell.get("outputs", ()))), code
    return chain(held, pieces), ""


def _printed(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        return "\n".join(output.get("traceback") or [f"{output.get('ename')}: {output.get('evalue')}"])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


def squeeze(text: str) -> str:
    """Without spaces, case or markup, a message reads the same however it was wrapped."""
    return text.encode("ascii", "ignore").translate(_LOWER, _DROPPED).decode()


def clean_lines(text: str) -> list[Line]:
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), _CODES.sub("", text)).replace("\xa0", " ")
    text = _LINK.sub(r"\1", _ESCAPED_QUOTE.sub('"', _ESCAPED_BREAK.sub("\n", text)))
    text = _ESCAPED_LETTER.sub(lambda match: chr(int(match[1], 16)), text)
    lines, speaker = [], ""
    for row in filter(None, map(str.strip, _unwrapped(text.splitlines()))):
        line = row.replace("\\_", "_") if "\\_" in row and not _WINDOWS_PATH.search(row) else row  # Markdown
        start, named = 0, ""
        for _ in range(_MOST_PREFIXES):
            if not (prefix := _PREFIX.match(line, start)):
                break
            start, named = prefix.end(), named + (prefix["speaker"] or "")
        speaker = named or speaker  # The rest of a wrapped line has no prefix.
        lines.append(Line(speaker, line[start:].strip()))
    return lines


def _unwrapped(rows: list[str]) -> list[str]:
    """A terminal breaks every line at one column. A frame's header that is cut at the widest row gives that away."""
    width = max(map(len, rows), default=0)
    if not any(len(row) == width and _CUT_FRAME.search(row) for row in rows):
        return rows
    return "".join(row if len(row) == width and not row.endswith("  ") else row + "\n" for row in rows).splitlines()


def unboxed(lines: Iterable[str]) -> Iterator[str]:
    """rich draws a traceback in a box, and breaks a frame's path, line number or function over its rows."""
    header = ""
    for line in lines:
        box = _BOX_ROW.match(line)
        row = box[1].strip("│┃| ") if box else line
        row = _BOX_WITHOUT_FILE.sub(r"<string>:\2 in \1", row) if box else row
        is_header = box and row and (not _BOX_CODE.match(row) or _BOX_SPLIT_NUMBER.search(header))
        if is_header and (not _BOX_HEADER.search(header) or row.isidentifier()):
            header = header[-500:] + row
            continue
        if header:
            yield _BOX_HEADER.sub(lambda match: re.sub(" ?in ?", " in ", match[0], count=1), header)
        header = row if is_header else ""
        if not is_header:
            yield row.replace("│", " ") if box else row
    yield header
