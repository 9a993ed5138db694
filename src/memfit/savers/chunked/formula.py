"""Logits as a formula, any rows of which can be computed alone: matmuls, then steps that keep rows apart.

A soft cap is three steps on one matmul. A head with LoRA is the sum of two matmuls. Terms name their tensors by slot
and hold none, so that an autograd node can keep a term and still release the tensors after backward.

A sweep goes through a formula's rows a chunk at a time, and carries each chunk's gradient back before making the next.
Cross-entropy is such a sweep.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memfit.core.units import ceil_div
from memfit.savers.devices import is_cpu

_Visit = Callable[[slice, Tensor], Tensor | None]
"""Given a span of the rows and its logits, which it may overwrite, returns their gradient if one is wanted."""

_MIN_ROWS, _MAX_ROWS = 64, 512
_MIN_CHUNKS = 4
_FP16_CEILING = 2.0**15
_FP16_ROW_SUM = 2.0**10
"""Lifts probabilities down to 6e-8 into fp16's normal range, and leaves 2**5 of the ceiling to the hidden states."""


class Slot:
    """The place of a tensor in a term."""


@dataclass(frozen=True, eq=False)
class Matmul:
    """`hidden @ weight.T + bias`, computed in `dtype`."""

    hidden: Slot
    weight: Slot
    bias: Slot | None
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Step:
    """Its arguments are terms, constants, and slots that hold one number or one for each column."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


Term = Matmul | Step


@dataclass(frozen=True, eq=False)
class Formula:
    term: Term
    tensors: dict[Slot, Tensor]
    device: torch.device
    rows: Tensor | None = None
    """For each row of the logits, which row of the matmuls it is. None is all of them, in order."""

    def then(self, function: Callable[..., Tensor], *constants: Any) -> "Formula":
        return dataclasses.replace(self, term=Step(function, (self.term, *constants)))

    def sweep(self, chunk_tokens: int | None) -> "Sweep":
        return Sweep(self.term, tuple(self.tensors), chunk_tokens)

    def row_numbers(self, shape: torch.Size) -> Tensor:
        """Shaped like the logits without their last dimension."""
        rows = torch.arange(shape[:-1].numel(), device=self.device) if self.rows is None else self.rows
        return rows.reshape(shape[:-1])


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


def some_columns(logits: Tensor, columns: slice) -> Tensor:
    return logits[:, columns]


def _terms_in(term: Term) -> list[Term]:
    """Each once, and after those that it reads."""
    arguments = (*term.args, *term.kwargs.values()) if isinstance(term, Step) else ()
    read = [inner for argument in arguments if isinstance(argument, Term) for inner in _terms_in(argument)]
    return list(dict.fromkeys([*read, term]))


class _ChunkedMatmul:
    """The head's matmul on one chunk of rows, and the two that give its gradients.

    It adds to those of `gradients` that exist. They are wider than a 16-bit matmul, so chunks add no rounding.
    """

    def __init__(
        self, matmul: Matmul, tensors: Mapping[Slot, Tensor], gradients: Mapping[Slot, Tensor], chunk_rows: int
    ) -> None:
        self._dtype = matmul.dtype
        self._hidden = tensors[matmul.hidden]
        self._weight = tensors[matmul.weight].to(matmul.dtype)
        self._bias = tensors[matmul.bias].to(matmul.dtype) if matmul.bias else None
        self._hidden_gradient = gradients.get(matmul.hidden)
        self._weight_gradient = gradients.get(matmul.weight)
        self._bias_gradient = gradients.get(matmul.bias) if matmul.bias else None
        self.needs_gradient = any(slot in gradients for slot in (matmul.hidden, matmul.weight, matmul.bias))
        # One buffer serves every chunk, and then takes the chunk's gradient if that has to be narrowed.
        self._buffer = self._weight.new_empty(chunk_rows, len(self._weight))
        self._row_sum_limit: Tensor | None = None

    def forward(self, rows: Tensor) -> Tensor:
        self._rows = rows
        self._chunk = self._hidden.index_select(0, rows).to(self._dtype)
        logits = self._buffer[: len(rows)]
        if self._bias is None:
            torch.mm(self._chunk, self._weight.T, out=logits)
        else:
            torch.addmm(self._bias, self._chunk, self._weight.T, out=logits)
        return logits.to(widened(self._dtype))

    def backward(self, gradient: Tensor) -> None:
        if self._bias_gradient is not None:
            self._bias_gradient += gradient.sum(0)
        if self._dtype == torch.float16:
            self._backward_in_fp16(gradient)
        elif self._dtype != gradient.dtype:
            narrow = self._buffer[: len(gradient)].copy_(gradient)
            self._add_matmuls(narrow, self._chunk, None, None)
        else:
            self._add_matmuls(gradient, self._chunk, None, None)

    def _backward_in_fp16(self, gradient: Tensor) -> None:
        """The scaler's scale is not known yet, and most probabilities are below fp16's range without one.

        So both operands get scales of their own: powers of two, as large as cannot overflow a matmul. An overflow
        here would not go away when the scaler lowered its scale.
        """
        if self._row_sum_limit is None:
            largest_weight = torch.maximum(self._weight.amax(), -self._weight.amin()).float()
            self._row_sum_limit = (_FP16_CEILING / largest_weight).clamp(max=_FP16_ROW_SUM)
        scale = _power_of_two(self._row_sum_limit / torch.linalg.vector_norm(gradient, 1, dim=1).amax())
        narrow = torch.mul(gradient, scale, out=self._buffer[: len(gradient)])
        chunk = self._chunk.float()
        column_scales = _power_of_two(_FP16_CEILING / _FP16_ROW_SUM / chunk.abs().sum(0))
        self._add_matmuls(narrow, (chunk * column_scales).half(), 1 / scale, 1 / scale / column_scales)

    def _add_matmuls(
        self, gradient: Tensor, chunk: Tensor, hidden_factor: Tensor | None, weight_factors: Tensor | None
    ) -> None:
        if self._hidden_gradient is not None:
            part = (gradient @ self._weight).to(self._hidden_gradient.dtype)
            self._hidden_gradient.index_add_(0, self._rows, part if hidden_factor is None else part.mul_(hidden_factor))
        if self._weight_gradient is None:
            return
        if self._weight_gradient.dtype == gradient.dtype:
            self._weight_gradient.addmm_(gradient.T, chunk)
            return
        # A narrow matmul cannot be added in place, so it is made in blocks, each no larger than the buffer.
        block = max(1, self._buffer.numel() // chunk.shape[1])
        for total, columns in zip(self._weight_gradient.split(block), gradient.split(block, dim=1), strict=True):
            if weight_factors is None:
                total.add_(columns.T @ chunk)
            else:
                total.addcmul_(columns.T @ chunk, weight_factors)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _power_of_two(limit: Tensor) -> Tensor:
    """The largest that is not above `limit`. An operand of zeros has an infinite limit."""
    return limit.log2().floor().clamp(-60, 60).exp2()


@dataclass(frozen=True)
class Sweep:
    term: Term
    slots: tuple[Slot, ...]
    chunk_tokens: int | None

    def run(self, tensors: Collection[Tensor], wanted: Collection[bool], rows: Tensor, visit: _Visit) -> list[Any]:
        """The gradient of each wanted tensor, in at least fp32, and None for the others."""
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            by_slot = {slot: tensor.detach() for slot, tensor in zip(self.slots, tensors, strict=True)}
            gradients = {
                slot: torch.zeros_like(tensor, dtype=widened(tensor.dtype))
                for (slot, tensor), is_wanted in zip(by_slot.items(), wanted, strict=True)
                if is_wanted
            }
            terms = _terms_in(self.term)
            size = self.chunk_tokens or _default_rows(terms, by_slot)
            matmuls = {
                term: _ChunkedMatmul(term, by_slot, gradients, min(size, len(rows)))
                for term in terms
                if isinstance(term, Matmul)
            }
            for start in range(0, len(rows), size):
                span = slice(start, start + size)
                _run_chunk(self.term, matmuls, by_slot, gradients, rows, span, visit)
            return [gradients.get(slot) for slot in self.slots]


def _default_rows(terms: list[Term], tensors: Mapping[Slot, Tensor]) -> int:
    """A chunk is half the size of the head's gradient, or a quarter where steps make copies of it.

    Every chunk reads and writes that whole gradient, which is why few rows are slow.
    """
    tokens, width = max(tensors[term.hidden].shape for term in terms if isinstance(term, Matmul))
    rows = min(max(width // (2 if len(terms) == 1 else 4), _MIN_ROWS), _MAX_ROWS)
    return max(1, min(rows, ceil_div(tokens, _MIN_CHUNKS)))


def _run_chunk(
    term: Term,
    matmuls: Mapping[Matmul, _ChunkedMatmul],
    tensors: Mapping[Slot, Tensor],
    gradients: Mapping[Slot, Tensor],
    rows: Tensor,
    span: slice,
    visit: _Visit,
) -> None:
    if isinstance(term, Matmul):
        gradient = visit(span, matmuls[term].forward(rows[span]))
        if gradient is not None:
            matmuls[term].backward(gradient)
        return

    inputs: dict[Any, Tensor] = {
        key: matmul.forward(rows[span]).detach().requires_grad_(matmul.needs_gradient)
        for key, matmul in matmuls.items()
    }
    for slot in _slots_of_steps(term):
        inputs[slot] = tensors[slot].to(widened(tensors[slot].dtype)).detach().requires_grad_(slot in gradients)
    # The hooks keep a caller's offloading or checkpointing away from this short-lived graph.
    with torch.set_grad_enabled(bool(gradients)), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        logits = _evaluate(term, dict(inputs))
    gradient = visit(span, logits.detach() if _may_overwrite(term) else logits.detach().clone())
    if gradient is None:
        return
    keys = [key for key, tensor in inputs.items() if tensor.requires_grad]
    for key, part in zip(keys, torch.autograd.grad(logits, [inputs[key] for key in keys], gradient), strict=True):
        if isinstance(key, Matmul):
            matmuls[key].backward(part)
        else:
            gradients[key].add_(part)


def _evaluate(term: Any, known: dict[Any, Tensor]) -> Any:
    """Results are not remembered, so each is freed as soon as the next exists. Steps are cheap to repeat."""
    if isinstance(term, Step):
        kwargs = {name: _evaluate(value, known) for name, value in term.kwargs.items()}
        return term.function(*(_evaluate(value, known) for value in term.args), **kwargs)
    return known[term] if isinstance(term, (Matmul, Slot)) else term


def _slots_of_steps(term: Term) -> list[Slot]:
    steps = [step for step in _terms_in(term) if isinstance(step, Step)]
    return [value for step in steps for value in (*step.args, *step.kwargs.values()) if isinstance(value, Slot)]


def _may_overwrite(last: Step) -> bool:
    """Whether the result is a tensor of its own that backward does not read."""
    return last.function.__name__.strip("_") in ("add", "sub", "mul", "div", "neg")


def summed_loss(formula: Formula, rows: Tensor, targets: Tensor, smoothing: float, chunk_tokens: int | None) -> Tensor:
    tensors = formula.tensors.values()
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    return _SummedLoss.apply(formula.sweep(chunk_tokens), wanted, smoothing, rows, targets, *tensors)


def row_losses(formula: Formula, rows: Tensor, targets: Tensor, chunk_tokens: int | None) -> tuple[Tensor, Tensor]:
    """A row has two losses, `target` and `uniform`, which come from one softmax.

    They are its target's negative log-probability, and its mean over the vocabulary, which label smoothing adds.
    """
    return _RowLosses.apply(formula.sweep(chunk_tokens), rows, targets, *formula.tensors.values())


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


def _gradient(
    exponentials: Tensor, sums: Tensor, targets: Tensor, target_share: Tensor | float, uniform_share: Tensor | float
) -> Tensor:
    gradient = exponentials.mul_((target_share + uniform_share) / sums)
    if isinstance(uniform_share, Tensor) or uniform_share:
        gradient.sub_(uniform_share / gradient.shape[1])
    return gradient.scatter_(1, targets[:, None], gradient.gather(1, targets[:, None]) - target_share)


def _zeros(rows: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return rows.new_zeros(len(rows), dtype=torch.float64 if is_double else torch.float32)
