"""Check a snapshot's data, and turn one device's part into blocks and the order in which they come and go.

A trace may begin at any moment, and the segments are those of the end. What was in use at the start is whatever the
trace frees without having allocated it, and whatever is in use at the end that it never allocated.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from memfit.core.allocator_settings import SETTINGS_VARIABLES, AllocatorSettings
from memfit.core.diagnosis import Stage
from memfit.core.errors import InputError
from memfit.diagnosis.stacks import Frame, asking_frames, phase_of, site_of

_MAX_RECORDS = 5_000_000
_RESERVED_SIGN = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_Row = dict[Any, Any]
_MOST_FRAMES = 512
_LONGEST_NAME = 300
_BACKWARD_NODE = re.compile(r"generated::(\w{1,80}Backward\w{0,20})::|(AccumulateGrad)")
BACKWARD_KIND = "gradients and backward's temporaries"
_KINDS: dict[Stage, str] = {
    "load": "weights",
    "checkpoint": "weights",
    "forward": "activations",
    "loss": "activations",
    "eval": "activations",
    "backward": BACKWARD_KIND,
    "optimizer": "optimizer state",
    "unknown": "other",
}
_KINDS_OF_SITES = {"attention": "attention", "logits": "logits", "eval-accumulation": "evaluation's outputs"}


class Origin(NamedTuple):
    """What an allocation's stack says of it."""

    where: str
    kind: str
    phase: Stage = "unknown"
    frames: tuple[Frame, ...] = ()


_NO_STACK = Origin("(no stack was recorded)", "unknown")
_EARLIER = Origin("(allocated before the recording)", "from before the recording")


class _Origins:
    """Stacks repeat, so each distinct one is judged once."""

    def __init__(self) -> None:
        self._by_list: dict[int, Origin] = {}
        self._by_stack: dict[tuple[Frame, ...], Origin] = {}
        self._frames: dict[int, Frame | None] = {}

    def of(self, frames: Any) -> Origin:
        if type(frames) is not list or not frames:
            return _NO_STACK
        if id(frames) not in self._by_list:
            stack = tuple(filter(None, map(self._frame, reversed(frames[:_MOST_FRAMES]))))
            if stack not in self._by_stack:
                self._by_stack[stack] = _judge(stack)
            self._by_list[id(frames)] = self._by_stack[stack]
        return self._by_list[id(frames)]

    def _frame(self, row: Any) -> Frame | None:
        if id(row) not in self._frames:
            self._frames[id(row)] = _read_frame(row) if type(row) is dict else None
        return self._frames[id(row)]


def _read_frame(row: dict[Any, Any]) -> Frame | None:
    """Python's frames, and of C++'s only those that show the backward pass."""
    path, name, line = row.get("filename"), row.get("name"), row.get("line")
    if type(path) is not str or type(name) is not str:
        return None
    path, name = path[-_LONGEST_NAME:].replace("\\", "/"), name[:_LONGEST_NAME]
    if path.endswith(".py") or path.startswith("<"):
        return Frame(path, line if type(line) is int else 0, name)
    if "autograd::Engine::" in name:
        return Frame("torch/csrc", 0, "autograd::Engine")
    node = _BACKWARD_NODE.search(name)
    return Frame("torch/csrc", 0, node[1] or node[2]) if node else None


def _judge(stack: tuple[Frame, ...]) -> Origin:
    if not stack:
        return _NO_STACK
    phase, last = phase_of(stack), asking_frames(stack)[0]
    if phase == "unknown" and last.function in ("__init__", "reset_parameters"):
        phase = "load"
    site = site_of(stack, phase)
    kind = _KINDS_OF_SITES.get(site.causes[0] if site else "", _KINDS[phase])
    return Origin(f"backward, in {last.function}" if last.path == "torch/csrc" else str(last), kind, phase, stack)


class Request(NamedTuple):
    size_bytes: int
    stream: int
    origin: Origin


class Oom(NamedTuple):
    request: Request
    position: int
    """How many events came before it."""
    free_bytes: int | None
    reserved_change_bytes: int
    """Since the start."""


@dataclass
class Recording:
    device_index: int
    settings: AllocatorSettings
    requests: list[Request] = field(default_factory=list)
    at_start: list[int] = field(default_factory=list)
    events: list[int] = field(default_factory=list)
    """`i` allocates `requests[i]`, and `~i` releases it."""
    reserved_changes: list[int] = field(default_factory=list)
    """For each event, what has been reserved since the start."""
    start_reserved_bytes: int = 0
    end_reserved_bytes: int = 0
    peak_reserved_bytes: int = 0
    stranded_bytes: int = 0
    largest_free_bytes: int = 0
    oom: Oom | None = None
    """The last: a program may catch earlier ones and go on."""

    @property
    def room_bytes(self) -> int | None:
        """All that the allocator could have reserved at the OOM. None if there is none, or it does not say."""
        if self.oom is None or self.oom.free_bytes is None:
            return None
        return self.start_reserved_bytes + self.oom.reserved_change_bytes + self.oom.free_bytes

    def levels(self) -> list[int]:
        """What is allocated at the start, and after each event."""
        sizes = [request.size_bytes for request in self.requests]
        changes = (sizes[event] if event >= 0 else -sizes[~event] for event in self.events)
        return list(accumulate(changes, initial=sum(sizes[index] for index in self.at_start)))

    def live_after(self, count: int) -> list[Request]:
        events = self.events[:count]
        live = {*self.at_start, *(e for e in events if e >= 0)} - {~e for e in events if e < 0}
        return [self.requests[index] for index in sorted(live)]


