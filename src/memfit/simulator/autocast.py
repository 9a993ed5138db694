"""Autocast for the simulated device, with the lists of ops that the real platform casts."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from memfit.simulator import internals, state, storage
from memfit.simulator.face.patching import replacing
from memfit.simulator.internals import Op
from memfit.simulator.values import tensors_in

Policy = Callable[..., Any]


def lower_precision(op: Op, *args: Any, **kwargs: Any) -> Any:
    return _run_in(_autocast_dtype(), op, args, kwargs)


def fp32(op: Op, *args: Any, **kwargs: Any) -> Any:
    return _run_in(torch.float32, op, args, kwargs)


def widest(op: Op, *args: Any, **kwargs: Any) -> Any:
    any_fp32 = any(_is_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args))
    return _run_in(torch.float32 if any_fp32 else _autocast_dtype(), op, args, kwargs)


def fp32_result(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Ask for an fp32 result unless the caller chose a dtype. The kernel may then need no fp32 copy of its input."""
    position = [argument.name for argument in internals.schema(op).arguments].index("dtype")
    if _is_eligible(args[0]) and len(args) <= position and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def fp32_norm(op: Op, tensor: torch.Tensor, p: Any = 2, dim: Any = (), keepdim: bool = False) -> Any:
    return torch.ops.aten.norm(tensor, p, dim, keepdim, dtype=torch.float32 if _is_eligible(tensor) else tensor.dtype)


@contextmanager
def installed(policies: Mapping[str, Policy], library: torch.library.Library) -> Iterator[None]:
    for name, policy in policies.items():
        library.impl(name, functools.partial(_apply, policy, internals.find_op(name)), "AutocastPrivateUse1")
    clear_pytorchs_cache = torch.clear_autocast_cache

    def clear_both_caches() -> None:
        state.current().cast_weights.clear()
        clear_pytorchs_cache()

    with replacing(torch, clear_autocast_cache=clear_both_caches):
        yield


def _apply(policy: Policy, op: Op, *args: Any, **kwargs: Any) -> Any:
    with internals.without_autocast():
        return policy(op, *args, **kwargs)


def _run_in(dtype: torch.dtype, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    # Last to first, as GCC evaluates the arguments of PyTorch's wrapper. That sets the order of backward too.
    kwargs = {name: _cast(value, dtype) for name, value in reversed(kwargs.items())}
    return op(*reversed([_cast(value, dtype) for value in reversed(args)]), **kwargs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """aten/src/ATen/autocast_mode.cpp, `cached_cast`: a trainable fp32 weight is cast once per autocast block."""
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not internals.is_view(value)
    if not (is_weight and dtype == _autocast_dtype() and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    cache = state.current().cast_weights
    if id(value) not in cache:
        with torch.enable_grad():  # Or a cast first made under no_grad would cut the weight's gradient.
            cache[id(value)] = value, value.to(dtype)
    return cache[id(value)][1]


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and storage.is_simulated(value)
    )


def _autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype(internals.backend_name())
