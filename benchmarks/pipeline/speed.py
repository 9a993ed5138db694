"""Two stages on two cores: 1F1B beside the sequential schedule, and both beside their predictions."""

import json
import statistics
import tempfile
from pathlib import Path
from pydoc_data import topics

import memfit
from benchmarks.running import Lines, Options, signed, table, target

_MODEL = {"model_type": "llama", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 688}
_MODEL |= {"num_hidden_layers": 8, "num_attention_heads": 4}
_JOB = {"parallel": "pipeline", "devices": 2, "batch": 2, "grad_accum": 16, "seq": 128, "steps": 5}
_READING = {"tokenizer": "bytes", "from_scratch": True, "overwrite": True, "quiet": True}


def run(options: Options) -> Lines:
    job = _JOB | _READING | ({"grad_accum": 2, "seq": 16, "steps": 2} if options.quick else {})
    seconds, predicted = {"sequential": [], "1f1b": []}, {}
    if not options.quick:
        memfit.calibrate("cpu")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        for schedule in [*seconds] * (1 if options.quick else 4):  # In turns, so that drift hits both alike.
            summary = memfit.train(folder, topics.__file__, Path(folder, "out"), "cpu", schedule=schedule, **job)
            rows = map(json.loads, Path(folder, "out", "metrics.jsonl").read_text().splitlines()[1:])
            seconds[schedule] += [row["seconds"] for row in rows]
            predicted[schedule] = summary.predicted.step_seconds
    measured = {schedule: statistics.median(each) for schedule, each in seconds.items()}
    errors = {schedule: predicted[schedule] / measured[schedule] - 1 for schedule in seconds}
    rows = ((each, f"{measured[each]:.2f}", f"{predicted[each]:.2f}", signed(errors[each])) for each in seconds)
    yield from table("A step", "schedule | measured seconds | predicted | error", rows)
    yield target(
        "1F1B's speed, over the sequential schedule's", measured["sequential"] / measured["1f1b"], at_least=1.6
    )
    yield target("Worst error", max(map(abs, errors.values())), at_most=0.15)
