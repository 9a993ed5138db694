"""`memfit.explain`."""

import dataclasses
import os
from itertools import chain
from pathlib import Path
from typing import Any

from memfit.api.observing import observer
from memfit.api.plan import Question
from memfit.api.request import JOB_OPTIONS, RECIPE_OPTIONS, Model, Request, check_names, given
from memfit.core.catalogue import find_device
from memfit.core.device import Device
from memfit.core.diagnosis import Diagnosis
from memfit.core.errors import InputError
from memfit.core.options import flag_name, naming_flag
from memfit.core.secrets import Secrets
from memfit.core.units import parse_count
from memfit.diagnosis.causes import diagnose
from memfit.diagnosis.incident import Incident, read_exception, read_log
from memfit.diagnosis.logs import decoded, opened, pieces_of
from memfit.diagnosis.pickles import is_pickle, load_plain
from memfit.diagnosis.reproducing.fixing import Reproducer
from memfit.diagnosis.snapshot_causes import diagnose_snapshot
from memfit.diagnosis.snapshots import read_recordings

File = str | os.PathLike[str]
_OTHER_LAYOUTS = 2
_UNREADABLE_SHARE = 0.05  # Fewer bad characters than this are stray bytes.


def explain(
    failure: File | BaseException,
    model: Model | None = None,
    device: str | Device | None = None,
    *,
    memory: str | int | None = None,
    encoding: str | None = None,
    compare: File | None = None,
    device_index: int | None = None,
    fixes: bool = True,
    quiet: bool = False,
    **options: Any,
) -> Diagnosis:
    """Find the cause of an OOM, from a log, a traceback, a caught exception or a PyTorch memory snapshot.

    A string is a path if that file exists, and otherwise the text itself. `encoding` is the file's, UTF-8 when absent.
    `compare` is a second snapshot. With a `model`, the failure is reproduced on the simulated GPU, and `results` holds
    fixes. `device`, `memory` and `options`, the fields of `Job` and `Recipe`, then describe the run that failed, and
    override what is inferred. `fixes=False` stops after the reproduction.

        >>> memfit.explain("DefaultCPUAllocator: can't allocate memory: you tried to allocate 512 bytes.").cause
        'host-memory'
    """
    check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS])
    described = given(options | {"device": device, "memory": memory}, [*options, "device", "memory"])
    for name in described if model is None else ():
        raise InputError(f"{flag_name(name)} describes a run to reproduce, which needs its model. Add --model MODEL.")
    diagnosis, incident = _read(failure, encoding, compare, device_index)
    diagnosis = Secrets().hide_in(diagnosis)
    if model is None:
        return diagnosis

    request = Request.read(model, options)
    values = vars(request.job) | vars(request.recipe)
    flags = {name: value for name, value in values.items() if name in described or name in request.source.options}
    flags |= {"checkpointing": True} if request.recipe.checkpointing else {}
    gpu = None if device is None and memory is None else find_device(device, memory)
    if gpu and gpu.backend == "cpu":
        raise InputError("--device: failures are reproduced on a simulated GPU. Give one from `memfit devices`.")
    with observer(quiet) as display:
        reproducer = Reproducer(incident, request.source, request.job, flags, gpu)
        diagnosis, planners = reproducer.run(diagnosis, fixes, lambda text: display.progress(text, 0, None))
    if not planners:
        return diagnosis
    own, *rest = planners
    others = [fix for each in rest for fix in Question(each).fitting_layouts(_OTHER_LAYOUTS, quiet)]
    own.explains &= not others  # They are better alternatives than its runners-up and trade-offs.
    advice = Question(own).advise(quiet)
    results = (*(each for each in advice.results if each.fits or not others), *others)
    notes = (*diagnosis.notes, *advice.notes)
    return dataclasses.replace(diagnosis, results=results, trade_offs=advice.trade_offs, notes=notes)


def _read(failure: Any, encoding: str | None, compare: File | None, device_index: Any) -> tuple[Diagnosis, Incident]:
    with naming_flag("device_index"):
        index = None if device_index is None else parse_count(device_index, minimum=0)
    if isinstance(failure, BaseException):
        diagnosis, incident = _of_text(read_exception(failure), f"This {type(failure).__name__}")
    elif not isinstance(failure, (str, os.PathLike)):
        raise InputError(f"memfit.explain takes a path, a text or an exception, not a {type(failure).__name__}.")
    elif isinstance(failure, str) and not _names_a_file(failure):
        found = read_log(pieces_of(failure))
        is_a_name = found is None and len(failure.split()) == 1
        diagnosis, incident = _of_file(failure, encoding, index) if is_a_name else _of_text(found, "The text")
    else:
        diagnosis, incident = _of_file(os.fspath(failure), encoding, index)
    if not diagnosis.snapshots and (compare is not None or index is not None):
        raise InputError("--compare and --device-index are for snapshots, and this is a log. Leave them out.")
    if compare is None:
        return diagnosis, incident
    other = _of_file(os.fspath(compare), encoding, index)[0].snapshots
    if not other:
        raise InputError(f"--compare: {compare} is a log. Give a second snapshot.")
    return dataclasses.replace(diagnosis, snapshots=(*diagnosis.snapshots, *other)), incident


def _of_file(file: str, encoding: str | None, device_index: int | None) -> tuple[Diagnosis, Incident]:
    name, encoding = "Standard input" if file == "-" else file, encoding or "utf-8"
    with opened(file) as rest:
        pieces = chain([start := next(rest)], rest)
        if is_pickle(start):
            return diagnose_snapshot(read_recordings(load_plain(pieces, name), name), device_index, name)
        if start.startswith(b"PK\x03\x04"):
            raise InputError(f"{name} is a zip archive, as torch.save writes. Give the log or the snapshot itself.")
        incident = read_log(decoded(pieces, encoding))
    text = start.decode(encoding, "replace")
    if text.count("\0") + text.count("\ufffd") > _UNREADABLE_SHARE * len(text):
        doubt = f"{name} is not {encoding} text"
        advice = "If it is a log, give its encoding. For one from Windows PowerShell, that is --encoding utf-16."
        if incident is None:
            raise InputError(f"{doubt}, and no memory error could be read from it. {advice}")
        incident = dataclasses.replace(incident, notes=(*incident.notes, f"{doubt}, so parts may be misread. {advice}"))
    return _of_text(incident, name)


def _of_text(incident: Incident | None, name: str) -> tuple[Diagnosis, Incident]:
    if incident is None:
        raise InputError(
            f"{name} holds no memory error that memfit knows. Give the whole output, with the out-of-memory message. "
            "If the process just vanished, give what `dmesg -T` prints."
        )
    return diagnose(incident), incident


def _names_a_file(text: str) -> bool:
    try:
        return "\n" not in text and Path(text).expanduser().exists()
    except (OSError, ValueError, RuntimeError):  # Too long, or no path at all.
        return False
