"""Summarise a snapshot and name the cause that it shows. Unlike a log, it says what held the memory.

The summary has the peak, the growth from step to step, and replays with other allocator settings.
"""

import dataclasses
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from memfit.allocator.caching import CachingAllocator, CardFull
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.diagnosis import STAGE_OF_PHASE, Cause, Diagnosis, Growth, Holder, SettingsReplay, SnapshotSummary
from memfit.core.errors import InputError
from memfit.core.forecast import TimelinePoint
from memfit.core.units import ceil_div, format_bytes
from memfit.diagnosis.causes import Clue, diagnose
from memfit.diagnosis.incident import Incident
from memfit.diagnosis.messages import Figures, Wording
from memfit.diagnosis.snapshots import BACKWARD_KIND, Recording, Request
from memfit.diagnosis.stacks import traits_of

_CAUSES: dict[str, Cause] = {
    "weights": "weights",
    "activations": "activations",
    "attention": "attention",
    "logits": "logits",
    "optimizer state": "optimizer-state",
    "evaluation's outputs": "eval-accumulation",
}
_LEAK_SHARE, _GAIN_SHARE, _FRAGMENTED_SHARE = 0.02, 0.03, 0.1
_MOST_HOLDERS = 50
_TIMELINE_POINTS = 120
_LARGEST_REPLAY_BYTES = 2**42  # An expandable segment is mapped page by page.
_PHASES = {stage: phase for phase, stage in STAGE_OF_PHASE.items()}
_MIN_VISITS = 3
_MOST_UNEVEN = 1.6
_MIN_COVERED = 0.6
_MIN_SWING = 3
_MIN_LAYERS = 4


def diagnose_snapshot(recordings: list[Recording], device_index: int | None, name: str) -> tuple[Diagnosis, Incident]:
    recording = _choose(recordings, device_index, name)
    summary = _summarise(recording, name, recordings)
    incident = _incident(recording)
    diagnosis = diagnose(incident, list(_clues(recording, summary)))
    helps, hint = _allocator_hint(summary)
    if recording.oom is None:
        remedies = diagnosis.remedies * (diagnosis.cause == "leak")
        sizes = map(format_bytes, (summary.peak_allocated_bytes, summary.peak_reserved_bytes))
        text = "The snapshot has no OOM in it. Its peak is {} allocated, and {} reserved.".format(*sizes)
        diagnosis = dataclasses.replace(diagnosis, summary=text, remedies=remedies)
    no_history = "The snapshot has only the final state. Call _record_memory_history() before the run to get more."
    diagnosis = dataclasses.replace(diagnosis, snapshots=(summary,), notes=() if recording.events else (no_history,))
    return dataclasses.replace(diagnosis, allocator_hint_helps=helps, allocator_hint=hint), incident


def _choose(recordings: list[Recording], device_index: int | None, name: str) -> Recording:
    """When none is named, the device that ran out, or else the one with the most events."""
    if device_index is None:
        return max(recordings, key=lambda each: (each.oom is not None, len(each.events), each.end_reserved_bytes))
    for recording in recordings:
        if recording.device_index == device_index:
            return recording
    known = ", ".join(str(each.device_index) for each in recordings)
    raise InputError(f"--device-index: {name} has no data for device {device_index}. Choose from: {known}.")


def _incident(recording: Recording) -> Incident:
    """With no OOM, the figures are those of the peak."""
    oom, wording, levels = recording.oom, Wording("cuda"), recording.levels()
    if oom is None:
        return Incident(wording, Figures(allocated=max(levels), reserved=recording.peak_reserved_bytes))
    reserved_bytes = recording.start_reserved_bytes + oom.reserved_change_bytes
    figures = Figures(oom.request.size_bytes, None, levels[oom.position], reserved_bytes, oom.free_bytes)
    origin = oom.request.origin
    settings = traits_of(origin.frames) | ({"alloc_conf": str(recording.settings)} if str(recording.settings) else {})
    return Incident(wording, figures, origin.frames, origin.phase, settings)


def _clues(recording: Recording, summary: SnapshotSummary) -> Iterator[Clue]:
    growth, oom = summary.growth, recording.oom
    if growth and growth.is_steady:
        grown_bytes = growth.allocated_bytes[-1] - growth.allocated_bytes[1]
        if grown_bytes >= _LEAK_SHARE * summary.peak_allocated_bytes:
            where = f", most of it from {growth.holders[0].where}" if growth.holders else ""
            evidence = f"Each step keeps {format_bytes(growth.bytes_per_step)} more than the last{where}."
            is_pile = bool(growth.holders) and _CAUSES.get(growth.holders[0].kind) == "eval-accumulation"
            yield Clue(("eval-accumulation" if is_pile else "leak",), "medium", evidence)
    live = [*recording.live_after(oom.position), oom.request] if oom else []
    if (room_bytes := recording.room_bytes) is not None:
        spare_bytes = room_bytes - sum(request.size_bytes for request in live)
        if spare_bytes > _FRAGMENTED_SHARE * room_bytes:
            evidence = f"The tensors and the request together leave {format_bytes(spare_bytes)} of the GPU unused."
            yield Clue(("fragmentation",), "high", evidence)
    by_kind = Counter({} if oom else summary.bytes_by_kind)
    for request in live:
        by_kind[request.origin.kind] += request.size_bytes
    yield _by_holders(by_kind, "At the OOM, counting the failed request" if oom else "At the peak")


