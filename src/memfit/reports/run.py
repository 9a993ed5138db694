"""The reports of `memfit train` and `memfit evaluate`."""

import math
import shlex
from collections.abc import Iterator, Sequence

from memfit.core.job import MESH_OPTIONS
from memfit.core.run import RunSummary, Score
from memfit.core.units import format_bytes
from memfit.core.xla import XlaMetrics
from memfit.reports import estimate
from memfit.reports.flags import flags_of, spell_options
from memfit.reports.pipeline import pipeline_view
from memfit.reports.view import Axis, Headline, Notes, OnPage, Plot, Point, Section, Series, Share, Table, count

_SCORES_SHOWN = 10


def run_view(run: RunSummary) -> Iterator[Section]:
    yield _headline(run)
    yield from _loss_plot(run)
    if run.scores:
        shown = run.scores if len(run.scores) <= _SCORES_SHOWN else (run.scores[0], *run.scores[1 - _SCORES_SHOWN :])
        yield scores_table("On the held-out data", "step>", [f"{score.step:,}" for score in shown], shown)
    if phases := run.seconds_by_phase:
        total, longest = sum(phases.values()), max(phases.values())
        rows = [
            (phase, f"{seconds * 1000:,.1f} ms", f"{seconds / total:.0%}", Share(seconds / longest))
            for phase, seconds in phases.items()
        ]
        yield Table("One step, measured", ("", ">", ">", ""), rows)
        yield Notes("", _facts(run))
    if run.predicted:
        yield from pipeline_view(run.predicted)
        yield estimate.closer_look(run.predicted, "the longest batch")
    yield from xla_notes(run.xla)
    job = run.job.model, f"{flags_of(run.job)} {flags_of(run.recipe)}"
    yield OnPage((Notes("Notes", run.notes), Notes("Job", job)))


def _headline(run: RunSummary) -> Headline:
    if run.steps < run.total_steps:
        saved = "Run the same command with --resume to continue from there." if run.steps else "Nothing was saved."
        cause = "Ctrl-C" if run.stopped_by == "SIGINT" else run.stopped_by
        return Headline("tight", f"{cause} stopped the run at step {run.steps:,} of {run.total_steps:,}.", [saved])
    details = []
    if run.resumed_from_step == run.steps:
        details.append("The run had already finished. To train further, raise --steps or --epochs.")
    if run.job.lora:
        details.append(f"`memfit merge {shlex.quote(run.output)} --output DIR` merges them into the model.")
    if run.best_checkpoint and not run.best_checkpoint.endswith(f"-{run.steps}"):
        details.append(f"{run.best_checkpoint} scored better than the last step.")
    result = "adapters are" if run.job.lora else "model is"
    return Headline("fits", f"Trained for {count(run.steps, 'step')}. The {result} in {run.output}.", details)


def _loss_plot(run: RunSummary) -> Iterator[Plot]:
    held_out = [
        Point(score.step, loss, f"step {score.step:,}: {loss:.4f}")
        for score in run.scores
        if score.step is not None and math.isfinite(loss := score.metrics.get("loss", math.nan))
    ]
    series = Series("training", [Point(*each) for each in run.losses], "curve"), Series("held out", held_out, "apart")
    if drawn := [each for each in series if each.points]:
        yield Plot("Loss, measured", Axis("step", "step"), Axis("loss", "number"), drawn)


def _facts(run: RunSummary) -> Iterator[str]:
    if run.loss is not None:
        bits = f", which is {run.loss / math.log(2):.3f} bits per byte" if run.reads_bytes else ""
        yield f"Mean training loss over the last few steps: {run.loss:.4f}{bits}"
    layout = f", by {run.world_size} ranks under {run.recipe.parallel}" * (run.world_size > 1)
    if axes := {name: size for name in MESH_OPTIONS if (size := getattr(run.recipe, name))}:
        layout += f" with {spell_options(axes)}"
    unit = "images" if run.job.seq is None else "tokens"
    yield f"{run.tokens_per_second or 0:,.0f} {unit} a second on {run.device}" + layout
    if run.world_size > 1:
        yield "The times are rank 0's, and include waiting for the other ranks"
    memory = "Resident memory, with Python and its libraries" if run.device == "cpu" else "Peak allocated"
    predicted = run.predicted and f"; predicted for tensors: {format_bytes(run.predicted.peak_allocated_bytes)}"
    memory += ", on the worst rank" * (run.world_size > 1)
    yield f"{memory}: {format_bytes(run.peak_memory_bytes)}{predicted or ''}"


def scores_table(title: str, heading: str, labels: Sequence[str], scores: Sequence[Score]) -> Table:
    names = list(dict.fromkeys(name for score in scores for name in score.metrics))
    rows = [
        (label, *(f"{score.metrics[name]:,.4f}" if name in score.metrics else "" for name in names))
        for label, score in zip(labels, scores, strict=True)
    ]
    return Table(title, (heading, *(f"{name.replace('_', ' ')}>" for name in names)), rows)


def xla_notes(xla: XlaMetrics | None, prefix: str = "") -> Iterator[Notes]:
    """What XLA compiled, ran and transferred."""
    if xla is None or not xla.steps:
        return
    last = f", the last in step {xla.last_compiling_step:,}" if xla.last_compiling_step else ""
    calls = ", ".join(f"{name} ({times:,})" for name, times in xla.host_ops.items())
    facts = (
        f"Graphs compiled: {xla.compilations:,}, in {xla.compile_seconds:,.1f} s{last}",
        f"Graphs run: {xla.executions:,}, in {xla.execute_seconds:,.1f} s",
        f"Transfers to the device: {xla.transfers_to_device:,}, of {format_bytes(xla.to_device_bytes)} in all",
        f"Transfers from it: {xla.transfers_from_device:,}, of {format_bytes(xla.from_device_bytes)} in all",
        calls and f"Ops that fell back to the CPU, which breaks the graph: {calls}",
    )
    yield Notes(f"{prefix}XLA, over {count(xla.steps, 'step')}", facts)
