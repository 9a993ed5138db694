"""Logits as a formula, any rows of which can be computed alone: matrix products, then steps that keep rows apart.

A soft cap is three steps on one product. A head with LoRA is the sum of two products. Terms name their tensors by
slot and hold none, so that an autograd node can keep a term and still release the tensors after backward.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memfit.core.units import ceil_div


class Slot:
    """The place of a tensor in a term."""


@dataclass(frozen=True, eq=False)
class Product:
    """`hidden @ weight.T + bias`, computed in `dtype`."""

    hidden: Slot
    weight: Slot
    bias: Slot | None
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Step:
    """Its arguments are terms, constants, and slots that hold one number or one for each word."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


Term = Product | Step


@dataclass(frozen=True, eq=False)
class Formula:
    term: Term
    tensors: dict[Slot, Tensor]
    device: torch.device
    rows: Tensor | None = None
    """For each row of the logits, which row of the products it is. None is all of them, in order."""

    def then(self, function: Callable[..., Tensor], *constants: Any) -> "Formula":
        return dataclasses.replace(self, term=Step(function, (self.term, *constants)))

    def row_numbers(self, shape: torch.Size) -> Tensor:
        """Shaped like the logits without their last dimension."""
        rows = torch.arange(shape[:-1].numel(), device=self.device) if self.rows is None else self.rows
        return rows.reshape(shape[:-1])


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


def some_words(logits: Tensor, words: slice) -> Tensor:
    return logits[:, words]


def terms_in(term: Term) -> list[Term]:
    """Each once, and after those that it reads."""
    return list(dict.fromkeys(_walk(term)))


def _walk(term: Term) -> Iterator[Term]:
    for argument in (*term.args, *term.kwargs.values()) if isinstance(term, Step) else ():
        if isinstance(argument, Term):
            yield from _walk(argument)
    yield term


# JOINED: The head's matrix product on one chunk of rows, and the two products that give its gradients.

_FP16_CEILING = 2.0**15
_FP16_ROW_SUM = 2.0**10
"""Lifts probabilities down to 6e-8 into fp16's normal range, and leaves 2**5 of the ceiling to the hidden states."""


