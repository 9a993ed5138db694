"""Turn what was watched of a script into a Forecast, with a finding for whatever part of it did not run."""

import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path

from memfit.core.errors import summarise
from memfit.core.forecast import Ending, Finding, Forecast, Leak, LongestBatch, ScriptRun, Verdict
from memfit.core.job import Job, Recipe
from memfit.core.trace import Allocation, Site, Trace
from memfit.core.units import format_bytes
from memfit.estimation.forecast import SimulatedRun, make_forecast, with_findings
from memfit.estimation.timing import links_assumption
from memfit.scripts.command import Order
from memfit.scripts.gpus import name_rank_that_may_stray, with_other_ranks, worst_gpu
from memfit.scripts.guards.saving import Saves
from memfit.scripts.ranks import World, layout_options
from memfit.scripts.watching.leaks import may_fill, training_leaks
from memfit.scripts.watching.watcher import Watcher
from memfit.simulator.cuda_graph_trees import SHAPES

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
    pacer, oom_errors = watcher.pacer, len(watcher.simulation.recorder.oom_errors)
    ending = (
        "out-of-memory" if watcher.fatal_oom else "unsettled" if pacer.is_rising and ending == "settled" else ending
    )
    leaks = (*training_leaks(pacer), *watcher.loaders.evaluation_leaks)
    # One that tries ever larger batches until it runs out, and then ends, would never end on a card that grows.
    has_died = ending == "out-of-memory" and (error is not None or not pacer.steps)
    needs_rerun = has_died and not order.grows and not any(map(may_fill, leaks))
    watcher.tracker.note_host("save", saves.peak_host_bytes, on_every_rank=False)
    name_rank_that_may_stray(watcher.simulation, world)
    run = with_other_ranks(_simulated_run(order, watcher, world, ending, error), watcher.simulation, world)
    script = ScriptRun(
        command=order.command.text,
        ending=ending,
        optimizer_steps=watcher.optimizer_steps,
        backward_passes=watcher.passes,
        evaluated=pacer.evaluated,
        caught_out_of_memory=oom_errors - (error is not None and watcher.fatal_oom is not None),
        peak_by_batch=watcher.batches.peak_by_size,
        longest_batch=None,
        leaks=leaks,
        unstepped_state_bytes=watcher.optimizers.unstepped_state_bytes(),
        withheld=withheld,
        layout=layout_options(run.recipe),
        rerun_after_errors=oom_errors - 1 if needs_rerun else None,
    )
    forecasts = {gpu: _forecast_on(gpu, run, script, watcher) for gpu in run.trace.gpus}
    return worst_gpu(forecasts, has_died=watcher.fatal_oom is not None)


def _forecast_on(gpu: int, run: SimulatedRun, script: ScriptRun, watcher: Watcher) -> Forecast:
    recipe = dataclasses.replace(run.recipe, alloc_conf=str(watcher.card.allocator_of(gpu).settings))
    forecast = make_forecast(dataclasses.replace(run, recipe=recipe, trace=run.trace.on(gpu)))
    script = dataclasses.replace(
        script,
        longest_batch=_longest_batch(watcher, gpu),
        runs_out_at_step=_own_number(watcher, forecast.out_of_memory.site.step) if forecast.out_of_memory else None,
    )
    # After a real OOM error, nobody knows what the rest of the script would have asked for.
    better_alloc_conf = None if watcher.simulation.recorder.oom_errors else forecast.better_alloc_conf
    forecast = dataclasses.replace(forecast, script=script, better_alloc_conf=better_alloc_conf)
    findings = _headroom_findings(watcher, script, forecast, gpu)
    return with_findings(forecast, findings, at_best=_known_verdict(watcher, script, forecast, gpu))


