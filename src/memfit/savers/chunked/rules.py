"""The ops that leave logits deferred: those that treat every row alike, and those that only rearrange rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memfit.core.errors import InputError
from memfit.savers.chunked.deferred import DeferredLogits, Record, defer, meta_tensor, rule_for
from memfit.savers.chunked.formula import Formula, Slot, Step, Sweep, log_softmax, some_words, widened
from memfit.savers.devices import autocast_dtype, is_cpu
from memfit.savers.internals import tree_map_only, unobserved

_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "neg", "tanh", "sigmoid", "clamp")
_OPERATORS = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__", "__neg__")
_IN_PLACE = {f"{name}_": name for name in _ARITHMETIC}
_IN_PLACE |= {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__itruediv__": "div", "__idiv__": "div"}
_EVERYTHING = slice(None)

Function = Callable[..., Tensor]


def is_followed(logits: Any) -> bool:
    """A formula cannot say that a step was taken with gradients off."""
    return isinstance(logits, DeferredLogits) and (torch.is_grad_enabled() or not logits.requires_grad)


def formula_of(logits: DeferredLogits) -> Formula:
    assert logits.record.formula is not None
    return logits.record.formula


@rule_for(*_ARITHMETIC, *_OPERATORS)
def arithmetic(function: Function, *args: Any, **kwargs: Any) -> Tensor | None:
    formula = _with_step(function, args, kwargs)
    return defer(_record(function, args, kwargs, formula)) if formula else None


@rule_for(*_IN_PLACE)
def arithmetic_in_place(function: Function, logits: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not is_followed(logits) or logits.record.is_view or logits.record.readers:  # Others would see the write.
        return None
    formula = _with_step(getattr(Tensor, _IN_PLACE[function.__name__]), (logits, *args), kwargs)
    return defer(_record(function, (logits, *args), kwargs, formula, logits.record.meta), logits) if formula else None


@rule_for("log_softmax")
def normalise(function: Function, logits: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    if not is_followed(logits) or dim not in (-1, logits.dim() - 1):
        return None
    dtype = function(_sample(logits).new_zeros(1), 0, *args, **kwargs).dtype  # Autocast has a say in it.
    meta = meta_tensor(logits.shape, dtype)
    return defer(_record(function, (logits, dim, *args), kwargs, formula_of(logits).then(log_softmax), meta))


@rule_for("to", "float", "double", "half", "bfloat16", "type_as")
def convert(function: Function, logits: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """Chunks are computed in fp32 or wider whatever the casts, so these add no step."""
    if not is_followed(logits) or "memory_format" in kwargs:
        return None
    args, kwargs = tree_map_only(Tensor, _sample, (args, kwargs))
    converted = function(sample := _sample(logits), *args, **kwargs)
    if converted is sample:
        return logits
    if not converted.is_floating_point() or converted.device.type != logits.device.type:
        return None
    meta = _on_meta(torch.empty_like, (logits,), {"dtype": converted.dtype})
    call = (function, (logits.record, *args), kwargs)
    return defer(Record(call, meta, converted.device, formula_of(logits), logits.record.watch))


@rule_for("clone")
def clone(function: Function, logits: Any, **kwargs: Any) -> Tensor:
    """DDP clones every output inside an autograd function, where gradients are off."""
    return defer(_record(function, (logits,), kwargs, formula_of(logits) if is_followed(logits) else None))


@rule_for("view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze")
def reshape(function: Function, logits: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not is_followed(logits):
        return None
    meta = _on_meta(function, (logits, *args), kwargs)
    if meta is logits.record.meta:
        return logits
    if meta.shape[-1:] != logits.shape[-1:] or meta.dtype != logits.dtype:
        return None
    return _view(function, (logits, *args), kwargs, formula_of(logits), meta)


@rule_for("transpose")
def transpose(function: Function, logits: Any, dim0: int, dim1: int) -> Tensor | None:
    if not is_followed(logits) or {dim0, dim1} & {-1, logits.dim() - 1}:
        return None
    formula = formula_of(logits)
    rows = formula.row_numbers(logits.shape).unsqueeze(-1).transpose(dim0, dim1)
    return _view(function, (logits, dim0, dim1), {}, dataclasses.replace(formula, rows=rows))


@rule_for("__getitem__")
def index(function: Function, logits: Any, key: Any) -> Tensor | None:
    parts = _spelled_out(key, logits.dim()) if is_followed(logits) else None
    if parts is None or not isinstance(parts[-1], slice):
        return None
    formula, words = formula_of(logits), parts[-1]
    rows = formula.row_numbers(logits.shape)[parts[:-1]]
    formula = dataclasses.replace(formula if words == _EVERYTHING else formula.then(some_words, words), rows=rows)
    meta = None
    if any(isinstance(part, Tensor) for part in parts):  # The meta device cannot count a mask.
        meta = meta_tensor((*rows.shape, len(range(logits.shape[-1])[words])), logits.dtype)
    return _view(function, (logits, key), {}, formula, meta)


@rule_for("register_hook", "retain_grad")
def watch_gradient(function: Any, logits: DeferredLogits, hook: Any = None) -> Any:
    """A chunked loss sends no gradient through the logits. Without one, they are made whole and all is as usual."""
    watch = logits.record.watch
    # FSDP and the module trackers hook every output, only to learn that backward has begun.
    is_pytorchs = (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.")
    if is_pytorchs and (watch.is_strict or watch.losses):
        logits.record.hooks.append(hook)
        return function(logits, hook)
    if watch.losses:
        raise InputError(
            f"{function.__name__} asks for the logits' gradient, which the chunked loss never holds. Leave --loss out."
        )
    return None


def _with_step(function: Function, args: Any, kwargs: dict[str, Any]) -> Formula | None:
    """None unless all deferred operands have the same rows, and each other tensor is the same for every row."""
    deferred = [value for value in (*args, *kwargs.values()) if isinstance(value, DeferredLogits)]
    if not deferred or not all(map(is_followed, deferred)):
        return None
    first, shape = formula_of(deferred[0]), deferred[0].shape
    if any(other.shape != shape or formula_of(other).rows is not first.rows for other in deferred):
        return None
    tensors = {slot: tensor for other in deferred for slot, tensor in formula_of(other).tensors.items()}

    def operand(value: Any) -> Any:
        if isinstance(value, DeferredLogits):
            return formula_of(value).term
        if not isinstance(value, Tensor):
            return value
        flat = value.flatten().to(first.device)
        tensors[slot := Slot()] = flat if torch.is_grad_enabled() else flat.detach()
        return slot

    for value in (*args, *kwargs.values()):
        is_whole = isinstance(value, Tensor) and not isinstance(value, DeferredLogits)
        if is_whole and (value.dim() > len(shape) or value.shape[:-1].numel() != 1 or shape[-1] == 1):
            return None
    step = Step(function, tuple(map(operand, args)), {name: operand(value) for name, value in kwargs.items()})
    return dataclasses.replace(first, term=step, tensors=tensors)


def _spelled_out(key: Any, dims: int) -> tuple[Any, ...] | None:
    """An index with no ellipsis that reaches the last dimension, or None for one of an unusual kind."""
    parts = list(key) if isinstance(key, tuple) else [key]
    used = 0
    for part in parts:
        if isinstance(part, Tensor):
            used += part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
        elif type(part) in (int, slice):
            used += 1
        elif part is not None and part is not Ellipsis:
            return None
    gap = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    return (*parts[:gap], *[_EVERYTHING] * (dims - used), *parts[gap + 1 :]) if used <= dims else None


def _view(function: Function, args: Any, kwargs: Any, formula: Formula, meta: Tensor | None = None) -> Tensor:
    record = _record(function, args, kwargs, formula, meta)
    record.is_view = True
    return defer(record)


def _record(function: Function, args: Any, kwargs: Any, formula: Formula | None, meta: Tensor | None = None) -> Record:
    source = next(value.record for value in (*args, *kwargs.values()) if isinstance(value, DeferredLogits))
    meta = _on_meta(function, args, kwargs) if meta is None else meta
    args, kwargs = tree_map_only(DeferredLogits, lambda logits: logits.record, (args, kwargs))
    return Record((function, args, kwargs), meta, source.device, formula, source.watch)


def _on_meta(function: Function, args: Any, kwargs: Any) -> Tensor:
    def meta(tensor: Tensor) -> Tensor:
        return tensor.record.meta if isinstance(tensor, DeferredLogits) else meta_tensor(tensor.shape, tensor.dtype)

    args, kwargs = tree_map_only(Tensor, meta, (args, kwargs))
    with unobserved():
        return function(*args, **kwargs)


def _sample(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


# JOINED: The ops that turn deferred logits into losses.


@rule_for("cross_entropy", "nll_loss")
def cross_entropy(
    function: Any,
    logits: Any,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """`torch.nn.functional` passes everything after the target by name."""
    if not isinstance(logits, DeferredLogits) or any(value is not None for value in others.values()):
        return None
    if logits.dim() != 2 or target.shape != logits.shape[:1] or target.dtype != torch.int64:
        return None
    formula, sign = (formula_of(logits), 1) if function.__name__ == "cross_entropy" else _before_softmax(logits)
    if formula is None or sign < 0 or reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        return None
    dtype = widened(logits.dtype) if autocast_dtype(logits.device) else logits.dtype
    if not _count_loss(logits):
        return torch.zeros(target.shape if reduction == "none" else (), dtype=dtype, device=logits.device)

    target, chunk_tokens = target.to(formula.device), logits.record.watch.chunk_tokens
    kept = (target != ignore_index).nonzero()[:, 0]
    rows = kept if formula.rows is None else formula.row_numbers(logits.shape)[kept]
    if reduction == "none":
        target_loss, uniform_loss = row_losses(formula, rows, target[kept], chunk_tokens)
        losses = torch.lerp(target_loss, uniform_loss, label_smoothing) if label_smoothing else target_loss
        loss = losses.new_zeros(target.shape).index_copy(0, kept, losses)
    else:
        total = summed_loss(formula, rows, target[kept], label_smoothing, chunk_tokens)
        loss = total / (len(kept) if reduction == "mean" else 1)
    return loss.to(logits.device, dtype)


@rule_for("gather")
def pick(function: Any, input: Any, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor | None:
    """The Trainer's label smoothing gathers one log-probability from each row, and then sums each row."""
    formula, sign = _before_softmax(input)
    if formula is None or dim not in (-1, input.dim() - 1) or index.shape != (*input.shape[:-1], 1):
        return None
    return (_row_losses(input, formula, index) * -sign).view(index.shape).to(input.device, input.dtype)


