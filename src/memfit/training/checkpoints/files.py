"""Write and read a checkpoint's model and optimizer state. Nothing is pickled.

The model is what `from_pretrained`, or peft, loads with no memfit installed. The optimizer's state is safetensors and
JSON, by the names of the weights. Any number of ranks can load what any number has saved, and no rank holds a sharded
state whole. Every rank must call `write_checkpoint` and `write_model`.
"""

import json
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from memfit.core.errors import InputError
from memfit.core.units import GIB
from memfit.models.parts import has_adapters
from memfit.parallel.cuts import cuts_of
from memfit.parallel.ranks import Ranks
from memfit.parallel.shards import Holding
from memfit.parallel.strategy import strategy_of
from memfit.training.devices import engine_for
from memfit.training.step import TrainingStep

Weights = dict[str, Any]

ADAPTER_CONFIG = "adapter_config.json"
OPTIMIZER_PREFIX = "optimizer"
_SHARD_SIZE, _SHARD_BYTES = "2GB", GIB  # The model's and the state's. Each is whole on the host while it is written.
_SEPARATOR = "/"


def _save_model(model: Any, preprocessor: Any, folder: Path, weights: Weights | None = None) -> None:
    """`weights` stand in for the model's own, where those are sharded."""
    if has_adapters(model):
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)  # Or peft asks the hub.
        (folder / "README.md").unlink(missing_ok=True)  # An empty form, which would replace the user's own.
    else:
        save_whole(model, folder, weights)
    if preprocessor is not None:
        preprocessor.save_pretrained(folder)


def save_whole(model: Any, folder: Path, weights: Weights | None = None) -> None:
    """Training switches the cache of keys and values off, and whoever generates with the result wants it on."""
    configs = [config for config in (model.config, model.config.get_text_config()) if hasattr(config, "use_cache")]
    settings = [config.use_cache for config in configs]
    for config in configs:
        config.use_cache = True
    try:
        model.save_pretrained(folder, state_dict=weights, max_shard_size=_SHARD_SIZE)
    finally:
        for config, setting in zip(configs, settings, strict=True):
            config.use_cache = setting


def load_adapters(model: Any, folder: Path) -> None:
    import peft

    report = peft.set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    if report.unexpected_keys or trained.intersection(report.missing_keys):
        raise InputError(f"The adapters in {folder} are not for this model, or not of this rank and these targets.")


def write_checkpoint(step: TrainingStep, preprocessor: Any, folder: Path, ranks: Ranks) -> None:
    holding = strategy_of(step.recipe).holding(ranks)
    if holding or ranks.is_first:
        _save_optimizer(step.optimizer, step.model, folder, holding)
    if holding:
        write_model(step.model, preprocessor, folder, ranks, holding)
    elif ranks.is_first:
        _save_model(step.model, preprocessor, folder, engine_for(step.device).weights_to_save(step.model))


def write_model(model: Any, preprocessor: Any, folder: Path, ranks: Ranks, holding: Holding | None) -> None:
    with _whole_weights(model, holding, folder) if holding else nullcontext() as weights:
        if ranks.is_first:
            _save_model(model, preprocessor, folder, weights)


@contextmanager
def _whole_weights(model: Any, holding: Holding, folder: Path) -> Iterator[Weights]:
    """On the first rank, the weights to save. Each is gathered, put on disk and mapped from there."""
    is_all = not has_adapters(model)
    state = model.state_dict(keep_vars=True)
    wanted = dict.fromkeys(
        w for w in state.values() if isinstance(w, torch.nn.Parameter) and (is_all or w.requires_grad)
    )
    gathered = holding.gather_each(model, wanted)
    if not holding.ranks.is_first:
        deque(gathered, maxlen=0)
        yield {}
        return
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as spill:
        mapped = {id(weight): _spilled(next(gathered), Path(spill, str(n))) for n, weight in enumerate(wanted)}
        yield {name: mapped.get(id(value), value) for name, value in state.items()}
        mapped.clear()


def _spilled(weight: Any, file: Path) -> torch.Tensor:
    save_file({"weight": weight}, file)
    return load_file(file)["weight"]


def _save_optimizer(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module, folder: Path, holding: Holding | None = None
) -> None:
    """If the state is sharded, every rank must call this."""
    names, sharded_over = _names(optimizer, model), holding.ranks if holding else None
    flat = dict(_flat({names[index]: state for index, state in optimizer.state_dict()["state"].items()}))
    tensors = {key: flat.pop(key) for key, value in list(flat.items()) if isinstance(value, torch.Tensor)}
    if sharded_over:
        flat = {key: value for theirs in sharded_over.gather(flat) for key, value in theirs.items()}
    if sharded_over and sharded_over.any(bool(tensors)):
        _save_shards(_as_wholes(tensors, model, holding), folder / OPTIMIZER_PREFIX, sharded_over)
    elif tensors:
        _save_state(tensors, folder)
    if sharded_over is None or sharded_over.is_first:
        (folder / f"{OPTIMIZER_PREFIX}.json").write_text(json.dumps(flat))


