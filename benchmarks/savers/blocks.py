"""Tiling, gradient checkpointing, offload and the step in backward: whole steps of a small Llama."""

from typing import Any

import torch

import memfit
from benchmarks.running import Lines, Options
from benchmarks.savers._ratio import Ratio, Run, costs, llama, report

_LAYERS, _WIDTH, _WORDS = 8, 256, 1000
_LONG, _SHORT = 2048, 64
_FOR_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "tiling": {"tiling": True},
    "checkpointing, half of the blocks": {"checkpoint_blocks": "50%"},
    "checkpointing, selective": {"checkpoint_mode": "selective"},
    "checkpointing": {"checkpointing": True},
    "checkpointing and tiling": {"checkpointing": True, "tiling": True},
}
_OFF_THE_CPU: dict[str, dict[str, Any]] = {
    "checkpointing and offload of activations": {"offload": "activations"},
    "offload of the optimizer's state": {"offload": "optimizer"},
}


def run(options: Options) -> Lines:
    return report(measure("cpu", options.quick))


def measure(device: str, quick: bool = False) -> list[Ratio]:
    cases = _FOR_ACTIVATIONS | ({} if device == "cpu" else _OFF_THE_CPU)
    ratios = _compare(cases, _SHORT if quick else _LONG, device)
    return ratios + _compare({"step in backward": {"step_in_backward": True}}, _SHORT, device)


def _compare(cases: dict[str, dict[str, Any]], tokens: int, device: str) -> list[Ratio]:
    steps = [_step(savers, tokens, device) for savers in ({}, *cases.values())]
    plain, *saved = costs(*steps, device=device, repeats=2)
    names = (f"{name}, a Llama of {_LAYERS} layers, 2 rows of {tokens // 2:,} tokens" for name in cases)
    return [Ratio(name, plain, cost) for name, cost in zip(names, saved, strict=True)]


def _step(savers: dict[str, Any], tokens: int, device: str) -> Run:
    model = llama(_WORDS, _WIDTH, _LAYERS, device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if savers:
        memfit.apply(model, optimizer=optimizer, **savers)
    ids = torch.randint(_WORDS, (2, tokens // 2), device=device)

    def step(ids: torch.Tensor = ids) -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(ids[:, :8])  # Makes the optimizer's state, which the peaks then leave out.
    return step
