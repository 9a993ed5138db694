"""FSDP1 (`FullyShardedDataParallel`) on the simulated GPU. Paths are under torch/distributed/fsdp/, 2.13.

Its own code runs, except where it resizes a storage, loops over all ranks, or needs what only other ranks hold.
"""

import functools
import importlib
import inspect
import itertools
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.patches import add, answering, replace, replacing, wrapping
from memfit.core.units import ceil_div
from memfit.simulator import fsdp, host_ops, state, storage
from memfit.simulator.device import label
from memfit.simulator.imports import patch, when_imported

_PACKAGE = "torch.distributed.fsdp"
_HANDLE = f"{_PACKAGE}._flat_param:FlatParamHandle"
_WRAPPER = f"{_PACKAGE}.fully_sharded_data_parallel"
_SAME_SHARE = 1.01


@functools.cache
def install() -> None:
    when_imported(f"{_PACKAGE}._flat_param")(_resize_storages)
    patch(f"{_HANDLE}.__init__")(_flatten)
    patch(f"{_HANDLE}.shard")(_shard)
    patch(f"{_HANDLE}._get_unpadded_shard")(_unpadded_shard)
    patch(f"{_PACKAGE}._runtime_utils:_get_reduce_scatter_tensors")(_reduce_scatter_tensors)
    patch(f"{_PACKAGE}._runtime_utils:_accumulate_sharded_grad")(_label_gradient)
    patch(f"{_PACKAGE}._runtime_utils:_share_state_and_init_handle_attrs")(_name_busiest_rank)
    patch(f"{_PACKAGE}._limiter_utils:_FreeEventQueue._dequeue")(_wait_every_other_time)
    patch(f"{_PACKAGE}._shard_utils:_create_chunk_sharded_tensor")(_chunk)
    patch(f"{_PACKAGE}._state_dict_utils:init_from_local_shards")(_from_local_shards)
    patch(f"{_PACKAGE}._optim_utils:_convert_state_with_orig_params")(_with_other_ranks_state)
    patch(f"{_WRAPPER}:FullyShardedDataParallel.state_dict")(_state_dict)
    patch(f"{_WRAPPER}:_optim_state_dict")(_optimizer_state_dict)
    when_imported(f"{_PACKAGE}._fsdp_extensions")(_shard_state_dicts)


def _resize_storages(module: Any) -> None:
    def is_allocated(tensor: torch.Tensor) -> bool:
        return storage.storage_of(tensor).index is not None

    replace(
        module,
        _alloc_storage=lambda tensor, _: fsdp.gather_into(tensor),
        _free_storage=storage.release_data,
        _storage_size_allocated=lambda tensor: not storage.is_simulated(tensor) or is_allocated(tensor),
        _same_storage_size=lambda tensor, elements: is_allocated(tensor) == bool(elements and tensor.numel()),
    )


