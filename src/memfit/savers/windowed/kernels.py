"""Choose between the device's fused kernels and tiles of plain products. Neither keeps scores for backward."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from memfit.core.units import MIB, ceil_div, round_up
from memfit.savers.devices import is_cpu
from memfit.savers.windowed.tiles import Window, attend_in_tiles, band, full_tiling, window_tiling

_HIDDEN = -1e4
"""A bias at or below this hides its key."""


def attend_in_window(query: Tensor, key: Tensor, value: Tensor, window: Window, dropout: float) -> Tensor:
    if is_cpu(query.device):
        return attend_in_tiles(query, key, value, functools.partial(window_tiling, window), dropout)
    return attend_in_blocks(query, key, value, window, dropout)


def attend_to_all(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, *, causal: bool = False
) -> Tensor:
    """`bias` broadcasts to [batch, heads, queries, keys], and is None if `causal`."""
    if (dropout and is_cpu(query.device)) or _blinds_a_query(bias):
        tiling = functools.partial(full_tiling, query.shape, key.shape[1], causal, query.device)
        return attend_in_tiles(query, key, value, tiling, dropout, bias)
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    bias = None if bias is None else bias.to(query.dtype)
    return scaled_dot_product_attention(query, key, value, bias, dropout, causal).transpose(1, 2)


def _blinds_a_query(bias: Tensor | None) -> bool:
    """As left padding does. transformers spreads such a query over all keys, and fused kernels do not agree."""
    return bias is not None and bool((bias.amax(-1) <= _HIDDEN).any())


# JOINED: A window through `scaled_dot_product_attention`, in a number of ops that does not grow with the length.
#
# Each block of queries becomes one item of the batch, beside a copy of the keys that it can see. Those copies and
# their mask are several times the size of the keys, so they are made for a few heads at a time, and again in backward.

_KERNEL_BLOCK = 64
_MASK_ALIGNMENT = 16
"""The efficient kernel copies a mask whose rows are not aligned."""
_COPY_BYTES = 32 * MIB
_MOST_GROUPS = 4


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, window: Window, dropout: float) -> Tensor:
    heads = query.shape[2]
    block, reach = _block_and_reach(window)
    seen = block + 2 * reach + window.global_count
    groups = min(ceil_div(key.nbytes * seen // block, _COPY_BYTES), _MOST_GROUPS)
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

    in_band = pad(band(block, reach, query.device), (0, span - block - 2 * reach))
    # A query that is not local sees its whole band, since some kernels give NaN to one that sees nothing.
    is_idle = ~windows(window.is_local, 0, block).flatten(0, 2)[:, None, :, None]
    visible = seen(window.is_local, tokens.is_real if tokens else None)[:, None, None] | is_idle
    visible &= pad(in_band, (0, global_count), value=True)
    keys, values = (seen(states, tokens.pick(states) if tokens else None).transpose(1, 2) for states in (key, value))
    queries = windows(query, 0, block).flatten(0, 2).transpose(1, 2)
    output = scaled_dot_product_attention(queries, keys, values, visible, dropout)
    output = output.transpose(1, 2).unflatten(0, (batch, blocks, dilation)).transpose(2, 3).flatten(1, 3)
    return output if output.shape[1] == length else output[:, :length]
