"""What matrix products do on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from memfit.core.units import ceil_div, round_up
from memfit.simulator.call import Call
from memfit.simulator.guesses import read
from memfit.simulator.layout import is_dense
from memfit.simulator.storage import empty


def blas_can_read(matrix: Tensor) -> bool:
    """Whether rows or columns are contiguous and do not overlap, so that a leading dimension describes it."""
    (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
    return (
        (column_step == 1 and row_step >= max(1, columns))
        or (row_step == 1 and column_step >= max(1, rows))
        or is_dense((rows, columns), (row_step, column_step))
    )


def grouped_result(
    call: Call, left: Tensor, right: Tensor, offsets: Tensor | None = None, *, alignment_bytes: int
) -> Tensor:
    """aten/src/ATen/native/GroupedMMUtils.h. Its size does not depend on how the rows are split between experts."""
    call.simulation.assume(
        "Routing is unknown without weights. The experts run as grouped products, whose memory does not depend on it."
    )
    groups = (left.shape[0] if offsets is None else offsets.shape[0],) if left.dim() == right.dim() else ()
    columns = right.shape[-1]
    padded = round_up(columns, ceil_div(alignment_bytes, left.element_size()))
    return empty((*groups, left.shape[-2], padded), left.dtype)[..., :columns]


# JOINED: What advanced indexing does on any device (aten/src/ATen/native/TensorAdvancedIndexing.cpp, 2.13).

INDEX_BYTES = 8
Indices = Sequence[Tensor | None]


def is_masked_fill(indices: Indices, values: Tensor) -> bool:
    """One mask and one value: PyTorch fills, and never lists the mask's places."""
    given = [index for index in indices if index is not None]
    is_scalar = not isinstance(values, Tensor) or values.numel() == 1
    return is_scalar and len(given) == 1 and given[0].dtype == torch.bool


def hold_mask_indices(call: Call, indices: Indices) -> list[tuple[int, ...]]:
    """Hold the list of places that each mask is turned into. Returns the shape of each index."""
    shapes: list[tuple[int, ...]] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            mask = read(index)
            if mask is None:
                call.simulation.assume(f"The mask at {call.simulation.where()} is unknown, and is taken as all true.")
            places = index.numel() if mask is None else int(mask.count_nonzero())
            call.hold(places * index.dim() * INDEX_BYTES)
            shapes.append((places,))
        elif index is not None:
            shapes.append(tuple(index.shape))
    return shapes


def count_indexed(target: Tensor, indices: Indices, index_shapes: list[tuple[int, ...]]) -> tuple[int, int]:
    """How many places the indices name, and how many elements those hold."""
    places = math.prod(torch.broadcast_shapes(*index_shapes))
    dims_taken = [index.dim() if index is not None and index.dtype == torch.bool else 1 for index in indices]
    is_indexed = [index is not None for index, dims in zip(indices, dims_taken, strict=True) for _ in range(dims)]
    kept = [size for dim, size in enumerate(target.shape) if dim >= len(is_indexed) or not is_indexed[dim]]
    return places, places * math.prod(kept)
