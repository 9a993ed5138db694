"""FSDP on the simulated GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memfit.core.patches import replacing
from memfit.core.units import ceil_div
from memfit.simulator import internals, state, storage
from memfit.simulator.device import label

PACKED_SCALES = "packed_scales"
"""A 4-bit layer's, as a parameter that FSDP can shard."""


@contextmanager
def simulated() -> Iterator[None]:
    """What FSDP2 asks of a device beyond ordinary ops: storages that shrink to nothing and grow again."""
    list_ops: dict[str, Any] = {name: _on_own_rows(getattr(torch, name)) for name in _list_ops()}
    with (
        internals.replacing_fsdp_helpers(gather_into, storage.release_data, _Chunks),
        replacing(torch, **list_ops),
    ):
        yield


def _list_ops() -> list[str]:
    """A script may ask its gradients' norm for the other ranks' parts, so there it stays a DTensor."""
    in_place = [name for name in vars(torch) if name.startswith(("_foreach_", "_fused_")) and name.endswith("_")]
    return in_place if state.current().runs_script else [*in_place, "_foreach_norm"]


def _on_own_rows(op: Callable[..., Any]) -> Callable[..., Any]:
    """DTensor would run the same op, after a search for its layout that takes a third of a large simulation."""

    def own(value: Any) -> Any:
        return list(map(internals.local, value)) if isinstance(value, (list, tuple)) else internals.local(value)

    def run(*args: Any, **kwargs: Any) -> Any:
        lists = (each for each in args if isinstance(each, (list, tuple)) and each)
        forms = {tuple(getattr(item, "placements", None) for item in each) for each in lists}
        if len([form for form in forms if any(form)]) > 1:  # Under tensor parallelism, a gradient may be whole.
            return op(*args, **kwargs)
        return op(*map(own, args), **{name: own(value) for name, value in kwargs.items()})

    return run


def gather_into(tensor: torch.Tensor) -> None:
    storage.record(tensor)
    label(tensor, "weights")


def whole_shapes(weight: torch.Tensor, module: torch.nn.Module | None = None) -> list[torch.Size]:
    """Of the weights that it stands for. FSDP1 flattens several into one, and bitsandbytes packs one.

    Under FSDP2, only its module remembers the shape of a packed one.
    """
    if weight is getattr(module, PACKED_SCALES, None):
        return []
    packing = getattr(weight, "quant_state", None)
    if packing is None and weight is getattr(module, "weight", None):
        packing = getattr(module, "quant_state", None)
    return getattr(weight, "whole_shapes", None) or [(weight if packing is None else packing).shape]


def own_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    """With `use_orig_params`, the weights within an FSDP1 unit are views of one tensor, which is the unit's."""
    flat = getattr(vars(module).get("_handle"), "flat_param", None)
    return [*module.parameters(recurse=False), *(getattr(flat, "_params", None) or ())]


class _Chunks:
    """FSDP cuts each weight for every rank and reads two of the pieces. This cuts only those."""

    def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._dim, self._rows = tensor, dim, ceil_div(tensor.shape[dim], num_chunks)

    def __getitem__(self, rank: int) -> torch.Tensor:
        start = min(rank * self._rows, self._tensor.shape[self._dim])
        return self._tensor.narrow(self._dim, start, min(self._rows, self._tensor.shape[self._dim] - start))
