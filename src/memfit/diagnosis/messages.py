"""Find the messages of `wordings.toml` in a text, and read their figures."""

import dataclasses
import functools
import html
import re
import string
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

from memfit.core.diagnosis import Cause, Confidence
from memfit.diagnosis.stacks import Frame, rows

# JOINED: Strip what terminals, launchers, loggers and web pages put around a program's own lines.
#
# Every repetition in a pattern here is bounded, so that no text can take more than linear time.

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


_NUMBER = r"(?<!\d)(?<!\d[.,])(\d{1,24}(?:\.\d{0,6}|,\d\d)?)"
_PLACEHOLDERS = {
    "{size}": _NUMBER + r"([kmgtpe][i1l]?b|[kmgt]|bytes|b)",
    "{count}": r"(\d{1,3}(?:,\d{3}){1,6}|\d{1,20})()",
}
_LONGEST_MESSAGE = 4000  # A line for each of a hundred processes.
_MOST_MESSAGES = 64
_UNDERFLOW_BYTES = 2**63
_TEST_IN_CODE = re.compile(r"""["'] {1,3}(?:not )?in (?:str\(|[\w.]{1,30}(?:\[0\])?(?::(?!//)|\)| or | and ))""")


@dataclass(frozen=True)
class Figures:
    """In bytes. None where the message does not say."""

    requested: int | None = None
    capacity: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    free: int | None = None
    allowed: int | None = None
    own: int | None = None
    """All that this process holds, by the driver's count."""
    processes: tuple[int, ...] = ()
    outside: int | None = None
    """On MPS, what this process holds outside the allocator."""
    reservable: int | None = None
    more_than: int | None = None
    """In place of a request that is too large to print."""

    @property
    def stranded(self) -> int | None:
        """Reserved but not allocated. Before it fails, the allocator has given back all that it could."""
        return None if self.reserved is None or self.allocated is None else max(self.reserved - self.allocated, 0)

    @property
    def count(self) -> int:
        return sum(
            each is not None for each in (self.requested, self.capacity, self.allocated, self.reserved, self.free)
        )


@dataclass(frozen=True)
class Wording:
    backend: str
    strength: int = 3
    anchors: list[str] = field(default_factory=list)
    start: str = ""
    line: str = ""
    figures: str = ""
    causes: list[Cause] = field(default_factory=list)
    confidence: Confidence = "low"
    says: str = ""
    note: str = ""
    remedy: str = ""
    decided_by: str = ""
    is_one_tensor: bool = False
    is_whole_program: bool = False
    is_outside_allocator: bool = False
    is_backend_assumed: bool = False

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        phrases = rows("wordings.toml")["phrases"]
        return re.compile(re.sub(r"\{([a-z]+)\}", lambda name: phrases[name[1]], self.start or self.line), re.MULTILINE)


@dataclass(frozen=True)
class Message:
    wording: Wording
    figures: Figures
    line_index: int

    @property
    def rank(self) -> tuple[int, int]:
        return self.wording.strength, self.figures.count


@functools.cache
def wordings() -> list[Wording]:
    return [Wording(**row) for row in rows("wordings.toml")["wording"]]


def best_message(lines: list[Line], among: Iterable[Wording]) -> Message | None:
    """The strongest, then the most complete, then the first: the later ones are usually its consequences."""
    by_speaker = defaultdict(list)
    for index, line in enumerate(lines):
        if not _TEST_IN_CODE.search(line.text):
            by_speaker[line.speaker].append(index)
    found = (message for indices in by_speaker.values() for message in _messages(lines, indices, among))
    return max(found, key=lambda message: (message.rank, -message.line_index), default=None)


def with_backend(wording: Wording, around: str) -> Wording:
    """Where the words fit several backends, take the one that the text `around` them shows, and say so."""
    if not wording.is_backend_assumed:
        return wording
    marks = rows("wordings.toml")["marks"]
    shown = next(((backend, mark[0]) for backend in marks if (mark := re.search(marks[backend], around))), None)
    backend, how = (
        (shown[0], f"it is taken from `{shown[1].strip()}`") if shown else (wording.backend, "CUDA is assumed")
    )
    note = f"{wording.note} The message names no backend, so {how}.".strip()
    return dataclasses.replace(wording, backend=backend, note=note)


