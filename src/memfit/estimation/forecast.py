"""Turn a simulated run into a Forecast: replay it against the card, reach a verdict, and account for the peak.

Whether a job fits is never a sum. It comes from the replay together with the findings. Nothing here imports torch.
"""

import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import get_args

from memfit.allocator.caching import CachingAllocator
from memfit.allocator.replay import HostAllocator, Replay, StepReplay, replay
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.forecast import (
    QUANTIZED_LOADING,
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
from memfit.core.messages import Sent
from memfit.core.routing import Routed
from memfit.core.trace import Allocation, Kind, Phase, Trace
from memfit.core.units import GIB, MIB, ceil_div
from memfit.estimation.timing import step_seconds

# docs/accuracy.md derives these from the errors on real runs.
MARGIN_SHARE = 0.05
MIN_GPU_MARGIN_BYTES = 256 * MIB
# A bound on the CPU's tensors meets no fragmentation or context.
# This covers the worst error in docs/accuracy.md.
_TENSORS_MARGIN_SHARE = 0.02
# Small cards have small contexts. And a real card's also counts other processes, which are measured.
_MOST_CONTEXT_DOUBT_SHARE, _MOST_CONTEXT_DOUBT_BYTES = 0.02, 512 * MIB
_MEMORY_DOUBT_SHARE = 0.01  # An estimate is already the least total seen in logs, which differ by up to 3%.

_WORST_FIRST: tuple[Verdict, ...] = ("does-not-fit", "unknown", "tight", "fits")
_LARGEST_TENSORS, _LINES, _TIMELINE_POINTS = 10, 50, 120


@dataclass(frozen=True)
class SimulatedRun:
    job: Job
    recipe: Recipe
    device: Device
    model: ModelSummary
    trace: Trace
    timed_step: int
    """The step of the replay that the trace's sections stand for."""
    host_bytes_by_stage: dict[HostStage, int]
    attention_kernels: tuple[str, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    findings: tuple[Finding, ...]
    micro_batches_left_out: int = 0
    """Of each step. They would repeat the last that was simulated."""
    mask_may_help: bool = False
    """The same batch with no padding may need more."""
    phase_starts: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    """For each step, how many of its events came before each forward, backward and update."""
    differing_ranks: dict[int, str] = dataclasses.field(default_factory=dict)
    sent: Sent = dataclasses.field(default_factory=dict)
    """What those ranks hear."""
    routed: Routed | None = None


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    on_card: Replay
    whole_run: Replay
    """The same replay if the job fits. If not, one on a card that is large enough."""
    headroom_bytes: int
    margin_bytes: int
    findings: tuple[Finding, ...]
    """Those that were given and the device's own, each with its margin."""


def make_forecast(run: SimulatedRun) -> Forecast:
    device, trace = run.device, run.trace
    settings = AllocatorSettings.parse(run.recipe.alloc_conf)
    judgement = judge(trace, device, settings, run.findings)
    on_card, shown = judgement.on_card, judgement.whole_run
    host_is_full = _host_is_full(run)
    host_is_tight = max(run.host_bytes_by_stage.values(), default=0) > device.host_room_bytes(run.recipe)
    seconds = None
    if device.speed and trace.sections:
        retries = shown.steps[run.timed_step].retries
        seconds = step_seconds(trace, device, run.recipe, run.micro_batches_left_out, retries)

    step = max(shown.steps, key=lambda step: max(step.allocated_bytes, default=0))
    peak = step.allocated_bytes.index(shown.peak_allocated_bytes)
    live = [(trace.allocations[index], size_bytes) for index, size_bytes in step.blocks_after(peak).items()]
    by_kind: dict[Kind, int] = dict.fromkeys(get_args(Kind), 0)
    by_module: Counter[str] = Counter()
    by_line: Counter[str] = Counter()
    for allocation, size_bytes in live:
        by_kind[allocation.kind] += size_bytes
        by_module[_module_group(allocation)] += size_bytes
        by_line[allocation.site.script_line or allocation.site.line or "(backward)"] += size_bytes
    by_kind["cache"] = shown.peak_reserved_bytes - shown.peak_allocated_bytes
    by_kind["context"] = device.outside_bytes
    tensors = _grouped(live)

    return Forecast(
        job=run.job,
        recipe=run.recipe,
        device=device,
        model=run.model,
        verdict="does-not-fit" if host_is_full else _worst(judgement.verdict, "tight" if host_is_tight else "fits"),
        peak_allocated_bytes=shown.peak_allocated_bytes,
        peak_reserved_bytes=shown.peak_reserved_bytes,
        headroom_bytes=judgement.headroom_bytes,
        margin_bytes=judgement.margin_bytes,
        allocator_retries=on_card.retries,
        out_of_memory=on_card.out_of_memory,
        better_alloc_conf=None if host_is_tight else _better_settings(run, settings, judgement),
        host_bytes_by_stage=run.host_bytes_by_stage,
        peak_site=trace.allocations[step.events[peak]].site._replace(step=step.step),
        bytes_by_kind=by_kind,
        bytes_by_module=dict(by_module.most_common()),
        largest_tensors=tensors[:_LARGEST_TENSORS],
        timeline=_timeline(step, trace),
        phases=_last_of_each_phase(shown.steps, trace),
        steps_simulated=len(trace.steps) - 1,
        attention_kernels=run.attention_kernels,
        assumptions=run.assumptions,
        warnings=run.warnings,
        findings=judgement.findings,
        bytes_by_line=dict(by_line.most_common(_LINES)),
        step_seconds=seconds,
        world_size=run.recipe.devices,
        live_tensors=tensors,
        routed=run.routed,
    )


def with_findings(forecast: Forecast, findings: Iterable[Finding], at_best: Verdict = "fits") -> Forecast:
    """Add what only came to light with the forecast. These findings widen no margin.

    `at_best` is what is known beyond the trace, such as that a leak fills the card later.
    """
    findings = (*forecast.findings, *findings)
    verdict = forecast.verdict if _host_is_full(forecast) else _in_doubt(_worst(forecast.verdict, at_best), findings)
    better = forecast.better_alloc_conf if at_best == "fits" and verdict != "unknown" else None
    return dataclasses.replace(forecast, verdict=verdict, findings=findings, better_alloc_conf=better)


# The verdict.


def judge(
    trace: Trace, device: Device, settings: AllocatorSettings, findings: Sequence[Finding] = (), quick: bool = False
) -> Judgement:
    """`quick` leaves out the replay on a larger card, so for a job that runs out only the verdict holds."""
    on_card = _worst_replay(trace, device, settings)
    whole_run = _on_a_larger_card(trace, device, settings) if on_card.out_of_memory and not quick else on_card
    headroom_bytes = allowed_bytes(device, settings) - whole_run.peak_reserved_bytes
    findings = tuple(_sized(finding, trace, whole_run, device) for finding in findings)
    margin = margin_bytes(device, findings)
    is_tight = on_card.retries or headroom_bytes < margin
    verdict = _in_doubt("does-not-fit" if on_card.out_of_memory else "tight" if is_tight else "fits", findings)
    return Judgement(verdict, on_card, whole_run, headroom_bytes, margin, (*findings, *_device_findings(device)))


def _host_is_full(run: SimulatedRun | Forecast) -> bool:
    return max(run.host_bytes_by_stage.values(), default=0) > (run.device.host_memory_bytes or math.inf)


def _in_doubt(verdict: Verdict, findings: Iterable[Finding]) -> Verdict:
    """A job that runs out is in doubt only if it may need less, and any other only if it may need more."""
    runs_out = verdict == "does-not-fit"
    return (
        "unknown" if any(each.effect == "no-verdict" and each.overstates == runs_out for each in findings) else verdict
    )


def _worst(*verdicts: Verdict) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index)


def shortfall(forecast: Forecast) -> tuple[int, int]:
    """Greater is worse. The verdict comes first, since a retry can make the smaller of two peaks tight."""
    return -_WORST_FIRST.index(forecast.verdict), -forecast.headroom_bytes


def margin_bytes(device: Device, findings: Iterable[Finding] = ()) -> int:
    if device.margin_bytes is not None:
        return device.margin_bytes
    return checked_margin_bytes(device) + sum(each.margin_bytes for each in (*findings, *_device_findings(device)))


def checked_margin_bytes(device: Device) -> int:
    """For a job that takes only paths which real runs have checked."""
    if device.backend == "cpu" and device.sources.get("memory") == "--memory":
        return int(_TENSORS_MARGIN_SHARE * device.memory_bytes)
    return max(int(MARGIN_SHARE * device.memory_bytes), 0 if device.backend == "cpu" else MIN_GPU_MARGIN_BYTES)


def _device_findings(device: Device) -> Iterator[Finding]:
    """A size that nobody measured may be twice its estimate. Kernels that nobody checked get the margin twice."""
    estimated, whole_margin = device.estimated_figures, int(MARGIN_SHARE * device.memory_bytes)
    doubts = (
        ("rocm", device.backend == "rocm", whole_margin, "No run on ROCm has checked its kernels or its allocator."),
        ("estimated-kernels", "specs" in estimated, whole_margin, "The GPU's architecture is an estimate."),
        (
            "estimated-memory",
            "memory" in estimated,
            int(_MEMORY_DOUBT_SHARE * device.memory_bytes),
            "The GPU's memory is an estimate. --memory gives the real one.",
        ),
        (
            "estimated-context",
            "context" in estimated,
            min(device.context_bytes, int(_MOST_CONTEXT_DOUBT_SHARE * device.memory_bytes), _MOST_CONTEXT_DOUBT_BYTES),
            "The memory outside PyTorch's allocator is an estimate.",
        ),
        ("nccl", device.collective_bytes, device.collective_bytes, "No run has checked what NCCL holds."),
    )
    return (Finding(code, text, "wider-margin", size_bytes) for code, holds, size_bytes, text in doubts if holds)


def _sized(finding: Finding, trace: Trace, run: Replay, device: Device) -> Finding:
    """Some margins depend on the card, or on the allocator's settings."""
    if finding.code == QUANTIZED_LOADING.code:
        load, cached_bytes = run.steps[0], 0
        for event, reserved, allocated in zip(load.events, load.reserved_bytes, load.allocated_bytes, strict=False):
            if event >= 0 and trace.allocations[event].site.phase != "load":  # A script may evaluate first.
                break
            cached_bytes = reserved - allocated
        return dataclasses.replace(finding, margin_bytes=cached_bytes)
    if finding.effect == "wider-margin" and not finding.margin_bytes:
        return dataclasses.replace(finding, margin_bytes=int(MARGIN_SHARE * device.memory_bytes))
    return finding


def _better_settings(run: SimulatedRun, settings: AllocatorSettings, judgement: Judgement) -> str | None:
    """Settings that alone give a better verdict, where fragmentation and not need is the trouble."""
    too_large = judgement.whole_run.peak_allocated_bytes > 1.01 * allowed_bytes(run.device, settings)
    if judgement.verdict in ("fits", "unknown") or run.device.backend == "cpu" or too_large:
        return None
    split_sizes_mb = [size_mb for size_mb in (512, 128) if size_mb >= settings.large_segment_size_mb]
    candidates = [dataclasses.replace(settings, expandable_segments=True)]
    candidates += [dataclasses.replace(settings, max_split_size_mb=size_mb) for size_mb in split_sizes_mb]
    for candidate in candidates:
        verdict = judge(run.trace, run.device, candidate, run.findings, quick=True).verdict
        if verdict in ("fits", "tight") and _worst(verdict, judgement.verdict) != verdict:
            return str(candidate)
    return None


def roomiest_settings(
    trace: Trace, device: Device, settings: AllocatorSettings, findings: Sequence[Finding]
) -> AllocatorSettings:
    """The settings as they are if they leave the margin. If not, with expandable segments, which waste the least."""
    if device.backend == "cpu" or judge(trace, device, settings, findings, quick=True).verdict == "fits":
        return settings
    return dataclasses.replace(settings, expandable_segments=True)


def allowed_bytes(device: Device, settings: AllocatorSettings) -> int:
    fraction = 1 if device.backend == "cpu" else settings.per_process_memory_fraction
    return min(device.usable_bytes, int(fraction * device.memory_bytes))


def _worst_replay(trace: Trace, device: Device, settings: AllocatorSettings) -> Replay:
    """Between free blocks of one size, the order depends on the release and the driver, and can move a peak by 9%."""
    if device.backend == "cpu":
        return replay(trace, HostAllocator(device.usable_bytes))
    allocator = functools.partial(CachingAllocator, device.usable_bytes, settings, total_bytes=device.memory_bytes)
    if trace.met_full_card:
        return replay(trace, allocator())
    oldest = replay(trace, allocator(oldest_first=True))
    if oldest.out_of_memory or settings.expandable_segments:  # There, each pool has a single segment.
        return oldest
    newest = replay(trace, allocator(oldest_first=False))
    return max(
        oldest, newest, key=lambda one: (one.out_of_memory is not None, one.retries > 0, one.peak_reserved_bytes)
    )


def _on_a_larger_card(trace: Trace, device: Device, settings: AllocatorSettings) -> Replay:
    """Not an endless one: a cache that is never emptied grows without bound under ever larger requests."""
    settings = dataclasses.replace(settings, per_process_memory_fraction=1.0)
    memory_bytes = max(replay(trace, HostAllocator()).peak_allocated_bytes, device.memory_bytes) + GIB
    while True:
        memory_bytes += memory_bytes // 4
        result = _worst_replay(trace, dataclasses.replace(device, memory_bytes=memory_bytes), settings)
        if not result.out_of_memory:
            return result


# What the peak and the step are made of.


def _any_layer(module: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module)


def _module_group(allocation: Allocation) -> str:
    """The same part of every layer is one group: `model.layers.*.mlp`."""
    module = _any_layer(allocation.site.module)
    if part_of_block := re.match(r".*\*(\.[^.]+)?", module):
        return part_of_block[0]
    phase = allocation.site.phase
    return module or (f"({phase})" if phase in ("optimizer", "evaluation") else "(loss and top level)")


def _grouped(live: list[tuple[Allocation, int]]) -> tuple[LiveTensors, ...]:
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


def _last_of_each_phase(steps: list[StepReplay], trace: Trace) -> tuple[PhaseMemory, ...]:
    """In the order in which they first ran."""
    last_steps = {trace.allocations[event].site.phase: step for step in steps for event in step.events if event >= 0}
    return tuple(_last_time(phase, step, trace) for phase, step in last_steps.items())


def _last_time(phase: Phase, step: StepReplay, trace: Trace) -> PhaseMemory:
    phases = _phase_of_each_event(step, trace)
    *_, indices = (list(run) for each, run in groupby(range(len(phases)), key=phases.__getitem__) if each == phase)
    peak_bytes = max(step.allocated_bytes[index] for index in indices)
    return PhaseMemory(phase, step.allocated_bytes[indices[-1]], step.reserved_bytes[indices[-1]], peak_bytes)


def _timeline(step: StepReplay, trace: Trace) -> tuple[TimelinePoint, ...]:
    """Each point covers an equal run of events within one phase, and keeps its highest figures."""
    phases = _phase_of_each_event(step, trace)
    stretch = ceil_div(len(phases), _TIMELINE_POINTS)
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
