"""What is trained (Job) and how (Recipe). Flags, Python arguments and help all derive from these fields."""

# ruff: noqa: RUF009 (`flag` returns a dataclass field)

from dataclasses import dataclass, replace
from typing import Any, Literal

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.errors import InputError
from memfit.core.options import (
    AMOUNT,
    ASSIGNMENTS,
    BLOCKS,
    COUNT,
    COUNT_OR_PERCENT,
    COUNTS,
    NAMES,
    SWITCH,
    Reader,
    flag,
    flag_name,
    one_of,
    read_options,
    some_of,
)
from memfit.core.partition import Mesh, Partition, PipelineSchedule, Staleness
from memfit.core.registry import Registry

Padding = Literal["padded", "none"]
Precision = Literal["fp32", "amp-fp16", "amp-bf16", "bf16", "fp16"]
Optimizer = Literal["adamw", "adam", "sgd", "adafactor", "adamw-8bit", "paged-adamw", "paged-adamw-8bit"]
Quantization = Literal["nf4", "int8"]
OptimizerImpl = Literal["foreach", "fused", "single"]
Attention = Literal["eager", "sdpa", "flash", "efficient", "flash-attn", "windowed", "dense"]
Kernels = Literal["liger", "cce"]
Loss = Literal["plain", "chunked"]
CheckpointMode = Literal["full", "selective"]
Offload = Literal["activations", "optimizer", "parameters"]
Partitioner = Literal["contiguous", "mixed", "memory"]

TASKS: Registry[Any] = Registry("tasks", "TASK")
STRATEGIES: Registry[Any] = Registry("parallel.strategies", "STRATEGY", pipeline="pipeline.strategy")
"""The subclasses of `parallel.strategy.Strategy`. Each is made from a Recipe."""
STRATEGY_OF_OPTION = {"shard_group": "fsdp", "keep_gathered": "fsdp", "sync_each_batch": "fsdp", "bucket_view": "ddp"}
STRATEGY_OF_OPTION |= dict.fromkeys(("schedule", "staleness", "partitioner", "replicas"), "pipeline")
MESH_OPTIONS = "tensor_parallel", "context_parallel", "expert_parallel"
LAYOUT_OPTIONS = ("devices", "parallel", *STRATEGY_OF_OPTION, *MESH_OPTIONS)
DEEPSPEED_OFFLOADS = {"optimizer": "offload_optimizer", "parameters": "offload_param"}
"""Each one's key in a config's `zero_optimization`."""
SWEPT_OPTIONS = "attention", "seq", "batch"
"""Those that `estimate` and `measure` take lists of. The last varies fastest."""
DEFAULT_LENGTHS = {"seq": 512, "target_seq": 128}
"""Or the model's number of positions, if that is less."""
BITSANDBYTES_OPTIMIZERS = "adamw-8bit", "paged-adamw", "paged-adamw-8bit"
LOOP_ONLY_OPTIMIZERS = "adafactor", *BITSANDBYTES_OPTIMIZERS
"""They have no foreach or fused implementation."""
_ALLOCATOR_SETTINGS = Reader(lambda text: str(AllocatorSettings.parse(str(text))), "SETTINGS")


