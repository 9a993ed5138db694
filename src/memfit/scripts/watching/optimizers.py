"""Follow a script's optimizers, and size the state of one that it never steps."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from memfit.core.patches import around
from memfit.simulator.device import label, off_the_record
from memfit.simulator.internals import local


class Optimizers:
    def __init__(self) -> None:
        self.any_made = False
        self._live: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._twins: dict[frozenset[int], Optimizer] = {}
        """By the weights that each would update."""

    def install(self) -> None:
        @around(Optimizer, "__init__")
        def make(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._live.add(optimizer)
            self.any_made = True

    def may_train(self, module: torch.nn.Module) -> bool:
        stepped = {id(weight) for optimizer in self._live for weight in _weights(optimizer)}
        return any(id(weight) in stepped if stepped else weight.requires_grad for weight in module.parameters())

    def note_first_step(self, optimizer: Optimizer) -> bool:
        """Whether this is it, and so whether it has new state. A script may make one optimizer after another."""
        is_first = optimizer not in self._stepped
        self._stepped.add(optimizer)
        if is_first:
            stepped = set(map(id, _weights(optimizer)))
            self._twins = {
                weights: twin for weights, twin in self._twins.items() if weights and weights.isdisjoint(stepped)
            }
        return is_first

    def label(self, owner: Callable[[torch.Tensor], str | None] = lambda _: None) -> None:
        for optimizer in self._live:
            for weight in _weights(optimizer):
                label(weight, "weights", owner(weight))
                if weight.grad is not None and not weight.grad.is_sparse:
                    label(weight.grad, "gradients", owner(weight))
                for tensor in _state(optimizer, weight):
                    label(tensor, "optimizer_state", owner(weight))

    def remember_unstepped(self, weights: Iterable[torch.Tensor]) -> None:
        """Copies over meta weights, since the script's own may be gone when it ends. With none, AdamW stands in."""
        if self._twins:
            return
        self._twins = {frozenset(map(id, _weights(optimizer))): _twin(optimizer) for optimizer in self._live}
        if not self.any_made and (trained := [_on_meta(weight) for weight in weights if weight.grad is not None]):
            self._twins = {frozenset(): torch.optim.AdamW(trained)}
            self._live.clear()
            self.any_made = False

    def unstepped_state_bytes(self) -> int | None:
        if not self._twins:
            return None
        with off_the_record(), torch.no_grad():
            for twin in self._twins.values():
                for group in twin.param_groups:
                    group["params"] = [_with_gradient(weight) for weight in group["params"]]
                type(twin).step(twin)  # A scheduler leaves its own `step` on the instance.
        states = (
            tensor for twin in self._twins.values() for weight in _weights(twin) for tensor in _state(twin, weight)
        )
        return sum(tensor.nbytes for tensor in states if tensor.is_cuda and tensor.dim())


def _weights(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _state(optimizer: Optimizer, weight: torch.Tensor) -> Iterator[torch.Tensor]:
    return (value for value in optimizer.state.get(weight, {}).values() if isinstance(value, torch.Tensor))


def _twin(optimizer: Optimizer) -> Optimizer:
    twin = object.__new__(type(optimizer))
    groups = [
        group | {"params": [_on_meta(weight) for weight in group["params"] if weight.requires_grad]}
        for group in optimizer.param_groups
    ]
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=groups)
    vars(twin).pop("step", None)
    return twin


def _on_meta(weight: torch.Tensor) -> torch.Tensor:
    return torch.empty(local(weight).shape, dtype=weight.dtype, device="meta")


def _with_gradient(model: torch.Tensor) -> torch.nn.Parameter:
    weight = torch.nn.Parameter(torch.empty_like(model, device="cuda"))
    weight.grad = torch.empty_like(weight)
    return weight
