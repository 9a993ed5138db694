"""What a layout must hold and how long it must take, by arithmetic on a survey of the model on one device.

These figures only order the layouts, and rule out those that cannot win. Nothing is said to fit by them.
"""

import dataclasses
from typing import NamedTuple

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import CPU_SPEED, Device, Family, Kernel
from memfit.core.job import Recipe
from memfit.estimation.forecast import allowed_bytes, margin_bytes
from memfit.estimation.timing import collective_seconds
from memfit.parallel.strategy import strategy_of
from memfit.parallel.zero import stage_of
from memfit.planning.outline import Survey

_UNSPLIT_SHARE = 0.3  # Of the activations under tensor parallelism: the norms' and the residuals'. It is a guess.
_MOST_STAGES_ON_A_GPU = 3


class Figures(NamedTuple):
    lacking_bytes: int
    """A bound: what the weights, gradients and optimizer state alone need beyond the GPU, with any offload."""
    lacking_host_bytes: int
    """A bound: what the ranks of one machine lack to load a whole model each."""
    seconds: float
    """A bound, for a step without kernel libraries."""
    offloads: bool
    """That bound includes offloading the optimizer, without which it cannot fit."""
    state_bytes: int
    """With no offload."""
    likely_seconds: float
    """A guess, with the recomputing that its activations may force."""
    likely_load: float
    """A guess at the share of the GPU that its leanest recipe takes."""


def figures_of(survey: Survey, recipe: Recipe, device: Device, may_offload: bool) -> Figures:
    device, mesh, blocks = device.in_layout(recipe), recipe.mesh, max(survey.traits.blocks, 1)
    device = dataclasses.replace(device, memory_bytes=max(device.links.memories, default=device.memory_bytes))
    budget_bytes = max(allowed_bytes(device, AllocatorSettings.parse(recipe.alloc_conf)) - margin_bytes(device), 1)
    state_bytes = _state_bytes(survey, recipe, offloads="optimizer" in recipe.offload)
    least_bytes = _state_bytes(survey, recipe, offloads=True) if may_offload else state_bytes
    offloads = "optimizer" in recipe.offload or state_bytes > budget_bytes

    examples = recipe.batch / mesh.context * min(recipe.grad_accum / mesh.pipeline, 1)
    activation_bytes = examples * survey.activation_bytes * (_UNSPLIT_SHARE + (1 - _UNSPLIT_SHARE) / mesh.tensor)
    room_bytes = max(budget_bytes - (least_bytes if offloads else state_bytes), 1)
    recomputed_share = max(1 - room_bytes / max(activation_bytes, 1), 0)
    checkpointed_bytes = activation_bytes / blocks + examples * survey.hidden_bytes * blocks
    crowding = max(checkpointed_bytes / room_bytes, 1)

    pieces = recipe.devices if strategy_of(recipe).splits_model or mesh.tensor * mesh.expert > 1 else 1
    passes_through = survey.traits.job.quantize or stage_of(recipe) == 3 or device.backend == "cpu"
    loaded_bytes = 0 if passes_through else device.local_ranks(recipe) * survey.weight_bytes // pieces
    step = _Step(survey, recipe, device)
    update_seconds = step.update_seconds(offloads)
    fixed_seconds = recipe.grad_accum * survey.fixed_seconds / (mesh.tensor * mesh.pipeline)
    return Figures(
        lacking_bytes=max(least_bytes - budget_bytes, 0),
        lacking_host_bytes=int(max(loaded_bytes - device.host_room_bytes(recipe), 0)),
        seconds=step.seconds(0) + update_seconds,
        offloads=offloads,
        state_bytes=state_bytes,
        likely_seconds=(step.seconds(recomputed_share) + fixed_seconds + update_seconds) * crowding**2,
        likely_load=(least_bytes + activation_bytes / blocks) / budget_bytes,
    )


def _share(survey: Survey, recipe: Recipe, shards: int) -> float:
    """What a GPU holds of something that follows the weights, in so many shards."""
    mesh, experts = recipe.mesh, survey.expert_share
    expert_shards = max(shards, mesh.expert) / _padding(survey, recipe, shards)
    return ((1 - experts) / shards + experts / expert_shards) / (mesh.tensor * mesh.pipeline)


def _padding(survey: Survey, recipe: Recipe, shards: int) -> float:
    """FSDP2 splits a stack of experts by rows, and pads it to the number of shards."""
    is_by_rows = survey.expert_share and not (stage_of(recipe) or recipe.expert_parallel)
    return max(shards / survey.experts, 1) if is_by_rows else 1


def _narrowing(survey: Survey, recipe: Recipe) -> float:
    """Under mixed precision, FSDP2 gathers weights in 16 bits, and ZeRO keeps them so."""
    job, is_sharded = survey.traits.job, stage_of(recipe) or strategy_of(recipe).shards_weights
    return 0.5 if is_sharded and job.precision.startswith("amp") else 1


