"""Behaviour that no option expresses, patched into the simulated step, to test whether it explains a miss.

This runs in the simulator's process. Each patch lasts until its `ExitStack` closes.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from memfit.api.request import Request
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.forecast import Forecast
from memfit.core.trace import Trace
from memfit.estimation import estimator
from memfit.estimation.forecast import judge
from memfit.models.config import AUTOCAST_DTYPES
from memfit.simulator import state, storage
from memfit.training.workload import Workload


def forecast_with(causes: list[str], request: Request, device: Device) -> Forecast:
    with ExitStack() as patches:
        for cause in filter(_PATCHES.__contains__, causes):
            _PATCHES[cause](patches)
        return estimator.forecast_job(request.source, request.job, request.recipe, device)


def peaks_with_older_loading(request: Request, card: Device, leads: Sequence[float]) -> list[int | None]:
    """The whole device's peak for each lead, or None where it runs out of memory."""
    trace = estimator.simulate_job(request.source, request.job, request.recipe, card).trace
    replays = (judge(_loaded_ahead(trace, lead), card, AllocatorSettings()).on_card for lead in leads)
    return [None if each.out_of_memory else each.peak_reserved_bytes + card.context_bytes for each in replays]


def _loaded_ahead(trace: Trace, lead: float) -> Trace:
    """As transformers 5.0 loads, with peft 0.19, which does not empty the cache after its cast."""
    events, allocations = trace.steps[0], trace.allocations
    cast = next(n for n, event in enumerate(events) if event >= 0 and "prepare_model" in allocations[event].site.line)
    weights = [event for event in events[2:cast] if event >= 0 and allocations[event].dtype == "float16"]
    places, order, read = {event: n for n, event in enumerate(weights, start=1)}, [], 0
    for event in events:
        if event in places:
            reach = int(lead * places[event])
            order, read = order + weights[read:reach], reach
        else:
            order.append(event)
    return dataclasses.replace(trace, steps=(tuple(order), *trace.steps[1:]), cache_emptied_before=frozenset())


def _zero_gradients_in_place(patches: ExitStack) -> None:
    zero_grad = functools.partialmethod(torch.optim.Optimizer.zero_grad, set_to_none=False)
    patches.enter_context(patch.object(torch.optim.Optimizer, "zero_grad", zero_grad))


def _autocast_over_bf16(patches: ExitStack) -> None:
    patches.enter_context(patch.dict(AUTOCAST_DTYPES, bf16=torch.bfloat16))


def _copy_logits_to_shift_them(patches: ExitStack) -> None:
    """transformers 4.48.1: loss/loss_utils.py, and modeling_gpt_bigcode.py, which did not upcast."""

    def loss(logits: torch.Tensor, labels: torch.Tensor, upcast: bool, **_: Any) -> torch.Tensor:
        logits = logits.float() if upcast else logits
        shifted_logits, shifted_labels = logits[:, :-1].contiguous(), labels[:, 1:].contiguous()
        return torch.nn.functional.cross_entropy(shifted_logits.flatten(0, 1), shifted_labels.flatten())

    def replace_loss(_: Any, workload: Workload) -> Workload:
        model = workload.base_model
        model.loss_function = functools.partial(loss, upcast=model.config.model_type != "gpt_bigcode")
        return workload

    _after(patches, Workload, "build", replace_loss)


def _keep_softmax_input(patches: ExitStack) -> None:
    """Before torch 1.11, `_softmax_backward_data` took the input itself, where it now takes its dtype."""
    softmax = torch.nn.functional.softmax

    def keeping(scores: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return softmax(_Saved.apply(scores), *arguments, **keywords)

    patches.enter_context(patch.object(torch.nn.functional, "softmax", keeping))


def _remove_head(patches: ExitStack) -> None:
    def headless(_: Any, workload: Workload) -> Workload:
        return dataclasses.replace(workload, model=_MeanSquareLoss(workload.base_model.base_model))

    _after(patches, Workload, "build", headless)


def _inherit_workspaces(patches: ExitStack) -> None:
    move_to_device = estimator.move_to_device

    def move(model: torch.nn.Module) -> None:
        square = torch.ones(2, 2, device=state.current().torch_device, requires_grad=True)
        (square @ square).sum().backward()
        del square
        move_to_device(model)

    patches.enter_context(patch.object(estimator, "move_to_device", move))


def _build_in_bf16_then_cast(patches: ExitStack) -> None:
    move_to_device = estimator.move_to_device

    def move(model: torch.nn.Module) -> None:
        device = state.current().torch_device
        halves = [torch.empty(weight.shape, dtype=torch.bfloat16, device=device) for weight in model.parameters()]
        for weight in model.parameters():
            storage.record(weight)
            del halves[0]
        move_to_device(model)

    patches.enter_context(patch.object(estimator, "move_to_device", move))


_PATCHES = {
    "no-head": _remove_head,
    "autocast": _autocast_over_bf16,
    "shared-process": _inherit_workspaces,
    "cast-after-loading": _build_in_bf16_then_cast,
    "old-loss": _copy_logits_to_shift_them,
    "zeroed-gradients": _zero_gradients_in_place,
    "old-softmax": _keep_softmax_input,
}


class _Saved(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _MeanSquareLoss(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, **_: Any) -> Any:
        output = self.encoder(input_ids=input_ids)
        return types.SimpleNamespace(output=output, loss=output.last_hidden_state.float().pow(2).mean())


def _after(patches: ExitStack, owner: type, method: str, then: Callable[[Any, Any], Any]) -> None:
    """Pass a method's first argument and its result through `then`."""
    original = getattr(owner, method)

    def patched(first: Any, *arguments: Any, **keywords: Any) -> Any:
        return then(first, original(first, *arguments, **keywords))

    patches.enter_context(patch.object(owner, method, patched))
