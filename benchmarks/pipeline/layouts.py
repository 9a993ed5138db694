"""Plans for large models on eight RTX 2080 Ti, and each layout's predicted step time and memory."""

import statistics
from typing import Any

import memfit
from benchmarks.running import Lines, Options, processor_seconds, table, target
from memfit.core.units import format_bytes, format_seconds
from memfit.reports.flags import spell_options

_CARD, _DEVICES, _GLOBAL_BATCH = "rtx-2080-ti", 8, 32
_JOBS: list[tuple[str, dict[str, Any]]] = [
    ("bert-large", {"optimizer": "adam", "seq": 384, "task": "question-answering"}),
    ("gpt2-xl", {"optimizer": "adam", "seq": 512}),
    *(("t5-3b", {"optimizer": "adafactor", "seq": seq, "target_seq": 8}) for seq in (64, 320, 512)),
]
_PIPELINE = {"parallel": "pipeline"}
_LAYOUTS: dict[str, dict[str, Any]] = {
    "GPipe": _PIPELINE | {"schedule": "gpipe", "partitioner": "contiguous"},
    "contiguous": _PIPELINE | {"partitioner": "contiguous"},
    "mixed-pipe": _PIPELINE | {"partitioner": "mixed"},
    "asynchronous": _PIPELINE | {"schedule": "async"},
    "FSDP2": {"parallel": "fsdp", "sync_each_batch": True},
}


def run(options: Options) -> Lines:
    balances = []

    def row(model: str, job: dict[str, Any]) -> list[str]:
        start = processor_seconds()
        plan = memfit.plan(model, _CARD, devices=_DEVICES, global_batch=_GLOBAL_BATCH, quiet=True, **_PIPELINE, **job)
        seconds, recipe = processor_seconds() - start, plan.recipe
        savers = {"batch": recipe.batch, "checkpointing": recipe.checkpointing, "loss": recipe.loss}
        forecasts = {name: _forecast(model, job | savers | layout) for name, layout in _LAYOUTS.items()}
        loads = [rank.busy_seconds for rank in forecasts["mixed-pipe"].ranks]
        balances.append(max(loads) / statistics.fmean(loads))
        planned = f"{plan.forecast.verdict}: {spell_options(savers)}"
        return [f"{model} {spell_options(job)}", planned, f"{seconds:.0f}", *map(_cell, forecasts.values())]

    header = " | ".join(["job", "the plan", "processor seconds to plan", *_LAYOUTS])
    yield from table("A step, and the worst card's memory", header, (row(*job) for job in options.some(_JOBS)))
    yield target("The busiest card's load over the mean, under mixed-pipe", max(balances), at_most=1.1)


def _forecast(model: str, job: dict[str, Any]) -> memfit.Forecast | None:
    is_sharded = job["parallel"] == "fsdp"
    if is_sharded and job["optimizer"] == "adafactor":
        return None
    rows = _GLOBAL_BATCH // _DEVICES if is_sharded else _GLOBAL_BATCH
    batch = 1 if job.get("schedule") == "async" else min(job["batch"], rows)
    return memfit.estimate(model, _CARD, devices=_DEVICES, **job | {"batch": batch, "grad_accum": rows // batch})


def _cell(forecast: memfit.Forecast | None) -> str:
    if forecast is None:
        return "refused"
    step = format_seconds(forecast.step_seconds) if forecast.fits else forecast.verdict
    return f"{step}, {format_bytes(forecast.peak_device_bytes)}"
