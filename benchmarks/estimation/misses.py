"""Why predictions miss: each run is predicted again, with its known differences patched in.

The differences were looked for after the misses were seen, so this explains errors and is no measure of accuracy.
"""

import dataclasses

from measured_runs import CAUSES_OF_MISSES, LIMITS, RUNS, Limit, Result, Run, config_folder, predict

from benchmarks.running import Lines, Options, mib, signed, table
from memfit.api.request import Request
from memfit.core.catalogue import find_device
from memfit.process.lazy import lazy_imports
from memfit.process.worker import call_simulator

with lazy_imports():
    from benchmarks.estimation._old_behaviour import forecast_with, peaks_with_older_loading

_PATCHED = {*CAUSES_OF_MISSES, "no-head", "autocast"}
_OPTIONS = {"forced-mask": {"padding": "padded"}, "zeroed-gradients": {"optimizer_impl": "single"}}
_QUICK = (  # Between them, these small runs take most of the patches.
    "preflight-distilbert-base-uncased-b4-s128",
    "hfdocs-bert-large-b4",
    "fms-gpt_bigcode-santacoder-full-b4-g1",
)
_LEADS = 1, 1.25, 1.5
"""How many weights the loader's threads have read for each one that is quantized. The real lead was not recorded."""


def run(options: Options) -> Lines:
    yield from table("Causes", "cause | what differs", CAUSES_OF_MISSES.items())
    runs = [each for each in RUNS.values() if each.differences & _PATCHED]
    runs = [each for each in runs if not (each.is_parallel or each.ran_out_of_memory)]
    runs = [RUNS[name] for name in _QUICK] if options.quick else runs
    yield from table("Predicted again", "run | causes | errors, before and after", map(_run_row, runs))
    header = f"model | measured MiB | predicted, at leads of {_LEADS} | the same for the batch that ran out"
    yield from table("QLoRA, loaded as transformers 5.0 does", header, map(_limit_row, options.some(LIMITS)))


def _run_row(run: Run) -> tuple[str, ...]:
    causes, options, card = sorted(run.differences & _PATCHED), dict(run.options), find_device(run.card)
    for cause in causes:
        options |= _OPTIONS.get(cause, {})
    if "small-workspace" in causes:
        card = dataclasses.replace(card, capability=(8, 9))
    if "old-context" in causes:
        card = dataclasses.replace(card, context_bytes=run.context_bytes)
    again = Result(run, call_simulator(forecast_with, causes, Request.read(config_folder(run.model), options), card))
    before = predict(run.id).figures
    changes = (f"{name} {signed(before[name].error)}, {signed(one.error)}" for name, one in again.figures.items())
    return run.id, ", ".join(causes), "; ".join(changes)


def _limit_row(limit: Limit) -> tuple[str, ...]:
    def peaks(batch: int) -> str:
        request = Request.read(config_folder(limit.model), limit.options | {"batch": batch})
        found = call_simulator(peaks_with_older_loading, request, find_device(limit.card), _LEADS)
        return " / ".join(mib(size) if size else "OOM" for size in found)

    return limit.model, mib(limit.device_bytes), peaks(limit.ran), peaks(limit.failed)
