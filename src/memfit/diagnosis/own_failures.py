"""Explain the memory errors of memfit's own real runs."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from memfit.core.diagnosis import STAGE_OF_PHASE
from memfit.core.errors import MemfitError, summarise
from memfit.core.measurement import Measurement
from memfit.diagnosis.causes import diagnose
from memfit.diagnosis.incident import Incident, chain_of, read_exception, read_log
from memfit.diagnosis.logs import pieces_of

_AROUND_THE_JOB = "other-process", "fragmentation", "host-memory", "not-device-memory"


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only a library's own error counts: one of memfit's may be quoting a user's data.
        raised = next((each for each in chain_of(error) if isinstance(each, (RuntimeError, MemoryError))), None)
        incident = read_exception(raised) if raised else None
        if incident is None:
            raise
        opening = str(error) if isinstance(error, MemfitError) else summarise(error)
        raise MemfitError(f"{opening}\n{_in_brief(incident)}") from error


def explained(measurement: Measurement) -> Measurement:
    failure = measurement.failure
    if failure is None or (incident := read_log(pieces_of(failure.traceback))) is None:
        return measurement
    timed = STAGE_OF_PHASE.get(failure.phase, incident.phase)
    if (incident.phase, timed) != ("loss", "forward"):  # There the stack is the more exact.
        incident = dataclasses.replace(incident, phase=timed)
    return dataclasses.replace(measurement, failure=dataclasses.replace(failure, explanation=_in_brief(incident)))


def _in_brief(incident: Incident) -> str:
    """The other remedies are for users' own code, and memfit's commands have flags for them."""
    diagnosis = diagnose(incident)
    remedies = diagnosis.remedies[:1] if diagnosis.cause in _AROUND_THE_JOB else ()
    return " ".join(filter(None, [diagnosis.summary, *diagnosis.evidence[:1], diagnosis.allocator_hint, *remedies]))
