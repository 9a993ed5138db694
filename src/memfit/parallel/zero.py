"""DeepSpeed's ZeRO, as Trainer runs it with the config that transformers' docs give. Nothing here imports torch.

Stage 1 divides the optimizer's state among the ranks, stage 2 the gradients too, and stage 3 the weights too.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.partition import Mesh
from memfit.parallel.strategy import Strategy, strategy_of

_BUCKET = 500_000_000  # In elements. It is also DeepSpeed's default.
_ON_HOST = {"device": "cpu", "pin_memory": True}


def deepspeed_config(recipe: Recipe, on_cpu: bool = False) -> dict[str, Any]:
    """From docs/source/en/deepspeed.md of transformers. It names no optimizer, so Trainer gives its own.

    On the CPU a bucket of that size would dwarf any model that can train there, so it follows the model's size.
    """
    stage = stage_of(recipe)
    zero: dict[str, Any] = {"stage": stage, "contiguous_gradients": True, "overlap_comm": stage > 1}
    if stage < 3:
        zero |= {"reduce_bucket_size": "auto" if on_cpu else _BUCKET, "allgather_bucket_size": _BUCKET}
    else:
        sized_by_model = "reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"
        zero |= dict.fromkeys(sized_by_model, "auto")
        zero |= dict.fromkeys(("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 10**9)
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if "optimizer" in recipe.offload:
        zero["offload_optimizer"] = dict(_ON_HOST)
    if "parameters" in recipe.offload:
        zero["offload_param"] = dict(_ON_HOST)
    batch = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size", "gradient_clipping"
    precision = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    return {"zero_optimization": zero, **precision, **dict.fromkeys(batch, "auto")}


def stage_of(recipe: Recipe) -> int:
    """0 without ZeRO."""
    strategy = strategy_of(recipe)
    return strategy.stage if isinstance(strategy, ZeRO) else 0


class ZeRO(Strategy):
    stage: ClassVar[int]
    trains: ClassVar[bool] = False

    def mesh(self) -> Mesh:
        return Mesh(shard=self.recipe.devices) if self.shards_weights else Mesh(data=self.recipe.devices)

    def reconcile(self, job: Job) -> Job:
        if refusal := next(self._refusals(job), None):
            raise InputError(f"--parallel {self.recipe.parallel} cannot take {refusal}.")
        return job

    def _refusals(self, job: Job) -> Iterator[str]:
        if job.optimizer == "adafactor":
            yield "--optimizer adafactor, which needs each weight's shape: ZeRO flattens them. Use adamw"
