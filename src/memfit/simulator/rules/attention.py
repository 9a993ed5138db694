"""`scaled_dot_product_attention`: which kernel it picks, and what it does around that kernel.

From attention.cpp, sdp_utils_cpp.{h,cpp} and cuda/sdp_utils.cpp in aten/src/ATen/native/transformers/, 2.11 to 2.14,
each with the cuDNN that its wheel on PyPI asks for. Each `_why_not_*` gives the first reason that rules its kernel
out, or None.
"""

import math
import os
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.simulator import internals, state
from memfit.simulator.internals import find_op
from memfit.simulator.layout import HALF_DTYPES
from memfit.simulator.state import RuleRegistry

COMPOSITES = RuleRegistry()
_ALIGNMENT = 8
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_DEFAULT_ORDER = {  # aten/src/ATen/Context.h, `sdp_priority_order`
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.MATH.value: "math",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}
_CUDNN_MAX_ROWS = 65535


@dataclass(frozen=True)
class _Problem:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    enable_gqa: bool

    @property
    def head_dims(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]

    @property
    def grouped(self) -> bool:
        return self.query.shape[1] != self.key.shape[1]

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in (self.query, self.key, self.value))


@COMPOSITES.add("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    simulation = state.current()
    problem = _Problem(query, key, value, mask, dropout, causal, enable_gqa)
    kernel = _choose_kernel(problem, simulation.device)
    if query.shape[-2] > 1:  # Which kernel decodes a single token is of no consequence.
        simulation.attention_kernels[kernel] = None
    if mask is not None and mask.dtype == torch.bool:  # Each call converts the mask, and backward keeps each copy.
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype, device=mask.device))

    if kernel == "math":
        run = find_op("_scaled_dot_product_attention_math")
        return run(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
    if simulation.device.backend == "cpu":
        run = find_op("_scaled_dot_product_flash_attention_for_cpu")
        return run(query, key, value, dropout, causal, attn_mask=mask, scale=scale)[0]
    if kernel == "flash":
        head_dim = query.shape[-1]
        if missing := -head_dim % _ALIGNMENT:
            query, key, value = (pad(tensor, (0, missing)) for tensor in (query, key, value))
        output = find_op("_scaled_dot_product_flash_attention")(query, key, value, dropout, causal, scale=scale)[0]
        return output[..., :head_dim] if missing else output
    if kernel == "efficient" and mask is not None:
        mask = _aligned(mask).expand(*query.shape[:3], key.shape[2])
    run = find_op(f"_scaled_dot_product_{kernel}_attention")
    return run(query, key, value, mask, problem.needs_gradient, dropout, causal, scale=scale)[0]


def _aligned(mask: Tensor) -> Tensor:
    if all(step % _ALIGNMENT == 0 for step in mask.stride()[:-1]):
        return mask
    keys = mask.shape[-1]
    return pad(mask, (0, _ALIGNMENT - keys % _ALIGNMENT))[..., :keys]


def _choose_kernel(problem: _Problem, device: Device) -> str:
    """`flash`, `efficient`, `cudnn` or `math`."""
    checks = {"flash": _why_not_flash, "efficient": _why_not_efficient, "cudnn": _why_not_cudnn}
    if device.backend == "cpu":
        checks = {"flash": _why_not_cpu_flash}
    refusals = []
    for name in filter(internals.sdpa_backend_enabled, _priority(device)):
        if name == "math" or not (reason := _why_not_fused(problem) or checks[name](problem, device)):
            return name
        refusals.append(f"the {name} kernel {reason}")
    raise InputError(
        f"No attention kernel that is allowed can run on {device.name}: {'; '.join(refusals) or 'none is allowed'}. "
        "--attention sdpa lets PyTorch choose one that can."
    )


def _priority(device: Device) -> list[str]:
    if device.backend == "cpu":
        return ["flash", "math"]
    order = [_DEFAULT_ORDER[backend] for backend in internals.sdpa_priority() if backend in _DEFAULT_ORDER]
    is_preferred = device.prefers_cudnn_attention and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    return ["cudnn", *order[:-1]] if is_preferred and order == list(_DEFAULT_ORDER.values()) else order


def _why_not_fused(problem: _Problem) -> str | None:
    query, key, value = tensors = problem.query, problem.key, problem.value
    if any(t.dim() != 4 or t.shape[0] != query.shape[0] or not t.numel() for t in tensors):
        return "needs four dimensions and one batch size"
    if any(t.stride(-1) != 1 for t in tensors):
        return "needs a last stride of 1"
    if key.shape[1] != value.shape[1] or (problem.grouped and not problem.enable_gqa):
        return "needs as many key heads as query heads"
    return None


def _why_not_cpu_flash(problem: _Problem, device: Device) -> str | None:
    if problem.dropout:
        return "has no dropout on the CPU"
    if len(set(problem.head_dims)) > 1:
        return "needs one head size"
    if problem.mask is not None and (problem.mask.requires_grad or problem.mask.dim() not in (2, 4)):
        return "takes no learned bias"
    return None


def _why_not_flash(problem: _Problem, device: Device) -> str | None:
    head_dim, value_dim = problem.head_dims
    if device.capability < (8, 0):
        return "needs compute capability 8.0"
    if problem.query.dtype not in HALF_DTYPES:
        return "needs fp16 or bf16"
    if problem.mask is not None:
        return (
            "takes no mask (a position bias makes one; so do padding and a sliding window, "
            "which --padding none and --set sliding_window=None remove)"
        )
    if head_dim != value_dim or head_dim > (512 if device.backend == "rocm" else 256):
        return "needs one head size, of at most 256"
    if problem.causal and problem.query.shape[2] != problem.key.shape[2]:
        return "needs as many keys as queries when causal"
    small_shared_memory = (8, 6) <= device.capability <= (8, 9) or device.capability[0] == 12
    too_wide = head_dim > 192 and (head_dim <= 224 or problem.dropout)
    if device.backend == "cuda" and small_shared_memory and problem.needs_gradient and too_wide:
        return f"cannot train heads of size {head_dim} on this GPU"
    return None


def _why_not_efficient(problem: _Problem, device: Device) -> str | None:
    dtype = problem.query.dtype
    if dtype == torch.float64 or (dtype == torch.bfloat16 and device.capability < (8, 0)):
        return "has no such dtype on this GPU (bf16 needs compute capability 8.0)"
    if problem.grouped and not (_RELEASE >= (2, 14) and device.backend == "cuda"):
        return "needs as many key heads as query heads"
    if problem.mask is not None and problem.mask.stride(-1) != 1:
        return "needs a mask with a last stride of 1"
    uses_tensor_cores = device.capability >= ((7, 0) if dtype in HALF_DTYPES else (8, 0))
    alignment = 16 // dtype.itemsize if uses_tensor_cores else 1
    if any(size % alignment for size in problem.head_dims):
        return f"needs a head size that is a multiple of {alignment}"
    return None


def _why_not_cudnn(problem: _Problem, device: Device) -> str | None:
    mask = problem.mask
    if device.backend != "cuda" or not (8, 0) <= device.capability <= (12, 1):
        return "needs an NVIDIA GPU of compute capability 8.0"
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return "is not deterministic"
    if problem.query.dtype not in HALF_DTYPES:
        return "needs fp16 or bf16"
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4) or mask.stride(-1) != 1):
        return "takes no learned bias"
    if _RELEASE >= (2, 12) and (problem.dropout * 16) % 1:
        return "needs a dropout that is a multiple of 1/16"
    cannot_decode = problem.dropout or (_RELEASE >= (2, 14) and device.capability[0] in (10, 11))
    if problem.key.shape[2] == 1 or (problem.query.shape[2] == 1 and cannot_decode):
        return "needs more than one token"
    if _RELEASE >= (2, 13) and max(problem.query.shape[:2]) > _CUDNN_MAX_ROWS:
        return f"takes a batch of at most {_CUDNN_MAX_ROWS:,}"
    if any(size % 8 for size in problem.head_dims) or not _cudnn_takes_heads(problem, device):
        return f"cannot take heads of size {problem.head_dims[0]} on this GPU"
    return None


def _cudnn_takes_heads(problem: _Problem, device: Device) -> bool:
    """`check_cudnn_tensor_shapes`, and from 2.14 `check_cudnn_d256_bprop_head_dim`."""
    sizes, is_hopper, is_blackwell = problem.head_dims, device.capability == (9, 0), device.capability[0] == 10
    if max(sizes) <= 128:
        return True
    if _RELEASE < (2, 14):
        return max(sizes) <= 256 if is_hopper else is_blackwell and sizes == (192, 128)
    has_backward = sizes in ((192, 128), (256, 256))
    return (is_hopper or is_blackwell) and max(sizes) <= 256 and (has_backward or not problem.needs_gradient)
