"""Find in a script's source the sizes that change over a run, and compile them so that they report to `Sizes`."""

import ast
import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from memfit.simulator.flow import ARITHMETIC, Flow, Function, called

SIZES = "__memfit_sizes__"
"""The built-in name through which compiled code reports."""

_SIZED_BY_ALL = re.compile(r"(new_)?(empty|ones|zeros)|arange|expand|randn?|randperm|range|repeat\w*|tile|[rR]esize")
_SIZED_BY_ONE = {"full": 0, "new_full": 0, "randint": -1, "narrow": -1, "interpolate": 1, "pad": 1, "topk": -1}
_SIZE = re.compile(r"(\w*_)?(size|shape|seq_?len|length|resolution|scale_factor|max_len|max_new_tokens)")
_COUNTER = re.compile(r"\d*\.((global|current|train)_)?(step|iter_num|iteration|epoch|batch_idx|completed_steps)")
_COUNTS = re.compile(r"\b(t?range|count)\(")
_DRAW = re.compile(
    r"((np|numpy)\.)?random\.(?!seed|shuffle)\w+|(.*\.)?(rng\.\w+|rand|randint|randrange|choice|uniform)"
)
_PURE = re.compile(
    r"math\.\w+|(np|numpy)\.\w+|(.*\.)?(bisect\w*|items|keys|values)|len|range|list|sorted|reversed|zip|bool"
)
_PLAIN = ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load
_Loop = ast.For | ast.While


