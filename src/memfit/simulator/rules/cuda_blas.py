"""Matrix products and convolutions on CUDA: operand copies and library workspaces. From PyTorch 2.13."""

from typing import Any

import torch
from torch import Tensor

from memfit.core.device import Device
from memfit.core.finding import Finding
from memfit.core.units import KIB, MIB
from memfit.simulator import internals
from memfit.simulator.call import Call
from memfit.simulator.rules.book import RuleBook
from memfit.simulator.rules.products import blas_can_read, grouped_result

RULES = RuleBook()


def workspace_bytes(device: Device) -> tuple[int, ...]:
    """aten/src/ATen/cuda/CublasHandlePool.cpp. cuBLASLt shares cuBLAS's workspace; hipBLASLt has its own."""
    if device.backend == "rocm":
        return (128 if device.capability in ((9, 4), (9, 5)) else 32) * MIB, 76 * MIB
    return (32 * MIB if device.capability >= (9, 0) else (4096 * 2 + 16 * 8) * KIB,)


def _take_workspace(call: Call) -> None:
    """Each thread keeps one for good, and on a GPU backward has a thread of its own."""
    simulation = call.simulation
    thread = "main" if internals.running_node_number() is None else "autograd"
    if simulation.recording and thread not in simulation.workspaces:
        simulation.workspaces.add(thread)
        for size_bytes in workspace_bytes(simulation.device):
            simulation.recorder.label(simulation.recorder.allocate(size_bytes), "temporaries", "(cuBLAS workspace)")


@RULES.add("mm.out", "bmm.out", "addmm.out", "baddbmm.out", "_addmm_activation.out")
def product(call: Call, *tensors: Tensor, **_: Any) -> None:
    """aten/src/ATen/native/cuda/Blas.cpp and cuBlasCommonArgs.h."""
    call.results()
    left, right = tensors[-2:]
    call.hold(*(matrix.nbytes for matrix in (right, left) if not blas_can_read(matrix)))
    is_outer_product = call.signature.name == "bmm.out" and left.shape[-1] == 1  # torch/_native runs it on Triton.
    if not is_outer_product:
        _take_workspace(call)


@RULES.add("addmv.out", "dot", "vdot")
def vector_product(call: Call, *_: Any, **__: Any) -> None:
    call.results()
    _take_workspace(call)


@RULES.add("_grouped_mm")
def grouped_product(call: Call, *args: Any) -> Tensor:
    result = grouped_result(call, *args[:3], alignment_bytes=16)
    _take_workspace(call)
    return result


@RULES.add("convolution")
def convolution(call: Call, image: Tensor, weight: Tensor, *args: Any) -> None:
    _hold_for_convolution(call, image, weight, None, groups=args[-1])


@RULES.add("convolution_backward")
def convolution_backward(call: Call, gradient: Tensor, image: Tensor, weight: Tensor, *args: Any) -> None:
    _hold_for_convolution(call, image, weight, gradient, groups=args[-2])


def _hold_for_convolution(call: Call, image: Tensor, weight: Tensor, gradient: Tensor | None, groups: int) -> None:
    """aten/src/ATen/native/Convolution.cpp. Depthwise convolutions run on PyTorch's kernel, with no workspace."""
    if not (image.dim() == 4 and image.is_contiguous(memory_format=torch.channels_last)):
        call.hold_contiguous(gradient, image)
    results = call.results()
    if groups != image.shape[1]:
        size_bytes = image.nbytes + weight.nbytes + (results if gradient is None else gradient).nbytes
        text = (
            "cuDNN picks a convolution's workspace at run time. It is taken as a copy of the input, weight and output."
        )
        call.simulation.find(Finding("convolution-workspace", text, "wider-margin", size_bytes))
        call.hold(size_bytes)
