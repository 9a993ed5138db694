"""The report on a user's script: that of `memfit estimate`, with how far the script ran and what else was seen."""

import dataclasses
from collections.abc import Iterator

from memfit.core.forecast import Forecast, Leak, ScriptRun
from memfit.core.units import format_bytes
from memfit.reports import estimate
from memfit.reports.view import Headline, Notes, Section, Table, notes

_BATCH_SIZES_SHOWN = 12
_WITHHELD_SHOWN = 12
_STOPS = {
    "settled": "memfit cut the script short once its peak had settled",
    "leak": "memfit cut the script short once its growth was steady",
    "step-limit": "--steps stopped the script",
    "unsettled": "memfit stopped the script before its peak had settled",
    "size-limit": "memfit stopped the script at the longest trace that it keeps",
    "timeout": "--timeout stopped the script",
    "interrupted": "A signal stopped the script",
}


def script_view(forecast: Forecast) -> list[Section]:
    script = forecast.script
    assert script is not None
    if not (script.backward_passes or forecast.out_of_memory) and forecast.peak_allocated_bytes <= 512:
        return [script_headline(forecast), Notes("Script", (script.command,)), *_withheld(script)]
    return [
        script_headline(forecast),
        *notes("Warnings", script_warnings(forecast), urgent=True),
        estimate.peaks(forecast),
        *_by_batch(script),
        *estimate.breakdown(forecast, by_line=True),
        Notes("Script", tuple(_facts(forecast, script))),
        *_withheld(script),
        *estimate.margin_notes([forecast]),
        Notes("Assumptions", forecast.assumptions),
    ]


def script_headline(forecast: Forecast, names_stop: bool = True) -> Headline:
    script = forecast.script
    assert script is not None
    headline = estimate.headline(forecast, at_least=script.ending == "out-of-memory")
    has_room = not forecast.out_of_memory and forecast.headroom_bytes >= forecast.margin_bytes
    leak = min(script.leaks, key=lambda leak: leak.fills_at, default=None)
    if headline.text.startswith("Does not fit in host"):
        pass
    elif leak and forecast.verdict == "does-not-fit" and (not forecast.out_of_memory or _ran_out_of(leak, forecast)):
        headline = _filled_by(leak, forecast, script, headline)
    elif has_room and forecast.verdict == "tight" and not forecast.allocator_retries:
        headline = Headline("tight", headline.text, ("A leak takes it inside the safety margin.",) * bool(leak))
    stop = _stop(forecast, script) if names_stop else ()
    return dataclasses.replace(headline, details=(*headline.details, *stop, *_details(forecast, script)))


def script_warnings(forecast: Forecast) -> tuple[str, ...]:
    assert forecast.script is not None
    others = (text for each in estimate.warning_notes([forecast]) for text in each.items)
    return (*map(describe_leak, forecast.script.leaks), *others)


def describe_leak(leak: Leak) -> str:
    plan = f", and the script plans {leak.planned:,}" if leak.planned else ""
    return (
        f"Leak: each {leak.unit} keeps {format_bytes(leak.bytes_each)} more, made at {leak.line}. "
        f"At that rate the card is full by {leak.unit} {leak.fills_at:,}{plan}."
    )


def _ran_out_of(leak: Leak, forecast: Forecast) -> bool:
    assert forecast.out_of_memory is not None
    site = forecast.out_of_memory.site
    # Fragmentation brings the error well before the step at which tensors alone fill the card.
    return leak.fills_at < 2 * site.step + 3 if leak.unit == "step" else site.phase == "evaluation"


def _filled_by(leak: Leak, forecast: Forecast, script: ScriptRun, headline: Headline) -> Headline:
    fills_at = (script.runs_out_at_step or 0) if forecast.out_of_memory and leak.unit == "step" else leak.fills_at
    text = f"Does not fit on {estimate.devices_of(forecast)}: a leak fills the card by {leak.unit} {fills_at:,}."
    if leak.planned and leak.planned > leak.fills_at:
        each_bytes = sum(each.bytes_each for each in script.leaks if each.unit == leak.unit)
        needs_bytes = forecast.device.memory_bytes + each_bytes * (leak.planned - leak.fills_at)
        text += f" At that rate, all {leak.planned:,} would need {format_bytes(needs_bytes)}."
    return Headline(headline.verdict, text, headline.details if forecast.out_of_memory else ())