def _by_holders(by_kind: Counter[str], moment: str) -> Clue:
    """What backward made counts for no cause: a stack does not tell a weight's gradient from an activation's."""
    by_cause: Counter[Cause] = Counter()
    for kind, size_bytes in by_kind.items():
        if kind in _CAUSES:
            by_cause[_CAUSES[kind]] += size_bytes
    total = max(by_kind.total(), 1)
    if by_cause.total() < max(total - by_kind[BACKWARD_KIND], total / 2) / 2:
        evidence = "The stacks do not say what most of the memory is for."
        fact = "A recording that starts before the model is built: _record_memory_history(stacks='python')."
        return Clue(("activations", "weights", "optimizer-state"), "low", evidence, decided_by=fact)
    shares = ", ".join(f"{kind} {size_bytes / total:.0%}" for kind, size_bytes in by_kind.most_common(4))
    largest_bytes = max(by_cause.values())
    causes = tuple(cause for cause, size_bytes in by_cause.most_common() if size_bytes >= largest_bytes / 4)
    share = largest_bytes / total
    return Clue(causes, "high" if share > 2 / 3 else "medium" if share > 0.4 else "low", f"{moment}: {shares}.")


def _allocator_hint(summary: SnapshotSummary) -> tuple[bool | None, str | None]:
    if not summary.replays:
        return None, None
    own, *others = summary.replays
    if own.serves_failed_request:
        return None, "From an empty cache the same settings avoid the OOM, so earlier work had fragmented the cache."
    if own.serves_failed_request is False:
        if better := next((each for each in others if each.serves_failed_request), None):
            return True, f"{_spell(better)} is predicted to avoid this OOM. The snapshot does not show what follows."
        return False, "None of the allocator settings that were replayed avoids the OOM."
    best = min(others, key=lambda each: each.peak_reserved_bytes)
    gain_bytes = own.peak_reserved_bytes - best.peak_reserved_bytes
    if gain_bytes < _GAIN_SHARE * own.peak_reserved_bytes:
        return False, "Other allocator settings would not help: none is predicted to reserve much less."
    return True, f"{_spell(best)} is predicted to reserve {format_bytes(gain_bytes)} less."


def _spell(replay: SettingsReplay) -> str:
    return f"PYTORCH_ALLOC_CONF={replay.alloc_conf}" if replay.alloc_conf else "The default allocator"


def _summarise(recording: Recording, file: str, others: Iterable[Recording]) -> SnapshotSummary:
    levels = recording.levels()
    peak = levels.index(max(levels))
    holders = _holders_of(recording.live_after(peak))
    by_kind: Counter[str] = Counter()
    for holder in holders:
        by_kind[holder.kind] += holder.size_bytes
    return SnapshotSummary(
        file=file,
        device_index=recording.device_index,
        events=len(recording.events),
        start_allocated_bytes=levels[0],
        peak_allocated_bytes=levels[peak],
        peak_reserved_bytes=recording.peak_reserved_bytes,
        end_allocated_bytes=levels[-1],
        end_reserved_bytes=recording.end_reserved_bytes,
        stranded_bytes=recording.stranded_bytes,
        largest_free_bytes=recording.largest_free_bytes,
        peak_where=recording.requests[recording.events[peak - 1]].origin.where if peak else "",
        bytes_by_kind=dict(by_kind.most_common()),
        holders=tuple(holders[:_MOST_HOLDERS]),
        timeline=tuple(_timeline(recording, levels)),
        growth=_growth(recording, levels),
        replays=tuple(_replays(recording, levels[peak])),
        peak_bytes_by_device={each.device_index: max(each.levels()) for each in others},
    )


def _holders_of(live: Iterable[Request], less: Iterable[Request] = ()) -> list[Holder]:
    sizes: Counter[tuple[str, str]] = Counter()
    blocks: Counter[tuple[str, str]] = Counter()
    for sign, requests in ((1, live), (-1, less)):
        for request in requests:
            sizes[request.origin[:2]] += sign * request.size_bytes
            blocks[request.origin[:2]] += sign
    return [Holder(*place, size, blocks[place]) for place, size in sizes.most_common() if size > 0]


