"""Memory errors and snapshots as PyTorch writes them, made up for the tests and benchmarks."""

import os
import pickle
from pathlib import Path

import pytest

from memfit.allocator.blocks import block_bytes, segment_bytes
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.units import GIB, KIB, MIB

# Other people's logs and snapshots may not be copied into this repository. The folder has `oom-logs` and `snapshots`.
THIRD_PARTY_FILES = Path(os.environ.get("MEMFIT_THIRD_PARTY_FILES") or os.devnull)
NO_THIRD_PARTY_FILES = "MEMFIT_THIRD_PARTY_FILES names no folder of other people's logs and snapshots"
needs_third_party_files = pytest.mark.skipif(not THIRD_PARTY_FILES.is_dir(), reason=NO_THIRD_PARTY_FILES)
SITE = "/env/lib/python3.11/site-packages"


def size(count):
    """c10's format_size."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count > unit:
            return f"{count / unit:.2f} {name}"
    return f"{int(count)} bytes"


def message(requested=GIB / 2, capacity=24 * GIB, allocated=23 * GIB, unused=GIB / 4, free=GIB / 8, processes=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {size(requested)}. GPU 0 has a total capacity "
        f"of {size(capacity)} of which {size(free)} is free. {processes}Of the allocated memory {size(allocated)} is "
        f"allocated by PyTorch, and {size(unused)} is reserved by PyTorch but unallocated. If reserved but unallocated "
        "memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
    )


def predicted_message(forecast):
    """The error that a job would print, if it is predicted to run out of memory."""
    failure, device = forecast.out_of_memory, forecast.device
    return message(
        requested=segment_bytes(block_bytes(failure.requested_bytes), AllocatorSettings()),
        capacity=device.memory_bytes,
        allocated=failure.allocated_bytes,
        unused=failure.reserved_bytes - failure.allocated_bytes,
        free=device.usable_bytes - failure.reserved_bytes,
    )


def traceback(*frames):
    """Each frame is `path function source`, with the path under site-packages."""
    lines = ["Traceback (most recent call last):", '  File "/home/me/run.py", line 40, in <module>', "    main()"]
    for frame in frames:
        path, function, source = frame.split(" ", 2)
        lines += [f'  File "{SITE}/{path}", line 123, in {function}', f"    {source}", "    ^^^^^^"]
    return "\n".join(lines) + "\n"


class Recorder:
    """Every block gets a segment of its own, which goes back when the block is freed."""

    def __init__(self):
        self.trace, self.live, self._next = [], {}, 2**33

    def allocate(self, size_bytes, *stack):
        """The stack is given as `file function`, the outermost first."""
        frames = [dict(zip(("filename", "name"), each.split(), strict=True), line=7) for each in reversed(stack)]
        address, self._next = self._next, self._next + size_bytes
        self.live[address] = {"addr": address, "size": size_bytes, "stream": 0, "frames": frames}
        self.trace += [self.live[address] | {"action": action} for action in ("segment_alloc", "alloc")]
        return address

    def free(self, *addresses):
        for row in map(self.live.pop, addresses):
            self.trace += [row | {"action": action} for action in ("free_requested", "free_completed", "segment_free")]

    def refuse(self, size_bytes, free_bytes):
        self.trace.append({"action": "oom", "size": size_bytes, "device_free": free_bytes, "stream": 0, "frames": []})

    def snapshot(self):
        segments = [
            {"device": 0, "address": address, "total_size": row["size"], "stream": 0, "blocks": [block]}
            for address, row in self.live.items()
            for block in [{"size": row["size"], "state": "active_allocated", "frames": row["frames"]}]
        ]
        return {"segments": segments, "device_traces": [self.trace]}

    def save(self, path):
        path.write_bytes(pickle.dumps(self.snapshot()))
        return path
