"""Follow every tensor through one forward pass of the whole model, to learn which outputs feed which later parts."""

import functools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.partition import Crossing
from memfit.estimation.estimator import simulating
from memfit.models.sources import ModelSource
from memfit.parallel.internals import TorchDispatchMode, tree_flatten, tree_leaves, tree_unflatten
from memfit.parallel.shards import repeated_blocks
from memfit.pipeline.channel import Form, Place, forms_in
from memfit.pipeline.parts import find_parts, intercept, name_of_call
from memfit.savers.checkpointing import switch_off
from memfit.simulator.device import unrecorded
from memfit.simulator.internals import storage_key
from memfit.training.step import forward_context, model_output

_Source = tuple[int, int]
"""A part's number, and one leaf of what it returned."""
_INNER = -1  # In place of a leaf's number: something that a part computed, and did not return.


@dataclass(frozen=True)
class Dataflow:
    parts: list[str]
    blocks: list[int]
    """The numbers of the parts that are blocks."""
    outputs: list[Any]
    needs: list[set[_Source]]
    """For each part, and then for the loss."""

    def crossing(self, start: int) -> dict[Place, Form]:
        """What a cut before that part must carry."""
        places = sorted({place for needs in self.needs[start:] for place in needs if place[0] < start})
        return {(self.parts[part], leaf): tree_leaves(self.outputs[part])[leaf] for part, leaf in places}

    def message_bytes(self, start: int, phase: str) -> int:
        forms = self.crossing(start).values()
        return sum(form.size_bytes for form in forms if phase == "forward" or form.needs_gradient)

    def sends(self, start: int) -> tuple[Crossing, ...]:
        return tuple(
            Crossing(part, leaf, form.shape, str(form.dtype).removeprefix("torch."), form.needs_gradient)
            for (part, leaf), form in self.crossing(start).items()
        )


def trace_dataflow(
    source: ModelSource, job: Job, recipe: Recipe, device: Device, opened: Collection[str] = (), trains: bool = True
) -> Dataflow:
    """Savers other than attention's leave the dataflow as it is, and would hide some of it."""
    plain = Recipe(recipe.batch, attention=recipe.attention, devices=2, parallel="pipeline")
    with simulating(source, job, plain, device) as run, unrecorded(), torch.set_grad_enabled(trains):
        workload, where = run.workload, run.step.device
        model, job, plain = workload.model, workload.job, workload.recipe
        switch_off(model)
        if recipe.checkpointing and trains:  # As checkpointing does, so that frozen embeddings pass gradients on.
            workload.base_model.enable_input_require_grads()
        model.train(trains)
        with torch.device("cpu"):
            batch = workload.load_batches(where)[0]
            with forward_context(job, plain, where):
                flow = _follow(workload.base_model, lambda: model_output(model, batch, job, plain).loss, opened)
    if not (flow.blocks or opened):
        name = type(workload.base_model).__name__
        raise InputError(f"{name} has no repeated blocks to split into stages. Use --parallel ddp or fsdp.")
    return flow


def _follow(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], opened: Collection[str] = ()) -> Dataflow:
    """It keeps every tensor, and spoils the model, so it is for a simulated one."""
    parts, blocks = find_parts(model, opened), set(repeated_blocks(model))
    follower = _Follower(type(model).__name__, parts)
    if max(Counter(weight for block in blocks for weight in block.parameters()).values(), default=0) > 1:
        raise follower.refusal("two of its blocks share a weight")
    for module in parts:
        intercept(module, functools.partial(follower.call, module))
    with follower:
        follower.needs.append(set(follower.sources(loss_of())))
    if leaking := [part for needs in follower.needs for part, leaf in needs if leaf == _INNER]:
        raise follower.refusal(
            f"something that {follower.names[leaking[0]]} computes, and does not return, is used later. For a "
            "router's balancing loss, --set output_router_logits=false trains without it"
        )
    numbers = [number for number, module in enumerate(follower.called) if module in blocks]
    for part, parts_run in follower.changed:
        if parts_run <= max(numbers, default=0):
            raise follower.refusal(f"it changes the output of {follower.names[part]} in place")
    return Dataflow(follower.names, numbers, follower.outputs, follower.needs)


class _Follower(TorchDispatchMode):
    def __init__(self, architecture: str, parts: dict[torch.nn.Module, str]) -> None:
        super().__init__()
        self.called: list[torch.nn.Module] = []
        self.names: list[str] = []
        self.outputs: list[Any] = []
        self.needs: list[set[_Source]] = []
        self.changed: list[tuple[int, int]] = []
        """Parts whose output was changed in place, each with the number of parts that had run by then."""
        self._returned: dict[int, int] = {}
        self._architecture, self._parts = architecture, parts
        self._running: torch.nn.Module | None = None
        self._sources: dict[int, frozenset[_Source]] = {}
        self._kept: list[torch.Tensor] = []  # So that no storage's key is used twice.
        self._owners: dict[int, list[torch.nn.Module]] = {}
        for module in parts:
            for weight in module.parameters():
                self._owners.setdefault(storage_key(weight), []).append(module)

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"A pipeline cannot split {self._architecture} exactly: {reason}. --parallel fsdp needs no split."
        )

    def sources(self, tensor: torch.Tensor) -> frozenset[_Source]:
        return self._sources.get(storage_key(tensor), frozenset())

    def call(self, module: torch.nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running is not None:
            return run(*args, **kwargs)
        number, repeats = len(self.called), self.called.count(module)
        self.called.append(module)
        self.names.append(name_of_call(self._parts[module], repeats + 1))
        self.needs.append(set())
        self._running = module
        leaves, structure = tree_flatten(run(*args, **kwargs))
        # Copies, to tell an input that is handed on from the same input where it is used again.
        leaves = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._running = None
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                self._sources[storage_key(leaf)] = frozenset({(number, place)})
                self._returned[storage_key(leaf)] = number
        self.outputs.append(forms_in(output := tree_unflatten(leaves, structure)))
        return output

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.__name__.partition(".")[0]
        inputs = [] if name.endswith("_like") or name.startswith("new_") else _tensors((args, kwargs))
        read = frozenset().union(*map(self.sources, inputs))
        owners = [self._owners[key] for key in map(storage_key, inputs) if key in self._owners]
        for modules in owners:
            if self._running not in modules:
                raise self.refusal(f"a weight of {self._parts[modules[0]]} is used outside it")
        if self._running is not None:
            number = len(self.called) - 1
            self.needs[number] |= {place for place in read if place[0] != number}
            read = frozenset({(number, _INNER)} if read or owners else ())
        elif name.endswith("_") and inputs and storage_key(inputs[0]) in self._returned:
            self.changed.append((self._returned[storage_key(inputs[0])], len(self.called)))
        given = set(map(storage_key, inputs))
        for tensor in _tensors(result):
            if (key := storage_key(tensor)) not in given or (name.endswith("_") and key not in self._owners):
                self._sources[key] = read | self._sources.get(key, frozenset())
                self._kept.append(tensor)
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
