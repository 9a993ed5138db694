"""What a training step needs to know of how its model is spread over devices."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")


class Strategy:
    """This one is a model on a single device."""

    is_sharded = False
    """Every rank must then call the model as often as the others, even to evaluate."""
    ranks_per_copy = 1
    """So many neighbouring ranks work on the same micro-batches."""
    communicators: int | None = None
    """The process groups in which this rank uses NCCL, where they depend on the model."""

    def holds(self, weight: torch.nn.Parameter) -> bool:
        return True

    def predict(self, forward: Callable[[], _Result]) -> _Result | None:
        """One call of the model, within `evaluate`. Only the rank that runs its end has a result."""
        return forward()

    def train(self, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`forward` calls the model, and returns its loss."""
        return forward()

    def evaluate(self, work: Callable[[], _Result]) -> _Result:
        return work()

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        """Held through its forward and backward."""
        return nullcontext()

    def waiting_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Weights, each with a gradient that is not yet its `grad`."""
        return iter(())


class Root(torch.nn.Module):
    """What DDP and FSDP wrap. The model keeps its class, and its outputs, which may be lazy, stay out of hooks."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()
