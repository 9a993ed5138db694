"""Run feed-forward blocks and norms on a tile of tokens at a time, so that their wide activations never all exist.

Each keeps only its input, and backward recomputes it tile by tile. A module is tiled only when `rowwise` has proved
that it treats every token by itself. The proof is made again whenever adapters, hooks or other parts have changed it.
"""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from memfit.core.errors import InputError
from memfit.core.units import ceil_div
from memfit.models.parts import bare_model
from memfit.savers import internals
from memfit.savers.devices import RandomState, autocast_dtype
from memfit.savers.forwards import Switches, has_foreign_forward, replace_forward, restore_forwards
from memfit.savers.rowwise import NotRowwise, is_product, outline, prove

# JOINED: Feed-forward blocks that are no module of their own, but a few lines of their layer, as in BERT, BART and OPT.
#
# The lines are recognised in the layer's source. The layer then runs as a stand-in whose earlier steps pass their input
# on untouched, and whose last step does the work of all of them.


@dataclass(frozen=True)
class Inline:
    lines: str
    """A pattern for the source. The group `wide` names the variable that holds the wide activations."""
    compute: Callable[..., torch.Tensor]
    """The same lines, as a function of the layer and the last step's arguments."""
    skipped: tuple[str, ...]
    last: str
    inputs: int = 1
    zeroed: tuple[str, ...] = ()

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


def find_inline(layer: torch.nn.Module) -> Inline | None:
    layer_class: Any = type(layer)
    return _find_in_class(layer_class)


@functools.cache
def _find_in_class(layer_class: type) -> Inline | None:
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


NAME = "tiling"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _uncompiled(function: _Function) -> _Function:
    """Dynamo cannot trace the tiles, or a proof."""
    return torch.compiler.disable(function)


@dataclass
class _Proof:
    outline: tuple[Any, ...]
    objection: str | None = None

    @_uncompiled
    def holds(self, module: torch.nn.Module, now: tuple[Any, ...], compute: Callable[..., Any], inputs: int) -> bool:
        """If it no longer does, a call without gradients may run whole, since it keeps nothing for backward."""
        if now != self.outline:
            try:
                prove(module, compute, inputs)
                self.objection = None
            except NotRowwise as reason:
                self.objection = str(reason)
            self.outline = now
        if self.objection and torch.is_grad_enabled():
            raise InputError(
                f"A {type(module).__name__} has changed since it was tiled, and may no longer treat each token by "
                f"itself: {self.objection}. Call memfit.apply(model, tiling=True) again, which leaves it whole, or "
                "memfit.remove(model)."
            )
        return not self.objection


