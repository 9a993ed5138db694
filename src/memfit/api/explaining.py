"""`memfit.explain`."""

import dataclasses
import os
from itertools import chain
from pathlib import Path
from typing import Any

from memfit.api.fixing import Fixing
from memfit.api.request import JOB_OPTIONS, RECIPE_OPTIONS, Model, check_names, given
from memfit.core.device import Device
from memfit.core.diagnosis import Diagnosis
from memfit.core.errors import InputError
from memfit.core.options import flag_name, naming_flag
from memfit.core.secrets import Secrets
from memfit.core.units import parse_count
from memfit.diagnosis.concluding import diagnose
from memfit.diagnosis.incident import Incident, read_exception, read_log
from memfit.diagnosis.opening import decoded, is_pickle, opened, pieces_of
from memfit.diagnosis.snapshots.judging import diagnose_snapshot
from memfit.diagnosis.snapshots.plain_pickle import load_plain
from memfit.diagnosis.snapshots.recording import read_recordings

File = str | os.PathLike[str]


def explain(
    failure: File | BaseException,
    model: Model | None = None,
    device: str | Device | None = None,
    *,
    memory: str | int | None = None,
    compare: File | None = None,
    device_index: int | None = None,
    fixes: bool = True,
    quiet: bool = False,
    **options: Any,
) -> Diagnosis:
    """Say why memory ran out, from a log, a traceback, a caught exception or a PyTorch memory snapshot.

    A string is a path if that file exists, and otherwise the text itself. `compare` is a second snapshot. With a
    `model`, the failure is reproduced on the simulated GPU, and `results` holds fixes. `device`, `memory` and
    `options`, the fields of `Job` and `Recipe`, then describe the run that failed, and override what is inferred.
    `fixes=False` stops after the reproduction.

        >>> memfit.explain("DefaultCPUAllocator: can't allocate memory: you tried to allocate 512 bytes.").cause
        'host-memory'
    """
    if model is None:
        check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS])
        for name in given(options | {"device": device, "memory": memory}, [*options, "device", "memory"]):
            raise InputError(
                f"{flag_name(name)} describes a run to reproduce, which needs its model. Add --model MODEL."
            )
        return Secrets().hide_in(_read(failure, compare, device_index)[0])
    diagnosis, incident = _read(failure, compare, device_index)
    return Fixing.read(model, device, memory, options, quiet).add_to(
        Secrets().hide_in(diagnosis), incident, plans=fixes
    )


def _read(failure: Any, compare: File | None, device_index: Any) -> tuple[Diagnosis, Incident]:
    with naming_flag("device_index"):
        index = None if device_index is None else parse_count(device_index, minimum=0)
    if isinstance(failure, BaseException):
        diagnosis, incident = _of_text(read_exception(failure), f"This {type(failure).__name__}")
    elif not isinstance(failure, (str, os.PathLike)):
        raise InputError(f"memfit.explain takes a path, a text or an exception, not a {type(failure).__name__}.")
    elif isinstance(failure, str) and not _names_a_file(failure):
        incident_found = read_log(pieces_of(failure))
        is_a_name = incident_found is None and len(failure.split()) == 1
        diagnosis, incident = _of_file(failure, index) if is_a_name else _of_text(incident_found, "The text")
    else:
        diagnosis, incident = _of_file(os.fspath(failure), index)
    if not diagnosis.snapshots and (compare is not None or index is not None):
        raise InputError("--compare and --device-index are for snapshots, and this is a log. Leave them out.")
    if compare is None:
        return diagnosis, incident
    other = _of_file(os.fspath(compare), index)[0].snapshots
    if not other:
        raise InputError(f"--compare: {compare} is a log. Give a second snapshot.")
    return dataclasses.replace(diagnosis, snapshots=(*diagnosis.snapshots, *other)), incident


def _of_file(file: str, device_index: int | None) -> tuple[Diagnosis, Incident]:
    name = "Standard input" if file == "-" else file
    with opened(file) as pieces:
        first = next(pieces)
        if is_pickle(first):
            recordings = read_recordings(load_plain(chain([first], pieces), name), name)
            return diagnose_snapshot(recordings, device_index, name)
        if first.startswith(b"PK\x03\x04"):
            raise InputError(f"{name} is a zip archive, as torch.save writes. Give the log or the snapshot itself.")
        return _of_text(read_log(decoded(first, pieces)), name)


def _of_text(incident: Incident | None, name: str) -> tuple[Diagnosis, Incident]:
    if incident is None:
        raise InputError(
            f"{name} holds no memory error that memfit knows. Give the whole output, with the line that says that "
            "memory ran out. If the process just vanished, give what `dmesg -T` prints."
        )
    return diagnose(incident), incident


def _names_a_file(text: str) -> bool:
    try:
        return "\n" not in text and Path(text).expanduser().exists()
    except (OSError, ValueError, RuntimeError):  # Too long, or no path at all.
        return False
