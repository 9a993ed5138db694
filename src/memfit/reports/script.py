"""The report on a user's script: that of `memfit estimate`, with how far the script ran and what else was seen."""

import dataclasses
from collections.abc import Iterator

from memfit.core.forecast import Forecast, Leak, ScriptRun
from memfit.core.units import format_bytes
from memfit.reports import estimate
from memfit.reports.flags import spell_options
from memfit.reports.view import Headline, Notes, Section, Table, count

_BATCH_SIZES_SHOWN = _SKIPPED_SHOWN = 12
_STOPS = {
    "settled": "memfit cut the script short once its peak had settled",
    "leak": "memfit cut the script short once its memory was growing at a steady rate",
    "step-limit": "--steps stopped the script",
    "unsettled": "memfit stopped the script before its peak had settled",
    "size-limit": "memfit stopped the script because it had made more allocations than memfit records",
    "timeout": "--timeout stopped the script",
    "interrupted": "A signal stopped the script",
}


def script_view(forecast: Forecast, script: ScriptRun) -> Iterator[Section]:
    yield estimate.with_step_time(script_headline(forecast), forecast)
    if not (script.backward_passes or forecast.out_of_memory) and forecast.peak_allocated_bytes <= 512:
        yield from (Notes("Script", [script.command]), _not_written(script))
        return
    yield Notes("Warnings", script_warnings(forecast), urgent=True)
    yield from estimate.ranks_view(forecast)
    yield estimate.peaks(forecast)
    if 1 < len(script.peak_by_batch) <= _BATCH_SIZES_SHOWN:
        peaks = sorted(script.peak_by_batch.items())
        rows = [(str(size), "out of memory" if peak is None else format_bytes(peak)) for size, peak in peaks]
        yield Table("By batch size", ("batch>", "allocated>"), rows)
    yield from estimate.breakdown(forecast)
    model = estimate.describe_model(forecast.model) if forecast.model.parameters else None
    work = f"{count(script.optimizer_steps, 'optimizer step')}, {count(script.backward_passes, 'backward pass')}"
    work += ", an evaluation" * script.evaluated
    layout = f"Its layout, as memfit's flags: {spell_options(script.layout)}" * bool(script.layout)
    conf = forecast.recipe.alloc_conf and f"PYTORCH_ALLOC_CONF={forecast.recipe.alloc_conf}"
    yield Notes("Script", (script.command, model, layout, work, conf, estimate.describe_kernels([forecast])))
    yield _not_written(script)
    yield from estimate.assumption_notes([forecast])


def script_headline(forecast: Forecast, names_stop: bool = True) -> Headline:
    script = forecast.script
    assert script is not None
    headline = estimate.headline(forecast, at_least=script.ending == "out-of-memory")
    has_room = not forecast.out_of_memory and forecast.headroom_bytes >= forecast.margin_bytes
    leak = min(script.leaks, key=lambda leak: leak.fills_at, default=None)
    if not estimate.lacks_host_memory(forecast):
        if leak and forecast.verdict == "does-not-fit" and _is_the_cause(leak, forecast):
            details = headline.details if forecast.out_of_memory else ()
            headline = Headline(headline.verdict, _filled_by(leak, forecast, script), details)
        elif has_room and forecast.verdict == "tight" and not forecast.allocator_retries:
            headline = Headline("tight", headline.text, ["A leak eats into the safety margin."] if leak else [])
    stop = _stop(forecast, script) if names_stop else ()
    return dataclasses.replace(headline, details=(*headline.details, *stop, *_details(forecast, script)))


def script_warnings(forecast: Forecast) -> tuple[str, ...]:
    assert forecast.script is not None
    return estimate.warnings([forecast], *(_describe_leak(leak, forecast) for leak in forecast.script.leaks)).items


def _gpu_of(leak: Leak, forecast: Forecast) -> str:
    return f"GPU {leak.gpu}" if forecast.ranks and forecast.world_size == 1 else "the GPU"


