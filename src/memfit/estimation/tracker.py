"""Follow a run on the simulated GPU."""

import sys
from collections.abc import Iterator

import torch

from memfit.core.device import Device
from memfit.core.units import format_bytes

_FIGURES = {"memory": "memory", "context": "memory outside the allocator", "specs": "architecture", "speed": "speed"}


def software_assumption() -> str:
    versions = f"torch {torch.__version__.partition('+')[0]}"
    if "transformers" in sys.modules:
        versions += f" and transformers {sys.modules['transformers'].__version__}"
    return f"The job runs on {versions}, with no torch.compile and no kernels from other packages."


def device_assumptions(device: Device) -> Iterator[str]:
    if device.backend == "cpu":
        yield f"Only tensors count, not Python and its libraries. Threads for kernels: {torch.get_num_threads()}."
        return
    yield (
        f"No other process or display uses the card, and the job holds {format_bytes(device.context_bytes)} "
        "outside PyTorch's allocator."
    )
    if device.collective_bytes:
        yield f"NCCL holds {format_bytes(device.collective_bytes)} more. That is estimated, not measured."
    for figure, reasoning in device.estimated_figures.items():
        yield f"The card's {_FIGURES[figure]} is estimated: {reasoning.rstrip('.')}."
