"""The training step as one graph, which is the same from step to step.

A number from Python may be built into a graph, so those that change are passed as tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla

from memfit.core.trace import Phase
from memfit.tasks.base.batches import Batch
from memfit.tasks.base.task import task_of
from memfit.training.step import TrainingStep, forward_context
from memfit.training.xla.shapes import forward

_LEAST_RATE = 1e-30  # Adam on tensors divides by the rate, and warm-up starts at zero.


class XlaStep(TrainingStep):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_adam = isinstance(self.optimizer, torch.optim.Adam)
        for group in self.optimizer.param_groups if self._is_adam else ():
            group["capturable"] = True  # The count of steps then stays on the device.

    def __call__(
        self,
        batches: Sequence[Batch],
        on_phase: Callable[[Phase], None] = lambda _: None,
        shares: Sequence[float] | None = None,
    ) -> torch.Tensor:
        """The loss is returned on the host, and is the only value that a step reads."""
        total_loss = torch.zeros((), device=self.device)
        for batch, share in zip(batches, shares or [1 / len(batches)] * len(batches), strict=True):
            total_loss += self._accumulate(batch, share, on_phase)
            if self.recipe.grad_accum > 1:  # In one graph, XLA could hold all the micro-batches' activations at once.
                _run_graph(on_phase)
        on_phase("optimizer")
        self.update()
        _run_graph(on_phase)
        return total_loss.cpu()

    def _accumulate(self, batch: Batch, share: float, on_phase: Callable[[Phase], None]) -> torch.Tensor:
        """Its outputs end with it. A graph must produce every tensor that Python still holds."""
        on_phase("forward")
        with forward_context(self.job, self.recipe, self.device):
            loss = forward(functools.partial(task_of(self.job).forward, self.model), batch).loss * self._number(share)
        on_phase("backward")
        # Autograd makes its threads in a process's first backward, and has none for a device that starts after it.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        return loss.detach()

    def update(self) -> None:
        groups = self.optimizer.param_groups if self._is_adam else []
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = self._number(max(group["lr"], _LEAST_RATE))
        try:
            super().update()
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def _number(self, value: float) -> torch.Tensor:
        """Sent as a list of one. torch_xla makes a constant of a lone 0 or 1, and one input of equal numbers."""
        return torch.tensor([value], dtype=torch.float32).to(self.device)[0]


def _run_graph(on_phase: Callable[[Phase], None]) -> None:
    on_phase("execution")
    torch_xla.sync(wait=True)
