"""Several examples in each row, and the proof that they cannot reach each other.

A packed batch has no attention mask. Its positions start again at each example, and transformers builds from them a
mask that keeps the examples apart. That is checked on a narrow twin of the model, with its own code, all its layers and
random weights. An example's logits must have a gradient of exactly zero for every token of the other examples, and must
equal its logits when it is alone. Convolutions, recurrences and hand-built masks all fail, whatever they are called.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from memfit.core.errors import InputError, summarise
from memfit.core.job import Job
from memfit.data.batches import Examples, padded
from memfit.data.store import Array, Example, Store, cached_store
from memfit.data.tokenizing import Setup
from memfit.models.sources import ModelSource
from memfit.tasks.base.batches import IGNORED_LABEL, Batch, Extent
from memfit.tasks.base.resolve import resolve

_EXAMPLES_AT_ONCE = 4096
_MAX_PARAMETERS = 100_000_000
_WORDS = 64
_LENGTHS = (5, 6, 4)
_WIDTHS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "embedding_size")
_INNER_WIDTHS = ("intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner", "ffn_hidden_size", "lora_rank")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_TWIN_HEADS, _TWIN_EXPERTS, _INNER_WIDTH = 2, 16, 16


class Packed(Examples):
    def __init__(self, examples: Store, setup: Setup) -> None:
        self._examples, self._pad, self._width = examples, setup.tokenizer.pad_token_id, setup.seq
        self._rows = cached_store(("packed", examples.digest, setup.seq), _best_fit(examples, setup))
        self.extent, self.digest = Extent(setup.seq, None, is_padded=True), examples.digest
        filled = examples.token_count / (len(self) * setup.seq)
        self.note = f"{len(examples):,} examples are packed into {len(self):,} rows, which are {filled:.0%} full."

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        rows = [[self._example(member) for member in self._rows.get("members", index).tolist()] for index in indices]
        return _packed_batch(rows, self._pad, self._width)

    def _example(self, index: int) -> tuple[Array, Array]:
        ids = self._examples.get("input_ids", index)
        if "is_answer" not in self._examples:
            return ids, ids
        return ids, np.where(self._examples.get("is_answer", index), ids, IGNORED_LABEL)


def _packed_batch(rows: Sequence[Sequence[tuple[Array, Array]]], pad: int, width: int) -> Batch:
    """Each row is its examples' ids and labels. The padding is like one more example, with no labels."""
    ids, labels, positions = [], [], []
    for row in rows:
        lengths = [len(example) for example, _ in row]
        ids.append(np.concatenate([example for example, _ in row]))
        labels.append(np.concatenate([part for _, scored in row for part in ([IGNORED_LABEL], scored[1:])]))
        positions.append(np.concatenate([np.arange(length) for length in (*lengths, width - sum(lengths))]))
    return {
        "input_ids": padded(ids, pad, width),
        "position_ids": padded(positions, 0, width),
        "labels": padded(labels, IGNORED_LABEL, width),
    }


def _best_fit(examples: Store, setup: Setup) -> Iterator[Example]:
    """Longest first, each into the fullest row that has room. No example is split."""
    for first in range(0, len(examples), _EXAMPLES_AT_ONCE):
        indices = range(first, min(first + _EXAMPLES_AT_ONCE, len(examples)))
        lengths = {index: len(examples.get("input_ids", index)) for index in indices}
        rows: list[list[int]] = []
        rooms: list[tuple[int, int]] = []
        for index in sorted(indices, key=lambda index: -lengths[index]):
            if (place := bisect.bisect_left(rooms, (lengths[index], 0))) == len(rooms):
                rooms.append((setup.seq, len(rows)))
                rows.append([])
            room, row = rooms.pop(place)
            rows[row].append(index)
            bisect.insort(rooms, (room - lengths[index], row))
        setup.progress("Packing", indices.stop, len(examples))
        yield from ({"members": row} for row in rows)


def prove_isolation(source: ModelSource, job: Job, model: Any) -> None:
    """`model` is the job's, on the meta device."""
    reason = "it is too large to try, and a narrower one cannot be built from its config"
    for narrows in (True, False):
        fields = _narrow(model.config.to_dict(), narrows)
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                twin = _twin(replace(source, fields=fields), job, model)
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
                # Grouped matmuls need aligned rows, and heads that state their own width allow any.
                value = min(value, _INNER_WIDTH * 4 if fields.get("head_dim") else value // heads * _TWIN_HEADS)
        narrow[name] = value
    return narrow


def _twin(source: ModelSource, job: Job, model: Any) -> Any:
    kept = {"use_cache": job.set["use_cache"]} if "use_cache" in job.set else {}
    flags = {name: getattr(job, name) for name in ("window", "dilation", "dense_attention", "trust_remote_code")}
    resolved = resolve(source, Job(job.model, job.task, sum(_LENGTHS) + 1, precision="fp32", set=kept, **flags))
    outline = resolved.outline
    if {type(module) for module in outline.modules()} != {type(module) for module in model.modules()}:
        return None
    if sum(parameter.numel() for parameter in outline.parameters()) > _MAX_PARAMETERS:
        return None
    torch.default_generator.manual_seed(0)
    with torch.device("cpu"):
        twin = resolved.build_model()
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
    batch = _packed_batch([[(ids, ids) for ids in examples]], pad=0, width=sum(_LENGTHS) + 1)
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
