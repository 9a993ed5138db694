"""Predictions beside runs that others measured on real GPUs, and the margin that the errors call for."""

import itertools
from collections.abc import Callable

import measured_runs
from measured_runs import LIMITS, OOM_ERRORS, RUNS, Limit, Result, Run, errors, median, predict, worst

import memfit
from benchmarks.running import Lines, Options, mib, signed, table, target
from memfit.core.device import Device
from memfit.estimation.forecast import margin_bytes

_GROUPS: dict[str, Callable[[Run], bool]] = {
    "current libraries, one GPU": lambda run: run.is_scored,
    "of which in view while the rules were written": lambda run: run.is_scored and run.id.startswith("fitcheck"),
    "of which first compared afterwards": lambda run: run.is_scored and not run.id.startswith("fitcheck"),
    "current libraries, DDP and FSDP2": lambda run: run.tier == "current" and run.is_parallel,
    "current libraries, nearest flags": lambda run: run.tier == "current" and not (run.is_scored or run.is_parallel),
    "older libraries, one GPU": lambda run: run.tier == "older" and not run.is_parallel,
}
_SUMMARY = "runs | count | allocated: median error | worst | reserved or device: median error | worst | wrong verdicts"


def run(options: Options) -> Lines:
    runs = options.some(each for each in RUNS.values() if any(belongs(each) for belongs in _GROUPS.values()))
    header = "run | card | verdict | measured and predicted MiB, and the error"
    yield from table("Every run", header, (_run_row(predict(each.id)) for each in runs))
    results = [predict(each.id) for each in runs]
    groups = {name: [result for result in results if belongs(result.run)] for name, belongs in _GROUPS.items()}
    yield from table("By kind", _SUMMARY, itertools.starmap(_summary_row, groups.items()))
    yield from table("By source", _SUMMARY, itertools.starmap(_summary_row, _by_source(results).items()))
    header = "model | batch that ran | measured MiB | error | margin MiB | batch that ran out"
    yield from table("At a card's limit", header, map(_limit_row, options.some(LIMITS)))
    if not options.quick:
        failure, logged = measured_runs.predict_led_error().out_of_memory, OOM_ERRORS["led-large-trainer"]
        rows = ((key, mib(logged[key]), mib(getattr(failure, key))) for key in ("allocated_bytes", "requested_bytes"))
        yield from table(f"LED-large's OOM, predicted in {failure.site.module}", "figure | logged | predicted", rows)

    scored = [result for result in results if result.run.is_scored]
    rows = (_margin_row(card, measured_runs.needed_margin_bytes(scored, card)) for card in memfit.devices())
    yield from table("The margin", "card | needed MiB | of the card | margin MiB", rows)
    yield target("Worst error in allocated memory", abs(worst(errors(scored, "allocated"))), at_most=0.02)
    yield target("Median error in reserved memory", median(errors(scored, "reserved")), at_most=0.02)
    yield target("Wrong verdicts", sum(result.verdict_is_wrong for result in results), at_most=0)


def _run_row(result: Result) -> tuple[str, ...]:
    figures = (f"{name} {mib(one[0])}, {mib(one[1])}, {signed(one.error)}" for name, one in result.figures.items())
    verdict = result.forecast.verdict + " (WRONG)" * result.verdict_is_wrong
    return result.run.id, result.run.card, verdict, "; ".join(figures) or "it ran out of memory"


def _by_source(results: list[Result]) -> dict[str, list[Result]]:
    sources: dict[str, list[Result]] = {}
    for result in results:
        name = result.run.id.partition("-")[0] + ", several GPUs" * result.run.is_parallel
        sources.setdefault(name, []).append(result)
    return sources


def _summary_row(name: str, results: list[Result]) -> tuple[object, ...]:
    cells = []
    for found in (errors(results, "allocated", "forward_allocated"), errors(results, "reserved", "device")):
        cells += (f"{median(found):.2%}", signed(worst(found))) if found else ("", "")
    return name, len(results), *cells, sum(result.verdict_is_wrong for result in results)


def _margin_row(card: Device, needed_bytes: float) -> tuple[str, ...]:
    return card.name, mib(needed_bytes), f"{needed_bytes / card.memory_bytes:.1%}", mib(margin_bytes(card))


def _limit_row(limit: Limit) -> tuple[str, ...]:
    ran, failed = limit.forecasts()
    figures = mib(limit.device_bytes), signed(ran.peak_device_bytes / limit.device_bytes - 1), mib(ran.margin_bytes)
    return limit.model, f"{limit.ran}: {ran.verdict}", *figures, f"{limit.failed}: {failed.verdict}"
