"""A job's lengths against its model: their defaults, the positions that limit them, and Longformer's global tokens."""

import math
from typing import Any

import torch

from memfit.core.errors import InputError
from memfit.core.job import DEFAULT_LENGTHS, Job
from memfit.core.units import round_up

_INPUT_LIMITS = "max_encoder_position_embeddings", "max_position_embeddings", "max_seq_len"
_TARGET_LIMITS = "max_decoder_position_embeddings", "max_position_embeddings"


def default_length(name: str, model: Any) -> int:
    """`name` is a field of Job."""
    if name == "image_size":
        size = getattr(getattr(model.config, "vision_config", model.config), "image_size", None) or 224
        return size if isinstance(size, int) else max(size)
    _, positions = _positions(model, _INPUT_LIMITS if name == "seq" else _TARGET_LIMITS)
    return min(DEFAULT_LENGTHS[name], positions or DEFAULT_LENGTHS[name])


def longest_seq(job: Job, model: Any) -> int | None:
    """The longest `--seq` that the model's positions allow. None where there is no limit."""
    limits = [_positions(model, names)[1] for names in _seq_limits(job, model.config)]
    if job.extend_positions or not any(limits):
        return None
    return min(filter(None, limits)) - (0 if job.target_seq else job.eval_generate or 0)


def longest_target(job: Job, model: Any) -> int | None:
    return None if job.extend_positions else _positions(model, _TARGET_LIMITS)[1] or None


def extend_positions(job: Job, model: Any, config: Any) -> bool:
    """Give `config` the positions that the job needs and `model` lacks, or refuse the job. True if it has changed."""
    needs = [("--seq", job.seq, names) for names in _seq_limits(job, config)]
    needs.append(("--target-seq", job.target_seq, _TARGET_LIMITS))
    if job.eval_generate and job.target_seq:
        needs.append(("--eval-generate", job.eval_generate, _TARGET_LIMITS))
    elif job.eval_generate:
        needs.append(("--seq with --eval-generate", (job.seq or 0) + job.eval_generate, _INPUT_LIMITS))
    missing: dict[str, int] = {}
    for flag, length, limit_names in needs:
        field, positions = _positions(model, limit_names)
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
            missing[field] = max(missing.get(field, 0), length - positions)
    for field, count in missing.items():
        part = config if hasattr(config, field) else config.get_text_config()
        setattr(part, field, getattr(part, field) + count)
    return bool(missing)


def _seq_limits(job: Job, config: Any) -> list[tuple[str, ...]]:
    """Without a target, an encoder-decoder's decoder reads the input too."""
    decoder_reads_it = job.target_seq is None and getattr(config, "is_encoder_decoder", False)
    return [_INPUT_LIMITS, _TARGET_LIMITS] if decoder_reads_it else [_INPUT_LIMITS]


def _positions(model: Any, limit_names: tuple[str, ...]) -> tuple[str, int]:
    """The config's field that limits a length, and the longest length that it allows. Zero for no limit."""
    for part in (model.config, model.config.get_text_config()):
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


def has_global_attention(config: Any) -> bool:
    return hasattr(config, "attention_window")


def count_global_tokens(job: Job) -> int | None:
    if isinstance(job.global_tokens, str):
        return math.ceil(round(float(job.global_tokens.rstrip("%")) * (job.seq or 0) / 100, 6))
    return job.global_tokens
