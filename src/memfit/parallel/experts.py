"""Expert parallelism (Lepikhin et al. 2020): each rank has batches of its own, and some of each layer's experts.

Tokens go to their experts' ranks by all-to-all, and the results come back by another. As under tensor parallelism, a
rank's experts are plain parameters. FSDP2 shards them, or they are copied, among the ranks that have the same ones.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Shard
from torch.nn import Module

from memfit.core.errors import InputError
from memfit.core.job import Recipe
from memfit.models.mesh import check_expert_count
from memfit.parallel.cuts import Cut, note_cut, span_of
from memfit.parallel.ranks import mesh_of
from memfit.savers.forwards import replace_forward
from memfit.simulator import state
from memfit.simulator.device import unrecorded
from memfit.simulator.internals import local


class SplitExperts:
    def __init__(self, model: Any, recipe: Recipe, device: torch.device) -> None:
        """Before the model goes to its device, which then never holds all of the experts."""
        self._count, self.stacks = recipe.mesh.expert, _find_stacks(model, recipe.mesh.expert)
        ranks, is_sharded = recipe.devices // recipe.mesh.tensor, recipe.parallel == "fsdp"
        shards = recipe.shards // self._count if is_sharded else 1
        axes = {"data": ranks // (shards * self._count), "shard": shards, "expert": self._count}
        axes["tensor"] = recipe.mesh.tensor
        axes = {name: size for name, size in axes.items() if size > 1 or (name == "shard" and is_sharded)}
        mesh = mesh_of(device, axes)
        self._fsdp_mesh = mesh[tuple(name for name in axes if name in ("data", "shard"))] if is_sharded else None
        self._replicas = mesh.get_group("data") if "data" in axes and not is_sharded else None
        self._holders = [mesh.get_group(name) for name in ("expert", "shard") if axes.get(name, 1) > 1]
        self._shards = shards
        for stack in self.stacks:
            _keep_own_experts(stack, span_of(mesh.get_local_rank("expert"), self._count, stack.num_experts))
            replace_forward(stack, __name__, functools.partial(_forward, mesh.get_group("expert")))

    def weights(self) -> set[Tensor]:
        return {weight for stack in self.stacks for weight in stack.parameters()}

    def fsdp_options(self, unit: Any) -> dict[str, Any]:
        """With too few experts for its shards, a stack is split within each expert. Otherwise it would be padded."""
        if unit not in self.stacks:
            return {}
        shards = self._shards
        return {
            "mesh": self._fsdp_mesh,
            "shard_placement_fn": lambda weight: Shard(int(len(weight) % shards > 0 and weight.shape[1] % shards == 0)),
        }

    def average_gradients(self) -> None:
        """An expert's gradient is a sum over the ranks that sent it tokens. FSDP2 has averaged it over the others."""
        for weight in (weight for stack in self.stacks for weight in stack.parameters() if weight.grad is not None):
            local(weight.grad).div_(self._count * (self._replicas.size() if self._replicas else 1))
            if self._replicas:
                dist.all_reduce(weight.grad, group=self._replicas)

    def squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """Of all the ranks' experts, from this rank's parts of their gradients."""
        square = torch.nn.utils.get_total_norm(gradients).float().square().reshape(1)
        for group in self._holders:
            dist.all_reduce(square, group=group)
        return square


def route_evenly(model: Module) -> None:
    """For a run on random weights, whose routing says nothing of a trained model's. It changes the results."""

    def in_turn(stack: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, chosen, weights = arguments
        turns = torch.arange(chosen.numel(), device=chosen.device).view(chosen.shape)
        return hidden, turns.remainder_(stack.all_experts), weights

    for module in model.modules():
        if hasattr(module, "all_experts"):
            module.register_forward_pre_hook(in_turn)


def _find_stacks(model: Any, count: int) -> list[Any]:
    """The modules of transformers' `use_experts_implementation`, which take tokens, chosen experts and weights."""
    flag, kind = f"--expert-parallel {count}", model.config.model_type
    stacks = {name: each for name, each in model.named_modules() if {"has_gate", "num_experts"} <= vars(each).keys()}
    if not stacks:
        raise InputError(
            f"{flag} needs layers of experts behind transformers' common interface, and this {kind} model has none; "
            "--parallel fsdp shards any model."
        )
    for name, stack in stacks.items():
        check_expert_count(stack.num_experts, count)
        if name.endswith(".base_layer"):
            raise InputError(f"{flag} cannot divide adapters on the experts. Name other modules with --lora-targets.")
        for part, weight in stack.named_parameters():
            if weight.dim() < 2 or len(weight) != stack.num_experts:
                raise InputError(
                    f"{flag} cannot divide {name}.{part}, which does not have a row for each of the "
                    f"{stack.num_experts} experts; --parallel fsdp shards any model."
                )
    return list(stacks.values())


def _keep_own_experts(stack: Any, own: slice) -> None:
    for module in stack.modules():
        for name, weight in module.named_parameters(recurse=False):
            note_cut(module, name, Cut(0, weight.shape))
            with unrecorded() if state.running else nullcontext():
                weight.data = weight.data[own].clone()
    stack.all_experts, stack.num_experts = stack.num_experts, own.stop - own.start


def _forward(
    group: Any, stack: Any, inner: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """It keeps the same tensors as `AllToAllEP` in transformers/distributed/expert_parallel.py, 5.27."""
    experts = chosen.flatten()
    order = experts.argsort()  # Each rank has a run of experts, so this also groups the tokens by rank.
    counts = experts.new_zeros(stack.all_experts).scatter_add_(0, experts, torch.ones_like(experts))
    arriving = _AllToAll.apply(counts, *[[stack.num_experts] * group.size()] * 2, group)
    sent, received = torch.stack([counts, arriving]).view(2, group.size(), -1).sum(2).tolist()
    tokens = _AllToAll.apply(hidden[order // chosen.shape[-1]], sent, received, group)
    own = torch.arange(stack.num_experts, device=hidden.device).repeat(group.size())
    own = own.repeat_interleave(arriving, output_size=len(tokens))[:, None]
    if not len(tokens):  # Its backward must still run, since the other ranks wait for its collectives.
        tokens, own = tokens.sum(0, keepdim=True), own.new_zeros(1, 1)
    results = inner(tokens, own, torch.ones_like(own, dtype=tokens.dtype))
    results = _AllToAll.apply(results if sum(received) else results[:0], received, sent, group)
    results = torch.empty_like(results).index_put_((order,), results).view(*weights.shape, -1)
    return (results * weights[..., None]).sum(1).to(hidden.dtype)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
