"""`memfit explain` on other people's logs and snapshots. It needs MEMFIT_THIRD_PARTY_FILES."""

import json
from pathlib import Path

import snapshots
from memory_errors import NO_THIRD_PARTY_FILES, THIRD_PARTY_FILES

import memfit
from benchmarks.running import Lines, Options, table, target

_LOGS = THIRD_PARTY_FILES / "oom-logs"
_FIGURES = "backend", "requested_bytes", "capacity_bytes", "allocated_bytes", "reserved_bytes", "free_bytes"


def run(options: Options) -> Lines:
    if not _LOGS.is_dir():
        yield f"\nNot measured: {NO_THIRD_PARTY_FILES}."
        return
    rows = json.loads((_LOGS / "expected.json").read_text())
    logs = [(row["expected"], memfit.explain(_LOGS / row["file"]), row["cause_evident_from_text"]) for row in rows]
    evident = [(label["cause"], found) for label, found, is_evident in logs if is_evident]
    others = [(label["cause"], found) for label, found, is_evident in logs if not is_evident]
    read = [all(getattr(found, key) == label[key] for key in _FIGURES) for label, found, _ in logs]
    named = [found.cause == cause for cause, found in evident]
    wrong = [found.cause != cause and found.confidence != "low" for cause, found in others]
    equal = [_has_the_summed_peaks(row, file) for row, file in snapshots.recorded()]
    counts = {
        "Backend and all figures right": read,
        "Cause right, where the text shows it": named,
        "Elsewhere, a wrong cause above low confidence": wrong,
        "Elsewhere, the labelled cause among the candidates": [cause in found.candidates for cause, found in others],
        "Snapshots whose peaks equal an independent sum": equal,
    }
    rows = ((what, f"{sum(each)} of {len(each)}") for what, each in counts.items())
    yield from table("The causes are model-labelled, and these logs were in view", "what | count", rows)
    yield target("Logs misread", read.count(False), at_most=0)
    yield target("Share of the evident causes named", sum(named) / len(named), at_least=0.85)
    yield target("Wrong causes above low confidence", sum(wrong), at_most=0)
    if not options.quick:
        led = memfit.explain(_LOGS / "led-large-trainer.txt", "allenai/led-large-16384", quiet=True)
        yield f"\nLED-large ran 6,144 tokens. It infers {led.seq:,}, and its first fix is `{led.results[0].verdict}`."


def _has_the_summed_peaks(row: snapshots.Record, file: Path) -> bool:
    (summary,) = memfit.explain(file, device_index=row["device"]).snapshots
    peaks = summary.peak_allocated_bytes, summary.peak_reserved_bytes
    return peaks == snapshots.summed_peaks(snapshots.load(file), row["device"])
