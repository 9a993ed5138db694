"""Attention from plain matmuls, a few queries at a time. Backward recomputes each tile's scores and dropout.

The CPU's fused kernel has no dropout, and is slower than this on windows, whose scores stay in the cache.
Tiles are computed in fp32, by in-place matmuls that autocast leaves alone.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memfit.core.units import ceil_div
from memfit.savers.recompute import RandomState

TILE_QUERIES = 64
"""More of them waste more scores outside a window; fewer make the matmuls too thin to be fast."""
_DRAWS = 2**16
"""Each 64-bit random number is cut into four, which is six times as fast as `bernoulli_`."""


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: slice
    bias: Tensor | None
    """Added to the scores of `keys`."""


@dataclass(frozen=True)
class Row:
    """The work in one row of the batch. A query that no tile covers gets zeros."""

    index: int
    tiles: Iterator[Tile]
    shared_keys: Tensor | None = None
    """The places of keys that every tile sees besides its own."""


Tiling = Callable[[torch.dtype, Tensor | None], Iterator[Row]]
"""Given the dtype of its biases and the call's own bias, it lists the same tiles each time."""


def attend_in_tiles(query: Tensor, key: Tensor, value: Tensor, tiling: Tiling, dropout: float) -> Tensor:
    """States are [batch, length, heads, head size]."""
    return _TiledAttention.apply(query, key, value, None, tiling, dropout)


def full_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, causal: bool, queries: int
) -> Tensor:
    """In tiles of so many `queries`, each of which spans all keys. The `bias` may be learned, as T5's is."""
    (batch, length), keys, device = query.shape[:2], key.shape[1], query.device

    def tiles(row: int, dtype: torch.dtype, bias: Tensor | None) -> Iterator[Tile]:
        for start in range(0, length, queries):
            end = min(start + queries, length)
            if causal:
                future = torch.full((end - start, end), -math.inf, dtype=dtype, device=device).triu_(start + 1)
                yield Tile(slice(start, end), slice(end), future)
            else:
                part = None if bias is None else bias.expand(batch, -1, length, keys)[row, :, start:end]
                yield Tile(slice(start, end), slice(keys), None if part is None else _finite_bias(part, dtype))

    def tiling(dtype: torch.dtype, bias: Tensor | None) -> Iterator[Row]:
        return (Row(row, tiles(row, dtype, bias)) for row in range(batch))

    return _TiledAttention.apply(query, key, value, bias, tiling, dropout)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, tiling: Tiling, dropout: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        ctx.tiling, ctx.dropout = tiling, dropout
        ctx.random_state = RandomState(query.device) if dropout else None
        dtype = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(query.shape)
        for row in tiling(dtype, bias):
            queries, outputs = _Reader(query, row.index, dtype), output[row.index].transpose(0, 1)
            keys, values = (_Reader(states, row.index, dtype, row.shared_keys) for states in (key, value))
            for tile in row.tiles:
                weights = _weights(queries[tile.queries], keys[tile.keys], tile.bias)
                if dropout:
                    weights.mul_(dropout_mask(weights, dropout, dtype))
                outputs[:, tile.queries] = _matmul(weights, values[tile.keys], dropout_scale(dropout))
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias = ctx.saved_tensors
        dtype = torch.promote_types(query.dtype, torch.float32)
        rescale = dropout_scale(ctx.dropout)
        scale = rescale * query.shape[-1] ** -0.5
        totals = [states.new_zeros(states.shape, dtype=dtype) for states in (query, key, value)]
        to_bias = bias.new_zeros(bias.shape, dtype=dtype) if ctx.needs_input_grad[3] else None
        with ctx.random_state.replayed() if ctx.dropout else contextlib.nullcontext():
            for row in ctx.tiling(dtype, bias):
                queries, gradients = (_Reader(states, row.index, dtype) for states in (query, gradient))
                keys, values = (_Reader(states, row.index, dtype, row.shared_keys) for states in (key, value))
                to_queries = totals[0][row.index].transpose(0, 1)
                to_keys, to_values = (_Adder(total, row.index, row.shared_keys) for total in totals[1:])
                for tile in row.tiles:
                    tile_queries, tile_keys = queries[tile.queries], keys[tile.keys]
                    to_output = gradients[tile.queries]
                    weights = _weights(tile_queries, tile_keys, tile.bias)
                    kept = dropout_mask(weights, ctx.dropout, dtype).mul_(weights) if ctx.dropout else weights
                    to_values.add(tile.keys, _matmul(kept.mT, to_output, rescale))
                    to_scores = _matmul(to_output, values[tile.keys].mT).mul_(kept)
                    to_scores.addcmul_(weights, to_scores.sum(-1, keepdim=True), value=-1)
                    to_queries[:, tile.queries] = _matmul(to_scores, tile_keys, scale)
                    to_keys.add(tile.keys, _matmul(to_scores.mT, tile_queries, scale))
                    if to_bias is not None:  # It may be broadcast along any dimension.
                        part = to_bias[row.index % len(to_bias), :, tile.queries if bias.shape[2] > 1 else slice(1)]
                        part.add_(to_scores.sum_to_size(part.shape), alpha=rescale)
                to_keys.finish()
                to_values.finish()
        return *totals, to_bias, None, None


