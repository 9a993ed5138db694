"""Context parallelism, as in DeepSpeed-Ulysses (Jacobs et al. 2023): each rank has a part of every sequence.

Round attention, an all-to-all gives each rank the whole sequence for some of the heads instead. So the model's own
kernel and mask run unchanged on any device, which PyTorch's ring attention does not, and the ranks have equal work.
"""

import copy
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.models.mesh import not_by_token
from memfit.models.parts import bare_model, find_blocks
from memfit.parallel.internals import unowned
from memfit.parallel.tensor_plan import takes_loss_function
from memfit.savers.forwards import replace_forward
from memfit.tasks.base.batches import IGNORED_LABEL
from memfit.tasks.base.task import task_of

_NAME = "context_parallel"
_NOT_FOR_KERNELS = "position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch"
_OWN_ATTENTION = "some of their blocks do not use transformers' attention functions"
_running: list["SplitSequences"] = []
"""transformers finds attention by a name alone, and on a GPU backward recomputes it in another thread."""


class SplitSequences:
    def __init__(self, model: Any, job: Job, recipe: Recipe, mesh: DeviceMesh) -> None:
        model = bare_model(model)
        self._config, self._kernel = model.config, model.config._attn_implementation
        self._group, self._rank, self._count = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        # With no mask transformers leaves heads grouped, which in fp32 or on an older GPU only the math kernel takes.
        self._ungroups = recipe.attention == "sdpa"
        self._blocks, self._calls = len(find_blocks(model.get_decoder())), 0
        self._positions = torch.empty(0)
        self._examples: list[list[int]] = []
        """For each packed row, the length of each of its examples."""
        if reason := _obstacle(model, job):
            raise self._refusal(reason)
        transformers.AttentionInterface.register(_NAME, lambda *args, **kwargs: _running[-1]._attend(*args, **kwargs))
        transformers.AttentionMaskInterface.register(_NAME, lambda **kwargs: _running[-1]._whole_mask(**kwargs))
        replace_forward(model, _NAME, self._on_own_part)
        for module in model.modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
                replace_forward(module, _NAME, self._rotary_by_length)

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """Hold it through backward too. Outside it, as in generation, each rank runs whole sequences."""
        _running.append(self)
        self._config._attn_implementation = _NAME
        try:
            yield
        finally:
            self._config._attn_implementation = self._kernel
            _running.pop()

    def _refusal(self, reason: str) -> InputError:
        return not_by_token(self._config.model_type, self._count, reason)

    def _on_own_part(self, model: Any, inner: Callable[..., Any], /, *args: Any, **inputs: Any) -> Any:
        """The mean of the ranks' losses is the batch's. Padding is on the right, where no token attends to it."""
        if self not in _running:
            return inner(*args, **inputs)
        ids, packed = inputs["input_ids"], inputs.get("position_ids")
        missing = -ids.shape[1] % self._count
        positions = torch.arange(ids.shape[1], device=ids.device)[None] if packed is None else packed
        self._positions, self._calls = pad(positions, (0, missing)), 0
        self._examples = [] if packed is None else [_lengths(row) for row in self._positions.cpu()]
        targets = pad(inputs["labels"][:, 1:], (0, missing + 1), value=IGNORED_LABEL)
        own = {"input_ids": pad(ids, (0, missing)), "position_ids": self._positions, "shift_labels": targets}
        own = {name: whole.chunk(self._count, dim=1)[self._rank].contiguous() for name, whole in own.items()}
        # Given no mask, transformers would look for packed examples in this part alone.
        own |= {"labels": own["shift_labels"], "attention_mask": torch.ones_like(own["input_ids"])}
        share = (targets != IGNORED_LABEL).sum() / self._count
        output = inner(*args, **inputs | own, num_items_in_batch=share, use_cache=False)
        if self._calls < max(self._blocks, 1):
            raise self._refusal(_OWN_ATTENTION)
        return output

    def _rotary_by_length(self, _: Any, inner: Any, hidden: Tensor, position_ids: Tensor, *args: Any, **kw: Any) -> Any:
        """Its frequencies depend on the last position, which only one rank has."""
        if self not in _running:
            return inner(hidden, position_ids, *args, **kw)
        tables = inner(hidden, self._positions, *args, **kw)
        return tuple(table.chunk(self._count, dim=1)[self._rank].clone() for table in tables)

    def _whole_mask(self, **options: Any) -> Tensor | None:
        """None for plain causal attention, unless it is eager."""
        length = self._positions.shape[1]
        whole = {"batch_size": 1, "q_length": length, "kv_length": length, "attention_mask": None}
        try:
            return ALL_MASK_ATTENTION_FUNCTIONS[self._kernel](**options | whole)
        except IndexError as error:
            raise self._refusal("their mask depends on the tokens") from error

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        """It takes (batch, heads, this rank's tokens, width), and returns (batch, those tokens, heads, width)."""
        self._calls += 1
        options = {name: option for name, option in options.items() if name not in _NOT_FOR_KERNELS}
        sinks = options.pop("s_aux", None)
        if not getattr(module, "is_causal", False):
            raise self._refusal("their attention is not causal")
        has_own_mask = attention_mask is not None and attention_mask.shape[-1] != self._positions.shape[1]
        if has_own_mask or any(map(torch.is_tensor, options.values())):
            raise self._refusal("their attention has a mask or a bias of its own")
        heads, spare = query.shape[1], -query.shape[1] % self._count
        copies = heads // key.shape[1] if spare else self._count // math.gcd(key.shape[1], self._count)
        query = self._to_heads(query, spare)
        key, value = (self._to_heads(_repeated(each, copies), spare) for each in (key, value))
        if self._ungroups:
            key, value = (_repeated(each, query.shape[1] // each.shape[1]) for each in (key, value))
        if sinks is not None:
            options["s_aux"] = pad(sinks, (0, spare)).chunk(self._count)[self._rank]
        attend = self._kernel_for(module, query.shape[1] // key.shape[1], options)
        if self._examples:
            output = _by_example(attend, query, key, value, attention_mask, self._examples)
        else:
            output = attend(query, key, value, attention_mask)[0]
        parts = _AllToAll.apply(output.transpose(0, 1).unflatten(0, (self._count, -1)), self._group)
        output = parts.permute(2, 1, 0, 3, 4).flatten(2, 3)
        return (output[:, :, :heads] if spare else output).contiguous(), None

    def _to_heads(self, tensor: Tensor, spare: int) -> Tensor:
        """`spare` heads of zeros make them divide among the ranks."""
        tensor = pad(tensor, (0, 0, 0, 0, 0, spare)) if spare else tensor
        parts = _AllToAll.apply(tensor.unflatten(1, (self._count, -1)).permute(1, 3, 0, 2, 4), self._group)
        return parts.flatten(0, 1).permute(1, 2, 0, 3)

    def _kernel_for(self, module: Any, group_size: int, options: dict[str, Any]) -> Callable[..., Any]:
        """Kernels read their own name, the grouping of heads and their sinks from the module, so they get a copy."""
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        stand_in = copy.copy(module)
        vars(stand_in).update(num_key_value_groups=group_size, sinks=options.get("s_aux"))
        stand_in.config = copy.copy(getattr(module, "config", self._config))
        stand_in.config._attn_implementation = self._kernel
        return functools.partial(ALL_ATTENTION_FUNCTIONS.get_interface(self._kernel, eager), stand_in, **options)


def _obstacle(model: Any, job: Job) -> str | None:
    modules = list(model.get_decoder().modules())
    if not task_of(job).is_causal:
        return f"it serves causal-lm, and the task is {job.task}"
    if not takes_loss_function(model) or "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "their forward does not take positions and shifted labels"
    if not hasattr(sys.modules[type(model.get_decoder()).__module__], "ALL_ATTENTION_FUNCTIONS"):
        return _OWN_ATTENTION
    if any(isinstance(module, torch.nn.Conv1d) for module in modules):
        return "they have convolutions or state-space layers, which run along the sequence"
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in modules):
        return "they number positions in a way of their own"
    if any(getattr(module, "layerdrop", 0) for module in modules):
        return "LayerDrop would skip different blocks on each rank"
    return None


def _repeated(tensor: Tensor, copies: int) -> Tensor:
    return tensor if copies == 1 else tensor[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2).contiguous()


def _lengths(positions: Tensor) -> list[int]:
    return torch.diff((positions == 0).nonzero()[:, 0], append=torch.tensor([len(positions)])).tolist()


def _by_example(attend: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, rows: list[list[int]]) -> Tensor:
    """One call for each packed example, where a mask to keep them apart would grow with the square of the length."""
    outputs = []
    for lengths, *row in zip(rows, query.split(1), key.split(1), value.split(1), strict=True):
        for length, *example in zip(lengths, *(tensor.split(lengths, dim=2) for tensor in row), strict=True):
            outputs.append(attend(*example, None if mask is None else mask[..., :length, :length])[0])
    return torch.cat(outputs, dim=1).view(len(rows), -1, *outputs[0].shape[2:])


class _AllToAll(torch.autograd.Function):
    """Part i of the first dimension goes to rank i. That is its own inverse."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(unowned(received), unowned(parts), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
