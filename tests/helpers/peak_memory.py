"""The allocator's real peak during a call, on the CPU or on an accelerator."""

import gc
import itertools
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from memfit.simulator.internals import memory_changes


def peak_bytes(run: Callable[[], object], device: str = "cpu") -> int:
    """Above what was allocated when the call began."""
    gc.collect()
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        run()
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    return max(itertools.accumulate((change for _, change in memory_changes(profiler)), initial=0))
