"""Choose between the device's fused kernels and tiles of plain products. Neither keeps scores for backward."""

import functools

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from memfit.savers.devices import is_cpu
from memfit.savers.windowed.fused import attend_in_blocks
from memfit.savers.windowed.pattern import Window
from memfit.savers.windowed.tiles import attend_in_tiles
from memfit.savers.windowed.tilings import full_tiling, window_tiling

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
