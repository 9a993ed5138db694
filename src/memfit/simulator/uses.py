"""What a script does with an unknown value that it reads, told from its source. A plain number cannot be traced."""

import ast
import functools
import linecache
from collections.abc import Iterator

from memfit.simulator.flow import Flow, called
from memfit.simulator.sites import is_users_own, reading_frame

_SIZED_BY_ALL = "arange empty expand narrow new_empty new_ones new_zeros ones rand randn range repeat reshape"
_SIZED_BY_ALL += " split topk view zeros"
_SIZED_BY_FIRST = "full new_full"


def sizes_something(may_be_index: bool) -> bool:
    """The value, or a number computed from it in the same file, bounds a slice or gives a size."""
    frame = reading_frame()
    return _sizes_something(frame.f_code.co_filename, frame.f_lineno, may_be_index)


def flag_to_go_on(otherwise: bool) -> bool:
    """The answer with which an `assert` or an `if` neither fails nor skips the step, nor a loop ends early or never."""
    frame = reading_frame()
    *outer, statement = _enclosing(frame.f_code.co_filename, frame.f_lineno)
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
    nodes = _enclosing(file, line)
    statement = nodes[-1]
    if not isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.For)):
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
    nodes = ast.walk(tree := _parsed(file))
    return [
        tree,
        *(each for each in nodes if isinstance(each, ast.stmt) and each.lineno <= line <= (each.end_lineno or 0)),
    ]


@functools.cache
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # A notebook's cell, or a file that has changed since.
        return ast.parse("")
