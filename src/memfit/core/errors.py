"""The errors that users see. Each says what was wrong, where, and what to type instead."""

import difflib
from collections.abc import Iterable
from typing import Any

_LIST_ALL_UP_TO = 8


class MemfitError(Exception):
    """Any failure that memfit can explain."""


class InputError(MemfitError, ValueError):
    """The request is malformed, or asks for something that the model or device cannot do."""


class SimulationError(MemfitError):
    """The job does something whose memory the simulator cannot predict."""


class WorkerError(MemfitError):
    """The worker process died."""


class DoesNotFitError(MemfitError):
    """A run was checked before its start, and would not fit. Its `forecast` is the `Forecast` that says so."""

    def __init__(self, message: str, forecast: Any) -> None:
        super().__init__(message)
        self.forecast = forecast

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.forecast)


class PlanWarning(UserWarning):
    """The parts of a plan that `memfit.apply` cannot enforce on the model alone."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names nearest to a mistyped one."""
    names = list(dict.fromkeys(valid))
    if len(names) <= _LIST_ALL_UP_TO:
        return f"Choose from: {', '.join(names)}."
    typed = name.lower()[:200]

    def closeness(candidate: str) -> float:
        return (typed in candidate.lower()) + difflib.SequenceMatcher(None, typed, candidate.lower()).ratio()

    return f"Nearest: {', '.join(sorted(names, key=closeness, reverse=True)[:4])}."


def summarise(error: BaseException) -> str:
    """Another library's error on one line, short enough to quote."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}{'...' if len(text) > 400 else ''}"
