"""What is trained (Job) and how (Recipe). Flags, Python arguments and help all derive from these fields."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.errors import InputError
from memfit.core.options import (
    AMOUNT,
    ASSIGNMENTS,
    COUNT,
    COUNT_OR_PERCENT,
    COUNTS,
    NAMES,
    SWITCH,
    Reader,
    flag_name,
    one_of,
    option,
    read_options,
    some_of,
    split_list,
)
from memfit.core.partition import Partition, PipelineSchedule, Staleness

# JOINED: A choice among a model's blocks, as people write it: `0-3,8`, a list of numbers, or `50%` for the first half.

_SPAN = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")
_PERCENT = re.compile(r"([0-9]{1,3}(?:\.[0-9]+)?)%")


def chosen_blocks(choice: str, count: int) -> set[int]:
    if percent := _PERCENT.fullmatch(choice):
        # The earliest blocks hold their activations the longest.
        return set(range(math.ceil(round(float(percent[1]) * count / 100, 6))))
    spans = [_span(part) for part in choice.split(",")]
    if (last := max(span[-1] for span in spans)) >= count:
        raise InputError(f"there is no block {last}. The model has {count}, so choose from 0-{count - 1}.")
    return {block for span in spans for block in span}


def _span(text: str) -> range:
    match = _SPAN.fullmatch(text)
    if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"{text!r} names no blocks. Write them like 0-3,8, or 50% for the first half.")
    return span


def _read(value: Any) -> str:
    choice = ",".join(map(str, split_list(value)))
    if percent := _PERCENT.fullmatch(choice):
        if not 0 < float(percent[1]) <= 100:
            raise InputError(f"a share of the blocks is above 0% and at most 100%, not {choice}.")
        return choice
    for part in choice.split(","):
        _span(part)
    return choice


BLOCKS = Reader(_read, "A-B,C|P%")


def task_names() -> list[str]:
    """One for each file in `tasks/`. They are listed and not imported, since they load torch."""
    files = (Path(__file__).parents[1] / "tasks").glob("[a-z]*.py")
    files = (file for file in files if file.stem not in ("task", "batches", "metrics", "answers"))  # type: ignore[assignment] # TEMP
    return sorted(file.stem.replace("_", "-") for file in files)


DEFAULT_LENGTHS = {"seq": 512, "target_seq": 128}
"""Or the model's number of positions, if that is less."""
LOOP_ONLY_OPTIMIZERS = "adafactor", "adamw-8bit"
"""They have no foreach or fused implementation."""
Task = str  # TEMP
TOKEN_TASKS = "causal-lm", "masked-lm", "seq2seq"  # TEMP
"""Those that predict tokens, and so have logits as wide as the vocabulary."""
Padding = Literal["padded", "none"]
Precision = Literal["fp32", "amp-fp16", "amp-bf16", "bf16", "fp16"]
Optimizer = Literal["adamw", "adam", "sgd", "adafactor", "adamw-8bit"]
Quantization = Literal["nf4"]
OptimizerImpl = Literal["foreach", "fused", "single"]
Attention = Literal["eager", "sdpa", "flash", "efficient", "windowed", "dense"]
Loss = Literal["plain", "chunked"]
CheckpointMode = Literal["full", "selective"]
Offload = Literal["activations", "optimizer"]
Parallel = Literal["ddp", "fsdp", "pipeline"]
Partitioner = Literal["contiguous", "mixed", "memory"]

_PARALLEL_OF_OPTION = {"shard_group": "fsdp", "keep_gathered": "fsdp", "sync_each_batch": "fsdp", "bucket_view": "ddp"}
_PARALLEL_OF_OPTION |= dict.fromkeys(("schedule", "staleness", "partitioner", "replicas"), "pipeline")
SWEPT_OPTIONS = "attention", "seq", "batch"
"""Those that `estimate` and `measure` take lists of. The last varies fastest."""
LAYOUT_OPTIONS = ("devices", "parallel", *_PARALLEL_OF_OPTION)


