"""Write docs/benchmarks/pipelines.md. The speed needs two idle cores, and the fine-tuning downloads a model.

python benchmarks/pipelines.py [--keep DIR]
"""

import json
import os
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

from kept_parts import read_keeper
from page_markdown import Blocks, prose, save, signed, table

import memfit
from memfit.core.units import format_bytes, format_seconds
from memfit.process.worker import call_simulator
from memfit.reports.flags import spell_options

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks/pipelines.md"
PIPE = {"parallel": "pipeline"}
GLOBAL_BATCH = 32
LARGE_JOBS: list[tuple[str, dict[str, Any]]] = [
    *(("t5-3b", {"optimizer": "adafactor", "seq": seq, "target_seq": 8}) for seq in (64, 320, 512)),
    ("gpt2-xl", {"optimizer": "adam", "seq": 512}),
    ("bert-large", {"optimizer": "adam", "seq": 384, "task": "question-answering"}),
]
LAYOUTS: dict[str, dict[str, Any]] = {
    "GPipe": PIPE | {"schedule": "gpipe", "partitioner": "contiguous"},
    "contiguous": PIPE | {"partitioner": "contiguous"},
    "mixed-pipe": PIPE | {"partitioner": "mixed"},
    "asynchronous": PIPE | {"schedule": "async"},
    "FSDP2": {"parallel": "fsdp", "sync_each_batch": True},
}
SPEED_MODEL = {"model_type": "llama", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 688}
SPEED_MODEL |= {"num_hidden_layers": 8, "num_attention_heads": 4}
SPEED_JOB = PIPE | {"devices": 2, "batch": 2, "grad_accum": 16, "seq": 128}
TUNED_MODEL = "distilbert/distilgpt2"
TUNING = PIPE | {"devices": 2, "batch": 1, "grad_accum": 4, "seq": 32, "steps": 30, "lr": 1e-4, "eval_batch": 16}
_TEXT = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")


