"""ZeRO-3 cuts each tensor that it sends into a view for every rank. Among many ranks, fewer views allocate the same.

From deepspeed/runtime/zero/partition_parameters.py and runtime/comm/coalesced_collectives.py, 0.20.4.
"""

import functools
import sys
from typing import Any

import torch

from memfit.core.patches import add
from memfit.core.units import ceil_div
from memfit.simulator.imports import patch, when_imported

FEW_RANKS = 8
"""Up to so many, DeepSpeed's code runs as it is."""
_PARAMETERS = "deepspeed.runtime.zero.partition_parameters"


@functools.cache
def install() -> None:
    when_imported(_PARAMETERS)(functools.partial(add, range=_up_to_own_rank))
    patch(f"{_PARAMETERS}:AllGatherCoalescedHandle.wait")(_unpack_as_one_rank)
    patch("deepspeed.runtime.zero.stage3:reduce_scatter_coalesced")(_reduce_scatter)


def _up_to_own_rank(*bounds: int) -> range:
    """The loop that cuts a gather's buffer is in a closure, which cannot be wrapped. It reads only its own view."""
    caller = sys._getframe(1)
    if caller.f_code.co_name == "_all_gather_dtype" and bounds[0] > FEW_RANKS:
        return range(caller.f_locals["rank_in_group"] + 1)
    return range(*bounds)


def _unpack_as_one_rank(original: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
    """One rank whose shares are the whole weights makes each from one piece, where many would from many."""
    ranks = handle.world_size
    if ranks <= FEW_RANKS or handle.complete or handle.quantization:
        return original(handle, *args, **kwargs)
    first = handle.partitions[0]
    handle.partitions, handle.world_size = [first.as_strided((ranks * len(first),), (1,))], 1
    del first
    for weight in handle.params:
        weight.ds_tensor.ds_numel *= ranks
    try:
        return original(handle, *args, **kwargs)
    finally:
        for weight in handle.params:
            weight.ds_tensor.ds_numel //= ranks


def _reduce_scatter(original: Any, tensors: list[torch.Tensor], group: Any = None) -> list[torch.Tensor]:
    """The tensors are padded to equal shares and joined, and each rank's result lies in that buffer."""
    from deepspeed import comm

    rank, ranks = comm.get_rank(group), comm.get_world_size(group)
    if ranks <= FEW_RANKS:
        return original(tensors, group)
    shares = [ceil_div(tensor.numel(), ranks) for tensor in tensors]
    pieces = [tensor.detach().view(-1) for tensor in tensors]
    pieces += [tensor.new_empty(padding) for tensor in tensors if (padding := -tensor.numel() % ranks)]
    whole = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).div_(ranks)
    own = whole.view(ranks, -1)[rank]
    comm.reduce_scatter_fn(own, whole, group=group, async_op=False)
    counts = (max(tensor.numel() - rank * share, 0) for tensor, share in zip(tensors, shares, strict=True))
    return [piece[:count] for piece, count in zip(own.split(shares), counts, strict=True)]
