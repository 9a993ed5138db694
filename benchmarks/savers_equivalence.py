"""Train a small model with savers and without, and find the largest relative difference between the two.

python benchmarks/savers_equivalence.py             tiling and checkpointing on every architecture
python benchmarks/savers_equivalence.py llama t5    only on these
"""

import copy
import functools
import os
import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from architectures import _isolated, small_case

import memfit
from memfit.core.catalogue import find_device
from memfit.savers.order import SAVERS
from memfit.tasks.batches import Batch
from memfit.tasks.task import model_types
from memfit.training.workload import Workload

TOLERANCE = 1e-4
_SURVEYED = {
    "tiling": {"tile_tokens": 100},
    "checkpointing": {"checkpoint_blocks": "50%", "checkpoint_mode": "selective"},
}

Results = dict[str, torch.Tensor]


def small_model(model_type: str, device: str = "cpu", dropout: bool = False, **job: Any) -> tuple[Any, Batch]:
    """A seeded model in training mode, and a batch whose rows differ."""
    case = small_case(model_type, **job)
    torch.manual_seed(0)
    workload = Workload.build(case.source, case.job, case.recipe, find_device("cpu")).loaded(torch.device(device))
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


def _survey(model_type: str) -> dict[str, str]:
    model, batch = small_model(model_type)
    # One step: in Gemma 4, a change in the weights' last bit moves the second step's gradients by 1%.
    plain, outcomes = train(model, batch, steps=1), {}
    for name, savers in _SURVEYED.items():
        try:
            difference, where = worst_difference(plain, train(model, batch, steps=1, **savers))
            outcomes[name] = "agrees" if difference <= TOLERANCE else f"DIFFERS: by {difference:.1e} in {where}"
        except memfit.InputError as refusal:
            outcomes[name] = f"refuses: {refusal}"
        except Exception as error:
            outcomes[name] = f"FAILS: {error!r:.300}"
    return outcomes


def main(chosen: list[str]) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for saver in SAVERS:  # Imported once, and not in each process.
        _ = saver.code
    counts: Counter[str] = Counter()
    for model_type in chosen or model_types():
        outcomes = _isolated(_survey, model_type)
        print(model_type, outcomes, flush=True)
        for name, outcome in outcomes.items() if isinstance(outcomes, dict) else ():
            counts[f"{name} {outcome.partition(':')[0]}"] += 1
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main(sys.argv[1:])
