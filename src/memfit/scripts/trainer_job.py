"""Read the Job from a transformers Trainer, so that nobody has to retype it as flags."""

import copy
import itertools
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers import Trainer

from memfit.core.errors import InputError, SimulationError
from memfit.core.job import Job
from memfit.core.plan import FoundJob
from memfit.core.trainer_options import OPTIMIZERS
from memfit.core.units import round_up
from memfit.models.config import WEIGHT_DTYPES
from memfit.models.lora import HEAD_NAMES
from memfit.models.parts import bare_model
from memfit.models.quantization import quantization_of
from memfit.planning.libraries import liger_may_know
from memfit.scripts.libraries.unsupported import REASONS, refuse_several_cards
from memfit.scripts.watching.longest import SCAN_SECONDS, collate, find_longest
from memfit.tasks.base.task import Task, task_of_model

Options = dict[str, Any]
Batch = Mapping[str, Any]

_HALF_WEIGHTS = {dtype: precision for precision, dtype in WEIGHT_DTYPES.items()}
_OWN_OPTIMIZERS = {
    "torch.AdamW": "adamw",
    "torch.Adam": "adam",
    "torch.SGD": "sgd",
    "transformers.Adafactor": "adafactor",
}
_BITSANDBYTES_ADAMW = {(8, False): "adamw-8bit", (8, True): "paged-adamw-8bit", (32, True): "paged-adamw"}
"""By the bits of its state, and whether that is paged."""
_NOT_THE_MODELS = ("quantization_config", "gradient_checkpointing", "_name_or_path", "dtype")
_OF_ADAPTERS = re.compile(r"\.(lora_|modules_to_save\.)")
_BY_FLAGS = "Give the model and its job as flags instead: memfit plan MODEL --seq N --global-batch N."
_FLASH_ATTN_2 = re.compile(r"flash_attention_2|kernels-community/flash-attn2?(@.*)?")
_USUAL_MODES = None, "default"
_ROWS = 2  # With one, a collator that joins rows would pass for one that pads them.
# Rows that are packed, or cut, pile up at their limit. So many batches, and such a share of them, show one.
_BATCHES_AT_LIMIT, _SHARE_AT_LIMIT = 100, 0.05


def read_trainer(trainer: Trainer) -> FoundJob:
    refuse_unsupported(trainer)
    model, args = bare_model(trainer.model), trainer.args
    if hasattr(model, "_orig_mod"):
        raise InputError("A plan's savers go on before compiling. Give Trainer the model and torch_compile=True.")
    task = task_of_model(model)
    if task is None:
        raise InputError(f"A plan is for one of memfit's tasks, and a {type(model).__name__} has none of them.")
    if trainer.train_dataset is None:
        raise InputError(f"The trainer has no train_dataset, so its sequence length is unknown. {_BY_FLAGS}")
    evaluates = trainer.eval_dataset is not None and (args.eval_strategy != "no" or args.eval_on_start)
    held_out = trainer.eval_dataset if evaluates else {}
    held_out = list(held_out.values()) if isinstance(held_out, dict) else [held_out]
    readings = [_read_data(trainer, data) for data in (trainer.train_dataset, *held_out)]
    batches = [batch for each in readings for batch in each.batches]
    lengths = _lengths(batches, task)
    if "seq" in lengths:
        lengths["seq"] = max(lengths["seq"], *(each.limit for each in readings))
    held_out_examples = max((each.examples or 0 for each in readings[1:]), default=0)
    job = Job(
        model.name_or_path or type(model).__name__,
        task=task.name,
        max_grad_norm=args.max_grad_norm or 0,
        **lengths,
        **_precision(model, args),
        **adapters_of(trainer.model),
        **_optimizer(trainer),
        **(_evaluation(trainer, held_out_examples) if evaluates else {}),
    )
    # Images are stacked, and so are of one size.
    doubts = [each.doubt for each in readings if each.doubt]
    unmeasured: list[str] = [name for name in ("seq", "target_seq") if name in lengths and doubts]
    notes = doubts if unmeasured else []
    if "flash" in str(model.config._attn_implementation) and not has_flash_attn(model):
        notes.insert(0, "The plan uses PyTorch's own attention kernels, in place of flash-attn's.")
    if any(each.examples is None for each in readings[1:]) and _keeps_outputs(trainer):
        unmeasured.append("eval_examples")
        notes.append("The evaluation data is a stream of unknown length, whose outputs are kept for compute_metrics.")
    global_batch = args.per_device_train_batch_size * args.gradient_accumulation_steps
    warnings, custom = tuple(dict.fromkeys(notes)), _custom_behaviour(trainer) or _other_inputs(batches, task)
    libraries = _libraries(model, args)
    return FoundJob(
        job, _config(model), global_batch, warnings, custom, held_out_examples, tuple(unmeasured), libraries
    )


