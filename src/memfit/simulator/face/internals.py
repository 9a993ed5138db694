"""Every private PyTorch name that the CUDA face uses. `tests/scripts/test_face.py` exercises each."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from memfit.simulator.face.patching import answering, around, replace

_C: Any = torch._C

SNAPSHOT_FUNCTIONS = "_record_memory_history", "_snapshot", "_dump_snapshot"


def mark_cuda_initialized(assume: Callable[[str], None]) -> None:
    def exchange_device(index: int) -> int:
        if index > 0:
            assume(f"What the script does under torch.cuda.device({index}) is counted on the first card.")
        return 0

    replace(torch.cuda, _initialized=True, _exchange_device=exchange_device, _maybe_exchange_device=exchange_device)
    # On one card, `DataParallel` only moves its input there. Any other card is refused. A CPU build has no such name.
    _C._scatter = lambda tensor, devices, *_: [tensor.to(f"cuda:{index}") for index in devices]


def settings_answers(configure: Callable[[str], None]) -> dict[str, Any]:
    replace(_C, _accelerator_setAllocatorSettings=configure)
    return {"_set_allocator_settings": configure}


def answer_for_cudnn(version: int) -> None:
    replace(torch.backends.cudnn, version=answering(version), is_available=answering(True))
    replace(torch.backends.cudnn, is_acceptable=answering(False))  # Or recurrent layers ask it to pack their weights.


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that the arguments of `Tensor.to` ask for."""
    kwargs.pop("copy", None)
    device, dtype, _, memory_format = _C._nn._parse_to(*args[:3], **kwargs)
    return device, dtype, memory_format


def fix_factory_list() -> None:
    """`with torch.device(...)` knows factories by identity, and lists them at first use: do that before patching."""
    torch.utils._device._device_constructors()


def print_through(host_copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """PyTorch formats a tensor with dozens of ops, each of which would be a guess."""

    @around(torch._tensor_str, "_tensor_str")
    def from_host(original: Any, tensor: torch.Tensor, indent: int) -> str:
        return original(host_copy(tensor), indent)
