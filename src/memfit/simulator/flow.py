"""Where a number in a source file comes from: through assignments, attributes, arguments and returned values.

The order of statements is ignored, and attributes or keys of one name are taken for one variable.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

ARITHMETIC = {"abs", "ceil", "clip", "float", "floor", "get", "int", "item", "max", "min", "pow", "round", "sum"}
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Flow:
    def __init__(self, tree: ast.AST) -> None:
        self.nodes = list(ast.walk(tree))
        self.sources: defaultdict[str, list[ast.expr]] = defaultdict(list)
        """What each variable is given."""
        self._parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self._locals = {node: _locals(node) for node in self.nodes if isinstance(node, Function)}
        self._functions: defaultdict[str, list[Function]] = defaultdict(list)
        for function in self._locals:
            owner = self._parents.get(function) if function.name == "__init__" else function
            self._functions[getattr(owner, "name", "")].append(function)
        for node in self.nodes:
            self._note(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """From the innermost outwards."""
        while node in self._parents:
            yield (node := self._parents[node])

    def variable(self, node: ast.AST) -> str:
        """Empty if it is none."""
        match node:
            case ast.Name(id=name):
                scopes = (each for each in self.around(node) if isinstance(each, Function))
                return f"{next((each.lineno for each in scopes if name in self._locals[each]), 0)}.{name}"
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
                return f".{name}"
        return ""

    def upstream(self, roots: Iterable[ast.expr], ends: Collection[str] = ()) -> tuple[list[ast.expr], set[str]]:
        """The expressions and the variables that the roots are computed from, but not what is behind the `ends`."""
        expressions, variables = list(roots), set[str]()
        for expression in expressions:
            for variable in set(self._operands(expression)) - variables:
                variables.add(variable)
                expressions += [] if variable in ends else self.sources.get(variable, [])
        return expressions, variables

    def _operands(self, node: ast.AST) -> Iterator[str]:
        """`len(x)` and `x.shape` say nothing of the values of `x`."""
        parts: Iterable[ast.AST] = ()
        match node:
            case _ if variable := self.variable(node):
                yield variable
            case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=int(place))):
                yield from (f"{called(call)}()", f"{called(call)}()[{place}]")
            case ast.Call() if called(node) in self._functions:
                yield from (f"{called(node)}()", f"{called(node)}()[:]")
            case ast.Call():
                parts = node.args if called(node) in ARITHMETIC else ()
            case _:
                parts = ast.iter_child_nodes(node)
        for part in parts:
            yield from self._operands(part)

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._assign(target, node.value)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                self._assign(node.target, node.value)
            case ast.Return(value=ast.expr() as value):
                owner = next(each for each in self.around(node) if isinstance(each, Function))
                name = owner.name
                self.sources[f".{name}"] += [value] if "property" in map(ast.unparse, owner.decorator_list) else []
                self.sources[f"{name}()[:]" if isinstance(value, ast.Tuple) else f"{name}()"].append(value)
                for place, each in enumerate(value.elts if isinstance(value, ast.Tuple) else ()):
                    self.sources[f"{name}()[{place}]"].append(each)
            case ast.Call():
                for function in self._functions.get(called(node), ()):
                    names = [each.arg for each in function.args.posonlyargs + function.args.args]
                    is_bound = isinstance(self._parents.get(function), ast.ClassDef)
                    keywords = ((each.arg, each.value) for each in node.keywords)
                    for parameter, argument in (*zip(names[is_bound:], node.args, strict=False), *keywords):
                        self.sources[f"{function.lineno}.{parameter}"].append(argument)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            self.sources[self.variable(target)].append(value)
            return
        for place, each in enumerate(target.elts):
            if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
                self._assign(each, value.elts[place])
            elif isinstance(value, ast.Call) and called(value) in self._functions:
                self._assign(each, ast.copy_location(ast.Subscript(value, ast.Constant(place), ast.Load()), value))
            else:
                self._assign(each, value)


def called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _locals(function: Function) -> set[str]:
    nodes = list(ast.walk(function))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return names - {
        name for node in function.body if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
    }
