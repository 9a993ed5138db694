"""Say what each allocation was for: which module made it, and whether it is a weight, a gradient, logits and so on."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module

from memfit.core.forecast import ModelSummary
from memfit.core.patches import replacing, wrapping
from memfit.core.trace import Allocation, Trace
from memfit.core.units import round_up
from memfit.estimation import zero_labels
from memfit.parallel.cuts import cuts_of
from memfit.parallel.internals import whole_gradients
from memfit.simulator.device import forget_values, label
from memfit.simulator.fsdp import own_weights, whole_shapes
from memfit.simulator.internals import local
from memfit.simulator.recorder import Recorder

BUCKETS = "(DDP's buckets)"

# They would name the model, and prefix its parts.
_WRAPPERS = {"_FabricModule", "OptimizedModule", "DeepSpeedEngine"}
_WRAPPERS |= {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel"}


class Labels:
    """It holds no module or tensor, since that would keep it on the GPU."""

    def __init__(self, recorder: Recorder) -> None:
        self.names: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()
        self.models: weakref.WeakSet[Module] = weakref.WeakSet()
        self.is_sharded = False
        self._recorder = recorder
        self._fsdp_units: weakref.WeakSet[Module] = weakref.WeakSet()
        self._owners: dict[int, str] = {}
        self._summaries: list[ModelSummary] = []
        self._vocabulary_sizes: set[int] = set()
        self._weight_shapes: set[tuple[int, ...]] = set()
        self._buckets: list[int] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        """Credit allocations to the modules that make them."""
        zero_labels.install()
        with ExitStack() as hooks:
            hooks.enter_context(wrapping(Module, "__call__", self._call))  # torch.compile would trace global hooks.
            if torch.distributed.is_available():
                # DDP makes its buckets as it is built, and again in the order of the first backward pass.
                ddp, reducer = torch.nn.parallel.DistributedDataParallel, torch.distributed.Reducer
                for owner, name in ((ddp, "_ddp_init_helper"), (reducer, "_rebuild_buckets")):
                    hooks.enter_context(replacing(owner, **{name: self._making_buckets(getattr(owner, name, None))}))
            yield

    def add_model(self, model: Module) -> None:
        """Name its modules and label its weights, unless it is part of one that is known."""
        if model in self.names:
            return
        self.models.add(model)
        self.names[model] = ""
        while type(model).__name__ in _WRAPPERS:
            model = next(model.children())
        for path, module in reversed(list(model.named_modules())):  # So a tied weight gets its first name.
            # The wrappers of peft, FSDP1 and gradient checkpointing say nothing.
            name = f".{path}".replace("._checkpoint_wrapped_module", "").replace("._fsdp_wrapped_module", "")
            name = name.removeprefix(".base_model.model").lstrip(".")
            name = self.names[module] = name or ("" if list(model.children()) else type(model).__name__)
            for weight in own_weights(module):
                self._owners[id(weight)] = name
                self._weight_shapes.update(map(tuple, _shapes(weight, module)))
                self.is_sharded |= local(weight) is not weight
                forget_values(local(weight))
            for tensor in _stored_tensors(module):
                label(tensor, "weights", name)
        size = _vocabulary_size(model)
        self._vocabulary_sizes |= {size, round_up(size, 4), round_up(size, 8)}  # Inductor may pad the head's matmul.
        self._vocabulary_sizes |= {len(each) for each, cut in cuts_of(model).items() if cut.whole_shape[0] == size}
        self._summaries.append(_summary(model))

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return (weight for model in list(self.models) for weight in model.parameters())

    def summary(self) -> ModelSummary:
        """Of the model with the most trained weights."""
        nothing = ModelSummary("no module", 0, 0)
        return max(self._summaries, key=lambda each: (each.trainable_parameters, each.parameters), default=nothing)

    def label_activations(self, first: int) -> None:
        """The tensors that are left of the allocations from `first` on. Scratch space has no dtype."""
        for index in self._recorder.held_since(first):
            allocation = self._recorder.allocations[index]
            if allocation.kind == "temporaries" and allocation.dtype:
                self._recorder.label(index, "activations")

    def label_gradients(self) -> None:
        for weight in self.parameters():
            self._label_gradient(weight, weight.grad)
        for unit in list(self._fsdp_units):
            for shard, unreduced in whole_gradients(unit):
                self._label_gradient(shard, unreduced)
        self._label_buckets()

    def label_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Its weights too, since some may belong to no module."""
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if hasattr(weight, zero_labels.IS_MASTER):
                continue
            owner = self._owners.get(id(weight))
            label(weight, "weights", owner)
            self._label_gradient(weight, weight.grad)
            for tensor in optimizer_state(optimizer, weight):
                label(tensor, "optimizer_state", owner)
        self._label_buckets()

    def finish(self, trace: Trace) -> Trace:
        """Add the labels that take the whole run to tell."""

        def finished(allocation: Allocation) -> Allocation:
            if len(trace.steps) == 1 and allocation.site.module != BUCKETS:  # It never got past loading.
                return allocation._replace(kind="weights")
            return allocation._replace(kind="logits") if self._is_logits(allocation) else allocation

        return dataclasses.replace(trace, allocations=tuple(map(finished, trace.allocations)))

    def _call(self, original: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        """What outlives a model's forward pass, or a recomputation, is an activation."""
        stack, first = self._recorder.sites.modules, len(self._recorder.allocations)
        stack.append(self.names.get(module, stack[-1] if stack else ""))
        if hasattr(type(module), "set_requires_gradient_sync"):  # Importing FSDPModule would take a second.
            self._fsdp_units.add(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            stack.pop()
            if not stack:
                self.label_activations(first)

    def _making_buckets(self, original: Any) -> Callable[..., Any]:
        def make(*args: Any, **kwargs: Any) -> Any:
            first = len(self._recorder.allocations)
            result = original(*args, **kwargs)
            self._buckets += range(first, len(self._recorder.allocations))
            self._label_buckets()
            return result

        return make

    def _label_buckets(self) -> None:
        """Again after each labelling of gradients, which may be views of the buckets."""
        for index in self._buckets:
            self._recorder.label(index, "gradients", BUCKETS)

    def _label_gradient(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not gradient.is_sparse:
            label(gradient, "gradients", self._owners.get(id(weight)))

    def _is_logits(self, allocation: Allocation) -> bool:
        """Logits, their copies and their gradients: rows as wide as the vocabulary, made outside the blocks."""
        return (
            not self._vocabulary_sizes.isdisjoint(allocation.shape[1:][-1:])
            and allocation.shape not in self._weight_shapes  # That is the head's own weight, cast or differentiated.
            and allocation.kind in ("activations", "temporaries")
            and allocation.dtype.startswith(("float", "bfloat"))
            and allocation.site.phase not in ("load", "optimizer")
            and not any(part.isdigit() for part in allocation.site.module.split("."))
        )


def optimizer_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> Iterator[torch.Tensor]:
    return (value for value in optimizer.state.get(weight, {}).values() if isinstance(value, torch.Tensor))


def _stored_tensors(module: Module) -> Iterator[torch.Tensor]:
    """bitsandbytes keeps a weight's scales beside it, as neither parameters nor buffers."""
    yield from module.buffers(recurse=False)
    for weight in own_weights(module):
        yield weight
        if (share := getattr(weight, "ds_tensor", None)) is not None:
            yield share
        for holder in (weight, getattr(module, "state", None)):  # The first forward pass moves int8's row scales.
            if isinstance(row_scales := getattr(holder, "SCB", None), torch.Tensor):
                yield row_scales
        scales = getattr(weight, "quant_state", None) or getattr(module, "quant_state", None)
        while scales is not None:  # Double quantization gives the scales their own.
            yield from (scales.absmax, scales.code)
            scales = getattr(scales, "state2", None)


def _vocabulary_size(model: Module) -> int:
    """From a transformers config if there is one, since a table of positions may be the largest embedding."""
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "get_text_config"):
            return getattr(config.get_text_config(decoder=True), "vocab_size", None) or 0  # type: ignore[union-attr]
    return max((each.num_embeddings for each in model.modules() if isinstance(each, torch.nn.Embedding)), default=0)


def _shapes(weight: torch.Tensor, module: Module) -> list[torch.Size]:
    """ZeRO-3 leaves a weight empty, and keeps its shape beside it."""
    return [weight.ds_shape] if hasattr(weight, "ds_shape") else whole_shapes(weight, module)


def _summary(model: Module) -> ModelSummary:
    counts: dict[torch.Tensor, int] = {
        weight: sum(shape.numel() for shape in _shapes(weight, module))
        for module in model.modules()
        for weight in module.parameters(recurse=False)
    }
    counts |= {weight: cut.whole_shape.numel() for weight, cut in cuts_of(model).items()}
    trained = sum(count for weight, count in counts.items() if weight.requires_grad)
    architecture = type(model).__name__.removeprefix("FSDP")  # `fully_shard` gives it a class of its own.
    return ModelSummary(architecture, sum(counts.values()), trained)
