"""Pin `scaled_dot_product_attention` to one fused kernel or keep it off cuDNN's, and make a model suit that kernel."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from memfit.core.errors import InputError
from memfit.core.job import Recipe
from memfit.savers.forwards import replace_forward

_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
WITHOUT_MASK = "trailing_padding"
_UNGROUPED = "sdpa_ungrouped"


@contextlib.contextmanager
def pinned_kernel(recipe: Recipe) -> Iterator[None]:
    """Hold it through backward too, where checkpointing runs attention again.

    cuDNN's kernel has given NaN gradients under a mask at lengths of 64 modulo 128 (pytorch/pytorch#196678), and
    builds a plan for each new shape (cudnn/MHA.cpp caches them by every dimension), as real data brings at most steps.
    """
    allows_cudnn, backend = torch.backends.cuda.cudnn_sdp_enabled(), _BACKENDS.get(recipe.attention or "")
    torch.backends.cuda.enable_cudnn_sdp(allows_cudnn and not recipe.no_cudnn_attention)
    try:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(allows_cudnn)


def has_grouped_heads(model: torch.nn.Module) -> bool:
    return any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules())


def ungroup_heads(model: Any) -> None:
    """Repeat grouped keys and values for every query head, as the efficient kernel needs before torch 2.14."""
    if has_grouped_heads(model):
        transformers.AttentionInterface.register(_UNGROUPED, _ungrouped_attention)
        transformers.AttentionMaskInterface.register(_UNGROUPED, sdpa_mask)
        model.set_attn_implementation(_UNGROUPED)


def drop_padding_mask(model: torch.nn.Module) -> None:
    """Give a causal model no mask in training, so that the flash kernel can run.

    No token attends to the padding that follows it, so the loss is the same. Padding anywhere else is refused.
    """
    replace_forward(model, WITHOUT_MASK, _without_mask)


def _without_mask(model: torch.nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mask = kwargs.get("attention_mask")
    if mask is None or not (model.training and torch.is_grad_enabled()):
        return inner(*args, **kwargs)
    if mask.dim() != 2 or (mask[:, 1:] > mask[:, :-1]).any():
        raise InputError(
            "The plan uses flash attention, which takes no mask, and this batch needs its mask. "
            "Pad on the right, or plan again with --attention sdpa."
        )
    return inner(*args, **kwargs | {"attention_mask": None})


def _ungrouped_attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    group = query.shape[1] // key.shape[1]
    ungrouped = types.SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(ungrouped, query, repeat_kv(key, group), repeat_kv(value, group), *args, **kwargs)
