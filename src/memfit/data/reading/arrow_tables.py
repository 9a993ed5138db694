"""Parquet, and the Arrow files that `datasets` saves."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from memfit.core.errors import InputError, summarise
from memfit.data.reading.files import File
from memfit.data.reading.notes import Notes
from memfit.data.reading.parts import Row

PARQUET_MAGIC = b"PAR1"
BATCH_ROWS = 256


def batch_rows(name: str, batches: Iterable[Any]) -> Iterator[Row]:
    cells = (row for batch in batches for row in batch.to_pylist())
    return (Row(f"{name}, row {number}", row) for number, row in enumerate(cells, 1))


class ArrowTable:
    def __init__(self, file: File, is_parquet: bool) -> None:
        self.name = file.name
        self._file = file
        self._is_parquet = is_parquet
        self._share_read = 0.0

    def share_read(self) -> float:
        return self._share_read

    def rows(self, notes: Notes) -> Iterator[Row]:
        with self._open() as (_, batches):
            yield from batch_rows(self.name, batches)

    def class_names(self) -> dict[str, tuple[str, ...]]:
        """`datasets` keeps them in the schema's metadata."""
        with self._open() as (schema, _), suppress(ValueError, KeyError, TypeError, AttributeError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            return {
                column: tuple(feature["names"])
                for column, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            }
        return {}

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Iterator[Any]]]:
        import pyarrow
        import pyarrow.parquet

        with self._file.unpacked() as stream:
            try:
                if self._is_parquet:
                    # Without a buffer size, or with reading ahead, whole row groups are held in memory.
                    parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                    yield parquet.schema_arrow, self._parquet_batches(parquet)
                else:
                    if self._file.first_bytes().startswith(b"ARROW1"):
                        stream.seek(8)  # The file format is the stream format between a mark and a footer.
                    reader = pyarrow.ipc.open_stream(stream)
                    yield reader.schema, self._stream_batches(reader, stream)
            except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
                raise InputError(
                    f"{self.name} is not a whole {'Parquet' if self._is_parquet else 'Arrow'} file "
                    f"({summarise(error)}). Copy or export it again."
                ) from error

    def _parquet_batches(self, parquet: Any) -> Iterator[Any]:
        done = 0
        for batch in parquet.iter_batches(BATCH_ROWS, use_threads=False):
            done += len(batch)
            self._share_read = done / max(1, parquet.metadata.num_rows)
            yield batch

    def _stream_batches(self, reader: Any, stream: Any) -> Iterator[Any]:
        for batch in reader:
            self._share_read = min(1, stream.tell() / self._file.size_bytes)
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))
