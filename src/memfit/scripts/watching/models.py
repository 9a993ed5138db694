"""Name the modules that a script calls, and say which allocations are their weights, gradients and activations."""

import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from memfit.core.forecast import ModelSummary
from memfit.core.trace import Allocation, Trace
from memfit.parallel.internals import whole_gradients
from memfit.scripts.ranks import around_making_buckets
from memfit.simulator.device import forget_values, label
from memfit.simulator.internals import local
from memfit.simulator.state import Simulation

# They would name the model, and prefix its parts.
_WRAPPERS = "_FabricModule", "OptimizedModule", "DataParallel", "DistributedDataParallel"


class Models:
    """It holds no module or tensor, since that would keep it on the card."""

    def __init__(self, simulation: Simulation) -> None:
        self.names: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self._recorder = simulation.recorder
        self._roots: weakref.WeakKeyDictionary[Module, bool] = weakref.WeakKeyDictionary()
        self._called_in_pass: weakref.WeakSet[Module] = weakref.WeakSet()
        self._owners: dict[int, str] = {}
        self._summaries: list[ModelSummary] = []
        self._vocabularies: set[int] = set()
        self._pass_start = 0
        self._buckets: set[int] = set()
        self.are_sharded = False

    def install(self) -> None:
        def note_buckets(original: Any, *args: Any, **kwargs: Any) -> Any:
            first = len(self._recorder.allocations)
            result = original(*args, **kwargs)
            self._buckets.update(range(first, len(self._recorder.allocations)))
            return result

        if torch.distributed.is_available():
            around_making_buckets(note_buckets)

    def has_weights(self, module: Module) -> bool:
        return next(module.parameters(), None) is not None

    def is_on_card(self, module: Module) -> bool:
        return module in self._roots or any(map(_runs_on_card, module.parameters()))

    def adopt(self, root: Module) -> None:
        self._called_in_pass.add(root)
        if root in self.names:
            return
        self._roots[root] = False
        self.names[root] = ""
        while type(root).__name__ in _WRAPPERS:
            root = next(root.children())
        for full_name, module in reversed(list(root.named_modules())):
            # The wrappers of peft and of checkpointing say nothing.
            name = full_name.removeprefix("base_model.model").replace("._checkpoint_wrapped_module", "").lstrip(".")
            self.names[module] = name or ("" if list(root.children()) else type(root).__name__)
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                label(tensor, "weights", self.names[module])
                if isinstance(tensor, torch.nn.Parameter):
                    self._owners[id(tensor)] = self.names[module]
                    self.are_sharded |= local(tensor) is not tensor
                    forget_values(local(tensor))
            if isinstance(module, torch.nn.Embedding):
                self._vocabularies.add(module.num_embeddings)
        weights = [(_count(weight), weight.requires_grad) for weight in root.parameters()]
        trained = sum(count for count, is_trained in weights if is_trained)
        architecture = type(root).__name__.removeprefix("FSDP")  # `fully_shard` gives it a class of its own.
        self._summaries.append(ModelSummary(architecture, sum(count for count, _ in weights), trained))

    def owner(self, weight: torch.Tensor) -> str | None:
        return self._owners.get(id(weight))

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return (weight for root in list(self._roots) for weight in root.parameters())

    def was_trained_in_training_mode(self, module: Module) -> bool:
        return self._roots.get(module, False)

    def begin_pass(self) -> None:
        self._pass_start = len(self._recorder.allocations)

    def before_backward(self) -> None:
        """Whatever the forward pass has left is an activation, even if no module made it."""
        for module in self._called_in_pass:
            if module in self._roots:
                self._roots[module] = module.training
        self._called_in_pass.clear()
        recorder = self._recorder
        for index in recorder.card.held_since(self._pass_start) if recorder.card else ():
            if recorder.allocations[index].kind == "temporaries" and recorder.allocations[index].dtype:
                recorder.label(index, "activations")

    def label_gradients(self) -> None:
        for weight in self.parameters():
            if weight.grad is not None and not weight.grad.is_sparse:
                label(weight.grad, "gradients", self.owner(weight))
        for module in list(self.names) if self.are_sharded else ():
            if hasattr(module, "set_requires_gradient_sync"):  # Those that FSDP has yet to reduce.
                for shard, gradient in whole_gradients(module):
                    label(gradient, "gradients", self.owner(shard))

    def summary(self) -> ModelSummary:
        """Of the model with the most trained weights."""
        nothing = ModelSummary("no module", 0, 0)
        return max(self._summaries, key=lambda each: (each.trainable_parameters, each.parameters), default=nothing)

    def labelled(self, trace: Trace) -> Trace:
        def relabel(index: int, allocation: Allocation) -> Allocation:
            if index in self._buckets:
                return allocation._replace(kind="gradients", site=allocation.site._replace(module="(DDP's buckets)"))
            if len(trace.steps) == 1:  # It never got past loading.
                return allocation._replace(kind="weights")
            return allocation._replace(kind="logits") if self._is_logits(allocation) else allocation

        return dataclasses.replace(trace, allocations=tuple(map(relabel, itertools.count(), trace.allocations)))

    def _is_logits(self, allocation: Allocation) -> bool:
        """Rows as wide as the largest embedding is long, made outside the blocks."""
        return (
            len(allocation.shape) > 1
            and allocation.shape[-1] == max(self._vocabularies, default=None)
            and allocation.kind in ("activations", "temporaries")
            and allocation.dtype.startswith(("float", "bfloat"))
            and allocation.site.phase not in ("load", "optimizer")
            and not any(part.isdigit() for part in allocation.site.module.split("."))
        )


def _runs_on_card(weight: Any) -> bool:
    """FSDP may keep a shard on the host between its uses."""
    return weight.is_cuda or (local(weight) is not weight and weight.device_mesh.device_type == "cuda")


def _count(weight: Any) -> int:
    """bitsandbytes packs two weights in a byte, and keeps the true shape beside them."""
    return getattr(getattr(weight, "quant_state", None), "shape", weight.shape).numel()
