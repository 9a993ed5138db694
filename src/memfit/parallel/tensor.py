"""Tensor parallelism (Shoeybi et al. 2019): each rank holds some columns of one matmul, and some rows of the next.

DTensor moves the activations from one layout to another, and so derives the collectives of backward. A weight's slice
is a plain parameter, as in transformers' own path for quantized layers. So DDP, FSDP2, the optimizer and the savers see
an ordinary, narrower model.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from memfit.core.job import Job
from memfit.models.parts import bare_model
from memfit.parallel.cuts import Cut, note_cut, span_of
from memfit.parallel.tensor_plan import DIM_OF_STYLE, TensorPlan, takes_loss_function
from memfit.savers.forwards import replace_forward
from memfit.simulator import state
from memfit.simulator.device import unrecorded
from memfit.tasks.base.batches import IGNORED_LABEL
from memfit.tasks.base.task import task_of

_NAME = "tensor_parallel"
_Forward = Callable[..., Tensor]


def split_matmuls(model: Any, plan: TensorPlan, job: Job, mesh: DeviceMesh) -> None:
    """Before the model goes to its device, which then never holds it whole."""
    bare = bare_model(model)
    has_own_loss = task_of(job).is_causal and takes_loss_function(bare)
    head = set(bare.get_output_embeddings().modules()) if has_own_loss else set()
    sizes = {module: module.weight.shape[DIM_OF_STYLE[s]] for module, s in plan.styles.items() if s in DIM_OF_STYLE}
    _keep_own_slices(model, plan, mesh)
    for module, style in plan.styles.items():
        if module in sizes:
            forward = _logits if module in head and style == "colwise_gather_output" else _FORWARDS[style]
            replace_forward(module, _NAME, functools.partial(forward, mesh, sizes[module]), innermost=True)
        elif style == "mla_kv_a_proj":
            width = bare.config.get_text_config().qk_rope_head_dim
            replace_forward(module, _NAME, functools.partial(_shared_rotary_key, mesh, width))
    if any(plan.styles.get(module) == "colwise_gather_output" for module in head):
        bare.loss_function = functools.partial(_loss, mesh)
        replace_forward(bare, _NAME, functools.partial(_with_logits_if_read, mesh, bool(job.eval_examples)))


def _keep_own_slices(model: Any, plan: TensorPlan, mesh: DeviceMesh) -> None:
    shapes: dict[Tensor, torch.Size] = {}
    for path, dim in plan.dims(model).items():
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        weight = getattr(module, name)
        own = _own_span(mesh, shapes.setdefault(weight, weight.shape)[dim])
        if weight.shape == shapes[weight]:  # A tied weight comes twice.
            with unrecorded() if state.running else nullcontext():
                weight.data = weight.data.narrow(dim, own.start, own.stop - own.start).clone()
        note_cut(module, name, Cut(dim, shapes[weight]))
        if getattr(module, "padding_idx", None) is not None:
            module.padding_idx = module.padding_idx - own.start if own.start <= module.padding_idx < own.stop else None


def _own_span(mesh: DeviceMesh, size: int) -> slice:
    return span_of(mesh.get_local_rank(), mesh.size(), size)


def _redistributed(tensor: Tensor, mesh: DeviceMesh, source: Placement, target: Placement) -> Tensor:
    return DTensor.from_local(tensor, mesh, [source]).redistribute(mesh, [target]).to_local()


def _for_every_slice(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Each rank uses it for its own slice, so backward sums their gradients."""
    return DTensor.from_local(tensor, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def _as_columns(tensor: Tensor, mesh: DeviceMesh, size: int) -> DTensor:
    whole = torch.empty(*tensor.shape[:-1], size, device="meta")  # The last rank may have fewer.
    return DTensor.from_local(tensor, mesh, [Shard(-1)], shape=whole.shape, stride=whole.stride())


def _own_columns(tensor: DTensor) -> Tensor:
    return tensor.redistribute(placements=[Shard(-1)]).to_local()


def _colwise(mesh: DeviceMesh, size: int, linear: Any, inner: _Forward, hidden: Tensor) -> Tensor:
    return inner(_for_every_slice(hidden, mesh))


def _logits(mesh: DeviceMesh, size: int, linear: Any, inner: _Forward, hidden: Tensor) -> DTensor:
    """As a DTensor, so that whatever the model does to them before its loss is right."""
    return _as_columns(inner(_for_every_slice(hidden, mesh)), mesh, size)


def _colwise_gather_output(mesh: DeviceMesh, size: int, linear: Any, inner: _Forward, hidden: Tensor) -> Tensor:
    return _logits(mesh, size, linear, inner, hidden).full_tensor()


def _rowwise(mesh: DeviceMesh, size: int, linear: Any, inner: _Forward, hidden: Tensor) -> Tensor:
    total = _redistributed(torch.nn.functional.linear(hidden, linear.weight), mesh, Partial(), Replicate())
    return total if linear.bias is None else total + linear.bias.to(total.dtype)


def _rowwise_split_input(mesh: DeviceMesh, size: int, linear: Any, inner: _Forward, hidden: Tensor) -> Tensor:
    return _rowwise(mesh, size, linear, inner, _redistributed(hidden, mesh, Replicate(), Shard(-1)))


def _embedding_rowwise(mesh: DeviceMesh, size: int, embedding: Any, inner: _Forward, ids: Tensor) -> Tensor:
    places, is_foreign = _places(ids, _own_span(mesh, size))
    return _redistributed(inner(places).masked_fill(is_foreign[..., None], 0), mesh, Partial(), Replicate())


_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "colwise": _colwise,
    "colwise_gather_output": _colwise_gather_output,
    "rowwise": _rowwise,
    "rowwise_split_input": _rowwise_split_input,
    "embedding_rowwise": _embedding_rowwise,
}


