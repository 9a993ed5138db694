"""Windowed attention beside transformers' own: forward and backward, with a window of 512."""

import copy
import functools
from typing import Any

import torch
import transformers
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

from benchmarks.running import Lines, Options
from benchmarks.savers._ratio import Ratio, Run, costs, report
from memfit.savers import windowed_attention


def run(options: Options) -> Lines:
    return report(measure("cpu", options.quick))


def measure(device: str, quick: bool = False) -> list[Ratio]:
    tokens, dropouts, lengths = (512, [0.1], [512]) if quick else (4096, [0.0, 0.1], [4096, 40960])
    ratios = []
    for dropout in dropouts:
        case = f"windowed attention, one layer of width 768, {tokens:,} tokens, dropout {dropout}"
        ratios.append(_compare(case, _layer(768, dropout, device), _layer_run, tokens, device, factor=3))
        case = f"windowed attention, a small Longformer, 2 ragged rows of {tokens:,} tokens, dropout {dropout}"
        ratios.append(_compare(case, _model(dropout, tokens, device), _model_run, tokens, device, factor=2.5))
    for tokens in lengths:
        case = f"windowed attention, one layer of width 256, {tokens:,} tokens, dropout 0.1"
        ratios.append(_alone(case, _layer(256, 0.1, device), _layer_run, tokens, device))
        case = f"windowed attention, a small Longformer, 1 padded row of {tokens:,} tokens, dropout 0.1"
        ratios.append(_alone(case, _model(0.1, tokens, device), functools.partial(_model_run, rows=1), tokens, device))
    return ratios


def _compare(case: str, plain: Any, make_run: Any, tokens: int, device: str, factor: float) -> Ratio:
    saved = copy.deepcopy(plain)
    windowed_attention.apply(saved)
    runs = (make_run(module, tokens, device) for module in (plain, saved))
    return Ratio(case, *costs(*runs, device=device, repeats=2), min_speedup=factor, min_memory_ratio=factor)


def _alone(case: str, module: Any, make_run: Any, tokens: int, device: str) -> Ratio:
    windowed_attention.apply(module)
    return Ratio(case, None, *costs(make_run(module, tokens, device), device=device, repeats=1))


def _config(width: int, dropout: float, tokens: int = 4096) -> Any:
    return transformers.LongformerConfig(
        vocab_size=1000,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_hidden_layers=2,
        attention_window=[512, 512],
        max_position_embeddings=tokens + 2,
        attention_probs_dropout_prob=dropout,
        hidden_dropout_prob=dropout,
    )


def _layer(width: int, dropout: float, device: str) -> Any:
    torch.manual_seed(0)
    return LongformerSelfAttention(_config(width, dropout), layer_id=0).to(device)


def _model(dropout: float, tokens: int, device: str) -> Any:
    torch.manual_seed(0)
    return transformers.LongformerForSequenceClassification(_config(256, dropout, tokens)).to(device).train()


def _layer_run(layer: Any, tokens: int, device: str) -> Run:
    """One row with no padding, whose first token is global."""
    states = torch.randn(1, tokens, layer.embed_dim, device=device, requires_grad=True)
    mask = (torch.arange(tokens, device=device) == 0).float()[None]

    def step() -> None:
        layer(states, mask, mask < 0, mask > 0, True)[0].square().mean().backward()
        layer.zero_grad()
        states.grad = None

    return step


def _model_run(model: Any, tokens: int, device: str, rows: int = 2) -> Run:
    """The last `rows` of: a full row with 8 global tokens, and one that is a quarter padding with 3."""
    places = torch.arange(tokens)
    batch = {
        "input_ids": torch.randint(3, 1000, (2, tokens)),
        "attention_mask": (places < torch.tensor([[tokens], [tokens * 3 // 4]])).long(),
        "global_attention_mask": (places < torch.tensor([[8], [3]])).long(),
        "labels": torch.tensor([0, 1]),
    }
    batch = {name: tensor[-rows:].to(device) for name, tensor in batch.items()}

    def step() -> None:
        model(**batch).loss.backward()
        model.zero_grad()

    return step
