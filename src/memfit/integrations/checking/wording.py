"""Say the result to someone who gave a trainer, and no script or flags."""

import dataclasses
import re
from collections.abc import Sequence

from memfit.core.errors import MemfitError
from memfit.core.finding import Finding
from memfit.core.forecast import Forecast
from memfit.core.units import format_bytes
from memfit.reports.script import script_headline, script_warnings

_ADVICE_ON_FLAGS = re.compile(
    r"\s*(--steps|--alloc-conf|--debug) [^.]*\."
)  # In errors and reasons, which have no code.
_RUN_WHOLE = "Running all of it would settle it: memfit estimate --device D --steps all -- python train.py"
_SETTLED_BY_RUNNING = (
    "code-not-reached",
    "evaluation-not-reached",
    "failed-after-cut",
    "longest-batch-not-reached",
    "peak-still-rising",
    "size-changes-later",
)
_SETTLED_BY_A_LENGTH = "data-not-searched", "data-partly-searched", "data-streamed", "lengths-vary"
_REMEDIES = dict.fromkeys(_SETTLED_BY_RUNNING, _RUN_WHOLE) | dict.fromkeys(
    _SETTLED_BY_A_LENGTH, "Padding or truncating to a fixed length would settle it."
)
_TRACEBACK = "Traceback (most recent call last):"
_START_FRAME = '  File "<string>", line 1, in <module>\n'
_KINDS_SHOWN = 5


def reword(text: str) -> str:
    return _of_trainer(_ADVICE_ON_FLAGS.sub("", text))


def for_trainer(finding: Finding) -> Finding:
    """Its last sentence says what would settle it, in flags that `check` does not have."""
    if finding.effect != "no-verdict":
        return finding
    text = (
        f"{finding.text.rpartition('. ')[0]}. {_REMEDIES[finding.code]}" if finding.code in _REMEDIES else finding.text
    )
    return dataclasses.replace(finding, text=_of_trainer(text))


def extras_not_run(names: Sequence[str], error: MemfitError) -> Finding:
    text = (
        f"The trainer could be simulated only without {', '.join(names)}, so any memory used there is not counted. "
        f"{error} Checking before those are added would settle it, if they do not use the GPU."
    )
    return Finding("callbacks-not-run", text, "no-verdict")


def summary(forecast: Forecast) -> str:
    headline, found = script_headline(forecast, names_stop=False), {finding.text for finding in forecast.findings}
    lines = headline.text, *headline.details, *script_warnings(forecast)
    return "\n  ".join(line if line in found else reword(line) for line in lines)


def _of_trainer(text: str) -> str:
    return re.sub(r"\b([Tt]he) script\b", r"\1 trainer", text)


def refusal(forecast: Forecast) -> str:
    kinds = sorted(forecast.bytes_by_kind.items(), key=lambda item: -item[1])[:_KINDS_SHOWN]
    shares = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(size)}" for kind, size in kinds if size)
    return f"{summary(forecast)}\n  At the peak: {shares}. This error's `forecast` has the rest."


def failure(error: MemfitError, output: str) -> MemfitError:
    """The copy's output was captured, so its traceback has not been shown."""
    reply = type(error)(reword(str(error)))
    if _TRACEBACK in output:
        trace = output[output.index(_TRACEBACK) :].replace(_START_FRAME, "").rstrip()
        reply.add_note(f"In the simulator's process:\n{trace}")
    elif notes := getattr(error, "__notes__", None):
        reply.add_note("\n".join(notes))
    return reply