@rule_for("sum")
def add_up(function: Any, input: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None, **others: Any) -> Any:
    formula, sign = _before_softmax(input)
    if formula is None or others or dim not in (-1, input.dim() - 1):
        return None
    record, shape = input.record, input.shape
    if record.uniform_losses is None or record.uniform_losses.requires_grad != _wants_gradient(input):
        _row_losses(input, formula, torch.zeros(shape[:-1], dtype=torch.int64, device=formula.device))
    uniform, record.uniform_losses = record.uniform_losses, None
    sums = (uniform * (-sign * shape[-1])).view(shape[:-1]).to(input.device, dtype or input.dtype)
    return sums.unsqueeze(-1) if keepdim else sums


def _row_losses(logits: DeferredLogits, formula: Formula, targets: Tensor) -> Tensor:
    """The targets' losses. The uniform ones come from the same pass, and wait on the record."""
    record, rows = logits.record, formula.row_numbers(logits.shape).flatten()
    if _count_loss(logits):
        targets = targets.flatten().to(formula.device, copy=True)
        losses, record.uniform_losses = row_losses(formula, rows, targets, record.watch.chunk_tokens)
    else:
        losses = record.uniform_losses = rows.float()
    return losses


def _before_softmax(log_probabilities: Any) -> tuple[Formula | None, int]:
    """For `log_softmax(logits)`, negated or not: the formula of those logits, and the sign."""
    if not isinstance(log_probabilities, DeferredLogits):
        return None, 0
    formula, sign = formula_of(log_probabilities), 1
    term = formula.term
    if isinstance(term, Step) and term.function in (Tensor.neg, Tensor.__neg__, torch.neg) and term.args:
        term, sign = term.args[0], -1
    if isinstance(term, Step) and term.function is log_softmax:
        return dataclasses.replace(formula, term=term.args[0]), sign
    return None, 0


