"""The training step under ZeRO, as Trainer and Accelerate drive DeepSpeed's engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from memfit.core.job import Job, Recipe
from memfit.core.trace import Phase
from memfit.parallel import zero_engine
from memfit.parallel.zero import stage_of
from memfit.savers.attention_kernel import pinned_kernel
from memfit.tasks.base.batches import Batch
from memfit.training.optimizers import Groups, decay_groups, make_optimizer
from memfit.training.step import TrainingStep


def isolated(recipe: Recipe, device: torch.device) -> AbstractContextManager[None]:
    """Round all of a job, from before its model is loaded."""
    return zero_engine.isolated(device) if stage_of(recipe) else nullcontext()


class ZeroStep(TrainingStep):
    """The engine scales the loss, reduces and clips the gradients, and updates the weights."""

    def __init__(
        self, model: Any, job: Job, recipe: Recipe, device: torch.device, groups: Groups | None, wrapper: Any
    ) -> None:
        assert recipe.optimizer_impl is not None
        self.job, self.recipe, self.device, self.wrapper = job, recipe, device, wrapper
        self.parameters = [weight for weight in model.parameters() if weight.requires_grad]
        groups = groups or decay_groups(model, 0.0)  # Trainer's two. ZeRO flattens and divides each apart.
        self.optimizer = make_optimizer(self.parameters, job, recipe.optimizer_impl, groups)
        if "optimizer" in recipe.offload:  # accelerate/utils/deepspeed.py, `map_pytorch_optim_to_deepspeed`, 1.16
            from deepspeed.ops.adam import DeepSpeedCPUAdam

            self.optimizer = DeepSpeedCPUAdam(self.optimizer.param_groups, adamw_mode=job.optimizer == "adamw")
        self._engine = self.model = wrapper.start(self.optimizer)
        self._kept_output, self.widens_logits = None, False

    def __call__(
        self,
        batches: Sequence[Batch],
        on_phase: Callable[[Phase], None] = lambda _: None,
        shares: Sequence[float] | None = None,
    ) -> torch.Tensor:
        total_loss = torch.zeros((), device=self.device)
        shares = shares or [1 / len(batches)] * len(batches)
        for number, (batch, share) in enumerate(zip(batches, shares, strict=True), start=1):
            on_phase("forward")
            loss = self._forward(batch) * share
            on_phase("backward")
            self._engine.set_gradient_accumulation_boundary(number == len(batches))
            with pinned_kernel(self.recipe):
                self._engine.backward(loss, scale_wrt_gas=False)
            total_loss += loss.detach()
        on_phase("optimizer")
        self._engine.step()
        if not self.job.keep_previous_output:
            self._kept_output = None
        return total_loss

    def start_unscaled(self) -> None:
        if (scaler := self._engine.optimizer.loss_scaler).dynamic:
            scaler.cur_scale, scaler.raise_error_at_min_scale = 1.0, False

    @property
    def has_skipped_update(self) -> bool:
        return self._engine.skipped_steps > 0
