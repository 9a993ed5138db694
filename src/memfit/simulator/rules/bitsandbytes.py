"""bitsandbytes' ops on the simulated device. Paths are under bitsandbytes/backends/, 0.50.

Left alone, the device would get the kernels of default/ops.py, whose temporaries no GPU makes.
`gemm_4bit` is the exception: there it dequantizes and multiplies, as the CPU and cuda/ops.py do.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.core.forecast import QUANTIZED_LOADING, Finding
from memfit.core.units import ceil_div
from memfit.simulator import internals, state
from memfit.simulator.internals import Op
from memfit.simulator.state import RuleRegistry
from memfit.simulator.storage import empty

_KERNELS = RuleRegistry()
_OPTIMIZER_OPS = ("optimizer_update_32bit", "optimizer_update_8bit_blockwise")
_COLUMNS_PER_OUTLIER = 100  # A guess. The count depends on the weights.
_MAX_FUSED_ROWS = {"cuda": 1536, "rocm": 256, "cpu": 0}  # cuda/ops.py, `_gemm_4bit_custom_max_m`.


@functools.cache
def register() -> torch.library.Library:
    """The cache both makes this happen once and keeps the kernels, which last as long as their library."""
    import bitsandbytes  # noqa: F401  # It defines the ops, and is too slow to import for every job.

    library = torch.library.Library("bitsandbytes", "IMPL")
    for name, kernel in _KERNELS.items():
        library.impl(name, kernel, "PrivateUse1")
    for name in _OPTIMIZER_OPS:
        library.impl(name, functools.partial(_update, getattr(torch.ops.bitsandbytes, name).default), "PrivateUse1")
    return library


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
    if state.current().recorder.sites.phase == "load":
        state.current().find(QUANTIZED_LOADING)
    scales, codes = empty((rows.numel() // rows.shape[-1],), torch.float32), empty(rows.shape, torch.int8)
    if not threshold:
        return codes, scales, None
    text = f"One column in {_COLUMNS_PER_OUTLIER} of an 8-bit layer's input is taken to hold an outlier."
    state.current().find(Finding("int8-outliers", text, "wider-margin"))
    outliers = rows.abs() >= threshold
    return codes, scales, torch.arange(0, outliers.shape[-1], _COLUMNS_PER_OUTLIER, device=rows.device)


@_KERNELS.add("int8_linear_matmul")
def int8_matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """cuda/ops.py."""
    return empty((*rows.shape[:-1], len(weight)), torch.int32)


@_KERNELS.add("int8_mm_dequant")
def dequantize_matmul(
    result: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype | None = None, bias: Any = None
) -> Tensor:
    """cuda/ops.py."""
    return empty(result.shape, torch.float16).to(dtype or torch.float16)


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


def _on_cpu() -> bool:
    return state.current().device.backend == "cpu"
