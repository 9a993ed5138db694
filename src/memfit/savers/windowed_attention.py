"""Longformer's and LED's attention without the banded scores or any length-by-length mask.

Three kinds of forward are replaced: the encoder's self-attention, the attention in LED's decoder, and that of the
encoder or decoder around them, which builds the masks. The kernels are in `sliding_window.py`.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import EncoderDecoderCache
from transformers.models.led import modeling_led as led
from transformers.models.longformer import modeling_longformer as longformer

from memfit.core.errors import InputError
from memfit.models.parts import bare_model
from memfit.savers import forwards
from memfit.savers.devices import autocast_dtype
from memfit.savers.internals import has_hooks
from memfit.savers.recompute import with_current_settings
from memfit.savers.sliding_window import GlobalTokens, Window, as_bias, attend_in_window, attend_to_all

_NAME = "windowed attention"

_WINDOWED = (longformer.LongformerSelfAttention, led.LEDEncoderSelfAttention)
_STACKS = (longformer.LongformerModel, led.LEDEncoder, led.LEDDecoder)
_REPLACED = (*_WINDOWED, led.LEDDecoderAttention, *_STACKS)
_ATTENTION_OF = {
    longformer.LongformerLayer: {"attention.self": longformer.LongformerSelfAttention},
    led.LEDEncoderLayer: {"self_attn.longformer_self_attn": led.LEDEncoderSelfAttention},
    led.LEDDecoderLayer: {"self_attn": led.LEDDecoderAttention, "encoder_attn": led.LEDDecoderAttention},
}
_OWN_ATTENTION = "Leave --attention out, or choose another."
_Builder = Callable[..., Any]


def check(model: Any, dilation: tuple[int, ...] = (), dense: bool = False) -> None:
    layers = max((module.layer_id + 1 for module in model.modules() if isinstance(module, _WINDOWED)), default=0)
    if not layers:
        raise InputError(
            f"{'Dense' if dense else 'Windowed'} attention replaces that of Longformer and LED, and "
            f"{type(bare_model(model)).__name__} has neither. {_OWN_ATTENTION}"
        )
    _check_dilation(dilation, layers, dense)
    for path, module in model.named_modules():
        if isinstance(module, (*_WINDOWED, *_STACKS)):
            _refuse_attention_weights(module.config.output_attentions)
        for reason in _unknown_code(module):
            raise InputError(f"Windowed attention cannot be applied safely to {path or 'the model'}: {reason}")


def apply(model: Any, dilation: tuple[int, ...] = (), dense: bool = False) -> None:
    """`dilation` is the distance between the tokens of a window: one for all layers, or one for each."""
    check(model, dilation, dense)
    for module in model.modules():
        replacement: forwards.Replacement
        if isinstance(module, _WINDOWED):
            step = dilation[module.layer_id if len(dilation) > 1 else 0] if dilation else 1
            replacement = _EncoderAttention(step, dense)
        elif isinstance(module, _REPLACED):
            replacement = _forward_with_lean_masks if isinstance(module, _STACKS) else _decoder_attention
        else:
            continue
        forwards.replace_forward(module, _NAME, replacement, innermost=True)


def remove(model: Any) -> None:
    forwards.restore_forwards(model, _NAME)


def _check_dilation(dilation: tuple[int, ...], layers: int, dense: bool) -> None:
    if not isinstance(dilation, (tuple, list)) or any(type(step) is not int or step < 1 for step in dilation):
        raise InputError(f"--dilation takes a list of whole numbers, where 1 is no dilation, and not {dilation!r}.")
    if len(dilation) not in (0, 1, layers):
        raise InputError(
            f"--dilation has {len(dilation)} values, and the encoder has {layers} layers. Give one, or one for each."
        )
    if dense and any(step > 1 for step in dilation):
        raise InputError("Dense attention has no window to dilate. Leave --dilation out, or use --attention windowed.")


def _unknown_code(module: torch.nn.Module) -> Iterator[str]:
    """Reasons to think that replacing a forward here would drop what someone else has put there."""
    for layer, children in _ATTENTION_OF.items():
        for path, expected in children.items() if isinstance(module, layer) else ():
            if not any(type(child) is expected for child in module.get_submodule(path).modules()):
                yield f"its {path} is not transformers' {expected.__name__}. {_OWN_ATTENTION}"
    known = next((kind for kind in _REPLACED if isinstance(module, kind)), None)
    if known is None:
        return
    # A stack's subclass may add to it, since its methods still run. An attention module's do not.
    is_changed = type(module).forward is not known.forward if known in _STACKS else type(module) is not known
    if is_changed or inspect.unwrap(known.forward).__module__ != known.__module__:
        yield f"{type(module).__name__} changes transformers' {known.__name__}. {_OWN_ATTENTION}"
    if known in _STACKS and _LEAN_BUILDERS.keys().isdisjoint(inspect.unwrap(type(module).forward).__code__.co_names):
        yield f"this release of transformers builds its masks in an unknown way. {_OWN_ATTENTION}"
    if forwards.has_foreign_forward(module):
        yield "other code has replaced its forward, as Accelerate does. Apply windowed attention before that."


def _refuse_attention_weights(output_attentions: bool | None) -> None:
    if output_attentions:
        raise InputError(
            "output_attentions asks for the attention weights, which windowed and dense attention never hold. "
            "Turn output_attentions off, or use the model's own attention."
        )


@dataclass(frozen=True)
class _EncoderAttention:
    """The forward of Longformer's self-attention, which LED's encoder shares."""

    dilation: int
    dense: bool

    def __call__(
        self,
        module: Any,
        _: Any,
        hidden_states: Tensor,
        attention_mask: Tensor,
        is_index_masked: Tensor | None = None,
        is_index_global_attn: Tensor | None = None,
        is_global_attn: bool | None = None,
        output_attentions: bool = False,
    ) -> tuple[Tensor]:
        """`attention_mask` is negative at padding, zero at local tokens and positive at global ones."""
        _refuse_attention_weights(output_attentions)
        dropout = module.dropout if module.training else 0.0
        is_local = attention_mask == 0
        tokens = GlobalTokens.find(attention_mask > 0) if is_global_attn else None
        bias = _padding_bias(attention_mask >= 0, hidden_states.dtype) if tokens or self.dense else None
        project = _Projector(hidden_states, module.num_heads)
        query, key, value = project(module.query), project(module.key), project(module.value)
        if self.dense:
            output = attend_to_all(query, key, value, bias, dropout)
        else:
            window = Window(module.one_sided_attn_window_size, self.dilation, is_local, tokens)
            output = attend_in_window(query, key, value, window, dropout)
        del query, key, value
        output = output.where(is_local[:, :, None, None], 0)
        if tokens:
            query = module.query_global(tokens.pick(hidden_states)).unflatten(-1, (module.num_heads, -1))
            rows = _attend_globally(module, query, project, bias, dropout).to(output.dtype)
            rows = rows.where(tokens.is_real[:, :, None, None], 0)
            output.scatter_add_(1, tokens.places[:, :, None, None].expand_as(rows), rows)
        return (output.flatten(2),)


def _padding_bias(is_token: Tensor, dtype: torch.dtype) -> Tensor | None:
    """A row of nothing but padding hides nothing, since its output is discarded."""
    visible = is_token | ~is_token.any(1, keepdim=True)
    return None if visible.all() else as_bias(visible, dtype)[:, None, None]


def _decoder_attention(
    module: Any,
    _: Any,
    hidden_states: Tensor,
    key_value_states: Tensor | None = None,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    output_attentions: bool = False,
    past_key_values: Any = None,
) -> tuple[Tensor, None, Any]:
    """The forward of self-attention and cross attention in LED's decoder. In 5.17, `cache` is `past_key_values`."""
    _refuse_attention_weights(output_attentions)
    cache = past_key_values if cache is None else cache
    is_cross = key_value_states is not None
    project = _Projector(hidden_states, module.num_heads)
    query = project(module.q_proj)

    own_cache, is_paired = cache, isinstance(cache, EncoderDecoderCache)
    if is_paired:
        own_cache = cache.cross_attention_cache if is_cross else cache.self_attention_cache
    if is_cross and is_paired and cache.is_updated.get(module.layer_idx):
        key, value = own_cache.layers[module.layer_idx].keys, own_cache.layers[module.layer_idx].values
    else:
        if key_value_states is not None:
            project = _Projector(key_value_states, module.num_heads)
        key, value = project(module.k_proj).transpose(1, 2), project(module.v_proj).transpose(1, 2)
        if cache is not None:
            key, value = own_cache.update(key, value, module.layer_idx)
        if is_cross and is_paired:
            cache.is_updated[module.layer_idx] = True

    causal = attention_mask is not None and attention_mask.shape == (0,)  # See `_causal_flag`.
    dropout = module.dropout if module.training else 0.0
    key, value, bias = key.transpose(1, 2), value.transpose(1, 2), None if causal else attention_mask
    output = attend_to_all(query, key, value, bias, dropout, causal=causal)
    return module.out_proj(output.flatten(2)), None, cache


