"""What happens when code reads a value that the simulator does not have. No guess is silent.

A plain number cannot be traced once it has been read, so what a script does with it is told from the script's source.
"""

import ast
import functools
import linecache
import math
from collections.abc import Iterator
from typing import Any

import torch

from memfit.core.forecast import Finding
from memfit.simulator import storage
from memfit.simulator.call import Call
from memfit.simulator.flow import Flow, called
from memfit.simulator.layout import Layout
from memfit.simulator.recorder import is_users_own, reading_frame
from memfit.simulator.state import RuleRegistry
from memfit.simulator.values import Unknown, UnknownToKernel, assumed, filled

RULES = RuleRegistry()
_SMALLEST_VOCABULARY = 1024
# Functions of which every argument is a size, and those of which the first is.
_SIZED_BY_ALL = "arange empty expand narrow new_empty new_ones new_zeros ones rand randn range repeat reshape"
_SIZED_BY_ALL += " split topk view zeros"
_SIZED_BY_FIRST = "full new_full"
_SIMPLE = ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return


def read(tensor: torch.Tensor) -> torch.Tensor | None:
    """A tensor's values on the host, if they are known."""
    try:
        return storage.operand(tensor).read() if storage.is_known(tensor) else None
    except Unknown:
        return None


def _read_or_guess(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """Unknown flags are false (they are mostly checks for NaN) and unknown floats are one.

    An unknown integer is an error, since it is likely to size something. But in a script it is more often
    a count of correct answers, or sampled tokens. There a mask is all true, which selects and counts the most.
    A Triton kernel's integers are nearly always counts and offsets, which pass through files that nobody can follow.
    """
    is_from_kernel = False
    try:
        if storage.is_known(tensor):
            return storage.operand(tensor).read()
    except Unknown as error:
        is_from_kernel = isinstance(error, UnknownToKernel)
    simulation = call.simulation
    counted = storage.storage_of(tensor).upper_bound if storage.is_simulated(tensor) else None
    is_item = call.signature.name != "copy_"
    guess: float
    if tensor.dtype == torch.bool:
        is_mask = tensor.dim() > 0 and not is_item
        guess = simulation.runs_script and _flag_to_continue(otherwise=is_mask or counted is not None)
    elif counted is not None:
        guess = counted
    elif is_from_kernel and not tensor.is_floating_point():
        guess = 0 if tensor.dim() else 1
        text = (
            f"An integer read at {simulation.where()} comes from a Triton kernel whose inputs are unknown or too large "
        )
        text += "to interpret, and may size later tensors. Replace it with its largest value, and estimate again."
        simulation.find(Finding("guessed-size", text, "no-verdict"))
    elif simulation.runs_script:
        guess = 1.0 if tensor.is_floating_point() else 0 if tensor.dim() else 1
        if (is_item or not tensor.is_floating_point()) and _sizes_something(
            *_reading_line(), is_item and isinstance(guess, int)
        ):
            call.guessed_size()
    elif tensor.is_floating_point():
        guess = 1.0
    else:
        raise call.cannot_size("it reads integers that are unknown without real weights and data.")
    simulation.guess(f"A value read at {simulation.where()} depends on the weights, and is taken as {guess}.")
    return torch.full((), guess, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return _read_or_guess(Call(torch.ops.aten.copy_.default, (), {}), tensor)


@RULES.add("_local_scalar_dense")
def item(call: Call, tensor: torch.Tensor) -> Any:
    call.simulation.recorder.synchronize()
    return _read_or_guess(call, tensor).item()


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
    if dim is not None or (scores.dim() == 1 and storage.upper_bound(scores) is not None):
        _spread_evenly(call, scores, dim or 0, 1, out)


@RULES.add("max.dim_max")
def maximum(call: Call, scores: torch.Tensor, dim: int, *_: Any, max_values: torch.Tensor, **__: Any) -> None:
    _spread_evenly(call, scores, dim, 1, max_values)  # That is the schema's name for the indices.


@RULES.add("multinomial")
def sample(call: Call, weights: torch.Tensor, count: int, *_: Any, **__: Any) -> None:
    simulation, picks = call.simulation, call.results()
    if simulation.runs_script and count == 1 and (token := _ordinary_token(weights.shape[-1])):
        assumption = f"The tokens sampled at {simulation.where()} are taken as {token}, so that none ends its row."
        storage.storage_of(picks).content = filled(token, lambda: simulation.assume(assumption))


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
    is_length = is_single and storage.upper_bound(scores) is not None
    first = _ordinary_token(choices) if is_single else 0

    def make() -> torch.Tensor:
        if is_length:
            simulation.assume(f"The index found at {where} depends on the weights, and is taken as the last.")
            return torch.full((layout.size_bytes // 8,), choices - 1, device="cpu")
        simulation.assume(f"The choices made at {where} depend on the weights, and are taken to be spread evenly.")
        picks = simulation.routing.choose(math.prod(picks_shape[:-1]), k, choices, first).view(picks_shape)
        laid_out = torch.empty_strided(layout.shape, layout.stride, dtype=torch.int64, device="cpu")
        return laid_out.copy_(picks.movedim(-1, dim).reshape(layout.shape))

    target.content = assumed(make)


def _reading_line() -> tuple[str, int]:
    frame = reading_frame()
    return frame.f_code.co_filename, frame.f_lineno


def _flag_to_continue(otherwise: bool) -> bool:
    """The answer with which an `assert` or an `if` neither fails nor skips the step, nor a loop ends early or never."""
    *outer, statement = _enclosing(*_reading_line())
    if isinstance(statement, ast.Assert):
        return not any(isinstance(node, ast.Not) for node in ast.walk(statement.test))
    if not isinstance(statement, ast.If):
        return otherwise and not isinstance(statement, ast.While)
    is_negated = isinstance(statement.test, ast.UnaryOp)
    if_true, if_false = (statement.orelse, statement.body) if is_negated else (statement.body, statement.orelse)
    if isinstance(outer[-1], ast.While) or _has(if_true, ast.Raise, ast.Break, ast.Continue):
        return False
    return _has(if_false, ast.Raise, ast.Continue) or (otherwise and not _has(if_false, ast.Break))


def _has(statements: list[ast.stmt], *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in statements)


@functools.cache
def _sizes_something(file: str, line: int, may_be_index: bool) -> bool:
    """The value, or a number computed from it in the same file, bounds a slice or gives a size."""
    nodes = _enclosing(file, line)
    # Semicolons put several statements on a line.
    statement = next((each for each in nodes if isinstance(each, _SIMPLE) and _reads_a_tensor(each)), nodes[-1])
    if not isinstance(statement, (*_SIMPLE, ast.For)):
        return False
    header = statement.iter if isinstance(statement, ast.For) else statement
    if any(map(_reads_a_tensor, _sizes_in(header))):
        return True
    if not _reads_a_tensor(header):  # A tensor can stand for a number there, as in `x[:, :count]`.
        return may_be_index and any(isinstance(node, ast.Name) for size in _sizes_in(header) for node in ast.walk(size))
    # In a library's long files, many unrelated attributes and functions share a name.
    scope = next(each for each in reversed(nodes) if isinstance(each, (ast.Module, ast.FunctionDef)))
    sources = _sources_of_sizes(nodes[0] if is_users_own(file) else scope)
    return any(each.lineno <= line <= (each.end_lineno or 0) and _reads_a_tensor(each) for each in sources)


@functools.cache
def _sources_of_sizes(scope: ast.AST) -> list[ast.expr]:
    return Flow(scope).upstream(_sizes_in(scope))[0]


def _sizes_in(tree: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Slice):
            yield from filter(None, (node.lower, node.upper))
        elif isinstance(node, ast.Call) and called(node) in _SIZED_BY_ALL.split():
            yield from node.args
        elif isinstance(node, ast.Call) and called(node) in _SIZED_BY_FIRST.split():
            yield from node.args[:1]


def _reads_a_tensor(tree: ast.AST) -> bool:
    calls = (called(node) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return not {"item", "tolist", "int", "float", "cpu"}.isdisjoint(calls)


@functools.cache
def _enclosing(file: str, line: int) -> list[ast.AST]:
    """From the module to the innermost statement that holds the line."""
    statements = (each for each in ast.walk(_parsed(file)) if isinstance(each, ast.stmt))
    return [_parsed(file), *(each for each in statements if each.lineno <= line <= (each.end_lineno or 0))]


@functools.cache
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # A notebook's cell, or a file that has changed since.
        return ast.parse("")
