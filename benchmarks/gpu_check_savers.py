"""The savers beside the plain model on a real device. Runs in a worker of `gpu_check.py`."""

import importlib

import torch
from gpu_check_jobs import SAVER_CASES
from savers_equivalence import TOLERANCE, small_model, train, worst_difference

Rows = list[tuple[str, str]]
"""A status and a remark for each line of the report."""


def warm_up() -> None:
    """Calling it makes a worker import this module."""


def equivalence(name: str, device: str) -> Rows:
    model_type, dropout, savers = SAVER_CASES["equivalence"][name]
    job = {"global_tokens": 3} if "attention" in savers else {}
    model, batch = small_model(model_type, device, dropout, **job)
    difference, where = worst_difference(train(model, batch), train(model, batch, **savers))
    return [("ok" if difference <= TOLERANCE else "MISS", f"It differs by at most {difference:.1e}, in {where}.")]


def cost(name: str, device: str) -> Rows:
    """The targets are the CPU's, so a GPU's figures are reported and not judged."""
    try:
        ratios = importlib.import_module(SAVER_CASES["cost"][name]).measure(device)
    except torch.OutOfMemoryError:
        return [("skipped", "The comparison needs more memory than this card has free.")]
    return [("measured", str(ratio).removesuffix(" (MISSED)")) for ratio in ratios]
