"""FSDP on the simulated GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from memfit.core.errors import SimulationError
from memfit.core.patches import replacing
from memfit.core.units import ceil_div
from memfit.simulator import internals, state, storage
from memfit.simulator.device import label


@contextmanager
def simulated() -> Iterator[None]:
    """What FSDP2 asks of a device beyond ordinary ops: storages that shrink to nothing and grow again."""
    from torch.distributed.fsdp import CPUOffloadPolicy  # Not at the top: it takes a second, and few jobs need it.

    list_ops: dict[str, Any] = {name: _on_own_rows(getattr(torch, name)) for name in _list_ops()}
    refusing_offload = replacing(CPUOffloadPolicy, __init__=_offload_in_a_script)
    with (
        internals.replacing_fsdp_helpers(_gather_into, storage.release_data, _Chunks),
        refusing_offload if state.current().runs_script else nullcontext(),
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

    return lambda *args, **kwargs: op(*map(own, args), **{name: own(value) for name, value in kwargs.items()})


def _offload_in_a_script(*_: object, **__: object) -> None:
    raise SimulationError(
        "The script offloads FSDP's shards, so its optimizer would really run, on this machine's CPU. "
        "Describe the job by flags instead, with --parallel fsdp --offload optimizer."
    )


def _gather_into(tensor: torch.Tensor) -> None:
    storage.record(tensor)
    label(tensor, "weights")


class _Chunks:
    """FSDP cuts each weight for every rank and reads two of the pieces. This cuts only those."""

    def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._dim, self._rows = tensor, dim, ceil_div(tensor.shape[dim], num_chunks)

    def __getitem__(self, rank: int) -> torch.Tensor:
        start = min(rank * self._rows, self._tensor.shape[self._dim])
        return self._tensor.narrow(self._dim, start, min(self._rows, self._tensor.shape[self._dim] - start))