@dataclass(frozen=True)
class Job:
    """What the user fixes. Defaults are the transformers Trainer's; None is filled in from the model."""

    model: str
    task: str | None = flag(None, one_of(TASKS), "Inferred from the model when absent.")
    seq: int | None = flag(None, COUNT, "Sequence length in tokens, as 2048 or 2k. 512 when absent.")
    target_seq: int | None = flag(None, COUNT, "The target's sequence length, for seq2seq. 128 when absent.")
    image_size: int | None = flag(None, COUNT, "Pixels along each side. The model's own when absent.")
    global_tokens: int | str | None = flag(
        None,
        COUNT_OR_PERCENT,
        "Longformer and LED: tokens that attend everywhere. When absent, what the model does with no global mask.",
    )
    window: int | None = flag(None, COUNT, "Longformer and LED: the attention window, both sides together.")
    dilation: tuple[int, ...] = flag(
        (), COUNTS, "Longformer and LED: the step between a window's keys, for all layers or for each."
    )
    dense_attention: bool = False
    """Set by `--attention dense`. It changes the result, so it stays with the job whatever the recipe."""
    extend_positions: bool = flag(False, SWITCH, "Allow sequences longer than the model has positions for.")
    padding: Padding = flag(
        "padded",
        one_of(Padding),
        "Whether batches hold padding, whose mask changes the attention kernel. When absent, the worse of the two.",
    )
    precision: Precision = flag(
        "fp32", one_of(Precision), "amp-* keeps fp32 weights and autocasts; bf16 and fp16 cast the weights."
    )
    optimizer: Optimizer = flag(
        "adamw", one_of(Optimizer), "Adafactor is transformers'; the 8-bit and paged ones are bitsandbytes'."
    )
    optimizer_arg: dict[str, Any] = flag({}, ASSIGNMENTS, "For the optimizer, such as momentum=0.9. Repeatable.")
    max_grad_norm: float = flag(1.0, AMOUNT, "Gradient clipping; 0 switches it off.")
    lora: int | None = flag(None, COUNT, "Train LoRA adapters of this rank.")
    lora_targets: tuple[str, ...] = flag((), NAMES, "Modules to adapt, or all-linear. peft's choice when absent.")
    lora_dropout: float | None = flag(
        None, AMOUNT, "Dropout before each adapter, which then keeps a copy of its input."
    )
    quantize: Quantization | None = flag(
        None, one_of(Quantization), "Hold frozen weights in 4 bits (QLoRA) or in 8 (LLM.int8). Needs --lora."
    )
    no_upcast: bool = flag(False, SWITCH, "With --quantize, skip peft's cast of the other weights to fp32.")
    keep_outputs: bool = flag(False, SWITCH, "Hold the model's output until the step ends, as hand-written loops do.")
    keep_previous_output: bool = flag(
        False, SWITCH, "Hold it through the next forward pass too, as `out = model(...)` in a loop does."
    )
    eval_batch: int | None = flag(None, COUNT, "Also evaluate, at this batch. 8 when another --eval flag is given.")
    eval_examples: int | None = flag(
        None, COUNT, "Keep this many examples' outputs on the GPU, as Trainer does for compute_metrics."
    )
    eval_generate: int | None = flag(None, COUNT, "Generate this many tokens to evaluate.")
    eval_beams: int | None = flag(None, COUNT, "Beams for --eval-generate. The model's own when absent.")
    resume: bool = flag(False, SWITCH, "Start from the last checkpoint, with the optimizer's state.")
    set: dict[str, Any] = flag({}, ASSIGNMENTS, "Override a field of the model's config. Repeatable.")
    trust_remote_code: bool = flag(False, SWITCH, "Run the code that comes with the model.")
    lora_alpha: float | None = flag(None, AMOUNT, "Adapters are scaled by alpha / rank. peft's 8 when absent.")
    lora_extra_modules: tuple[str, ...] = flag(
        (), NAMES, "Modules to train whole beside the adapters, such as lm_head."
    )
    revision: str | None = flag(
        None, Reader(str, "NAME"), "A hub model's branch, tag or commit. Plans and checkpoints keep the commit."
    )

    def __post_init__(self) -> None:
        read_options(self)
        if (self.lora_targets or self.lora_dropout or self.lora_alpha or self.lora_extra_modules) and self.lora is None:
            raise InputError("--lora-targets and the other adapter flags need a rank. Add --lora 16, for example.")
        if self.lora_alpha == 0:
            raise InputError("--lora-alpha 0 would switch the adapters off. Give 8, for example.")
        if (self.lora_dropout or 0) >= 1:
            raise InputError("--lora-dropout is a probability below 1, such as 0.05.")
        if self.keep_previous_output:
            object.__setattr__(self, "keep_outputs", True)
        if self.quantize and self.lora is None:
            raise InputError("Quantized weights cannot be trained, so --quantize needs adapters. Add --lora 16.")
        if self.no_upcast and not self.quantize:
            raise InputError("--no-upcast is for quantized models. Add --quantize nf4, or leave it out.")
        if self.eval_beams and not self.eval_generate:
            raise InputError("--eval-beams needs a number of tokens. Add --eval-generate 128, for example.")
        if self.eval_batch is None and (self.eval_examples or self.eval_generate):
            object.__setattr__(self, "eval_batch", 8)
        if self.window is not None and self.window % 2:
            raise InputError(f"--window counts both sides together, so it is even. Try {self.window + 1}.")


