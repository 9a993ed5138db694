"""Keep tokenized data between runs. An entry appears whole, by a rename, or not at all.

Tokens are the user's text in another spelling, so only their owner may read them, and they are not kept for ever.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from memfit.core import storing
from memfit.core.errors import InputError
from memfit.core.units import GIB
from memfit.data.store import Row, Store, write_store

_FORMAT = 3
"""Raise it whenever the same records would give other rows."""
_DAY_SECONDS = 24 * 60 * 60
_MAX_IDLE_SECONDS = 14 * _DAY_SECONDS
_MAX_BYTES = 20 * GIB
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial|\.lock)?")


def cache_folder() -> Path:
    return storing.cache_folder() / "tokens"


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def cached_store(key: Any, rows: Callable[[], Iterable[Row]], facts: Callable[[], dict[str, Any]] = dict) -> Store:
    """`key` holds everything that the rows depend on. They are made only if no whole entry has it."""
    folder = cache_folder() / digest_of(_FORMAT, key)[:32]
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        _make_private(folder.parent)
        store = _open(folder)
        _evict(folder.parent)
        if store is not None:
            return store
        with FileLock(folder.with_suffix(".lock"), mode=0o600):  # A second run waits for the first, and uses its work.
            if (store := _open(folder)) is not None:
                return store
            for leftover in (folder, partial):
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                partial.mkdir()
                write_store(partial, rows(), facts)
                _make_private(partial, *partial.iterdir())
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"The tokens cannot be cached in {folder.parent}: {error}. "
            "Make room there, or set MEMFIT_CACHE to another folder."
        ) from error
    return Store(folder)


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
