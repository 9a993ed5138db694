"""The settings that the search may turn, in tiers from the free to the dear. None changes what is learned."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import TOKEN_TASKS, Job
from memfit.core.limits import MAX_GRAD_ACCUM
from memfit.core.units import ceil_div
from memfit.models.sources import ModelSource
from memfit.planning.outline import Traits

Setting = dict[str, Any]
"""Some fields of a Recipe."""

FULL: Setting = {"checkpointing": True}
_SELECTIVE: Setting = {"checkpointing": True, "checkpoint_mode": "selective"}
_OFFLOADED: Setting = {"checkpointing": True, "offload": ("activations",)}
_TILED: Setting = {"tiling": True}

_SMALL_TILES, _SMALLEST_TILE_TOKENS = 32, 128
_SMALL_CHUNK_TOKENS = 32
_LARGE_CHUNK_TOKENS = {"cpu": 512, "cuda": 4096, "rocm": 4096}
_MOST_CHUNKS = 64  # More save little beside the activations of so many tokens, and are slow to simulate.
_MOST_TARGETS_IN_USUAL_CHUNKS = 2**16


@dataclass(frozen=True)
class Tier:
    blocks: tuple[Setting, ...] = ()
    heads: tuple[Setting, ...] = ()
    updates: tuple[Setting, ...] = ()

    def without_tiles(self) -> "Tier":
        untiled = tuple(each for each in self.blocks if each.keys().isdisjoint({"tiling", "tile_tokens"}))
        return Tier(untiled, self.heads, self.updates)


@dataclass(frozen=True)
class Bounds:
    """What the place where the plan will run rules out."""

    may_drop_mask: bool = True
    may_step_in_backward: bool = True
    may_choose_layout: bool = True
    """Beyond plain DDP."""


def attention_choices(traits: Traits, device: Device, bounds: Bounds) -> list[list[Setting]]:
    """Each list is for when nothing in the one before it can be used. Lean dropout is both faster and smaller."""
    kernels = _kernels(traits, device, bounds)
    lean = [kernel | {"lean_dropout": True} for kernel in (*kernels, {})]
    return [*[lean] * (traits.has_dropout and device.backend == "cpu"), kernels, [{}]]


def _kernels(traits: Traits, device: Device, bounds: Bounds) -> list[Setting]:
    job = traits.job
    if job.dense_attention or job.dilation or traits.kernels_differ:
        return [{}]
    if traits.has_windows:
        return [{"attention": "windowed"}, {}]
    if traits.attention != "sdpa":
        return [{}]
    if device.backend == "cpu":
        return [{}, {"attention": "eager"}]
    if traits.may_lack_fused_kernel:  # Plain sdpa would then depend on whether a batch happens to hold padding.
        return [{"attention": "efficient"}, {"attention": "eager"}]
    mask_is_needless = bounds.may_drop_mask and job.task == "causal-lm" and job.padding == "padded"
    return [{}, *[{"attention": "flash"}] * mask_is_needless]


def tiers(traits: Traits, device: Device, bounds: Bounds, batch: int, grad_accum: int) -> list[Tier]:
    """The last tier alone holds the leanest setting of every knob."""
    job, on_card = traits.job, device.backend != "cpu"
    tokens, targets = batch * (job.seq or 0), batch * (job.target_seq or job.seq or 0)
    heads: list[Setting] = []
    small_heads: list[Setting] = []
    if job.task in TOKEN_TASKS:
        large = min(_LARGE_CHUNK_TOKENS[device.backend], _power_of_two(targets) // 2)
        heads += [{"loss": "chunked"}] * (targets <= _MOST_TARGETS_IN_USUAL_CHUNKS)
        heads += [{"chunk_tokens": large}] * (large > _SMALL_CHUNK_TOKENS)
        small_heads = [{"chunk_tokens": max(_SMALL_CHUNK_TOKENS, _power_of_two(targets // _MOST_CHUNKS))}]

    updates: list[Setting] = [{"optimizer_impl": "single"}] * (on_card and job.optimizer in ("adam", "sgd"))
    updates += [{"offload": ("optimizer",)}] * on_card
    if bounds.may_step_in_backward and grad_accum == 1 and not job.max_grad_norm and job.precision != "amp-fp16":
        updates += [setting | {"step_in_backward": True} for setting in ({}, *updates)]
    fused: list[Setting] = [{"optimizer_impl": "fused"}] * (job.optimizer in ("adam", "sgd"))

    if traits.has_batch_norm:  # Recomputing a block would update its running statistics twice.
        return [Tier(({},), ({},), ({}, *fused)), Tier(({},), (), tuple(updates))]
    small_tiles = {"tile_tokens": max(_SMALLEST_TILE_TOKENS, _power_of_two(ceil_div(tokens, _SMALL_TILES)))}
    wholes = [FULL, *[_OFFLOADED] * on_card]
    return [
        Tier(({},), ({}, *heads), ({}, *fused)),
        Tier((_SELECTIVE, FULL, _TILED), (), tuple(updates)),
        Tier((_SELECTIVE | _TILED, *wholes, *(whole | _TILED for whole in wholes))),
        Tier((*wholes, *(whole | small_tiles for whole in wholes)), tuple(small_heads), tuple(updates)),
    ]


def combined(*settings: Setting) -> Setting:
    """Later ones win, but offloads add up."""
    result: Setting = {}
    for setting in settings:
        offload = (*result.get("offload", ()), *setting.get("offload", ()))
        result |= setting | ({"offload": offload} if offload else {})
    return result


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


# JOINED: A Problem: one job on one device, and what the search may not change.


@dataclass(frozen=True)
class Problem:
    source: ModelSource
    job: Job
    device: Device
    pinned: Setting = field(default_factory=dict)
    """The fields of the recipe that the user fixed, apart from the batch and accumulation."""
    bounds: Bounds = field(default_factory=Bounds)
    progress: Callable[[str], None] = lambda _: None
    rehearse: Callable[[Forecast], Forecast] | None = None
    """Simulates the user's own trainer with a recipe, where a job's flags do not describe all that it does."""

    def with_job(self, **options: Any) -> "Problem":
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **options))

    def pinning(self, setting: Setting) -> "Problem":
        return dataclasses.replace(self, pinned=self.pinned | setting)


# JOINED: The ways to cut a global batch into micro-batches.

Split = tuple[int, int]
"""A micro-batch, and the number of them in a step."""

_SIZES_OFFERED = 12


def splits_of(global_batch: int) -> list[Split]:
    """From the smallest micro-batch up."""
    small = [size for size in range(1, math.isqrt(global_batch) + 1) if global_batch % size == 0]
    sizes = sorted({*small, *(global_batch // size for size in small)})
    return [(size, global_batch // size) for size in sizes if global_batch // size <= MAX_GRAD_ACCUM]


def splits_that_agree(global_batch: int, copies: int, batch: int | None, grad_accum: int | None) -> list[Split]:
    """For each of so many `copies` of the model, with whichever of the two sizes the user fixed."""
    every = splits_of(global_batch // copies)
    if splits := [split for split in every if batch in (None, split[0]) and grad_accum in (None, split[1])]:
        return splits
    given = " and ".join(f"{flag} {size}" for flag, size in (("--batch", batch), ("--grad-accum", grad_accum)) if size)
    sizes = ", ".join(str(size) for size, _ in every[:_SIZES_OFFERED])
    raise InputError(
        f"{given} cannot make a global batch of {global_batch:,}, which is the micro-batch times the accumulation"
        f"{' times the devices' * (copies > 1)}. Leave both out, or choose a micro-batch from: {sizes}."
    )


def shared_out(splits: list[Split], devices: int) -> list[Split]:
    """Those whose micro-batches the devices can share evenly, as each device then has them."""
    return [(batch, grad_accum // devices) for batch, grad_accum in splits if grad_accum % devices == 0]
