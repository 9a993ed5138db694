"""Put a model on a mesh: the order of the transforms, and what the step must then do across the ranks of one copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from memfit.core.errors import MemfitError
from memfit.core.job import Job, Recipe
from memfit.models.quantization import Move
from memfit.parallel.context import SplitSequences
from memfit.parallel.cuts import cuts_of
from memfit.parallel.experts import SplitExperts
from memfit.parallel.internals import freeing_sums_at_once
from memfit.parallel.ranks import mesh_of
from memfit.parallel.strategy import Wrapper
from memfit.parallel.tensor import split_matmuls
from memfit.parallel.tensor_plan import TensorPlan
from memfit.simulator import state
from memfit.simulator.internals import local

_AGREEMENT = 0.05  # Kernels that add in no fixed order leave 16-bit gradients far closer than this.


def parallelize(strategy: Any, model: Any, job: Job, device: torch.device, move: Move | None) -> Wrapper:
    """The model has its savers and adapters. `strategy` is a `MeshStrategy`."""
    recipe, sizes = strategy.recipe, strategy.mesh()
    mesh = strategy.device_mesh(device)
    plan = sequences = experts = None
    if sizes.tensor > 1:
        plan = TensorPlan.of(model, recipe)
        split_matmuls(model, plan, job, mesh["tensor"])
    if sizes.context > 1:
        sequences = SplitSequences(model, job, recipe, _context_mesh(recipe, device))
    if sizes.expert > 1:
        experts = SplitExperts(model, recipe, device)
    copies = strategy.spread(model, job, mesh, device, move, experts)
    gradients = _SlicedGradients(model, plan, experts, mesh) if plan or experts else None
    return _OnMesh(copies, recipe, job, device, sequences, gradients)


def _context_mesh(recipe: Recipe, device: torch.device) -> DeviceMesh:
    """For the weights, these ranks are part of the data or shard axis."""
    axes = {"copy": recipe.copies, "context": recipe.mesh.context, "tensor": recipe.mesh.tensor}
    return mesh_of(device, {name: size for name, size in axes.items() if size > 1})["context"]


class _SlicedGradients:
    """Under tensor or expert parallelism a rank has a slice of some gradients, a term of others, and the rest whole."""

    def __init__(self, model: Any, plan: TensorPlan | None, experts: SplitExperts | None, mesh: DeviceMesh) -> None:
        styles = plan.styles if plan else {}
        summed = [module for module, style in styles.items() if style == "replicated_with_grad_allreduce"]
        self._summed = [weight for module in summed for weight in module.parameters()]
        self._sliced = cuts_of(model)
        self._unchecked = {name: weight for name, weight in model.named_parameters() if weight not in self._sliced}
        self._experts, self._group = experts, mesh.get_group("tensor") if plan else None
        self._shards = mesh.get_group("shard") if "shard" in (mesh.mesh_dim_names or ()) else None

    def finish(self, weights: Sequence[Tensor], may_overflow: bool) -> None:
        for gradient in _gradients(self._summed):
            dist.all_reduce(gradient, group=self._group)
        if self._experts:
            self._experts.average_gradients()
        if self._group and self._unchecked and not state.running:
            self._check_copies()
        if may_overflow:  # If one slice has, the scaler must skip the update on every rank.
            nan_or_zero = 0 * self.norm(weights)
            for gradient in _gradients(weights)[:1]:
                gradient.add_(nan_or_zero)

    def norm(self, weights: Sequence[Tensor]) -> Tensor:
        routed = self._experts.weights() if self._experts else set()
        dense = [each for each in weights if each not in routed]
        sliced, whole = (
            torch.nn.utils.get_total_norm(_gradients([each for each in dense if (each in self._sliced) == is_sliced]))
            for is_sliced in (True, False)
        )
        slices = self._group.size() if self._group else 1
        square = (sliced.float().square() + whole.float().square() / slices).reshape(1)
        for group in filter(None, (self._group, self._shards)):
            dist.all_reduce(square, group=group)
        if self._experts and (gradients := _gradients([each for each in weights if each in routed])):
            square = square + self._experts.squared_norm(gradients)
        return square.sqrt()[0]

    def _check_copies(self) -> None:
        """Plans are written for inference, and one that misses a weight among the heads would train it wrongly."""
        trained = {name: weight.grad for name, weight in self._unchecked.items() if weight.grad is not None}
        norms = [float(torch.linalg.vector_norm(local(gradient), dtype=torch.float32)) for gradient in trained.values()]
        least, most = torch.tensor(norms, device="cpu"), torch.tensor(norms, device="cpu")
        dist.all_reduce(least, dist.ReduceOp.MIN, self._group)
        dist.all_reduce(most, dist.ReduceOp.MAX, self._group)
        for name, differs in zip(trained, (most - least > _AGREEMENT * most).tolist(), strict=True):
            if differs:
                raise MemfitError(
                    f"The model's plan for tensor parallelism gives each rank another gradient for {name}, which it "
                    "does not split. Leave --tensor-parallel out, and give --parallel fsdp."
                )
        self._unchecked = {}


def _gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    return [local(weight.grad) for weight in weights if weight.grad is not None]


class _OnMesh(Wrapper):
    def __init__(
        self,
        copies: Wrapper,
        recipe: Recipe,
        job: Job,
        device: torch.device,
        sequences: SplitSequences | None,
        gradients: _SlicedGradients | None,
    ) -> None:
        self._copies, self._job, self._sequences, self._gradients = copies, job, sequences, gradients
        self._summing = freeing_sums_at_once if device.type == "cpu" else nullcontext
        self.is_sharded, self.communicators = copies.is_sharded, copies.communicators
        self.ranks_per_copy = self.ranks_per_result = recipe.mesh.context * recipe.mesh.tensor
        self.seeds_per_copy = recipe.mesh.context

    def _splitting(self) -> AbstractContextManager[None]:
        return self._sequences.splitting() if self._sequences else nullcontext()

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        with self._copies.micro_batch(is_last), self._splitting(), self._summing():
            yield

    def train(self, forward: Callable[[], Tensor]) -> Tensor:
        return self._copies.train(forward)

    def finish_gradients(self, weights: Sequence[Tensor]) -> None:
        self._copies.finish_gradients(weights)
        if self._gradients:
            self._gradients.finish(weights, may_overflow=self._job.precision == "amp-fp16")

    def clip(self, weights: Sequence[Tensor], max_norm: float) -> None:
        if not self._gradients:
            self._copies.clip(weights, max_norm)
            return
        factor = (max_norm / (self._gradients.norm(weights) + 1e-6)).clamp(max=1)  # torch/nn/utils/clip_grad.py, 2.13
        for gradient in _gradients(weights):
            gradient.mul_(factor)

    def evaluate(self, work: Callable[[], Any]) -> Any:
        return self._copies.evaluate(work)

    def predict(self, forward: Callable[[], Any]) -> Any:
        """Logits that are kept for the metrics are those of whole sequences."""
        with nullcontext() if self._job.eval_examples else self._splitting():
            return self._copies.predict(forward)
