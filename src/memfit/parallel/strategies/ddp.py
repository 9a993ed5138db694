"""DDP: each device holds the whole model, and gradients are averaged once in each step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from memfit.core.job import Job
from memfit.parallel.strategy import Strategy, Wrapper, root_around


class DDP(Strategy):
    takes_mesh = True

    @property
    def suits_trainer(self) -> bool:
        return not self.recipe.bucket_view

    @classmethod
    def variants(cls, devices: int, node_devices: int, accumulates: bool) -> Iterator[dict[str, Any]]:
        yield from ({}, {"bucket_view": True})

    def wrap(self, model: Any, job: Job, device: Any, ranks: Any, move: Any) -> Wrapper:
        return _Replica(model, self.recipe.bucket_view)

    def saved_fields(self) -> dict[str, Any]:
        return super().saved_fields() | {"gradient_as_bucket_view": self.recipe.bucket_view}


class _Replica(Wrapper):
    def __init__(self, model: Any, bucket_view: bool) -> None:
        from torch.nn.parallel import DistributedDataParallel

        # Many models have weights that a batch may not reach: a pooler, an expert, a layer that LayerDrop skips.
        self._root = DistributedDataParallel(
            root_around(model), find_unused_parameters=True, gradient_as_bucket_view=bucket_view
        )

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self._root.no_sync()

    def train(self, forward: Callable[[], Any]) -> Any:
        return self._root(forward)


STRATEGY = DDP