class SizeReporting(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, file_name: str, trains: Callable[[_Loop], bool], in_loops: set[str]) -> None:
        """`in_loops` names the functions that training loops call."""
        self._flow = flow = Flow(tree)
        self._file_name = file_name
        self._loops: set[ast.AST] = {node for node in flow.nodes if isinstance(node, _Loop) and trains(node)}
        self._counters, self._settings = self._find_counters()
        roots = [size for node in flow.nodes for size in _sizes_in(node)]
        for variable, values in flow.sources.items():  # The tensor may be made in another file.
            roots += values if _SIZE.fullmatch(variable.partition(".")[2]) and variable not in self._counters else []
        expressions, self._variables = flow.upstream(roots, ends=self._counters)
        self._changing = {part for each in expressions for part in self._changing_parts(each)}
        chosen = (each for each in expressions if not any(map(is_remainder, ast.walk(each))))
        tests = {each.test for expression in chosen for each in self._blocks(expression) if isinstance(each, ast.If)}
        self._changing |= {test for test in tests if self._is_beyond_branches(test)}
        self._updates = {node: target for node in flow.nodes if (target := self._updated(node))}
        self._picks = {node: items for node in flow.nodes if (items := self._picked_from(node, in_loops))}
        self._reads: set[ast.AST] = set()

    def visit(self, node: ast.AST) -> Any:
        if self._reads or (items := self._picks.get(node)) is None:
            return self._follow(node)
        is_many = called(node) != "choice" if isinstance(node, ast.Call) else isinstance(vars(node)["slice"], ast.Slice)
        place = self._place(items)
        return report(f"{SIZES}.pick", node, place, copy.deepcopy(items), self._follow(node), is_many)

    def _follow(self, node: ast.AST) -> Any:
        if node in self._reads:
            return report(f"{SIZES}.read", node, self._flow.variable(node), node)
        if node in self._changing and not self._reads:
            draws = any(map(_is_draw, ast.walk(node)))
            settings: list[ast.expr] = [ast.Name(each.id, ast.Load()) for each in self._settings_in(node)]
            self._reads = set(self._counters_in(node))
            body: Any = self.visit(node) if self._reads else node
            self._reads = set()
            compute = ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)
            return report(f"{SIZES}.follow", node, self._place(node), compute, draws, *settings)
        if target := self._updates.get(node):
            name, value = self._flow.variable(target), copy.copy(target)
            vars(value)["ctx"] = ast.Load()
            variable = name, name in self._counters
            before = ast.Expr(report(f"{SIZES}.before_update", node, value))
            after = ast.Expr(report(f"{SIZES}.after_update", node, self._place(node), *variable, value))
            return [ast.copy_location(before, node), self.generic_visit(node), ast.copy_location(after, node)]
        return self.generic_visit(node)

    def _find_counters(self) -> tuple[set[str], set[str]]:
        """And the variables that a loop takes from a list. Whether one really counts steps shows as it runs."""
        flow, settings = self._flow, set[str]()
        counters = {variable for node in flow.nodes if _COUNTER.fullmatch(variable := flow.variable(node))}
        for node in flow.nodes:
            if isinstance(node, ast.For):
                names = [flow.variable(each) for each in ast.walk(node.target) if isinstance(each, ast.Name)]
                is_numbered = "enumerate(" in (items := ast.unparse(node.iter))
                if (is_numbered or _COUNTS.search(items)) and node in self._loops:
                    counters.update(names[:1])
                settings.update(names)
            elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and self._runs_each_turn(node):
                counters.add(flow.variable(node.target))
        counters.discard("")
        while copies := {
            variable
            for variable, values in flow.sources.items()
            if values and variable not in counters and variable and "(" not in variable
            if all(flow.variable(_without_offset(value)) in counters for value in values)
            if not _SIZE.fullmatch(variable.partition(".")[2])
        }:
            counters |= copies
        return counters, settings - counters

    def _blocks(self, node: ast.AST) -> Iterator[ast.AST]:
        """Those around it within its function, from the innermost outwards."""
        for each in self._flow.around(node):
            if isinstance(each, Function):
                return
            if isinstance(each, ast.If | ast.ExceptHandler | _Loop):
                yield each

    def _runs_each_turn(self, statement: ast.Assign | ast.AugAssign) -> bool:
        """Of a training loop, or of a hook. What happens under an `if` is for `Branches`."""
        target = statement.target if isinstance(statement, ast.AugAssign) else statement.targets[0]
        if (block := next(self._blocks(statement), None)) is None:
            return self._flow.variable(target).startswith((".", "0."))
        return block in self._loops

    def _updated(self, node: ast.AST) -> ast.expr | None:
        """The target of `length *= 2`, or of `length = min(2 * length, limit)`."""
        if not isinstance(node, ast.Assign | ast.AugAssign):
            return None
        target = node.target if isinstance(node, ast.AugAssign) else node.targets[0]
        if self._flow.variable(target) not in self._variables or not self._is_pure(target):
            return None
        reads_itself = isinstance(node, ast.AugAssign) or (
            self._is_pure(node.value)
            and not any(isinstance(each, ast.IfExp | ast.BoolOp) for each in ast.walk(node.value))
            and ast.unparse(target) in map(ast.unparse, ast.walk(node.value))
        )
        return target if reads_itself and self._runs_each_turn(node) else None

    def _picked_from(self, node: ast.AST, in_loops: set[str]) -> ast.expr | None:
        """The `examples` of `examples[index]` or `random.sample(examples, 8)`, where a loop makes its own batches."""
        match node:
            case ast.Subscript(value=items, slice=index, ctx=ast.Load()) if "Name(" in ast.dump(index):
                pass
            case ast.Call(args=[items, *_]) if called(node) in ("choice", "choices", "sample"):
                pass
            case _:
                return None
        is_plain = all(isinstance(each, _PLAIN) for each in ast.walk(items))
        around = list(self._flow.around(node))
        function = next((each.name for each in around if isinstance(each, Function)), "")
        hints = (getattr(each, field, None) for each in around for field in ("annotation", "returns"))
        is_plain &= {node, *around}.isdisjoint(hints)
        is_in_loop = function in in_loops or not self._loops.isdisjoint(around)
        return items if is_plain and is_in_loop and self._is_pure(items) else None

    def _changing_parts(self, node: ast.AST) -> Iterator[ast.AST]:
        """The largest that can be computed again with no effect on the script."""
        is_whole = isinstance(node, ast.expr) and not isinstance(node, ast.Tuple | ast.List | ast.Starred | ast.Slice)
        if isinstance(node, ast.IfExp):
            yield from [node.test] * self._is_beyond_branches(node.test)
            yield from (*self._changing_parts(node.body), *self._changing_parts(node.orelse))
        elif is_whole and self._is_pure(node):
            yield from [node] * (any(self._counters_in(node)) or any(map(_is_draw, ast.walk(node))))
        elif not isinstance(node, ast.Call | ast.Lambda) or (isinstance(node, ast.Call) and called(node) in ARITHMETIC):
            for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
                yield from self._changing_parts(child) if _is_read(child) else ()

    def _is_beyond_branches(self, test: ast.expr) -> bool:
        """`Branches` follows one threshold at each place, and only of a counter that it sees go up."""
        nodes = list(ast.walk(test))
        has_table = any(isinstance(each, ast.In | ast.NotIn | ast.Subscript | ast.Div | ast.FloorDiv) for each in nodes)
        is_chain = any(len(each.ops) > 1 for each in nodes if isinstance(each, ast.Compare))
        is_hard = has_table or is_chain or any(self._settings_in(test)) or "current_epoch" in ast.unparse(test)
        is_schedule = is_hard and any(self._counters_in(test)) and not any(map(is_remainder, nodes))
        return self._is_pure(test) and (is_schedule or any(map(_is_draw, nodes)))

    def _is_pure(self, node: ast.AST) -> bool:
        scope = next((each for each in self._flow.around(node) if isinstance(each, Function | ast.ClassDef)), None)
        return not isinstance(scope, ast.ClassDef) and all(
            _is_pure_call(each) or (_is_draw(each) and not _makes_examples(scope))
            for each in ast.walk(node)
            if isinstance(each, ast.Call | ast.NamedExpr | ast.Await) or yields(each)
        )

    def _counters_in(self, node: ast.AST) -> Iterator[ast.AST]:
        return (each for each in _free(node) if self._flow.variable(each) in self._counters)

    def _settings_in(self, node: ast.AST) -> Iterator[ast.Name]:
        looped = (each.target for each in self._blocks(node) if isinstance(each, ast.For))
        bound = self._settings & {self._flow.variable(each) for target in looped for each in ast.walk(target)}
        return (each for each in _free(node) if isinstance(each, ast.Name) and self._flow.variable(each) in bound)

    def _place(self, node: Any) -> tuple[str, int, int]:
        return self._file_name, node.lineno, node.end_col_offset


