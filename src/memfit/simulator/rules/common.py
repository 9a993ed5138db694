"""What matmuls and advanced indexing do on any device. Paths are under aten/src/ATen/native/, 2.13."""

from collections.abc import Sequence

import torch
from torch import Tensor

from memfit.core.units import ceil_div, round_up
from memfit.simulator.call import Call
from memfit.simulator.guesses import read
from memfit.simulator.layout import is_dense
from memfit.simulator.storage import empty

INDEX_BYTES = 8
Indices = Sequence[Tensor | None]
OWN_KERNELS = """
    _grouped_mm addr convolution convolution_backward mish_backward native_group_norm native_layer_norm silu_backward
"""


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
    """GroupedMMUtils.h. Its size does not depend on how the rows are split between experts."""
    call.simulation.assume(
        "Routing is unknown without weights. The experts on a GPU run as grouped matmuls, whose memory does not depend "
        "on how their tokens are divided among them."
    )
    groups = (left.shape[0] if offsets is None else offsets.shape[0],) if left.dim() == right.dim() else ()
    columns = right.shape[-1]
    padded = round_up(columns, ceil_div(alignment_bytes, left.element_size()))
    return empty((*groups, left.shape[-2], padded), left.dtype)[..., :columns]


def is_masked_fill(indices: Indices, values: Tensor) -> bool:
    """TensorAdvancedIndexing.cpp: given one mask and one value, PyTorch fills, and never lists the mask's places."""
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
