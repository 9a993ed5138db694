"""The kernels of windowed attention: the device's fused ones, or tiles of plain matmuls. Neither keeps any scores.

Which keys a Longformer layer's queries see is from Beltagy et al. 2020, section 3.1.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from memfit.core.units import MIB, ceil_div, round_up
from memfit.savers.devices import is_cpu
from memfit.savers.tiled_attention import TILE_QUERIES, Row, Tile, attend_in_tiles, full_attention

_HIDDEN = -1e4
"""A bias at or below this hides its key."""
_KERNEL_BLOCK = 64
_MASK_ALIGNMENT = 16
"""The efficient kernel copies a mask whose rows are not aligned."""
_COPY_BYTES = 32 * MIB
_MAX_GROUPS = 4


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


def _band(queries: int, reach: int, device: torch.device) -> Tensor:
    """Which keys a block of queries sees, of those from `reach` before its first to `reach` after its last."""
    return torch.ones(queries, queries + 2 * reach, dtype=torch.bool, device=device).triu().tril(2 * reach)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, as in transformers, so that a query that sees nothing gives no NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def attend_in_window(query: Tensor, key: Tensor, value: Tensor, window: Window, dropout: float) -> Tensor:
    if is_cpu(query.device):
        return attend_in_tiles(query, key, value, functools.partial(_window_tiling, window), dropout)
    return attend_in_blocks(query, key, value, window, dropout)


def attend_to_all(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, *, causal: bool = False
) -> Tensor:
    """`bias` broadcasts to [batch, heads, queries, keys], and is None if `causal`."""
    if (dropout and is_cpu(query.device)) or _hides_every_key(bias):
        return full_attention(query, key, value, bias, dropout, causal, TILE_QUERIES)
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    bias = None if bias is None else bias.to(query.dtype)
    return scaled_dot_product_attention(query, key, value, bias, dropout, causal).transpose(1, 2)


def _hides_every_key(bias: Tensor | None) -> bool:
    """From some query, as left padding does. transformers spreads it over all keys, and fused kernels do not."""
    return bias is not None and bool((bias.amax(-1) <= _HIDDEN).any())


def _window_tiling(window: Window, dtype: torch.dtype, _: Tensor | None) -> Iterator[Row]:
    """Padding at either end of a row costs nothing."""
    length, device = window.is_local.shape[1], window.is_local.device
    reach = min(window.reach, length)
    in_band = torch.zeros(TILE_QUERIES, TILE_QUERIES + 2 * reach, dtype=dtype, device=device)
    in_band.masked_fill_(~_band(TILE_QUERIES, reach, device), -math.inf)

    def tiles(key_bias: Tensor, places: range) -> Iterator[Tile]:
        for start in range(0, len(places), TILE_QUERIES):
            before = min(start, reach)
            queries = places[start : start + TILE_QUERIES]
            keys = places[start - before : start + TILE_QUERIES + reach]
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


def _as_slice(places: range) -> slice:
    return slice(places.start, places.stop, places.step)


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, window: Window, dropout: float) -> Tensor:
    """A window through `scaled_dot_product_attention`, in a number of ops that does not grow with the length.

    Each block of queries becomes one item of the batch, beside a copy of the keys that it can see. Those copies and
    their mask are several times the size of the keys, so they are made for a few heads at a time, and again in
    backward.
    """
    heads = query.shape[2]
    block, reach = _block_and_reach(window)
    seen = block + 2 * reach + window.global_count
    groups = min(ceil_div(key.nbytes * seen // block, _COPY_BYTES), _MAX_GROUPS)
    attend = functools.partial(_attend, window, dropout)
    if torch.is_grad_enabled():
        attend = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=dropout > 0)
    if groups == 1:
        return attend(query, key, value)
    parts = zip(*(states.split(ceil_div(heads, groups), 2) for states in (query, key, value)), strict=True)
    return torch.cat([attend(*part) for part in parts], 2)


def _block_and_reach(window: Window) -> tuple[int, int]:
    """A block of half the reach computes a quarter more scores than the window has, and copies the keys five times.

    Every block copies the global keys too, so it grows with them.
    """
    strand = ceil_div(window.is_local.shape[1], window.dilation)
    reach = min(window.reach, strand)
    return round_up(min(max(reach // 2, window.global_count, 1), strand), _KERNEL_BLOCK), reach


def _attend(window: Window, dropout: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch, length = query.shape[:2]
    block, reach = _block_and_reach(window)
    dilation, tokens = min(window.dilation, length), window.global_tokens
    blocks = ceil_div(length, block * dilation)
    global_count = window.global_count
    span = round_up(block + 2 * reach + global_count, _MASK_ALIGNMENT) - global_count

    def windows(states: Tensor, before: int, size: int) -> Tensor:
        """[batch, blocks, dilation, size, ...]: a dilated window is a plain one over every `dilation`-th token."""
        after = ((blocks - 1) * block + size - before) * dilation - length
        if before or after:
            states = pad(states, (0, 0) * (states.dim() - 2) + (before * dilation, after))
        return states.unflatten(1, (-1, dilation)).unfold(1, size, block).movedim(-1, 3)

    def seen(states: Tensor, shared: Tensor | None) -> Tensor:
        own = windows(states, reach, span)
        if shared is not None:
            own = torch.cat((own, shared[:, None, None].expand(-1, blocks, dilation, *shared.shape[1:])), 3)
        return own.flatten(0, 2)

    in_band = pad(_band(block, reach, query.device), (0, span - block - 2 * reach))
    # A query that is not local sees its whole band, since some kernels give NaN to one that sees nothing.
    is_idle = ~windows(window.is_local, 0, block).flatten(0, 2)[:, None, :, None]
    visible = seen(window.is_local, tokens.is_real if tokens else None)[:, None, None] | is_idle
    visible &= pad(in_band, (0, global_count), value=True)
    keys, values = (seen(states, tokens.pick(states) if tokens else None).transpose(1, 2) for states in (key, value))
    queries = windows(query, 0, block).flatten(0, 2).transpose(1, 2)
    output = scaled_dot_product_attention(queries, keys, values, visible, dropout)
    output = output.transpose(1, 2).unflatten(0, (batch, blocks, dilation)).transpose(2, 3).flatten(1, 3)
    return output if output.shape[1] == length else output[:, :length]
