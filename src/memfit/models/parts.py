"""The parts of a model: its blocks, and each largest module beside them that has weights.

What `forward` does between them has no weights, or only loose ones, and any stage may repeat it.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from memfit.core.partition import Partition, module_name

_CONTAINERS = torch.nn.ModuleList, torch.nn.ModuleDict


def bare_model(model: Any) -> Any:
    """The transformers model inside peft's wrapper, or the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def find_blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Those that transformers can checkpoint, in the order of `named_modules`: an encoder's before its decoder's."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in find_blocks(child)))


def repeated_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those that transformers checkpoints, or else the members of the outermost lists."""
    return find_blocks(model) or _listed_modules(model)


def _listed_modules(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList):
        return [child for child in module if not isinstance(child, _CONTAINERS)]
    return [block for child in module.children() for block in _listed_modules(child)]


def find_parts(model: torch.nn.Module, opened: Collection[str] = ()) -> dict[torch.nn.Module, str]:
    """The children of an `opened` block take its place."""
    blocks = set(repeated_blocks(model))

    def inside(module: torch.nn.Module, prefix: str) -> Iterator[tuple[torch.nn.Module, str]]:
        for name, child in module.named_children():
            holds_blocks = child not in blocks and not blocks.isdisjoint(child.modules())
            if holds_blocks or prefix + name in opened or isinstance(child, _CONTAINERS):
                yield from inside(child, f"{prefix}{name}.")
            elif any(True for _ in child.parameters()):
                yield child, prefix + name

    return dict(inside(model, ""))


def name_of_call(name: str, number: int) -> str:
    """A module that `forward` calls again is another part: `shared`, and then `shared#2`."""
    return name if number == 1 else f"{name}#{number}"


def opened_blocks(model: torch.nn.Module, parts: Collection[str]) -> list[str]:
    blocks = set(repeated_blocks(model))
    names = (name for name, module in model.named_modules() if module in blocks)
    return [name for name in names if any(part.startswith(f"{name}.") for part in parts)]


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
        if any(part.startswith(f"{name}." if name else "") for part in partition.parts):
            found |= {weight: set(range(partition.ranks)) for weight in module.parameters(recurse=False)}
    return {weight: tuple(sorted(ranks or [partition.stages[-1].rank])) for weight, ranks in found.items()}
