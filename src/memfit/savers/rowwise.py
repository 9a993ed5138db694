"""Find feed-forward blocks, and prove that they treat each token by itself, without weights, data or a device.

A block's code is run on `Rows`, a symbol that allows only what stays within the last dimension. It has no shape and
no values, so code that depends on either, such as a router or a convolution along the sequence, is not proved.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers.pytorch_utils import Conv1D

from memfit.savers import internals
from memfit.savers.forwards import has_foreign_forward

_LINEAR_LAYERS = (torch.nn.Linear, Conv1D)
_KEEPS_ROWS = {"to", "type", "type_as", "float", "contiguous", "clone", "dropout", "softplus", "leaky_relu", "prelu"}
_KEEPS_ROWS |= {"elu", "mish", "hardswish", "relu6", "square", "truediv"}
_REDUCTIONS = {"mean", "sum", "var", "std", "amax", "norm"}


class NotRowwise(Exception):
    """Its text completes a sentence about the module, such as "it indexes the tokens"."""


@dataclass
class Work:
    """What a proved computation holds."""

    matmuls: int = 0
    statistics: int = 0
    """Reductions along a row, each with temporaries that backward keeps. A fused LayerNorm has none."""


class Rows:
    dtype, device, is_cuda = torch.float32, torch.device("cpu"), False

    def __init__(self, work: Work, is_input: bool = False) -> None:
        self._work, self._is_input = work, is_input

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _follow(function.__name__, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(torch.Tensor, name, None)):
            raise NotRowwise(f"it reads a tensor's {name}")
        return functools.partial(_follow, name, self)

    def __getitem__(self, index: Any) -> "Rows":
        if not (isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice)):
            raise NotRowwise("it indexes the tokens")
        return Rows(self._work, self._is_input)

    def __matmul__(self, weight: Any) -> "Rows":
        if not (isinstance(weight, torch.Tensor) and weight.dim() == 2):
            raise NotRowwise("it multiplies by something other than a weight")
        return _matmul(self)

    def __bool__(self) -> bool:
        raise NotRowwise("it branches on values")


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: _follow(name, *args)


for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "lt", "le", "gt", "ge", "eq", "ne"):
    for _spelling, _op in ((f"__{_name}__", _name), (f"__r{_name}__", _name), (f"__i{_name}__", _name + "_")):
        setattr(Rows, _spelling, _operator(_op))


def prove(module: torch.nn.Module, compute: Callable[..., Any], inputs: int = 1) -> Work:
    """`compute(module, *tensors)` must give one tensor, row by row, in training and out of it. Raises NotRowwise."""
    if _is_patched(module):
        raise NotRowwise("it has a patched forward")
    if is_linear(module) and any(any(flags) for _, *flags in fingerprint(module)):
        raise NotRowwise("it has a hook or a patched forward inside it, or an aLoRA adapter")
    for training in (False, True):
        work = Work()
        try:
            with torch.no_grad():
                result = compute(_symbolic(module, training), *(Rows(work, is_input=True) for _ in range(inputs)))
        except NotRowwise:
            raise
        except Exception as error:  # Whatever a symbol cannot stand in for.
            raise NotRowwise(f"its code cannot be followed ({type(error).__name__})") from error
        if not isinstance(result, Rows):
            raise NotRowwise("it returns more than one tensor")
    return work


def is_linear(module: torch.nn.Module) -> bool:
    """A plain or quantized linear layer, or peft's LoRA around one unless it is switched on by position (aLoRA)."""
    if type(module).__module__.startswith("peft.tuners.lora"):
        return not _is_by_position(module) and is_linear(getattr(module, "base_layer", torch.nn.Identity()))
    is_quantized = type(module).__module__.startswith("bitsandbytes") and type(module).__name__ == "Linear4bit"
    return is_quantized or any(type(module).forward is kind.forward for kind in _LINEAR_LAYERS)


def fingerprint(module: torch.nn.Module) -> tuple[Any, ...]:
    """What a proof about the module rests on. It holds names only, so that it copies and pickles."""
    return tuple(
        (
            type(part).__name__,
            part is not module and internals.has_forward_hooks(part),
            _is_patched(part),
            _is_by_position(part),
        )
        for part in module.modules()
    )


def _is_by_position(module: torch.nn.Module) -> bool:
    return any(type(variant).__name__.startswith("ALora") for variant in vars(module).get("lora_variant", {}).values())


