"""A process group with no other processes. They are taken to hold what this one does, and nothing is sent."""

import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from memfit.core.device import Family, Kernel
from memfit.core.errors import SimulationError
from memfit.core.patches import replacing
from memfit.core.units import ceil_div
from memfit.simulator import internals, state, storage
from memfit.simulator.device import forget_values, label

BACKEND = "memfit"
_KNOWN_BYTES = 2**16  # Counts, flags and shapes keep their values. Weights and gradients have none to keep.
_ProcessGroup: Any = dist.ProcessGroup  # Its stubs describe the calls from Python, which are not these.


class SimulatedGroup(_ProcessGroup):  # type: ignore[misc]
    """Python and C++ call these methods, by the names in torch/csrc/distributed/c10d/PyProcessGroup.hpp."""

    def __init__(self, _: Any, rank: int, size: int, __: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self._name = self._description = ""
        self.sends_from_card = False
        """It stands for NCCL in a script. Pickled objects then pass through the card, though here they stay off it."""
        self.has_used_card = False

    @property
    def _device_types(self) -> list[torch.device]:
        """Loading a whole state dict asks."""
        return [torch.device("cpu"), torch.device(internals.backend_name().lower())]

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def barrier(self, opts: Any = None) -> Any:
        self.has_used_card |= self.sends_from_card
        state.current().recorder.synchronize()
        return internals.finished_work([])

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        """Nobody is late."""

    def broadcast(self, tensors: list[torch.Tensor], options: Any = None) -> Any:
        self._require_root(options, "a broadcast")
        self._carry(*tensors)
        return internals.finished_work(tensors)

    def scatter(self, outputs: list[torch.Tensor], inputs: list[list[torch.Tensor]], options: Any = None) -> Any:
        self._require_root(options, "a scatter")
        self._carry(*outputs, *inputs[0])
        outputs[0].detach().copy_(inputs[0][self.rank()])
        return internals.finished_work(outputs)

    def gather(self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], options: Any = None) -> Any:
        self._require_root(options, "a gather")
        self._carry(*inputs, *outputs[0])
        for output in outputs[0]:
            output.detach().copy_(inputs[0])
        return internals.finished_work(outputs[0])

    def allreduce(self, tensors: list[torch.Tensor], options: Any = None) -> Any:
        for tensor in tensors:
            self._note("all-reduce", tensor)
            if not _keeps_values(tensor):
                forget_values(tensor)
            elif options is None or options.reduceOp == dist.ReduceOp.SUM:
                _add_up(tensor, self.size())
        return internals.finished_work(tensors)

    allreduce_coalesced = reduce = allreduce

    def allgather(self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], options: Any = None) -> Any:
        for pieces, piece in zip(outputs, inputs, strict=True):
            whole = piece.new_empty(self.size(), *piece.shape)  # Both libraries gather into one flat buffer.
            self._note("all-gather", whole)
            self._carry(piece, whole, whole)
            for output in pieces:
                output.detach().copy_(piece)
        return internals.finished_work([output for pieces in outputs for output in pieces])

    def all_gather_single(self, whole: torch.Tensor, piece: torch.Tensor, options: Any = None) -> Any:
        self._note("all-gather", whole)
        if _keeps_values(piece):
            whole.detach().view(self.size(), -1).copy_(piece.reshape(1, -1))
        else:
            forget_values(whole)
        return internals.finished_work([whole])

    def reduce_scatter(self, outputs: list[torch.Tensor], inputs: list[list[torch.Tensor]], options: Any = None) -> Any:
        for piece, pieces in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(piece, torch.stack(pieces), options)
        return internals.finished_work(outputs)

    def reduce_scatter_single(self, piece: torch.Tensor, whole: torch.Tensor, options: Any = None) -> Any:
        self._note("reduce-scatter", whole)
        if not _keeps_values(whole):
            forget_values(piece)
        else:
            piece.detach().copy_(whole.view(self.size(), -1)[self.rank()].view_as(piece))
            if options is not None and options.reduceOp == dist.ReduceOp.SUM:
                _add_up(piece, self.size())
        return internals.finished_work([piece])

    def all_gather_single_coalesced(self, wholes: Sequence[Any], pieces: Sequence[Any], options: Any = None) -> Any:
        for whole, piece in zip(wholes, pieces, strict=True):
            self.all_gather_single(whole, piece)
        return internals.finished_work(list(wholes))

    def reduce_scatter_single_coalesced(self, pieces: Sequence[Any], wholes: Sequence[Any], options: Any = None) -> Any:
        for piece, whole in zip(pieces, wholes, strict=True):
            self.reduce_scatter_single(piece, whole, options)
        return internals.finished_work(list(pieces))

    # Their names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced

    def send(self, *_: Any, **__: Any) -> NoReturn:
        raise _unfollowed("send and recv")

    def alltoall(self, *_: Any, **__: Any) -> NoReturn:
        raise _unfollowed("all_to_all")

    recv = recv_anysource = _start_coalescing = send
    alltoall_base = all_to_all_single = alltoall

    def _require_root(self, options: Any, what: str) -> None:
        if options is not None and options.rootRank != self.rank():
            raise _unfollowed(f"{what} whose root is another rank")

    def _carry(self, *tensors: torch.Tensor) -> None:
        self.has_used_card |= self.sends_from_card
        if self.sends_from_card and not storage.is_simulated(tensors[0]):
            _ = [storage.empty((tensor.nbytes,), torch.uint8) for tensor in tensors]

    def _note(self, family: Family, whole: torch.Tensor) -> None:
        self.has_used_card |= self.sends_from_card or storage.is_simulated(whole)
        simulation = state.current()
        if simulation.recorder.kernels is not None:
            simulation.recorder.kernels.append(Kernel(family, "", whole.nbytes, self.size()))


def _unfollowed(what: str) -> SimulationError:
    return SimulationError(
        f"memfit cannot simulate {what}, at {state.current().where()}: it runs only the first rank, and the others "
        "would differ from it. It follows DDP and FSDP2."
    )


def _keeps_values(tensor: torch.Tensor) -> bool:
    is_data = tensor.dtype in (torch.int64, torch.bool) or not storage.is_simulated(tensor)
    return (is_data or tensor.nbytes <= _KNOWN_BYTES) and storage.is_known(tensor)


def _add_up(tensor: torch.Tensor, ranks: int) -> None:
    if tensor.dtype != torch.bool:
        tensor.detach().mul_(ranks)


@functools.cache
def register() -> None:
    dist.Backend.register_backend(BACKEND, SimulatedGroup, devices=["cpu", internals.backend_name().lower()])


@contextmanager
def among_ranks(world_size: int) -> Iterator[None]:
    """Be the first of so many. Where rows do not divide evenly, its shards are the largest."""
    register()
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=world_size)
    try:
        with simulated(), internals.never_pinning():
            yield
    finally:
        dist.destroy_process_group()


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
