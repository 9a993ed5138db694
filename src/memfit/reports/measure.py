"""The report of `memfit measure`: measured beside predicted, at the peak and after each phase."""

from collections.abc import Iterator, Sequence

from memfit.core.forecast import Forecast
from memfit.core.limits import MAX_MICRO_STEPS
from memfit.core.measurement import Measurement
from memfit.core.units import MIB, format_bytes
from memfit.reports import estimate, view
from memfit.reports.flags import job_flags, swept
from memfit.reports.pipeline import pipeline_view
from memfit.reports.run import xla_notes
from memfit.reports.sweep import SIZE_AXES, flags_for, lines_of, size_axis
from memfit.reports.view import Cell, Headline, Limit, Notes, OnPage, Plot, Point, Section, Series, Status, Table

_CAUSES = {"out-of-memory": "ran out of memory", "out-of-ram": "ran out of the host's RAM", "not-run": "was not run"}


def measure_view(measurements: Sequence[Measurement]) -> Iterator[Section]:
    predictions, names = [item.predicted for item in measurements if item.predicted], swept(measurements)
    named = [(_name(item, names), item) for item in measurements]
    warnings = [text for name, item in named for text in (*_false_fit(name, item), *item.warnings)]
    warnings += [text for forecast in predictions for text in forecast.warnings]
    warnings += [each.text for forecast in predictions for each in forecast.findings if each.effect != "wider-margin"]
    name, shown = max(named, key=lambda pair: (pair[1].verdict != "does-not-fit", pair[1].peak_allocated_bytes or 0))
    yield OnPage([_headline(name, shown)])
    yield _peaks(measurements, names or ["batch"])
    yield Notes("Did not finish", (text for pair in named for text in _failure(*pair)), urgent=True)
    yield Notes("Warnings", warnings, urgent=True)
    if axis := size_axis(names):
        yield from _plots(measurements, names, axis)
    if shown.predicted:
        yield from pipeline_view(shown.predicted)
    yield from (_ranks(name, item) for name, item in named if len(set(item.peak_allocated_bytes_by_rank)) > 1)
    yield from (_phases(name, item) for name, item in named if item.phases)
    if shown.predicted:
        yield estimate.closer_look(shown.predicted, name.lower())
    yield from (block for name, item in named for block in xla_notes(item.xla, f"{name}: "))
    yield Notes("Snapshots", (item.snapshot for item in measurements))
    yield Notes("About the measurement", (text for item in measurements for text in item.notes))
    yield from (
        estimate.job_notes(predictions) if predictions else [Notes("Job", (shown.job.model, job_flags(measurements)))]
    )


def _name(item: Measurement, names: Sequence[str]) -> str:
    """`names` are the options that tell it from the rest of its sweep."""
    length = f" at {item.seq:,} tokens" if "seq" in names else ""
    return f"Batch {item.batch}{length}" + f", {item.attention}" * ("attention" in names)


def _headline(name: str, item: Measurement) -> Headline:
    if item.failure or item.peak_device_bytes is None:
        return Headline(item.verdict, f"{name} {_CAUSES[item.failure.cause if item.failure else 'not-run']}.")
    used = estimate.size_of(item.peak_device_bytes, item.memory_bytes)
    error = [f"The prediction of allocated memory is off by {item.error:+z.2%}."] if item.error is not None else []
    verdict = "is tight" if item.verdict == "tight" else item.verdict.replace("-", " ")
    return Headline(item.verdict, f"{name} {verdict}: it was measured to use {used}.", error)


def _plots(measurements: Sequence[Measurement], names: Sequence[str], axis: str) -> Iterator[Plot]:
    def point(each: Measurement | Forecast) -> Point:
        size_bytes = each.peak_device_bytes or 0
        hint = f"{flags_for(each, names)}: {format_bytes(size_bytes)}"
        return Point(getattr(each, axis), size_bytes, hint, is_outlined=isinstance(each, Forecast))

    series = []
    for flags, line in lines_of(measurements, names).items():
        series.append(Series(f"measured {flags}".strip(), [point(each) for each in line if not each.failure]))
        series.append(Series(f"predicted {flags}".strip(), [point(each.predicted) for each in line if each.predicted]))
    if drawn := [each for each in series if each.points]:
        limit = Limit("the limit", measurements[0].memory_bytes)
        yield Plot("Measured beside predicted", SIZE_AXES[axis], view.WHOLE_DEVICE, drawn, [limit])


