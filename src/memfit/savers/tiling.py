"""Run feed-forward blocks and norms on a tile of tokens at a time, so that their wide activations never all exist.

Each keeps only its input, and backward recomputes it tile by tile. A module is tiled only when `rowwise` has proved
that it treats every token by itself. The proof is made again whenever adapters, hooks or other parts have changed it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from memfit.core.errors import InputError
from memfit.core.units import ceil_div
from memfit.models.parts import bare_model
from memfit.savers import internals
from memfit.savers.devices import autocast_dtype
from memfit.savers.forwards import has_foreign_forward, replace_forward, restore_forwards
from memfit.savers.recompute import ModuleSettings, RandomState
from memfit.savers.rowwise import Inline, NotRowwise, find_inline, fingerprint, is_linear, prove

_NAME = "tiling"
_DEFAULT_TILES = 8
_MIN_DEFAULT_TOKENS = 512  # Matmuls on fewer rows leave much of a GPU idle.
_Function = TypeVar("_Function", bound=Callable[..., Any])


def check(model: Any, tile_tokens: int | None = None) -> None:
    _find(bare_model(model), tile_tokens)


def apply(model: Any, tile_tokens: int | None = None) -> None:
    found = _find(bare_model(model), tile_tokens)
    remove(model)
    for module, replacement in found:
        replace_forward(module, _NAME, replacement, innermost=True)


def remove(model: Any) -> None:
    restore_forwards(model, _NAME)


def _uncompiled(function: _Function) -> _Function:
    """Dynamo cannot trace the tiles, or a proof."""
    return torch.compiler.disable(function)


@dataclass
class _Proof:
    fingerprint: tuple[Any, ...]
    failure: str | None = None

    @_uncompiled
    def holds(self, module: torch.nn.Module, now: tuple[Any, ...], compute: Callable[..., Any], inputs: int) -> bool:
        """If it no longer does, a call without gradients may run whole, since it keeps nothing for backward."""
        if now != self.fingerprint:
            try:
                prove(module, compute, inputs)
                self.failure = None
            except NotRowwise as reason:
                self.failure = str(reason)
            self.fingerprint = now
        if self.failure and torch.is_grad_enabled():
            raise InputError(
                f"A {type(module).__name__} has changed since it was tiled, and may no longer treat each token by "
                f"itself: {self.failure}. Call memfit.apply(model, tiling=True) again, which leaves it untiled, or "
                "memfit.remove(model)."
            )
        return not self.failure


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
        if not self.proof.holds(module, fingerprint(module), _call, len(self.inputs)):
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
        inline = self.inline
        if not self.proof.holds(layer, fingerprint(inline.steps(layer)), inline.compute, inline.inputs):
            return inner(*args, **kwargs)
        stand_in = internals.with_children(layer, inline.stand_ins(functools.partial(self._tiled, layer)))
        return type(layer).forward(stand_in, *args, **kwargs)

    @_uncompiled
    def _tiled(self, layer: torch.nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
        steps = self.inline.steps(layer)
        compute = functools.partial(self.inline.compute, layer)
        if len(inputs) == 2 and inputs[0] is inputs[1]:  # One gradient then serves both the input and the residual.
            return run_in_tiles(lambda tile: compute(tile, tile), inputs[:1], steps, self.tile_tokens)
        return run_in_tiles(compute, inputs, steps, self.tile_tokens)


_Tiled = tuple[torch.nn.Module, _TiledModule | _TiledLines]


def _find(model: torch.nn.Module, tile_tokens: int | None) -> list[_Tiled]:
    body = getattr(model, "base_model", model)  # A head is the chunked loss's to tile.
    unproved: list[str] = []
    found = list(_search(body, tile_tokens, unproved))
    if all(isinstance(tiled, _TiledModule) and tiled.is_norm for _, tiled in found):
        example = f" In {unproved[-1]}." if unproved else ""
        raise InputError(
            f"{type(model).__name__} has no feed-forward block that is known to treat each token by itself, so it "
            f"cannot be tiled.{example} Leave --tiling out; --checkpointing saves most of the same memory."
        )
    return found + list(_adapters_outside(body, found, tile_tokens))


def _adapters_outside(body: torch.nn.Module, found: list[_Tiled], tile_tokens: int | None) -> Iterator[_Tiled]:
    """An adapter in fp32, or behind dropout, keeps a copy of its input. Attention's four then outweigh the rest."""
    parts = (tiled.inline.steps(module) if isinstance(tiled, _TiledLines) else [module] for module, tiled in found)
    inside = {inner for modules in parts for module in modules for inner in module.modules()}
    for module in body.modules():
        if hasattr(module, "lora_A") and is_linear(module) and module not in inside:
            with contextlib.suppress(NotRowwise):
                prove(module, _call)
                yield module, _TiledModule(tile_tokens, ("x",), is_norm=False, proof=_Proof(fingerprint(module)))


def _search(module: torch.nn.Module, tile_tokens: int | None, unproved: list[str]) -> Iterator[_Tiled]:
    """The largest parts that are proved, so that none lies inside another."""
    if is_linear(module) or type(module).__module__.startswith("peft."):
        return
    children, inputs = list(module.children()), _required_arguments(module)
    try:
        work = prove(module, _call, len(inputs))
    except NotRowwise as reason:
        if type(module).__name__.lower().endswith(("mlp", "moe", "moeblock", "ffn", "feedforward")):
            unproved.append(f"{type(module).__name__}, {reason}")
    else:
        if work.matmuls > 1 or (work.statistics and not work.matmuls and len(inputs) == 1):
            yield module, _TiledModule(tile_tokens, inputs, not work.matmuls, _Proof(fingerprint(module)))
            return
    layer_class: Any = type(module)
    if (inline := find_inline(layer_class)) and not has_foreign_forward(module) and _is_proved(module, inline):
        yield module, _TiledLines(tile_tokens, inline, _Proof(fingerprint(inline.steps(module))))
        children = [child for child in children if child not in inline.steps(module)]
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
        return prove(layer, inline.compute, inline.inputs).matmuls > 1
    except NotRowwise:
        return False


@dataclass
class _Tiling:
    compute: Callable[..., torch.Tensor]
    tokens: int
    parameters: list[torch.Tensor]
    settings: ModuleSettings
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
    tile_tokens = tile_tokens or max(ceil_div(rows, _DEFAULT_TILES), _MIN_DEFAULT_TOKENS)
    if not rows or (rows <= tile_tokens and not torch.is_grad_enabled()):  # As in each step of generation.
        return compute(*inputs)
    tiling = _Tiling(
        compute,
        tile_tokens,
        [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.requires_grad],
        ModuleSettings(module.modules() if torch.is_grad_enabled() else ()),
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
        with tiling.random_state.replayed(), tiling.settings.restored(weights):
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
