"""The report of `memfit estimate` for lists of batches, lengths, kinds of attention and cards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

from memfit.core.forecast import Forecast
from memfit.core.measurement import Measurement
from memfit.core.units import format_bytes, format_seconds
from memfit.reports import estimate
from memfit.reports.flags import spell_options, swept, swept_value
from memfit.reports.view import (
    STEP_TIME,
    WHOLE_DEVICE,
    Axis,
    Cell,
    Headline,
    OnPage,
    Plot,
    Point,
    Section,
    Series,
    Status,
    Table,
    notes,
)

_Result = TypeVar("_Result", Forecast, Measurement)

SIZE_AXES = {"seq": Axis("tokens in each example", "size"), "batch": Axis("micro-batch", "size")}
_WORDS = {"seq": ("longest", "lengths", "Length"), "batch": ("largest", "batches", "Batch")}
_MOST_LINES = 6  # In one chart, or under the verdict.


def sweep_view(forecasts: Sequence[Forecast]) -> list[Section]:
    jobs = [(each.job, each.recipe, each.device) for each in forecasts]  # A list may repeat a value.
    forecasts = [each for place, each in enumerate(forecasts) if jobs.index(jobs[place]) == place]
    if len(forecasts) == 1:
        return estimate.estimate_view(forecasts[0])
    names, fitting = swept(forecasts) or ["batch"], [each for each in forecasts if each.fits]
    refused = min((each for each in forecasts if each.verdict == "does-not-fit"), key=_tokens, default=None)
    nearest = min(forecasts, key=lambda each: (not each.is_worth_trying, each.verdict != "unknown", _tokens(each)))
    shown = max(fitting, key=lambda each: (_tokens(each), each.headroom_bytes), default=nearest)
    reaches = list(_reaches(forecasts, names))
    are_few = len(reaches) <= _MOST_LINES
    return [
        _headline(forecasts, names, shown, reaches * are_few),
        *estimate.warning_notes(forecasts),
        OnPage(tuple(_plots(forecasts, names))),
        *notes("How far each goes", reaches * (not are_few)),
        _table(forecasts, names),
        estimate.closer_look(shown, flags_for(shown, names)),
        *estimate.job_notes(forecasts),
        *([estimate.plan_command(refused)] if refused else []),
    ]


def size_axis(names: Sequence[str]) -> str | None:
    """The swept option that a chart runs along."""
    return next((name for name in SIZE_AXES if name in names), None)


def lines_of(results: Sequence[_Result], names: Sequence[str]) -> dict[str, list[_Result]]:
    """The results that differ only along the size axis, by the flags that they share."""
    axis, lines = size_axis(names), defaultdict(list)
    for result in results:
        lines[flags_for(result, [name for name in names if name != axis])].append(result)
    return {flags: sorted(line, key=_tokens) for flags, line in lines.items()}


def flags_for(result: Forecast | Measurement, names: Sequence[str]) -> str:
    return spell_options({name: swept_value(result, name) for name in names})


def _tokens(result: Forecast | Measurement) -> int:
    return result.batch * (result.seq or 1)


def _headline(forecasts: Sequence[Forecast], names: Sequence[str], shown: Forecast, reaches: Sequence[str]) -> Headline:
    """`shown` is the largest that fits, or else the smallest with the best verdict."""
    card = f"{estimate.devices_of(shown)} ({format_bytes(shown.device.memory_bytes)})"
    where = "their cards" if "device" in names else card
    axis = size_axis(names) if len(names) == 1 else None
    most, plural, _ = _WORDS[axis] if axis else ("", "jobs", "")

    def name(forecast: Forecast) -> str:
        return f"{_WORDS[axis][2]} {getattr(forecast, axis)}" if axis else flags_for(forecast, names)

    if not shown.fits:
        alone = estimate.headline(shown)
        outcome = f"fits{f' on {where}' if shown.out_of_memory else ''}"
        text = f"None of these {plural} {outcome if shown.verdict == 'does-not-fit' else f'is sure to fit on {where}'}."
        return Headline(shown.verdict, text, (f"{name(shown)}: {alone.text}", *alone.details))
    tight = [f"{name(each)} is tight: it may or may not run." for each in forecasts if each.verdict == "tight"]
    rescued = (
        f"{name(forecast)} has more room with PYTORCH_ALLOC_CONF={forecast.better_alloc_conf}."
        for forecast in forecasts
        if forecast.better_alloc_conf
    )
    endings = (
        *tight[:_MOST_LINES],
        *list(rescued)[:_MOST_LINES],
        f"Give {flags_for(shown, names)} alone to see where its memory goes.",
    )
    if axis:
        text = f"The {most} of these {plural} that fits on {where} is {getattr(shown, axis)}."
        return Headline("fits", text, endings)
    fitting = sum(each.fits for each in forecasts)
    every = "Both" if fitting == 2 else f"All {fitting}"
    count = every if fitting == len(forecasts) else f"{fitting} of these {len(forecasts)}"
    text = f"{count} jobs {'fits' if fitting == 1 else 'fit'} on {where}."
    return Headline("fits", text, (*reaches, *endings))


def _reaches(forecasts: Sequence[Forecast], names: Sequence[str]) -> Iterator[str]:
    axis = size_axis(names)
    for flags, line in lines_of(forecasts, names).items() if axis else ():
        if largest := max((each for each in line if each.fits), key=_tokens, default=None):
            yield f"With {flags}, the {_WORDS[str(axis)][0]} that fits is {flags_for(largest, [str(axis)])}."
        else:
            is_in_doubt = any(each.verdict != "does-not-fit" for each in line)
            yield f"With {flags}, none {'is sure to fit' if is_in_doubt else 'fits'}."


def _table(forecasts: Sequence[Forecast], names: Sequence[str]) -> Table:
    has_room = len(names) == 1  # For one more column, in a terminal of 80.

    def row(f: Forecast) -> tuple[Cell, ...]:
        sizes = f.peak_allocated_bytes, *[f.peak_reserved_bytes] * has_room, f.peak_device_bytes, f.headroom_bytes
        step = format_seconds(f.step_seconds) if f.step_seconds and f.is_worth_trying else ""
        return *(str(swept_value(f, name)) for name in names), Status(f.verdict), *map(format_bytes, sizes), step

    keys = ("card>" if name == "device" else f"{name}>" for name in names)
    columns = *keys, "verdict", "allocated>", *["reserved>"] * has_room, "device>", "headroom>", "step>"
    return Table("Predicted peaks", columns, tuple(map(row, forecasts)))


def _plots(forecasts: Sequence[Forecast], names: Sequence[str], shared: Sequence[str] = ()) -> Iterator[Plot]:
    """Cards or kinds of attention that need the same memory may still differ in time, so that is drawn too."""
    if (axis := size_axis(names)) is None:
        return
    lines, others = lines_of(forecasts, names), [name for name in names if name != axis]
    if len(lines) > _MOST_LINES and len(others) > 1:  # Each value of the first option gets charts of its own.
        for flag, alike in groupby(forecasts, lambda each: flags_for(each, others[:1])):
            yield from _plots(list(alike), [name for name in names if name != others[0]], (*shared, flag))
        return

    def series(figure: Callable[[Forecast], float], spell: Callable[[Any], str]) -> tuple[Series, ...]:
        def point(each: Forecast) -> Point:
            hint = f"{flags_for(each, names)}: {spell(figure(each))}"
            return Point(getattr(each, axis), figure(each), hint, is_unmaterialised=not each.fits)

        return tuple(Series(flags or "predicted", tuple(map(point, line))) for flags, line in lines.items())

    against = _WORDS[axis][2].lower() + f", with {' '.join(shared)}" * bool(shared)
    caption = "A hollow mark does not fit, or is not sure to." * any(not each.fits for each in forecasts)
    sizes = series(lambda each: each.peak_device_bytes, format_bytes)
    limits = tuple(dict.fromkeys(map(estimate.limit_of, forecasts)))
    yield Plot(f"Predicted memory against {against}", SIZE_AXES[axis], WHOLE_DEVICE, sizes, limits, caption)
    if {"attention", "device"} & set(names) and all(each.step_seconds for each in forecasts):
        times = series(lambda each: each.step_seconds or 0, format_seconds)
        yield Plot(f"Predicted time against {against}", SIZE_AXES[axis], STEP_TIME, times, (), caption)
