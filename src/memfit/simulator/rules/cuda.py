"""What CUDA's kernels allocate besides their results. Paths are under aten/src/ATen/native/, 2.13, unless given whole.

CUB sizes its own scratch space. A radix sort's is taken as one more copy of its keys and values; that of scans, a few
KiB, is left out.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from memfit.core.device import Device
from memfit.core.forecast import Finding
from memfit.core.units import KIB, MIB, ceil_div, round_up
from memfit.simulator import autocast, guesses
from memfit.simulator.call import Call
from memfit.simulator.guesses import read
from memfit.simulator.internals import find_op
from memfit.simulator.layout import HALF_DTYPES
from memfit.simulator.rules import attention, common, cuda_attention
from memfit.simulator.rules.common import (
    INDEX_BYTES,
    Indices,
    blas_can_read,
    grouped_result,
    hold_mask_indices,
    is_masked_fill,
)
from memfit.simulator.state import RuleRegistry
from memfit.simulator.storage import empty, is_known, operand, resize, storage_of
from memfit.simulator.values import assumed

RULES = RuleRegistry(guesses.RULES | cuda_attention.RULES)
COMPOSITES = RuleRegistry(attention.COMPOSITES)
OWN_KERNELS = *common.OWN_KERNELS.split(), "_chunk_cat.out", "_foreach_norm.Scalar", "_fused_rms_norm"
AUTOCAST = autocast.CUDA

_MAX_THREADS, _WARP = 512, 32
_GRU_WORKSPACE_WIDTHS = 5


@RULES.add("mm.out", "bmm.out", "addmm.out", "baddbmm.out", "_addmm_activation.out")
def matmul(call: Call, *tensors: Tensor, **_: Any) -> None:
    """cuda/Blas.cpp and cuBlasCommonArgs.h."""
    call.results()
    left, right = tensors[-2:]
    call.hold(*(matrix.nbytes for matrix in (right, left) if not blas_can_read(matrix)))
    is_outer_product = call.signature.name == "bmm.out" and left.shape[-1] == 1  # torch/_native runs it on Triton.
    if not is_outer_product:
        _take_workspace(call)


@RULES.add("addmv.out", "dot", "vdot", "_scaled_mm", "_scaled_mm.out", "_scaled_mm_v2", "_scaled_mm_v2.out")
def on_cublas(call: Call, *_: Any, **__: Any) -> None:
    call.results()
    _take_workspace(call)


@RULES.add("_grouped_mm")
def grouped_matmul(call: Call, *args: Any) -> Tensor:
    result = grouped_result(call, *args[:3], alignment_bytes=16)
    _take_workspace(call)
    return result


def _workspace_bytes(device: Device) -> tuple[int, ...]:
    """aten/src/ATen/cuda/CublasHandlePool.cpp. cuBLASLt shares cuBLAS's workspace; hipBLASLt has its own."""
    if device.backend == "rocm":
        return (128 if device.capability in ((9, 4), (9, 5)) else 32) * MIB, 76 * MIB
    return (32 * MIB if device.capability >= (9, 0) else (4096 * 2 + 16 * 8) * KIB,)


def _take_workspace(call: Call) -> None:
    if call.simulation.recording:
        call.simulation.recorder.take_workspace(_workspace_bytes(call.simulation.device))


@RULES.add("convolution")
def convolution(call: Call, image: Tensor, weight: Tensor, *args: Any) -> None:
    _hold_for_convolution(call, image, weight, None, groups=args[-1])


@RULES.add("convolution_backward")
def convolution_backward(call: Call, gradient: Tensor, image: Tensor, weight: Tensor, *args: Any) -> None:
    _hold_for_convolution(call, image, weight, gradient, groups=args[-2])


def convolution_format(image: Tensor, weight: Tensor) -> torch.memory_format:
    """ConvUtils.h, `cudnn_conv_suggest_memory_format`: channels come last if they do in either."""
    formats = set(map(suggest_memory_format, (image, weight))) - {torch.contiguous_format}
    return formats.pop() if formats and image.dtype != torch.float64 else torch.contiguous_format