def _state_bytes(survey: Survey, recipe: Recipe, offloads: bool) -> int:
    stage, whole, own = stage_of(recipe), _share(survey, recipe, 1), _share(survey, recipe, recipe.shards)
    weights, gradients, narrowing = survey.weight_bytes, survey.gradient_bytes, _narrowing(survey, recipe)
    if stage:
        is_wide, count = survey.traits.job.precision == "fp32", survey.trained_parameters
        gradients = count * (4 if is_wide else 2)
        moments = 8 * count if survey.traits.job.optimizer in ("adam", "adamw") else survey.state_bytes
        state = (moments + 4 * count * (not is_wide) + gradients * (stage > 1)) / recipe.devices * (not offloads)
        return int(
            state + narrowing * weights * own * (stage < 3 or not offloads) + gradients * (stage == 1 and not offloads)
        )
    if not strategy_of(recipe).shards_weights:
        has_buckets = recipe.parallel == "ddp" and not recipe.bucket_view and recipe.copies == recipe.devices
        return int(own * (weights + gradients * (1 + has_buckets) + survey.state_bytes * (not offloads)))
    gathered = whole * weights * narrowing * _padding(survey, recipe, recipe.shards) ** survey.expert_share
    gathered = gathered / (1 if recipe.keep_gathered else max(survey.traits.blocks, 1)) * (recipe.shards > 1)
    own *= not offloads
    held = gradients * (own if recipe.sync_each_batch or recipe.grad_accum == 1 else whole)
    # The first micro-batch makes its gradients while it frees what was gathered.
    passing = max(gathered, held) if recipe.grad_accum == 1 else gathered + held
    return int(own * (weights + survey.state_bytes) + passing)


@dataclasses.dataclass(frozen=True)
class _Step:
    survey: Survey
    recipe: Recipe
    device: Device

    def seconds(self, recomputed_share: float) -> float:
        """Of the micro-batches. Gathering weights and summing gradients hide behind the pass that they belong to."""
        survey, recipe, mesh = self.survey, self.recipe, self.recipe.mesh
        examples = recipe.batch / (mesh.tensor * mesh.context * mesh.pipeline)
        forward = examples * survey.forward_seconds
        backward = examples * survey.backward_seconds + recomputed_share * forward
        gather, scatter, reduce = self._traffic_seconds()
        regather = 0 if recipe.keep_gathered else gather
        is_synced = recipe.sync_each_batch or stage_of(recipe) > 1

        def micro_batch(summing: float) -> float:
            working = max(forward, gather) + max(backward, regather + summing)
            return max(working, survey.launch_seconds / mesh.pipeline) + self._awaited_seconds()

        filling = (mesh.pipeline - 1) * (forward + backward) / (1 if recipe.partitioner else _MOST_STAGES_ON_A_GPU)
        return (recipe.grad_accum - 1) * micro_batch(scatter * is_synced) + micro_batch(scatter + reduce) + filling

    def update_seconds(self, offloads: bool) -> float:
        survey, recipe, speed = self.survey, self.recipe, self.device.speed
        share = _share(survey, recipe, recipe.devices if stage_of(recipe) else recipe.shards)
        if not (offloads and speed and speed.link_bytes_per_second):
            return share * survey.update_seconds
        if not (stage_of(recipe) or strategy_of(recipe).shards_weights):  # The state visits the GPU.
            return share * survey.state_bytes / speed.link_bytes_per_second
        moved_bytes = share * (3 * survey.gradient_bytes + 2 * survey.state_bytes)
        return moved_bytes * self.device.local_ranks(recipe) / CPU_SPEED.memory_bytes_per_second

    def _traffic_seconds(self) -> tuple[float, float, float]:
        """To gather the weights, to scatter the gradients among the shards, and to sum them among the copies."""
        survey, recipe, mesh = self.survey, self.recipe, self.recipe.mesh
        narrowing, stage, shards = _narrowing(survey, recipe), stage_of(recipe), recipe.shards
        gradient_bytes = survey.gradient_bytes * (narrowing if stage else 1)
        if stage in (1, 2):  # The updated weights are gathered once in each step.
            summing = self._collective("reduce-scatter", gradient_bytes, recipe.devices, 1)
            return 0, summing, summing
        stride, own = mesh.tensor * mesh.pipeline, _share(survey, recipe, shards)
        # A rank's own experts are gathered from fewer ranks, if from any.
        own -= survey.expert_share / max(shards, mesh.expert) / stride * (mesh.expert > 1)
        return (
            self._collective("all-gather", survey.weight_bytes * narrowing * own * shards, shards, stride),
            self._collective("reduce-scatter", gradient_bytes * own * shards, shards, stride),
            self._collective("all-reduce", gradient_bytes * own, recipe.devices // (stride * shards), stride * shards),
        )

    def _awaited_seconds(self) -> float:
        """In each block's forward and backward: two sums of its output, attention's four tensors, and routed tokens."""
        survey, mesh = self.survey, self.recipe.mesh
        size_bytes = self.recipe.batch * survey.hidden_bytes / mesh.context
        inner, attended_bytes = mesh.tensor * mesh.context, 2 * size_bytes * (1 + survey.key_share) / mesh.tensor
        each_way = (
            2 * self._collective("all-reduce", size_bytes, mesh.tensor, 1)
            + self._collective("all-to-all", attended_bytes, mesh.context, mesh.tensor)
            + 2 * self._collective("all-to-all", size_bytes / mesh.tensor, mesh.expert, inner) * survey.expert_share
        )
        return 2 * survey.traits.blocks * each_way

    def _collective(self, family: Family, size_bytes: float, ranks: int, stride: int) -> float:
        kernel = Kernel(family, "", int(size_bytes), ranks, stride=stride)
        return collective_seconds(kernel, self.device, self.recipe.devices)
