"""The held-out loss after fine-tuning with stale weights, beside a synchronous run's. It downloads DistilGPT-2."""

import tempfile
from pathlib import Path
from pydoc_data import topics

import memfit
from benchmarks.running import Lines, Options, signed, table, target

_JOB = {"parallel": "pipeline", "devices": 2, "batch": 1, "grad_accum": 4, "seq": 32, "steps": 30, "lr": 1e-4}
_JOB |= {"eval_batch": 16, "eval_share": 0.1, "overwrite": True, "quiet": True}


def run(options: Options) -> Lines:
    model, job = ("byte-lm", _JOB | {"steps": 2}) if options.quick else ("distilbert/distilgpt2", _JOB)
    with tempfile.TemporaryDirectory() as folder:
        text, output = Path(folder, "text.txt"), Path(folder, "out")
        text.write_text(Path(topics.__file__).read_text()[: 3_000 if options.quick else 60_000])
        synchronous = memfit.train(model, text, output, "cpu", eval_first=True, **job)
        losses = {
            method: memfit.train(model, text, output, "cpu", schedule="async", staleness=method, **job).metrics["loss"]
            for method in options.some(("stale", "stash", "predict"))
        }
    before, after = synchronous.scores[0].metrics["loss"], synchronous.metrics["loss"]
    rows = ((method, f"{loss:.3f}", signed(loss / after - 1)) for method, loss in losses.items())
    yield from table(f"A synchronous run: {before:.3f} to {after:.3f}", "staleness | held-out loss | difference", rows)
    yield target("The worst loss, over the synchronous run's", max(losses.values()) / after, at_most=1.02)