def _is_plain(layer: nn.Module) -> bool:
    """Whether its weight and bias say all that it does."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and "forward" not in vars(layer)
        and not has_hooks(layer)
    )


class _Projector:
    """Projects one input into heads. Under autocast, each plain layer would otherwise keep a cast of its own."""

    def __init__(self, states: Tensor, heads: int) -> None:
        self.states, self._heads = states, heads

    def __call__(self, layer: nn.Module) -> Tensor:
        return layer(self.cast if _is_plain(layer) else self.states).unflatten(-1, (self._heads, -1))

    @functools.cached_property
    def cast(self) -> Tensor:
        dtype = autocast_dtype(self.states.device)
        return self.states.to(dtype) if dtype and self.states.dtype == torch.float32 else self.states


def _attend_globally(module: Any, query: Tensor, project: _Projector, bias: Tensor | None, dropout: float) -> Tensor:
    """Global tokens attend to every token, through projections of their own. Backward recomputes all of it."""
    count, _, head_dim = query.shape[1:]
    plain = all(_is_plain(layer) and layer.bias is not None for layer in (module.key_global, module.value_global))
    attend = _by_projecting_queries if plain and count < head_dim else _by_projecting_states
    arguments = module, query, project.cast if plain else project.states, bias, dropout
    if not torch.is_grad_enabled():
        return attend(*arguments)
    is_random = dropout > 0 or not plain  # An adapter may have dropout of its own.
    return checkpoint(
        with_current_settings(module, attend), *arguments, use_reentrant=False, preserve_rng_state=is_random
    )


def _by_projecting_states(module: Any, query: Tensor, states: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    project = _Projector(states, module.num_heads)
    return attend_to_all(query, project(module.key_global), project(module.value_global), bias, dropout)


def _by_projecting_queries(module: Any, query: Tensor, states: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """With fewer queries than a head is wide, (q W) x costs less than q (W x), which projects the whole sequence."""
    count, heads, head_dim = query.shape[1:]
    to_key, to_value = module.key_global, module.value_global
    query = query * head_dim**-0.5
    wide = torch.einsum("bghd,hde->bghe", query, to_key.weight.unflatten(0, (heads, -1)))
    # Softmax cancels the keys' bias. It is added so that it gets a gradient, as optimizers and DDP expect.
    offset = torch.einsum("bghd,hd->bgh", query, to_key.bias.unflatten(0, (heads, -1)))
    scores = torch.baddbmm(offset.flatten(1)[..., None], wide.flatten(1, 2), states.mT)
    if bias is not None:
        scores = scores + bias[:, 0].to(scores.dtype)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(scores.dtype)
    weights = torch.nn.functional.dropout(weights, dropout)
    mixed = (weights @ states).unflatten(1, (count, heads))
    output = torch.einsum("bghe,hde->bghd", mixed, to_value.weight.unflatten(0, (heads, -1)))
    return output + weights.sum(-1).view(-1, count, heads, 1) * to_value.bias.unflatten(0, (heads, -1))


def _forward_with_lean_masks(module: torch.nn.Module, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an encoder's or decoder's own forward, without the length-by-length masks that it builds.

    It builds them with functions that it looks up in its module. So a copy of it is run whose globals hold leaner ones.
    Everything else is the installed release's own code, and its module is not changed.
    """
    return _with_lean_builders(type(module).forward)(module, *args, **kwargs)