def _peaks(measurements: Sequence[Measurement], names: Sequence[str]) -> Table:
    def rows(item: Measurement) -> Iterator[tuple[Cell, ...]]:
        measured = item.peak_allocated_bytes, item.peak_reserved_bytes, item.peak_device_bytes
        reached = (_mib(size) + "+" * bool(item.failure and size) for size in measured)
        labels, blanks = [str(getattr(item, name)) for name in names], [""] * len(names)
        was_run = not (item.failure and item.failure.cause == "not-run")
        yield *labels, "measured", Status(item.verdict) if was_run else "not run", *reached, _time(item.step_seconds)
        if forecast := item.predicted:
            sizes = forecast.peak_allocated_bytes, forecast.peak_reserved_bytes, forecast.peak_device_bytes
            # Otherwise the measured time is that of fewer micro-batches.
            is_whole = item.recipe.grad_accum <= MAX_MICRO_STEPS or item.recipe.mesh.pipeline > 1
            step = _time(forecast.step_seconds) if is_whole else ""
            yield *blanks, "predicted", Status(forecast.verdict), *map(_mib, sizes), step
            if not item.failure:
                yield *blanks, "error", "", *map(_error, sizes, measured), ""

    first = measurements[0]
    where = first.hardware.title + ("" if first.hardware.kind == "cpu" else f", {first.hardware.torch_name}")
    where += f", the worst of {first.world_size} ranks" * (first.world_size > 1)
    columns = *(f"{name}>" for name in names), "", "verdict", "allocated>", "reserved>", "driver>", "step>"
    title = f"Peaks on {where} ({format_bytes(first.memory_bytes)}), in MiB"
    return Table(title, columns, [row for item in measurements for row in rows(item)])


def _ranks(name: str, item: Measurement) -> Table:
    errors = [f"{error:+z.2%}" for error in item.errors_by_rank] or [""] * item.world_size
    peaks = enumerate(zip(item.peak_allocated_bytes_by_rank, errors, strict=True))
    rows = [(str(rank), _mib(peak_bytes), error) for rank, (peak_bytes, error) in peaks]
    return Table(f"{name}: the peak of each rank, in MiB", ("rank>", "allocated>", "error>"), rows)


def _phases(name: str, item: Measurement) -> Table:
    forecast = item.predicted
    expected = {phase.phase: phase for phase in forecast.phases} if forecast else {}
    rows: list[tuple[Cell, ...]] = []
    for real in item.phases:
        sizes = real.peak_allocated_bytes, real.allocated_bytes, real.reserved_bytes, real.driver_bytes
        rows.append((real.phase, "measured", *map(_mib, sizes), _time(real.seconds)))
        if forecast and (ours := expected.get(real.phase)):
            driver_bytes = ours.reserved_bytes + forecast.device.outside_bytes
            sizes = ours.peak_allocated_bytes, ours.allocated_bytes, ours.reserved_bytes, driver_bytes
            rows.append(("", "predicted", *map(_mib, sizes), ""))
    last = "micro-batch" if item.recipe.grad_accum > 1 else "step"
    columns = "phase", "", "its peak>", "allocated>", "reserved>", "driver>", "time>"
    return Table(f"{name}: after loading and after each phase of the last {last}, in MiB", columns, rows)


def _failure(name: str, item: Measurement) -> Iterator[str | None]:
    if failure := item.failure:
        where = f" in step {failure.step} ({failure.phase})" if failure.step else " while loading"
        yield f"{name} {_CAUSES[failure.cause]}{where if failure.phase else ''}. {failure.message}"
        yield failure.explanation


def _false_fit(name: str, item: Measurement) -> Iterator[str]:
    ran_out = item.failure and item.failure.cause == "out-of-memory"
    if ran_out and item.predicted and item.predicted.fits and item.memory_bytes <= item.hardware.memory_bytes:
        yield (
            f"{name} was predicted to fit, and did not. Unless another process took the memory, that is "
            "a bug in memfit: please report it, with the file that --save-run writes."
        )


def _error(predicted_bytes: int, measured_bytes: int | None) -> str:
    return f"{predicted_bytes / measured_bytes - 1:+z.2%}" if predicted_bytes and measured_bytes else ""


def _mib(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else f"{size_bytes / MIB:,.2f}"


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
