"""An entry point of a compiled extension, written as a table of what it allocates.

A table is a generator. It takes the call's tensors and then its integer settings. It yields the list of its results,
then the bytes of each scratch buffer in the order of allocation, and may yield the `Work` that it does.

Each becomes a `torch.library` op, as the real ones are, so `torch.compile` sees one opaque call.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit.core.device import Family, Kernel
from memfit.core.forecast import Finding
from memfit.simulator import state
from memfit.simulator.device import forget_values
from memfit.simulator.extensions.packages import FLASH_ATTN, FLASH_ATTN_3, Package
from memfit.simulator.layout import dtype_name
from memfit.simulator.storage import empty

FP32_BYTES = 4
_OPS = torch.library.Library("memfit_extensions", "FRAGMENT")


class Work(NamedTuple):
    """For step time: FLOPs for attention, and otherwise elements."""

    family: Family
    amount: int


Table = Iterator[list[Tensor] | int | Work]
EntryPoint = Callable[..., list[Tensor]]


def entry_point(package: Package) -> Callable[[Callable[..., Table]], EntryPoint]:
    def define(table: Callable[..., Table]) -> EntryPoint:
        name = _OPS.define(f"{package.module}_{table.__name__}(Tensor?[] tensors, SymInt[] settings) -> Tensor[]")
        _OPS.impl(name, lambda tensors, settings: _run(package, table, tensors, settings), "CompositeExplicitAutograd")
        _OPS.impl(name, lambda tensors, settings: next(table(*tensors, *settings)), "Meta")
        op = getattr(torch.ops.memfit_extensions, name).default

        def call(*args: Any) -> list[Tensor]:
            tensors = [each for each in args if each is None or isinstance(each, Tensor)]
            return op(tensors, [int(each) if isinstance(each, bool) else each for each in args[len(tensors) :]])

        return call

    return define


def readable(tensor: Tensor) -> Tensor:
    """Most kernels need neighbours along the last dimension, and their Python wrappers copy what lacks them."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _run(package: Package, table: Callable[..., Table], tensors: list[Any], settings: list[int]) -> list[Tensor]:
    simulation, given = state.current(), [tensor for tensor in tensors if tensor is not None]
    if given[0].is_cpu:
        raise RuntimeError(f"The inputs of {package.title} must be on CUDA")
    results: list[Tensor] = []
    scratch: list[Tensor] = []
    work = Work("arithmetic", given[0].numel())
    for row in table(*tensors, *settings):
        if isinstance(row, list):
            results = row
        elif isinstance(row, Work):
            work = row
        else:
            scratch.append(empty((row,), torch.uint8, device=given[0].device))
    for result in results:
        forget_values(result)
    if (kernels := simulation.recorder.kernels) is not None:
        size_bytes = sum(tensor.nbytes for tensor in given + results + scratch)
        kernels.append(Kernel(work.family, dtype_name(given[0].dtype), size_bytes, work.amount))
    simulation.assume(
        f"{package.title} is taken to be installed where the job runs. It is sized from the source of its CUDA "
        f"release {package.version}."
    )
    if largest_bytes := max(map(len, scratch), default=0):
        code = "unmeasured-flash-attn" if package in (FLASH_ATTN, FLASH_ATTN_3) else "unmeasured-extension"
        text = f"No measured run has checked the scratch space of {package.title}. The margin has room for its "
        simulation.find(Finding(code, text + "largest buffer once more.", "wider-margin", largest_bytes))
    return results
