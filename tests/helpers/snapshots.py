"""Replay real `torch.cuda.memory._dump_snapshot` files through the allocator model.

The model is given the requests, the script's calls of `empty_cache`, and an address for each segment that it
decides to take. Which block serves a request, and when memory is taken or given back under pressure, is its own doing.
"""

import gzip
import json
import pickle
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NoReturn

from memory_errors import THIRD_PARTY_FILES

from memfit.allocator.blocks import SMALL_REQUEST_BYTES, SMALL_SEGMENT_BYTES, Block, block_bytes
from memfit.allocator.caching import CachingAllocator
from memfit.allocator.segments import ExpandableSegments
from memfit.core.allocator_settings import AllocatorSettings

_RESERVED_SIGN = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}

Record = dict[str, Any]


@dataclass(frozen=True)
class SnapshotResult:
    name: str
    settings: AllocatorSettings
    streams: int
    start_reserved_bytes: int
    capacity_bytes: int | None
    """Inferred, and only for a run that filled its card."""
    retries: int
    requests: int
    same_address: int
    """How many requests got the very address that they got on the GPU."""
    same_reserved: int
    """After how many requests the model held as many bytes as PyTorch did."""
    measured_peak_bytes: int
    predicted_peak_bytes: int

    @property
    def error(self) -> float:
        return self.predicted_peak_bytes / self.measured_peak_bytes - 1


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a snapshot holds only plain data, but this one refers to {module}.{name}")


class _RecordedAddresses:
    """Offers the address that the real driver gave for the current request. Any other segment lies out of the way."""

    def __init__(self) -> None:
        self.offer: int | None = None
        self._spare_address = 0

    def __call__(self, size_bytes: int) -> int:
        address, self.offer = self.offer, None
        if address is None:
            address = self._spare_address = self._spare_address - size_bytes
        return address


def load(path: Path) -> Record:
    with gzip.open(path) as file:
        return _PlainDataUnpickler(file).load()


def recorded() -> Iterator[tuple[Record, Path]]:
    """Each real snapshot's row in the index, and its file."""
    folder = THIRD_PARTY_FILES / "snapshots"
    return ((row, folder / row["file"]) for row in json.loads((folder / "index.json").read_text()))


def compare_all() -> list[SnapshotResult]:
    return [compare(file.name.removesuffix(".pickle.gz"), load(file), row["device"]) for row, file in recorded()]