def _is_patched(module: torch.nn.Module) -> bool:
    """The proof follows the class's code, and this instance runs other code."""
    return has_foreign_forward(module) and not internals.is_dispatched(module)


def _symbolic(module: torch.nn.Module, training: bool) -> Any:
    """A stand-in that runs no hooks and no weights, and whose changes to itself do not reach the model."""
    children = {name: _symbolic(child, training) for name, child in module.named_children()}
    for name, child in module.named_children():
        parts = list(child.modules()) if is_linear(child) else [child]  # A linear layer's own parts are not followed.
        if any(map(internals.has_forward_hooks, parts)):  # They would see tiles, and may do anything with them.
            vars(children[name])["forward"] = functools.partial(_refuse, f"its {name} has a hook")
        elif any(map(_is_patched, parts)):
            vars(children[name])["forward"] = functools.partial(_refuse, f"its {name} has a patched forward")
        elif _is_by_position(child):
            vars(children[name])["forward"] = functools.partial(_refuse, f"its {name} has an aLoRA adapter")
    stand_in = internals.symbolic_module(module, children)
    vars(stand_in)["training"] = training
    run = _matmul if is_linear(module) else functools.partial(_run_unchanged, stand_in)
    vars(stand_in)["forward"] = run
    return stand_in


def _refuse(reason: str, /, *_: Any, **__: Any) -> NoReturn:
    raise NotRowwise(reason)


