"""Whether a trace fits a card: replayed against its memory, never summed."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass

from memfit.allocator.caching import CachingAllocator
from memfit.allocator.host import HostAllocator
from memfit.allocator.replay import Replay, replay
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.finding import Finding
from memfit.core.forecast import Forecast, Verdict
from memfit.core.trace import Trace
from memfit.core.units import GIB, MIB

# docs/benchmarks/gpu-runs.md derives these from the errors on real runs.
MARGIN_SHARE = 0.05
MIN_GPU_MARGIN_BYTES = 256 * MIB
# A bound on the CPU's tensors meets no fragmentation or context.
# This covers the worst error in docs/benchmarks/architectures.md.
_TENSORS_MARGIN_SHARE = 0.02

_WORST_FIRST: tuple[Verdict, ...] = ("does-not-fit", "unknown", "tight", "fits")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    on_card: Replay
    whole_run: Replay
    """The same replay if the job fits. If not, one on a card that is large enough."""
    headroom_bytes: int


def margin_bytes(device: Device, findings: Iterable[Finding] = ()) -> int:
    if device.margin_bytes is not None:
        return device.margin_bytes
    return _checked_margin_bytes(device) + sum(finding.margin_bytes for finding in findings)


def with_findings(verdict: Verdict, findings: Iterable[Finding]) -> Verdict:
    """Needing more than the trace shows cannot save a job that runs out, nor needing less harm one that does not."""
    runs_out = verdict == "does-not-fit"
    is_in_doubt = any(each.effect == "no-verdict" and each.overstates == runs_out for each in findings)
    return "unknown" if is_in_doubt else verdict


def worst(*verdicts: Verdict) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index)


def _checked_margin_bytes(device: Device) -> int:
    if device.backend == "cpu" and device.sources.get("memory") == "--memory":
        return int(_TENSORS_MARGIN_SHARE * device.memory_bytes)
    return max(int(MARGIN_SHARE * device.memory_bytes), 0 if device.backend == "cpu" else MIN_GPU_MARGIN_BYTES)


def shortfall(forecast: Forecast) -> tuple[int, int]:
    """Greater is worse. The verdict comes first, since a retry can make the smaller of two peaks tight."""
    return -_WORST_FIRST.index(forecast.verdict), -forecast.headroom_bytes


def judge(trace: Trace, device: Device, settings: AllocatorSettings) -> Judgement:
    on_card = _worst_replay(trace, device, settings)
    whole_run = _on_a_larger_card(trace, device, settings) if on_card.out_of_memory else on_card
    headroom_bytes = allowed_bytes(device, settings) - whole_run.peak_reserved_bytes
    return Judgement(_verdict(on_card, device, settings), on_card, whole_run, headroom_bytes)


def better_settings(trace: Trace, device: Device, settings: AllocatorSettings, judgement: Judgement) -> str | None:
    """Settings that alone give a better verdict, where fragmentation and not need is the trouble."""
    too_large = judgement.whole_run.peak_allocated_bytes > 1.01 * allowed_bytes(device, settings)
    if judgement.verdict == "fits" or device.backend == "cpu" or too_large:
        return None
    split_sizes_mb = [size_mb for size_mb in (512, 128) if size_mb >= settings.large_segment_size_mb]
    candidates = [dataclasses.replace(settings, expandable_segments=True)]
    candidates += [dataclasses.replace(settings, max_split_size_mb=size_mb) for size_mb in split_sizes_mb]
    for candidate in candidates:
        verdict = _verdict(_worst_replay(trace, device, candidate), device, candidate)
        if _WORST_FIRST.index(verdict) > _WORST_FIRST.index(judgement.verdict):
            return str(candidate)
    return None


def roomiest_settings(trace: Trace, device: Device, settings: AllocatorSettings) -> AllocatorSettings:
    """The settings as they are if they leave the margin. If not, with expandable segments, which strand the least."""
    if device.backend == "cpu" or _verdict(_worst_replay(trace, device, settings), device, settings) == "fits":
        return settings
    return dataclasses.replace(settings, expandable_segments=True)


def _verdict(on_card: Replay, device: Device, settings: AllocatorSettings) -> Verdict:
    if on_card.out_of_memory:
        return "does-not-fit"
    spare_bytes = allowed_bytes(device, settings) - on_card.peak_reserved_bytes
    return "tight" if on_card.retries or spare_bytes < margin_bytes(device) else "fits"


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
