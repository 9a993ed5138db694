"""`memfit.json`: what a checkpoint is of, where its run stood, and a checksum of each of its files."""

import dataclasses
import json
import math
import os
import secrets
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memfit.core.errors import InputError
from memfit.core.storing import cache_folder
from memfit.core.units import MIB

FORMAT = 3
"""Format 2 had absolute paths, and a fingerprint of the training examples alone."""
_OLDEST_FORMAT = 2
RECORD_FILE = "memfit.json"
_PATHS_IN_DATA = "data", "eval_data", "tokenizer"


class Damaged(Exception):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Record:
    step: int
    """With the seed, this is also the random state, the learning rate and the position in the data."""
    total_steps: int
    model_location: str | None
    """A hub id or a folder. Here and in `data` paths are absolute, and in the file they are not."""
    job: dict[str, Any]
    recipe: dict[str, Any]
    schedule: dict[str, Any]
    data: dict[str, Any]
    data_fingerprint: str
    device: str
    micro_batch: int
    """Less than the recipe's, if memory has run out."""
    scaler: dict[str, Any]
    scores: list[dict[str, Any]]
    """Every evaluation so far: its `step` and `metrics`."""
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    asked_revision: str | None = None
    """The job has the commit that it led to."""
    evaluation_fingerprint: str | None = None
    model_fingerprint: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of the model that the run started from."""
    base_fingerprint: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of the adapters' base, if that was saved with the run."""

    @property
    def evaluation_loss(self) -> float:
        """NaN if this step was not evaluated."""
        return next((score["metrics"]["loss"] for score in self.scores if score["step"] == self.step), math.nan)

    def text(self) -> str:
        fields = {"format": FORMAT, **dataclasses.asdict(self), "paths": {}}
        for holder, name in _paths(fields):
            if Path(path := holder[name] or "").is_absolute():
                holder[name], fields["paths"][name] = last_name(path), remember(path)
        if "model_location" in fields["paths"] or Path(self.job["model"]).is_absolute():
            fields["job"]["model"] = last_name(self.model_location or self.job["model"])
        return json.dumps(fields | {"checksum": _checksum_of(fields)}, indent=2)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        try:
            fields = json.loads((folder / RECORD_FILE).read_bytes())
            if fields["format"] > FORMAT:
                raise InputError(f"{folder} has format {fields['format']}, from a later memfit. Upgrade memfit.")
            if fields["format"] < _OLDEST_FORMAT:
                raise InputError(f"{folder} has format {fields['format']}, which no release of memfit wrote.")
            if fields.pop("checksum") != _checksum_of(fields):
                raise Damaged(f"{RECORD_FILE} has changed")
            fields["data"] = {"legacy_reading": True} | fields["data"]
            for holder, name in _paths(fields):
                if key := fields.get("paths", {}).get(name):
                    holder[name] = recall(holder[name], key, folder)
            return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields})
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            raise Damaged(f"{RECORD_FILE} is missing or cannot be read") from None

    def verify(self, folder: Path) -> None:
        for name, expected in self.files.items():
            if not (folder / name).is_file():
                raise Damaged(f"{name} is missing")
            if file_checksum(folder / name) != expected:
                raise Damaged(f"{name} has changed")


def plain(options: Any) -> dict[str, Any]:
    """A dataclass as it reads back from JSON."""
    return json.loads(json.dumps(dataclasses.asdict(options)))


def file_checksum(path: Path) -> str:
    """CRC-32 keeps up with a disk, and this guards against accidents only."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(4 * MIB):
            checksum = zlib.crc32(chunk, checksum)
        return f"{file.tell()}:{checksum:08x}"


def _paths(fields: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    return [(fields, "model_location"), *((fields["data"], name) for name in _PATHS_IN_DATA)]


def _checksum_of(fields: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}"


def remember(path: str) -> str:
    """The key by which `recall` finds it, which tells a reader nothing.

    People publish a run's folder, so its record holds no absolute paths. The user's own cache remembers those.
    """
    key, folder = secrets.token_hex(8), cache_folder() / "paths"  # A path's hash could be found by guessing.
    with suppress(OSError):  # Without it, `recall` still looks near the run.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = next((each.name for each in folder.iterdir() if each.read_bytes() == os.fsencode(path)), key)
        (folder / key).write_bytes(os.fsencode(path))
    return key


def recall(name: str, key: str, run: Path) -> str:
    """Where it was, if it is still there. The caller checks by its fingerprint that it is the same."""
    with suppress(OSError):
        if (path := Path(os.fsdecode((cache_folder() / "paths" / key).read_bytes()))).is_absolute() and path.exists():
            return str(path)
    return near(name, run)


def near(name: str, run: Path) -> str:
    """A relative path, tried from each folder above the run's. Failing those, it is the working directory's."""
    return next((str(path.resolve()) for above in run.resolve().parents if (path := above / name).exists()), name)


def last_name(path: str) -> str:
    """With a dot, or a hub model of that name would be taken for it."""
    return f"./{Path(path).name}"


def from_here(path: Path) -> str | None:
    """As `from_pretrained` finds it from the working directory. None if that would spell out the user's home."""
    path, here, home = path.resolve(), Path.cwd(), Path.home().resolve()
    shared = next((above for above in (here, *here.parents) if path.is_relative_to(above)), None)
    if path.is_relative_to(home) and not (shared and shared.is_relative_to(home)):
        return None
    if shared is None or shared == shared.parent:  # A relative path would hide nothing, and load from fewer places.
        return str(path)
    return "./" * (shared == here) + Path(os.path.relpath(path)).as_posix()
