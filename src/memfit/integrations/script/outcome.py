"""Turn what was watched into a Forecast."""

import dataclasses
from collections.abc import Iterator, Sequence

from memfit.core.errors import summarise
from memfit.core.finding import Finding
from memfit.core.forecast import Forecast, HostStage, Verdict
from memfit.core.job import Job, Recipe
from memfit.core.script import Ending, Leak, ScriptRun
from memfit.core.trace import Allocation, Site, Trace
from memfit.core.units import format_bytes
from memfit.integrations.protection.saving import Saves
from memfit.integrations.ranks.world import World
from memfit.integrations.script.launch import Order
from memfit.integrations.watching.leaks import training_leaks
from memfit.integrations.watching.watcher import Watcher
from memfit.profiling.forecasting import SimulatedRun, make_forecast
from memfit.profiling.premises import device_assumptions, software_assumption

_LONG_RUN_STEPS = 1_000_000
_NOT_EVALUATED = "The script seems to evaluate, but had not done so when it was stopped."
_EVALUATED_UNTRAINED = (
    "The script had evaluated only before its first step. A later evaluation also holds the optimizer's state."
)


def script_forecast(
    order: Order,
    watcher: Watcher,
    world: World,
    ending: Ending,
    error: BaseException | None,
    withheld: tuple[str, ...],
    saves: Saves,
    warnings: Sequence[str] = (),
) -> Forecast:
    simulation, pacer = watcher.simulation, watcher.pacer
    ending = "out-of-memory" if watcher.fatal_refusal else ending
    shape = watcher.batches.largest_shape
    leaks = (*training_leaks(watcher), *watcher.loaders.piles)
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
        warnings=(
            *warnings,
            *watcher.loaders.warnings(ending, watcher.batches.lengths_vary),
            *_warnings(watcher, ending),
        ),
        findings=(*simulation.findings.values(), *_findings(watcher, ending, error)),
    )
    forecast = make_forecast(run)
    script = ScriptRun(
        command=order.command.text,
        ending=ending,
        optimizer_steps=watcher.optimizer_steps,
        backward_passes=watcher.passes,
        evaluated=pacer.evaluated,
        caught_out_of_memory=len(simulation.recorder.refusals) - (bool(error) and watcher.fatal_refusal is not None),
        peak_by_batch=watcher.batches.peak_by_size,
        longest_batch=watcher.longest_batch(),
        leaks=leaks,
        unstepped_state_bytes=watcher.optimizers.unstepped_state_bytes() if not watcher.optimizer_steps else None,
        withheld=withheld,
    )
    return dataclasses.replace(
        forecast,
        script=script,
        verdict=_verdict(forecast, script),
        # After a real error, nobody knows what the rest of the script would have asked for.
        better_alloc_conf=None if simulation.recorder.refusals else forecast.better_alloc_conf,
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


def _findings(watcher: Watcher, ending: Ending, error: BaseException | None) -> Iterator[Finding]:
    if ending == "timeout":
        text = "The time ran out before the script had shown its peak. A longer --timeout would settle it."
        yield Finding("timeout", text, "no-verdict")
    if ending == "interrupted":
        text = "The script was interrupted before it had shown its peak. Letting it run would settle it."
        yield Finding("interrupted", text, "no-verdict")
    if isinstance(error, BaseException) and ending != "out-of-memory":
        text = f"The script failed after memfit cut its loops short, which may be the cause. {summarise(error)}"
        yield Finding("failed-after-cut", f"{text} --steps all cuts nothing, and would settle it.", "no-verdict")


def _host_bytes(watcher: Watcher, world: World, saves: Saves) -> dict[HostStage, int]:
    stages: dict[HostStage, int] = {**watcher.host_bytes_by_stage, "save": saves.peak_host_bytes}
    return {stage: world.host_bytes(stage, size_bytes) for stage, size_bytes in stages.items() if size_bytes}


def _verdict(forecast: Forecast, script: ScriptRun) -> Verdict:
    """The replay's verdict, made worse by whatever the part that was not run is known to add."""
    if not forecast.is_worth_trying:
        return forecast.verdict
    unfinished = script.ending != "finished"
    added_bytes = (script.unstepped_state_bytes or 0) if unfinished and script.ending != "settled" else 0
    leaks = script.leaks if unfinished else ()
    if any(leak.planned and leak.fills_at <= leak.planned for leak in leaks):
        return "does-not-fit"
    at_risk = added_bytes > forecast.headroom_bytes - forecast.margin_bytes or any(map(_may_fill, leaks))
    return "tight" if at_risk or script.caught_out_of_memory else forecast.verdict


def _may_fill(leak: Leak) -> bool:
    return leak.fills_at <= (1.1 * leak.planned if leak.planned else _LONG_RUN_STEPS)


def _warnings(watcher: Watcher, ending: Ending) -> Iterator[str]:
    pacer, simulation = watcher.pacer, watcher.simulation
    if not watcher.passes and ending != "out-of-memory":
        yield "The script ran no backward pass on the card, so this is not the memory of training."
    if ending == "unsettled":
        yield "The peak had not settled when memfit stopped the script, and may go on rising. --steps N runs further."
    if ending in ("settled", "unsettled", "size-limit") and pacer.expects_evaluation and not pacer.evaluated:
        unseen = _EVALUATED_UNTRAINED if pacer.evaluated_untrained else _NOT_EVALUATED
        yield f"{unseen} --steps N runs further."
    if "math" in simulation.attention_kernels:
        yield (
            "No fused attention kernel takes some of these inputs, so PyTorch falls back to one whose memory grows "
            "with the square of the length."
        )
    if fraction := watcher.card.allocator.settings.per_process_memory_fraction % 1:
        allowed = format_bytes(int(fraction * simulation.device.memory_bytes))
        yield f"The script limits itself to {allowed}. That limit is taken to hold from its start."