def _stop(forecast: Forecast, script: ScriptRun) -> Iterator[str]:
    if forecast.out_of_memory and (step := script.runs_out_at_step or 0) > forecast.out_of_memory.site.step:
        yield f"With the steps that memfit skipped, that is by about step {step:,}."
    if script.ending == "out-of-memory":
        yield "The figures end at the request that failed."
    elif script.ending != "finished":
        steps, passes = script.optimizer_steps, script.backward_passes
        ran = (_count(steps, "step") if steps else _count(passes, "pass")) + " and an evaluation" * script.evaluated
        yield f"{_STOPS['leak' if script.leaks and script.ending == 'settled' else script.ending]}. It ran {ran}."


def _details(forecast: Forecast, script: ScriptRun) -> Iterator[str]:
    if script.caught_out_of_memory:
        errors = _count(script.caught_out_of_memory, "out-of-memory error")
        after = "and did not complete that work afterwards" if script.ending == "out-of-memory" else "and went on"
        yield f"The script caught {errors}, {after}. The peaks include the attempts that failed."
        if fitted := [(size, peak_bytes) for size, peak_bytes in script.peak_by_batch.items() if peak_bytes]:
            size, peak_bytes = max(fitted)
            yield f"The largest batch that did fit is {size}, with {format_bytes(peak_bytes)} allocated."
    if longest := script.longest_batch:
        usual = longest.usual_peak_allocated_bytes or 0
        beside = (
            f", against {format_bytes(usual)} in the other steps" if 0 < usual <= longest.peak_allocated_bytes else ""
        )
        yield (
            f"Lengths vary, so the longest batch that the loader can yield, {list(longest.shape)}, was slipped in. "
            f"It allocates {format_bytes(longest.peak_allocated_bytes)}{beside}."
        )
    died = script.ending == "out-of-memory" and not script.caught_out_of_memory
    is_said = any(finding.code == "optimizer-not-stepped" for finding in forecast.findings)
    if (state_bytes := script.unstepped_state_bytes) is not None and not (died or is_said):
        is_too_much = state_bytes > forecast.headroom_bytes >= 0
        outcome = "which would not fit" if is_too_much else "which is not in these figures"
        opening = "One optimizer never steps" if script.optimizer_steps else "It never steps an optimizer"
        yield f"{opening}. A step would add {format_bytes(state_bytes)} of state, {outcome}."


def _by_batch(script: ScriptRun) -> list[Table]:
    if not 1 < len(script.peak_by_batch) <= _BATCH_SIZES_SHOWN:
        return []
    rows = tuple(
        (str(size), "out of memory" if peak_bytes is None else format_bytes(peak_bytes))
        for size, peak_bytes in sorted(script.peak_by_batch.items())
    )
    return [Table("By batch size", ("batch>", "allocated>"), rows)]


def _facts(forecast: Forecast, script: ScriptRun) -> Iterator[str]:
    yield script.command
    if forecast.model.parameters:
        yield estimate.describe_model(forecast.model)
    work = [_count(script.optimizer_steps, "optimizer step"), _count(script.backward_passes, "backward pass")]
    yield ", ".join([*work, *(["an evaluation"] if script.evaluated else [])])
    if forecast.recipe.alloc_conf:
        yield f"PYTORCH_ALLOC_CONF={forecast.recipe.alloc_conf}"
    yield from estimate.describe_kernels(forecast.attention_kernels)


def _withheld(script: ScriptRun) -> list[Notes]:
    shown, rest = script.withheld[:_WITHHELD_SHOWN], len(script.withheld) - _WITHHELD_SHOWN
    items = (*shown, *([f"and {rest:,} more, which --json lists"] if rest > 0 else []))
    return notes("Withheld, since simulated weights mean nothing", items)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
