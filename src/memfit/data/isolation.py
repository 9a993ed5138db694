"""Prove that the examples of a packed row cannot reach each other, on a narrow twin of the model.

The twin has the model's own code and all its layers, with random weights. An example's logits must have a gradient of
exactly zero for every token of the other examples, and must equal its logits when it is alone. Convolutions,
recurrences and hand-built masks all fail that, whatever they are called.
"""

import dataclasses
from typing import Any

import numpy as np
import torch

from memfit.core.errors import InputError, summarise
from memfit.core.job import Job, Recipe
from memfit.data.packing import packed_batch
from memfit.models.build import build_model
from memfit.models.sources import ModelSource

_MAX_PARAMETERS = 100_000_000
_WORDS = 64
_LENGTHS = (5, 6, 4)
_WIDTHS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "embedding_size")
_INNER_WIDTHS = ("intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner", "ffn_hidden_size", "lora_rank")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_TWIN_HEADS, _TWIN_EXPERTS, _INNER_WIDTH = 2, 16, 16


def prove_isolation(source: ModelSource, job: Job, model: Any) -> None:
    """`model` is the job's, on the meta device."""
    reason = "it is too large to try, and a narrower one cannot be built from its config"
    for narrows in (True, False):
        fields = _narrow(model.config.to_dict(), narrows)
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                twin = _twin(dataclasses.replace(source, fields=fields), job, model)
                if twin is None:
                    continue
                leak = _find_leak(twin)
        except Exception as error:
            reason = f"a trial with packed rows failed ({summarise(error)})"
            continue
        if leak is None:
            return
        reason = leak
        break
    raise InputError(
        f"--packing cannot be shown to keep examples apart in {type(model).__name__}: {reason}. Leave --packing out."
    )


def _narrow(fields: dict[str, Any], narrows: bool) -> dict[str, Any]:
    """A small vocabulary and, if it `narrows`, two heads. They keep their width, on which other fields depend."""
    heads = next((fields[name] for name in _HEADS if isinstance(fields.get(name), int)), None)
    narrow = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = _narrow(value, narrows)
        elif name.endswith("_token_id") and value is not None:
            value = 0
        elif type(value) is int and value > 0:
            if name.startswith("vocab_size"):
                value = _WORDS
            elif narrows and name.endswith(_INNER_WIDTHS):
                value = min(value, _INNER_WIDTH)
            elif narrows and name in _EXPERTS:
                value = min(value, max(_TWIN_EXPERTS, fields.get("num_experts_per_tok") or 0))
            elif narrows and heads and name in (*_HEADS, *_KEY_HEADS):
                value = min(value, _TWIN_HEADS)
            elif narrows and heads and name in _WIDTHS:
                # Grouped products need aligned rows, and heads that state their own width allow any.
                value = min(value, _INNER_WIDTH * 4 if fields.get("head_dim") else value // heads * _TWIN_HEADS)
        narrow[name] = value
    return narrow


def _twin(source: ModelSource, job: Job, model: Any) -> Any:
    kept = {"use_cache": job.set["use_cache"]} if "use_cache" in job.set else {}
    job = dataclasses.replace(
        job, set=kept, precision="fp32", seq=sum(_LENGTHS) + 1, eval_generate=None, eval_beams=None
    )
    with torch.device("meta"):
        outline, _ = build_model(source, job, Recipe())
    if {type(module) for module in outline.modules()} != {type(module) for module in model.modules()}:
        return None
    if sum(parameter.numel() for parameter in outline.parameters()) > _MAX_PARAMETERS:
        return None
    torch.default_generator.manual_seed(0)
    with torch.device("cpu"):
        twin, _ = build_model(source, job, Recipe())
    for parameter in twin.requires_grad_(False).parameters():
        if not parameter.any():  # A gate that starts shut would hide what passes it later.
            parameter.normal_(std=0.02)
    return twin.eval()


def _find_leak(twin: Any) -> str | None:
    """With the model's usual attention, and with eager, which builds its mask in another way."""
    if leak := _leak(twin):
        return leak
    twin.set_attn_implementation("eager")
    return _leak(twin)


def _leak(twin: Any) -> str | None:
    examples = np.split(np.arange(1, 1 + sum(_LENGTHS)), np.cumsum(_LENGTHS)[:-1])
    batch = packed_batch([[(ids, ids) for ids in examples]], pad=0, width=sum(_LENGTHS) + 1)
    middle = slice(_LENGTHS[0], _LENGTHS[0] + _LENGTHS[1])
    embedded: list[torch.Tensor] = []

    def watch(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with twin.get_input_embeddings().register_forward_hook(watch):
        logits = twin(**batch).logits[0, middle]
    (gradient,) = torch.autograd.grad(logits, embedded[0], torch.randn_like(logits))
    reaches = gradient.reshape(-1, gradient.shape[-1]).ne(0).any(dim=1)
    if not reaches[middle].all():
        return "an example's tokens cannot be followed through it"
    if reaches.sum() > _LENGTHS[1]:
        return "one example's tokens change the logits of the next"
    alone = twin(input_ids=batch["input_ids"][:, middle]).logits[0]
    if not (logits - alone).abs().max() <= 1e-3 * alone.std():
        return "an example's logits depend on where in the row it lies"
    return None