@dataclass(frozen=True)
class Job:
    """What the user fixes. Defaults are the transformers Trainer's; None is filled in from the model."""

    model: str
    task: str | None = field(
        default=None, metadata=option(one_of(task_names()), "Inferred from the model when absent.")
    )
    seq: int | None = field(default=None, metadata=option(COUNT, "Tokens per example, as 2048 or 2k. 512 when absent."))
    target_seq: int | None = field(
        default=None, metadata=option(COUNT, "Tokens per target, for seq2seq. 128 when absent.")
    )
    image_size: int | None = field(
        default=None, metadata=option(COUNT, "Pixels along each side. The model's own when absent.")
    )
    global_tokens: int | str | None = field(
        default=None,
        metadata=option(
            COUNT_OR_PERCENT,
            "Longformer and LED: tokens that attend everywhere. When absent, what the model does with no global mask.",
        ),
    )
    window: int | None = field(
        default=None, metadata=option(COUNT, "Longformer and LED: the attention window, both sides together.")
    )
    dilation: tuple[int, ...] = field(
        default=(),
        metadata=option(COUNTS, "Longformer and LED: the step between a window's keys, for all layers or for each."),
    )
    dense_attention: bool = False
    """Set by `--attention dense`. It changes the result, so it stays with the job whatever the recipe."""
    extend_positions: bool = field(default=False, metadata=option(SWITCH, "Allow lengths past the model's positions."))
    padding: Padding = field(
        default="padded",
        metadata=option(
            one_of(Padding),
            "Whether batches hold padding, whose mask changes the attention kernel. When absent, the worse of the two.",
        ),
    )
    precision: Precision = field(
        default="fp32",
        metadata=option(one_of(Precision), "amp-* keeps fp32 weights and autocasts; bf16 and fp16 cast the weights."),
    )
    optimizer: Optimizer = field(
        default="adamw", metadata=option(one_of(Optimizer), "Adafactor is transformers'; 8-bit is bitsandbytes'.")
    )
    optimizer_arg: dict[str, Any] = field(
        default_factory=dict, metadata=option(ASSIGNMENTS, "For the optimizer, such as momentum=0.9. Repeatable.")
    )
    max_grad_norm: float = field(default=1.0, metadata=option(AMOUNT, "Gradient clipping; 0 switches it off."))
    lora: int | None = field(default=None, metadata=option(COUNT, "Train LoRA adapters of this rank."))
    lora_targets: tuple[str, ...] = field(
        default=(), metadata=option(NAMES, "Modules to adapt, or all-linear. peft's choice when absent.")
    )
    lora_dropout: float | None = field(
        default=None, metadata=option(AMOUNT, "Dropout before each adapter, which then keeps a copy of its input.")
    )
    quantize: Quantization | None = field(
        default=None, metadata=option(one_of(Quantization), "QLoRA: hold frozen weights in 4 bits. Needs --lora.")
    )
    no_upcast: bool = field(
        default=False, metadata=option(SWITCH, "With --quantize, skip peft's cast of the other weights to fp32.")
    )
    keep_outputs: bool = field(
        default=False,
        metadata=option(SWITCH, "Hold the model's output until the step ends, as hand-written loops do."),
    )
    keep_previous_output: bool = field(
        default=False,
        metadata=option(SWITCH, "Hold it through the next forward pass too, as `out = model(...)` in a loop does."),
    )
    eval_batch: int | None = field(
        default=None, metadata=option(COUNT, "Also evaluate, at this batch. 8 when another --eval flag is given.")
    )
    eval_examples: int | None = field(
        default=None,
        metadata=option(COUNT, "Keep this many examples' outputs on the card, as Trainer does for compute_metrics."),
    )
    eval_generate: int | None = field(default=None, metadata=option(COUNT, "Generate this many tokens to evaluate."))
    eval_beams: int | None = field(
        default=None, metadata=option(COUNT, "Beams for --eval-generate. The model's own when absent.")
    )
    resume: bool = field(
        default=False, metadata=option(SWITCH, "Start from the last checkpoint, with the optimizer's state.")
    )
    set: dict[str, Any] = field(
        default_factory=dict, metadata=option(ASSIGNMENTS, "Override a field of the model's config. Repeatable.")
    )
    trust_remote_code: bool = field(default=False, metadata=option(SWITCH, "Run the code that comes with the model."))
    lora_alpha: float | None = field(
        default=None, metadata=option(AMOUNT, "Adapters are scaled by alpha / rank. peft's 8 when absent.")
    )
    lora_extra_modules: tuple[str, ...] = field(
        default=(), metadata=option(NAMES, "Modules to train whole beside the adapters, such as lm_head.")
    )
    revision: str | None = field(
        default=None,
        metadata=option(
            Reader(str, "NAME"), "A hub model's branch, tag or commit. Plans and checkpoints keep the commit."
        ),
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

    batch: int = field(default=8, metadata=option(COUNT, "Micro-batch per device."))
    grad_accum: int = field(default=1, metadata=option(COUNT, "Micro-batches per optimizer step."))
    attention: Attention | None = field(
        default=None,
        metadata=option(
            one_of(Attention),
            "flash and efficient pin sdpa to that kernel. When absent, sdpa if the model has it. Longformer and LED "
            "take windowed, and dense: full attention, which changes the result.",
        ),
    )
    optimizer_impl: OptimizerImpl | None = field(
        default=None, metadata=option(one_of(OptimizerImpl), "When absent, fused for AdamW, else PyTorch's default.")
    )
    checkpointing: bool = field(default=False, metadata=option(SWITCH, "Recompute each block during backward."))
    checkpoint_blocks: str | None = field(
        default=None, metadata=option(BLOCKS, "Checkpoint only these blocks, counted from 0, or the first P% of them.")
    )
    checkpoint_mode: CheckpointMode | None = field(
        default=None,
        metadata=option(one_of(CheckpointMode), "selective keeps matrix products and attention outputs."),
    )
    loss: Loss | None = field(default=None, metadata=option(one_of(Loss), "chunked never holds the full logits."))
    chunk_tokens: int | None = field(default=None, metadata=option(COUNT, "Tokens in each chunk of the loss."))
    tiling: bool = field(
        default=False, metadata=option(SWITCH, "Run feed-forward blocks and norms on a tile of tokens at a time.")
    )
    tile_tokens: int | None = field(
        default=None, metadata=option(COUNT, "Tokens in each tile. When absent, an eighth of the batch's, or 512.")
    )
    offload: tuple[Offload, ...] = field(
        default=(),
        metadata=option(some_of(Offload), "Keep checkpointed activations, optimizer state or both in the host's RAM."),
    )
    step_in_backward: bool = field(
        default=False, metadata=option(SWITCH, "Update weights as their gradients appear. Needs --max-grad-norm 0.")
    )
    lean_dropout: bool = field(
        default=False,
        metadata=option(SWITCH, "On the CPU, draw dropout's masks faster and keep less. A GPU's kernels do already."),
    )
    no_cudnn_attention: bool = field(
        default=False,
        metadata=option(SWITCH, "Keep sdpa off cuDNN's kernel, which Hopper and Blackwell prefer. train always does."),
    )
    alloc_conf: str = field(
        default="",
        metadata=option(
            Reader(lambda text: str(AllocatorSettings.parse(str(text))), "SETTINGS"),
            "The allocator's settings, as in PYTORCH_ALLOC_CONF: expandable_segments:True.",
        ),
    )
    devices: int = field(default=1, metadata=option(COUNT, "Devices that share each step, with a process for each."))
    parallel: Parallel | None = field(
        default=None,
        metadata=option(one_of(Parallel), "ddp, the default, copies the model, fsdp shards it, and pipeline cuts it."),
    )
    shard_group: int | None = field(
        default=None, metadata=option(COUNT, "fsdp: shard within groups of this many devices, and copy across them.")
    )
    keep_gathered: bool = field(
        default=False, metadata=option(SWITCH, "fsdp: keep each block whole from forward to backward.")
    )
    sync_each_batch: bool = field(
        default=False,
        metadata=option(
            SWITCH, "fsdp: shard the gradients after each micro-batch. They are otherwise whole till the last."
        ),
    )
    bucket_view: bool = field(
        default=False, metadata=option(SWITCH, "ddp: keep the gradients in the buckets that are sent, without a copy.")
    )
    schedule: PipelineSchedule | None = field(
        default=None,
        metadata=option(
            one_of(PipelineSchedule), "pipeline: the order of the work, 1f1b when absent. async changes the result."
        ),
    )
    staleness: Staleness | None = field(
        default=None,
        metadata=option(
            one_of(Staleness), "async: bear with weights that change under way, stash them, or predict them."
        ),
    )
    partitioner: Partitioner | None = field(
        default=None, metadata=option(one_of(Partitioner), "pipeline: how to cut. When absent, whichever is fastest.")
    )
    replicas: int | None = field(
        default=None, metadata=option(COUNT, "pipeline: run this many side by side, each on its share of the devices.")
    )
    partition: Partition | None = None
    """A forecast fills it in, and a plan keeps it."""

    @property
    def copies(self) -> int:
        """How many micro-batches start side by side."""
        return (self.replicas or 1) if self.parallel == "pipeline" else self.devices

    @property
    def global_batch(self) -> int:
        return self.batch * self.grad_accum * self.copies

    @property
    def shards(self) -> int:
        """The pieces that each weight is cut into."""
        return (self.shard_group or self.devices) if self.parallel == "fsdp" else 1

    def __post_init__(self) -> None:
        read_options(self)
        self._settle_layout()
        if self.checkpoint_blocks or self.checkpoint_mode or "activations" in self.offload:
            object.__setattr__(self, "checkpointing", True)
        if self.tile_tokens:
            object.__setattr__(self, "tiling", True)
        if self.chunk_tokens and self.loss == "plain":
            raise InputError("--chunk-tokens is for the chunked loss. Give --loss chunked, or leave it out.")
        if self.chunk_tokens:
            object.__setattr__(self, "loss", "chunked")
        if self.step_in_backward and self.grad_accum > 1:
            raise InputError(
                "--step-in-backward drops each gradient as soon as it has been used, so gradients cannot accumulate. "
                "Leave out either it or --grad-accum."
            )

    def _settle_layout(self) -> None:
        for name, parallel in _PARALLEL_OF_OPTION.items():
            if getattr(self, name) and self.parallel is None:
                object.__setattr__(self, "parallel", parallel)
            elif getattr(self, name) and self.parallel != parallel:
                raise InputError(f"{flag_name(name)} is for --parallel {parallel}, not {self.parallel}. Leave it out.")
        if self.devices > 1 and self.parallel is None:
            object.__setattr__(self, "parallel", "ddp")
        if self.shard_group and self.devices % self.shard_group:
            raise InputError(f"--shard-group {self.shard_group} does not divide --devices {self.devices}.")
        if self.parallel == "pipeline":
            self._check_pipeline()
        if self.step_in_backward and self.parallel:
            raise InputError(
                "--step-in-backward would use each gradient before the other devices' are averaged in. "
                "Leave it out. --parallel fsdp holds only a share of the gradients."
            )

    def _check_pipeline(self) -> None:
        length, left_over = divmod(self.devices, self.copies)
        if left_over:
            raise InputError(f"--replicas {self.replicas} does not divide --devices {self.devices}.")
        if length < 2:
            raise InputError(f"A pipeline needs two devices or more. Give --devices {2 * self.copies}.")
        if self.partition and self.partition.ranks != length:
            last = self.partition.ranks - 1
            raise InputError(f"The stages' last rank is {last}, and a pipeline of {length} devices has {length - 1}.")
        if self.staleness and self.schedule not in ("async", "sequential"):
            raise InputError("--staleness is for --schedule async. The other schedules have no stale weights.")
        if self.schedule == "async":
            object.__setattr__(self, "staleness", self.staleness or "stale")
        if self.schedule == "interleaved" and self.partitioner:
            raise InputError("--schedule interleaved deals two stages to each device. Leave --partitioner out.")


def without_overruled(planned: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A plan's options, less those that belong to a layout or a schedule that the flags replace."""
    parallel = None if str(flags.get("devices")) == "1" else flags.get("parallel", planned.get("parallel"))
    dropped = {name for name, owner in _PARALLEL_OF_OPTION.items() if owner != parallel}
    dropped |= {"parallel"} if parallel is None else set()
    if schedule := flags.get("schedule"):
        dropped |= {"staleness"} if schedule != "async" else set()
        dropped |= {"partitioner"} if schedule == "interleaved" else set()
    return {name: value for name, value in planned.items() if name not in dropped}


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
    if recipe.parallel == "fsdp" and (obstacle := sharding_obstacle(job)):
        raise InputError(f"--parallel fsdp cannot take {obstacle} Leave that out, or use --parallel ddp.")
    if recipe.parallel == "pipeline":
        for name in (name for name in ("quantize", "eval_examples") if getattr(job, name)):
            raise InputError(f"--parallel pipeline cannot take {flag_name(name)}. Leave it out, or use --parallel ddp.")
        job = replace(job, eval_generate=None, eval_beams=None)
    return job, recipe


def default_optimizer_impl(optimizer: str, on_cpu: bool) -> OptimizerImpl:
    """Trainer fuses AdamW. For the others, PyTorch picks foreach on a GPU and a loop on the CPU."""
    if optimizer == "adamw":
        return "fused"
    return "single" if on_cpu or optimizer in LOOP_ONLY_OPTIMIZERS else "foreach"


def sharding_obstacle(job: Job) -> str | None:
    if job.quantize:
        return "--quantize: 4-bit weights are packed with their scales, and cannot be cut by rows."
    if job.optimizer in ("adafactor", "adamw-8bit"):
        return f"--optimizer {job.optimizer}: its state spans the rows of a weight, which lie on different devices."
    return None
