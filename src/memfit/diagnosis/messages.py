"""Find the OOM messages of `wordings.toml` in a log, and read their figures."""

import dataclasses
import functools
import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import accumulate, chain, islice, pairwise
from typing import Any

from memfit.core.diagnosis import Cause, Confidence
from memfit.diagnosis.logs import Line, clean_lines, squeeze
from memfit.diagnosis.stacks import toml_table

_NUMBER = r"(?<!\d)(?<!\d[.,])(\d{1,24}(?:\.\d{0,6}|,\d\d)?)"
_PLACEHOLDERS = {
    "{size}": _NUMBER + r"([kmgtpe][i1l]?b|[kmgt]|bytes|b)",
    "{count}": r"(\d{1,3}(?:,\d{3}){1,6}|\d{1,20})()",
}
_LONGEST_MESSAGE = 4000  # A line for each of a hundred processes.
_MOST_MESSAGES = 64
_UNDERFLOW_BYTES = 2**63
_TEST_IN_CODE = re.compile(r"""["'] {1,3}(?:not )?in (?:str\(|[\w.]{1,30}(?:\[0\])?(?::(?!//)|\)| or | and ))""")
_OVERLAP = 8192
_PIECES_BEFORE = 3
_PATIENCE = 16
"""After this many pieces with a message, only a stronger wording is looked for, and no longer a more complete one."""
_REQUEST = "triedtoallocate"
_SETTINGS_MARKS = "train_batch_size", "batchsizeperdevice"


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
    def unused(self) -> int | None:
        """Reserved but not allocated. Before it fails, the allocator has given back all that it could."""
        return None if self.reserved is None or self.allocated is None else max(self.reserved - self.allocated, 0)

    @property
    def count(self) -> int:
        return sum(
            each is not None for each in (self.requested, self.capacity, self.allocated, self.reserved, self.free)
        )


@dataclass(frozen=True)
class Wording:
    """A row of `wordings.toml`, which explains the fields."""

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
        phrases = toml_table("wordings.toml")["phrases"]
        return re.compile(re.sub(r"\{([a-z]+)\}", lambda name: phrases[name[1]], self.start or self.line), re.MULTILINE)


@dataclass(frozen=True)
class Message:
    wording: Wording
    figures: Figures
    line_index: int

    @property
    def rank(self) -> tuple[int, int]:
        return self.wording.strength, self.figures.count


@dataclass(frozen=True)
class Excerpt:
    text: str
    """Around the message."""
    preamble: str
    """The start of the log, and the last pieces before the message that print a Trainer's settings."""
    requests: int
    """How many failed requests the whole log holds."""


@functools.cache
def wordings() -> list[Wording]:
    return [Wording(**row) for row in toml_table("wordings.toml")["wording"]]


def scan(pieces: Iterable[str]) -> Excerpt | None:
    """Pass once over a log of any size, and keep only the few pieces that matter."""
    before: deque[str] = deque([""], _PIECES_BEFORE)
    preamble: dict[str, str] = {}
    best: tuple[str, str] | None = None
    rank, looks, requests = (-1, 0), 0, 0
    for piece, following in pairwise(chain(pieces, [""])):
        own = squeeze(piece)
        squeezed = own + squeeze(following[:256])
        requests += squeezed.count(_REQUEST, 0, len(own) + len(_REQUEST) - 1)
        weakest = rank[0] + (looks >= _PATIENCE)
        if suspects := _suspects(piece + following[:256], squeezed, weakest):
            message = best_message(clean_lines(before[-1][-_OVERLAP:] + piece + following[:_OVERLAP]), suspects)
            looks += message is not None
            if message and message.rank > rank:
                looks = looks if message.rank[0] == rank[0] else 1
                rank, best = message.rank, ("".join([*before, piece, following]), "\n".join(preamble.values()))
        for mark in ("", *_SETTINGS_MARKS):
            if mark in squeezed and (mark or not preamble):
                preamble[mark] = before[-1][-_OVERLAP:] + piece + following[:_OVERLAP]
        before.append(piece)
    return Excerpt(*best, requests) if best else None


def _suspects(text: str, squeezed: str, weakest: int) -> list[Wording]:
    strong = [wording for wording in wordings() if wording.strength >= weakest]
    present = {anchor for anchor in {anchor for wording in strong for anchor in wording.anchors} if anchor in squeezed}
    return [
        wording
        for wording in strong
        if present.intersection(wording.anchors)
        or (not wording.anchors and "illed" in text and wording.pattern.search(text))
    ]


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
    marks = toml_table("wordings.toml")["marks"]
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

    figures = toml_table("wordings.toml")["figures"].get(table, {})
    return {name: [compiled(pattern) for pattern in patterns] for name, patterns in figures.items()}