def _wants_gradient(logits: DeferredLogits) -> bool:
    return torch.is_grad_enabled() and logits.requires_grad


def _count_loss(logits: DeferredLogits) -> bool:
    """Whether to compute it too."""
    watch = logits.record.watch
    watch.losses += 1
    logits.record.check_unchanged()
    return not watch.is_probe


# JOINED: Cross-entropy of a formula's rows, as autograd functions.
#
# A row has two losses: its target's negative log-probability, and the mean of that over all words, which is what label
# smoothing adds. Called `target` and `uniform` here, both come from one softmax.

Share = Tensor | float


def summed_loss(formula: Formula, rows: Tensor, targets: Tensor, smoothing: float, chunk_tokens: int | None) -> Tensor:
    sweep = Sweep(formula.term, tuple(formula.tensors), chunk_tokens)
    tensors = formula.tensors.values()
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    return _SummedLoss.apply(sweep, wanted, smoothing, rows, targets, *tensors)


def row_losses(formula: Formula, rows: Tensor, targets: Tensor, chunk_tokens: int | None) -> tuple[Tensor, Tensor]:
    sweep = Sweep(formula.term, tuple(formula.tensors), chunk_tokens)
    return _RowLosses.apply(sweep, rows, targets, *formula.tensors.values())


class _SummedLoss(torch.autograd.Function):
    """Every row counts the same, so the gradients are known up to one factor while each chunk's logits still exist."""

    @staticmethod
    def forward(
        ctx: Any, sweep: Sweep, wanted: list[bool], smoothing: float, rows: Tensor, targets: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(rows, targets, *tensors)
        ctx.sweep, ctx.wanted, ctx.smoothing, ctx.is_empty = sweep, wanted, smoothing, not len(rows)
        total, ctx.gradients = _sum_and_gradients(sweep, wanted, smoothing, rows, targets, *tensors)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Any, ...]:
        # They are given away, so that a parameter can keep its own without a copy. A second backward starts again.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            _, gradients = _sum_and_gradients(ctx.sweep, ctx.wanted, ctx.smoothing, *ctx.saved_tensors)
        for gradient in gradients:
            if gradient is not None and not ctx.is_empty:  # A mean of no rows has an infinite factor and no gradient.
                gradient.mul_(factor)
        return None, None, None, None, None, *gradients


