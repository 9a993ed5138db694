"""Predict how long a step, or a section of one, takes from its kernels and a device's rates.

Collectives are modelled as rings, and were never checked on GPUs.
"""

from collections.abc import Iterable, Sequence

from memfit.allocator.replay import MAPPED_BYTES
from memfit.core.device import COLLECTIVES, CPU_SPEED, LINK_SHARE, Device, Kernel, Speed, bytes_per_second
from memfit.core.job import Recipe
from memfit.core.trace import Section, Trace
from memfit.core.units import MIB

_RETRY_SECONDS = 0.05
"""A guess at what the allocator's retry costs: it waits for the card, frees its cache and asks for it again."""
CACHED_BYTES, UNCACHED_BYTES = 4 * MIB, 64 * MIB
"""The sizes of an op at which the two memory rates hold. Between them the rate is blended."""

_SAVER_SHARE = 0.01  # For each saver's own hooks and bookkeeping, which no kernel shows. It also settles ties.
_INTERCEPTED_LAUNCHES = 5  # Roughly what a trip through Python costs an op and the views around it.
_LOOPED_LAUNCHES = 0.3  # On the CPU, a short loop's code stays in the cache, which the rest of a model's does not.
_SHORT_LOOP_OPS, _MATCHED_OPS = 24, 12
_ELSEWHERE = (*COLLECTIVES, "on-host")
_COMPUTING = ("product", "attention", "attention-backward")
# Guesses, in round figures.
_HOP_SECONDS = 5e-6
LOOPBACK_BYTES_PER_SECOND = 2e9


def step_seconds(trace: Trace, device: Device, recipe: Recipe, left_out: int, retries: int) -> float:
    """Micro-batches that were left out repeat the last that ran or, where that one syncs, the one before it."""
    seconds = [seconds_in_layout(section, trace, device, recipe) for section in trace.sections]
    last = max(section.micro_batch for section in trace.sections)
    typical = last - 1 if recipe.parallel else last
    repeated = sum(
        each
        for each, section in zip(seconds, trace.sections, strict=True)
        if section.micro_batch == typical and section.phase != "optimizer"
    )
    return (sum(seconds) + left_out * repeated) * saver_overhead(recipe) + retries * _RETRY_SECONDS


def seconds_in_layout(section: Section, trace: Trace, device: Device, recipe: Recipe) -> float:
    working, hidden, waiting = section_times(section, trace, device, recipe)
    return waiting + max(working, hidden)


def section_times(section: Section, trace: Trace, device: Device, recipe: Recipe) -> tuple[float, float, float]:
    """The device's own work, the collectives that run beside it, and what it waits for. A CPU overlaps nothing."""
    assert device.speed is not None
    hidden = waiting = 0.0
    for kernel in (each for each in section.kernels if each.family in COLLECTIVES):
        if kernel.is_awaited or device.backend == "cpu":
            waiting += collective_seconds(kernel, device, recipe.devices)
        else:
            hidden += collective_seconds(kernel, device, recipe.devices)
    host_bytes = sum(each.size_bytes for each in section.kernels if each.family == "on-host")
    waiting += host_bytes * device.local_ranks(recipe) / CPU_SPEED.memory_bytes_per_second
    return section_seconds(section, trace, device.speed), hidden, waiting


def saver_overhead(recipe: Recipe) -> float:
    savers = recipe.defers_logits, recipe.tiling, recipe.checkpointing, recipe.checkpoint_mode == "selective"
    return 1 + _SAVER_SHARE * (sum(savers) + recipe.lean_dropout + recipe.step_in_backward + len(recipe.offload))


def section_seconds(section: Section, trace: Trace, speed: Speed) -> float:
    launching = launching_seconds(section.kernels, speed)
    computing = sum(kernel_seconds(kernel, speed) for kernel in section.kernels if kernel.family not in _ELSEWHERE)
    if speed.link_bytes_per_second is None:
        return launching + computing + _mapping_seconds(section.events, trace, speed)
    # The host queues kernels ahead of a card, and copies run beside both, so the slowest sets the pace.
    return max(launching, computing, _link_bytes(section.kernels) / speed.link_bytes_per_second)


def launching_seconds(kernels: Sequence[Kernel], speed: Speed) -> float:
    launches = sum(_INTERCEPTED_LAUNCHES if each.is_intercepted else 1 for each in kernels if not each.is_graphed)
    looped = _in_short_loops(kernels) if speed.link_bytes_per_second is None else 0
    return (launches - looped * (1 - _LOOPED_LAUNCHES)) * speed.launch_seconds