@dataclass(frozen=True)
class Recipe:
    """What may vary without changing the result."""

    batch: int = flag(8, COUNT, "Micro-batch per device.")
    grad_accum: int = flag(1, COUNT, "Gradient accumulation: micro-batches per optimizer step.")
    attention: Attention | None = flag(
        None,
        one_of(Attention),
        "flash and efficient pin sdpa to that kernel, and flash-attn is that package's. When absent, sdpa if the "
        "model has it. Longformer and LED take windowed, and dense: full attention, which changes the result.",
    )
    optimizer_impl: OptimizerImpl | None = flag(
        None, one_of(OptimizerImpl), "When absent, fused for AdamW, else PyTorch's default."
    )
    checkpointing: bool = flag(False, SWITCH, "Gradient checkpointing: recompute each block during backward.")
    checkpoint_blocks: str | None = flag(
        None, BLOCKS, "Checkpoint only these blocks, counted from 0, or the first P% of them."
    )
    checkpoint_mode: CheckpointMode | None = flag(
        None, one_of(CheckpointMode), "selective keeps the outputs of matmuls and attention."
    )
    loss: Loss | None = flag(None, one_of(Loss), "chunked never holds the full logits.")
    chunk_tokens: int | None = flag(None, COUNT, "Tokens in each chunk of the loss.")
    tiling: bool = flag(False, SWITCH, "Run feed-forward blocks and norms on a tile of tokens at a time.")
    tile_tokens: int | None = flag(None, COUNT, "Tokens in each tile. When absent, an eighth of the batch's, or 512.")
    offload: tuple[Offload, ...] = flag(
        (), some_of(Offload), "Keep checkpointed activations, optimizer state or sharded weights in the host's RAM."
    )
    step_in_backward: bool = flag(False, SWITCH, "Update weights as their gradients appear. Needs --max-grad-norm 0.")
    lean_dropout: bool = flag(False, SWITCH, "On the CPU, make dropout faster and its masks smaller, as a GPU's are.")
    no_cudnn_attention: bool = flag(
        False, SWITCH, "Keep sdpa off cuDNN's kernel, which Hopper and Blackwell prefer. train always does."
    )
    alloc_conf: str = flag(
        "", _ALLOCATOR_SETTINGS, "The allocator's settings, as in PYTORCH_ALLOC_CONF: expandable_segments:True."
    )
    devices: int = flag(1, COUNT, "Devices that share each step, with a process for each.")
    parallel: str | None = flag(
        None,
        one_of(STRATEGIES),
        "ddp, the default, copies the model, fsdp shards it, and pipeline splits it in stages. zero1, zero2 and zero3 "
        "are DeepSpeed's stages.",
    )
    shard_group: int | None = flag(None, COUNT, "fsdp: shard within groups of this many devices, and copy across them.")
    keep_gathered: bool = flag(False, SWITCH, "fsdp: keep each block whole from forward to backward.")
    sync_each_batch: bool = flag(False, SWITCH, "fsdp: shard the gradients after every micro-batch, not only the last.")
    bucket_view: bool = flag(False, SWITCH, "ddp: keep the gradients in the buckets that are sent, without a copy.")
    schedule: PipelineSchedule | None = flag(
        None, one_of(PipelineSchedule), "pipeline: the order of the work, 1f1b when absent. async changes the result."
    )
    staleness: Staleness | None = flag(
        None, one_of(Staleness), "async: use stale weights as they are, stash each micro-batch's, or predict them."
    )
    partitioner: Partitioner | None = flag(
        None, one_of(Partitioner), "pipeline: how to split the model. When absent, whichever is fastest."
    )
    replicas: int | None = flag(None, COUNT, "pipeline: run this many side by side, each on its share of the devices.")
    partition: Partition | None = None
    """A forecast fills it in, and a plan keeps it."""
    kernels: Kernels | None = flag(
        None, one_of(Kernels), "Fused Triton kernels: Liger's for the layers and the loss, or Cut Cross-Entropy's loss."
    )
    compile: bool = flag(False, SWITCH, "Run the model through torch.compile.")
    tensor_parallel: int | None = flag(None, COUNT, "Split each matmul among this many of the devices.")
    context_parallel: int | None = flag(None, COUNT, "Split each sequence among this many of the devices.")
    expert_parallel: int | None = flag(None, COUNT, "Divide each layer's experts among this many of the devices.")

    @property
    def defers_logits(self) -> bool:
        """The model's head returns a formula for its logits, from which the loss is computed."""
        return self.loss == "chunked" or self.kernels == "cce"

    @property
    def has_cuda_kernels(self) -> bool:
        """It runs code that asks for CUDA by name, and so is simulated under the CUDA shim."""
        return bool(self.kernels or self.compile or self.attention == "flash-attn")

    @property
    def mesh(self) -> Mesh:
        """The number of devices along each axis of parallelism."""
        return STRATEGIES[self.parallel](self).mesh() if self.parallel else Mesh()

    @property
    def copies(self) -> int:
        """How many micro-batches start side by side."""
        return self.mesh.data * self.mesh.shard

    @property
    def global_batch(self) -> int:
        return self.batch * self.grad_accum * self.copies

    @property
    def shards(self) -> int:
        """The pieces that are gathered to make a weight, or this rank's slice of one under tensor parallelism."""
        mesh, is_sharded = self.mesh, self.parallel and STRATEGIES[self.parallel].shards_weights
        return mesh.shard * (mesh.context if is_sharded else 1)

    def __post_init__(self) -> None:
        read_options(self)
        self._choose_strategy()
        if self.checkpoint_blocks or self.checkpoint_mode or "activations" in self.offload:
            object.__setattr__(self, "checkpointing", True)
        if self.tile_tokens:
            object.__setattr__(self, "tiling", True)
        if self.chunk_tokens and self.loss == "plain":
            raise InputError("--chunk-tokens is for the chunked loss. Give --loss chunked, or leave it out.")
        if self.chunk_tokens:
            object.__setattr__(self, "loss", "chunked")
        if self.kernels == "cce" and self.loss == "chunked":
            raise InputError("--kernels cce and --loss chunked both replace the loss. Leave one out.")
        if self.compile and self.checkpoint_mode == "selective":
            raise InputError("torch.compile cannot trace memfit's selective checkpointing. Leave one of them out.")
        if self.compile and self.attention == "flash":
            raise InputError(
                "Under torch.compile transformers always makes a mask, and --attention flash takes none. "
                "Give --attention flash-attn or sdpa."
            )
        if self.schedule == "async":
            object.__setattr__(self, "staleness", self.staleness or "stale")
        if self.step_in_backward and self.parallel:
            raise InputError(
                "--step-in-backward would use each gradient before the other devices' are averaged in. "
                "Leave it out. --parallel fsdp holds only a share of the gradients."
            )
        if self.step_in_backward and self.grad_accum > 1:
            raise InputError(
                "--step-in-backward drops each gradient as soon as it has been used, so gradients cannot accumulate. "
                "Leave out either it or --grad-accum."
            )

    def _choose_strategy(self) -> None:
        for name, parallel in STRATEGY_OF_OPTION.items():
            if getattr(self, name) and self.parallel is None:
                object.__setattr__(self, "parallel", parallel)
            elif getattr(self, name) and self.parallel != parallel:
                raise InputError(f"{flag_name(name)} is for --parallel {parallel}, not {self.parallel}. Leave it out.")
        for name in MESH_OPTIONS:
            if getattr(self, name) == 1:
                object.__setattr__(self, name, None)
        if self.parallel is None and (self.devices > 1 or any(getattr(self, name) for name in MESH_OPTIONS)):
            object.__setattr__(self, "parallel", "ddp")
        if "parameters" in self.offload and not (self.parallel and STRATEGIES[self.parallel].shards_weights):
            raise InputError("--offload parameters is for sharded weights. Add --parallel zero3 or --parallel fsdp.")
        if self.parallel == "fsdp" and "parameters" in self.offload:  # FSDP2 offloads both or neither.
            object.__setattr__(self, "offload", tuple(sorted({*self.offload, "optimizer"})))
        for name in MESH_OPTIONS:
            if getattr(self, name) and not STRATEGIES[str(self.parallel)].takes_mesh:
                raise InputError(f"{flag_name(name)} goes with --parallel ddp or fsdp, not {self.parallel}.")
        _ = self.mesh  # The strategy refuses flags that make none.


