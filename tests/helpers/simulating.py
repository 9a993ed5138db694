"""Helpers for tests that drive the simulated device directly."""

from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

from memfit.core.catalogue import find_device
from memfit.simulator.device import simulate
from memfit.simulator.internals import memory_changes

SIM = "sim"


def on(name):
    return simulate(find_device(name))


def unknown(*shape, dtype=torch.float32, requires_grad=False):
    return torch.empty(shape, dtype=dtype, device=SIM, requires_grad=requires_grad)


@contextmanager
def simulated_changes(simulation):
    """Yields a list that ends up holding the bytes taken (positive) and released (negative), in order."""
    changes = []
    simulation.recorder.begin_step()
    yield changes
    trace = simulation.recorder.trace()
    sizes = [allocation.size_bytes for allocation in trace.allocations]
    changes += [sizes[event] if event >= 0 else -sizes[~event] for event in trace.steps[-1]]


@contextmanager
def real_changes():
    """The same, from the CPU's allocator."""
    changes = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield changes
    changes += [change for _, change in memory_changes(profiler)]
