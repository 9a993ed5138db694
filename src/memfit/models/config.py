"""Turn a model's source and a job's overrides into a transformers config."""

import copy
import dataclasses
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from memfit.core.errors import InputError, suggest, summarise
from memfit.core.job import Job, Precision
from memfit.core.limits import check_config
from memfit.core.options import flag_name
from memfit.core.units import round_up
from memfit.models.sources import ModelSource

_LAYER_COUNTS = ("num_hidden_layers", "encoder_layers")
_SET_BY_FLAGS = {
    "attn_implementation": "--attention",
    "dtype": "--precision",
    "torch_dtype": "--precision",
    "gradient_checkpointing": "--checkpointing",
    "quantization_config": "--quantize",
}


def make_config(source: ModelSource, job: Job) -> Any:
    """Overrides go in before the config is built, so that what it derives from them follows."""
    fields = copy.deepcopy(source.fields)
    if "configuration_files" in fields and source.location:  # One for each range of transformers' releases.
        fields = transformers.PreTrainedConfig.get_config_dict(source.location, revision=source.commit)[0]
    fields.pop("configuration_files", None)
    if fields.get("quantization_config"):
        raise InputError(f"{job.model} is quantized, which memfit does not size. Give the unquantized model.")
    config_class = _config_class(source, job)
    config = _build(config_class, fields, job.model)
    overrides = job.set | _flag_overrides(config, job)
    for path, value in overrides.items():
        _override(fields, config, path, value)
    if overrides:
        config = _build(config_class, fields, f"{job.model} with {', '.join(f'{k}={v}' for k, v in overrides.items())}")
    config.name_or_path = _code_folder(source) if job.trust_remote_code and "auto_map" in fields else ""
    check_config(config.to_dict())
    return config


def has_remote_code(config: Any) -> bool:
    return not type(config).__module__.startswith("transformers.models.")


def _code_folder(source: ModelSource) -> str:
    """`from_config` looks for a model's code under the config's name, and would take a hub model's newest."""
    if source.commit:
        return snapshot_download(source.location or "", revision=source.commit, allow_patterns="*.py")
    return source.location or ""


def _config_class(source: ModelSource, job: Job) -> Any:
    model_type = source.fields["model_type"]
    auto_map = source.fields.get("auto_map")
    own_class = auto_map.get("AutoConfig") if isinstance(auto_map, dict) else None
    if model_type in transformers.CONFIG_MAPPING and not (own_class and job.trust_remote_code):
        return transformers.AutoConfig
    if not own_class:
        nearest = suggest(model_type, transformers.CONFIG_MAPPING.keys())
        raise InputError(f"transformers {transformers.__version__} has no model_type {model_type!r}. {nearest}")
    if not job.trust_remote_code:
        raise InputError(f"{job.model} needs code that comes with it. If you trust that code, add --trust-remote-code.")
    return get_class_from_dynamic_module(own_class, source.location, revision=source.commit)


def _build(config_class: Any, fields: dict[str, Any], described: str) -> Any:
    """Through a file, since only in reading one does transformers choose the class and decode the values."""
    options = {"trust_remote_code": False} if config_class is transformers.AutoConfig else {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(fields))
            return config_class.from_pretrained(folder, **options)
    except Exception as error:
        raise InputError(f"The config of {described} is not valid. {summarise(error.__cause__ or error)}") from error


def _flag_overrides(config: Any, job: Job) -> dict[str, Any]:
    if job.window is not None and not has_global_attention(config):
        slides = hasattr(config, "sliding_window")
        advice = "For its sliding window, use --set sliding_window=N." if slides else "Leave it out."
        raise InputError(f"--window is for Longformer and LED, not {config.model_type}. {advice}")
    flags = {"attention_window": job.window, "image_size": job.image_size}
    return {field: value for field, value in flags.items() if value is not None and hasattr(config, field)}


def _override(fields: dict[str, Any], config: Any, path: str, value: Any) -> None:
    name, _, rest = path.partition(".")
    if name.lstrip("_") in _SET_BY_FLAGS:
        raise InputError(f"--set: {name} has a flag of its own. Use {_SET_BY_FLAGS[name.lstrip('_')]}.")
    if name == "model_type" or name.startswith("_") or not (hasattr(config, name) or name == "use_cache"):
        raise InputError(f"--set: {config.model_type} has no field {name!r} to set. {suggest(name, config.to_dict())}")
    current = getattr(config, name, None)
    if rest and isinstance(current, transformers.PreTrainedConfig):
        _override(fields.setdefault(name, {}), current, rest, value)
    elif rest and isinstance(current, dict):
        fields[name] = fields.get(name, current) | {rest: value}
    elif rest:
        raise InputError(f"--set: {name} has no fields of its own, so {path} names nothing.")
    else:
        name = config.attribute_map.get(name, name)
        if name == "num_labels":
            fields.pop("id2label", None)
            fields.pop("label2id", None)
        if name in (config.attribute_map.get(count, count) for count in _LAYER_COUNTS) and isinstance(value, int):
            _resize_per_layer_lists(fields, current, value)
        fields[name] = value


def _resize_per_layer_lists(fields: dict[str, Any], old_layers: Any, new_layers: int) -> None:
    for name, value in fields.items():
        is_per_layer = "layer" in name or name == "attention_window"
        if is_per_layer and isinstance(value, list) and len(value) == old_layers:
            fields[name] = [value[layer % len(value)] for layer in range(new_layers)]


# JOINED: A job's lengths: their defaults, and whether the model has positions for them.

