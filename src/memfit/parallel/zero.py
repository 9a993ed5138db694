"""DeepSpeed's ZeRO, as Trainer runs it with the config that transformers' docs give. Nothing here imports torch.

Stage 1 divides the optimizer's state among the ranks, stage 2 the gradients too, and stage 3 the weights too.
"""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, ClassVar

from memfit.core.errors import InputError
from memfit.core.job import DEEPSPEED_OFFLOADS, Job, Recipe
from memfit.core.partition import Mesh
from memfit.parallel.strategy import Strategy, Wrapper, strategy_of
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.parallel.shards import Rows
    from memfit.parallel.zero_engine import Engine

_BUCKET = 500_000_000  # In elements. It is also DeepSpeed's default.
GROUP_ELEMENTS = 10**9
"""How many weights ZeRO-3 updates, or keeps gathered, at once."""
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
        zero |= dict.fromkeys(
            ("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), GROUP_ELEMENTS
        )
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    zero |= {key: dict(_ON_HOST) for name, key in DEEPSPEED_OFFLOADS.items() if name in recipe.offload}
    batch = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size", "gradient_clipping"
    precision = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    return {"zero_optimization": zero, **precision, **dict.fromkeys(batch, "auto")}


def _filled(config: dict[str, Any], job: Job, recipe: Recipe, hidden_size: int) -> dict[str, Any]:
    """With each "auto" replaced as `HfTrainerDeepSpeedConfig` does, in transformers/integrations/deepspeed.py, 5.27."""
    values = {
        "train_micro_batch_size_per_gpu": recipe.batch,
        "gradient_accumulation_steps": recipe.grad_accum,
        "train_batch_size": recipe.global_batch,
        "gradient_clipping": job.max_grad_norm,
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }

    def fill(name: str, value: Any) -> Any:
        if name in ("bf16", "fp16"):
            return {"enabled": job.precision.endswith(name)}
        if isinstance(value, dict):
            return {key: fill(key, each) for key, each in value.items()}
        return values[name] if value == "auto" else value

    return fill("", config)


def stage_of(recipe: Recipe) -> int:
    """0 without ZeRO."""
    strategy = strategy_of(recipe)
    return strategy.stage if isinstance(strategy, ZeRO) else 0


class ZeRO(Strategy):
    stage: ClassVar[int]
    trains = False

    def mesh(self) -> Mesh:
        return Mesh(shard=self.recipe.devices) if self.shards_weights else Mesh(data=self.recipe.devices)

    def reconcile(self, job: Job) -> Job:
        if refusal := next(self._refusals(job), None):
            raise InputError(f"--parallel {self.recipe.parallel} cannot take {refusal}.")
        return job

    def _refusals(self, job: Job) -> Iterator[str]:
        recipe = self.recipe
        if job.optimizer == "adafactor":
            yield "--optimizer adafactor, which needs each weight's shape: ZeRO flattens them. Use adamw"
        if "optimizer" in recipe.offload and job.optimizer not in ("adamw", "adam"):
            yield (
                f"--optimizer {job.optimizer} with --offload optimizer: Trainer would run DeepSpeed's Adam for the "
                "CPU in its place. Use adamw, or leave the offload out"
            )
        if recipe.defers_logits:
            flag = "--kernels cce" if recipe.kernels == "cce" else "--loss chunked"
            yield f"{flag}: DeepSpeed watches the gradient of the logits, which that never holds. Use --kernels liger"
        if self.shards_weights and job.quantize:
            yield "--quantize, since zero.Init does not load quantized weights. Use --parallel fsdp or zero2"
        if self.shards_weights and (recipe.tiling or recipe.compile):
            flag, harm = ("--tiling", "for every tile") if recipe.tiling else ("--compile", "between small graphs")
            yield f"{flag}: its hooks would gather each layer's weights {harm}. Use --parallel fsdp or zero2"

    @property
    def places_model(self) -> bool:
        return True

    @classmethod
    def variants(cls, devices: int, node_devices: int, accumulates: bool) -> Iterator[dict[str, Any]]:
        yield {}

    def holding(self, ranks: Any) -> Any:
        return Rows(ranks, ranks.size) if self.shards_weights else None

    def wrap(self, model: Any, job: Job, device: Any, ranks: Any, move: Any) -> Wrapper:
        config = deepspeed_config(self.recipe, on_cpu=device.type != "cuda")
        hidden_size = _hidden_size(model.config) if "auto" in config["zero_optimization"].values() else 0
        return Engine(model, job, _filled(config, job, self.recipe, hidden_size), device, move)

    def assumptions(self, job: Job) -> Iterator[str]:
        if job.precision != "fp32":
            yield (
                f"DeepSpeed holds weights and gradients in {job.precision.removeprefix('amp-')} and does not autocast. "
                "Each rank also has its share of the trained weights in fp32, which counts as optimizer state."
            )
        if "optimizer" in self.recipe.offload:
            yield "The offloaded optimizer is DeepSpeed's Adam for the CPU, in pinned memory."
        if job.resume:
            yield "On resuming, DeepSpeed loads the same optimizer state that the first step makes here."

    def saved_fields(self) -> dict[str, Any]:
        return super().saved_fields() | {"kind": "deepspeed", "stage": self.stage, "release": version("deepspeed")}


def _hidden_size(config: Any) -> int:
    for each in (config, config.get_text_config()):
        if size := getattr(each, "hidden_size", None) or max(getattr(each, "hidden_sizes", None) or [0]):
            return size
    raise InputError(
        f"Trainer sizes DeepSpeed's buckets by a model's hidden_size, and {config.model_type} has none. "
        "Use --parallel fsdp, or simulate your own script with its DeepSpeed config."
    )
