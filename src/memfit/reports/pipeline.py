"""The part of a report that shows a pipeline's GPUs, schedule and stages."""

from collections.abc import Iterator

from memfit.core.forecast import Forecast
from memfit.core.job import Recipe
from memfit.core.partition import Partition, async_timetable, timetable
from memfit.core.units import format_bytes
from memfit.reports.view import Gantt, Notes, OnPage, Section, Share, Status, Table

_PASSES_SHOWN = 1200  # More would be slivers, and megabytes.


def pipeline_view(forecast: Forecast) -> Iterator[Section]:
    """Nothing, for any other strategy."""
    recipe, loads, seconds = forecast.recipe, forecast.ranks, forecast.step_seconds
    if not (recipe.partition and loads and seconds):
        return
    times, memories = [], []
    for load in loads:
        rank, used = str(load.rank), format_bytes(load.peak_device_bytes)
        busy, full = load.busy_seconds / seconds, load.peak_device_bytes / load.memory_bytes
        memory = f"{used} of {format_bytes(load.memory_bytes)}"
        times.append((rank, Status(load.verdict), memory, f"{busy:.0%}", Share(busy, is_gauge=True)))
        memories.append(
            (rank, format_bytes(load.peak_allocated_bytes), used, f"{full:.0%}", Share(full, is_gauge=True))
        )
    idle = 1 - sum(load.busy_seconds for load in loads) / len(loads) / seconds
    title = f"Each GPU under the {recipe.schedule} schedule, predicted: idle for {idle:.0%} of the step"
    yield Table(title, ("rank>", "verdict", "memory>", "busy>", ""), times)
    yield _schedule(recipe, recipe.partition)
    yield OnPage([Table("Each rank's peak, predicted", ("rank>", "allocated>", "device>", "full>", ""), memories)])
    stages = [
        (str(number), str(stage.rank), _span(stage.parts), str(len(stage.sends) or ""))
        for number, stage in enumerate(recipe.partition.stages)
    ]
    yield Table("Stages", ("stage>", "rank>", "modules", "tensors sent>"), stages)
    if recipe.grad_accum < len(loads) and recipe.schedule != "sequential":
        few = f"With --grad-accum {recipe.grad_accum}, the {len(loads)} GPUs never all work at once."
        yield Notes("", [f"{few} --grad-accum {4 * len(loads)} would keep them busy."])


def _schedule(recipe: Recipe, partition: Partition) -> Gantt:
    stages, caption = partition.stages, "Numbers are micro-batches, and gaps are idle time. The optimizer step follows."
    if recipe.schedule == "async":
        turns = async_timetable(stages, recipe.grad_accum)
        caption = (
            "Numbers are micro-batches. One step is shown: the steps before and after it fill the gaps at the ends."
        )
    else:
        turns = timetable(stages, str(recipe.schedule), recipe.grad_accum)
    if len(turns) > _PASSES_SHOWN:
        caption += f" These are the first {_PASSES_SHOWN:,} of {len(turns):,} passes."
    ranks = tuple(stage.rank for stage in stages)
    if len(set(ranks)) < len(ranks):
        caption += " A rank with several stages runs each micro-batch once for each stage."
    return Gantt(f"One step under {recipe.schedule}", tuple(turns[:_PASSES_SHOWN]), ranks, caption)


def _span(modules: tuple[str, ...]) -> str:
    return " to ".join(dict.fromkeys((modules[0], modules[-1])))