def _simulated_run(
    order: Order, watcher: Watcher, world: World, ending: Ending, error: BaseException | None
) -> SimulatedRun:
    tracker, shape = watcher.tracker, watcher.batches.largest_shape
    recipe = Recipe(
        batch=max(shape[:1], default=1) or 1,
        grad_accum=tracker.micro_batches or 1,
        parallel="fsdp" if tracker.labels.is_sharded else None,
    )
    recipe = world.laid_out(recipe)
    if ending == "out-of-memory":
        tracker.untimed_because = "the script ran out of memory"
    elif not watcher.optimizer_steps:
        tracker.untimed_because = "the script took no optimizer step"
    if ending == "finished":  # Every shape was met.
        watcher.simulation.findings.pop(SHAPES.code, None)
    trace = _trace(watcher, ending)
    links = (
        [links_assumption(world.device, recipe, is_script=True)] if world.processes > 1 or len(trace.gpus) > 1 else []
    )
    return tracker.result(
        trace,
        Job(order.command.text, seq=shape[1] if len(shape) in (2, 3) and shape[1] else None),
        recipe,
        world.device,
        local_ranks=world.local_ranks,
        assumptions=(*order.assumptions, *world.assumptions(), *links),
        warnings=_warnings(watcher),
        findings=_ending_findings(watcher, ending, error),
    )


def _trace(watcher: Watcher, ending: Ending) -> Trace:
    """It ends with the request that the script died of, if any."""
    goes_on = watcher.stopped_between_steps and ending != "out-of-memory"
    trace = dataclasses.replace(watcher.trace, goes_on=goes_on, met_full_card=bool(watcher.pacer.recorder.oom_errors))
    if (failed := watcher.fatal_oom) is not None:
        step, index = failed.request.site.step, len(trace.allocations)
        steps = (*trace.steps[:step], (*trace.steps[step][: failed.position], index))
        trace = dataclasses.replace(trace, allocations=(*trace.allocations, failed.request), steps=steps)
    if not trace.allocations:  # It was stopped before it used the card, and a peak has to be somewhere.
        trace = Trace((Allocation(1, "temporaries", Site(0, "load", "", "")),), ((0,),), goes_on=False)
    return trace


def _longest_batch(watcher: Watcher, gpu: int) -> LongestBatch | None:
    steps = [*watcher.tracker.steps, *filter(None, [watcher.tracker.step])]
    peak_bytes = max((step.peaks_bytes.get(gpu, 0) for step in steps if step.has_longest_batch), default=None)
    usual_bytes = max((step.peaks_bytes.get(gpu, 0) for step in steps[1:] if not step.has_longest_batch), default=None)
    # The examples may all be padded or resized alike.
    if peak_bytes is None or (not watcher.batches.lengths_vary and peak_bytes <= (usual_bytes or 0)):
        return None
    return LongestBatch(watcher.batches.largest_shape, peak_bytes, usual_bytes)


def _own_number(watcher: Watcher, step: int) -> int:
    """Of a step of the trace, by the script's own count."""
    pacer = watcher.pacer
    numbers = [0, *(each.number for each in pacer.steps), pacer.position + pacer.awaited_steps + 1]
    return round(min(numbers[: step + 1][-1], max(pacer.planned_steps or math.inf, pacer.position + 1)))


def _lasting_leaks(script: ScriptRun, gpu: int) -> tuple[Leak, ...]:
    """All of the others are in the trace."""
    return () if script.ending == "finished" else tuple(leak for leak in script.leaks if leak.gpu == gpu)


def _known_verdict(watcher: Watcher, script: ScriptRun, forecast: Forecast, gpu: int) -> Verdict:
    """By what the part that was not run is known to add."""
    leaks = [leak for leak in _lasting_leaks(script, gpu) if leak.planned]
    if any(map(may_fill, leaks)):
        return "does-not-fit"
    added_bytes = sum(leak.bytes_each * max((leak.planned or 0) - len(watcher.pacer.steps), 0) for leak in leaks)
    return "tight" if added_bytes > _spare_bytes(forecast) or script.caught_out_of_memory else "fits"