def has_flash_attn(model: Any) -> bool:
    return _FLASH_ATTN_2.fullmatch(str(model.config._attn_implementation)) is not None


def _libraries(model: Any, args: Any) -> Options:
    """Liger silently leaves alone a model that it has no kernels for."""
    has_liger = (args.use_liger_kernel or _has_liger(model)) and liger_may_know(model.config.model_type)
    options: Options = {"kernels": "liger"} if has_liger else {}
    options |= {"attention": "flash-attn"} if has_flash_attn(model) else {}
    return options | ({"compile": True} if args.torch_compile else {})


def _has_liger(model: Any) -> bool:
    return any(str(getattr(each.forward, "__module__", "")).startswith("liger_kernel.") for each in model.modules())


def refuse_unsupported(trainer: Trainer) -> None:
    args = trainer.args
    if trainer.is_deepspeed_enabled:
        raise SimulationError(REASONS["deepspeed"])
    if "unsloth" in sys.modules:
        raise SimulationError(
            "Unsloth rewrites the model and the trainer, so memfit can neither copy them nor plan for them. "
            "Simulate the whole script: memfit estimate --device GPU -- python train.py"
        )
    if trainer.is_fsdp_enabled or args.world_size > 1:
        kind = "FSDP" if trainer.is_fsdp_enabled else "DDP"
        refuse_several_cards(f"{kind} over {args.world_size} processes", "Check it in a single process.")
    if (getattr(trainer.model, "tp_size", None) or 1) > 1:
        refuse_several_cards("tensor parallelism", "Give the model and its job as flags, with --tensor-parallel.")
    if args.n_gpu > 1:
        refuse_several_cards(f"DataParallel over {args.n_gpu} GPUs", "Set CUDA_VISIBLE_DEVICES to one of them.")
    if len(places := set(map(str, (getattr(trainer.model, "hf_device_map", None) or {}).values()))) > 1:
        refuse_several_cards(f"a device_map over {', '.join(sorted(places))}", 'Load it with device_map={"": 0}.')


def _config(model: Any) -> dict[str, Any]:
    """It names the class of transformers' that the model is, or derives from."""
    fields = json.loads(model.config.to_json_string(use_diff=False))
    classes = [each.__name__ for each in type(model).__mro__ if each.__module__.startswith("transformers.")]
    return {name: value for name, value in fields.items() if name not in _NOT_THE_MODELS} | {
        "architectures": classes[:1]
    }


def _custom_behaviour(trainer: Trainer) -> str | None:
    """What a Job cannot describe, so that a plan must be confirmed by simulating the trainer itself."""
    kind, args, model = type(trainer), trainer.args, bare_model(trainer.model)
    has_own_loss = kind.compute_loss is not Trainer.compute_loss or trainer.compute_loss_func is not None
    if has_own_loss or args.label_smoothing_factor:
        return f"{kind.__name__} computes the loss in its own way"
    for method in ("training_step", "create_optimizer"):
        if getattr(kind, method) is not getattr(Trainer, method):
            return f"{kind.__name__} has its own {method}"
    if model.dtype in _HALF_WEIGHTS and (args.bf16 or args.fp16) and not hasattr(model, "hf_quantizer"):
        return f"{kind.__name__} autocasts over 16-bit weights"
    if args.liger_kernel_config if args.use_liger_kernel else _has_liger(model):
        return f"{kind.__name__} has its own choice of Liger's kernels"
    if args.torch_compile and (args.torch_compile_backend != "inductor" or args.torch_compile_mode not in _USUAL_MODES):
        return f"{kind.__name__} compiles with its own backend or mode"
    if not type(model).forward.__module__.startswith("transformers."):
        return f"{type(model).__name__} has its own forward"
    own = [weight for name, weight in trainer.model.named_parameters() if not _OF_ADAPTERS.search(name)]
    if adapters_of(trainer.model) and any(weight.requires_grad for weight in own):
        return "Weights are trained beside the adapters"
    if not hasattr(model, "hf_quantizer") and any(weight.itemsize > model.dtype.itemsize for weight in own):
        return f"Some weights are wider than the model's {model.dtype}"
    return None


def _other_inputs(batches: list[Batch], task: Task) -> str | None:
    """Images or sound beside the text. A job's own batch has neither."""
    known = "labels", "attention_mask", *task.lengths.values()
    tensors = ((name, value) for batch in batches for name, value in batch.items() if torch.is_tensor(value))
    others = (name for name, value in tensors if name not in known and (value.is_floating_point() or value.dim() > 2))
    return next((f"The trainer's batches hold {name}" for name in others), None)


