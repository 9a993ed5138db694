"""What happens when code reads a value that the simulator does not have. No guess is silent."""

from typing import Any

import torch

from memfit.simulator import storage, uses
from memfit.simulator.call import Call
from memfit.simulator.layout import Layout
from memfit.simulator.rules.book import RuleBook
from memfit.simulator.values import Assumed, Filled, Unknown

RULES = RuleBook()
_SMALLEST_VOCABULARY = 1024


def read(tensor: torch.Tensor) -> torch.Tensor | None:
    """A tensor's values on the host, if they are known."""
    try:
        return storage.operand(tensor).read() if storage.is_known(tensor) else None
    except Unknown:
        return None


def read_or_guess(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """Unknown flags are false (they are mostly checks for NaN) and unknown floats are one.

    An unknown integer is an error, since it is likely to size something. But in a script it is more often
    a count of correct answers, or sampled tokens. There a mask is all true, which selects and counts the most.
    """
    value = read(tensor)
    if value is not None:
        return value
    simulation = call.simulation
    counted = storage.storage_of(tensor).most if storage.is_simulated(tensor) else None
    is_item = call.signature.name != "copy_"
    guess: float
    if tensor.dtype == torch.bool:
        is_mask = tensor.dim() > 0 and not is_item
        guess = simulation.runs_script and uses.flag_to_go_on(otherwise=is_mask or counted is not None)
    elif counted is not None:
        guess = counted
    elif simulation.runs_script:
        guess = 1.0 if tensor.is_floating_point() else 0 if tensor.dim() else 1
        if (is_item or not tensor.is_floating_point()) and uses.sizes_something(is_item and isinstance(guess, int)):
            call.guessed_size()
    elif tensor.is_floating_point():
        guess = 1.0
    else:
        raise call.cannot_size("it reads integers that are unknown without real weights and data.")
    simulation.guess(f"A value read at {simulation.where()} depends on the weights, and is taken as {guess}.")
    return torch.full((), guess, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


@RULES.add("_local_scalar_dense")
def item(call: Call, tensor: torch.Tensor) -> Any:
    call.simulation.recorder.synchronize()
    return read_or_guess(call, tensor).item()


@RULES.add("_amp_foreach_non_finite_check_and_unscale_")
def unscale(call: Call, gradients: Any, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    call.simulation.assume("No gradient overflows, so the gradient scaler skips no optimizer step.")
    flag = storage.storage_of(found_inf)
    unchanged = flag.content
    call.results()
    flag.content = unchanged


@RULES.add("topk.values")
def top_k(call: Call, scores: torch.Tensor, k: int, dim: int = -1, *_: Any, indices: torch.Tensor, **__: Any) -> None:
    _spread_evenly(call, scores, dim, k, indices)


@RULES.add("argmax.out")
def argmax(call: Call, scores: torch.Tensor, dim: int | None = None, *_: Any, out: torch.Tensor) -> None:
    if dim is not None or (scores.dim() == 1 and storage.most(scores) is not None):
        _spread_evenly(call, scores, dim or 0, 1, out)


@RULES.add("max.dim_max")
def maximum(call: Call, scores: torch.Tensor, dim: int, *_: Any, max_values: torch.Tensor, **__: Any) -> None:
    _spread_evenly(call, scores, dim, 1, max_values)  # That is the schema's name for the indices.


@RULES.add("multinomial")
def sample(call: Call, weights: torch.Tensor, count: int, *_: Any, **__: Any) -> None:
    simulation, picks = call.simulation, call.results()
    if simulation.runs_script and count == 1 and (token := _ordinary_token(weights.shape[-1])):
        assumption = f"The tokens sampled at {simulation.where()} are taken as {token}, so that none ends its row."
        storage.storage_of(picks).content = Filled(token, lambda: simulation.assume(assumption))


def _ordinary_token(choices: int) -> int:
    """A vocabulary has its end and padding tokens at either end. Fewer choices are classes or experts."""
    return choices // 2 if choices >= _SMALLEST_VOCABULARY else 0


def _spread_evenly(call: Call, scores: torch.Tensor, dim: int, k: int, indices: torch.Tensor) -> None:
    """A router's choices size each expert's work, so give every expert the same number of tokens."""
    call.results()
    target, layout = storage.storage_of(indices), Layout.of(indices)
    if storage.is_known(indices) or not scores.dim() or not layout.covers(target.size_bytes):
        return
    simulation, where, choices = call.simulation, call.simulation.where(), scores.shape[dim]
    picks_shape = (*scores.movedim(dim, -1).shape[:-1], k)
    # The first true place of a mask, such as a row's end token, is a length.
    is_single = simulation.runs_script and call.signature.name != "topk.values"
    is_length = is_single and storage.most(scores) is not None
    first = _ordinary_token(choices) if is_single else 0

    def make() -> torch.Tensor:
        if is_length:
            simulation.assume(f"The place found at {where} depends on the weights, and is taken as the last.")
            return torch.full((layout.size_bytes // 8,), choices - 1, device="cpu")
        simulation.assume(f"The choices made at {where} depend on the weights, and are taken to be spread evenly.")
        picks = torch.arange(first, first + layout.size_bytes // 8, device="cpu").remainder(choices).view(picks_shape)
        laid_out = torch.empty_strided(layout.shape, layout.stride, dtype=torch.int64, device="cpu")
        return laid_out.copy_(picks.movedim(-1, dim).reshape(layout.shape))

    target.content = Assumed(make)
