"""How a window, or full attention, is cut into tiles."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from memfit.savers.windowed.pattern import Window, as_bias, band
from memfit.savers.windowed.tiles import Row, Tile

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
