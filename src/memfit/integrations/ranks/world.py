"""The processes that a script believes it has. Every process group is simulated, and no socket is opened."""

import dataclasses
import importlib
import os
import types
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from memfit.core.device import Device
from memfit.core.errors import SimulationError
from memfit.core.forecast import HostStage
from memfit.core.links import collective_bytes
from memfit.integrations.imports import when_imported
from memfit.integrations.ranks import internals
from memfit.simulator import collectives
from memfit.simulator.face.patching import answering, around, refusing, replace
from memfit.simulator.internals import never_pinning
from memfit.simulator.state import Simulation

_NCCL_VERSION = 2, 27, 5
_NO_LAUNCHER = (
    "The script starts torch.distributed, and nothing says how many processes there are. Give its launcher too, "
    "as in: -- torchrun --nproc-per-node 4 train.py"
)
_NO_STORE = "memfit opens no TCPStore, since no other rank would answer. Let init_process_group read the environment."


class World:
    def __init__(self, simulation: Simulation, processes: int) -> None:
        self.size = 1
        """Of the default process group, once there has been one."""
        self._started = processes
        self._simulation = simulation
        self._groups: list[collectives.SimulatedGroup] = []
        self._patches = ExitStack()  # Never closed.
        if processes > 1:
            self._make_room_for_nccl()

    @property
    def device(self) -> Device:
        """With what NCCL holds: it has buffers for each group that has carried the card's tensors."""
        used = sum(group.has_used_card and group.size() > 1 for group in self._groups)
        return self._with_nccl(max(used, 1)) if self.processes > 1 else self._simulation.device

    @property
    def processes(self) -> int:
        return max(self.size, self._started)

    @property
    def local_ranks(self) -> int:
        return min(self.processes, int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count()))

    def install(self) -> None:
        if not dist.is_available():
            return
        internals.meet_nobody(_world_size)
        internals.simulate_every_group(self._before_group, self._after_group)
        replace(dist, is_nccl_available=answering(True))
        replace(dist, TCPStore=type("TCPStore", (), {"__init__": refusing(_NO_STORE)}))
        replace(importlib.import_module("torch.cuda.nccl"), version=answering(_NCCL_VERSION))
        around(importlib.import_module("torch.multiprocessing.spawn"), "start_processes")(self._spawn)
        around(torch.multiprocessing, "start_processes")(self._spawn)

    def require_group(self) -> None:
        if self._started > self.size:
            raise SimulationError(
                f"{self._started} processes are started, and the script never joins them in one process group, so "
                "memfit cannot tell whether they share a card. To size one of them, run it with `python` alone."
            )

    def assumptions(self) -> Iterator[str]:
        if self.processes > 1:
            yield (
                f"Only rank 0 of {self.processes} ran. Each of the others is taken to need no more, to put nothing on "
                "this card, and to send the values that rank 0 does."
            )
            yield f"Host RAM is for a machine with {self.local_ranks} ranks. Only the first saves a whole model."
        elif (cards := torch.cuda.device_count()) > 1:
            yield f"The script sees {cards} cards, and uses only the first."

    def host_bytes(self, stage: HostStage, own_bytes: int) -> int:
        """What a whole machine needs, given what this rank does."""
        first_loads = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() == "true"
        is_first_alone = stage == "save" or (stage == "load" and first_loads and "ACCELERATE_USE_FSDP" in os.environ)
        return own_bytes * (1 if is_first_alone else self.local_ranks)

    def _before_group(self) -> None:
        if not self._groups:
            collectives.register()
            self._patches.enter_context(never_pinning())
            when_imported("torch.distributed.fsdp")(self._adapt_fsdp)

    def _adapt_fsdp(self, _: Any) -> None:
        from memfit.simulator import sharding  # Not at the top: it imports FSDP.

        self._patches.enter_context(sharding.simulated())

    def _after_group(self, group: collectives.SimulatedGroup, backend: str) -> None:
        if not dist.is_initialized() and group.rank():
            raise _other_rank(group.rank())
        self._groups.append(group)
        group.sends_from_card = "gloo" not in backend
        if group.size() > self.size:
            self.size = group.size()
            self._make_room_for_nccl()

    def _with_nccl(self, groups: int) -> Device:
        device = self._simulation.device
        size_bytes = collective_bytes(device.nvlink_bytes_per_second is not None, groups)
        return dataclasses.replace(device, collective_bytes=size_bytes)

    def _make_room_for_nccl(self) -> None:
        """A card that is in use keeps its size until the script ends. The replay has the true one."""
        simulation = self._simulation
        assert simulation.recorder.card is not None
        simulation.device = simulation.recorder.card.device = self._with_nccl(1)

    def _spawn(self, _: Any, fn: Any, args: Any = (), nprocs: int = 1, *__: Any, **___: Any) -> Any:
        """The first process runs in this one."""
        if nprocs > torch.cuda.device_count():
            raise SimulationError(
                f"The script spawns {nprocs} processes, and memfit needs a card for each. Add --devices {nprocs}."
            )
        if self._simulation.recorder.allocations:
            raise SimulationError(
                "The script uses the card and then spawns processes, which would share it. Start it with torchrun."
            )
        self._started = max(self._started, nprocs)
        fn(0, *args)
        return types.SimpleNamespace(join=answering(True), pids=answering([]), processes=[])


def _world_size(url: str, rank: int, size: int) -> int:
    query = dict(parse_qsl(urlparse(url).query))
    rank = rank if rank >= 0 else int(query.get("rank", os.environ.get("RANK", -1)))
    size = size if size >= 0 else int(query.get("world_size", os.environ.get("WORLD_SIZE", -1)))
    if rank < 0 or size < 1:
        raise SimulationError(_NO_LAUNCHER)
    if rank:
        raise _other_rank(rank)
    return size


def _other_rank(rank: int) -> SimulationError:
    return SimulationError(f"The script starts as rank {rank}, and memfit runs only the first. Give it rank 0.")
