"""The token cache: `datasets` writes each entry as Arrow, and it appears whole, by a rename, or not at all.

Tokens are the user's text in another spelling, so only their owner may read them, and they are not kept for ever.
"""

import bisect
import hashlib
import itertools
import json
import mmap
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from memfit.core.errors import InputError
from memfit.core.storing import cache_folder
from memfit.core.units import GIB, MIB

Array = NDArray[Any]
Example = Mapping[str, Any]
"""Each value is bytes, or a sequence of integers. All the examples of a store have the same keys."""
PLACE = "place"
"""A column that says where an example came from. It is left out of the digest."""

_T = TypeVar("_T")
_FORMAT = 4
"""Raise it whenever the same records would give other examples."""
_EXAMPLES, _FACTS = "examples.arrow", "facts.json"
_BATCH_ROWS, _BATCH_BYTES = 8192, MIB
_DAY_SECONDS = 24 * 60 * 60
_MAX_IDLE_SECONDS = 14 * _DAY_SECONDS
_MAX_BYTES = 20 * GIB
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial|\.lock)?")


class Store:
    """Raises OSError, ValueError or KeyError if the entry is missing or damaged."""

    def __init__(self, folder: Path) -> None:
        import pyarrow

        self.facts: dict[str, Any] = json.loads((folder / _FACTS).read_bytes())
        self.digest: str = self.facts["digest"]
        self.longest: dict[str, int] = self.facts["longest"]
        with (folder / _EXAMPLES).open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(self._map) != self.facts["size_bytes"]:
            raise ValueError(f"{folder} is cut short.")
        # `Dataset.from_file` would keep each page that it reads, and so take RAM in proportion to the file.
        table = pyarrow.Table.from_batches(map(self._release, pyarrow.ipc.open_stream(pyarrow.py_buffer(self._map))))
        self._length, self._columns = len(table), {name: table[name] for name in table.column_names}
        self._tokens = [batch.values for batch in table["input_ids"].chunks] if "input_ids" in self else []
        self._starts = [0, *itertools.accumulate(map(len, self._tokens))]
        self.token_count = self._starts[-1]

    def __len__(self) -> int:
        return self._length

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    def get(self, column: str, row: int) -> Array:
        return self._copied([self._columns[column][row].values])

    def text(self, column: str, row: int) -> str:
        return self.get(column, row).tobytes().decode()

    def tokens(self, start: int, stop: int) -> Array:
        """Of the `input_ids` of all examples, end to end."""
        batches = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        return self._copied(self._tokens[n][max(0, start - self._starts[n]) : stop - self._starts[n]] for n in batches)

    def _copied(self, arrays: Iterable[Any]) -> Array:
        return self._release(np.concatenate([array.to_numpy() for array in arrays]))

    def _release(self, just_read: _T) -> _T:
        if hasattr(mmap, "MADV_DONTNEED"):  # Or the pages count as this process's RAM, until the whole file does.
            self._map.madvise(mmap.MADV_DONTNEED)
        return just_read


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def grouped(items: Iterable[_T], most_items: int, most_size: int, size: Callable[[_T], int]) -> Iterator[list[_T]]:
    group, total = [], 0
    for item in items:
        group.append(item)
        total += size(item)
        if len(group) == most_items or total >= most_size:
            yield group
            group, total = [], 0
    if group:
        yield group


def cached_store(key: Any, examples: Iterable[Example], facts: Callable[[], dict[str, Any]] = dict) -> Store:
    """`key` holds all that the examples depend on. They are read only if no entry has it, and `facts` after them."""
    cache = cache_folder() / "tokens"
    folder = cache / digest_of(_FORMAT, key)[:32]
    partial = folder.with_suffix(".partial")
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        _make_private(cache)
        store = _open(folder)
        _evict(cache)
        if store is not None:
            return store
        with FileLock(folder.with_suffix(".lock"), mode=0o600):  # A second run waits for the first, and uses its work.
            if (store := _open(folder)) is not None:
                return store
            for leftover in (folder, partial):
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                partial.mkdir()
                (partial / _FACTS).write_text(json.dumps(_write(partial / _EXAMPLES, examples) | facts()))
                _make_private(partial, *partial.iterdir())
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        advice = "Make room there, or set MEMFIT_CACHE to another folder"
        raise InputError(f"The tokens cannot be cached in {cache}: {error}. {advice}.") from error
    return Store(folder)


def _write(path: Path, examples: Iterable[Example]) -> dict[str, Any]:
    """Checkpoints hold the digest, and resume only if it is the same. So how it is computed must never change."""
    import pyarrow
    from datasets.arrow_writer import ArrowWriter

    digest, highest_id = hashlib.sha256(), 0
    ends: dict[str, int] = {}
    longest: dict[str, int] = {}
    rows = ({name: _as_array(value) for name, value in example.items()} for example in examples)
    with path.open("wb") as file:
        writer = ArrowWriter(stream=file, writer_batch_size=_BATCH_ROWS)
        for batch in grouped(rows, _BATCH_ROWS, _BATCH_BYTES, lambda row: sum(one.nbytes for one in row.values())):
            for name, values in (cell for row in batch for cell in row.items()):
                ends[name], longest[name] = ends.get(name, 0) + values.size, max(longest.get(name, 0), values.size)
                if name != PLACE:
                    digest.update(values.tobytes() + ends[name].to_bytes(8, "little"))
                if name.endswith("_ids"):
                    highest_id = max(highest_id, int(values.max(initial=0)))
            writer.write_table(pyarrow.table({name: [row[name] for row in batch] for name in batch[0]}))
        writer.finalize(close_stream=False)
        file.flush()
        os.fsync(file.fileno())
        return {"digest": digest.hexdigest(), "longest": longest, "highest_id": highest_id, "size_bytes": file.tell()}


def _as_array(value: Any) -> Array:
    return np.frombuffer(value, "u1") if isinstance(value, bytes) else np.asarray(value, "<i4")


def _open(folder: Path) -> Store | None:
    try:
        store = Store(folder)
    except (OSError, ValueError, KeyError):
        return None
    with suppress(OSError):  # The cache may be read-only.
        os.utime(folder)
    return store


def _make_private(*paths: Path) -> None:
    for path in paths:
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o700)


def _evict(cache: Path) -> None:
    """Remove idle entries, and the least recently used past the size. A run keeps the files that it has mapped."""
    entries = []
    for entry in (entry for entry in cache.iterdir() if _ENTRY.fullmatch(entry.name) and not entry.is_symlink()):
        with suppress(OSError):  # Another run may be removing it.
            files = list(entry.iterdir()) if entry.is_dir() else []
            _make_private(entry, *files)
            entries.append((time.time() - entry.stat().st_mtime, sum(file.stat().st_size for file in files), entry))
    total_bytes = 0
    for idle_seconds, size_bytes, entry in sorted(entries):
        total_bytes += size_bytes
        if idle_seconds > (_DAY_SECONDS if total_bytes > _MAX_BYTES else _MAX_IDLE_SECONDS):
            with suppress(OSError):
                (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