def reconcile(job: Job, recipe: Recipe) -> tuple[Job, Recipe]:
    """Fill in what each implies for the other, and refuse what cannot go together."""
    if job.dense_attention or recipe.attention == "dense":
        if job.dilation:
            raise InputError("--attention dense has no window to dilate. Leave out either it or --dilation.")
        if recipe.attention not in (None, "dense"):
            raise InputError(f"The job has dense attention, and --attention {recipe.attention} would change that.")
        job, recipe = replace(job, dense_attention=True), replace(recipe, attention="dense")
    if job.dilation:
        if recipe.attention not in (None, "windowed"):
            raise InputError(f"--dilation needs --attention windowed, not {recipe.attention}.")
        recipe = replace(recipe, attention="windowed")
    if recipe.step_in_backward and job.max_grad_norm:
        raise InputError(
            "--step-in-backward updates weights before all the gradients exist, and clipping needs their total norm. "
            "Add --max-grad-norm 0, or leave it out."
        )
    if recipe.step_in_backward and job.precision == "amp-fp16":
        raise InputError(
            "--step-in-backward updates weights before all the gradients exist, and amp-fp16 must skip the whole "
            "update if any of them overflows. Use --precision amp-bf16, or leave it out."
        )
    return (STRATEGIES[recipe.parallel](recipe).reconcile(job) if recipe.parallel else job), recipe


def default_optimizer_impl(optimizer: str, on_cpu: bool) -> OptimizerImpl:
    """Trainer fuses AdamW. For the others, PyTorch picks foreach on a GPU and a loop on the CPU."""
    if optimizer == "adamw":
        return "fused"
    return "single" if on_cpu or optimizer in LOOP_ONLY_OPTIMIZERS else "foreach"
