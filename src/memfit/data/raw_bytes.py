"""Any file as a stream of bytes, for a byte-level language model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.units import MIB
from memfit.data.cache import cached_store
from memfit.data.corpus import Progress
from memfit.data.portions import Portion
from memfit.data.reading.files import File
from memfit.data.reading.formats import refuse_web_page
from memfit.data.store import Array, Mapped, Row

_UNPACKED_BYTES = MIB


class RawBytes:
    """Read and not mapped: a mapped file that its owner shortens kills the process."""

    def __init__(self, path: Path) -> None:
        self._path, self._size_bytes = path.resolve(), path.stat().st_size

    def __len__(self) -> int:
        return self._size_bytes

    def read(self, start: int, stop: int) -> Array:
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                content = file.read(stop - start)
        except OSError as error:
            raise InputError(f"{self._path} can no longer be read: {error}. Put it back, then resume.") from error
        if len(content) < stop - start:
            raise InputError(f"{self._path} became shorter during the run. Put it back as it was, then resume.")
        return np.frombuffer(content, np.uint8)


def can_be_raw(portion: Portion, options: Data) -> bool:
    """It is one file, and no flag asks for its rows."""
    wants_rows = options.line_by_line or options.text_column or options.label_column or options.packing
    return not wants_rows and Path(portion.source.name).is_file()


def open_raw(portion: Portion, progress: Progress) -> tuple[Mapped | RawBytes, str]:
    """The stream and its digest. A compressed file has no random access, so it is unpacked into the cache."""
    refuse_web_page(File(Path(portion.source.name)))
    if portion.source.path:
        return RawBytes(portion.source.path), portion.source.signature()

    def pieces() -> Iterator[Row]:
        with File(Path(portion.source.name)).unpacked() as stream:
            yield {"content": b""}  # An empty file still has the column.
            while content := stream.read(_UNPACKED_BYTES):
                progress(f"Unpacking {portion.name}", stream.tell(), None)
                yield {"content": content}

    store = cached_store(("unpacked", portion.source.signature()), pieces)
    return store.values("content"), store.digest
