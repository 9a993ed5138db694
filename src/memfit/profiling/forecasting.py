"""Turn a simulated run into a Forecast: replay it against the card, then account for the peak."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.finding import Finding
from memfit.core.forecast import Forecast, HostStage, ModelSummary, Verdict
from memfit.core.job import Job, Recipe
from memfit.core.trace import Kind, Trace
from memfit.profiling.accounting import grouped, last_of_each_phase, module_group, timeline
from memfit.profiling.timing import step_seconds
from memfit.profiling.verdict import better_settings, judge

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