def _messages(lines: list[Line], indices: list[int], among: Iterable[Wording]) -> Iterator[Message]:
    squeezed, spaced = [squeeze(lines[i].text) for i in indices], [lines[i].text + "\n" for i in indices]
    forms = [("".join(parts), list(accumulate(map(len, parts)))) for parts in (squeezed, spaced)]
    for wording in among:
        text, line_ends = forms[bool(wording.line)]
        matches = list(islice(wording.pattern.finditer(text), _MOST_MESSAGES))
        for match in matches:
            body = _own_text(text[match.start() : match.start() + _LONGEST_MESSAGE], wording)
            yield Message(wording, _figures(body, wording), indices[bisect_right(line_ends, match.start())])


def _own_text(text: str, wording: Wording) -> str:
    """Up to where the next message asks for memory, so that a cut-off one does not borrow its figures."""
    patterns = _patterns(wording.figures)
    requests = [*patterns.get("requested", ()), *patterns.get("more_than", ())]
    starts = sorted(match.start() for pattern in requests for match in pattern.finditer(text))
    return text[: starts[1]] if len(starts) > 1 else text


def _figures(text: str, wording: Wording) -> Figures:
    found: dict[str, Any] = {}
    for name, patterns in _patterns(wording.figures).items():
        matches = sorted((match for pattern in patterns for match in pattern.finditer(text)), key=re.Match.start)
        sizes = [_bytes(*match.groups()) for match in matches]
        # A subtraction below zero prints as 17179869184.00 GiB. Only as a request does that mean something.
        sizes = [size for size in sizes if size < _UNDERFLOW_BYTES or name == "requested"]
        if sizes:
            found[name] = tuple(sizes) if name == "processes" else sizes[0]
    unallocated = found.pop("unallocated", None)
    if unallocated is not None and "allocated" in found:
        found["reserved"] = found["allocated"] + unallocated
    figures = Figures(**found)
    return dataclasses.replace(figures, requested=figures.requested or None, capacity=figures.capacity or None)


def _bytes(number: str, unit: str) -> int:
    if not unit:
        return int(number.replace(",", ""))
    return round(Decimal(number.replace(",", ".")) * 1024 ** "bkmgtpe".index(unit[0]))


@functools.cache
def _patterns(table: str) -> dict[str, list[re.Pattern[str]]]:
    def compiled(pattern: str) -> re.Pattern[str]:
        return re.compile(re.sub(r"\{size\}|\{count\}", lambda match: _PLACEHOLDERS[match[0]], pattern))

    figures = rows("wordings.toml")["figures"].get(table, {})
    return {name: [compiled(pattern) for pattern in patterns] for name, patterns in figures.items()}


# JOINED: Read the frames of the traceback that belongs to a message: Python's, IPython's, rich's or pytest's.

_HEADER = re.compile(
    r"(?:\.py|<(?:ipython-input-[\w-]{1,40}|stdin|string)>|(?:Cell|Input) In ?\[\d{1,6}\])[\"'”]?"
    r"(?:,\s{0,3}line\s{0,3}(\d{1,7})|:(\d{1,7}))?(?:[,:]?\s{1,3}in\s{1,3}([\w.<>]{1,200})|(?<=\d)(?<!py:\d)$)",
    re.MULTILINE,
)
_PATH = re.compile(r"[^\s\"'“]*")
_MARKED = re.compile(r"^(?:-{1,6}>|❱|>) {0,6}(\d{1,7})(.*)", re.MULTILINE)
_EXCEPTION = re.compile(r"[\w.]{0,80}(?:Error|Exception|Interrupt)(?::(?! Caught )|$)")
_MESSAGE = re.compile(r"(?:CUDA|HIP|XPU|MPS backend) out of memory|\b\w{0,40}Error: ")
_OPERATION = re.compile(r"\w\((?:.*\)|$| +#)| @ |^\s*[\w.]+ (?:= [a-z_][\w.]*(?:\[.*\])? [-+*/]|[-+*/]=) \w")
"""A call, or arithmetic on a variable. A printed setting, as in `batch = 8`, is neither."""
_LARGEST_GAP = 8000
"""Frames that lie further apart than this many characters are not of one traceback."""
_LINES_OF_A_FRAGMENT = 4


