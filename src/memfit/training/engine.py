"""How work reaches a device. PyTorch runs each op as it is called, and XLA first gathers them into a graph."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch

from memfit.core.xla import XlaMetrics
from memfit.simulator.internals import local
from memfit.tasks.base.batches import Batch, Extent
from memfit.training.step import TrainingStep


class Engine:
    """This one is PyTorch's own."""

    step_class: type[TrainingStep] = TrainingStep
    phases: tuple[str, ...] = "data", "transfer", "forward", "backward", "optimizer"
    slow_steps = 1
    """The first also sets up kernels and the optimizer's state."""
    steps_to_measure = 2

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waits_to_time = device.type != "cpu"
        self.metrics: XlaMetrics | None = None

    def place(self, model: torch.nn.Module) -> None:
        model.to(self.device)

    def send(self, model: Any, batch: Batch, rows: int, extent: Extent) -> Batch:
        """`rows` and `extent` are the most that a batch of these examples has."""
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def own_randomness(self) -> AbstractContextManager[None]:
        """Afterwards the generators are as they were."""
        if self.device.type == "cpu":
            return torch.random.fork_rng(devices=[])
        return torch.random.fork_rng(devices=[self.device], device_type=self.device.type)

    def counting(self, step: int, warn: Callable[[str], None]) -> AbstractContextManager[None]:
        """Held through each training step, to keep `metrics`."""
        return nullcontext()

    def end_phase(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def memory_bytes(self) -> int:
        if self.device.type == "cpu":
            return psutil.Process().memory_info().rss
        return torch.accelerator.max_memory_allocated(self.device.index)

    def predict(self, model: Any, inputs: Batch, rows: int, wants_logits: bool) -> Any:
        """The model's output for the first `rows`, which are those that `send` was given."""
        return model(**inputs)

    def for_generation(self, model: Any) -> tuple[Any, torch.device]:
        return model, self.device

    def are_finite(self, weights: Iterable[torch.Tensor]) -> bool:
        return all(local(weight).isfinite().all() for weight in weights)

    def weights_to_save(self, model: Any) -> dict[str, Any] | None:
        """None where the model can save its own."""
        return None