def _hold_for_convolution(call: Call, image: Tensor, weight: Tensor, gradient: Tensor | None, groups: int) -> None:
    """Convolution.cpp. Depthwise convolutions run on PyTorch's kernel, with no workspace."""
    if not (image.dim() == 4 and image.is_contiguous(memory_format=torch.channels_last)):
        call.hold_contiguous(gradient, image)
    results = call.results()
    if (memory_format := convolution_format(image, weight)) != torch.contiguous_format:
        for result in [results] if gradient is None else results[:2]:
            if result is not None:  # The meta kernel cannot tell which backend it stands for.
                resize(result, result.shape, memory_format)
    if groups != image.shape[1]:
        size_bytes = image.nbytes + weight.nbytes + (results if gradient is None else gradient).nbytes
        text = (
            "cuDNN picks a convolution's workspace at run time. It is taken as a copy of the input, weight and output."
        )
        call.simulation.find(Finding("convolution-workspace", text, "wider-margin", size_bytes))
        call.hold(size_bytes)


def softmax(kernel: str, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """SoftMax.cpp: the kernel itself widens fp16 to fp32. bf16 is copied to fp32 first."""
    if tensor.dtype == torch.float16 and dtype == torch.float32:
        return find_op(kernel)(tensor, dim, True)
    return find_op(kernel)(tensor.to(dtype or tensor.dtype), dim, False)


COMPOSITES.add("softmax.int")(functools.partial(softmax, "_softmax"))
COMPOSITES.add("log_softmax.int")(functools.partial(softmax, "_log_softmax"))


@RULES.add("_softmax.out", "_log_softmax.out", "_log_softmax_backward_data.out", "nll_loss_forward.output")
def reads_contiguous(call: Call, *args: Any, **_: Any) -> None:
    """cuda/SoftMax.cu and cuda/Loss.cu."""
    call.results()
    call.hold_contiguous(*(argument for argument in args if isinstance(argument, Tensor)))


@RULES.add("_softmax_backward_data.out")
def softmax_backward(call: Call, gradient: Tensor, output: Tensor, *_: Any, **__: Any) -> None:
    """cuda/SoftMax.cu multiplies the gradient by the output before its kernel runs."""
    call.results()
    call.hold_contiguous(product := gradient * output, output)
    del product


@RULES.add("native_dropout")
def dropout(call: Call, tensor: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """cuda/Dropout.cu: backward keeps one byte per element, allocated before the output."""
    mask = torch.empty_like(tensor, dtype=torch.bool)
    return torch.empty_like(tensor), mask


@RULES.add("native_layer_norm", "_fused_rms_norm")
def norm(call: Call, tensor: Tensor, normalized_shape: list[int], *_: Any) -> tuple[Tensor, ...]:
    """cuda/layer_norm_kernel.cu. Each row's statistics are kept in fp32."""
    call.hold_contiguous(tensor)
    output = empty(tensor.shape, tensor.dtype)
    rows = (*tensor.shape[: -len(normalized_shape)], *(1 for _ in normalized_shape))
    statistics = 2 if call.signature.name == "native_layer_norm" else 1
    return output, *(empty(rows, torch.promote_types(tensor.dtype, torch.float32)) for _ in range(statistics))


@RULES.add("native_layer_norm_backward", "_fused_rms_norm_backward")
def norm_backward(call: Call, gradient: Tensor, tensor: Tensor, normalized_shape: list[int], *args: Any) -> Any:
    """cuda/layer_norm_kernel.cu. Past 65,536 rows, narrow weights get their gradients in blocks of rows."""
    call.hold_contiguous(tensor)
    wanted = args[-1]
    shapes = tensor.shape, normalized_shape, normalized_shape
    gradients = [empty(shape, tensor.dtype) if want else None for shape, want in zip(shapes, wanted, strict=False)]
    call.hold_contiguous(gradient)
    width = torch.Size(normalized_shape).numel()
    rows = tensor.numel() // width
    if rows > 2**16 and width // 32 < call.simulation.device.multiprocessors // 2:
        blocks = min(2**15 // ceil_div(width, 32), ceil_div(rows, 32))
        call.hold(*(blocks * width * tensor.element_size() for want in wanted[1:] if want))
    return tuple(gradients)


@RULES.add("_foreach_norm.Scalar")
def foreach_norm(call: Call, tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """cuda/ForeachReduceOp.cu: one fp32 partial sum per chunk of 65,536, at the longest tensor's length for all."""
    call.hold(len(tensors) * max(ceil_div(tensor.numel(), 2**16) for tensor in tensors) * 4)
    return [empty((), dtype or tensor.dtype, device=tensor.device) for tensor in tensors]


@RULES.add("_chunk_cat.out")
def chunk_cat(call: Call, tensors: list[Tensor], dim: int, chunks: int, *, out: Tensor) -> None:
    """cuda/TensorShape.cu pads as it copies, for the dtypes that FSDP mostly uses. Otherwise it pads each first."""
    has_kernel = tensors[0].dtype == out.dtype or (tensors[0].dtype, out.dtype) == (torch.bfloat16, torch.float32)
    if not (has_kernel and all(tensor.is_contiguous() for tensor in tensors)):
        uneven = [tensor for tensor in tensors if tensor.shape[dim] % chunks]
        call.hold(*(t.nbytes // t.shape[dim] * ceil_div(t.shape[dim], chunks) * chunks for t in uneven))


@RULES.add("sum.IntList_out", "mean.out")
def reduce(call: Call, tensor: Tensor, dims: Sequence[int] | None = None, *_: Any, out: Tensor, **__: Any) -> None:
    call.results()
    if tensor.dtype != out.dtype and not (tensor.dtype in HALF_DTYPES and out.dtype == torch.float32):
        call.hold(tensor.numel() * out.element_size())  # ReduceOpsUtils.h, `make_reduction`
    accumulator_bytes = max(4, out.element_size())
    # Past 32-bit indices it runs in parts, which add up in fp32.
    if out.dtype in HALF_DTYPES and tensor.nbytes >= 2**31:
        call.hold(out.numel() * accumulator_bytes)
    call.hold(*_staging_bytes(tensor, dims, accumulator_bytes, call.simulation.device))


@RULES.add("linalg_vector_norm.out")
def vector_norm(
    call: Call, tensor: Tensor, order: float = 2, dims: Sequence[int] | None = None, *_: Any, **out: Any
) -> None:
    reduce(call, tensor, dims, **out)


def _staging_bytes(
    tensor: Tensor, dims: Sequence[int] | None, accumulator_bytes: int, device: Device
) -> tuple[int, ...]:
    """A long reduction with few outputs is shared between thread blocks through a staging buffer, with semaphores.

    For a bias gradient that buffer can exceed 100 MiB. From cuda/Reduce.cuh, `setReduceConfig`.
    """
    if tensor.numel() <= 1:
        return ()
    reduced_dims = {dim % tensor.dim() for dim in dims} if dims else set(range(tensor.dim()))
    axes = [
        (step, size, dim in reduced_dims)
        for dim, (step, size) in enumerate(zip(tensor.stride(), tensor.shape, strict=True))
    ]
    axes = sorted(axis for axis in axes if axis[1] > 1)
    inputs = math.prod(size for _, size, reduced in axes if reduced)
    outputs = tensor.numel() // inputs
    fastest_step, _, along_fastest = axes[0]

    vector = 1
    if along_fastest:
        vectorised = fastest_step == 1 and inputs >= 128
        across, down = inputs // (8 if tensor.dtype in HALF_DTYPES else 4) if vectorised else inputs, outputs
    else:
        vector = math.gcd(4, outputs) if fastest_step == 1 else 1
        across, down = outputs // vector, inputs
    width, height = _block_shape(across, down, _MAX_THREADS // vector)

    values_per_thread = ceil_div(inputs, (width if along_fastest else 1) * height)
    grid = outputs if along_fastest else ceil_div(across, width)
    full_grid = device.multiprocessors * (_threads_per_multiprocessor(device) // (width * height))
    if values_per_thread < 256 or grid > full_grid:
        return ()
    fewest_values = 128 if device.backend == "rocm" else 16
    blocks = max(
        min(ceil_div(full_grid, grid), ceil_div(values_per_thread, fewest_values)), ceil_div(values_per_thread, 256)
    )
    if blocks == 1:
        return ()
    blocks = max(blocks, 64) if device.backend == "rocm" else blocks
    return accumulator_bytes * outputs * blocks * (1 if along_fastest else width * vector), 4 * grid


def _block_shape(across: int, down: int, threads: int) -> tuple[int, int]:
    across, down = (min(1 << (max(size, 1).bit_length() - 1), threads) for size in (across, down))
    height = min(down, threads // min(across, _WARP))
    return min(across, threads // height), height


def _threads_per_multiprocessor(device: Device) -> int:
    """The CUDA programming guide's table of compute capabilities."""
    if device.backend == "cuda" and device.capability == (7, 5):
        return 1024
    smaller = device.backend == "cuda" and ((8, 6) <= device.capability <= (8, 9) or device.capability[0] >= 11)
    return 1536 if smaller else 2048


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
    places, elements = _count_indexed(target, indices, hold_mask_indices(call, indices))
    if accumulate:
        list_bytes = places * INDEX_BYTES
        already_whole = values.numel() == elements and values.is_contiguous()
        call.hold(list_bytes, 0 if already_whole else elements * values.element_size())
        call.hold(list_bytes, list_bytes, list_bytes, 2 * list_bytes)


def _count_indexed(target: Tensor, indices: Indices, index_shapes: list[tuple[int, ...]]) -> tuple[int, int]:
    """How many places the indices name, and how many elements those hold."""
    places = math.prod(torch.broadcast_shapes(*index_shapes))
    dims_taken = [index.dim() if index is not None and index.dtype == torch.bool else 1 for index in indices]
    is_indexed = [index is not None for index, dims in zip(indices, dims_taken, strict=True) for _ in range(dims)]
    kept = [size for dim, size in enumerate(target.shape) if dim >= len(is_indexed) or not is_indexed[dim]]
    return places, places * math.prod(kept)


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


@RULES.add("histc")
def histogram(call: Call, tensor: Tensor, *bins_and_range: Any) -> None:
    """cuda/SummaryOps.cu counts integers too, as routers do with it. The host's kernel takes only floats."""
    counts, dtype = call.results(), tensor.dtype
    if is_known(counts) and tensor.numel() and not tensor.is_floating_point():
        values = operand(tensor)
        storage_of(counts).content = assumed(lambda: values.read().double().histc(*bins_and_range).to(dtype))


@RULES.add("cumsum.out")
def cumulative_sum(call: Call, tensor: Tensor, *_: Any, out: Tensor, **__: Any) -> None:
    """ReduceOps.cpp casts the input to the result's dtype, and cuda/ScanUtils.cuh wants it contiguous."""
    call.results()
    if tensor.dtype != out.dtype or not tensor.is_contiguous():
        call.hold(out.nbytes)


@RULES.add("_thnn_fused_gru_cell")
def gru_cell(call: Call, input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """cuda/RNN.cu. PyTorch has no shape function for it, nor for the backward rules below."""
    workspace = empty((len(hidden), _GRU_WORKSPACE_WIDTHS * hidden.shape[1]), hidden.dtype)
    return empty(hidden.shape, hidden.dtype), workspace


@RULES.add("_thnn_fused_lstm_cell")
def lstm_cell(call: Call, input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """cuda/RNN.cu. PyTorch's shape function fails on a layer with no bias."""
    workspace = empty(input_gates.shape, input_gates.dtype)
    return empty(cell.shape, cell.dtype), empty(cell.shape, cell.dtype), workspace


@RULES.add("_thnn_fused_gru_cell_backward")
def gru_cell_backward(call: Call, gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    """cuda/RNN.cu."""
    rows, width = gradient.shape
    gates = [empty((rows, 3 * width), gradient.dtype) for _ in range(2)]
    hidden = empty(gradient.shape, gradient.dtype)
    return *gates, hidden, *(gate.sum(0) if has_bias else None for gate in gates)


@RULES.add("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_backward(call: Call, gradient: Tensor, log_probs: Tensor, *args: Any) -> Tensor:
    """cuda/LossCTC.cu: a table like the forward pass's, and for large problems the probabilities too."""
    log_alpha = args[4]
    call.hold(log_alpha.nbytes)
    result = empty(log_probs.shape, log_probs.dtype)
    call.hold(log_probs.nbytes)
    return result