class ChunkedProduct:
    """Adds to those of `gradients` that exist. They are wider than a 16-bit product, so chunks add no rounding."""

    def __init__(
        self, product: Product, tensors: Mapping[Slot, Tensor], gradients: Mapping[Slot, Tensor], chunk_rows: int
    ) -> None:
        self._dtype = product.dtype
        self._hidden = tensors[product.hidden]
        self._weight = tensors[product.weight].to(product.dtype)
        self._bias = tensors[product.bias].to(product.dtype) if product.bias else None
        self._hidden_gradient = gradients.get(product.hidden)
        self._weight_gradient = gradients.get(product.weight)
        self._bias_gradient = gradients.get(product.bias) if product.bias else None
        self.needs_gradient = any(slot in gradients for slot in (product.hidden, product.weight, product.bias))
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
            self._add_products(narrow, self._chunk, None, None)
        else:
            self._add_products(gradient, self._chunk, None, None)

    def _backward_in_fp16(self, gradient: Tensor) -> None:
        """The scaler's scale is not known yet, and most probabilities are below fp16's range without one.

        So both operands get scales of their own: powers of two, as large as cannot overflow a product. An overflow
        here would not go away when the scaler lowered its scale.
        """
        if self._row_sum_limit is None:
            largest_weight = torch.maximum(self._weight.amax(), -self._weight.amin()).float()
            self._row_sum_limit = (_FP16_CEILING / largest_weight).clamp(max=_FP16_ROW_SUM)
        scale = _power_of_two(self._row_sum_limit / torch.linalg.vector_norm(gradient, 1, dim=1).amax())
        narrow = torch.mul(gradient, scale, out=self._buffer[: len(gradient)])
        chunk = self._chunk.float()
        column_scales = _power_of_two(_FP16_CEILING / _FP16_ROW_SUM / chunk.abs().sum(0))
        self._add_products(narrow, (chunk * column_scales).half(), 1 / scale, 1 / scale / column_scales)

    def _add_products(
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
        # A narrow product cannot be added in place, so it is made in blocks, each no larger than the buffer.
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


# JOINED: Go through a formula's rows a chunk at a time, and carry each chunk's gradient back before making the next.

Visit = Callable[[slice, Tensor], Tensor | None]
"""Given a span of the rows and its logits, which it may overwrite, returns their gradient if one is wanted."""

_FEWEST_ROWS, _MOST_ROWS = 64, 512
_FEWEST_CHUNKS = 4


@dataclass(frozen=True)
class Sweep:
    term: Term
    slots: tuple[Slot, ...]
    chunk_tokens: int | None

    def run(self, tensors: Collection[Tensor], wanted: Collection[bool], rows: Tensor, visit: Visit) -> list[Any]:
        """The gradient of each wanted tensor, in at least fp32, and None for the others."""
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            by_slot = {slot: tensor.detach() for slot, tensor in zip(self.slots, tensors, strict=True)}
            gradients = {
                slot: torch.zeros_like(tensor, dtype=widened(tensor.dtype))
                for (slot, tensor), is_wanted in zip(by_slot.items(), wanted, strict=True)
                if is_wanted
            }
            terms = terms_in(self.term)
            size = self.chunk_tokens or _default_rows(terms, by_slot)
            products = {
                term: ChunkedProduct(term, by_slot, gradients, min(size, len(rows)))
                for term in terms
                if isinstance(term, Product)
            }
            for start in range(0, len(rows), size):
                span = slice(start, start + size)
                _run_chunk(self.term, products, by_slot, gradients, rows, span, visit)
            return [gradients.get(slot) for slot in self.slots]


def _default_rows(terms: list[Term], tensors: Mapping[Slot, Tensor]) -> int:
    """A chunk is half the size of the head's gradient, or a quarter where steps make copies of it.

    Every chunk reads and writes that whole gradient, which is why few rows are slow.
    """
    tokens, width = max(tensors[term.hidden].shape for term in terms if isinstance(term, Product))
    rows = min(max(width // (2 if len(terms) == 1 else 4), _FEWEST_ROWS), _MOST_ROWS)
    return max(1, min(rows, ceil_div(tokens, _FEWEST_CHUNKS)))


def _run_chunk(
    term: Term,
    products: Mapping[Product, ChunkedProduct],
    tensors: Mapping[Slot, Tensor],
    gradients: Mapping[Slot, Tensor],
    rows: Tensor,
    span: slice,
    visit: Visit,
) -> None:
    if isinstance(term, Product):
        gradient = visit(span, products[term].forward(rows[span]))
        if gradient is not None:
            products[term].backward(gradient)
        return

    inputs: dict[Any, Tensor] = {
        key: product.forward(rows[span]).detach().requires_grad_(product.needs_gradient)
        for key, product in products.items()
    }
    for slot in _slots_of_steps(term):
        inputs[slot] = tensors[slot].to(widened(tensors[slot].dtype)).detach().requires_grad_(slot in gradients)
    # The hooks keep a caller's offloading or checkpointing away from this short-lived graph.
    with torch.set_grad_enabled(bool(gradients)), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same):
        logits = _evaluate(term, dict(inputs))
    gradient = visit(span, logits.detach() if _may_overwrite(term) else logits.detach().clone())
    if gradient is None:
        return
    keys = [key for key, tensor in inputs.items() if tensor.requires_grad]
    for key, part in zip(keys, torch.autograd.grad(logits, [inputs[key] for key in keys], gradient), strict=True):
        if isinstance(key, Product):
            products[key].backward(part)
        else:
            gradients[key].add_(part)


def _evaluate(term: Any, known: dict[Any, Tensor]) -> Any:
    """Results are not remembered, so each is freed as soon as the next exists. Steps are cheap to repeat."""
    if isinstance(term, Step):
        kwargs = {name: _evaluate(value, known) for name, value in term.kwargs.items()}
        return term.function(*(_evaluate(value, known) for value in term.args), **kwargs)
    return known[term] if isinstance(term, (Product, Slot)) else term


def _slots_of_steps(term: Term) -> list[Slot]:
    steps = [step for step in terms_in(term) if isinstance(step, Step)]
    return [value for step in steps for value in (*step.args, *step.kwargs.values()) if isinstance(value, Slot)]


def _may_overwrite(last: Step) -> bool:
    """Whether the result is a tensor of its own that backward does not read."""
    return last.function.__name__.strip("_") in ("add", "sub", "mul", "div", "neg")


def _same(tensor: Tensor) -> Tensor:
    return tensor
