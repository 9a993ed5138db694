"""The training step on one rank of a pipeline."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from memfit.core.trace import Phase
from memfit.models.batches import Batch
from memfit.parallel.pipeline.pipelined import Pipelined
from memfit.savers.attention_kernel import pinned_kernel
from memfit.training.order import derived_seed
from memfit.training.step import TrainingStep


class MicroBatch(NamedTuple):
    loss_of: Callable[[], torch.Tensor]
    seed: int


class PipelineStep(TrainingStep):
    spread: Pipelined

    def __call__(
        self,
        batches: Sequence[Batch],
        on_phase: Callable[[Phase], None] = lambda _: None,
        shares: Sequence[float] | None = None,
    ) -> torch.Tensor:
        """The loss is zero on ranks that do not have the last stage."""
        self._total_loss, self._total_share = torch.zeros((), device=self.device), 0.0
        seed, weights = torch.initial_seed(), shares or [1 / len(batches)] * len(batches)
        work = [
            MicroBatch(functools.partial(self._loss, batch, share), derived_seed(seed, "micro-batch", number))
            for number, (batch, share) in enumerate(zip(batches, weights, strict=True))
        ]
        self._take_turns(work, on_phase)
        on_phase("optimizer")
        self.update()
        if not self.job.keep_previous_output:
            self._kept_output = None
        return self._total_loss * (sum(weights) / (self._total_share or 1))

    def _take_turns(self, work: list[MicroBatch], on_phase: Callable[[Phase], None]) -> None:
        for turn in self.spread.turns(len(work)):
            on_phase(turn.phase)
            if turn.phase == "forward":
                self.spread.forward(turn.stage, turn.micro_batch, *work[turn.micro_batch])
            else:
                self._backward(turn.stage, turn.micro_batch)

    def _loss(self, batch: Batch, share: float) -> torch.Tensor:
        loss = self._forward(batch) * share
        self._total_loss += loss.detach()
        self._total_share += share
        return self.scaler.scale(loss / self.recipe.copies)

    def _backward(self, stage: int, micro_batch: int) -> None:
        with pinned_kernel(self.recipe):
            self.spread.backward(stage, micro_batch)

    def update(self) -> None:
        self.spread.add_up_gradients()
        gradients = [weight.grad for weight in self.parameters if weight.grad is not None]
        if self.scaler.is_enabled():
            self._unscale(gradients)
        if self.job.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.job.max_grad_norm, self.spread.gradient_norm())
        if gradients:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _unscale(self, gradients: list[torch.Tensor]) -> None:
        """An overflow on any rank must skip the update, and lower the scale, on every rank."""
        witness = torch.zeros((), device=self.device, requires_grad=True)
        witness.grad = self.scaler.scale(self.spread.gradient_norm() * 0)  # NaN after an overflow.
        if gradients:
            gradients[0].add_(witness.grad)
        # The scaler takes its news only from optimizers, and this rank's may have no weights.
        self.scaler.unscale_(torch.optim.SGD([witness]))
        if gradients:
            self.scaler.unscale_(self.optimizer)
