"""The one training step. Predicting, measuring and training all run this code, so they cannot drift apart."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from memfit.core.job import Job, Recipe
from memfit.core.trace import Phase
from memfit.models.config import AUTOCAST_DTYPES, WEIGHT_DTYPES
from memfit.parallel.strategy import Wrapper
from memfit.parallel.zero import stage_of
from memfit.savers.attention_kernel import pinned_kernel
from memfit.savers.order import apply_savers
from memfit.tasks.base.batches import Batch
from memfit.tasks.base.task import task_of
from memfit.training.optimizers import Groups, make_optimizer


@contextmanager
def forward_context(job: Job, recipe: Recipe, device: torch.device) -> Iterator[None]:
    dtype = AUTOCAST_DTYPES.get(job.precision)
    with pinned_kernel(recipe), torch.autocast(device.type, dtype, enabled=dtype is not None):
        yield


def model_inputs(batch: Batch, job: Job, recipe: Recipe) -> Batch:
    if stage_of(recipe) and (dtype := WEIGHT_DTYPES.get(job.precision)):  # As Trainer does under DeepSpeed.
        batch = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in batch.items()}
    if recipe.attention == "flash" and task_of(job).is_causal:
        # Flash takes no mask, and needs none: no token attends to the padding that follows it.
        return {name: tensor for name, tensor in batch.items() if name != "attention_mask"}
    return batch


def model_output(model: Any, batch: Batch, job: Job, recipe: Recipe) -> Any:
    return task_of(job).forward(model, **model_inputs(batch, job, recipe))


class TrainingStep:
    """Accumulate gradients over micro-batches, clip them, update the weights and drop the gradients."""

    def __init__(
        self,
        model: torch.nn.Module,
        job: Job,
        recipe: Recipe,
        device: torch.device,
        groups: Groups | None = None,
        wrapper: Wrapper | None = None,
    ) -> None:
        assert recipe.optimizer_impl is not None
        self.model = model
        self.job = job
        self.recipe = recipe
        self.device = device
        self.wrapper = wrapper or Wrapper()
        self.parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad and self.wrapper.holds(parameter)
        ]
        self.optimizer = make_optimizer(self.parameters, job, recipe.optimizer_impl, groups)
        if not self.wrapper.is_sharded:  # FSDP offloads by itself.
            apply_savers(job, recipe, optimizer=self.optimizer)
        self.scaler = torch.amp.GradScaler(device.type, enabled=job.precision == "amp-fp16")
        if self.wrapper.is_sharded and "optimizer" in recipe.offload:
            # The scale stays where it is first used. From the card, GradScaler would copy it and its overflow flag
            # to these gradients on the host without waiting, and read them at once (`_MultiDeviceReplicator`, 2.13).
            self.scaler.scale(torch.zeros((), device="cpu"))
        self._kept_output: Any = None
        self.widens_logits = job.precision in AUTOCAST_DTYPES and not job.keep_outputs and not recipe.defers_logits
        """As Accelerate does for Trainer, whose step is the one that flags describe. `train` has no need to."""

    def __call__(
        self,
        batches: Sequence[Batch],
        on_phase: Callable[[Phase], None] = lambda _: None,
        shares: Sequence[float] | None = None,
    ) -> torch.Tensor:
        """Returns the mean loss. `shares` weigh the micro-batches, which otherwise count alike."""
        total_loss = torch.zeros((), device=self.device)
        shares = shares or [1 / len(batches)] * len(batches)
        for number, (batch, share) in enumerate(zip(batches, shares, strict=True), start=1):
            with self.wrapper.micro_batch(is_last=number == len(batches)):
                on_phase("forward")
                loss = self.wrapper.train(functools.partial(self._forward, batch)) * share
                on_phase("backward")
                with pinned_kernel(self.recipe):  # Checkpointing runs attention again.
                    self.scaler.scale(loss).backward()
            total_loss += loss.detach()
        on_phase("optimizer")
        self.update()
        if not self.job.keep_previous_output:
            self._kept_output = None
        return total_loss

    def start_unscaled(self) -> None:
        """At the usual scale of the loss, the first fp16 steps overflow, and make no optimizer state."""
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=1.0, enabled=self.scaler.is_enabled())

    @property
    def has_skipped_update(self) -> bool:
        """Since `start_unscaled`."""
        return self.scaler.get_scale() < 1

    def drain(self) -> None:
        """Finish whatever is under way, before the model is evaluated or saved."""

    def _forward(self, batch: Batch) -> torch.Tensor:
        with forward_context(self.job, self.recipe, self.device):
            output = model_output(self.model, batch, self.job, self.recipe)
        if self.job.keep_outputs:
            self._kept_output = output
        if self.widens_logits and torch.is_tensor(logits := getattr(output, "logits", None)):
            logits.float()
        return output.loss

    def update(self) -> None:
        self.wrapper.finish_gradients(self.parameters)
        if self.job.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            self.wrapper.clip(self.parameters, self.job.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