@dataclass(frozen=True)
class _TiledModule:
    tile_tokens: int | None
    inputs: tuple[str, ...]
    is_norm: bool
    proof: _Proof

    @_uncompiled
    def __call__(self, module: torch.nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = [*args, *(kwargs.get(name) for name in self.inputs[len(args) :])]
        # An optional argument, such as a norm's gate, or one that is broadcast, was no part of the proof.
        if len(args) + len(kwargs) != len(self.inputs) or not _have_the_same_rows(tensors):
            return inner(*args, **kwargs)
        if not self.proof.holds(module, outline(module), _call, len(self.inputs)):
            return inner(*args, **kwargs)
        hidden = tensors[0]
        if not self.is_norm or hidden.is_contiguous():
            return run_in_tiles(inner, tensors, module, self.tile_tokens)
        # A norm's result is laid out as its input is, and later views rely on that.
        order = [*sorted(range(hidden.dim() - 1), key=lambda dim: -hidden.stride(dim)), hidden.dim() - 1]
        output = run_in_tiles(inner, [hidden.permute(order)], module, self.tile_tokens)
        return output.permute([order.index(dim) for dim in range(hidden.dim())])


@dataclass(frozen=True)
class _TiledLines:
    tile_tokens: int | None
    inline: Inline
    proof: _Proof

    def __call__(self, layer: torch.nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.proof.holds(layer, outline(_steps(layer, self.inline)), self.inline.compute, self.inline.inputs):
            return inner(*args, **kwargs)
        stand_in = internals.with_children(layer, self.inline.stand_ins(functools.partial(self._tiled, layer)))
        return type(layer).forward(stand_in, *args, **kwargs)

    @_uncompiled
    def _tiled(self, layer: torch.nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
        steps = _steps(layer, self.inline)
        compute = functools.partial(self.inline.compute, layer)
        if len(inputs) == 2 and inputs[0] is inputs[1]:  # One gradient then serves both the input and the residual.
            return run_in_tiles(lambda tile: compute(tile, tile), inputs[:1], steps, self.tile_tokens)
        return run_in_tiles(compute, inputs, steps, self.tile_tokens)


Tiled = tuple[torch.nn.Module, _TiledModule | _TiledLines]


def check(model: Any, tile_tokens: int | None = None) -> None:
    _find(bare_model(model), tile_tokens)


def apply(model: Any, tile_tokens: int | None = None) -> None:
    found = _find(bare_model(model), tile_tokens)
    remove(model)
    for module, replacement in found:
        replace_forward(module, NAME, replacement, innermost=True)


def remove(model: Any) -> None:
    restore_forwards(model, NAME)


def _find(model: torch.nn.Module, tile_tokens: int | None) -> list[Tiled]:
    body = getattr(model, "base_model", model)  # A head is the chunked loss's to tile.
    unproved: list[str] = []
    found = list(_search(body, tile_tokens, unproved))
    if all(isinstance(tiled, _TiledModule) and tiled.is_norm for _, tiled in found):
        example = f" In {unproved[-1]}." if unproved else ""
        raise InputError(
            f"{type(model).__name__} has no feed-forward block that provably treats each token by itself, so it "
            f"cannot be tiled.{example} Leave --tiling out; --checkpointing saves most of the same memory."
        )
    return found + list(_adapters_outside(body, found, tile_tokens))


def _adapters_outside(body: torch.nn.Module, found: list[Tiled], tile_tokens: int | None) -> Iterator[Tiled]:
    """An adapter in fp32, or behind dropout, keeps a copy of its input. Attention's four then outweigh the rest."""
    parts = (_steps(module, tiled.inline) if isinstance(tiled, _TiledLines) else [module] for module, tiled in found)
    inside = {inner for modules in parts for module in modules for inner in module.modules()}
    for module in body.modules():
        if hasattr(module, "lora_A") and is_product(module) and module not in inside:
            with contextlib.suppress(NotRowwise):
                prove(module, _call)
                yield module, _TiledModule(tile_tokens, ("x",), is_norm=False, proof=_Proof(outline(module)))


def _search(module: torch.nn.Module, tile_tokens: int | None, unproved: list[str]) -> Iterator[Tiled]:
    """The largest parts that are proved, so that none lies inside another."""
    if is_product(module) or type(module).__module__.startswith("peft."):
        return
    children, inputs = list(module.children()), _required_arguments(module)
    try:
        work = prove(module, _call, len(inputs))
    except NotRowwise as reason:
        if type(module).__name__.lower().endswith(("mlp", "moe", "moeblock", "ffn", "feedforward")):
            unproved.append(f"{type(module).__name__}, {reason}")
    else:
        if work.products > 1 or (work.statistics and not work.products and len(inputs) == 1):
            yield module, _TiledModule(tile_tokens, inputs, is_norm=not work.products, proof=_Proof(outline(module)))
            return
    if (inline := find_inline(module)) and not has_foreign_forward(module) and _is_proved(module, inline):
        yield module, _TiledLines(tile_tokens, inline, _Proof(outline(_steps(module, inline))))
        children = [child for child in children if child not in _steps(module, inline)]
    for child in children:
        yield from _search(child, tile_tokens, unproved)


def _call(module: torch.nn.Module, *rows: Any) -> Any:
    return module(*rows)


def _required_arguments(module: torch.nn.Module) -> tuple[str, ...]:
    _, *arguments = inspect.signature(type(module).forward).parameters.values()
    return tuple(one.name for one in arguments if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD)


def _have_the_same_rows(values: list[Any]) -> bool:
    return all(torch.is_tensor(value) and value.dim() and value.shape[:-1] == values[0].shape[:-1] for value in values)


def _is_proved(layer: torch.nn.Module, inline: Inline) -> bool:
    try:
        return prove(layer, inline.compute, inline.inputs).products > 1
    except NotRowwise:
        return False


def _steps(layer: torch.nn.Module, inline: Inline) -> torch.nn.ModuleList:
    steps = (getattr(layer, name) for name in (*inline.skipped, inline.last))
    return torch.nn.ModuleList(step for step in steps if isinstance(step, torch.nn.Module))


# JOINED: Run a row-wise computation a tile of tokens at a time, and keep only its inputs for backward.

DEFAULT_TILES = 8
MIN_DEFAULT_TOKENS = 512  # Matrix products on fewer rows leave much of a GPU idle.


@dataclass
class _Tiling:
    compute: Callable[..., torch.Tensor]
    tokens: int
    parameters: list[torch.Tensor]
    switches: Switches
    device: torch.device
    autocast_dtype: torch.dtype | None
    random_state: RandomState

    def spans(self, rows: int) -> Iterator[slice]:
        return (slice(start, start + self.tokens) for start in range(0, rows, self.tokens))

    def run(self, tiles: Sequence[torch.Tensor]) -> torch.Tensor:
        if not torch.amp.is_autocast_available(self.device.type):
            return self.compute(*tiles)
        # A cached cast would have no gradient if made in forward, and would sum the tiles' in 16 bits in backward.
        dtype = self.autocast_dtype
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            return self.compute(*tiles)


def run_in_tiles(
    compute: Callable[..., torch.Tensor],
    inputs: Sequence[torch.Tensor],
    module: torch.nn.Module,
    tile_tokens: int | None,
) -> torch.Tensor:
    """The inputs agree in all but their last dimension. `module` holds all that `compute` uses."""
    leading, device = inputs[0].shape[:-1], inputs[0].device
    rows = leading.numel()
    tile_tokens = tile_tokens or max(ceil_div(rows, DEFAULT_TILES), MIN_DEFAULT_TOKENS)
    if not rows or (rows <= tile_tokens and not torch.is_grad_enabled()):  # As in each step of generation.
        return compute(*inputs)
    tiling = _Tiling(
        compute,
        tile_tokens,
        [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.requires_grad],
        Switches(module.modules() if torch.is_grad_enabled() else ()),
        device,
        autocast_dtype(device),
        RandomState(device),
    )
    flat = [tensor.reshape(rows, -1) for tensor in inputs]
    first, *rest = tiling.spans(rows)
    with torch.no_grad():
        tile = tiling.run([tensor[first] for tensor in flat])
        buffer = tile.new_empty(*leading, tile.shape[-1])
        target = buffer.view(rows, -1).detach()
        target[first] = tile
        del tile
    tiling.random_state.forget_if_unchanged()
    # The inputs are saved before the other tiles run, so a checkpointed block that ends here is spared them.
    output = _Recomputed.apply(tiling, [buffer], *flat, *tiling.parameters)
    with torch.no_grad():
        for span in rest:
            target[span] = tiling.run([tensor[span] for tensor in flat])
    return output


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, output: list[torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        ctx.tiling = tiling
        ctx.save_for_backward(*tensors[: len(tensors) - len(tiling.parameters)])
        return output.pop()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tiling, inputs = ctx.tiling, ctx.saved_tensors
        needed = ctx.needs_input_grad[2:]
        output_grad = output_grad.reshape(-1, output_grad.shape[-1])
        totals: list[torch.Tensor | None] = [None] * len(needed)
        # Detached, or a weight's hooks would run for each tile, and one made from another would count twice.
        weights = {id(weight): weight.detach().requires_grad_() for weight in tiling.parameters}
        with tiling.random_state.replayed(), tiling.switches.restored(weights):
            for span in tiling.spans(len(output_grad)):
                tiles = [t[span].detach().requires_grad_(need) for t, need in zip(inputs, needed, strict=False)]
                for place, grad in _tile_gradients(tiling, tiles, [*weights.values()], output_grad[span]):
                    total = totals[place]
                    if place >= len(inputs):
                        totals[place] = grad if total is None else total.add_(grad)
                    else:
                        totals[place] = total = torch.empty_like(inputs[place]) if total is None else total
                        total[span] = grad
                    del grad
        return None, None, *totals


def _tile_gradients(
    tiling: _Tiling, tiles: list[torch.Tensor], weights: list[torch.Tensor], output_grad: torch.Tensor
) -> list[tuple[int, torch.Tensor]]:
    with torch.enable_grad():
        output = tiling.run(tiles)
    if not output.requires_grad:  # Only parameters that it does not use, such as a disabled adapter's, are trained.
        return []
    sources = {place: tensor for place, tensor in enumerate([*tiles, *weights]) if tensor.requires_grad}
    grads = torch.autograd.grad(output, list(sources.values()), output_grad, allow_unused=True)
    return [(place, grad) for place, grad in zip(sources, grads, strict=True) if grad is not None]
