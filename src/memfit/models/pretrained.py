"""Pretrained weights: copy them into a job's model, grow those that the job has made larger, and fingerprint them."""

import dataclasses
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import cached_file

from memfit.core.errors import InputError, summarise
from memfit.core.job import Job
from memfit.models.build import training_config
from memfit.models.config import make_config
from memfit.models.sources import ModelSource

_GROWN_OR_UNTIED = "vocab_size", "pad_token_id", "tie_word_embeddings", "n_positions", "position_embeddings"
_POSITION_NAMES = "position", "pos_emb", "wpe"

Fingerprint = dict[str, str]
"""A CRC-32 for the weights, and one for each field of the config."""

_WEIGHTS = "weights"
# In the order in which `from_pretrained` looks for them.
_WEIGHT_FILES = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
# Saving a model again, or preparing it to generate, changes these and not its logits.
_INCIDENTAL = "name_or_path", "_version", "dtype", "use_cache", "architectures", "gradient_checkpointing", "token_id"
_INCIDENTAL_TABLES = "id2label", "label2id", "auto_map", "task_specific_params"


@dataclass(frozen=True)
class Start:
    """The model that a run starts from."""

    model: Any
    job: Job
    new_weights: tuple[str, ...]
    """Those that the checkpoint lacks, or has for other labels. They start at random."""
    grown_weights: tuple[str, ...]


def load_weights(
    model: Any, source: ModelSource, job: Job, prepare_config: Callable[[Any], None], checkpoint: str | None
) -> Start:
    """The source's weights are read at their own sizes. `prepare_config` is the task's."""
    if checkpoint:
        stored, report = _read(model, checkpoint, None, model.config)
    else:
        kept = {name: value for name, value in job.set.items() if not name.endswith(_GROWN_OR_UNTIED)}
        config = make_config(source, dataclasses.replace(job, set=kept, image_size=None))
        prepare_config(config)
        stored, report = _read(model, source.location, source.commit, training_config(config, job))
    mismatched = sorted(name for name, *_ in report["mismatched_keys"])
    for name in (name for name in mismatched if name.startswith(f"{model.base_model_prefix}.")):
        raise InputError(
            f"The job changes the shape of {name}, so the weights of {job.model} no longer fit it. "
            "Leave that --set out, or train with --from-scratch."
        )
    grown_weights = _copy_weights(stored, model)
    if model.can_generate():
        model.generation_config = stored.generation_config
    return Start(model, job, (*sorted(report["missing_keys"]), *mismatched), grown_weights)


