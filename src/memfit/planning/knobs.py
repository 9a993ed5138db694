"""A planning Problem, and the choices that it leaves in one layout: splits of the batch, and savers in tiers.

None of them changes what is learned.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.limits import MAX_GRAD_ACCUM
from memfit.core.plan import Library
from memfit.core.units import ceil_div
from memfit.estimation.workers import simulate_in_worker
from memfit.models.sources import ModelSource
from memfit.planning.outline import Traits

Setting = dict[str, Any]
"""Some fields of a Recipe."""
Split = tuple[int, int]
"""A micro-batch, and the number of them in a step."""
_P = ParamSpec("_P")
_R = TypeVar("_R")

LIBRARIES: dict[Library, Setting] = {
    "liger": {"kernels": "liger"},
    "cce": {"kernels": "cce"},
    "flash-attn": {"attention": "flash-attn"},
    "compile": {"compile": True},
}
CLEARLY_FASTER = 1.05
"""By less than this, a change to the job or a package to install is not worth having."""

_FULL: Setting = {"checkpointing": True}
_SELECTIVE: Setting = {"checkpointing": True, "checkpoint_mode": "selective"}
_OFFLOADED: Setting = {"checkpointing": True, "offload": ("activations",)}
_TILED: Setting = {"tiling": True}

_SIZES_OFFERED = 12
_SMALL_TILES, _SMALLEST_TILE_TOKENS = 32, 128
_SMALL_CHUNK_TOKENS = 32
_LARGE_CHUNK_TOKENS = {"cpu": 512, "cuda": 4096, "rocm": 4096}
_MOST_CHUNKS = 64  # More save little beside the activations of so many tokens, and are slow to simulate.
_MOST_TARGETS_IN_USUAL_CHUNKS = 2**16


@dataclass(frozen=True)
class Bounds:
    """What the place where the plan will run rules out."""

    may_drop_mask: bool = True
    may_step_in_backward: bool = True
    may_choose_layout: bool = True
    """Beyond plain DDP."""
    libraries: frozenset[Library] = frozenset(LIBRARIES)
    strategies: tuple[str, ...] = ()
    """Those among which it may choose. Empty for all."""
    may_only_predict: bool = True
    """The layout need not be one that `memfit train` runs."""
    may_use_deepspeed: bool = True

    def without(self, *libraries: Library) -> "Bounds":
        return dataclasses.replace(self, libraries=self.libraries.difference(libraries))


@dataclass(frozen=True)
class Problem:
    """One job on one kind of device, and what the search may not change."""

    source: ModelSource
    job: Job
    device: Device
    pinned: Setting = field(default_factory=dict)
    """The fields of the recipe that the user fixed, apart from the batch and accumulation."""
    bounds: Bounds = field(default_factory=Bounds)
    progress: Callable[[str], None] = lambda _: None
    simulate_trainer: Callable[[Forecast], Forecast] | None = None
    """Tries a forecast's recipe on the user's own trainer, where a job's flags do not describe all that it does."""
    libraries: tuple[Library, ...] = ()
    """Those that the search may add."""
    offers_libraries: bool = False
    """One of the runners-up uses a library if the winner does not."""
    passed_over: dict[Library, str] = field(default_factory=dict)
    """Why each was not used, for the report. All the searches on one device share it."""
    ruled_out: Setting | None = None
    """A layout that another search covers."""

    def added_libraries(self, recipe: Recipe) -> list[Library]:
        """Those of its libraries that the user did not ask for."""
        used = (name for name, setting in LIBRARIES.items() if setting.items() <= vars(recipe).items())
        return [name for name in used if not LIBRARIES[name].items() <= self.pinned.items()]

    def cost(self, recipe: Recipe, seconds: float | None) -> float:
        """What recipes are ranked by: a step's time, with a handicap for each package that the search added."""
        return (seconds or math.inf) * CLEARLY_FASTER ** len(self.added_libraries(recipe))

    def with_job(self, **options: Any) -> "Problem":
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **options))

    def pinning(self, setting: Setting) -> "Problem":
        return dataclasses.replace(self, pinned=self.pinned | setting)

    def simulate(
        self,
        function: Callable[Concatenate[ModelSource, Job, Recipe, Device, _P], _R],
        recipe: Recipe,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _R:
        return simulate_in_worker(function, self.source, self.job, recipe, self.device, *args, **kwargs)


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def splits_of(global_batch: int) -> list[Split]:
    """From the smallest micro-batch up."""
    return [(size, global_batch // size) for size in divisors(global_batch) if global_batch // size <= MAX_GRAD_ACCUM]


class Batches(NamedTuple):
    """The global batch, with whichever of its two factors the user fixed."""

    total: int
    batch: int | None = None
    grad_accum: int | None = None

    def splits(self, copies: int) -> list[Split]:
        """For each of so many `copies` of the model."""
        if self.total % copies:
            raise InputError(f"{copies} data-parallel ranks cannot share a global batch of {self.total:,} evenly.")
        every = splits_of(self.total // copies)
        if splits := [each for each in every if self.batch in (None, each[0]) and self.grad_accum in (None, each[1])]:
            return splits
        flags = ("--batch", self.batch), ("--grad-accum", self.grad_accum)
        given = " and ".join(f"{flag} {size}" for flag, size in flags if size)
        sizes = ", ".join(str(size) for size, _ in every[:_SIZES_OFFERED])
        raise InputError(
            f"{given} cannot make a global batch of {self.total:,}, which is the micro-batch times the accumulation"
            f"{' times the devices' * (copies > 1)}. Leave both out, or choose a micro-batch from: {sizes}."
        )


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
    mask_is_needless = bounds.may_drop_mask and traits.is_causal and job.padding == "padded"
    return [{}, *[{"attention": "flash"}] * mask_is_needless]


@dataclass(frozen=True)
class Tier:
    """Settings for each of the three parts of a step. A recipe takes one for each."""

    blocks: tuple[Setting, ...] = ()
    losses: tuple[Setting, ...] = ()
    updates: tuple[Setting, ...] = ()

    def __add__(self, other: "Tier") -> "Tier":
        return Tier(self.blocks + other.blocks, self.losses + other.losses, self.updates + other.updates)

    def without(self, *options: str) -> "Tier":
        """Less the settings for the blocks that use any of those options."""
        return dataclasses.replace(self, blocks=tuple(each for each in self.blocks if each.keys().isdisjoint(options)))


def tiers(traits: Traits, problem: Problem, batch: int, grad_accum: int) -> list[Tier]:
    """From the fastest to the slowest. The last tier alone holds the leanest setting of every knob."""
    device, bounds = problem.device, problem.bounds
    job, on_card = traits.job, device.backend != "cpu"
    tokens, targets = batch * (job.seq or 0), batch * (job.target_seq or job.seq or 0)
    losses: list[Setting] = []
    small_losses: list[Setting] = []
    if traits.predicts_tokens:
        large = min(_LARGE_CHUNK_TOKENS[device.backend], _power_of_two(targets) // 2)
        losses += [{"loss": "chunked"}] * (targets <= _MOST_TARGETS_IN_USUAL_CHUNKS)
        losses += [{"chunk_tokens": large}] * (large > _SMALL_CHUNK_TOKENS)
        small_losses = [{"chunk_tokens": max(_SMALL_CHUNK_TOKENS, _power_of_two(targets // _MOST_CHUNKS))}]

    updates: list[Setting] = [{"optimizer_impl": "single"}] * (on_card and job.optimizer in ("adam", "sgd"))
    updates += [{"offload": ("optimizer",)}] * on_card
    updates += [{"offload": ("optimizer", "parameters")}] * (on_card and problem.pinned.get("parallel") == "zero3")
    if bounds.may_step_in_backward and grad_accum == 1 and not job.max_grad_norm and job.precision != "amp-fp16":
        updates += [setting | {"step_in_backward": True} for setting in ({}, *updates)]
    updates *= not job.optimizer.startswith("paged")  # It moves its own state.
    fused: list[Setting] = [{"optimizer_impl": "fused"}] * (job.optimizer in ("adam", "sgd"))

    if traits.has_batch_norm:  # Recomputing a block would update its running statistics twice.
        return [Tier(({},), ({},), ({}, *fused)), Tier(({},), (), tuple(updates))]
    small_tiles = {"tile_tokens": max(_SMALLEST_TILE_TOKENS, _power_of_two(ceil_div(tokens, _SMALL_TILES)))}
    wholes = [_FULL, *[_OFFLOADED] * on_card]
    return [
        Tier(({},), ({}, *losses), ({}, *fused)),
        Tier((_SELECTIVE, _FULL, _TILED), (), tuple(updates)),
        Tier((_SELECTIVE | _TILED, *wholes, *(whole | _TILED for whole in wholes))),
        Tier((*wholes, *(whole | small_tiles for whole in wholes)), tuple(small_losses), tuple(updates)),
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