def _timeline(recording: Recording, levels: list[int]) -> Iterator[TimelinePoint]:
    events = recording.events
    stretch = ceil_div(len(events), _TIMELINE_POINTS) or 1
    for start in range(0, len(events), stretch):
        top = max(range(start, min(start + stretch, len(events))), key=lambda at: levels[at + 1])
        origin = recording.requests[max(events[top], ~events[top])].origin
        reserved_bytes = recording.start_reserved_bytes + recording.reserved_changes[top]
        yield TimelinePoint(_PHASES.get(origin.phase) or "forward", levels[top + 1], reserved_bytes)


def _growth(recording: Recording, levels: list[int]) -> Growth | None:
    if not (boundaries := _step_boundaries(recording, levels)):
        return None
    at_each = [levels[position] for position in boundaries]
    rises = [later - earlier for earlier, later in pairwise(at_each[1:])]
    added = _holders_of(recording.live_after(boundaries[-1]), less=recording.live_after(boundaries[-2]))
    is_steady = len(rises) > 1 and min(rises) > 0
    return Growth(tuple(at_each), statistics.median_low(rises), is_steady, tuple(added[:_MOST_HOLDERS]))


def _replays(recording: Recording, peak_bytes: int) -> Iterator[SettingsReplay]:
    oom = recording.oom
    if not recording.events or peak_bytes + (oom.request.size_bytes if oom else 0) > _LARGEST_REPLAY_BYTES:
        return
    own = recording.settings
    plain = dataclasses.replace(own, expandable_segments=False, max_split_size_mb=None)
    others = [plain, dataclasses.replace(plain, expandable_segments=True)]
    others += [dataclasses.replace(plain, max_split_size_mb=max(mb, own.large_segment_size_mb)) for mb in (512, 128)]
    for settings in dict.fromkeys([own, *others]):
        yield _replay(recording, settings)


def _replay(recording: Recording, settings: AllocatorSettings) -> SettingsReplay:
    """On the GPU that ran out, as far as the failed request. With no OOM, on a GPU that never fills."""
    oom, room_bytes = recording.oom, recording.room_bytes
    requests, events = recording.requests, recording.events
    if oom and room_bytes is not None:
        requests, events = [*requests, oom.request], [*events[: oom.position], len(requests)]
    allocator = CachingAllocator(room_bytes, dataclasses.replace(settings, per_process_memory_fraction=1.0))
    blocks, peak_bytes = {}, 0
    try:
        for event in (*recording.at_start, *events):
            if event >= 0:
                blocks[event] = allocator.allocate(*requests[event][:2])
                peak_bytes = max(peak_bytes, allocator.reserved_bytes)
            else:
                allocator.release(blocks.pop(~event))
    except CardFull:
        return SettingsReplay(str(settings), peak_bytes, False)
    return SettingsReplay(str(settings), peak_bytes, None if room_bytes is None else True)


def _step_boundaries(recording: Recording, levels: list[int]) -> list[int]:
    """For the same point of each step, the number of events before it. Empty if nothing repeats.

    A recording does not mark steps. A request that is made once a step returns at even intervals all through it.
    One that is made once a layer does not, except in a lone forward or backward pass.
    """
    for uses_size in (True, False):  # Sizes change with each batch's length, where lines do not.
        visits = defaultdict(list)
        for position, event in enumerate(recording.events):
            if event >= 0:
                request = recording.requests[event]
                visits[id(request.origin), request.size_bytes * uses_size].append(position)
        regular = [positions for positions in visits.values() if _is_regular(positions, len(recording.events))]
        if regular:
            ((count, _),) = Counter(map(len, regular)).most_common(1)
            boundaries = min(positions for positions in regular if len(positions) == count)
            return boundaries if _is_a_step(recording, levels, *boundaries[-2:]) else []
    return []


def _is_regular(positions: list[int], events: int) -> bool:
    if len(positions) < _MIN_VISITS:
        return False
    gaps = [later - earlier for earlier, later in pairwise(positions)]
    return max(gaps) <= _MOST_UNEVEN * min(gaps) and sum(gaps) + max(gaps) >= _MIN_COVERED * events


def _is_a_step(recording: Recording, levels: list[int], start: int, end: int) -> bool:
    """And not a layer: it ends near where it began, or it has layers of its own."""
    within = levels[start : end + 1]
    if max(within) - min(within) >= _MIN_SWING * abs(within[-1] - within[0]):
        return True
    origins = [recording.requests[event].origin for event in recording.events[start:end] if event >= 0]
    visits = Counter(id(origin) for origin in origins if origin.frames)
    return 2 * sum(count for count in visits.values() if count >= _MIN_LAYERS) > len(origins) and len(visits) > 1