def _shared_rotary_key(mesh: DeviceMesh, width: int, linear: Any, inner: _Forward, hidden: Tensor) -> Tensor:
    """In DeepSeek's attention, the last features go straight to every head."""
    output = inner(hidden)
    return torch.cat([output[..., :-width], _for_every_slice(output[..., -width:], mesh)], dim=-1)


def _places(ids: Tensor, own: slice) -> tuple[Tensor, Tensor]:
    """Where each token is in this rank's slice of the vocabulary, and whether it is not there at all."""
    is_foreign = (ids < own.start) | (ids >= own.stop)
    return (ids - own.start).masked_fill(is_foreign, 0), is_foreign


def _with_logits_if_read(mesh: DeviceMesh, keeps_logits: bool, model: Any, inner: Any, /, *args: Any, **kw: Any) -> Any:
    """Generation reads them, and so does an evaluation that keeps them for its metrics."""
    output = inner(*args, **kw)
    if kw.get("labels") is None or (keeps_logits and not model.training):
        # On our own mesh: DTensor's cache may have given them an equal one, whose groups ended with an earlier job.
        output.logits = _as_columns(_own_columns(output.logits), mesh, output.logits.shape[-1]).full_tensor()
    return output


def _loss(
    mesh: DeviceMesh,
    logits: DTensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | None = None,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """In place of transformers' `ForCausalLMLoss`."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
    targets, own = shift_labels.flatten(), _own_span(mesh, logits.shape[-1])
    losses = _CrossEntropy.apply(_own_columns(logits).flatten(0, -2), *_places(targets, own), mesh.get_group())
    is_scored = targets != IGNORED_LABEL
    return (losses * is_scored).sum() / (is_scored.sum() if num_items_in_batch is None else num_items_in_batch)


class _CrossEntropy(torch.autograd.Function):
    """Each row's loss, in one fp32 copy of this rank's columns. PyTorch's `loss_parallel` makes several."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, places: Tensor, is_foreign: Tensor, group: Any) -> Tensor:
        shifted = logits.to(torch.float32, copy=True)
        largest = shifted.amax(1, keepdim=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        picked = shifted.sub_(largest).gather(1, places[:, None])[:, 0].masked_fill(is_foreign, 0)
        totals = torch.stack([picked, shifted.exp_().sum(1)])
        dist.all_reduce(totals, group=group)
        # The gradient is the softmax, less 1 at the target.
        gradient = shifted.div_(totals[1, :, None]).scatter_add_(1, places[:, None], is_foreign[:, None].float() - 1)
        ctx.save_for_backward(gradient)
        return totals[1].log() - totals[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0].mul_(factors[:, None]), None, None, None