class _Reader:
    """Slices of one row as [heads, tokens, head size], each followed by the shared tokens."""

    def __init__(self, states: Tensor, row: int, dtype: torch.dtype, shared: Tensor | None = None) -> None:
        self._states, self._dtype = states[row].transpose(0, 1), dtype
        self._shared = None if shared is None else states[row][shared].transpose(0, 1)

    def __getitem__(self, tokens: slice) -> Tensor:
        own = self._states[:, tokens]
        return (own if self._shared is None else torch.cat((own, self._shared), 1)).to(self._dtype)


class _Adder:
    """Sums the gradients of what a `_Reader` gave."""

    def __init__(self, total: Tensor, row: int, shared: Tensor | None) -> None:
        self._total, self._places = total[row].transpose(0, 1), shared
        self._shared = total.new_zeros(total.shape[2], 0 if shared is None else len(shared), total.shape[3])

    def add(self, tokens: slice, gradient: Tensor) -> None:
        own = self._total[:, tokens]
        own.add_(gradient[:, : own.shape[1]])
        if self._places is not None:
            self._shared.add_(gradient[:, own.shape[1] :])

    def finish(self) -> None:
        if self._places is not None:
            self._total[:, self._places] += self._shared


def _matmul(left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=scale)


def _weights(queries: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    scores = _matmul(queries, keys.mT, queries.shape[-1] ** -0.5)
    if bias is not None:
        scores[..., : bias.shape[-1]].add_(bias)
    return torch.softmax(scores, -1, out=scores)


def _finite_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A row of -inf would give NaN. A bool goes by way of uint8, which the CPU converts ten times as fast."""
    if mask.dtype == torch.bool:
        return mask.view(torch.uint8).to(dtype).sub_(1).mul_(torch.finfo(dtype).max)
    return mask.clamp_min(torch.finfo(mask.dtype).min)


def dropout_mask(like: torch.Tensor, probability: float, dtype: torch.dtype) -> torch.Tensor:
    """Ones, and zeros at the nearest multiple of 1/65,536 to `probability`."""
    bits = like.new_empty(ceil_div(like.numel(), 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: like.numel()].view(like.shape)
    dropped = round(probability * _DRAWS)
    return (draws.ge_(dropped - _DRAWS // 2) if dropped < _DRAWS else draws.zero_()).to(dtype)


def dropout_scale(probability: float) -> float:
    """By the share that is really kept, so that the mean is exact."""
    return _DRAWS / max(1, _DRAWS - round(probability * _DRAWS))


def is_drawable(probability: float) -> bool:
    return 0 < round(probability * _DRAWS) < _DRAWS
