"""Single ops, each at a shape that reaches one of the CUDA kernel rules, to be measured or simulated.

A case makes its inputs and returns the forward pass. Saved runs refer to it by name, so a change needs a new name.
Figures are the bytes that were asked for, above those of the inputs, so the allocator's rounding plays no part.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from memfit.core.device import Device
from memfit.core.errors import MemfitError, summarise
from memfit.simulator.device import simulate
from memfit.training.devices import open_meter
from memfit.training.meters import GpuMeter

Figures = dict[str, int]
Forward = Callable[[], Tensor]
Case = Callable[[torch.device], Forward]

FIRST_MATMUL = "cublas-workspaces"
"""The one case that is measured cold, before any other has made the libraries take their workspaces."""


def _leaf(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full(shape, 0.01, dtype=dtype, device=device).requires_grad_()


def _indices(device: torch.device, count: int, below: int) -> Tensor:
    return torch.arange(count, device=device) % below


def linear(device: torch.device) -> Forward:
    return partial(functional.linear, _leaf(device, 256, 512), _leaf(device, 512, 512), _leaf(device, 512))


def strided_matmul(device: torch.device) -> Forward:
    left, right = _leaf(device, 1024, 1024), _leaf(device, 512, 512)
    return lambda: left[::2, ::2] @ right


def attention(
    device: torch.device,
    kernel: SDPBackend | None,
    dtype: torch.dtype = torch.float16,
    heads: tuple[int, int] = (8, 8),
    head_dim: int = 64,
    dropout: float = 0.0,
    bias: bool = False,
) -> Forward:
    batch, length = 2, 512
    query, key, value = (_leaf(device, batch, length, n, head_dim, dtype=dtype) for n in (*heads, heads[1]))
    mask = _leaf(device, 1, heads[0], length, length, dtype=dtype) if bias else None

    def attend() -> Tensor:
        tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return functional.scaled_dot_product_attention(
            *tensors, mask, dropout, is_causal=not bias, enable_gqa=heads[0] != heads[1]
        )

    return attend if kernel is None else lambda: _pinned(kernel, attend)


def _pinned(kernel: SDPBackend, attend: Forward) -> Tensor:
    with sdpa_kernel(kernel):
        return attend()


def softmax(device: torch.device, dtype: torch.dtype) -> Forward:
    return partial(torch.softmax, _leaf(device, 2048, 2048, dtype=dtype), -1, torch.float32)


def cross_entropy(device: torch.device) -> Forward:
    return partial(functional.cross_entropy, _leaf(device, 1024, 8192), _indices(device, 1024, 8192))


def dropout(device: torch.device) -> Forward:
    return partial(functional.dropout, _leaf(device, 2048, 2048), 0.1)


def layer_norm(device: torch.device, rows: int, width: int) -> Forward:
    tensor, weight, bias = _leaf(device, rows, width), _leaf(device, width), _leaf(device, width)
    return partial(functional.layer_norm, tensor, [width], weight, bias)


def rms_norm(device: torch.device) -> Forward:
    return partial(functional.rms_norm, _leaf(device, 4096, 1024), [1024], _leaf(device, 1024))


def gradient_norm(device: torch.device) -> Forward:
    tensors = [_leaf(device, size).detach() for size in (2**22, *[1024] * 63)]
    return partial(torch.nn.utils.get_total_norm, tensors, foreach=True)


def embedding(device: torch.device, tokens: int, rows: int) -> Forward:
    return partial(functional.embedding, _indices(device, tokens, rows), _leaf(device, rows, 512))


def total(device: torch.device, shape: tuple[int, ...], dim: int) -> Forward:
    return partial(torch.sum, _leaf(device, *shape).detach(), dim)


def gather_rows(device: torch.device) -> Forward:
    """Its backward is `index_put` with `accumulate`."""
    table, rows = _leaf(device, 4096, 256), _indices(device, 16384, 4096)
    return lambda: table[rows]


def index_put(device: torch.device) -> Forward:
    target, rows, values = _leaf(device, 4096, 256), _indices(device, 2048, 4096), _leaf(device, 2048, 256)
    return partial(torch.index_put, target, (rows,), values)


def sort(device: torch.device, shape: tuple[int, ...]) -> Forward:
    tensor = _leaf(device, *shape).detach()
    return lambda: tensor.sort().values


def cumulative_sum(device: torch.device) -> Forward:
    return partial(torch.cumsum, torch.ones(256, 4096, dtype=torch.int32, device=device), -1)


def convolution(device: torch.device, channels: tuple[int, int], size: int, kernel: int, **options: int) -> Forward:
    weight = _leaf(device, channels[1], channels[0] // options.get("groups", 1), kernel, kernel)
    return partial(functional.conv2d, _leaf(device, 8, channels[0], size, size), weight, **options)


_FLASH = partial(attention, kernel=SDPBackend.FLASH_ATTENTION)
_EFFICIENT = partial(attention, kernel=SDPBackend.EFFICIENT_ATTENTION)
_CUDNN = partial(attention, kernel=SDPBackend.CUDNN_ATTENTION)

CASES: dict[str, Case] = {
    FIRST_MATMUL: linear,
    "linear": linear,
    "strided-product": strided_matmul,
    "attention-default": partial(attention, kernel=None),
    "attention-default-grouped": partial(attention, kernel=None, heads=(8, 2)),
    "attention-math": partial(attention, kernel=SDPBackend.MATH, dtype=torch.float32),
    "flash": _FLASH,
    "flash-split-keys": partial(_FLASH, heads=(1, 1)),
    "flash-grouped-dropout": partial(_FLASH, heads=(8, 2), head_dim=128, dropout=0.1),
    "efficient": _EFFICIENT,
    "efficient-fp32": partial(_EFFICIENT, dtype=torch.float32),
    "efficient-bias": partial(_EFFICIENT, bias=True, dropout=0.1),
    "efficient-128": partial(_EFFICIENT, head_dim=128),
    "efficient-256": partial(_EFFICIENT, head_dim=256),
    "cudnn": _CUDNN,
    "cudnn-grouped": partial(_CUDNN, heads=(8, 2)),
    "softmax-fp32": partial(softmax, dtype=torch.float32),
    "softmax-from-fp16": partial(softmax, dtype=torch.float16),
    "softmax-from-bf16": partial(softmax, dtype=torch.bfloat16),
    "cross-entropy": cross_entropy,
    "dropout": dropout,
    "layer-norm": partial(layer_norm, rows=4096, width=1024),
    "layer-norm-many-rows": partial(layer_norm, rows=2**17, width=64),
    "rms-norm": rms_norm,
    "gradient-norm": gradient_norm,
    "embedding-few-tokens": partial(embedding, tokens=2048, rows=8192),
    "embedding-sorted": partial(embedding, tokens=16384, rows=8192),
    "embedding-tiny-table": partial(embedding, tokens=16384, rows=2),
    "sum-down-columns": partial(total, shape=(16384, 768), dim=0),
    "sum-along-rows": partial(total, shape=(4, 2**22), dim=1),
    "index-put": index_put,
    "index-put-accumulate": gather_rows,
    "sort-short-rows": partial(sort, shape=(512, 1024)),
    "sort-long": partial(sort, shape=(2**20,)),
    "cumulative-sum": cumulative_sum,
    "convolution-patches": partial(convolution, channels=(3, 768), size=224, kernel=16, stride=16),
    "convolution-3x3": partial(convolution, channels=(64, 64), size=56, kernel=3),
    "convolution-depthwise": partial(convolution, channels=(64, 64), size=56, kernel=7, groups=64),
}


def case_names() -> list[str]:
    return list(CASES)


def measure_op(name: str, device_name: str) -> Figures:
    meter = open_meter(device_name)
    if isinstance(meter, GpuMeter):
        meter.counter = "requested_bytes"
    try:
        with meter.running():
            _run(name, meter.torch_device, meter.mark)
    except RuntimeError as error:
        raise MemfitError(summarise(error)) from error
    return _figures([(reading.allocated_bytes, reading.peak_allocated_bytes) for reading in meter.readings])


def predict_op(name: str, device: Device) -> Figures:
    with simulate(device) as simulation:
        _run(name, simulation.torch_device, simulation.recorder.begin_step)
        trace = simulation.recorder.trace()
    sizes = [allocation.size_bytes for allocation in trace.allocations]
    changes = [sizes[event] if event >= 0 else -sizes[~event] for events in trace.steps for event in events]
    totals = [0, *accumulate(changes)]
    ends = accumulate(map(len, trace.steps[:-1]), initial=0)
    return _figures([(totals[end], max(totals[start : end + 1])) for start, end in pairwise(ends)])


def _run(name: str, device: torch.device, mark: Callable[[], None]) -> None:
    """A first pass takes the workspaces that last, so that the second shows only the op's own memory."""
    for _ in range(1 if name == FIRST_MATMUL else 2):
        _one_pass(name, device, mark)


def _one_pass(name: str, device: torch.device, mark: Callable[[], None]) -> None:
    forward = CASES[name](device)
    mark()
    output = forward()
    mark()
    if output.requires_grad:
        output.backward(torch.ones_like(output))
    mark()


def _figures(marks: list[tuple[int, int]]) -> Figures:
    (inputs, _), (after_forward, forward_peak), (after_backward, backward_peak) = marks[-3:]
    return {
        "forward_peak_bytes": forward_peak - inputs,
        "after_forward_bytes": after_forward - inputs,
        "backward_peak_bytes": backward_peak - inputs,
        "after_backward_bytes": after_backward - inputs,
    }
