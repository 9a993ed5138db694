"""The file of `--save-run`: a JSON list that is only added to. A line holds a run, and all that predicts it again."""

import dataclasses
import datetime
import json
import re
import shutil
import time
import uuid
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from memfit.core.device import Device, Links, Speed
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.measurement import Hardware, Measurement
from memfit.core.partition import Partition
from memfit.parallel.strategy import strategy_of
from memfit.parallel.zero import stage_of

Row = dict[str, Any]

FORMAT = 1
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")
_LOCK_WAIT_SECONDS = 3.0


def read_runs(path: Path) -> list[Row]:
    return _parse(_contents(path), path)


def append_runs(path: Path, rows: Sequence[Row]) -> None:
    """The new contents replace the old in one rename. Their temporary file is also the lock, as in git."""
    lock = path.with_name(f"{path.name}.lock")
    try:
        _take(lock)
        try:
            old = _contents(path)
            start = old.rstrip().removesuffix(b"]").rstrip() + b"," if _parse(old, path) else b"["
            lock.write_bytes(b"%s\n%s\n]\n" % (start, ",\n".join(json.dumps(r, default=str) for r in rows).encode()))
            if path.exists():
                shutil.copymode(path, lock)
            lock.replace(path)
        except BaseException:
            lock.unlink(missing_ok=True)
            raise
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error}") from None


def _take(lock: Path) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            return lock.touch(exist_ok=False)
        except FileExistsError:
            time.sleep(0.05)
    raise InputError(f"{lock} exists. If no other memfit is writing there, delete it.")


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _parse(contents: bytes, path: Path) -> list[Row]:
    try:
        rows = json.loads(contents.decode("utf-8-sig")) if contents.strip() else []
    except (ValueError, RecursionError):
        rows = None
    if not isinstance(rows, list) or not all(isinstance(row, dict) and "measured" in row for row in rows):
        raise InputError(f"{path} exists and is not a list of runs, so it is left as it is. Name another file.")
    return rows


class SavedJob(NamedTuple):
    config: dict[str, Any]
    job: Job
    recipe: Recipe


def is_evidence(measurement: Measurement) -> bool:
    """A run that the host's RAM cut short says nothing about the device."""
    return measurement.failure is None or measurement.failure.cause == "out-of-memory"


def run_row(measurement: Measurement, config: dict[str, Any]) -> Row:
    """Rows are meant to be shared, so a folder appears by its last name only."""
    job, recipe = measurement.job, measurement.recipe
    if Path(job.model).expanduser().exists():
        job = dataclasses.replace(job, model=Path(job.model).expanduser().resolve().name)
    name = re.sub(r"[^\w.]+", "-", job.model.rpartition("/")[2]).lower()
    return {
        **row_header(f"{name}-b{recipe.batch}" + (f"-s{job.seq}" if job.seq else ""), measurement.hardware),
        "model": job.model,
        "task": job.task,
        "batch": recipe.batch,
        "seq": job.seq,
        "target_seq": job.target_seq,
        "precision": job.precision,
        "optimizer": f"{job.optimizer} ({recipe.optimizer_impl})",
        "checkpointing": recipe.checkpointing,
        "lora": job.lora
        and {"r": job.lora, "target_modules": list(job.lora_targets), "dropout": job.lora_dropout or 0.0},
        "grad_accum": recipe.grad_accum,
        "parallel": strategy_of(recipe).saved_fields() if recipe.parallel else None,
        "attention": recipe.attention,
        "quantize": job.quantize,
        "loop": _loop(job, recipe),
        "measured": _measured(measurement),
        "notes": " ".join((*measurement.notes, *measurement.warnings)),
        "job": dataclasses.asdict(job),
        "recipe": dataclasses.asdict(recipe),
        "config": {key: value for key, value in config.items() if key not in ("_name_or_path", "name_or_path")},
    }


def row_header(name: str, hardware: Hardware) -> Row:
    """Where and when a row was measured."""
    card = hardware.modelled_as
    return {
        "format": FORMAT,
        "id": f"{name}-{uuid.uuid4().hex[:8]}",
        "tier": "current",
        "source": f"memfit {_version('memfit')}, {datetime.date.today()}",
        "gpu": hardware.title,
        "device": card.name if card and card.name != "custom" else None,
        **{library: _version(library) for library in _LIBRARIES},
        "hardware": dataclasses.asdict(hardware),
    }


def saved_device(row: Row) -> Device | None:
    """The device as it was when the row was measured. None for one that memfit cannot predict for."""
    _check_format(row)
    fields = row["hardware"]["modelled_as"]
    if fields is None:
        return None
    speed = Speed(**fields["speed"]) if fields.get("speed") else None  # Early rows have none.
    links = Links(**fields.get("links", {}))
    return Device(**fields | {"capability": tuple(fields["capability"]), "speed": speed, "links": links})


def saved_job(row: Row) -> SavedJob:
    """A row may come from a stranger, so it is never allowed to run a model's own code."""
    _check_format(row)
    partition = row["recipe"].get("partition") and Partition.read(row["recipe"]["partition"])
    recipe = Recipe(**row["recipe"] | {"partition": partition})
    return SavedJob(row["config"], Job(**row["job"] | {"trust_remote_code": False}), recipe)


def _check_format(row: Row) -> None:
    if row.get("format") != FORMAT:
        raise InputError(f"The run {row.get('id')} has format {row.get('format')}, and this memfit reads {FORMAT}.")


def _loop(job: Job, recipe: Recipe) -> Row:
    autocasts = job.precision.startswith("amp-") and not stage_of(recipe)
    return {
        "zero_grad": "after_step",
        "use_cache": bool(job.set.get("use_cache")),
        "mask": job.padding,
        "clip": job.max_grad_norm > 0,
        "grad_scaler": job.precision == "amp-fp16",
        "autocast": job.precision.removeprefix("amp-") if autocasts else None,
        "previous_output_alive": job.keep_previous_output,
        "peak_covers": "all steps",
        "keeps_output": job.keep_outputs,
    }


def _measured(measurement: Measurement) -> Row:
    if measurement.failure:
        return {"out_of_memory": True, "phase": measurement.failure.phase, "step": measurement.failure.step}
    last = measurement.phases[-1]
    return {
        "allocated_bytes": measurement.peak_allocated_bytes,
        "reserved_bytes": measurement.peak_reserved_bytes,
        "device_bytes": measurement.peak_device_bytes,
        "outside_allocator_bytes": last.driver_bytes - last.reserved_bytes,
        "allocator_retries": measurement.allocator_retries,
        "steps": measurement.steps,
        "step_seconds": measurement.step_seconds,
        "phases": [dataclasses.asdict(phase) for phase in measurement.phases],
    } | ({"allocated_bytes_by_rank": list(by_rank)} if (by_rank := measurement.peak_allocated_bytes_by_rank) else {})


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
