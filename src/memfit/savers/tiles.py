"""Run a row-wise computation a tile of tokens at a time, and keep only its inputs for backward."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.units import ceil_div
from memfit.savers.devices import autocast_dtype
from memfit.savers.randomness import RandomState
from memfit.savers.switches import Switches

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