def kernel_seconds(kernel: Kernel, speed: Speed) -> float:
    rates = speed.work_per_second
    rate = rates.get(f"{kernel.family}/{kernel.dtype}") or rates.get(kernel.family)
    working = kernel.work / rate if rate else 0.0
    if kernel.family == "product" and kernel.dtype in speed.product_bytes_per_second:
        return working + kernel.size_bytes / speed.product_bytes_per_second[kernel.dtype]
    moving = kernel.size_bytes * _seconds_per_byte(kernel.size_bytes, speed)
    overlaps = speed.link_bytes_per_second is not None and kernel.family not in _COMPUTING  # A card hides its waits.
    return max(working, moving) if overlaps else working + moving


def _in_short_loops(kernels: Sequence[Kernel]) -> int:
    """Those that end a run of ops which was also seen a few ops earlier, as in tiles of attention."""
    families = tuple(each.family for each in kernels)
    last_seen: dict[tuple[str, ...], int] = {}
    count = 0
    for start in range(len(families) - _MATCHED_OPS + 1):
        run = families[start : start + _MATCHED_OPS]
        count += run in last_seen and start - last_seen[run] <= _SHORT_LOOP_OPS
        last_seen[run] = start
    return count


def _seconds_per_byte(size_bytes: int, speed: Speed) -> float:
    uncached = 1 / speed.memory_bytes_per_second
    if speed.cached_bytes_per_second is None:
        return uncached
    missed = min(max((size_bytes - CACHED_BYTES) / (UNCACHED_BYTES - CACHED_BYTES), 0), 1)
    return missed * uncached + (1 - missed) / speed.cached_bytes_per_second


def _link_bytes(kernels: Sequence[Kernel]) -> int:
    return max(sum(each.size_bytes for each in kernels if each.family == way) for way in ("to-host", "to-device"))


def _mapping_seconds(events: Iterable[int], trace: Trace, speed: Speed) -> float:
    if speed.fresh_bytes_per_second is None:
        return 0.0
    sizes = (trace.allocations[event].size_bytes for event in events if event >= 0)
    return sum(size for size in sizes if size >= MAPPED_BYTES) / speed.fresh_bytes_per_second


def collective_seconds(kernel: Kernel, device: Device, world_size: int) -> float:
    """Every rank is in a group like this one, and those on one machine share its network."""
    ranks, node_devices = kernel.work, device.links.node_devices
    if ranks < 2:
        return 0.0
    link, network = _link_rate(device), LINK_SHARE * bytes_per_second(device.links.network)
    crosses = world_size > node_devices and node_devices % (ranks * kernel.stride) > 0
    neighbours = min(max(node_devices / kernel.stride, 1), ranks - crosses)  # Its ranks on one machine.
    piece_bytes = kernel.size_bytes / ranks
    if kernel.family == "all-to-all":  # Each GPU sends its own pieces across, where a ring crosses once.
        near, far = (neighbours - 1) * piece_bytes / link, (ranks - neighbours) * piece_bytes * node_devices / network
        return _HOP_SECONDS + max(near, far)
    rate = min(link, network / min(kernel.stride, node_devices)) if crosses else link
    if kernel.family == "send":
        return _HOP_SECONDS + kernel.size_bytes / rate
    laps = 2 if kernel.family == "all-reduce" else 1
    return laps * (ranks - 1) * (_HOP_SECONDS + piece_bytes / rate)


def _link_rate(device: Device) -> float:
    """Bytes a second between two devices of one machine."""
    link = device.links.link
    if link not in (None, "pcie", "nvlink"):
        return LINK_SHARE * bytes_per_second(link)
    if device.nvlink_bytes_per_second and link != "pcie":
        return LINK_SHARE * device.nvlink_bytes_per_second
    return (device.speed and device.speed.link_bytes_per_second) or LOOPBACK_BYTES_PER_SECOND


def links_assumption(device: Device, recipe: Recipe, is_script: bool = False) -> str:
    default = "loopback" if device.backend == "cpu" else "nvlink" if device.nvlink_bytes_per_second else "pcie"
    flag = " (--link)" * (device.backend != "cpu")
    text = (
        f"Devices communicate over {device.links.link or default}{flag}, reaching {_link_rate(device) / 1e9:.3g} GB/s"
    )
    if recipe.devices > device.links.node_devices:
        size = f"{device.links.node_devices}{' (--node-devices)' * (not is_script)}"
        text += f", and machines of {size} over {device.links.network} (--network)"
    return text + "."
