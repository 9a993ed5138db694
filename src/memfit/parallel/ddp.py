"""DDP: each device holds the whole model, and gradients are averaged once in each step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn.parallel import DistributedDataParallel

from memfit.core.job import Recipe
from memfit.parallel.strategy import Root, Strategy


class Replicated(Strategy):
    def __init__(self, model: torch.nn.Module, recipe: Recipe) -> None:
        # Many models have weights that a batch may not reach: a pooler, an expert, a layer that LayerDrop skips.
        self._root = DistributedDataParallel(
            Root(model), find_unused_parameters=True, gradient_as_bucket_view=recipe.bucket_view
        )

    def train(self, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._root(forward)

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self._root.no_sync()
