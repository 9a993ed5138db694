"""Tell whether a model is still the one that a run started from, wherever it lies and however it is sharded."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import cached_file

from memfit.core.errors import InputError, summarise
from memfit.core.job import Job
from memfit.models.config import make_config
from memfit.models.sources import ModelSource

Fingerprint = dict[str, str]
"""A CRC-32 for the weights, and one for each field of the config."""

_WEIGHTS = "weights"
# In the order in which `from_pretrained` looks for them.
_WEIGHT_FILES = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
# Saving a model again, or preparing it to generate, changes these and not its logits.
_INCIDENTAL = "name_or_path", "_version", "dtype", "use_cache", "architectures", "gradient_checkpointing", "token_id"
_INCIDENTAL_TABLES = "id2label", "label2id", "auto_map", "task_specific_params"


def fingerprint(source: ModelSource, has_weights: bool = True, trust_remote_code: bool = False) -> Fingerprint:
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
        with safe_open(file, "pt") as opened:  # Anew, or all that was read would stay resident.
            yield name, _crc(opened.get_tensor(name))


def _crc(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, default=str).encode()):08x}"
