"""Check one subject: pack it, run the copy as a script, and report."""

import dataclasses
import pickle
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from memfit.core.device import Device
from memfit.core.errors import DoesNotFitError, MemfitError
from memfit.core.forecast import Finding, Forecast
from memfit.core.units import MIB, format_bytes
from memfit.reports.script import script_headline, script_warnings
from memfit.scripts.check import cards, rehearsal
from memfit.scripts.check.cards import Size
from memfit.scripts.check.packing import pack
from memfit.scripts.check.subject import Subject
from memfit.scripts.command import Command
from memfit.scripts.launch import Order, run_script

_ON_THE_CPU = 'The trainer runs on the CPU, so this forecast is for the CPU. For a card, name it, as in device="t4".'
_MOVED = "The trainer was made for the CPU. Its models, and every other tensor outside its data, are put on the card."


def rehearse(subject: Subject, card: Device, has_own_size: bool) -> Forecast:
    try:
        with tempfile.TemporaryDirectory(prefix="memfit-", ignore_cleanup_errors=True) as folder:
            forecast = _rehearse(_prepare(subject, card, Path(folder), has_own_size), Path(folder, "log"))
    except MemfitError as error:
        if subject.without_extras is None:
            raise
        findings = (extras_not_run(subject.extras, error),)
        bare = dataclasses.replace(
            subject.without_extras, findings=findings, warnings=subject.warnings, plan=subject.plan
        )
        return rehearse(bare, card, has_own_size)
    warnings = (*subject.warnings, *map(reword, forecast.warnings))
    return dataclasses.replace(forecast, warnings=warnings, findings=tuple(map(for_trainer, forecast.findings)))


def check(subject: Subject, device: str | Device | None, memory: Size, host_memory: Size, margin: Size) -> Forecast:
    card = cards.choose_device(subject.home, device, memory, host_memory, margin)
    if card.backend == "cpu" and device is None:
        subject = dataclasses.replace(subject, warnings=(_ON_THE_CPU, *subject.warnings))
    forecast = rehearse(subject, card, has_own_size=memory is not None)
    if not forecast.is_worth_trying:
        raise DoesNotFitError(refusal(forecast), forecast)
    print(f"memfit: {summary(forecast)}", file=sys.stderr)
    return forecast


def _prepare(subject: Subject, card: Device, folder: Path, has_own_size: bool) -> Order:
    blocks = pack(subject, folder / rehearsal.COPY_FILE)
    other_bytes = cards.other_tensors_bytes(subject, blocks)
    moved_bytes = sum(block.size_bytes for block in blocks if block.on_card and block.source.is_cpu)
    if card.backend == "cpu":
        card, moved_bytes = card if has_own_size else cards.with_free_ram(card, blocks), 0
    settings = rehearsal.Settings.of_this_process(subject.home, other_bytes, moved_bytes, subject.findings)
    (folder / rehearsal.SETTINGS_FILE).write_bytes(pickle.dumps(settings))
    assumptions = [*subject.assumptions, *[_MOVED] * bool(moved_bytes)]
    if other_bytes >= MIB:
        assumptions.append(f"The {format_bytes(other_bytes)} of other tensors that this process has on the card stay.")
    command = Command(
        text=f"memfit.check({subject.name})",
        interpreter=sys.executable,
        may_use_own_interpreter=False,
        interpreter_flags=(),
        variables={},
        kind="code",
        target=rehearsal.START,
        arguments=(str(folder),),
    )
    return Order(
        command,
        card,
        stretches=not subject.seeks_batch_size,
        assumptions=tuple(assumptions),
        plan=subject.plan,
        temporary_folders=(str(folder),),
    )


def _rehearse(order: Order, log: Path) -> Forecast:
    with log.open("wb") as output:
        try:
            return run_script(order, output, output)
        except MemfitError as error:
            raise failure(error, log.read_text(errors="replace")) from None


# JOINED: Say the result to someone who gave a trainer, and no script or flags.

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