def frames_around(lines: list[Line], index: int) -> list[Frame]:
    """The outermost first. They come before the message, or failing that after it."""
    speaker = lines[index].speaker
    earlier = list(unboxed(line.text for line in lines[:index] if line.speaker == speaker))
    later = list(unboxed(line.text for line in lines[index + 1 :] if line.speaker == speaker))
    while earlier and (not earlier[-1] or _EXCEPTION.fullmatch(earlier[-1])):  # A class, with its message wrapped.
        earlier.pop()
    start = next((at + 1 for at in reversed(range(len(earlier))) if _EXCEPTION.match(earlier[at])), 0)
    own = [*earlier[start:], lines[index].text]
    end = next((at for at, line in enumerate(later) if _EXCEPTION.match(line)), len(later))
    return _frames("\n".join(own), backwards=True) or _frames("\n".join(later[:end]), backwards=False) or _fragment(own)


def _frames(text: str, backwards: bool) -> list[Frame]:
    headers = [match for match in _HEADER.finditer(text) if match[3] or not match[0].startswith(".py")]
    edges = [0, *(match.start() for match in headers), len(text)]
    gaps = [at for at, (start, end) in enumerate(pairwise(edges)) if end - start > _LARGEST_GAP]
    kept = range(max(gaps, default=0), len(headers)) if backwards else range(min(gaps, default=len(headers)))
    frames = [_frame(text, headers[at], edges[at + 2]) for at in kept]
    # A paste may begin inside a frame, below the line that names its file.
    headless = _MARKED.search(text, 0, edges[1]) if frames and not gaps else None
    return [Frame("", 0, "", headless[2].strip()[:300]), *frames] if headless else frames


def _frame(text: str, header: re.Match[str], end: int) -> Frame:
    reversed_stem = _PATH.match(text[max(header.start() - 300, 0) : header.start()][::-1])
    stem = reversed_stem[0][::-1] if reversed_stem else ""
    path = stem + ".py" if header[0].startswith(".py") else re.split('[,":]| in ', header[0])[0]
    body = text[header.end() : min(end, header.end() + _LARGEST_GAP)]
    number, above = int(header[1] or header[2] or 0), ""
    if marked := _MARKED.search(body):
        number, source = number or int(marked[1]), marked[2]
        above = body[: marked.start()].rstrip().rpartition("\n")[2]
    else:
        rest_of_line, _, below = body.partition("\n")
        source = rest_of_line if rest_of_line.startswith(" ") else below.partition("\n")[0]
        source = "" if source.lstrip().startswith(("File ", "/")) else _MESSAGE.split(source)[0]
    function = (header[3] or "<module>").rstrip(".")
    return Frame(re.sub(r"\\+", "/", path), number, function, source.strip(" ^~")[:300], above.strip()[:300])


def _fragment(lines: list[str]) -> list[Frame]:
    """People often paste only the line that failed, and ranks that write at once can leave it inside the message."""
    text = "\n".join(line[:1000] for line in lines[-_LINES_OF_A_FRAGMENT:])
    marked = _MARKED.search(text)
    calls = [line for line in _MESSAGE.split(text)[0].splitlines() if _OPERATION.search(line)]
    source = marked[2] if marked else re.sub(r".*Error *:", "", calls[-1]) if calls else ""
    return [Frame("", 0, "", source.strip()[:300])] if source.strip() else []
