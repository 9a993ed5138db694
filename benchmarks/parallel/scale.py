"""Whether the time to answer grows with the number of GPUs: estimates on 8 and on 512, and a plan for 64."""

from collections.abc import Callable
from typing import Any

import memfit
from benchmarks.running import Lines, Options, processor_seconds, table, target
from memfit.reports.flags import recipe_flags, spell_options

_CARD = "h100-80gb"
_JOB = {"seq": 4096, "precision": "amp-bf16"}
_RECIPE = {"batch": 1, "checkpointing": True}
_LAYOUTS = {
    "fsdp": {"parallel": "fsdp"},
    "tensor": {"parallel": "fsdp", "tensor_parallel": 4},
    "zero3": {"parallel": "zero3"},
}
_NETWORKS = {"plan": "100Gbit/s", "fast-network": "3200Gbit/s"}
_SHALLOW = {"set": {"num_hidden_layers": 1}}


def run(options: Options) -> Lines:
    """The cases are the keys of the two tables above."""
    job = _JOB | (_SHALLOW if options.quick else {})
    for name in options.some(name for name in _LAYOUTS if name in (options.cases or _LAYOUTS)):
        yield from _estimates("llama-3.1-405b", job | _RECIPE | _LAYOUTS[name])
    for name in options.some(name for name in _NETWORKS if name in (options.cases or _NETWORKS)):
        yield from _plan("llama-3.1-70b", job | {"devices": 64, "network": _NETWORKS[name]})


def _estimates(model: str, job: dict[str, Any]) -> Lines:
    memfit.estimate(model, _CARD, devices=8, **job | _SHALLOW)  # It leaves the imports out.
    seconds = {count: _timed(memfit.estimate, model, devices=count, **job)[0] for count in (8, 512)}
    rows = ((count, f"{each:.1f}") for count, each in seconds.items())
    yield from table(f"{model} {spell_options(job)}", "GPUs | processor seconds", rows)
    yield target("On 512, over the time on 8", seconds[512] / seconds[8], at_most=2)


def _plan(model: str, job: dict[str, Any]) -> Lines:
    """The estimate is the cheapest that fits, with its imports left out. The plan's own imports count."""
    cheapest = job | _RECIPE | {"parallel": "fsdp"}
    memfit.estimate(model, _CARD, **cheapest | _SHALLOW)
    one = _timed(memfit.estimate, model, **cheapest)[0]
    seconds, plan = _timed(memfit.plan, model, global_batch=128, quiet=True, **job)
    rows = [("estimate", f"{one:.1f}", ""), ("plan", f"{seconds:.1f}", recipe_flags(plan.recipe))]
    yield from table(f"{model} {spell_options(job)} --global-batch 128", "command | processor seconds | recipe", rows)
    yield target("The plan's time, in estimates", seconds / one, at_most=20)


def _timed(verb: Callable[..., Any], model: str, **options: Any) -> tuple[float, Any]:
    start = processor_seconds()
    result = verb(model, _CARD, **options)
    return processor_seconds() - start, result
