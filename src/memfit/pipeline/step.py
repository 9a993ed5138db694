"""The training step on one rank of a pipeline, which either empties at each update or never does."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from memfit.core.partition import Delivery, lags
from memfit.core.trace import Phase
from memfit.pipeline.stages import Pipelined
from memfit.savers.attention_kernel import pinned_kernel
from memfit.tasks.base.batches import Batch
from memfit.training.order import derived_seed
from memfit.training.step import TrainingStep


class _MicroBatch(NamedTuple):
    loss_of: Callable[[], torch.Tensor]
    seed: int


class PipelineStep(TrainingStep):
    wrapper: Pipelined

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
            _MicroBatch(functools.partial(self._loss, batch, share), derived_seed(seed, "micro-batch", number))
            for number, (batch, share) in enumerate(zip(batches, weights, strict=True))
        ]
        self._take_turns(work, on_phase)
        on_phase("optimizer")
        self.update()
        if not self.job.keep_previous_output:
            self._kept_output = None
        return self._total_loss * (sum(weights) / (self._total_share or 1))

    def _take_turns(self, work: list[_MicroBatch], on_phase: Callable[[Phase], None]) -> None:
        for turn in self.wrapper.turns(len(work)):
            if isinstance(turn, Delivery):
                self.wrapper.deliver(turn)
                continue
            on_phase(turn.phase)
            if turn.phase == "forward":
                self.wrapper.forward(turn.stage, turn.micro_batch, *work[turn.micro_batch])
            else:
                self._backward(turn.stage, turn.micro_batch)

    def _loss(self, batch: Batch, share: float) -> torch.Tensor:
        loss = self._forward(batch) * share
        self._total_loss += loss.detach()
        self._total_share += share
        return self.scaler.scale(loss / self.recipe.copies)

    def _backward(self, stage: int, micro_batch: int) -> None:
        with pinned_kernel(self.recipe):
            self.wrapper.backward(stage, micro_batch)

    def update(self) -> None:
        self.wrapper.add_up_gradients()
        gradients = [weight.grad for weight in self.parameters if weight.grad is not None]
        if self.scaler.is_enabled():
            self._unscale(gradients)
        if self.job.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.job.max_grad_norm, self.wrapper.gradient_norm())
        if gradients:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _unscale(self, gradients: list[torch.Tensor]) -> None:
        """An overflow on any rank must skip the update, and lower the scale, on every rank."""
        sentinel = torch.zeros((), device=self.device, requires_grad=True)
        sentinel.grad = self.scaler.scale(self.wrapper.gradient_norm() * 0)  # NaN after an overflow.
        if gradients:
            gradients[0].add_(sentinel.grad)
        # The scaler learns of overflows only from optimizers, and this rank's may have no weights.
        self.scaler.unscale_(torch.optim.SGD([sentinel]))
        if gradients:
            self.scaler.unscale_(self.optimizer)


class AsyncStep(PipelineStep):
    """Some micro-batches are in flight at each update, so their weights go stale.

    At every tick each stage takes a forward and a backward. An update follows each step's ticks on all ranks at once,
    with whatever gradients each stage has by then. Backward recomputes its forward, as in FTPipe (Eliad et al., 2021).
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._entered: dict[int, _MicroBatch] = {}
        """By the tick at which each did."""
        self._tick = 0
        self._length = 2 * len(self.wrapper.stages) - 2
        needs_spares = self.recipe.staleness != "stale" and self.wrapper.own_stages[0] < len(self.wrapper.stages) - 1
        self._spares = {weight: weight.detach().clone() for weight in self.parameters if needs_spares}
        """The weights before the last update, or those that another like it would give."""

    def drain(self) -> None:
        if self._entered:
            self._run_ticks(self._length, lambda _: None)
            self.update()
        self._copy_to_spares()  # So that a run that resumes here predicts as an unbroken one does.

    def update(self) -> None:
        self._copy_to_spares()
        super().update()
        if self.recipe.staleness == "predict":
            for weight, spare in self._spares.items():
                spare.lerp_(weight.detach(), 2)  # As far again as the update went.

    def _take_turns(self, work: list[_MicroBatch], on_phase: Callable[[Phase], None]) -> None:
        if self.recipe.schedule != "async":  # A forecast times the turns one by one.
            super()._take_turns(work, on_phase)
            return
        self._entered |= dict(enumerate(work, start=self._tick))
        # A short step empties the pipeline, or its micro-batches would meet two updates.
        self._run_ticks(len(work) + self._length * (len(work) < self._length), on_phase)

    def _run_ticks(self, count: int, on_phase: Callable[[Phase], None]) -> None:
        first, end, staleness = self._tick, self._tick + count, self.recipe.staleness
        for tick in range(first, end):
            for stage in self.wrapper.own_stages:
                forward_lag, backward_lag = lags(stage, len(self.wrapper.stages))
                if (entry := tick - forward_lag) in self._entered:
                    on_phase("forward")
                    with self._on_spares(staleness == "predict" and entry + backward_lag >= end):
                        self.wrapper.forward(stage, entry, *self._entered[entry])
                if (entry := tick - backward_lag) in self._entered:
                    on_phase("backward")
                    with self._on_spares(staleness == "stash" and entry + forward_lag < first):
                        self._backward(stage, entry)
            self._deliver(tick)
        self._tick = end
        self._entered = {entry: work for entry, work in self._entered.items() if entry + self._length >= end}

    def _deliver(self, tick: int) -> None:
        stages = len(self.wrapper.stages)
        for stage in range(stages):
            for delivery, lag in zip(
                (Delivery("forward", stage), Delivery("backward", stage)), lags(stage, stages), strict=True
            ):
                if tick - lag in self._entered and 0 <= delivery.receiver < stages:
                    self.wrapper.deliver(delivery)

    def _copy_to_spares(self) -> None:
        for weight, spare in self._spares.items():
            spare.copy_(weight.detach())

    @contextmanager
    def _on_spares(self, is_wanted: bool) -> Iterator[None]:
        current = {weight: weight.data for weight in self._spares if is_wanted}
        for weight in current:
            weight.data = self._spares[weight]
        try:
            yield
        finally:
            for weight, data in current.items():
                weight.data = data