def _lengths(batches: list[Batch], task: Task) -> Options:
    def longest(name: str) -> int:
        if not all(isinstance(batch, Mapping) and torch.is_tensor(batch.get(name)) for batch in batches):
            raise InputError(f"The trainer's batches have no {name}, so they are not those of {task.name}. {_BY_FLAGS}")
        return max(batch[name].shape[-1] for batch in batches)

    options: Options = {name: longest(key) for name, key in task.lengths.items()}
    if "seq" not in options:
        return options
    if any(batch["input_ids"].dim() != 2 for batch in batches):
        raise InputError(f"The trainer's input_ids are not one sequence per example. {_BY_FLAGS}")
    if masks := [batch["global_attention_mask"] for batch in batches if "global_attention_mask" in batch]:
        options["global_tokens"] = max(int(mask.sum(-1).max()) for mask in masks)
    return options | {"padding": "padded" if any("attention_mask" in batch for batch in batches) else "none"}


def _precision(model: Any, args: Any) -> Options:
    autocast = "amp-bf16" if args.bf16 else "amp-fp16" if args.fp16 else None
    quantization = getattr(model.config, "quantization_config", None)
    if quantization is None:
        return {"precision": _HALF_WEIGHTS.get(model.dtype) or autocast or "fp32"}
    if (kind := quantization_of(model)) is None:
        raise InputError("Of quantized models, a plan covers only bitsandbytes' 4 and 8 bits.")
    half = _HALF_WEIGHTS.get(model.get_input_embeddings().weight.dtype)
    return {"quantize": kind, "no_upcast": half is not None, "precision": autocast or half or "fp32"}


def adapters_of(model: Any) -> Options:
    configs = list(getattr(model, "peft_config", {}).values())
    if not configs:
        return {}
    config = configs[0]
    if len(configs) > 1 or config.peft_type != "LORA" or config.use_dora or config.rank_pattern:
        raise InputError("Of peft's methods, a plan covers only one plain LoRA adapter.")
    adapted = (name for name, module in model.named_modules() if hasattr(module, "lora_A"))
    return {
        "lora": config.r,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout or None,
        "lora_targets": tuple(dict.fromkeys(_within_block(name) for name in adapted)),
        "lora_extra_modules": tuple(name for name in config.modules_to_save or () if name not in HEAD_NAMES),
    }


def _within_block(name: str) -> str:
    """`attention.output.dense`, since `dense` alone would name other layers too."""
    parts = name.split(".")
    numbered = [place for place, part in enumerate(parts) if part.isdigit()]
    return ".".join(parts[numbered[-1] + 1 :] if numbered else parts[-1:])


def _optimizer(trainer: Trainer) -> Options:
    own = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Accelerate wraps it.
    if own is None:
        optim = getattr(trainer.args.optim, "value", trainer.args.optim)
        if trainer.optimizer_cls_and_kwargs is None and optim not in OPTIMIZERS:
            raise InputError(f"The trainer's optimizer is {optim}, and a plan covers: {', '.join(OPTIMIZERS)}.")
        # The name does not say it all: `optim_args` can give SGD a momentum.
        kind, arguments = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(trainer.args)
        own = kind([torch.nn.Parameter(torch.empty(0, device="cpu"))], **arguments)
    name, arguments = optimizer_of(own)
    if name is None:
        raise InputError(
            f"The trainer's optimizer is a {type(own).__module__}.{type(own).__name__}. A plan covers PyTorch's AdamW, "
            "Adam and SGD, transformers' Adafactor, and bitsandbytes' AdamW in 8 bits or paged."
        )
    return {"optimizer": name, "optimizer_arg": arguments}


def optimizer_of(optimizer: Any) -> tuple[str | None, Options]:
    """A job's name for it, if there is one, and those of its arguments that change how much state it keeps."""
    kind = type(optimizer)
    name = _OWN_OPTIMIZERS.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}")
    if kind.__module__ == "bitsandbytes.optim.adamw":
        name = _BITSANDBYTES_ADAMW.get((optimizer.args.optim_bits, optimizer.is_paged))
    keys = "momentum", "amsgrad", "beta1"
    return name, {key: group[key] for group in optimizer.param_groups for key in keys if group.get(key)}


def _evaluation(trainer: Trainer, examples: int) -> Options:
    args = trainer.args
    options: Options = {"eval_batch": args.per_device_eval_batch_size}
    if getattr(args, "predict_with_generate", False):
        generation = trainer.model.generation_config
        tokens = args.generation_max_length or generation.max_new_tokens or generation.max_length or 20
        return options | {"eval_generate": tokens, "eval_beams": args.generation_num_beams or generation.num_beams or 1}
    if examples and _keeps_outputs(trainer):
        kept = (args.eval_accumulation_steps or examples) * args.per_device_eval_batch_size
        options["eval_examples"] = min(kept, examples)
    return options


