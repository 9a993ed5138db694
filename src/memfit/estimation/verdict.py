"""Whether a trace fits a card: replayed against its memory, never summed, and judged together with the findings."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from memfit.allocator.caching import CachingAllocator
from memfit.allocator.replay import HostAllocator, Replay, replay
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.forecast import QUANTIZED_LOADING, Finding, Forecast, Verdict
from memfit.core.trace import Trace
from memfit.core.units import GIB, MIB

# docs/benchmarks/gpu-runs.md derives these from the errors on real runs.
MARGIN_SHARE = 0.05
MIN_GPU_MARGIN_BYTES = 256 * MIB
# A bound on the CPU's tensors meets no fragmentation or context.
# This covers the worst error in docs/benchmarks/architectures.md.
_TENSORS_MARGIN_SHARE = 0.02
# Small cards have small contexts. And a real card's also counts other processes, which are measured.
_MOST_CONTEXT_DOUBT_SHARE, _MOST_CONTEXT_DOUBT_BYTES = 0.02, 512 * MIB
_MEMORY_DOUBT_SHARE = 0.01  # An estimate is already the least total seen in logs, which differ by up to 3%.

_WORST_FIRST: tuple[Verdict, ...] = ("does-not-fit", "unknown", "tight", "fits")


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


def judge(
    trace: Trace, device: Device, settings: AllocatorSettings, findings: Sequence[Finding] = (), best: Verdict = "fits"
) -> Judgement:
    """`best` is what is known beyond the trace, such as that a leak fills the card later."""
    on_card = _worst_replay(trace, device, settings)
    whole_run = _on_a_larger_card(trace, device, settings) if on_card.out_of_memory else on_card
    return _judged(trace, device, settings, findings, best, on_card, whole_run)


def _verdict(trace: Trace, device: Device, settings: AllocatorSettings, findings: Sequence[Finding]) -> Verdict:
    """Quicker than `judge` for a job that runs out."""
    on_card = _worst_replay(trace, device, settings)
    return _judged(trace, device, settings, findings, "fits", on_card, on_card).verdict


def _judged(
    trace: Trace,
    device: Device,
    settings: AllocatorSettings,
    findings: Sequence[Finding],
    best: Verdict,
    on_card: Replay,
    whole_run: Replay,
) -> Judgement:
    headroom_bytes = allowed_bytes(device, settings) - whole_run.peak_reserved_bytes
    findings = tuple(_sized(finding, trace, whole_run, device) for finding in findings)
    margin = margin_bytes(device, findings)
    is_tight = on_card.retries or headroom_bytes < margin
    verdict = worst("does-not-fit" if on_card.out_of_memory else "tight" if is_tight else "fits", best)
    findings = (*findings, *_device_findings(device))
    return Judgement(_in_doubt(verdict, findings), on_card, whole_run, headroom_bytes, margin, findings)


def with_finding(forecast: Forecast, finding: Finding) -> Forecast:
    """For one that widens no margin."""
    verdict = _in_doubt(forecast.verdict, [finding])
    return dataclasses.replace(forecast, verdict=verdict, findings=(*forecast.findings, finding))


def _in_doubt(verdict: Verdict, findings: Iterable[Finding]) -> Verdict:
    """Needing more than the trace shows cannot save a job that runs out, nor needing less harm one that does not."""
    runs_out = verdict == "does-not-fit"
    return (
        "unknown" if any(each.effect == "no-verdict" and each.overstates == runs_out for each in findings) else verdict
    )


def worst(*verdicts: Verdict) -> Verdict:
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
        ("estimated-kernels", "specs" in estimated, whole_margin, "The card's architecture is an estimate."),
        (
            "estimated-memory",
            "memory" in estimated,
            int(_MEMORY_DOUBT_SHARE * device.memory_bytes),
            "The card's memory is an estimate. --memory gives the real one.",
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


def better_settings(
    trace: Trace, device: Device, settings: AllocatorSettings, findings: Sequence[Finding], judgement: Judgement
) -> str | None:
    """Settings that alone give a better verdict, where fragmentation and not need is the trouble."""
    too_large = judgement.whole_run.peak_allocated_bytes > 1.01 * allowed_bytes(device, settings)
    if judgement.verdict in ("fits", "unknown") or device.backend == "cpu" or too_large:
        return None
    split_sizes_mb = [size_mb for size_mb in (512, 128) if size_mb >= settings.large_segment_size_mb]
    candidates = [dataclasses.replace(settings, expandable_segments=True)]
    candidates += [dataclasses.replace(settings, max_split_size_mb=size_mb) for size_mb in split_sizes_mb]
    for candidate in candidates:
        verdict = _verdict(trace, device, candidate, findings)
        if verdict in ("fits", "tight") and worst(verdict, judgement.verdict) != verdict:
            return str(candidate)
    return None


def roomiest_settings(
    trace: Trace, device: Device, settings: AllocatorSettings, findings: Sequence[Finding]
) -> AllocatorSettings:
    """The settings as they are if they leave the margin. If not, with expandable segments, which strand the least."""
    if device.backend == "cpu" or _verdict(trace, device, settings, findings) == "fits":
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
