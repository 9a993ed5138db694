"""Check one subject: pack it, run the copy as a script, and report."""

import dataclasses
import pickle
import sys
import tempfile
from pathlib import Path

from memfit.core.device import Device
from memfit.core.errors import DoesNotFitError, MemfitError
from memfit.core.forecast import Forecast
from memfit.core.units import MIB, format_bytes
from memfit.integrations.checking import cards, rehearsal, wording
from memfit.integrations.checking.cards import Size
from memfit.integrations.checking.packing import pack
from memfit.integrations.checking.subject import Subject
from memfit.integrations.script.command import Command
from memfit.integrations.script.launch import Order, run_script

_ON_THE_CPU = 'The trainer runs on the CPU, so this forecast is for the CPU. For a card, name it, as in device="t4".'
_MOVED = "The trainer was made for the CPU. Its models, and every other tensor outside its data, are put on the card."


def rehearse(subject: Subject, card: Device, has_own_size: bool) -> Forecast:
    try:
        with tempfile.TemporaryDirectory(prefix="memfit-", ignore_cleanup_errors=True) as folder:
            forecast = _rehearse(_prepare(subject, card, Path(folder), has_own_size), Path(folder, "log"))
    except MemfitError as error:
        if subject.without_extras is None:
            raise
        findings = (wording.extras_not_run(subject.extras, error),)
        bare = dataclasses.replace(
            subject.without_extras, findings=findings, warnings=subject.warnings, plan=subject.plan
        )
        return rehearse(bare, card, has_own_size)
    warnings = (*subject.warnings, *map(wording.reword, forecast.warnings))
    return dataclasses.replace(forecast, warnings=warnings, findings=tuple(map(wording.for_trainer, forecast.findings)))


def check(subject: Subject, device: str | Device | None, memory: Size, host_memory: Size, margin: Size) -> Forecast:
    card = cards.choose_device(subject.home, device, memory, host_memory, margin)
    if card.backend == "cpu" and device is None:
        subject = dataclasses.replace(subject, warnings=(_ON_THE_CPU, *subject.warnings))
    forecast = rehearse(subject, card, has_own_size=memory is not None)
    if not forecast.is_worth_trying:
        raise DoesNotFitError(wording.refusal(forecast), forecast)
    print(f"memfit: {wording.summary(forecast)}", file=sys.stderr)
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
            raise wording.failure(error, log.read_text(errors="replace")) from None
