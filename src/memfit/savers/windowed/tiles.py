"""Attention from matrix products, a few queries at a time. Backward recomputes each tile's scores and dropout.

The CPU's fused kernel has no dropout, and is slower than this on windows, whose scores stay in the cache.
Tiles are computed in fp32, by in-place products that autocast leaves alone.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from memfit.savers.devices import RandomState, kept_elements, rescale_kept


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


Tiling = Callable[..., Iterator[Row]]
"""Lists the same tiles each time, with biases of the dtype given."""


def attend_in_tiles(
    query: Tensor, key: Tensor, value: Tensor, tiling: Tiling, dropout: float, bias: Tensor | None = None
) -> Tensor:
    """A `bias` goes to the tiling, whose tiles then span all keys. It may be learned, as T5's is."""
    return _TiledAttention.apply(query, key, value, bias, tiling, dropout)


def _rows(tiling: Tiling, dtype: torch.dtype, bias: Tensor | None) -> Iterator[Row]:
    return tiling(dtype) if bias is None else tiling(dtype, bias=bias)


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
        for row in _rows(tiling, dtype, bias):
            queries, outputs = _Reader(query, row.index, dtype), output[row.index].transpose(0, 1)
            keys, values = (_Reader(states, row.index, dtype, row.shared_keys) for states in (key, value))
            for tile in row.tiles:
                weights = _weights(queries[tile.queries], keys[tile.keys], tile.bias)
                if dropout:
                    weights.mul_(kept_elements(weights, dropout, dtype))
                outputs[:, tile.queries] = _product(weights, values[tile.keys], rescale_kept(dropout))
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias = ctx.saved_tensors
        dtype = torch.promote_types(query.dtype, torch.float32)
        rescale = rescale_kept(ctx.dropout)
        scale = rescale * query.shape[-1] ** -0.5
        totals = [states.new_zeros(states.shape, dtype=dtype) for states in (query, key, value)]
        to_bias = bias.new_zeros(bias.shape, dtype=dtype) if ctx.needs_input_grad[3] else None
        with ctx.random_state.replayed() if ctx.dropout else contextlib.nullcontext():
            for row in _rows(ctx.tiling, dtype, bias):
                queries, gradients = (_Reader(states, row.index, dtype) for states in (query, gradient))
                keys, values = (_Reader(states, row.index, dtype, row.shared_keys) for states in (key, value))
                to_queries = totals[0][row.index].transpose(0, 1)
                to_keys, to_values = (_Adder(total, row.index, row.shared_keys) for total in totals[1:])
                for tile in row.tiles:
                    tile_queries, tile_keys = queries[tile.queries], keys[tile.keys]
                    to_output = gradients[tile.queries]
                    weights = _weights(tile_queries, tile_keys, tile.bias)
                    kept = kept_elements(weights, ctx.dropout, dtype).mul_(weights) if ctx.dropout else weights
                    to_values.add(tile.keys, _product(kept.mT, to_output, rescale))
                    to_scores = _product(to_output, values[tile.keys].mT).mul_(kept)
                    to_scores.addcmul_(weights, to_scores.sum(-1, keepdim=True), value=-1)
                    to_queries[:, tile.queries] = _product(to_scores, tile_keys, scale)
                    to_keys.add(tile.keys, _product(to_scores.mT, tile_queries, scale))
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


def _product(left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=scale)


