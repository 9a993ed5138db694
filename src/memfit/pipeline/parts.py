"""The parts of a model, which a pipeline shares out: its blocks, and each largest module beside them that has weights.

What `forward` does between them has no weights, or only loose ones, and any stage may repeat it.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.partition import Partition, module_name
from memfit.models.parts import bare_model
from memfit.parallel.ranks import Ranks
from memfit.parallel.shards import CONTAINERS, repeated_blocks


def find_parts(model: torch.nn.Module, opened: Collection[str] = ()) -> dict[torch.nn.Module, str]:
    """The children of an `opened` block take its place."""
    blocks = set(repeated_blocks(model))

    def inside(module: torch.nn.Module, prefix: str) -> Iterator[tuple[torch.nn.Module, str]]:
        for name, child in module.named_children():
            holds_blocks = child not in blocks and not blocks.isdisjoint(child.modules())
            if holds_blocks or prefix + name in opened or isinstance(child, CONTAINERS):
                yield from inside(child, f"{prefix}{name}.")
            elif list(child.parameters()):
                yield child, prefix + name

    return dict(inside(model, ""))


def name_of_call(name: str, number: int) -> str:
    """A module that `forward` calls again is another part: `shared`, and then `shared#2`."""
    return name if number == 1 else f"{name}#{number}"


def intercept(module: torch.nn.Module, around: Callable[..., Any]) -> None:
    """`around(call, *args, **kwargs)` replaces each call. Hooks would run inside transformers' checkpointing."""
    kind = type(module)

    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(kind.__call__, self), *args, **kwargs)

    module.__class__ = type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def holders(model: Any, partition: Partition) -> dict[torch.nn.Parameter, tuple[int, ...]]:
    """The ranks of one pipeline that hold each weight. All hold a loose one, and the last stage's an unused one."""
    model = bare_model(model)
    found: dict[torch.nn.Parameter, set[int]] = {weight: set() for weight in model.parameters()}
    for stage in partition.stages:
        for part in stage.parts:
            for weight in model.get_submodule(module_name(part)).parameters():
                found[weight].add(stage.rank)
    for name, module in model.named_modules():
        if not name or partition.has_parts_inside(name):
            found |= {weight: set(range(partition.ranks)) for weight in module.parameters(recurse=False)}
    return {weight: tuple(sorted(ranks or [partition.stages[-1].rank])) for weight, ranks in found.items()}


@dataclass(frozen=True)
class StageWeights:
    """The `Holding` of a pipeline's rank."""

    ranks: Ranks
    partition: Partition

    def kept(self, name: str, count: int) -> slice:
        """Only other ranks' blocks are dropped. Weights outside the blocks may be tied to this rank's."""
        stages = self.partition.stages
        ranks = {stage.rank for stage in stages for part in stage.parts if name.startswith(f"{module_name(part)}.")}
        is_in_block = any(piece.isdigit() for piece in name.split("."))
        return slice(0, 0 if is_in_block and ranks and self.ranks.rank % self.partition.ranks not in ranks else count)

    def gather_each(self, model: Any, weights: Iterable[torch.nn.Parameter]) -> Iterator[torch.Tensor | None]:
        found = holders(model, self.partition)
        for weight in weights:
            holder = found[weight][0]
            yield self.ranks.assemble(weight, weight, {holder: ...})
