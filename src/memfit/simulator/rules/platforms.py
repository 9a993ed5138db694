"""Everything that makes the simulated device behave as one kind of real device."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from memfit.core.device import Device
from memfit.simulator import autocast as autocast_lists
from memfit.simulator import guesses
from memfit.simulator.autocast import Policy
from memfit.simulator.rules import attention, cpu, cuda, cuda_attention, cuda_indexing
from memfit.simulator.state import Rule


@dataclass(frozen=True)
class Platform:
    rules: Mapping[str, Rule]
    """What kernels allocate besides their results."""
    composites: Mapping[str, Callable[..., Any]]
    """Ops above autograd whose C++ asks which device it is on, and so would take the wrong branch here."""
    own_kernels: tuple[str, ...]
    """Ops for which the real device has a kernel, where PyTorch would give ours a decomposition."""
    autocast: Mapping[str, Policy]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Held for as long as a simulation runs."""


_OWN_ON_BOTH = """
    _grouped_mm addr convolution convolution_backward mish_backward native_group_norm native_layer_norm silu_backward
"""


def platform_of(device: Device) -> Platform:
    return _cpu() if device.backend == "cpu" else _cuda()


@functools.cache
def _cpu() -> Platform:
    return Platform(
        rules=guesses.RULES | cpu.RULES,
        composites=attention.COMPOSITES | cpu.COMPOSITES,
        own_kernels=tuple(_OWN_ON_BOTH.split()),
        autocast=autocast_lists.CPU,
        context=cpu.counting_rng_states,
    )


@functools.cache
def _cuda() -> Platform:
    registries = guesses, cuda, cuda_attention, cuda_indexing
    return Platform(
        rules={name: rule for registry in registries for name, rule in registry.RULES.items()},
        composites=attention.COMPOSITES | cuda.COMPOSITES,
        own_kernels=(*_OWN_ON_BOTH.split(), "_chunk_cat.out", "_foreach_norm.Scalar", "_fused_rms_norm"),
        autocast=autocast_lists.CUDA,
    )