def _weights(queries: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    scores = _product(queries, keys.mT, queries.shape[-1] ** -0.5)
    if bias is not None:
        scores[..., : bias.shape[-1]].add_(bias)
    return torch.softmax(scores, -1, out=scores)


# JOINED: Which keys each of a Longformer layer's queries sees (Beltagy et al. 2020, section 3.1).


@dataclass(frozen=True)
class GlobalTokens:
    """Both are [batch, the most global tokens in any row]. A row with fewer is filled with other, distinct places."""

    places: Tensor
    is_real: Tensor

    @classmethod
    def find(cls, is_global: Tensor) -> "GlobalTokens":
        length = is_global.shape[1]
        most = int(is_global.sum(1).max())
        ranks = torch.arange(length, device=is_global.device) - length * is_global
        places = ranks.topk(most, largest=False).indices
        return cls(places, is_global.gather(1, places))

    def pick(self, states: Tensor) -> Tensor:
        """By indexing, since `gather` would keep all the states for backward."""
        return states[torch.arange(len(states), device=states.device)[:, None], self.places]


@dataclass(frozen=True)
class Window:
    """Query `i` sees the global tokens, and each local token at `i + dilation * j` for `|j| <= reach`."""

    reach: int
    dilation: int
    is_local: Tensor
    """[batch, length]: neither padding nor global. What any other query gets is finite, and means nothing."""
    global_tokens: GlobalTokens | None

    @property
    def global_count(self) -> int:
        return self.global_tokens.places.shape[1] if self.global_tokens else 0


def band(queries: int, reach: int, device: torch.device) -> Tensor:
    """Which keys a block of queries sees, of those from `reach` before its first to `reach` after its last."""
    return torch.ones(queries, queries + 2 * reach, dtype=torch.bool, device=device).triu().tril(2 * reach)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, as in transformers, so that a query that sees nothing gives no NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


# JOINED: How a window, or full attention, is cut into tiles.

QUERIES = 64
"""In one tile. More of them waste more scores outside the window; fewer make the products too thin to be fast."""


def window_tiling(window: Window, dtype: torch.dtype) -> Iterator[Row]:
    """Padding at either end of a row costs nothing."""
    length, device = window.is_local.shape[1], window.is_local.device
    reach = min(window.reach, length)
    in_band = torch.zeros(QUERIES, QUERIES + 2 * reach, dtype=dtype, device=device)
    in_band.masked_fill_(~band(QUERIES, reach, device), -math.inf)

    def tiles(key_bias: Tensor, places: range) -> Iterator[Tile]:
        for start in range(0, len(places), QUERIES):
            before = min(start, reach)
            queries, keys = places[start : start + QUERIES], places[start - before : start + QUERIES + reach]
            bias = in_band[: len(queries), reach - before : reach - before + len(keys)] + key_bias[_as_slice(keys)]
            yield Tile(_as_slice(queries), _as_slice(keys), bias)

    ranks = torch.arange(length, device=device)
    starts = ranks.where(window.is_local, length).amin(1).tolist()
    ends = (ranks + 1).where(window.is_local, 0).amax(1).tolist()
    key_biases, tokens = as_bias(window.is_local, dtype), window.global_tokens
    counts = tokens.is_real.sum(1).tolist() if tokens else [0] * len(starts)
    for row, (start, end, count) in enumerate(zip(starts, ends, counts, strict=True)):
        # A dilated window is a plain one over every `dilation`-th token.
        strands = [range(first, end, window.dilation) for first in range(start, end)[: window.dilation]]
        row_tiles = itertools.chain(*(tiles(key_biases[row], strand) for strand in strands))
        yield Row(row, row_tiles, tokens.places[row, :count] if tokens and count else None)


def full_tiling(
    query: torch.Size,
    keys: int,
    causal: bool,
    device: torch.device,
    dtype: torch.dtype,
    queries: int = QUERIES,
    bias: Tensor | None = None,
) -> Iterator[Row]:
    batch, length = query[:2]

    def tiles(row: int) -> Iterator[Tile]:
        for start in range(0, length, queries):
            end = min(start + queries, length)
            if causal:
                future = torch.full((end - start, end), -math.inf, dtype=dtype, device=device).triu_(start + 1)
                yield Tile(slice(start, end), slice(end), future)
            else:
                part = None if bias is None else bias.expand(batch, -1, length, keys)[row, :, start:end]
                yield Tile(slice(start, end), slice(keys), None if part is None else _finite_bias(part, dtype))

    return (Row(row, tiles(row)) for row in range(batch))


def _finite_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A row of -inf would give NaN. A bool goes by way of uint8, which the CPU converts ten times as fast."""
    if mask.dtype == torch.bool:
        return mask.view(torch.uint8).to(dtype).sub_(1).mul_(torch.finfo(dtype).max)
    return mask.clamp_min(torch.finfo(mask.dtype).min)


def _as_slice(places: range) -> slice:
    return slice(places.start, places.stop, places.step)