def read_recordings(snapshot: Any, name: str) -> list[Recording]:
    """One for each device that the snapshot says anything of."""
    snapshot = {"segments": snapshot} if type(snapshot) is list else snapshot  # As memory_snapshot() returns it.
    if type(snapshot) is not dict or "segments" not in snapshot:
        raise InputError(f"{name} is a pickle, but not from torch.cuda.memory._dump_snapshot: it has no segments.")
    try:
        recordings = list(_recordings(snapshot))
    except _Malformed as error:
        raise InputError(f"{name} is not a complete memory snapshot: {error}.") from None
    if not recordings:
        raise InputError(
            f"{name} is an empty snapshot. Call torch.cuda.memory._record_memory_history() before the run."
        )
    return recordings


class _Malformed(Exception):
    pass


def _recordings(snapshot: _Row) -> Iterator[Recording]:
    segments, traces = _rows(snapshot["segments"], "segments"), snapshot.get("device_traces", [])
    if type(traces) is not list:
        raise _Malformed("device_traces is not a list")
    lists = [*traces, *(segment.get("blocks") for segment in segments)]
    if sum(len(each) for each in lists if type(each) is list) > _MAX_RECORDS:  # One list may be named many times.
        raise _Malformed(f"it is past the limit of {_MAX_RECORDS:,} events and blocks")
    by_device: dict[int, list[_Row]] = {index: [] for index, trace in enumerate(traces) if trace}
    for segment in segments:
        by_device.setdefault(_number(segment, "device", 0), []).append(segment)
    origins, settings = _Origins(), _settings(snapshot.get("allocator_settings"))
    for index, own in sorted(by_device.items()):
        recording = Recording(index, settings)
        live = _follow(recording, _rows(traces[index], "a trace") if index < len(traces) else [], origins)
        _add_segments(recording, own, live, origins)
        if recording.requests or recording.oom:
            yield recording


def _follow(recording: Recording, trace: list[_Row], origins: _Origins) -> dict[int, int]:
    """Returns what the trace leaves in use, by address."""
    live: dict[int, int] = {}
    requests, reserved = recording.requests, 0
    # Old releases write `free`. Between the other two a block waits for another stream, and cannot be reused.
    for row in trace:
        action = row.get("action")
        if action == "alloc":
            live[_number(row, "addr")] = len(requests)
            recording.events.append(len(requests))
            requests.append(_request(row, origins.of(row.get("frames"))))
        elif action in ("free_completed", "free"):
            if (index := live.pop(_number(row, "addr"), None)) is None:
                recording.at_start.append(index := len(requests))
                requests.append(_request(row, _EARLIER))
            recording.events.append(~index)
        elif action == "oom":
            free_bytes = _number(row, "device_free") if "device_free" in row else None
            request = _request(row, origins.of(row.get("frames")))
            recording.oom = Oom(request, len(recording.events), free_bytes, reserved)
        elif type(action) is str and action in _RESERVED_SIGN:
            reserved += _RESERVED_SIGN[action] * _number(row, "size")
            recording.peak_reserved_bytes = max(recording.peak_reserved_bytes, reserved)
        if len(recording.reserved_changes) < len(recording.events):
            recording.reserved_changes.append(reserved)
    recording.start_reserved_bytes = -reserved
    return live


def _add_segments(recording: Recording, segments: list[_Row], live: dict[int, int], origins: _Origins) -> None:
    for segment in segments:
        address, free_sizes, is_used = _number(segment, "address"), [], False
        for block in _rows(segment.get("blocks"), "a segment's blocks"):
            size_bytes = _number(block, "size")
            if block.get("state") == "inactive":
                free_sizes.append(size_bytes)
            else:
                is_used = True
                if address not in live:
                    origin = origins.of(block.get("frames"))
                    sizes = _number(block, "requested_size", size_bytes), _number(segment, "stream", 0)
                    recording.at_start.append(len(recording.requests))
                    recording.requests.append(Request(*sizes, _EARLIER if origin is _NO_STACK else origin))
            address += size_bytes
        recording.end_reserved_bytes += _number(segment, "total_size")
        recording.stranded_bytes += sum(free_sizes) * is_used
        recording.largest_free_bytes = max([recording.largest_free_bytes, *free_sizes])
    recording.start_reserved_bytes = max(recording.start_reserved_bytes + recording.end_reserved_bytes, 0)
    recording.peak_reserved_bytes += recording.start_reserved_bytes


def _request(row: _Row, origin: Origin) -> Request:
    return Request(_number(row, "size"), _number(row, "stream", 0), origin)


def _settings(table: Any) -> AllocatorSettings:
    for text in map(table.get, SETTINGS_VARIABLES) if type(table) is dict else ():
        if text and type(text) is str and len(text) < 1000:
            with suppress(InputError):
                return AllocatorSettings.parse(text)
    return AllocatorSettings(expandable_segments=type(table) is dict and table.get("expandable_segments") is True)


def _rows(value: Any, what: str) -> list[_Row]:
    if type(value) is not list or any(type(row) is not dict for row in value):
        raise _Malformed(f"{what} should be a list of records")
    return value


def _number(row: _Row, key: str, default: int | None = None) -> int:
    value = row.get(key, default)
    if type(value) is not int or not 0 <= value < 2**64:
        raise _Malformed(f"a record has no whole number for {key}")
    return value
