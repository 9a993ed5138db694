"""Rows on disk. Each column is two flat files, its values and where each row's end, which are mapped and not loaded."""

import contextlib
import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Row = Mapping[str, Any]
"""Each value is bytes, or a sequence of integers. All the rows of a store have the same keys."""
PLACE = "place"
"""A column that says where a row came from. It is left out of the digest."""
_INDEX = "index.json"
_END_DTYPE = "<i8"


class Mapped:
    def __init__(self, path: Path, dtype: str) -> None:
        self._dtype = np.dtype(dtype)
        self._size = path.stat().st_size // self._dtype.itemsize
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self._size else None

    def __len__(self) -> int:
        return self._size

    def read(self, start: int, stop: int) -> Array:
        if self._map is None:
            return np.empty(0, self._dtype)
        values = np.frombuffer(self._map[start * self._dtype.itemsize : stop * self._dtype.itemsize], self._dtype)
        if hasattr(mmap, "MADV_DONTNEED"):  # Or the pages count as this process's RAM, until the whole file does.
            self._map.madvise(mmap.MADV_DONTNEED)
        return values


class Store:
    """Raises OSError, ValueError or KeyError if the folder is missing or damaged."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / _INDEX).read_bytes())
        self.digest: str = index["digest"]
        self.facts: dict[str, Any] = index["facts"]
        self.longest: dict[str, int] = {name: column["longest"] for name, column in index["columns"].items()}
        self.highest_id: int = index["highest_id"]
        self._rows: int = index["rows"]
        self._values, self._ends = {}, {}
        for name, column in index["columns"].items():
            self._values[name] = Mapped(folder / f"{name}.values", column["dtype"])
            self._ends[name] = Mapped(folder / f"{name}.ends", _END_DTYPE)
            if (len(self._values[name]), len(self._ends[name])) != (column["size"], self._rows + 1):
                raise ValueError(f"The column {name} of {folder} is cut short.")

    def __len__(self) -> int:
        return self._rows

    def __contains__(self, column: str) -> bool:
        return column in self._values

    def values(self, column: str) -> Mapped:
        """Of all rows, end to end."""
        return self._values[column]

    def get(self, column: str, row: int) -> Array:
        start, stop = self._ends[column].read(row, row + 2).tolist()
        return self._values[column].read(start, stop)

    def text(self, column: str, row: int) -> str:
        return self.get(column, row).tobytes().decode()


def write_store(folder: Path, rows: Iterable[Row], facts: Callable[[], dict[str, Any]]) -> None:
    """`facts` is called after the last row, and its result is kept with them."""
    digest, count, highest_id = hashlib.sha256(), 0, 0
    columns: dict[str, dict[str, Any]] = {}
    files: dict[str, tuple[BinaryIO, BinaryIO]] = {}
    with contextlib.ExitStack() as stack:
        for row in rows:
            count += 1
            for name, value in row.items():
                values = np.frombuffer(value, "u1") if isinstance(value, bytes) else np.asarray(value, "<i4")
                if name not in columns:
                    columns[name] = {"dtype": values.dtype.str, "size": 0, "longest": 0}
                    files[name] = (
                        stack.enter_context((folder / f"{name}.values").open("wb")),
                        stack.enter_context((folder / f"{name}.ends").open("wb")),
                    )
                    files[name][1].write(bytes(8))
                column, content = columns[name], values.tobytes()
                column["size"] += values.size
                column["longest"] = max(column["longest"], values.size)
                end = column["size"].to_bytes(8, "little")
                files[name][0].write(content)
                files[name][1].write(end)
                if name != PLACE:
                    digest.update(content + end)
                if name.endswith("_ids") and values.size:
                    highest_id = max(highest_id, int(values.max()))
        index = {"rows": count, "columns": columns, "digest": digest.hexdigest(), "highest_id": highest_id}
        index_file = stack.enter_context((folder / _INDEX).open("wb"))
        index_file.write(json.dumps(index | {"facts": facts()}).encode())
        for file in (*(file for pair in files.values() for file in pair), index_file):
            file.flush()
            os.fsync(file.fileno())
