"""DDP: each device holds the whole model, and gradients are averaged once in each step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from memfit.core.job import Job
from memfit.parallel.strategy import BUCKETS, Strategy, Wrapper, root_around


class DDP(Strategy):
    @property
    def suits_trainer(self) -> bool:
        return not self.recipe.bucket_view

    @classmethod
    def variants(cls, devices: int, node_devices: int, accumulates: bool) -> Iterator[dict[str, Any]]:
        yield from ({}, {"bucket_view": True})

    def wrap(self, model: Any, job: Job, device: Any, ranks: Any, move: Any) -> Wrapper:
        from torch.nn.parallel import DistributedDataParallel

        from memfit.simulator import state

        recorder = state.current().recorder if device.type == state.DEVICE_TYPE else None
        first = len(recorder.allocations) if recorder else 0
        # Many models have weights that a batch may not reach: a pooler, an expert, a layer that LayerDrop skips.
        root = DistributedDataParallel(
            root_around(model), find_unused_parameters=True, gradient_as_bucket_view=self.recipe.bucket_view
        )
        if recorder:  # Python cannot reach the buckets, but they are what DDP has just allocated.
            for index in range(first, len(recorder.allocations)):
                recorder.label(index, "gradients", BUCKETS)
        return _Replica(root)

    def saved_fields(self) -> dict[str, Any]:
        return super().saved_fields() | {"gradient_as_bucket_view": self.recipe.bucket_view}


class _Replica(Wrapper):
    def __init__(self, root: Any) -> None:
        self._root = root

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self._root.no_sync()

    def train(self, forward: Callable[[], Any]) -> Any:
        return self._root(forward)


STRATEGY = DDP
