"""DDP: each device holds the whole model, and gradients are averaged once in each step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from operator import methodcaller
from typing import Any

from memfit.core.job import Job
from memfit.parallel.mesh_strategy import MeshStrategy
from memfit.parallel.strategy import Wrapper, root_around
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.parallel.internals import keep_from_ddp


class DDP(MeshStrategy):
    @property
    def suits_trainer(self) -> bool:
        return not (self.recipe.bucket_view or self.has_inner_axes)

    @classmethod
    def variants(cls, devices: int, node_devices: int, accumulates: bool) -> Iterator[dict[str, Any]]:
        yield from ({}, {"bucket_view": True})

    def spread(self, model: Any, job: Job, mesh: Any, device: Any, move: Any, experts: Any = None) -> Wrapper:
        if self.places_model:
            (move or methodcaller("to", device))(model)
        if mesh is not None and "data" not in mesh.mesh_dim_names:  # Tensor parallelism has all the devices.
            return Wrapper()
        root = root_around(model)
        if experts:
            keep_from_ddp(root, experts.weights())
        return _Replica(root, self.recipe.bucket_view, None if mesh is None else mesh.get_group("data"))

    def saved_fields(self) -> dict[str, Any]:
        return super().saved_fields() | {"gradient_as_bucket_view": self.recipe.bucket_view}


class _Replica(Wrapper):
    def __init__(self, root: Any, bucket_view: bool, group: Any) -> None:
        from torch.nn.parallel import DistributedDataParallel

        # Many models have weights that a batch may not reach: a pooler, an expert, a layer that LayerDrop skips.
        self._root = DistributedDataParallel(
            root, process_group=group, find_unused_parameters=True, gradient_as_bucket_view=bucket_view
        )

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self._root.no_sync()

    def train(self, forward: Callable[[], Any]) -> Any:
        return self._root(forward)


STRATEGY = DDP
