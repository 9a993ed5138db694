"""The report of `memfit estimate` for lists of batch sizes, sequence lengths, kinds of attention and GPUs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

from memfit.core.forecast import Forecast
from memfit.core.measurement import Measurement
from memfit.core.units import format_bytes, format_seconds
from memfit.reports import estimate, view
from memfit.reports.flags import spell_options, swept, swept_value
from memfit.reports.view import Axis, Cell, Headline, Notes, Plot, Point, Section, Series, Status, Table

_Result = TypeVar("_Result", Forecast, Measurement)

SIZE_AXES = {"seq": Axis("sequence length", "size"), "batch": Axis("micro-batch size", "size")}
_WORDS = {"seq": ("longest", "sequence lengths", "Sequence length"), "batch": ("largest", "batches", "Batch")}
_MOST_LINES = 6  # In one chart, or under the verdict.


def sweep_view(forecasts: Sequence[Forecast]) -> Iterator[Section]:
    jobs = [(each.job, each.recipe, each.device) for each in forecasts]  # A list may repeat a value.
    forecasts = [each for place, each in enumerate(forecasts) if jobs.index(jobs[place]) == place]
    if len(forecasts) == 1:
        yield from estimate.estimate_view(forecasts[0])
        return
    names, fitting = swept(forecasts) or ["batch"], [each for each in forecasts if each.fits]
    nearest = min(forecasts, key=lambda each: (not each.is_worth_trying, each.verdict != "unknown", _tokens(each)))
    shown = max(fitting, key=lambda each: (_tokens(each), each.headroom_bytes), default=nearest)
    limits = list(_largest_of_each_line(forecasts, names))
    are_few = len(limits) <= _MOST_LINES
    yield _headline(forecasts, names, shown, limits if are_few else [])
    yield estimate.warnings(forecasts)
    yield from _plots(forecasts, names)
    yield Notes("The largest that fits", [] if are_few else limits)
    yield _table(forecasts, names)
    yield estimate.closer_look(shown, flags_for(shown, names))
    yield from estimate.job_notes(forecasts)
    if too_large := [each for each in forecasts if each.verdict == "does-not-fit"]:
        yield estimate.plan_command(min(too_large, key=_tokens))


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


def _headline(forecasts: Sequence[Forecast], names: Sequence[str], shown: Forecast, limits: list[str]) -> Headline:
    """`shown` is the largest that fits, or else the smallest with the best verdict."""
    gpu = f"{estimate.devices_of(shown)} ({format_bytes(shown.device.memory_bytes)})"
    where = "their GPUs" if "device" in names else gpu
    axis = size_axis(names) if len(names) == 1 else None
    most, plural, singular = _WORDS[axis] if axis else ("", "jobs", "")

    def name(forecast: Forecast) -> str:
        return f"{singular} {getattr(forecast, axis)}" if axis else flags_for(forecast, names)

    if not shown.fits:
        alone = estimate.headline(shown)
        outcome = f"fits{f' on {where}' if shown.out_of_memory else ''}"
        text = f"None of these {plural} {outcome if shown.verdict == 'does-not-fit' else f'is sure to fit on {where}'}."
        return Headline(shown.verdict, text, (f"{name(shown)}: {alone.text}", *alone.details))
    tight = [f"{name(each)} is tight: it may still OOM." for each in forecasts if each.verdict == "tight"]
    helped = [each for each in forecasts if each.better_alloc_conf][:_MOST_LINES]
    details = tight[:_MOST_LINES]
    details += [f"{name(each)} has more room with PYTORCH_ALLOC_CONF={each.better_alloc_conf}." for each in helped]
    details.append(f"Give {flags_for(shown, names)} alone to see where its memory goes.")
    if axis:
        text = f"The {most} of these {plural} that fits on {where} is {getattr(shown, axis)}."
        return Headline("fits", text, details)
    fitting = sum(each.fits for each in forecasts)
    every = "Both" if fitting == 2 else f"All {fitting}"
    count = every if fitting == len(forecasts) else f"{fitting} of these {len(forecasts)}"
    return Headline("fits", f"{count} jobs {'fits' if fitting == 1 else 'fit'} on {where}.", limits + details)


def _largest_of_each_line(forecasts: Sequence[Forecast], names: Sequence[str]) -> Iterator[str]:
    if (axis := size_axis(names)) is None:
        return
    for flags, line in lines_of(forecasts, names).items():
        if fitting := [each for each in line if each.fits]:
            yield f"With {flags}, the {_WORDS[axis][0]} that fits is {flags_for(fitting[-1], [axis])}."
        else:
            is_in_doubt = any(each.verdict != "does-not-fit" for each in line)
            yield f"With {flags}, none {'is sure to fit' if is_in_doubt else 'fits'}."


def _table(forecasts: Sequence[Forecast], names: Sequence[str]) -> Table:
    has_room = len(names) == 1  # For one more column, in a terminal of 80.

    def row(f: Forecast) -> tuple[Cell, ...]:
        sizes = f.peak_allocated_bytes, *[f.peak_reserved_bytes] * has_room, f.peak_device_bytes, f.headroom_bytes
        step = format_seconds(f.step_seconds) if f.step_seconds and f.is_worth_trying else ""
        return *(str(swept_value(f, name)) for name in names), Status(f.verdict), *map(format_bytes, sizes), step

    keys = ("GPU>" if name == "device" else f"{name}>" for name in names)
    columns = *keys, "verdict", "allocated>", *["reserved>"] * has_room, "device>", "headroom>", "step>"
    return Table("Predicted peaks", columns, [row(each) for each in forecasts])


def _plots(forecasts: Sequence[Forecast], names: Sequence[str], shared: Sequence[str] = ()) -> Iterator[Plot]:
    """GPUs or kinds of attention that need the same memory may still differ in time, so that is drawn too."""
    if (axis := size_axis(names)) is None:
        return
    lines, others = lines_of(forecasts, names), [name for name in names if name != axis]
    if len(lines) > _MOST_LINES and len(others) > 1:  # Each value of the first option gets charts of its own.
        for flag, alike in groupby(forecasts, lambda each: flags_for(each, others[:1])):
            yield from _plots(list(alike), [name for name in names if name != others[0]], (*shared, flag))
        return

    def series(figure: str, spell: Callable[[Any], str]) -> list[Series]:
        def point(each: Forecast) -> Point:
            hint = f"{flags_for(each, names)}: {spell(getattr(each, figure))}"
            return Point(getattr(each, axis), getattr(each, figure), hint, is_outlined=not each.fits)

        return [Series(flags or "predicted", [point(each) for each in line]) for flags, line in lines.items()]

    x = SIZE_AXES[axis]
    against = x.label + f", with {' '.join(shared)}" * bool(shared)
    caption = "An unfilled mark does not fit, or is not sure to." * any(not each.fits for each in forecasts)
    sizes, limits = series("peak_device_bytes", format_bytes), list(dict.fromkeys(map(estimate.limit_of, forecasts)))
    yield Plot(f"Predicted memory against {against}", x, view.WHOLE_DEVICE, sizes, limits, caption)
    if {"attention", "device"} & set(names) and all(each.step_seconds for each in forecasts):
        times = series("step_seconds", format_seconds)
        yield Plot(f"Predicted time against {against}", x, view.STEP_TIME, times, (), caption)
