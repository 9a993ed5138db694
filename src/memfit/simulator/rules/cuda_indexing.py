"""Embedding gradients, indexed writes and sorts on CUDA. Paths are under aten/src/ATen/native/, 2.13.

CUB sizes its own scratch space. A radix sort's is taken as one more copy of its keys and values;
that of scans, a few KiB, is left out.
"""

from typing import Any

import torch
from torch import Tensor

from memfit.core.units import ceil_div, round_up
from memfit.simulator.call import Call
from memfit.simulator.guesses import read
from memfit.simulator.rules.common import INDEX_BYTES, count_indexed, hold_mask_indices, is_masked_fill
from memfit.simulator.state import RuleRegistry
from memfit.simulator.storage import empty, is_known

RULES = RuleRegistry()


@RULES.add("embedding_dense_backward")
def embedding_backward(
    call: Call, gradient: Tensor, indices: Tensor, rows: int, padding_index: int, scale_by_frequency: bool
) -> None:
    """cuda/Embedding.cu and cuda/EmbeddingBackwardKernel.cu: past 3,072 tokens it sorts, and sums in fp32 parts."""
    call.hold_contiguous(indices, gradient)
    if indices.numel() <= 3072 and not scale_by_frequency:
        return
    list_bytes, index_bytes, width = indices.nbytes, indices.element_size(), gradient.shape[-1]
    call.hold(list_bytes, list_bytes)
    call.hold_briefly(list_bytes, 2 * list_bytes)
    call.results()
    call.hold(list_bytes, INDEX_BYTES)
    call.hold_briefly(list_bytes)
    segments = min(indices.numel(), rows)
    parts = indices.numel() // 10 + segments
    call.hold(segments * index_bytes, segments * index_bytes, INDEX_BYTES, parts * index_bytes)
    lanes = round_up(width, 32)
    grid = ceil_div(segments * lanes, min(lanes, 1024))
    if grid < 4 * call.simulation.device.multiprocessors and parts > 4 * grid:  # A tiny table is summed atomically.
        call.hold(parts * index_bytes, 0 if gradient.dtype == torch.float32 else rows * width * 4)
    else:
        call.hold(parts * width * 4)


@RULES.add("_index_put_impl_")
def index_put(call: Call, target: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> None:
    """TensorAdvancedIndexing.cpp; with `accumulate`, cuda/Indexing.cu, `index_put_with_sort_kernel`."""
    if not accumulate and is_masked_fill(indices, values):
        return
    call.hold_contiguous(target if accumulate else None)
    places, elements = count_indexed(target, indices, hold_mask_indices(call, indices))
    if accumulate:
        list_bytes = places * INDEX_BYTES
        already_whole = values.numel() == elements and values.is_contiguous()
        call.hold(list_bytes, 0 if already_whole else elements * values.element_size())
        call.hold(list_bytes, list_bytes, list_bytes, 2 * list_bytes)


@RULES.add("masked_scatter_")
def masked_scatter(call: Call, target: Tensor, mask: Tensor, source: Tensor) -> None:
    """cuda/IndexKernel.cpp and .cu: a running count over the whole mask."""
    call.hold(target.numel() * INDEX_BYTES)
    call.hold_contiguous(mask.expand_as(target), source)


@RULES.add("masked_select")
def masked_select(call: Call, source: Tensor, mask: Tensor) -> Tensor | None:
    """cuda/IndexKernel.cpp indexes by the mask, so that alone sizes the result. It is `masked_scatter`'s backward."""
    compact = mask[tuple(slice(None) if step else slice(1) for step in mask.stride())]  # Whole, it may be too large.
    if is_known(source) or not compact.numel() or (values := read(compact)) is None:
        return None
    shape = torch.broadcast_shapes(source.shape, mask.shape)
    places = int(values.count_nonzero()) * (shape.numel() // compact.numel())
    call.hold(places * len(shape) * INDEX_BYTES)
    return empty((places,), source.dtype)


@RULES.add("sort.values_stable")
def sort(call: Call, tensor: Tensor, dim: int = -1, **_: Any) -> None:
    """cuda/Sort.cpp and cuda/SortStable.cu. Slices of up to 4,096 are sorted in place."""
    call.results()
    length = tensor.shape[dim] if tensor.dim() else 1
    if length <= 4096:
        call.hold(length * INDEX_BYTES)
    else:
        index_bytes = tensor.numel() * INDEX_BYTES
        call.hold(index_bytes, index_bytes + tensor.nbytes)


@RULES.add("cumsum.out")
def cumulative_sum(call: Call, tensor: Tensor, *_: Any, out: Tensor, **__: Any) -> None:
    """ReduceOps.cpp casts the input to the result's dtype, and cuda/ScanUtils.cuh wants it contiguous."""
    call.results()
    if tensor.dtype != out.dtype or not tensor.is_contiguous():
        call.hold(out.nbytes)