class _RowLosses(torch.autograd.Function):
    """What each row counts for is unknown until backward, which therefore computes the logits again."""

    @staticmethod
    def forward(ctx: Any, sweep: Sweep, rows: Tensor, targets: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, targets, *tensors)
        ctx.sweep = sweep
        target, uniform = _zeros(rows, tensors), _zeros(rows, tensors)

        def visit(span: slice, logits: Tensor) -> None:
            target[span], uniform[span], _ = _losses(logits, targets[span], with_uniform=True)

        sweep.run(tensors, [False] * len(tensors), rows, visit)
        return target, uniform

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, target_share: Tensor, uniform_share: Tensor) -> tuple[Any, ...]:
        rows, targets, *tensors = ctx.saved_tensors

        def visit(span: slice, logits: Tensor) -> Tensor:
            *_, sums = _losses(logits, targets[span], with_uniform=False)
            return _gradient(logits, sums, targets[span], target_share[span, None], uniform_share[span, None])

        return None, None, None, *ctx.sweep.run(tensors, ctx.needs_input_grad[3:], rows, visit)


def _sum_and_gradients(
    sweep: Sweep, wanted: list[bool], smoothing: float, rows: Tensor, targets: Tensor, *tensors: Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    losses = _zeros(rows, tensors)

    def visit(span: slice, logits: Tensor) -> Tensor | None:
        target, uniform, sums = _losses(logits, targets[span], with_uniform=bool(smoothing))
        losses[span] = torch.lerp(target, uniform, smoothing) if smoothing else target
        return _gradient(logits, sums, targets[span], 1 - smoothing, smoothing) if any(wanted) else None

    gradients = sweep.run(tensors, wanted, rows, visit)
    return losses.sum(), gradients


def _losses(logits: Tensor, targets: Tensor, with_uniform: bool) -> tuple[Tensor, Any, Tensor]:
    """Both losses. The logits are overwritten with probabilities, but for a division by the sums that are returned."""
    logits.sub_(logits.amax(1, keepdim=True))
    picked = logits.gather(1, targets[:, None])[:, 0]
    mean = logits.mean(1) if with_uniform else None
    sums = _exponentiate(logits).sum(1, keepdim=True)
    log_sums = sums[:, 0].log()
    return log_sums - picked, None if mean is None else log_sums - mean, sums


def _exponentiate(logits: Tensor) -> Tensor:
    """In place. The CPU's `exp` is MKL's, which on AMD's processors takes several times as long as PyTorch's `exp2`."""
    return logits.mul_(math.log2(math.e)).exp2_() if is_cpu(logits.device) else logits.exp_()


def _gradient(exponentials: Tensor, sums: Tensor, targets: Tensor, target_share: Share, uniform_share: Share) -> Tensor:
    gradient = exponentials.mul_((target_share + uniform_share) / sums)
    if isinstance(uniform_share, Tensor) or uniform_share:
        gradient.sub_(uniform_share / gradient.shape[1])
    return gradient.scatter_(1, targets[:, None], gradient.gather(1, targets[:, None]) - target_share)


def _zeros(rows: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return rows.new_zeros(len(rows), dtype=torch.float64 if is_double else torch.float32)