def _spare_bytes(forecast: Forecast) -> int:
    return max(forecast.headroom_bytes - forecast.margin_bytes, 0)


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
    if watcher.simulation.recorder.capture:
        yield _doubt("code-not-reached", "The script was stopped while it captured a CUDA graph.")
    if error is not None:
        reason = f"{summarise(error).rstrip('.: ')}."
        if pacer.has_skipped:
            text = f"The script failed after memfit cut its loops short, which may be the cause. {reason}"
            yield _doubt("failed-after-cut", text, "--steps all cuts nothing, and would settle it.")
        else:
            yield _doubt("failed", f"The script failed after its first steps. {reason}", "Fixing that would settle it.")
    if ending == "unsettled" or (is_at_limit and watcher.tracker.rises()):
        yield _doubt("peak-still-rising", "The peak was still rising when memfit stopped the script.")
    if is_at_limit or pacer.gave_up or ending == "unsettled":
        untaken = watcher.loops.branches.untaken()
        if pacer.expects_evaluation and not pacer.evaluated:
            yield _doubt("evaluation-not-reached", "The script evaluates, and had not done so since its first step.")
        elif untaken:
            places = ", ".join(dict.fromkeys(f"{Path(file).name}:{line}" for file, line, _ in untaken))
            yield _doubt("code-not-reached", f"The script does more at later steps, at {places}.")
        elif pacer.gave_up and pacer.has_more_to_show:
            yield _doubt("code-not-reached", "The script may use the GPU again, in code that memfit did not reach.")
    if ending != "finished" and (pacer.has_skipped or not pacer.has_run_whole):
        yield from watcher.loaders.findings(watcher.batches)
        yield from watcher.loops.sizes.findings()


def _headroom_findings(watcher: Watcher, script: ScriptRun, forecast: Forecast, gpu: int) -> Iterator[Finding]:
    if script.ending in ("timeout", "interrupted") or forecast.verdict == "does-not-fit":
        return
    if leak := next((each for each in _lasting_leaks(script, gpu) if not each.planned and may_fill(each)), None):
        text = f"A leak fills the GPU by {leak.unit} {leak.fills_at:,}, and memfit cannot tell how many there are."
        yield _doubt("leak-of-unknown-length", text, f"Releasing what {leak.line} makes would settle it.")
    has_optimizer, state_bytes = watcher.optimizers.any_made, script.unstepped_state_bytes or 0
    if not (watcher.passes or watcher.optimizer_steps):
        text = "The script ran no backward pass on the GPU, so this is not the memory of training."
        yield (
            _doubt("no-backward", text, "Letting it train would settle it.")
            if has_optimizer
            else Finding("no-backward", text)
        )
    elif has_optimizer and state_bytes * _STATE_AND_TEMPORARIES > _spare_bytes(forecast):
        text = f"An optimizer never stepped, and its {format_bytes(state_bytes)} of state may not fit."
        yield _doubt("optimizer-not-stepped", text, "Letting it take a step would settle it.")
    elif script.ending == "step-limit" and script.optimizer_steps == 1:
        kept_bytes = watcher.card.allocator_of(gpu).allocated_bytes - watcher.pacer.steps[0].starts_bytes.get(gpu, 0)
        if kept_bytes > _spare_bytes(forecast):
            yield _doubt("peak-still-rising", "Only a second step holds the optimizer's state beside the activations.")


def _doubt(code: str, text: str, remedy: str = _RUN_FURTHER) -> Finding:
    return Finding(code, f"{text} {remedy}", "no-verdict")


def _warnings(watcher: Watcher) -> Iterator[str]:
    simulation = watcher.simulation
    if "math" in simulation.attention_kernels:
        yield (
            "No fused attention kernel takes some of these inputs, so PyTorch falls back to one whose memory grows "
            "with the square of the sequence length."
        )
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1) > simulation.gpus:
        yield (
            f"The script names {named} GPUs in CUDA_VISIBLE_DEVICES, and was shown {simulation.gpus}. If its machine "
            f"has them all, give --devices {named}: Trainer and device_map use every GPU that they see."
        )
    if fraction := watcher.card.allocator.settings.per_process_memory_fraction % 1:
        allowed = format_bytes(int(fraction * simulation.device.memory_bytes))
        yield f"The script limits itself to {allowed}. That limit is taken to hold from its start."
