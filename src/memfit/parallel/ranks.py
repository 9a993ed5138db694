"""The processes of one run: how they join, and the little that they exchange outside the training step."""

import datetime
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from memfit.core.errors import InputError, MemfitError, summarise
from memfit.process.ranks import RankInfo
from memfit.simulator import state

_Result = TypeVar("_Result")

# The others wait here while the first rank tokenizes or saves. A rank that dies ends the wait at once.
_PATIENCE = datetime.timedelta(hours=24)
_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
_made: dict[Hashable, Any] = {}


@dataclass(frozen=True)
class Ranks:
    """The default is one process alone. They talk on the host, so that none of it takes a device's memory."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(total, group=self.group)
        return total.tolist()

    def any(self, condition: bool) -> bool:
        return self.sum([condition])[0] > 0

    def wait_for_all(self) -> None:
        self.sum([0])

    def gather(self, value: _Result) -> list[_Result]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def assemble(self, like: torch.Tensor, piece: torch.Tensor, rows_by_rank: dict[int, Any]) -> torch.Tensor | None:
        """A tensor `like` that one, on the first rank's host, from the `piece` of each rank that has a part."""
        if not self.is_first:
            if self.rank in rows_by_rank and piece.numel():
                dist.send(piece.detach().cpu().contiguous(), 0, self.group)
            return None
        whole = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        for rank, rows in rows_by_rank.items():
            if rank == 0:
                whole[rows] = piece.detach()
            elif whole[rows].numel():
                dist.recv(received := whole[rows].contiguous(), rank, self.group)
                whole[rows] = received
        return whole

    def on_first(self, work: Callable[[], _Result]) -> _Result:
        """Only the first rank does the work. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        result: Any = None
        refusal = None
        if self.is_first:
            try:
                result = work()
            except MemfitError as error:
                refusal = error
        outcome: list[Any] = [result, refusal]
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        if refusal := refusal or outcome[1]:
            raise refusal
        return outcome[0]


ALONE = Ranks()


@contextmanager
def joined(rank_info: RankInfo | None, device_kind: str) -> Iterator[Ranks]:
    """After an error the group is left as it is. The others then wait to be stopped, and add no errors of their own."""
    if rank_info is None:
        yield ALONE
        return
    is_callers = dist.is_initialized()
    ranks = join(rank_info, device_kind)
    try:
        yield ranks
    except Exception as error:
        if not _is_lost_contact(error):
            raise
        raise MemfitError(
            f"Rank {rank_info.rank} has lost contact with another, whose own output says why. "
            "The last checkpoint is intact, and --resume continues from it."
        ) from error
    if not is_callers:
        dist.destroy_process_group()
        _made.clear()


def join(rank_info: RankInfo, device_kind: str) -> Ranks:
    """A group that the caller has made is used as it is."""
    if device_kind not in _BACKENDS:
        raise InputError(f"--devices and --parallel run on cuda and on the CPU, not on {device_kind}. Leave them out.")
    if not dist.is_initialized():
        _start(rank_info, _BACKENDS[device_kind])
    return Ranks(
        dist.get_rank(), dist.get_world_size(), _once("host", lambda: dist.new_group(backend="gloo", timeout=_PATIENCE))
    )


def mesh_of(device: torch.device, axes: dict[str, int]) -> Any:
    """A DeviceMesh over all the ranks."""
    from torch.distributed.device_mesh import init_device_mesh

    make = functools.partial(init_device_mesh, device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    return make() if state.running else _once((device.type, *axes.items()), make)


def _once(key: Hashable, make: Callable[[], _Result]) -> _Result:
    """A group keeps its threads and buffers until the world's ends, and a caller's may serve many runs."""
    if _made.get("world") is not dist.group.WORLD:
        _made.clear()
        _made["world"] = dist.group.WORLD
    if key not in _made:
        _made[key] = make()
    return _made[key]


def _start(rank_info: RankInfo, backend: str) -> None:
    store = dist.FileStore(rank_info.meeting_file, rank_info.size) if rank_info.meeting_file else None
    try:
        dist.init_process_group(backend, store=store, rank=rank_info.rank, world_size=rank_info.size)
    except (RuntimeError, ValueError) as error:
        if "EADDRINUSE" in str(error):
            port = os.environ.get("MASTER_PORT")
            raise InputError(f"Port {port} is in use. Give the launcher another, as with --master-port.") from error
        raise MemfitError(f"Rank {rank_info.rank} cannot join the others. {summarise(error)}") from error


def _is_lost_contact(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error)):
            return True
        error = error.__cause__
    return False