def _describe_leak(leak: Leak, forecast: Forecast) -> str:
    plan = f", and the script plans {leak.planned:,}" if leak.planned else ""
    return (
        f"Leak: each {leak.unit} keeps {format_bytes(leak.bytes_each)} more, allocated at {leak.line}. "
        f"At that rate {_gpu_of(leak, forecast)} is full by {leak.unit} {leak.fills_at:,}{plan}."
    )


def _is_the_cause(leak: Leak, forecast: Forecast) -> bool:
    if forecast.out_of_memory is None:
        return True
    site = forecast.out_of_memory.site
    # Fragmentation brings the OOM well before the step at which tensors alone fill the GPU.
    return leak.fills_at < 2 * site.step + 3 if leak.unit == "step" else site.phase == "evaluation"


def _filled_by(leak: Leak, forecast: Forecast, script: ScriptRun) -> str:
    fills_at = (script.runs_out_at_step or 0) if forecast.out_of_memory and leak.unit == "step" else leak.fills_at
    filled = f"a leak fills {_gpu_of(leak, forecast)} by {leak.unit} {fills_at:,}"
    text = f"Does not fit on {estimate.devices_of(forecast)}: {filled}."
    if leak.planned and leak.planned > leak.fills_at:
        each_bytes = sum(each.bytes_each for each in script.leaks if each.unit == leak.unit)
        needs_bytes = forecast.device.memory_bytes + each_bytes * (leak.planned - leak.fills_at)
        text += f" At that rate, all {leak.planned:,} would need {format_bytes(needs_bytes)}."
    return text


def _stop(forecast: Forecast, script: ScriptRun) -> Iterator[str]:
    if forecast.out_of_memory and (step := script.runs_out_at_step or 0) > forecast.out_of_memory.site.step:
        yield f"Counting the steps that memfit skipped, the OOM comes by about step {step:,}."
    if script.ending == "out-of-memory":
        yield "The figures end at the allocation that failed."
    elif script.ending != "finished":
        steps, passes = script.optimizer_steps, script.backward_passes
        ran = (count(steps, "step") if steps else count(passes, "pass")) + " and an evaluation" * script.evaluated
        yield f"{_STOPS['leak' if script.leaks and script.ending == 'settled' else script.ending]}. It ran {ran}."


def _details(forecast: Forecast, script: ScriptRun) -> Iterator[str]:
    if script.caught_out_of_memory:
        errors = count(script.caught_out_of_memory, "OOM error")
        after = "and did not complete that work afterwards" if script.ending == "out-of-memory" else "and went on"
        yield f"The script caught {errors}, {after}. The peaks include the attempts that failed."
        if fitted := [(size, peak_bytes) for size, peak_bytes in script.peak_by_batch.items() if peak_bytes]:
            size, peak_bytes = max(fitted)
            yield f"The largest batch that did fit is {size}, with {format_bytes(peak_bytes)} allocated."
    if longest := script.longest_batch:
        usual, peak_bytes = longest.usual_peak_allocated_bytes or 0, longest.peak_allocated_bytes
        beside = f", against {format_bytes(usual)} in the other steps" if 0 < usual <= peak_bytes else ""
        yield (
            "Sequence lengths vary, so memfit also ran the longest batch that the data loader can yield, "
            f"{list(longest.shape)}. It allocates {format_bytes(peak_bytes)}{beside}."
        )
    died = script.ending == "out-of-memory" and not script.caught_out_of_memory
    is_said = any(finding.code == "optimizer-not-stepped" for finding in forecast.findings)
    if (state_bytes := script.unstepped_state_bytes) is not None and not (died or is_said):
        is_too_much = state_bytes > forecast.headroom_bytes >= 0
        outcome = "which would not fit" if is_too_much else "which is not in these figures"
        opening = "One optimizer never steps" if script.optimizer_steps else "It never steps an optimizer"
        yield f"{opening}. A step would add {format_bytes(state_bytes)} of state, {outcome}."


def _not_written(script: ScriptRun) -> Notes:
    rest = len(script.withheld) - _SKIPPED_SHOWN
    items = *script.withheld[:_SKIPPED_SHOWN], f"and {rest:,} more, which --json lists" * (rest > 0)
    return Notes("Not written or sent, because simulated weights hold no real values", items)
