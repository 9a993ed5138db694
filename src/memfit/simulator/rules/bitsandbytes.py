"""bitsandbytes' ops on the simulated device. Paths are under bitsandbytes/backends/, 0.50.

Left alone, the device would get the kernels of default/ops.py, whose temporaries no GPU makes.
`gemm_4bit` is the exception: there it dequantizes and multiplies, as the CPU and cuda/ops.py do.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.core.device import Family, Kernel
from memfit.core.forecast import QUANTIZED_LOADING, Finding
from memfit.core.patches import around
from memfit.core.units import ceil_div, format_bytes
from memfit.simulator import gpus, internals, state
from memfit.simulator.internals import Op
from memfit.simulator.state import RuleRegistry
from memfit.simulator.storage import empty

PAGED_OPTIMIZER = "paged-optimizer"
_KERNELS = RuleRegistry()
_MIN_PAGED = 100_000  # Elements. ../optim/optimizer.py, `get_state_buffer`.
_OPTIMIZER_OPS = ("optimizer_update_32bit", "optimizer_update_8bit_blockwise")
_COLUMNS_PER_OUTLIER = 100  # A guess. The count depends on the weights.
_MAX_FUSED_ROWS = {"cuda": 1536, "rocm": 256, "cpu": 0}  # cuda/ops.py, `_gemm_4bit_custom_max_m`.


@functools.cache
def register() -> torch.library.Library:
    """The cache both makes this happen once and keeps the kernels, which last as long as their library."""
    import bitsandbytes  # It defines the ops, and is too slow to import for every job.

    library = torch.library.Library("bitsandbytes", "IMPL")
    for name, kernel in _KERNELS.items():
        library.impl(name, gpus.guarded(kernel), "PrivateUse1")
    for name in _OPTIMIZER_OPS:
        library.impl(name, functools.partial(_update, getattr(torch.ops.bitsandbytes, name).default), "PrivateUse1")
    around(bitsandbytes, "matmul")(_choose_matmul)
    around(bitsandbytes.optim.optimizer.Optimizer8bit, "get_state_buffer")(_state_buffer)
    around(bitsandbytes.functional, "get_paged")(_get_paged)
    around(bitsandbytes.functional, "fill", "prefetch_tensor")(_unless_paged)
    return library


def _state_buffer(original: Any, optimizer: Any, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """../optim/optimizer.py pages only on devices that it knows by name, and keeps that state for good."""
    is_job_on_gpu = state.is_simulated(weight.device) and not _on_cpu() and not state.current().runs_script
    if is_job_on_gpu and optimizer.is_paged and weight.numel() >= _MIN_PAGED:
        return _get_paged(None, *weight.shape, dtype=dtype, device=weight.device)
    return original(optimizer, weight, dtype)


def _get_paged(original: Any, *shape: int, dtype: torch.dtype = torch.float32, **options: Any) -> Tensor:
    """../functional.py gives PyTorch managed memory as a tensor on the host, and never frees it."""
    if not state.running:
        return original(*shape, dtype=dtype, **options)
    simulation = state.current()
    tensor: Any = simulation.host.unmaterialised_like(torch.empty(shape, dtype=dtype, device="meta"))
    tensor.is_paged = True
    earlier = simulation.findings.get(PAGED_OPTIMIZER)
    paged_bytes = tensor.nbytes + (earlier.margin_bytes if earlier else 0)
    text = (
        f"The optimizer pages {format_bytes(paged_bytes)} of state, outside PyTorch's allocator and its figures. It is "
        "counted in host RAM, and the margin has room for it on the GPU. Without that room, Linux's driver moves it to "
        "the host and back at every step, which the step time leaves out. Windows and WSL cannot, and may run out."
    )
    simulation.find(Finding(PAGED_OPTIMIZER, text, "wider-margin", paged_bytes))
    return tensor


def _unless_paged(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    if not (state.running and state.current().host.is_unmaterialised(tensor)):
        original(tensor, *args, **kwargs)


def _choose_matmul(original: Any, rows: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """../autograd/_functions.py, `matmul`: a CPU trains on dequantized weights."""
    layer = kwargs.get("state")
    if layer and layer.is_training and state.is_simulated(rows.device) and _on_cpu():
        from bitsandbytes.autograd._functions import MatMul8bitFp

        return MatMul8bitFp.apply(rows, weight, None, kwargs.get("bias"), layer)
    return original(rows, weight, *args, **kwargs)


@_KERNELS.add("quantize_4bit")
def quantize_4bit(weight: Tensor, block: int, _: str, packed_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """cuda/ops.py allocates only its results. The CPU runs default/ops.py, whose peak is its last line."""
    count = weight.numel()
    if not _on_cpu():
        state.current().find(QUANTIZED_LOADING)
    scales = empty((ceil_div(count, block),), torch.float32)
    # The weight in fp32, its scaled copy, their int32 and uint8 codes, and the shifted half of those.
    copies = (4 * count, 4 * count, 4 * count, count, count // 2) if _on_cpu() else ()
    scratch = [empty((size_bytes,), torch.uint8) for size_bytes in copies]
    packed = empty(((count + 1) // (2 * packed_dtype.itemsize), 1), packed_dtype)
    del scratch
    return packed, scales


@_KERNELS.add("dequantize_4bit")
def dequantize_4bit(
    packed: Tensor, scales: Tensor, block: int, _: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """cuda/ops.py and cpu/ops.py."""
    if _on_cpu() and shape[-1] % 2:
        state.current().assume("The compiled kernel that dequantizes rows of odd length makes no temporaries.")
    return empty(shape, dtype)


@_KERNELS.add("gemm_4bit")
def gemm_4bit(
    rows: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    quantized_scales: Tensor | None = None,
    *_: Any,
) -> Tensor:
    """cuda/ops.py, `_dequant_linear_fallback`. Backward dequantizes even where forward has a fused kernel."""
    simulation = state.current()
    if rows.numel() // rows.shape[-1] <= (max_rows := _MAX_FUSED_ROWS[simulation.device.backend]):
        simulation.assume(
            f"Forward dequantizes each weight. Up to {max_rows:,} tokens a batch, bitsandbytes may pick a fused "
            "kernel that needs a little less."
        )
    # Double quantization: the scales are dequantized, then shifted by their mean.
    scratch = [] if quantized_scales is None else [empty(quantized_scales.shape, torch.float32) for _ in range(2)]
    result = torch.nn.functional.linear(rows, dequantize_4bit(packed, scales, block, kind, shape, rows.dtype), bias)
    del scratch
    return result


@_KERNELS.add("int8_vectorwise_quant")
def quantize_rows(rows: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """cuda/ops.py. The columns that hold an outlier are multiplied apart, in 16 bits."""
    if _on_cpu():
        empty((2, *rows.shape), torch.float32)  # default/ops.py scales and then rounds, in fp32.
    elif state.current().recorder.sites.phase == "load":
        state.current().find(QUANTIZED_LOADING)
    rows = rows.contiguous()
    scales, codes = empty((rows.numel() // rows.shape[-1],), torch.float32), empty(rows.shape, torch.int8)
    _note_work("reduction", rows.numel(), rows, codes)
    if not threshold:
        return codes, scales, None
    text = f"One column in {_COLUMNS_PER_OUTLIER} of an 8-bit layer's input is taken to hold an outlier."
    state.current().find(Finding("int8-outliers", text, "wider-margin"))
    outliers = rows.abs() >= threshold
    return codes, scales, torch.arange(0, outliers.shape[-1], _COLUMNS_PER_OUTLIER, device=rows.device)


@_KERNELS.add("int8_linear_matmul")
def int8_matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """cuda/ops.py. It is timed as a 16-bit matmul, since the catalogue has no integer speeds."""
    result = empty((*rows.shape[:-1], len(weight)), torch.int32)
    if _on_cpu() or rows.shape[-1] % 4:  # Then it is PyTorch's matmul, in fp32.
        (rows.float() @ weight.float().mT).to(torch.int32)
    else:
        _note_work("product", 2 * rows.numel() * len(weight), rows, weight, result)
    return result


@_KERNELS.add("int8_mm_dequant")
def dequantize_matmul(
    result: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype | None = None, bias: Any = None
) -> Tensor:
    """cuda/ops.py, and for the CPU default/ops.py."""
    if _on_cpu():
        return (result * (row_scales.view(-1, 1) * column_scales) * 1.0).to(dtype or torch.float16)
    output = empty(result.shape, torch.float16)
    _note_work("arithmetic", result.numel(), result, output)
    return output.to(dtype or torch.float16)


@_KERNELS.add("quantize_blockwise")
def quantize_blockwise(values: Tensor, code: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """cuda/ops.py and cpu/ops.py."""
    values = values.contiguous()
    scales = empty((ceil_div(values.numel(), block),), torch.float32)
    return empty(values.shape, torch.uint8), scales


@_KERNELS.add("dequantize_blockwise")
def dequantize_blockwise(codes: Tensor, scales: Tensor, code: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    """cuda/ops.py and cpu/ops.py."""
    return empty(codes.shape, dtype)


def _update(op: Op, *args: Any) -> None:
    """cuda/ops.py updates in place. The kernels of cpu/ops.py are PyTorch code, so they run here as they are."""
    if _on_cpu():
        internals.run_cpu_kernel(op, *args)


def _note_work(family: Family, amount: int, *tensors: Tensor) -> None:
    if (kernels := state.current().recorder.kernels) is not None:
        kernels.append(Kernel(family, "float16", sum(tensor.nbytes for tensor in tensors), amount))


def _on_cpu() -> bool:
    return state.current().device.backend == "cpu"
