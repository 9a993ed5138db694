"""Host tensors whose values are unknown, such as weights not yet moved. They count as RAM and take none."""

import functools
import itertools
import mmap
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from memfit.core.limits import limit_bytes
from memfit.core.units import KIB, MIB
from memfit.simulator import internals
from memfit.simulator.layout import span

MIN_UNMATERIALISED_BYTES = 64 * KIB
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names from 3.13.
_NOWHERE = 2**54  # Above all that a process maps.
_STAGGER_BYTES = 64 * MIB
# Libraries tell tied weights apart by address, so no two storages start at the same one.
_offsets = itertools.count(0, 64)


class HostMemory:
    """Counts unmaterialised and pinned storages for as long as they live."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        """With PyTorch's cache of pinned blocks, which gives none back to the system."""
        self.current_bytes = 0
        self.is_offloading = False
        """See `memfit.simulator.host_ops`."""
        self.offloaded_peak_bytes = 0
        """Of pinned memory that holds the card's values, which a data loader's batches do not."""
        self.first_rank_peak_bytes = 0
        """Of what is made under `on_first_rank`, which the other figures leave out."""
        self._is_first_only = False
        self._first_ranks: dict[int, int] = {}
        self._offloaded_bytes = 0
        self._offloaded: dict[int, int] = {}
        self._counted: dict[int, int] = {}
        self._unmaterialised: set[int] = set()
        self._pinned: set[int] = set()
        self._cached_blocks: Counter[int] = Counter()
        self._cached_bytes = 0
        self._newest: tuple[int | None, int] = None, 0
        """The last storage to be counted, and the peak before it."""

    @property
    def held_bytes(self) -> int:
        return self.current_bytes + self._cached_bytes

    def is_unmaterialised(self, tensor: torch.Tensor) -> bool:
        return bool(self._unmaterialised) and _key(tensor) in self._unmaterialised

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return _key(tensor) in self._pinned

    def unmaterialised_like(self, model: torch.Tensor) -> torch.Tensor:
        """A new tensor with the shape, strides and dtype of one on any device. Its values read as zeros."""
        size_bytes = span(model.shape, model.stride()) * model.element_size()
        pages = _pages(max(size_bytes, 1))
        tensor = torch.empty(0, dtype=model.dtype, device="cpu")
        return self.mark_unmaterialised(tensor.set_(pages, 0, model.shape, model.stride()))

    def mark_unmaterialised(self, tensor: torch.Tensor) -> torch.Tensor:
        self._count(tensor, tensor.untyped_storage().nbytes(), self._unmaterialised)
        return tensor

    def mark_pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """aten/src/ATen/core/CachingHostAllocator.h rounds up to a power of two, and reuses blocks of that size."""
        size_bytes = tensor.untyped_storage().nbytes()
        block_bytes = size_bytes and 1 << (size_bytes - 1).bit_length()
        if self._cached_blocks[block_bytes] and not self.is_pinned(tensor):
            self._cached_blocks[block_bytes] -= 1
            self._cached_bytes -= block_bytes
            if self._newest[0] == _key(tensor):  # It was only made so as to be pinned.
                self.peak_bytes = self._newest[1]
        self._count(tensor, block_bytes, self._pinned)
        return tensor

    def stop_counting(self, tensor: torch.Tensor) -> int:
        """For one that is accounted for elsewhere. Returns the bytes that it counted as."""
        if (key := _key(tensor)) is None or key not in self._counted:
            return 0
        size_bytes, self._counted[key] = self._counted[key], 0
        self.current_bytes -= size_bytes
        return size_bytes

    @contextmanager
    def on_first_rank(self) -> Iterator[None]:
        """For a save that gathers a whole model there. A machine holds it once, and not once for each rank."""
        before, self._is_first_only = self._is_first_only, True
        try:
            yield
        finally:
            self._is_first_only = before

    def empty_cache(self) -> None:
        self._cached_blocks.clear()
        self._cached_bytes = 0

    def take_peak_bytes(self) -> int:
        """The peak since the last call."""
        peak_bytes, self.peak_bytes, self._newest = self.peak_bytes, self.held_bytes, (None, 0)
        return peak_bytes

    def note_offloaded(self) -> None:
        """All that is here now stays for as long as training goes on."""
        self.offloaded_peak_bytes = max(self.offloaded_peak_bytes, self.held_bytes)

    def _count(self, tensor: torch.Tensor, size_bytes: int, kind: set[int]) -> None:
        kind.add(key := internals.storage_key(tensor))
        if key not in self._counted:
            weakref.finalize(tensor.untyped_storage(), self._forget, key).atexit = False
            self._newest, self._counted[key] = (key, self.peak_bytes), 0
            if self._is_first_only:
                self._first_ranks[key] = size_bytes
                self.first_rank_peak_bytes = max(self.first_rank_peak_bytes, sum(self._first_ranks.values()))
        if key in self._first_ranks:
            return
        before_bytes = self._counted[key]
        self._counted[key] = max(before_bytes, size_bytes)
        self.current_bytes += self._counted[key] - before_bytes
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        if key in self._pinned and key in self._unmaterialised and key not in self._offloaded:
            self._offloaded[key] = self._counted[key]
            self._offloaded_bytes += self._counted[key]
            self.offloaded_peak_bytes = max(self.offloaded_peak_bytes, self._offloaded_bytes)

    def _forget(self, key: int) -> None:
        self.current_bytes -= (size_bytes := self._counted.pop(key))
        if key in self._pinned:
            self._cached_blocks[size_bytes] += 1
            self._cached_bytes += size_bytes
        self._offloaded_bytes -= self._offloaded.pop(key, 0)
        self._first_ranks.pop(key, None)
        self._unmaterialised.discard(key)
        self._pinned.discard(key)


def _pages(size_bytes: int) -> torch.UntypedStorage:
    """They take RAM only when they are written. Under `ulimit -v` even untouched pages count, so there all large
    storages lie over one mapping. One that is larger still gets no pages: it can be moved and cast, but not read.
    """
    if size_bytes < MIN_UNMATERIALISED_BYTES or not (limit := limit_bytes("-v")):
        pages, offset = _mapping(size_bytes), 0
    else:
        pages, offset = _common_mapping(limit), next(_offsets) % _STAGGER_BYTES
        if offset + size_bytes > len(pages):
            return internals.host_storage_at(_NOWHERE + offset, size_bytes)
    return torch.frombuffer(pages, dtype=torch.uint8, count=size_bytes, offset=offset).untyped_storage()


@functools.cache
def _common_mapping(limit: int) -> mmap.mmap:
    """A third of what is left, since libraries and threads have yet to take theirs."""
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    return _mapping((limit - mapped_bytes) // 3)


def _mapping(size_bytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size_bytes)
    # Private pages take no RAM even when they are read, but `ulimit -d` counts them.
    return mmap.mmap(-1, size_bytes, (mmap.MAP_SHARED if limit_bytes("-d") else mmap.MAP_PRIVATE) | _NO_RESERVE)


def _key(tensor: torch.Tensor) -> int | None:
    is_plain = internals.local(tensor) is tensor and tensor.is_cpu and internals.has_storage(tensor)
    return internals.storage_key(tensor) if is_plain else None