def _as_wholes(tensors: dict[str, torch.Tensor], model: torch.nn.Module, holding: Any) -> dict[str, torch.Tensor]:
    """The state of a weight that tensor parallelism has sliced is stored as a part of the whole weight's."""
    cuts = cuts_of(model)
    return {
        key: holding.as_whole(tensor, cut)
        if tensor.dim() and (cut := cuts.get(model.get_parameter(key.partition(_SEPARATOR)[0])))
        else tensor
        for key, tensor in tensors.items()
    }


def _save_state(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    shards: list[dict[str, torch.Tensor]] = [{}]
    size_bytes = 0
    for key, value in tensors.items():
        if size_bytes > _SHARD_BYTES:
            shards.append({})
            size_bytes = 0
        shards[-1][key] = value
        size_bytes += value.nbytes
    for index, shard in enumerate(shards):
        save_file(_unshared(shard), folder / f"{OPTIMIZER_PREFIX}-{index:05}.safetensors")


def _load_tensors(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module, folder: Path, holding: Holding | None
) -> dict[str, torch.Tensor]:
    weights, pieces = {name: model.get_parameter(name) for name in _names(optimizer, model)}, folder / OPTIMIZER_PREFIX
    if holding is None and not pieces.is_dir():
        shards = map(load_file, sorted(folder.glob(f"{OPTIMIZER_PREFIX}-*.safetensors")))
        return {key: tensor.clone() for shard in shards for key, tensor in shard.items()}  # Or the file stays mapped.
    return _load_shards(pieces if pieces.is_dir() else folder, weights, model, holding)


def load_optimizer(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module, folder: Path, holding: Holding | None = None
) -> None:
    """The groups stay this optimizer's own, since a resumed run may use another implementation."""
    numbers = json.loads((folder / f"{OPTIMIZER_PREFIX}.json").read_bytes())
    by_name = _nested(numbers | _load_tensors(optimizer, model, folder, holding))
    state = {index: by_name[name] for index, name in enumerate(_names(optimizer, model)) if name in by_name}
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    for name, weight in model.named_parameters():
        loaded = optimizer.state.get(weight, {})
        for key, value in by_name.get(name, {}).items():
            # PyTorch casts state to its weight's dtype, but Adafactor keeps fp32 state for 16-bit weights.
            if isinstance(value, torch.Tensor) and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)


def _names(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[str]:
    names = {weight: name for name, weight in model.named_parameters()}
    return [names[weight] for group in optimizer.param_groups for weight in group["params"]]


def _flat(nested: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}{_SEPARATOR}")
        else:
            yield f"{prefix}{key}", value


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(_SEPARATOR)
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return nested


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses shared storages: 8-bit optimizers share their code tables, and offload its buffers."""
    seen: set[int] = set()
    result = {}
    for key, tensor in tensors.items():
        if not tensor.is_cpu:  # The copy is its own, and XLA's tensors have no storage to ask.
            result[key] = tensor.cpu().contiguous()
            continue
        storage = tensor.untyped_storage()
        is_own = storage.data_ptr() not in seen and storage.nbytes() == tensor.nbytes
        seen.add(storage.data_ptr())
        result[key] = tensor.to("cpu", copy=not is_own).contiguous()
    return result


def _save_shards(tensors: dict[str, torch.Tensor], folder: Path, ranks: Ranks) -> None:
    """Each rank writes its own, as safetensors. The default writer would pickle."""
    import torch.distributed.checkpoint as dcp  # It takes a second to import.

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=ranks.group)
    except dcp.CheckpointException as error:  # Every rank gets it, with each failed rank's own error inside.
        raise next(iter(error.failures.values()))[0] from None


def _load_shards(
    folder: Path, weights: Weights, model: torch.nn.Module, holding: Holding | None
) -> dict[str, torch.Tensor]:
    """Each tensor is sharded as its weight now is. Those that have no weight are not read."""
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    tensors, cuts = {}, cuts_of(model)
    for key, stored in reader.read_metadata().state_dict_metadata.items():
        weight = weights.get(key.partition(_SEPARATOR)[0]) if _SEPARATOR in key else None
        if weight is not None and isinstance(stored, dcp.TensorStorageMetadata):
            dtype, shape = stored.properties.dtype, weight.shape if weight in cuts and stored.size else stored.size
            is_like = shape == weight.shape and hasattr(weight, "to_local")
            tensors[key] = torch.empty_like(weight, dtype=dtype) if is_like else torch.empty(shape, dtype=dtype)
    with warnings.catch_warnings(action="ignore"):  # That it loads in one process, which each rank does by itself.
        dcp.load(_as_wholes(tensors, model, holding), storage_reader=reader, no_dist=True)
    return tensors