def compare(name: str, snapshot: Record, device: int = 0) -> SnapshotResult:
    events = snapshot["device_traces"][device]
    settings = AllocatorSettings.parse(snapshot.get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", ""))
    segments, in_use = _rewind([row for row in snapshot["segments"] if row["device"] == device], events)
    if not settings.expandable_segments:
        _add_slivers(in_use, segments, events)
    start_bytes = sum(segment["total_size"] for segment in segments)
    changes = (_RESERVED_SIGN.get(event["action"], 0) * event.get("size", 0) for event in events)
    measured = list(accumulate(changes, initial=start_bytes))
    emptied_at, capacity_bytes = _explain_releases(events, measured)

    addresses = _RecordedAddresses()
    allocator = CachingAllocator(capacity_bytes, settings, oldest_first=False, place_segment=addresses)
    blocks = _restore(allocator, addresses, segments, in_use)
    requests = same_address = same_reserved = 0
    peak_bytes = allocator.reserved_bytes
    for index, event in enumerate(events):
        if index in emptied_at:
            allocator.empty_cache()
        elif event["action"] in ("segment_alloc", "segment_map"):
            addresses.offer = event["addr"]
        elif event["action"] == "free_completed":
            allocator.release(blocks.pop(event["addr"]))
        elif event["action"] == "alloc":
            if same_address < requests:
                addresses.offer = None  # Once the layouts differ, a real address may lie in a segment still held.
            block = blocks[event["addr"]] = allocator.allocate(event["size"], event["stream"])
            addresses.offer = None
            requests += 1
            same_address += block.address == event["addr"]
            same_reserved += allocator.reserved_bytes == measured[index]
            peak_bytes = max(peak_bytes, allocator.reserved_bytes)
    return SnapshotResult(
        name=name,
        settings=settings,
        streams=len({event["stream"] for event in events}),
        start_reserved_bytes=start_bytes,
        capacity_bytes=capacity_bytes,
        retries=allocator.retries,
        requests=requests,
        same_address=same_address,
        same_reserved=same_reserved,
        measured_peak_bytes=max(measured),
        predicted_peak_bytes=peak_bytes,
    )


def _rewind(final_segments: list[Record], events: list[Record]) -> tuple[list[Record], dict[int, int]]:
    """Undo the trace. Returns the segments held before it, and the size at each address then in use."""
    segments = {segment["address"]: dict(segment) for segment in final_segments}
    in_use = {}
    for segment in final_segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                in_use[address] = block["size"]
            address += block["size"]
    for event in reversed(events):
        address, size_bytes = event.get("addr", 0), event.get("size", 0)
        match event["action"]:
            case "alloc":
                del in_use[address]
            case "free_completed":
                in_use[address] = block_bytes(size_bytes)
            case "segment_alloc":
                del segments[address]
            case "segment_free":
                kind = "small" if size_bytes == SMALL_SEGMENT_BYTES else "large"
                segments[address] = {"address": address, "total_size": size_bytes, "segment_type": kind, **event}
            case "segment_map":
                segment = segments[max(start for start in segments if start <= address)]
                if address + size_bytes != segment["address"] + segment["total_size"]:
                    raise NotImplementedError("cannot rewind a trace that fills a gap in an expandable segment")
                segment["total_size"] -= size_bytes
            case "segment_unmap":
                raise NotImplementedError("cannot rewind a trace that unmaps pages")
    return [segment for _, segment in sorted(segments.items()) if segment["total_size"]], in_use


def _add_slivers(in_use: dict[int, int], segments: list[Record], events: list[Record]) -> None:
    """A trace records requests, not blocks, and a large block may be up to 1 MiB longer than its request.

    No free block of the large pool is that short, so any boundary seen so near a block's end is its true end.
    """
    starts = sorted(in_use)
    large = {address for address in starts if in_use[address] > SMALL_REQUEST_BYTES}

    def note_boundary(boundary: int) -> None:
        if (index := bisect_left(starts, boundary)) and (address := starts[index - 1]) in large:
            sliver_bytes = boundary - address - in_use[address]
            if 0 <= sliver_bytes <= SMALL_REQUEST_BYTES:
                in_use[address] += sliver_bytes
                large.remove(address)

    for boundary in sorted([*starts, *(segment["address"] + segment["total_size"] for segment in segments)]):
        note_boundary(boundary)
    for event in events:
        if event["action"] == "alloc":
            note_boundary(event["addr"])
        elif event["action"] == "free_completed":
            large.discard(event["addr"])


def _explain_releases(events: list[Record], reserved_before: list[int]) -> tuple[set[int], int | None]:
    """The events at which the script emptied the cache, and the card's capacity if it ever filled.

    Segments freed from the same stack as the next one taken were freed by a retry. The capacity is taken as the
    most that still refuses those requests: the measured peak would do too, but would cap the prediction at the answer.
    """
    emptied_at, refused_bytes = set(), []
    for action, run in groupby(range(len(events)), key=lambda index: events[index]["action"]):
        if action != "segment_free":
            continue
        indices = list(run)
        first, following = indices[0], events[min(indices[-1] + 1, len(events) - 1)]
        stack = events[first].get("frames")
        if following["action"] == "segment_alloc" and stack and stack == following.get("frames"):
            refused_bytes.append(reserved_before[first] + following["size"])
        else:
            emptied_at.add(first)
    return emptied_at, min(refused_bytes) - 1 if refused_bytes else None


def _restore(
    allocator: CachingAllocator, addresses: _RecordedAddresses, segments: list[Record], in_use: dict[int, int]
) -> dict[int, Block]:
    """Put the allocator in the state in which the trace found it. Returns the blocks in use, by address."""
    starts = sorted(in_use)
    blocks = {}
    for segment in segments:
        pool = allocator.pool(segment["stream"], segment["segment_type"] == "small")
        addresses.offer, size_bytes = segment["address"], segment["total_size"]
        if isinstance(allocator.segments, ExpandableSegments):
            rest = allocator.segments.map(allocator.segments.new_range(pool), size_bytes)
            assert rest
            pool.remove(rest)
        else:
            allocator.driver.take(size_bytes)
            rest = Block(segment["address"], size_bytes, pool, allocator.driver.new_segment(size_bytes))
        for address in starts[bisect_left(starts, rest.address) : bisect_left(starts, rest.address + size_bytes)]:
            assert rest
            if address > rest.address:
                gap, rest = rest, rest.split(address - rest.address)
                pool.add(gap)
            block = blocks[address] = rest
            rest = block.split(in_use[address]) if in_use[address] < block.size_bytes else None
            block.in_use = True
            allocator.allocated_bytes += block.size_bytes
        if rest:
            pool.add(rest)
    return blocks


def summed_peaks(snapshot: Record, device: int) -> tuple[int, int]:
    """From the totals at the end, backwards through the events' sizes. memfit goes forwards, and by address."""
    segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
    blocks = [block for segment in segments for block in segment["blocks"] if block["state"] != "inactive"]

    def peak(at_end: int, rises: tuple[str, ...], falls: tuple[str, ...]) -> int:
        events = reversed(snapshot["device_traces"][device])
        undone = (((row["action"] in falls) - (row["action"] in rises)) * row.get("size", 0) for row in events)
        return max(accumulate(undone, initial=at_end))

    reserved_bytes = sum(segment["total_size"] for segment in segments)
    return (
        peak(sum(block["requested_size"] for block in blocks), ("alloc",), ("free_completed",)),
        peak(reserved_bytes, ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")),
    )