def _keeps_outputs(trainer: Trainer) -> bool:
    args = trainer.args
    is_reduced = trainer.preprocess_logits_for_metrics or args.batch_eval_metrics or args.prediction_loss_only
    return trainer.compute_metrics is not None and not is_reduced and not getattr(args, "predict_with_generate", False)


# The longest batches of a Trainer's data, through its own collator, and whether longer ones may follow.


@dataclass(frozen=True)
class _Reading:
    batches: list[Batch]
    examples: int | None
    """None for a stream whose end was not reached."""
    doubt: str | None = None
    """Why longer rows may follow."""
    limit: int = 0
    """The length at which the trainer cuts the rows that were not read."""


def _read_data(trainer: Trainer, data: Any) -> _Reading:
    """The run's random state, and its place in a stream, are left as they were."""
    with torch.random.fork_rng(devices=[]):
        if type(data).__module__ == "datasets.arrow_dataset":  # Trainer drops the columns that the model does not take.
            dataset, collator = trainer._remove_unused_columns(data), trainer.data_collator
        else:
            dataset, collator = data, trainer._get_collator_with_removed_columns(trainer.data_collator)
        examples = len(dataset) if hasattr(dataset, "__len__") else None
        if isinstance(dataset, IterableDataset):
            try:
                dataset = copy.deepcopy(dataset)
            except TypeError:  # It holds a generator or an open file, and what is read here is gone.
                first = _checked(collator(rows := list(itertools.islice(dataset, _ROWS))), len(rows))
                return _Reading([first], examples, "The stream can be read only once, and memfit took a batch.")
            return _scan(trainer, DataLoader(dataset, _ROWS, collate_fn=list), collator, examples, [])
        loader = DataLoader(dataset, _ROWS, sampler=RandomSampler(dataset), collate_fn=collator)
        search = find_longest(loader)
        found = [_checked(collate(loader, rows), len(rows)) for rows in search.batches or [[0, len(dataset) - 1]]]
        if search.scanned >= search.examples and search.examples in (0, examples):
            return _Reading(found, examples)
        return _scan(trainer, DataLoader(dataset, _ROWS, shuffle=True, collate_fn=list), collator, examples, found)


def _scan(
    trainer: Trainer, groups: Iterable[list[Any]], collator: Any, examples: int | None, found: list[Batch]
) -> _Reading:
    args, limit, deadline = trainer.args, _limit(trainer.args), time.monotonic() + SCAN_SECONDS
    trained_on = args.max_steps * args.per_device_train_batch_size * args.gradient_accumulation_steps
    longest: dict[str, Batch] = {}
    widths: dict[str, Counter[int]] = {}
    count = 0
    for number, rows in enumerate(groups, start=1):
        batch = _checked(collator(rows), len(rows))
        count += len(rows)
        for name, width in _widths(batch).items():
            seen = widths.setdefault(name, Counter())
            if not seen[width] and width >= max(seen, default=0):
                longest[name] = batch
            seen[width] += 1
        is_late = time.monotonic() > deadline
        if is_late or (number % _BATCHES_AT_LIMIT == 0 and (limit or 0 < trained_on <= count)):
            enough = max(_BATCHES_AT_LIMIT, _SHARE_AT_LIMIT * number)
            is_cut = all(seen[max(seen)] >= enough for seen in widths.values())
            if limit or is_cut:
                return _Reading([*found, *longest.values()], examples, limit=limit)
            if is_late:
                doubt = f"Only {count:,} examples could be read in {SCAN_SECONDS} s, and longer ones may follow."
                return _Reading([*found, *longest.values()], examples, doubt)
    if not longest:
        raise InputError("The trainer's data has no batch of tensors, so its sequence length is unknown.")
    return _Reading([*found, *longest.values()], count)


def _limit(args: Any) -> int:
    """TRL's trainers cut or pack their data to `max_length`, unless they are told to leave it as it is."""
    is_trl = any(each.__module__.startswith("trl.") for each in type(args).__mro__)
    if not is_trl or (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return 0
    return round_up(getattr(args, "max_length", None) or 0, getattr(args, "pad_to_multiple_of", None) or 1)


def _widths(batch: Any) -> dict[str, int]:
    tensors = batch.items() if isinstance(batch, Mapping) else ()
    return {name: tensor.shape[-1] for name, tensor in tensors if torch.is_tensor(tensor) and tensor.dim() > 1}


def _checked(batch: Any, examples: int) -> Batch:
    rows = len(batch["input_ids"]) if isinstance(batch, Mapping) and "input_ids" in batch else examples
    if rows != examples:  # As DPO's pairs do, or rows that are joined into one.
        raise InputError(f"The trainer's collator makes {rows} sequences of {examples} examples, so no plan applies.")
    return batch