DEFAULT_SEQ = 512
DEFAULT_TARGET_SEQ = 128
_INPUT_LIMITS = ("max_encoder_position_embeddings", "max_position_embeddings", "max_seq_len")
_TARGET_LIMITS = ("max_decoder_position_embeddings", "max_position_embeddings")


def fill_lengths(job: Job, config: Any, model: torch.nn.Module) -> Job:
    """Give the job each length that its task needs, and refuse those that it does not."""
    if job.task == "image-classification":
        size = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
        defaults = {"image_size": size if isinstance(size, int) else max(size)}
    else:
        defaults = {"seq": min(DEFAULT_SEQ, _positions(config, model, _INPUT_LIMITS)[1] or DEFAULT_SEQ)}
    if job.task == "seq2seq":
        defaults["target_seq"] = min(DEFAULT_TARGET_SEQ, _positions(config, model, _TARGET_LIMITS)[1] or DEFAULT_SEQ)
    for name in ("seq", "target_seq", "image_size"):
        if getattr(job, name) is not None and name not in defaults:
            taken = " and ".join(map(flag_name, defaults))
            raise InputError(f"{job.task} takes {taken}, not {flag_name(name)}. Leave it out, or give another --task.")
    lengths: dict[str, Any] = {name: getattr(job, name) or default for name, default in defaults.items()}
    job = dataclasses.replace(job, **lengths)
    if job.eval_generate and job.task not in ("causal-lm", "seq2seq"):
        raise InputError(f"--eval-generate is for causal-lm and seq2seq, not {job.task}. Leave it out.")
    if job.global_tokens is not None and not has_global_attention(config):
        raise InputError(f"--global-tokens is for Longformer and LED, not {config.model_type}. Leave it out.")
    if (count_global_tokens(job) or 0) > (job.seq or 0):
        raise InputError(f"--global-tokens {job.global_tokens} is more than --seq {job.seq}. Give fewer, or 100%.")
    return job


def has_global_attention(config: Any) -> bool:
    return hasattr(config, "attention_window")


def count_global_tokens(job: Job) -> int | None:
    if isinstance(job.global_tokens, str):
        return math.ceil(round(float(job.global_tokens.rstrip("%")) * (job.seq or 0) / 100, 6))
    return job.global_tokens


def extend_positions(job: Job, config: Any, model: torch.nn.Module) -> bool:
    """Make room in the config for the job's lengths, if the job allows it. True if the model must be built again."""
    needs = [("--seq", job.seq, _INPUT_LIMITS), ("--target-seq", job.target_seq, _TARGET_LIMITS)]
    if job.task != "seq2seq" and getattr(config, "is_encoder_decoder", False):  # Its decoder reads the input too.
        needs.append(("--seq", job.seq, _TARGET_LIMITS))
    if job.eval_generate and job.task == "seq2seq":
        needs.append(("--eval-generate", job.eval_generate, _TARGET_LIMITS))
    elif job.eval_generate:
        needs.append(("--seq with --eval-generate", (job.seq or 0) + job.eval_generate, _INPUT_LIMITS))
    extended = False
    for flag, length, limit_names in needs:
        field, positions = _positions(config, model, limit_names)
        if length is None or not positions:
            continue
        if field == "max_encoder_position_embeddings" and has_global_attention(config):
            window = config.attention_window  # LED pads to whole windows, and gives the padding positions.
            length = round_up(length, window if isinstance(window, int) else max(window))
        if length > positions and not job.extend_positions:
            raise InputError(
                f"{flag} needs {length:,} positions and {job.model} has {positions:,}. "
                "Shorten it, or add --extend-positions."
            )
        if length > positions:
            text_config = config.get_text_config() if not hasattr(config, field) else config
            setattr(text_config, field, getattr(text_config, field) + length - positions)
            extended = True
    return extended


def longest_seq(job: Job, config: Any, model: torch.nn.Module) -> int | None:
    """The longest `--seq` that the model's positions allow. None where there is no limit."""
    limits = [_positions(config, model, _INPUT_LIMITS)[1]]
    if job.task != "seq2seq" and getattr(config, "is_encoder_decoder", False):
        limits.append(_positions(config, model, _TARGET_LIMITS)[1])
    if job.extend_positions or not any(limits):
        return None
    return min(filter(None, limits)) - ((job.eval_generate or 0) if job.task == "causal-lm" else 0)


def _positions(config: Any, model: torch.nn.Module, limit_names: tuple[str, ...]) -> tuple[str, int]:
    """The config's field that limits a length, and the longest length that it allows. Zero for no limit."""
    for part in (config, config.get_text_config()):
        for name in limit_names:
            if isinstance(limit := getattr(part, name, None), int) and limit > 0:
                return name, limit - _reserved_positions(model, limit)
    return "", 0


def _reserved_positions(model: torch.nn.Module, rows: int) -> int:
    """RoBERTa's family numbers positions from just after the padding index."""
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding) and name.endswith("position_embeddings")
        if is_table and module.num_embeddings == rows and isinstance(module.padding_idx, int):
            return module.padding_idx + 1
    return 0


# JOINED: The dtypes that each `--precision` stands for.

WEIGHT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
AUTOCAST_DTYPES = {"amp-fp16": torch.float16, "amp-bf16": torch.bfloat16}


def weight_dtype(precision: Precision) -> torch.dtype:
    return WEIGHT_DTYPES.get(precision, torch.float32)


def compute_dtype(precision: Precision) -> torch.dtype:
    """That of the matrix products."""
    return AUTOCAST_DTYPES.get(precision, weight_dtype(precision))
