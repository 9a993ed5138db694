"""Turn what was watched into a Forecast."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

from memfit.core.errors import summarise
from memfit.core.forecast import Ending, Finding, Forecast, HostStage, Leak, ScriptRun, Verdict
from memfit.core.job import Job, Recipe
from memfit.core.trace import Allocation, Site, Trace
from memfit.core.units import format_bytes
from memfit.estimation.forecast import SimulatedRun, make_forecast
from memfit.estimation.tracker import device_assumptions, software_assumption
from memfit.scripts.guards.saving import Saves
from memfit.scripts.launch import Order
from memfit.scripts.ranks import World
from memfit.scripts.watching.leaks import may_fill
from memfit.scripts.watching.watcher import Watcher
from memfit.simulator.compiling import COMPILED

_STATE_AND_TEMPORARIES = 1.5  # PyTorch's default Adam copies one of its two moments as it steps.
_RUN_FURTHER = "--steps all, or a larger --steps, would settle it."


def script_forecast(
    order: Order,
    watcher: Watcher,
    world: World,
    ending: Ending,
    error: BaseException | None,
    withheld: tuple[str, ...],
    saves: Saves,
) -> Forecast:
    simulation, pacer = watcher.simulation, watcher.pacer
    refusals, is_rising = simulation.recorder.refusals, pacer.is_rising and ending == "settled"
    ending = "out-of-memory" if watcher.fatal_refusal else "unsettled" if is_rising else ending
    shape = watcher.batches.largest_shape
    script = ScriptRun(
        command=order.command.text,
        ending=ending,
        optimizer_steps=watcher.optimizer_steps,
        backward_passes=watcher.passes,
        evaluated=pacer.evaluated,
        caught_out_of_memory=len(refusals) - (error is not None and watcher.fatal_refusal is not None),
        peak_by_batch=watcher.batches.peak_by_size,
        longest_batch=watcher.longest_batch(),
        leaks=(*watcher.leaks(), *watcher.loaders.piles),
        unstepped_state_bytes=watcher.optimizers.unstepped_state_bytes(),
        withheld=withheld,
    )
    # One that tries ever larger batches until it runs out, and then ends, would never end on a card that grows.
    has_died = ending == "out-of-memory" and (error is not None or not pacer.steps)
    if has_died and not order.stretches and not any(map(may_fill, script.leaks)):
        script = dataclasses.replace(script, rerun_after_errors=len(refusals) - 1)
    run = SimulatedRun(
        job=Job(order.command.text, seq=shape[1] if len(shape) in (2, 3) and shape[1] else None),
        recipe=Recipe(
            batch=max(shape[:1], default=1) or 1,
            grad_accum=max((step.passes for step in pacer.steps), default=1) or 1,
            alloc_conf=str(watcher.card.allocator.settings),
            devices=world.processes,
            parallel="fsdp" if watcher.models.are_sharded else None,
        ),
        device=world.device,
        model=watcher.models.summary(),
        trace=_trace(watcher, ending),
        host_bytes_by_stage=_host_bytes(watcher, world, saves),
        mask_may_help=False,
        attention_kernels=tuple(simulation.attention_kernels),
        assumptions=(
            software_assumption(),
            *order.assumptions,
            *world.assumptions(),
            *device_assumptions(world.device),
            *simulation.assumptions,
        ),
        warnings=tuple(_warnings(watcher)),
        findings=(
            *(each for each in simulation.findings.values() if each != COMPILED),
            *_ending_findings(watcher, ending, error),
        ),
    )
    forecast = make_forecast(run)
    findings, known_verdict = tuple(_findings(watcher, script, forecast)), _known_verdict(watcher, script, forecast)
    if findings or known_verdict != "fits":  # These depend on the headroom.
        forecast = make_forecast(
            dataclasses.replace(run, findings=run.findings + findings, known_verdict=known_verdict)
        )
    if failure := forecast.out_of_memory:
        numbers = [*(step.number for step in pacer.steps), pacer.position + pacer.awaited_steps + 1]
        step = failure.site.step
        last = max(pacer.planned_steps or math.inf, pacer.position + 1)
        number = round(min(numbers[min(step, len(numbers)) - 1], last)) if step else 0
        script = dataclasses.replace(script, runs_out_at_step=number)
    # After a real error, nobody knows what the rest of the script would have asked for.
    return dataclasses.replace(
        forecast, script=script, better_alloc_conf=None if refusals else forecast.better_alloc_conf
    )


def _trace(watcher: Watcher, ending: Ending) -> Trace:
    recorder = watcher.simulation.recorder
    goes_on = watcher.stopped_between_steps and ending != "out-of-memory"
    trace = dataclasses.replace(watcher.trace, goes_on=goes_on, met_full_card=bool(recorder.refusals))
    if (refusal := watcher.fatal_refusal) is not None:
        step, index = refusal.request.site.step, len(trace.allocations)
        steps = (*trace.steps[:step], (*trace.steps[step][: refusal.position], index))
        trace = dataclasses.replace(trace, allocations=(*trace.allocations, refusal.request), steps=steps)
    if not trace.allocations:  # It was stopped before it used the card, and a peak has to be somewhere.
        trace = Trace((Allocation(1, "temporaries", Site(0, "load", "", "")),), ((0,),), goes_on=False)
    return watcher.models.labelled(trace)


def _host_bytes(watcher: Watcher, world: World, saves: Saves) -> dict[HostStage, int]:
    stages: dict[HostStage, int] = {**watcher.host_bytes_by_stage, "save": saves.peak_host_bytes}
    return {stage: world.host_bytes(stage, size_bytes) for stage, size_bytes in stages.items() if size_bytes}


def _lasting_leaks(script: ScriptRun) -> tuple[Leak, ...]:
    """All of the others are in the trace."""
    return () if script.ending == "finished" else script.leaks


def _known_verdict(watcher: Watcher, script: ScriptRun, forecast: Forecast) -> Verdict:
    """By what the part that was not run is known to add."""
    leaks = [leak for leak in _lasting_leaks(script) if leak.planned]
    if any(map(may_fill, leaks)):
        return "does-not-fit"
    added_bytes = sum(leak.bytes_each * max((leak.planned or 0) - len(watcher.pacer.steps), 0) for leak in leaks)
    return "tight" if added_bytes > _spare_bytes(forecast) or script.caught_out_of_memory else "fits"


def _spare_bytes(forecast: Forecast) -> int:
    return max(forecast.headroom_bytes - forecast.margin_bytes, 0)


def _may_fit_compiled(script: ScriptRun, forecast: Forecast) -> bool:
    """It ran out, and not of what compiling leaves as it is: weights, their gradients and state, or a leak."""
    by_kind = forecast.bytes_by_kind
    fixed_bytes = by_kind["weights"] + by_kind["gradients"] + by_kind["optimizer_state"]
    has_leak = any(map(may_fill, _lasting_leaks(script)))
    return forecast.out_of_memory is not None and fixed_bytes < forecast.device.usable_bytes and not has_leak


def _ending_findings(watcher: Watcher, ending: Ending, error: BaseException | None) -> Iterator[Finding]:
    if ending == "timeout":
        yield _doubt(
            "timeout", "The time ran out before the script had shown its peak.", "A longer --timeout would settle it."
        )
    elif ending == "interrupted":
        yield _doubt(
            "interrupted", "The script was interrupted before it had shown its peak.", "Letting it run would settle it."
        )
    if ending in ("timeout", "interrupted", "out-of-memory"):
        return
    pacer, is_at_limit = watcher.pacer, ending in ("step-limit", "size-limit")
    if error is not None:
        reason = f"{summarise(error).rstrip('.: ')}."
        if pacer.has_skipped:
            text = f"The script failed after memfit cut its loops short, which may be the cause. {reason}"
            yield _doubt("failed-after-cut", text, "--steps all cuts nothing, and would settle it.")
        else:
            yield _doubt("failed", f"The script failed after its first steps. {reason}", "Fixing that would settle it.")
    if ending == "unsettled" or (is_at_limit and pacer.rises()):
        yield _doubt("peak-still-rising", "The peak was still rising when memfit stopped the script.")
    if is_at_limit or pacer.gave_up or ending == "unsettled":
        untaken = watcher.loops.branches.untaken()
        if pacer.expects_evaluation and not pacer.evaluated:
            yield _doubt("evaluation-not-reached", "The script evaluates, and had not done so since its first step.")
        elif untaken:
            places = ", ".join(dict.fromkeys(f"{Path(file).name}:{line}" for file, line, _ in untaken))
            yield _doubt("code-not-reached", f"The script does more at later steps, at {places}.")
        elif pacer.gave_up and pacer.has_more_to_show:
            yield _doubt("code-not-reached", "The script may use the card again, in code that memfit did not reach.")
    if ending != "finished" and (pacer.has_skipped or not pacer.has_run_whole):
        yield from watcher.loaders.findings(watcher.batches)
        yield from watcher.loops.sizes.findings()


def _findings(watcher: Watcher, script: ScriptRun, forecast: Forecast) -> Iterator[Finding]:
    if COMPILED.code in watcher.simulation.findings and _may_fit_compiled(script, forecast):
        yield COMPILED
    if script.ending in ("timeout", "interrupted") or forecast.verdict == "does-not-fit":
        return
    if leak := next((each for each in _lasting_leaks(script) if not each.planned and may_fill(each)), None):
        text = f"A leak fills the card by {leak.unit} {leak.fills_at:,}, and memfit cannot tell how many there are."
        yield _doubt("leak-of-unknown-length", text, f"Releasing what {leak.line} makes would settle it.")
    has_optimizer, state_bytes = watcher.optimizers.any_made, script.unstepped_state_bytes or 0
    if not (watcher.passes or watcher.optimizer_steps):
        text = "The script ran no backward pass on the card, so this is not the memory of training."
        yield (
            _doubt("no-backward", text, "Letting it train would settle it.")
            if has_optimizer
            else Finding("no-backward", text)
        )
    elif has_optimizer and state_bytes * _STATE_AND_TEMPORARIES > _spare_bytes(forecast):
        text = f"An optimizer never stepped, and its {format_bytes(state_bytes)} of state may not fit."
        yield _doubt("optimizer-not-stepped", text, "Letting it take a step would settle it.")
    elif (
        script.ending == "step-limit" and script.optimizer_steps == 1 and _kept_bytes(watcher) > _spare_bytes(forecast)
    ):
        yield _doubt("peak-still-rising", "Only a second step holds the optimizer's state beside the activations.")


def _kept_bytes(watcher: Watcher) -> int:
    return watcher.card.allocator.allocated_bytes - watcher.pacer.steps[0].start_bytes


def _doubt(code: str, text: str, remedy: str = _RUN_FURTHER) -> Finding:
    return Finding(code, f"{text} {remedy}", "no-verdict")


def _warnings(watcher: Watcher) -> Iterator[str]:
    simulation = watcher.simulation
    if "math" in simulation.attention_kernels:
        yield (
            "No fused attention kernel takes some of these inputs, so PyTorch falls back to one whose memory grows "
            "with the square of the length."
        )
    if fraction := watcher.card.allocator.settings.per_process_memory_fraction % 1:
        allowed = format_bytes(int(fraction * simulation.device.memory_bytes))
        yield f"The script limits itself to {allowed}. That limit is taken to hold from its start."
