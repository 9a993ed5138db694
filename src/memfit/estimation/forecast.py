"""Turn a simulated run into a Forecast: replay it against the card, then account for the peak."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import get_args

from memfit.allocator.replay import StepReplay
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.forecast import (
    Finding,
    Forecast,
    HostStage,
    LiveTensors,
    ModelSummary,
    PhaseMemory,
    TimelinePoint,
    Verdict,
)
from memfit.core.job import Job, Recipe
from memfit.core.trace import Allocation, Kind, Phase, Trace
from memfit.core.units import ceil_div
from memfit.estimation.timing import step_seconds
from memfit.estimation.verdict import better_settings, judge

LARGEST_TENSORS = 10
LINES = 50


@dataclass(frozen=True)
class SimulatedRun:
    job: Job
    recipe: Recipe
    device: Device
    model: ModelSummary
    trace: Trace
    host_bytes_by_stage: dict[HostStage, int]
    mask_may_help: bool
    """The same batch with no padding may need more."""
    attention_kernels: tuple[str, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    phase_starts: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    """For each step, how many of its events came before each forward, backward and update."""
    findings: tuple[Finding, ...] = ()
    known_verdict: Verdict = "fits"
    """The best that it can be, by what is known beyond the trace: a leak that fills the card later, for one."""


def make_forecast(run: SimulatedRun) -> Forecast:
    device, trace = run.device, run.trace
    settings = AllocatorSettings.parse(run.recipe.alloc_conf)
    judgement = judge(trace, device, settings, run.findings, run.known_verdict)
    on_card, shown = judgement.on_card, judgement.whole_run
    host_is_full = max(run.host_bytes_by_stage.values(), default=0) > (device.host_memory_bytes or math.inf)
    cache_decides = not host_is_full and run.known_verdict == "fits"

    step = max(shown.steps, key=lambda step: max(step.allocated_bytes, default=0))
    peak = step.allocated_bytes.index(shown.peak_allocated_bytes)
    live = [(trace.allocations[index], size_bytes) for index, size_bytes in step.blocks_after(peak).items()]
    by_kind: dict[Kind, int] = dict.fromkeys(get_args(Kind), 0)
    by_module: Counter[str] = Counter()
    by_line: Counter[str] = Counter()
    for allocation, size_bytes in live:
        by_kind[allocation.kind] += size_bytes
        by_module[module_group(allocation)] += size_bytes
        by_line[allocation.site.script_line or allocation.site.line or "(backward)"] += size_bytes
    by_kind["cache"] = shown.peak_reserved_bytes - shown.peak_allocated_bytes
    by_kind["context"] = device.outside_bytes
    tensors = grouped(live)

    return Forecast(
        job=run.job,
        recipe=run.recipe,
        device=device,
        model=run.model,
        verdict="does-not-fit" if host_is_full else judgement.verdict,
        peak_allocated_bytes=shown.peak_allocated_bytes,
        peak_reserved_bytes=shown.peak_reserved_bytes,
        headroom_bytes=judgement.headroom_bytes,
        margin_bytes=judgement.margin_bytes,
        allocator_retries=on_card.retries,
        out_of_memory=on_card.out_of_memory,
        better_alloc_conf=better_settings(trace, device, settings, run.findings, judgement) if cache_decides else None,
        host_bytes_by_stage=run.host_bytes_by_stage,
        peak_site=trace.allocations[step.events[peak]].site._replace(step=step.step),
        bytes_by_kind=by_kind,
        bytes_by_module=dict(by_module.most_common()),
        largest_tensors=tensors[:LARGEST_TENSORS],
        timeline=timeline(step, trace),
        phases=last_of_each_phase(shown.steps, trace),
        steps_simulated=len(trace.steps) - 1,
        attention_kernels=run.attention_kernels,
        assumptions=run.assumptions,
        warnings=run.warnings,
        findings=judgement.findings,
        bytes_by_line=dict(by_line.most_common(LINES)),
        step_seconds=_seconds(run, shown.steps[-1].retries),
        world_size=run.recipe.devices,
        live_tensors=tensors,
    )


def _seconds(run: SimulatedRun, retries: int) -> float | None:
    if run.device.speed is None or not run.trace.sections:
        return None
    return step_seconds(run.trace, run.device, run.recipe, retries)


# JOINED: Account for a replayed step: its phases, its timeline, and the tensors that are live at a moment.

TIMELINE_POINTS = 120


def _any_layer(module: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module)


def module_group(allocation: Allocation) -> str:
    """The same part of every layer is one group: `model.layers.*.mlp`."""
    module = _any_layer(allocation.site.module)
    if part_of_block := re.match(r".*\*(\.[^.]+)?", module):
        return part_of_block[0]
    phase = allocation.site.phase
    return module or (f"({phase})" if phase in ("optimizer", "evaluation") else "(loss and top level)")


def grouped(live: list[tuple[Allocation, int]]) -> tuple[LiveTensors, ...]:
    def alike(item: Allocation) -> LiveTensors:
        is_state = item.kind in ("weights", "optimizer_state", "gradients")  # Their module says it all.
        lines = ("", "") if is_state else (item.site.line, item.site.script_line)
        return LiveTensors(item.size_bytes, 1, item.kind, item.shape, item.dtype, _any_layer(item.site.module), *lines)

    blocks: defaultdict[LiveTensors, list[int]] = defaultdict(list)
    for allocation, block_bytes in live:
        blocks[alike(allocation)].append(block_bytes)
    groups = (dataclasses.replace(one, count=len(sizes), held_bytes=sum(sizes)) for one, sizes in blocks.items())
    return tuple(sorted(groups, key=lambda group: -group.each_bytes * group.count))


def _phase_of_each_event(step: StepReplay, trace: Trace) -> list[Phase]:
    """A release belongs to the phase of the allocation before it."""
    phases: list[Phase] = []
    for event in step.events:
        phases.append(trace.allocations[event].site.phase if event >= 0 else phases[-1] if phases else "forward")
    return phases


def last_of_each_phase(steps: list[StepReplay], trace: Trace) -> tuple[PhaseMemory, ...]:
    phases_by_step = [
        dict.fromkeys(trace.allocations[event].site.phase for event in one.events if event >= 0) for one in steps
    ]
    last_steps = {phase: index for index, phases in enumerate(phases_by_step) for phase in phases}
    found = {
        memory.phase: memory for index in sorted(set(last_steps.values())) for memory in _phases(steps[index], trace)
    }
    return tuple(found[phase] for phase in last_steps)


def _phases(step: StepReplay, trace: Trace) -> Iterator[PhaseMemory]:
    phases = _phase_of_each_event(step, trace)
    for phase, members in groupby(range(len(phases)), key=phases.__getitem__):
        indices = list(members)
        peak_bytes = max(step.allocated_bytes[index] for index in indices)
        yield PhaseMemory(phase, step.allocated_bytes[indices[-1]], step.reserved_bytes[indices[-1]], peak_bytes)


def timeline(step: StepReplay, trace: Trace) -> tuple[TimelinePoint, ...]:
    """Each point covers an equal run of events within one phase, and keeps its highest figures."""
    phases = _phase_of_each_event(step, trace)
    stretch = ceil_div(len(phases), TIMELINE_POINTS)
    points, by_kind, counted = [], Counter[str](), 0
    for index, size_bytes in step.blocks_at_start.items():
        by_kind[trace.allocations[index].kind] += size_bytes
    levels = [by_kind.total(), *step.allocated_bytes]
    for (phase, _), members in groupby(range(len(phases)), key=lambda index: (phases[index], index // stretch)):
        indices = list(members)
        top = max(indices, key=step.allocated_bytes.__getitem__)
        for index, event in enumerate(step.events[counted : top + 1], start=counted):
            by_kind[trace.allocations[max(event, ~event)].kind] += levels[index + 1] - levels[index]
        counted = top + 1
        reserved_bytes = max(step.reserved_bytes[index] for index in indices)
        points.append(TimelinePoint(phase, step.allocated_bytes[top], reserved_bytes, dict(+by_kind)))
    return tuple(points)
