"""What DDP and FSDP2 share: each is the outer axis of a mesh, round tensor, context and expert parallelism."""

from collections.abc import Iterator
from typing import Any

from memfit.core.errors import InputError
from memfit.core.job import LOOP_ONLY_OPTIMIZERS, MESH_OPTIONS, Job
from memfit.core.options import flag_name
from memfit.parallel.strategy import Strategy, Wrapper
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.parallel.cuts import cuts_of
    from memfit.parallel.parallelize import parallelize
    from memfit.parallel.ranks import mesh_of
    from memfit.parallel.shards import Rows
    from memfit.parallel.tensor_plan import splits_head


class MeshStrategy(Strategy):
    takes_mesh = True

    def spread(self, model: Any, job: Job, mesh: Any, device: Any, move: Any, experts: Any = None) -> Wrapper:
        """Copy or shard this rank's slice of the model along the `data` and `shard` axes, but for `experts`."""
        raise NotImplementedError

    @property
    def has_inner_axes(self) -> bool:
        return any(getattr(self.recipe, name) for name in MESH_OPTIONS)

    def reconcile(self, job: Job) -> Job:
        recipe = self.recipe
        if not (name := next((n for n in MESH_OPTIONS if getattr(recipe, n)), None)):
            return job
        slices = recipe.tensor_parallel or recipe.expert_parallel
        if recipe.compile:
            reason = "--compile: memfit does not trace its collectives"
        elif slices and job.quantize:
            reason = "--quantize: quantized weights are kept with their scales, and cannot be sliced"
        elif slices and job.optimizer in LOOP_ONLY_OPTIMIZERS:
            reason = f"--optimizer {job.optimizer}: its state is not sliced as the weights are"
        else:
            return job
        raise InputError(f"{flag_name(name)} cannot take {reason}. Leave one of them out.")

    def device_mesh(self, device: Any) -> Any:
        """The axes along which the weights lie. Context ranks are part of `shard` if there is one, or of `data`."""
        recipe, tensor = self.recipe, self.mesh().tensor
        axes = {"data": recipe.devices // (recipe.shards * tensor), "shard": recipe.shards, "tensor": tensor}
        axes = {name: size for name, size in axes.items() if size > 1 or (name == "shard" and self.shards_weights)}
        return mesh_of(device, axes)

    def holding(self, ranks: Any) -> Any:
        return Rows(ranks, self.recipe.shards, self.recipe) if self.places_model else None

    def wrap(self, model: Any, job: Job, device: Any, ranks: Any, move: Any) -> Wrapper:
        if self.has_inner_axes:
            return parallelize(self, model, job, device, move)
        return self.spread(model, job, self.device_mesh(device) if self.shards_weights else None, device, move)

    def assumptions(self, job: Job) -> Iterator[str]:
        if count := self.recipe.tensor_parallel:
            if splits_head(self.recipe):
                head = "A causal model's loss is computed from each rank's slice of the logits."
            else:
                head = "The head is whole on each rank, since this loss reads all of it."
            yield (
                f"Tensor parallelism gives {count} ranks one batch, and splits what the model's own plan names. "
                f"Between the blocks, activations are whole on each. {head}"
            )
        if count := self.recipe.context_parallel:
            whole = " Generation, and evaluation that keeps its logits, run whole sequences."
            yield (
                f"Context parallelism gives {count} ranks one batch. They trade tokens for heads round attention, as "
                "in DeepSpeed-Ulysses. Padding is on the right, and takes no mask."
            ) + whole * bool(job.eval_generate or job.eval_examples)
        if count := self.recipe.expert_parallel:
            copied = " Each rank of a tensor-parallel group has the same experts, and sends the same tokens."
            yield (
                f"Expert parallelism divides each layer's experts among {count} neighbouring ranks, and sends them "
                "their tokens by all-to-all. The tokens are spread evenly, in `measure` too."
            ) + copied * bool(self.recipe.tensor_parallel)

    def warnings(self, job: Job, model: Any) -> Iterator[str]:
        if count := self.recipe.tensor_parallel:
            cuts = cuts_of(model)
            sliced = count * sum(weight.numel() for weight in cuts)
            whole = {name: weight.numel() for name, weight in model.named_parameters() if weight not in cuts}
            if (share := sum(whole.values()) / (sliced + sum(whole.values()))) > 1 / 2:
                yield (
                    f"--tensor-parallel does not split {share:.0%} of the weights, such as "
                    f"{max(whole, key=whole.__getitem__)}."
                )

    def saved_fields(self) -> dict[str, Any]:
        sizes = {name: size for name in MESH_OPTIONS if (size := getattr(self.recipe, name))}
        return super().saved_fields() | sizes
