"""The chunked loss beside plain transformers and `F.linear_cross_entropy`."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.running import Lines, Options
from benchmarks.savers._ratio import Ratio, Run, costs, llama, report
from memfit.savers import chunked_loss

_WORDS, _ROWS, _SEQ, _WIDTH = 64_000, 8, 512, 256


def run(options: Options) -> Lines:
    return report(measure("cpu", options.quick))


def measure(device: str, quick: bool = False) -> list[Ratio]:
    shape = (1, 16) if quick else (_ROWS, _SEQ)
    ids = torch.randint(_WORDS, shape, generator=torch.Generator().manual_seed(1)).to(device)
    return [*_head(ids, device), _whole_model(ids, device)]


def _head(ids: torch.Tensor, device: str) -> list[Ratio]:
    """A model with no layers, given its embeddings, is its head alone, and goes through the saver as users' do."""
    plain = llama(_WORDS, _WIDTH, 0, device)
    hidden = torch.randn(*ids.shape, _WIDTH, device=device, requires_grad=True)
    plain.model.norm = torch.nn.Identity()
    saved = _with_saver(plain)

    def step_of(model: Any, loss: Callable[[Any], torch.Tensor]) -> Run:
        def step() -> None:
            loss(model).backward()
            model.zero_grad()
            hidden.grad = None

        return step

    def own_loss(model: Any) -> torch.Tensor:
        return model(inputs_embeds=hidden, labels=ids).loss

    def pytorchs_loss(model: Any) -> torch.Tensor:
        targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
        options = torch.nn.LinearCrossEntropyOptions()
        weight = model.lm_head.weight
        return torch.nn.functional.linear_cross_entropy(hidden.flatten(0, 1), weight, targets, options=options)

    runs = [step_of(plain, own_loss), step_of(saved, own_loss)]
    runs += [step_of(plain, pytorchs_loss)] if hasattr(torch.nn, "LinearCrossEntropyOptions") else []
    plain_cost, saved_cost, *pytorchs = costs(*runs, device=device, repeats=1)
    return [
        Ratio("chunked loss, the head", plain_cost, saved_cost, min_memory_ratio=10),
        *(Ratio("F.linear_cross_entropy (PyTorch's own), the same head", plain_cost, cost) for cost in pytorchs),
    ]


def _whole_model(ids: torch.Tensor, device: str) -> Ratio:
    plain = llama(_WORDS, _WIDTH, 2, device)

    def step_of(model: Any) -> Run:
        def step() -> None:
            model(input_ids=ids, labels=ids).loss.backward()
            model.zero_grad()

        return step

    pair = costs(step_of(plain), step_of(_with_saver(plain)), device=device, repeats=1)
    return Ratio("chunked loss, a Llama of 2 layers", *pair, min_speedup=0.95, min_memory_ratio=8)


def _with_saver(plain: Any) -> Any:
    saved = copy.deepcopy(plain)
    chunked_loss.apply(saved)
    return saved