def _run_unchanged(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    before = dict(vars(module))
    result = type(module).forward(module, *args, **kwargs)
    if any(name not in before or before[name] is not value for name, value in vars(module).items()):
        raise NotRowwise("it keeps state between calls")
    return result


def _matmul(rows: Rows) -> Rows:
    rows._work.matmuls += 1
    return Rows(rows._work)


def _follow(name: str, /, *args: Any, **kwargs: Any) -> Any:
    operands = internals.tree_leaves((args, kwargs))
    work = next(operand._work for operand in operands if isinstance(operand, Rows))
    name, first = name.removeprefix("__").removesuffix("__"), args[0] if args else None
    if (name.endswith("_") or kwargs.get("inplace")) and (not isinstance(first, Rows) or first._is_input):
        raise NotRowwise("it overwrites a tensor that is not its own")
    if name == "linear" and sum(isinstance(operand, Rows) for operand in operands) == 1 and isinstance(first, Rows):
        return _matmul(first)
    if any(isinstance(operand, torch.Tensor) and operand.dim() > 1 for operand in operands):
        raise NotRowwise(f"it passes a matrix to {name}")
    name = name.removesuffix("_")
    dim = kwargs.get("dim", args[-1] if args else None)
    if name in ("layer_norm", "rms_norm") and (isinstance(args[1], int) or len(args[1]) == 1):
        work.statistics += name == "rms_norm"
    elif name in _REDUCTIONS and kwargs.get("keepdim") and _is_last(dim):
        work.statistics += 1
    elif name in ("chunk", "split") and len(args) + len(kwargs) == 3 and _is_last(dim):
        count = args[1] if name == "chunk" else len(args[1])
        return tuple(Rows(work, getattr(first, "_is_input", False)) for _ in range(count))
    elif not (_is_pointwise(name, args) or (name == "cat" and _is_last(dim))):
        raise NotRowwise(f"it calls {name}")
    may_alias = name in ("to", "type", "type_as", "float", "contiguous", "dropout") and isinstance(first, Rows)
    return Rows(work, may_alias and first._is_input)  # type: ignore[union-attr]


def _is_last(dim: Any) -> bool:
    return list(dim) == [-1] if isinstance(dim, Sequence) else isinstance(dim, int) and dim == -1


def _is_pointwise(name: str, args: tuple[Any, ...]) -> bool:
    if name in ("max", "min", "where"):  # With fewer tensors these are reductions, and a search for indices.
        return len(args) == 3 if name == "where" else len(args) == 2 and isinstance(args[1], (Rows, torch.Tensor))
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _KEEPS_ROWS or any(torch.Tag.pointwise in overload.tags for overload in overloads)


@dataclass(frozen=True)
class Inline:
    """A feed-forward block that is no module of its own, but a few lines of its layer, as in BERT, BART and OPT.

    The lines are recognised in the layer's source. The layer then runs as a stand-in whose earlier steps pass their
    input on untouched, and whose last step does the work of all of them.
    """

    lines: str
    """A pattern for the source. The group `wide` names the variable that holds the wide activations."""
    compute: Callable[..., torch.Tensor]
    """The same lines, as a function of the layer and the last step's arguments."""
    skipped: tuple[str, ...]
    last: str
    inputs: int = 1
    zeroed: tuple[str, ...] = ()

    def steps(self, layer: torch.nn.Module) -> torch.nn.ModuleList:
        steps = (getattr(layer, name) for name in (*self.skipped, self.last))
        return torch.nn.ModuleList(step for step in steps if isinstance(step, torch.nn.Module))

    def stand_ins(self, last: Callable[..., torch.Tensor]) -> dict[str, Any]:
        return dict.fromkeys(self.skipped, _unchanged) | dict.fromkeys(self.zeroed, 0.0) | {self.last: last}


def _unchanged(hidden: torch.Tensor) -> torch.Tensor:
    return hidden


def _bert(layer: Any, hidden: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return layer.output(layer.intermediate(hidden), residual)


def _bart(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    wide = layer.activation_fn(layer.fc1(hidden))
    return layer.fc2(torch.nn.functional.dropout(wide, p=layer.activation_dropout, training=layer.training))


def _in_turn(steps: tuple[str, ...], layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    for step in steps:
        hidden = getattr(layer, step)(hidden)
    return hidden


def _one_step_a_line(first: str, *others: str) -> Inline:
    lines = rf"(?P<wide>\w+) = self\.{first}\(\w+\);" + "".join(
        rf" (?P=wide) = self\.{step}\((?P=wide)\);" for step in others
    )
    return Inline(lines, functools.partial(_in_turn, (first, *others)), (first, *others[:-1]), others[-1])


_INLINES = (
    Inline(
        r"(?P<wide>\w+) = self\.intermediate\(\w+\); \w+ = self\.output\((?P=wide), (?!(?P=wide)\))\w+\);",
        _bert,
        skipped=("intermediate",),
        last="output",
        inputs=2,
    ),
    Inline(
        r"(?P<wide>\w+) = "
        r"(self\.activation_fn\(self\.fc1\(\w+\)\)|self\.fc1\(\w+\); (?P=wide) = self\.activation_fn\((?P=wide)\)); "
        r"(?P=wide) = nn\.functional\.dropout\((?P=wide), p=self\.activation_dropout, training=self\.training\); "
        r"(?P=wide) = self\.fc2\((?P=wide)\);",
        _bart,
        skipped=("fc1", "activation_fn"),
        last="fc2",
        zeroed=("activation_dropout",),
    ),
    _one_step_a_line("fc1", "activation_fn", "fc2"),  # OPT
    _one_step_a_line("ffn", "activation", "ffn_output"),  # ALBERT
    _one_step_a_line("intermediate", "output"),  # BEiT
)


@functools.cache
def find_inline(layer_class: Any) -> Inline | None:
    statements = _statements(layer_class)
    for inline in _INLINES:
        match = re.search(r"(?<=; )" + inline.lines, statements)
        if match is None:
            continue
        elsewhere = statements[: match.start()] + statements[match.end() :]
        private = [rf"self\.{name}" for name in (*inline.skipped, inline.last, *inline.zeroed)]
        if not re.search(rf"; {match['wide']} = [^;]*;$", match[0]):  # The wide activations outlive the lines.
            private.append(match["wide"])
        if not re.search(rf"\b({'|'.join(private)})\b", elsewhere):
            return inline
    return None


def _statements(layer_class: type) -> str:
    """The code of every method but the constructor. Neighbours in one suite are joined by `; ` and nothing else."""
    if layer_class.__module__.startswith("torch."):
        return ""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(layer_class))).body[0]
    except (OSError, TypeError, SyntaxError):
        return ""
    methods = [node for node in definition.body if isinstance(node, ast.FunctionDef) and node.name != "__init__"]
    if not any(method.name == "forward" for method in methods):  # It is inherited, and is not in this source.
        return ""
    text, depth = "", 0
    for line in "\n".join(map(ast.unparse, methods)).splitlines():
        indent = len(line) - len(line.lstrip())
        text += ("; " if indent == depth else "; ; ") + line.strip()
        depth = indent
    return text + ";"