def _flatten(original: Any, handle: Any, params: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Afterwards the weights have lost their shapes, which the report needs."""
    host_ops.install()  # Weights may be flattened on the host, and state dicts are gathered there.
    shapes = {weight: fsdp.whole_shapes(weight) for weight in params}
    original(handle, list(shapes), module, *args, **kwargs)
    handle.flat_param.whole_shapes = [shape for each in shapes.values() for shape in each]
    for weight, whole in shapes.items():
        weight.whole_shapes = whole


def _shard(original: Any, handle: Any) -> None:
    """The module still has views of the whole, whose storage shrinks to nothing."""
    whole = handle.flat_param.data
    with replacing(torch.TypedStorage, _resize_=answering(None)):
        original(handle)
    if handle.uses_sharded_strategy and storage.is_simulated(whole):
        storage.release_data(whole)
    elif handle.uses_sharded_strategy:
        state.current().host.stop_counting(whole)
    label(handle.flat_param, "weights")
    if handle.uses_sharded_strategy:
        state.current().layout.update(parallel="fsdp", shard_group=handle.world_size)
        if handle._offload_params:
            state.current().layout["offload"] = ("optimizer",)


def _unpadded_shard(_: Any, tensor: torch.Tensor, rank: int, world_size: int) -> tuple[torch.Tensor, int]:
    size = ceil_div(tensor.numel(), world_size)
    shard = tensor.as_strided((tensor.numel(),), (1,))[rank * size : (rank + 1) * size]
    return shard, size - shard.numel()


def _reduce_scatter_tensors(_: Any, unit: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    padding = -gradient.numel() % unit.world_size
    padded = torch.nn.functional.pad(gradient, [0, padding]) if padding else gradient
    shard = gradient.new_empty(padded.numel() // unit.world_size)
    for tensor in (gradient, padded, shard):
        label(tensor, "gradients")
    return padded, shard


def _label_gradient(original: Any, *args: Any) -> torch.Tensor:
    """Even under offload, it stays on the GPU until the backward pass ends."""
    label(gradient := original(*args), "gradients")
    return gradient


def _wait_every_other_time(original: Any, queue: Any) -> Any:
    """`limit_all_gathers` waits for the last unit but one, so the allocator cannot yet reuse the last one's blocks.

    Here a wait frees every block. Leaving out every other one keeps as many waiting, at the most.
    """
    event, queue.has_waited = original(queue), not getattr(queue, "has_waited", False)
    return event if queue.has_waited else None


def _name_busiest_rank(original: Any, root: Any, module: torch.nn.Module) -> None:
    """With `use_orig_params`, a rank has optimizer state only for the trained weights that fall within its shards."""
    original(root, module)
    changes = [0] * (root.world_size + 1)  # From each rank to the next, in trained elements.
    for handle in root._all_handles:
        flat = handle.flat_param
        if flat._params is None or not handle.uses_sharded_strategy or handle.world_size != root.world_size:
            continue
        spans = itertools.compress(handle._get_flat_param_offsets(), (not each for each in flat._is_padding_mask))
        for weight, (first, last) in zip(flat._params, spans, strict=True):
            for place, sign in ((first, 1), (last + 1, -1)) if weight.requires_grad else ():
                rank, within = divmod(place, size := flat._sharded_size.numel())
                changes[rank] += sign * (size - within)
                changes[min(rank + 1, root.world_size)] += sign * within
    trained = list(itertools.accumulate(changes[:-1]))
    if max(trained) > _SAME_SHARE * trained[root.rank]:
        busiest = dist.get_global_rank(root.process_group, trained.index(max(trained)))
        state.current().differing_ranks.setdefault(busiest, "its shards hold the most trained weights")


def _with_other_ranks_state(original: Any, keys: list[Any], own: Any, units: Any, states: Any, *args: Any) -> Any:
    """They would say that they have state for the other trained weights. It is taken to be like this rank's."""
    from torch.distributed.fsdp import _optim_utils

    def describe(gather: Any, unit: Any, by_name: dict[str, Any]) -> Any:
        with replacing(dist, all_gather_object=lambda gathered, description, **_: gathered.insert(0, description)):
            return gather(unit, {name: each or like for name, each in by_name.items()})[:1]

    if not (like := next(iter(states.values()), None)):
        return original(keys, own, units, states, *args)
    trained = (name for name, unit in units.items() if unit.param_requires_grad[unit.param_indices[name]])
    keys = sorted({*keys, *(_optim_utils._OptimStateKey((name,), True) for name in trained)})
    with wrapping(_optim_utils, "_allgather_state_info", describe):
        return original(keys, own, units, states, *args)


def _state_dict(original: Any, unit: Any, *args: Any, **kwargs: Any) -> Any:
    is_first_only = getattr(unit._state_dict_config, "rank0_only", False)
    with state.current().host.on_first_rank() if is_first_only else nullcontext():
        return original(unit, *args, **kwargs)


def _optimizer_state_dict(original: Any, **options: Any) -> Any:
    is_first_only = options["rank0_only"] and not options["shard_state"]
    with state.current().host.on_first_rank() if is_first_only else nullcontext():
        return original(**options)


def _shard_state_dicts(_: Any) -> None:
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor

    def own_part(tensor: Any) -> torch.Tensor:
        return next((shard.tensor for shard in tensor.local_shards()), torch.empty(0, device="cpu"))

    add(ShardedTensor, _local_tensor=property(own_part))  # So memfit finds it as it finds a DTensor's.
    replace(ShardedTensor, __reduce_ex__=inspect.unwrap(torch.Tensor.__reduce_ex__))  # It is pickled around that part.


def _chunk(
    _: Any, tensor: torch.Tensor, rank: int, world_size: int, num_devices_per_node: int, pg: Any, **__: Any
) -> Any:
    rows = ceil_div(len(tensor), world_size)
    start = min(rank * rows, len(tensor))
    return _sharded_tensor(tensor[start : start + rows].clone(), start, len(tensor), pg)


def _from_local_shards(_: Any, shards: list[Any], elements: int, process_group: Any) -> Any:
    if not shards:
        return _sharded_tensor(torch.empty(0, device="cpu"), elements, elements, process_group)
    return _sharded_tensor(shards[0].tensor, shards[0].metadata.shard_offsets[0], elements, process_group)


def _sharded_tensor(own: torch.Tensor, start: int, rows: int, group: Any) -> Any:
    """The rows before this rank's are described as one shard, and so are those after."""
    sharded = importlib.import_module("torch.distributed._shard.sharded_tensor")

    def place(rank: int, first: int, end: int) -> Any:
        where = f"rank:{dist.get_global_rank(group, rank)}/{own.device}"
        return sharded.ShardMetadata([first] + [0] * (own.dim() - 1), [end - first, *own.shape[1:]], where)

    end, shape = start + len(own), torch.Size([rows, *own.shape[1:]])
    spans = (0, 0, start), (group.rank(), start, end), (group.size() - 1, end, rows)
    places = [place(*span) for span in spans if span[1] < span[2]]
    shards = [sharded.Shard(own, place(*spans[1]))] if len(own) else []
    whole = sharded.ShardedTensorMetadata(
        places, shape, sharded.TensorProperties(own.dtype, own.layout, own.requires_grad)
    )
    return sharded.ShardedTensor._init_from_local_shards_and_global_metadata(shards, whole, group)
