"""Give the CPU what a GPU has already: dropout that is quick to draw, and keeps little.

PyTorch's CPU dropout draws one number for each element and keeps noise as wide as its input, and any dropout sends
`scaled_dot_product_attention` to the kernel that keeps every score. Inside each block, both calls are replaced.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from memfit.core.errors import InputError
from memfit.models.parts import bare_model, find_blocks
from memfit.savers.checkpointing import foreign_function
from memfit.savers.devices import autocast_dtype, is_cpu
from memfit.savers.forwards import replace_forward, restore_forwards
from memfit.savers.internals import CHECKPOINT_FUNCTION
from memfit.savers.recompute import active_mode, under_mode, with_current_settings
from memfit.savers.tiled_attention import dropout_mask, dropout_scale, full_attention, is_drawable

_NAME = "lean_dropout"
_TILE_QUERIES = 128  # With no window to overshoot, thicker matmuls are faster.


def check(model: Any) -> None:
    if not find_blocks(bare_model(model)):
        name = type(bare_model(model)).__name__
        raise InputError(f"--lean-dropout needs transformer blocks, and {name} has none. Leave it out.")


def apply(model: Any) -> None:
    check(model)
    for block in find_blocks(bare_model(model)):
        # Its parts too, since a user's checkpoint may recompute one of them by itself.
        for part in block.modules():
            if isinstance(part, torch.nn.Dropout) or any(True for _ in part.children()):
                replace_forward(part, _NAME, _with_lean_dropout)


def remove(model: Any) -> None:
    restore_forwards(model, _NAME)


def _with_lean_dropout(module: torch.nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not module.training or active_mode():  # A compiler fuses dropout by itself.
        return inner(*args, **kwargs)
    hidden = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
    if hidden is None or not is_cpu(hidden.device):
        return inner(*args, **kwargs)
    with under_mode(_LeanDropoutMode), _recomputed_alike(module):
        return inner(*args, **kwargs)


@contextlib.contextmanager
def _recomputed_alike(block: torch.nn.Module) -> Iterator[None]:
    """transformers' own checkpoint begins inside a block's forward, and so would be recomputed without the mode."""
    if (own := foreign_function(block)) is None:
        yield
        return

    def checkpoint(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return own(with_current_settings(block, run), *args, **kwargs)

    vars(block)[CHECKPOINT_FUNCTION] = checkpoint
    try:
        yield
    finally:
        vars(block)[CHECKPOINT_FUNCTION] = own


class _LeanDropoutMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(function)
        is_plain = replacement is not None and all(each is Tensor for each in types) and active_mode()
        result = replacement(*args, **kwargs) if replacement and is_plain else None
        return function(*args, **kwargs) if result is None else result


class _Dropout(torch.autograd.Function):
    """The mask is uint8, which the CPU converts ten times as fast as bool."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, probability: float) -> Tensor:
        kept = dropout_mask(tensor, probability, torch.uint8)
        ctx.save_for_backward(kept)
        ctx.scale = dropout_scale(probability)
        return kept.to(tensor.dtype).mul_(tensor).mul_(ctx.scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """None leaves the call to PyTorch. The arguments have its names."""
    if inplace or not (training and is_drawable(p) and input.is_floating_point()):
        return None
    return _Dropout.apply(input, p)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not (is_drawable(dropout_p) and _suits_tiles(query, key, value, attn_mask, is_causal, enable_gqa)):
        return None
    if scale is not None and not math.isclose(scale, query.shape[-1] ** -0.5):
        query = query * (scale * query.shape[-1] ** 0.5)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.repeat_interleave(group, 1) for states in (key, value))
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    output = full_attention(query, key, value, attn_mask, dropout_p, is_causal, _TILE_QUERIES).transpose(1, 2)
    if attn_mask is not None:
        output = output * _sees_a_key(attn_mask)
    dtype = autocast_dtype(query.device)
    return output.to(dtype) if dtype and output.dtype != torch.float64 else output


def _suits_tiles(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> bool:
    """By shapes alone. A reentrant checkpoint's two passes differ in what needs a gradient, and must draw alike."""
    if query.dim() != 4 or key.dim() != 4 or key.shape != value.shape or not (query.numel() and key.numel()):
        return False
    (batch, heads, length, width), (key_batch, key_heads, keys, key_width) = query.shape, key.shape
    if (batch, width) != (key_batch, key_width) or (heads % key_heads if grouped else heads != key_heads):
        return False
    if causal:
        return mask is None and length == keys
    return mask is None or mask.dim() == 4


def _sees_a_key(mask: Tensor) -> Tensor:
    """PyTorch gives zeros to a query that sees none, as under left padding."""
    if mask.dtype == torch.bool:
        return mask.view(torch.uint8).amax(-1, keepdim=True)
    return mask.amax(-1, keepdim=True) > -math.inf


_REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
}