def report(method: str, place: ast.AST, *arguments: Any) -> ast.Call:
    """A call of `owner.method`, at the place of a node. Arguments that are not nodes are constants."""
    owner, _, name = method.partition(".")
    values = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.copy_location(ast.Call(ast.Attribute(ast.Name(owner, ast.Load()), name, ast.Load()), values, []), place)


def _sizes_in(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Slice(lower=ast.expr() as lower, upper=ast.expr() as upper):
            # `data[start : start + length]` is as long wherever it starts.
            starts = {ast.dump(each) for each in _terms(lower) if not isinstance(each, ast.Constant)}
            ends = {ast.dump(each): each for each in _terms(upper)}
            return [each for text, each in ends.items() if text not in starts] if starts <= set(ends) else []
        case ast.Slice():
            return [each for each in (node.lower, node.upper) if each]
        case ast.BinOp(left=ast.List(), op=ast.Mult()):
            return [node.right]
        case ast.Call():
            sizes = [each.value for each in node.keywords if _SIZE.fullmatch(each.arg or "")]
            if _SIZED_BY_ALL.fullmatch(name := called(node)):
                return sizes + node.args if "range" not in name or len(node.args) == 1 else sizes
            one = node.args[_SIZED_BY_ONE[name] :][:1] if name in _SIZED_BY_ONE else []
            return sizes + [each for each in one if name != "randint" or isinstance(each, ast.Tuple | ast.List)]
    return []


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*_terms(node.left), *_terms(node.right)]
    return [node]


def _without_offset(node: ast.expr) -> ast.expr:
    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub(), right=ast.Constant()):
            return node.left
    return node


def _free(node: ast.AST) -> list[ast.AST]:
    """All of its parts but the variables of its own comprehensions."""
    nodes = list(ast.walk(node))
    own = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return [each for each in nodes if getattr(each, "id", None) not in own]


def _is_pure_call(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    is_search = called(node) == "next" and any(isinstance(each, ast.GeneratorExp) for each in node.args)
    return is_search or called(node) in ARITHMETIC or bool(_PURE.fullmatch(ast.unparse(node.func)))


def _is_draw(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_DRAW.fullmatch(ast.unparse(node.func)))


def _makes_examples(scope: Function | None) -> bool:
    """The search for the longest batch covers what it draws."""
    return scope is not None and (scope.name == "__getitem__" or any(map(yields, ast.walk(scope))))


def _is_read(node: ast.AST) -> bool:
    return not isinstance(getattr(node, "ctx", None), ast.Store)


def is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.Mod)


def yields(node: ast.AST) -> bool:
    return isinstance(node, ast.Yield | ast.YieldFrom)