def large_models() -> list[dict[str, Any]]:
    rows = []
    for model, job in LARGE_JOBS:
        start = _processor_seconds()
        plan = memfit.plan(model, "rtx-2080-ti", devices=8, global_batch=GLOBAL_BATCH, quiet=True, **PIPE, **job)
        row = {"job": f"{model} `{spell_options(job)}`", "plan_seconds": _processor_seconds() - start}
        row["verdict"], recipe = plan.forecast.verdict, plan.recipe
        savers = {"batch": recipe.batch, "checkpointing": recipe.checkpointing, "loss": recipe.loss}
        row["recipe"] = spell_options(savers)
        for name, layout in LAYOUTS.items():
            copies = 8 if name == "FSDP2" else 1
            batch = 1 if name == "asynchronous" else min(recipe.batch, GLOBAL_BATCH // copies)
            sizes = {"batch": batch, "grad_accum": GLOBAL_BATCH // copies // batch}
            row[name] = _outcome(model, job | savers | layout | sizes)
        rows.append(row)
    return rows


def _processor_seconds() -> float:
    return time.process_time() + call_simulator("time:process_time")


def _outcome(model: str, options: dict[str, Any]) -> dict[str, Any] | None:
    if options["parallel"] == "fsdp" and options["optimizer"] == "adafactor":
        return None
    forecast = memfit.estimate(model, "rtx-2080-ti", devices=8, **options)
    loads = [load.busy_seconds for load in forecast.ranks] or [1]
    balance = max(loads) / statistics.fmean(loads)
    return {
        "fits": forecast.fits,
        "bytes": forecast.peak_device_bytes,
        "seconds": forecast.step_seconds,
        "balance": balance,
    }


def speed() -> dict[str, Any]:
    """The two schedules take turns."""
    seconds: dict[str, list[float]] = {"sequential": [], "1f1b": []}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MEMFIT_CACHE"] = folder
        memfit.calibrate("cpu")
        Path(folder, "config.json").write_text(json.dumps(SPEED_MODEL))
        reading = {"tokenizer": "bytes", "from_scratch": True, "steps": 5, "overwrite": True, "quiet": True}
        predicted = {}
        for schedule in [*seconds] * 4:
            run = memfit.train(folder, _TEXT, Path(folder, "out"), "cpu", schedule=schedule, **SPEED_JOB, **reading)
            rows = map(json.loads, Path(folder, "out", "metrics.jsonl").read_text().splitlines()[1:])
            seconds[schedule] += [row["seconds"] for row in rows]
            predicted[schedule] = run.predicted.step_seconds
        del os.environ["MEMFIT_CACHE"]
    return {name: (statistics.median(each), predicted[name]) for name, each in seconds.items()}


def fine_tuning() -> dict[str, float]:
    losses = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(_TEXT.read_text()[:60_000])
        for name in ("1f1b", "stale", "stash", "predict"):
            layout = {"eval_first": True} if name == "1f1b" else {"schedule": "async", "staleness": name}
            options = TUNING | layout | {"eval_share": 0.1, "overwrite": True, "quiet": True}
            run = memfit.train(TUNED_MODEL, Path(folder, "text.txt"), Path(folder, "out"), "cpu", **options)
            losses.setdefault("before", run.scores[0].metrics["loss"])
            losses[name] = run.metrics["loss"]
    return losses


def page(large: list[Any], losses: dict[str, float], times: dict[str, Any]) -> Blocks:
    yield "# Pipelines: benchmarks"
    yield prose("`benchmarks/pipelines.py` writes this page. Nothing here was measured on a GPU.")
    yield "## Eight RTX 2080 Ti"
    yield prose(f"""
        At a global batch of {GLOBAL_BATCH} in fp32. The time to plan is measured in processor time, with a target
        of a minute. The rest is predicted. The last column is the busiest card's load over the mean under mixed-pipe,
        with a target of 1.10.
    """)
    cells = (
        (r["job"], r["verdict"], f"`{r['recipe']}`", f"{r['plan_seconds']:.0f} s", f"{r['mixed-pipe']['balance']:.2f}")
        for r in large
    )
    yield table("job | the plan | its recipe | time to plan > | busiest card >", cells)
    yield prose("""
        Each layout's step and its worst card's memory, with the plan's savers and micro-batch. The asynchronous one
        has micro-batches of 1. FSDP2 has `--sync-each-batch`, and cannot take Adafactor.
    """)

    def cell(outcome: dict[str, Any] | None) -> str:
        if outcome is None:
            return "refused"
        step = format_seconds(outcome["seconds"]) if outcome["fits"] else "does not fit"
        return f"{step}, {format_bytes(outcome['bytes'])}"

    yield table(" | ".join(["job", *LAYOUTS]), ((row["job"], *(cell(row[name]) for name in LAYOUTS)) for row in large))
    yield "## Stale weights"
    yield prose(f"""
        {TUNED_MODEL} on Python's built-in help, with `{spell_options(TUNING)}`, measured. The held-out loss was
        {losses["before"]:.3f} before, and {losses["1f1b"]:.3f} after a synchronous run. The target is 2%.
    """)
    rows = (
        (f"`{name}`", f"{losses[name]:.3f}", signed(losses[name] / losses["1f1b"] - 1))
        for name in ("stale", "stash", "predict")
    )
    yield table("staleness | held-out loss > | difference >", rows)
    yield "## Two stages on two cores"
    yield prose(f"""
        A Llama of 8 layers and width 256, with `{spell_options(SPEED_JOB)}` and a thread for each rank. 1F1B measured
        {times["sequential"][0] / times["1f1b"][0]:.2f} times as fast as the sequential schedule, with a target of 1.6.
        Times are medians of 16 steps, and the predictions follow `memfit calibrate`, with a target of 15%.
        On a shared machine the ratio and the errors move by a tenth from run to run, to either side of those targets.
    """)
    rows = (
        (f"`{name}`", format_seconds(real), format_seconds(ours), f"{ours / real - 1:+.0%}")
        for name, (real, ours) in times.items()
    )
    yield table("schedule | measured > | predicted > | error >", rows)


def main() -> None:
    kept = read_keeper(__doc__)
    os.environ["OMP_NUM_THREADS"] = "1"
    save(PAGE, page(*map(kept, (large_models, fine_tuning, speed))))
    print(f"Wrote {PAGE}")


if __name__ == "__main__":
    main()
