"""Train a small model with savers and without, and find the largest relative difference between the two."""

import copy
import functools
from typing import Any

import torch
from small_configs import small_case

import memfit
from memfit.core.catalogue import find_device
from memfit.tasks.base.batches import Batch
from memfit.tasks.base.resolve import resolve
from memfit.training.workload import Workload

TOLERANCE = 1e-4

Results = dict[str, torch.Tensor]


def small_model(model_type: str, device: str = "cpu", dropout: bool = False, **job: Any) -> tuple[Any, Batch]:
    """A seeded model in training mode, and a batch whose rows differ."""
    case = small_case(model_type, **job)
    torch.manual_seed(0)
    workload = Workload.build(resolve(case.source, case.job, case.recipe, "cpu"), find_device("cpu"))
    workload = workload.loaded(torch.device(device))
    (batch,) = workload.load_batches(torch.device(device))
    for name in {"input_ids", "pixel_values"} & batch.keys():
        batch[name][1, ..., :20] = batch[name][1, ..., :20].flip(-1)
    for name, parameter in workload.model.named_parameters():
        if "lora_B" in name:  # They start at zero, which would leave the other halves no gradient.
            torch.nn.init.normal_(parameter, std=0.05)
    for module in () if dropout else workload.model.modules():
        for name, value in vars(module).items():
            if type(value) is float and ("drop" in name or (name == "p" and "Drop" in type(module).__name__)):
                setattr(module, name, 0.0)
    return workload.model, batch


def train(
    model: Any, batch: Batch, optimizer_class: Any = None, amp: Any = None, steps: int = 2, **savers: Any
) -> Results:
    """Each step's loss and gradients, and the sum of the updates, on a copy of the model."""
    model = copy.deepcopy(model)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    before = {name: weight.detach().clone() for name, weight in trained.items()}
    # Adam's usual eps turns the rounding noise of a zero gradient into a full-sized update, and at a usual
    # learning rate a weight's last bit is more than 1e-4 of its update.
    optimizer = (optimizer_class or functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-3))(trained.values())
    results: Results = {}
    for name, weight in trained.items():  # First, since a step in backward drops the gradients.
        weight.register_post_accumulate_grad_hook(functools.partial(_note_gradient, results, name))
    if savers:
        memfit.apply(model, optimizer=optimizer, **savers)
    torch.manual_seed(1)
    for step in range(steps):
        with torch.autocast(next(iter(batch.values())).device.type, amp, enabled=amp is not None):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results[f"loss/{step}"] = loss.detach()
    return results | {f"update/{name}": weight.detach() - before[name] for name, weight in trained.items()}


def worst_difference(plain: Results, saved: Results) -> tuple[float, str]:
    """Each tensor against its own norm. One that is only rounding noise is set against a thousandth of the largest."""
    if plain.keys() != saved.keys():
        return float("inf"), min(plain.keys() ^ saved.keys())
    largest: dict[str, float] = {}
    for name, tensor in plain.items():
        kind = name.partition("/")[0]
        largest[kind] = max(largest.get(kind, 0.0), tensor.float().norm().item())

    def difference(name: str) -> float:
        scale = max(plain[name].float().norm().item(), largest[name.partition("/")[0]] / 1000, 1e-30)
        return (saved[name] - plain[name]).float().norm().nan_to_num(torch.inf).item() / scale

    return max((difference(name), name) for name in plain)


def _note_gradient(results: Results, name: str, weight: torch.Tensor) -> None:
    step = sum(key.startswith("loss/") for key in results)
    results[f"gradient {step}/{name}"] = weight.grad.clone()
