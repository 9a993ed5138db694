"""What each op costs in FLOPs and bytes, for the step-time model."""

import functools
import itertools
import math
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor

from memfit.core.device import Family, Kernel
from memfit.simulator.layout import dtype_name
from memfit.simulator.values import tensors_in

_FP8_MATMULS = "_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2"
_OPS_BY_FAMILY: dict[Family, str] = {
    "product": f"mm addmm bmm baddbmm addbmm _grouped_mm convolution convolution_backward {_FP8_MATMULS}",
    "selection": "where masked_fill eq ne lt le gt ge logical_not logical_and isneginf isinf isnan tril triu",
    "transcendental": "gelu gelu_backward silu silu_backward tanh exp exp2 log erf sigmoid sin cos mish softplus",
    "softmax": "_softmax _log_softmax _log_softmax_backward_data _safe_softmax logsumexp",
    "norm": "native_layer_norm native_layer_norm_backward native_group_norm native_batch_norm _fused_rms_norm",
    "reduction": "sum mean amax max min all any linalg_vector_norm _foreach_norm cumsum",
    "random": "bernoulli random uniform normal native_dropout",
    "indexing": "index _index_put_impl index_add scatter scatter_add gather sort topk nonzero",
    "adam": "_fused_adam _fused_adamw",
}
_FAMILY_OF_OP = {name: family for family, names in _OPS_BY_FAMILY.items() for name in names.split()}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# They touch only the rows that they pick, however large the table.
_PICKERS = {"index", "index_select", "gather", "embedding", "nll_loss_forward"}
_SCATTERERS = {"_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add"}
# Causal kernels skip whole blocks of keys: native/cpu/FlashAttentionKernel.cpp, and flash-attention's usual tile.
_CPU_KEY_BLOCK, _GPU_KEY_BLOCK = 512, 128
_FRAMES_TO_A_MODE = 6


def kernel_of(name: str, arguments: Callable[[], dict[str, Any]], inputs: list[Tensor], results: Any) -> Kernel | None:
    """`inputs` are the tensors that it reads. `arguments` gives them all by name, which few ops need."""
    op, family = _classify(name)
    outputs = tensors_in([results])
    if op in _PICKERS:
        inputs = outputs
    elif op in _SCATTERERS:
        inputs = outputs = inputs[-1:]
    if not (tensors := inputs + outputs):
        return None
    size_bytes, dtype = sum(map(touched_bytes, tensors)), dtype_name(tensors[0].dtype)
    if family == "product" and op.startswith("_scaled"):  # GPUs are rated at twice their bf16 peak for fp8.
        return Kernel(family, "bfloat16", size_bytes, inputs[0].numel() * inputs[1].shape[-1])
    if family == "product":
        return Kernel(family, dtype, size_bytes, _matmul_flops(op, inputs, outputs))
    if family in ("attention", "attention-backward"):
        return Kernel(family, dtype, size_bytes, _attention_flops(op, arguments()))
    if op.startswith(("_foreach", "_fused_", "_amp_foreach")) and family != "norm":
        weights = next(iter(arguments().values()))
        return Kernel(family, dtype, size_bytes, sum(tensor.numel() for tensor in tensors_in([weights])))
    if op in _COMPARISONS and outputs[0].dtype == tensors[0].dtype:  # With no bool to make, it is vectorised.
        family = "arithmetic"
    if family == "arithmetic" and any(map(_is_strided, tensors)):
        family = "strided"
    return Kernel(family, dtype, size_bytes, max(tensor.numel() for tensor in tensors))


def is_intercepted() -> bool:
    """A mode is off the dispatcher's stack while its op runs, so only Python's own stack shows it."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), _FRAMES_TO_A_MODE)
    return any(frame.f_code.co_name == "__torch_dispatch__" for frame, _ in callers)


@functools.cache
def _classify(name: str) -> tuple[str, Family]:
    op = name.partition(".")[0].removesuffix("_")
    if op.startswith("_scaled_dot_product"):
        return op, "attention-backward" if op.endswith("backward") else "attention"
    return op, _FAMILY_OF_OP.get(op, "arithmetic")


def touched_bytes(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.itemsize


def _is_strided(tensor: Tensor) -> bool:
    """Vector instructions need neighbours along the last dimension."""
    return tensor.dim() > 1 and tensor.stride(-1) > 1 and tensor.shape[-1] > 1


def _matmul_flops(op: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if op == "convolution":
        return 2 * outputs[0].numel() * math.prod(inputs[1].shape[1:])
    if op == "convolution_backward":
        return 2 * inputs[0].numel() * math.prod(inputs[2].shape[1:]) * sum(each.dim() > 1 for each in outputs)
    left, right = inputs[:2] if op == "_grouped_mm" else inputs[-2:]
    return 2 * left.numel() * right.shape[-1]


def _attention_flops(op: str, arguments: dict[str, Any]) -> int:
    """Two matmuls forward. Backward makes the scores again, and then four more."""
    query, keys = arguments["query"], arguments["key"].shape[-2]
    if arguments.get("is_causal"):
        keys = min(keys, (keys + (_CPU_KEY_BLOCK if "cpu" in op else _GPU_KEY_BLOCK)) // 2)
    return (10 if op.endswith("backward") else 4) * query.numel() * keys
