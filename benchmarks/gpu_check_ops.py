"""Run one case of `gpu_check_cases.py`, really or simulated. Both happen in worker processes.

Figures are the bytes that were asked for, above those of the inputs, so the allocator's rounding plays no part.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from gpu_check_cases import CASES, FIRST_PRODUCT

from memfit.core.device import Device
from memfit.core.errors import MemfitError, summarise
from memfit.simulator.device import simulate
from memfit.training.meters import GpuMeter, open_meter

Figures = dict[str, int]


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
    for _ in range(1 if name == FIRST_PRODUCT else 2):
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
