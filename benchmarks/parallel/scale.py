"""The time to estimate a job on up to 1,024 devices, beside the time for one."""

from typing import Any

import memfit
from benchmarks.running import Lines, Options, processor_seconds, table, target
from memfit.reports.flags import spell_options

_JOB = {"batch": 1, "seq": 4096, "precision": "amp-bf16", "checkpointing": True}
_LAYOUTS = [{}, *({"parallel": kind, "devices": count} for kind in ("fsdp", "ddp") for count in (64, 1024))]


def run(options: Options) -> Lines:
    model, job = "llama-3.1-70b", _JOB | ({"set": {"num_hidden_layers": 1}} if options.quick else {})
    # The layouts take turns and each keeps its best, which leaves the imports out.
    rounds = [[_seconds(model, job | layout) for layout in _LAYOUTS] for _ in options.some(range(2))]
    best = [min(times) for times in zip(*rounds, strict=True)]
    rows = (
        (spell_options(each) or "one device", f"{seconds:.1f}") for each, seconds in zip(_LAYOUTS, best, strict=True)
    )
    yield from table(f"{model} {spell_options(job)}", "layout | processor seconds", rows)
    yield target("The slowest, over one device's time", max(best) / best[0], at_most=2)


def _seconds(model: str, options: dict[str, Any]) -> float:
    start = processor_seconds()
    memfit.estimate(model, "h100-80gb", **options)
    return processor_seconds() - start
