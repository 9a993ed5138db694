"""A pipeline's cards and stages."""

from collections.abc import Sequence

from memfit.core.forecast import Forecast, RankLoad
from memfit.core.job import Recipe
from memfit.core.partition import Partition, Stage, async_timetable, timetable
from memfit.core.units import format_bytes
from memfit.reports.view import Cell, Gantt, OnPage, Section, Share, Status, Table, notes

_TURNS_SHOWN = 1200  # More would be slivers, and megabytes.


def pipeline_view(forecast: Forecast) -> list[Section]:
    """Nothing, for any other layout."""
    partition, seconds = forecast.recipe.partition, forecast.step_seconds
    if not (partition and forecast.ranks and seconds):
        return []

    def card(load: RankLoad) -> tuple[Cell, ...]:
        memory = f"{format_bytes(load.peak_device_bytes)} of {format_bytes(load.memory_bytes)}"
        busy = load.busy_seconds / seconds
        return str(load.rank), Status(load.verdict), memory, f"{busy:.0%}", Share(busy, is_gauge=True)

    idle = 1 - sum(load.busy_seconds for load in forecast.ranks) / len(forecast.ranks) / seconds
    cards, micro_batches = len(forecast.ranks), forecast.recipe.grad_accum
    few = f"With --grad-accum {micro_batches}, the {cards} cards never all work at once. {4 * cards} keeps them busy."
    return [
        Table(
            f"Each card under {forecast.recipe.schedule}, predicted: idle for {idle:.0%} of the step",
            ("rank>", "verdict", "memory>", "busy>", ""),
            tuple(map(card, forecast.ranks)),
        ),
        OnPage((_schedule(forecast.recipe, partition), _memories(forecast.ranks))),
        stages_table(partition),
        *notes("", [few] * (micro_batches < cards and forecast.recipe.schedule != "sequential")),
    ]


def stages_table(partition: Partition) -> Table:
    rows = tuple(
        (str(number), str(stage.rank), _span(stage), str(len(stage.sends) or ""))
        for number, stage in enumerate(partition.stages)
    )
    return Table("Stages", ("stage>", "rank>", "modules", "tensors sent>"), rows)


def _schedule(recipe: Recipe, partition: Partition) -> Gantt:
    stages, caption = partition.stages, "Numbers are micro-batches, and gaps are idle. The update follows."
    if recipe.schedule == "async":
        turns = async_timetable(stages, recipe.grad_accum)
        caption = "Numbers are micro-batches. One step is shown alone: its neighbours fill the gaps at either end."
    else:
        turns = timetable(stages, str(recipe.schedule), recipe.grad_accum)
    if len(turns) > _TURNS_SHOWN:
        caption += f" These are the first {_TURNS_SHOWN:,} of {len(turns):,} turns."
    ranks = tuple(stage.rank for stage in stages)
    if len(set(ranks)) < len(ranks):
        caption += " A rank with several stages sees each micro-batch once for each."
    return Gantt(f"One step under {recipe.schedule}", tuple(turns[:_TURNS_SHOWN]), ranks, caption)


def _memories(loads: Sequence[RankLoad]) -> Table:
    def row(load: RankLoad) -> tuple[Cell, ...]:
        sizes, full = (load.peak_allocated_bytes, load.peak_device_bytes), load.peak_device_bytes / load.memory_bytes
        return str(load.rank), *map(format_bytes, sizes), f"{full:.0%}", Share(full, is_gauge=True)

    columns = "rank>", "allocated>", "device>", "full>", ""
    return Table("Each rank's memory at its peak, predicted", columns, tuple(map(row, loads)))


def _span(stage: Stage) -> str:
    return " to ".join(dict.fromkeys((stage.parts[0], stage.parts[-1])))