def _read(like: Any, location: str | None, commit: str | None, config: Any) -> tuple[Any, dict[str, Any]]:
    options = {"ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        return type(like).from_pretrained(location, revision=commit, config=config, dtype=like.dtype, **options)
    except MemoryError:
        raise
    except Exception as error:
        advice = "`memfit train --from-scratch` starts without them."
        raise InputError(f"The weights of {location} cannot be loaded. {summarise(error)} {advice}") from error


@torch.no_grad()
def _copy_weights(stored: Any, model: Any) -> tuple[str, ...]:
    sources = dict(stored.named_parameters(remove_duplicate=False)) | dict(stored.named_buffers(remove_duplicate=False))
    grown_weights, names = [], Counter(sources.values())
    for name, target in (*model.named_parameters(), *model.named_buffers()):
        source = sources.get(name)
        if source is not None and source.shape == target.shape:
            target.copy_(source)
            if names[source] == 1:  # A converted weight takes RAM, and the model should not be there twice.
                source.data = source.new_empty(0)
        elif source is not None and isinstance(target, torch.nn.Parameter):
            target.copy_(_grown(name, source, target.shape, model.get_submodule(name.rpartition(".")[0])))
            grown_weights.append(name)
        elif isinstance(target, torch.nn.Parameter):
            raise InputError(f"The checkpoint has nothing for {name}. Leave --set out, or train with --from-scratch.")
    return tuple(grown_weights)


def holds_positions(name: str) -> bool:
    return any(part in name for part in _POSITION_NAMES)


def _grown(name: str, weight: torch.Tensor, shape: torch.Size, owner: torch.nn.Module) -> torch.Tensor:
    """For new tokens, more positions or a larger image."""
    is_positions = holds_positions(name)
    if is_positions and weight.dim() == 3 and weight.shape[::2] == shape[::2]:
        return _resampled_patches(weight, shape[1])
    if weight.shape[1:] != shape[1:] or len(weight) > shape[0]:
        raise InputError(f"{name} is {list(weight.shape)} in the checkpoint, and cannot become {list(shape)}.")
    if is_positions:
        return _repeated_positions(weight, shape[0], owner)
    # New tokens start at the mean, which leaves the old ones' probabilities nearly as they were (Hewitt, 2021).
    mean = weight.float().mean(0).to(weight.dtype)
    return torch.cat([weight, mean.expand(shape[0] - len(weight), *shape[1:])])


def _repeated_positions(table: torch.Tensor, rows: int, owner: torch.nn.Module) -> torch.Tensor:
    """As Longformer was made from RoBERTa (Beltagy et al., 2020). Some tables begin with rows that are no position."""
    padding = getattr(owner, "padding_idx", None)
    reserved = getattr(owner, "offset", None) or (0 if padding is None else padding + 1)
    return torch.cat([table[:reserved], table[reserved:][torch.arange(rows - reserved) % (len(table) - reserved)]])


def _resampled_patches(table: torch.Tensor, rows: int) -> torch.Tensor:
    """ViT's table is a few class tokens, then a square of patches."""
    side = math.isqrt(table.shape[1])
    extra = table.shape[1] - side**2
    new_side = math.isqrt(rows - extra)
    square = table[:, extra:].unflatten(1, (side, side)).movedim(3, 1).float()
    resampled = torch.nn.functional.interpolate(square, size=(new_side, new_side), mode="bicubic")
    return torch.cat([table[:, :extra], resampled.movedim(1, 3).flatten(1, 2).to(table.dtype)], dim=1)


def fingerprint(source: ModelSource, has_weights: bool = True, trust_remote_code: bool = False) -> Fingerprint:
    """It tells whether a model is still the one that a run started from, wherever it lies and however it is sharded."""
    config = make_config(source, Job(source.location or "", trust_remote_code=trust_remote_code))
    checksums = {name: _checksum(value) for name, value in _fields(config.to_dict())}
    if not has_weights:
        return checksums
    try:
        return {_WEIGHTS: _checksum(sorted(each for file in _files(source) for each in _tensors(file)))} | checksums
    except Exception as error:
        raise InputError(f"The weights of {source.location} cannot be read. {summarise(error)}") from error


def difference(before: Fingerprint, now: Fingerprint) -> str | None:
    """Each release of transformers has fields of its own, so only those of both count."""
    changed = [name for name in before if now.get(name, before[name]) != before[name]]
    if _WEIGHTS in changed:
        return "other weights"
    return f"another {', '.join(changed[:4])} in its config" if changed else None


def _fields(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and name not in _INCIDENTAL_TABLES:
            yield from _fields(value, f"{prefix}{name}.")
        elif not str(name).endswith(_INCIDENTAL + _INCIDENTAL_TABLES):
            yield f"{prefix}{name}", value


def _files(source: ModelSource) -> list[str]:
    def find(name: str) -> str:
        return str(cached_file(source.location or "", name, revision=source.commit))

    for name in _WEIGHT_FILES:
        with suppress(OSError):
            file = find(name)
            break
    else:
        raise FileNotFoundError(f"It has no {_WEIGHT_FILES[0]}, or the hub could not be reached.")
    if not name.endswith(".json"):
        return [file]
    return [find(shard) for shard in set(json.loads(Path(file).read_bytes())["weight_map"].values())]


def _tensors(file: str) -> Iterator[tuple[str, int]]:
    if not file.endswith(".safetensors"):
        for name, tensor in torch.load(file, map_location="cpu", weights_only=True).items():
            yield name, _crc(tensor)
        return
    with safe_open(file, "pt") as opened:
        names = opened.keys()
    for name in names:
        with safe_open(file, "pt") as opened:  # Again for each, or all that was read would stay resident.
            yield name, _crc(opened.get_tensor(name))


def _crc(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, default=str).encode()):08x}"
