"""The reports of `memfit train` and `memfit evaluate`."""

import math
import shlex
from collections.abc import Iterator, Sequence

from memfit.core.run import RunSummary, Score
from memfit.core.units import format_bytes
from memfit.core.xla import XlaMetrics
from memfit.reports import estimate
from memfit.reports.flags import flags_of
from memfit.reports.pipeline import pipeline_view
from memfit.reports.view import Axis, Block, Headline, Notes, OnPage, Plot, Point, Section, Series, Share, Table, notes

_SCORES_SHOWN = 10


def run_view(run: RunSummary) -> list[Section]:
    blocks: list[Section] = [_headline(run), OnPage(tuple(_loss_plot(run)))]
    if run.scores:
        shown = run.scores if len(run.scores) <= _SCORES_SHOWN else (run.scores[0], *run.scores[1 - _SCORES_SHOWN :])
        blocks.append(_scores("On the held-out data", "step>", [f"{score.step:,}" for score in shown], shown))
    if phases := run.seconds_by_phase:
        total, longest = sum(phases.values()), max(phases.values())
        rows = tuple(
            (phase, f"{seconds * 1000:,.1f} ms", f"{seconds / total:.0%}", Share(seconds / longest))
            for phase, seconds in phases.items()
        )
        blocks += [Table("One step, measured", ("", ">", ">", ""), rows), Notes("", tuple(_facts(run)))]
    if run.predicted:
        blocks += [*pipeline_view(run.predicted), estimate.closer_look(run.predicted, "the longest batch")]
    job = run.job.model, " ".join([*flags_of(run.job), *flags_of(run.recipe)])
    return [*blocks, *xla_notes(run.xla), OnPage((*notes("Notes", run.notes), *notes("Job", job)))]


def scores_view(scores: Sequence[Score]) -> list[Block]:
    return [_scores("", "model", [score.model for score in scores], scores)]


def _headline(run: RunSummary) -> Headline:
    if run.steps < run.total_steps:
        saved = "The same command with --resume goes on from there." if run.steps else "Nothing was saved."
        cause = "Ctrl-C" if run.stopped_by == "SIGINT" else run.stopped_by
        return Headline("tight", f"{cause} stopped the run at step {run.steps:,} of {run.total_steps:,}.", (saved,))
    details = []
    if run.resumed_from_step == run.steps:
        details.append("It had already taken them all. A larger --steps or --epochs trains on.")
    if run.job.lora:
        details.append(f"`memfit merge {shlex.quote(run.output)} --output DIR` folds them into the model.")
    if run.best_checkpoint and not run.best_checkpoint.endswith(f"-{run.steps}"):
        details.append(f"{run.best_checkpoint} scored better than the last step.")
    result = "adapters are" if run.job.lora else "model is"
    steps = f"{run.steps:,} step{'s' * (run.steps != 1)}"
    return Headline("fits", f"Trained for {steps}. The {result} in {run.output}.", tuple(details))


def _loss_plot(run: RunSummary) -> Iterator[Plot]:
    held_out = tuple(
        Point(score.step, loss, f"step {score.step:,}: {loss:.4f}")
        for score in run.scores
        if score.step is not None and math.isfinite(loss := score.metrics.get("loss", math.nan))
    )
    series = (
        Series("training", tuple(Point(*each) for each in run.losses), "curve"),
        Series("held out", held_out, "apart"),
    )
    if drawn := tuple(each for each in series if each.points):
        yield Plot("Loss, measured", Axis("step", "step"), Axis("loss", "number"), drawn)


def _facts(run: RunSummary) -> Iterator[str]:
    if run.loss is not None:
        bits = f", which is {run.loss / math.log(2):.3f} bits per byte" if run.reads_bytes else ""
        yield f"Mean training loss over the last few steps: {run.loss:.4f}{bits}"
    layout = f", by {run.world_size} ranks under {run.recipe.parallel}" * (run.world_size > 1)
    unit = "images" if run.job.task == "image-classification" else "tokens"
    yield f"{run.tokens_per_second or 0:,.0f} {unit} a second on {run.device}" + layout
    if run.world_size > 1:
        yield "The phases are rank 0's, and include its waiting for the others"
    memory = "Resident memory, with Python and its libraries" if run.device == "cpu" else "Most allocated"
    predicted = run.predicted and f"; predicted for tensors: {format_bytes(run.predicted.peak_allocated_bytes)}"
    memory += ", on the worst rank" * (run.world_size > 1)
    yield f"{memory}: {format_bytes(run.peak_memory_bytes)}{predicted or ''}"


def _scores(title: str, heading: str, labels: Sequence[str], scores: Sequence[Score]) -> Table:
    names = list(dict.fromkeys(name for score in scores for name in score.metrics))
    rows = tuple(
        (label, *(f"{score.metrics[name]:,.4f}" if name in score.metrics else "" for name in names))
        for label, score in zip(labels, scores, strict=True)
    )
    return Table(title, (heading, *(f"{name.replace('_', ' ')}>" for name in names)), rows)


# JOINED: What XLA compiled, ran and transferred, for the reports of `train` and `measure`.


def xla_notes(xla: XlaMetrics | None, prefix: str = "") -> list[Notes]:
    if xla is None or not xla.steps:
        return []
    last = f", the last in step {xla.last_compiling_step:,}" if xla.last_compiling_step else ""
    facts = [
        f"Graphs compiled: {xla.compilations:,}, in {xla.compile_seconds:,.1f} s{last}",
        f"Graphs run: {xla.executions:,}, in {xla.execute_seconds:,.1f} s",
        f"Transfers to the device: {xla.transfers_to_device:,}, of {format_bytes(xla.to_device_bytes)} in all",
        f"Transfers from it: {xla.transfers_from_device:,}, of {format_bytes(xla.from_device_bytes)} in all",
    ]
    if xla.host_ops:
        calls = ", ".join(f"{name} ({count:,})" for name, count in xla.host_ops.items())
        facts.append(f"Left to the host, which cuts the graph: {calls}")
    return [Notes(f"{prefix}XLA, over {xla.steps:,} step{'s' * (xla.steps != 1)}", tuple(facts))]