def _inverted_row(build: _Builder, mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None) -> Tensor:
    return build(mask, dtype, tgt_len=1)


def _bidirectional_row(build: _Builder, inputs_embeds: Tensor, **arguments: Any) -> Tensor | None:
    """All its rows are alike, so ask for that of one query."""
    return build(inputs_embeds=inputs_embeds[:, :1], **arguments)


def _causal_flag(build: _Builder, **arguments: Any) -> Tensor | None:
    """An empty mask stands for a plain triangle, which kernels need no mask for."""
    padding, cache = arguments.get("attention_mask"), arguments.get("cache", arguments.get("past_key_values"))
    is_triangle = (
        getattr(arguments["config"], "is_causal", True)
        and (cache is None or not cache.get_seq_length())
        and (padding is None or (padding.dim() == 2 and padding.all()))
    )
    return arguments["inputs_embeds"].new_empty(0) if is_triangle else build(**arguments)


_LEAN_BUILDERS: dict[str, _Builder] = {
    "_prepare_4d_attention_mask_inverted": _inverted_row,
    "create_bidirectional_mask": _bidirectional_row,
    "create_causal_mask": _causal_flag,
}


def _with_lean_builders(function: Any) -> Callable[..., Any]:
    names, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):  # A decorator holds the next function in its closure.
        lean = types.CellType(_with_lean_builders(wrapped))
        cells = tuple(lean if cell.cell_contents is wrapped else cell for cell in cells or ())
    else:
        names = names | {
            name: functools.partial(builder, names[name]) for name, builder in _LEAN_BUILDERS.items() if name in names
        }
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
