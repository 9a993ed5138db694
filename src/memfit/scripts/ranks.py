"""The processes that a script believes it has. Every process group is simulated, and no socket is opened."""

import dataclasses
import datetime
import importlib
import inspect
import os
import re
import types
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from memfit.core.device import Device, with_nccl
from memfit.core.errors import InputError, SimulationError
from memfit.core.job import LAYOUT_OPTIONS, Recipe
from memfit.core.patches import answering, around, refusing, replace
from memfit.scripts.command import Order
from memfit.simulator import collectives, fsdp
from memfit.simulator.imports import when_imported
from memfit.simulator.internals import never_pinning
from memfit.simulator.state import Simulation

_NCCL_VERSION = 2, 27, 5
_NO_LAUNCHER = (
    "The script starts torch.distributed, and nothing says how many processes there are. Give its launcher too, "
    "as in: -- torchrun --nproc-per-node 4 train.py"
)
_NO_STORE = "memfit opens no TCPStore, since no other rank would answer. Let init_process_group read the environment."
_NOT_HEEDED = "The script starts as rank {} where memfit runs rank {}. Let it read RANK, as a launcher sets it."
# What torchrun, DeepSpeed, Lightning, Slurm and MPI call a process's rank, its place on its machine, and that machine.
_RANK_VARIABLES = (
    ("RANK", "ROLE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("GROUP_RANK", "NODE_RANK", "CROSS_RANK", "SLURM_NODEID"),
)


class World:
    def __init__(self, simulation: Simulation, processes: int) -> None:
        self.size = 1
        """Of the default process group, once there has been one."""
        self._started = processes
        self._simulation = simulation
        self._groups: list[collectives.SimulatedGroup] = []
        self._patches = ExitStack()  # Never closed.
        self._given_variables = set(os.environ)
        self._has_spawned = False
        if processes > 1:
            self._make_room_for_nccl()

    @property
    def device(self) -> Device:
        """With what NCCL holds: it has buffers for each group that has carried the GPU's tensors."""
        used = sum(group.has_used_card and group.size() > 1 for group in self._groups)
        return self._with_nccl(max(used, 1)) if self.processes > 1 else self._simulation.device

    @property
    def processes(self) -> int:
        return max(self.size, self._started)

    @property
    def local_ranks(self) -> int:
        return min(
            self.processes,
            int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or torch.cuda.device_count()),
        )

    def install(self) -> None:
        if not dist.is_available():
            return
        c10d = dist.distributed_c10d
        replace(c10d, rendezvous=self._rendezvous)
        replace(c10d, default_pg_nccl_timeout=datetime.timedelta(minutes=10))  # It is None in a build without NCCL.
        replace(c10d, _set_pg_timeout=answering(None))
        replace(c10d, dist, split_group=_split_group)
        around(c10d, "_new_process_group_helper")(self._make_group)
        replace(dist, is_nccl_available=answering(True))
        replace(dist, TCPStore=type("TCPStore", (), {"__init__": refusing(_NO_STORE)}))
        replace(importlib.import_module("torch.cuda.nccl"), version=answering(_NCCL_VERSION))
        around(importlib.import_module("torch.multiprocessing.spawn"), "start_processes")(self._spawn)
        around(torch.multiprocessing, "start_processes")(self._spawn)

    def require_group(self) -> None:
        if self._started > self.size:
            raise SimulationError(
                f"{self._started} processes are started, and the script never joins them in one process group, so "
                "memfit cannot tell whether they share a GPU. To size one of them, run it with `python` alone."
            )

    def others(self, order: Order) -> dict[int, tuple[str, Order]]:
        """The ranks that the first has named, each with why, and with the order that would start it."""
        roles = {} if order.rank else self._simulation.differing_ranks
        return {rank: (role, self._order_of(rank, order)) for rank, role in roles.items() if rank}

    def laid_out(self, recipe: Recipe) -> Recipe:
        """With the layout that libraries have shown, if memfit's flags can describe it."""
        layout = dict(self._simulation.layout)
        if shards := layout.get(
            "shard_group"
        ):  # Libraries count the context's ranks among them, and the flag does not.
            is_whole = shards * layout.get("tensor_parallel", 1) == self.processes
            layout["shard_group"] = None if is_whole else max(shards // layout.get("context_parallel", 1), 1)
        if shards or "tensor_parallel" in layout:
            layout.setdefault("parallel", "fsdp" if shards else "ddp")
        try:
            return dataclasses.replace(recipe, devices=self.processes, **layout)
        except InputError:
            return dataclasses.replace(recipe, devices=self.processes, parallel=None)

    def assumptions(self) -> Iterator[str]:
        if self.processes > 1 and not self._simulation.rank:
            ran = "One rank for each role" if self._simulation.differing_ranks else f"Only rank 0 of {self.processes}"
            yield (
                f"{ran} ran. Each of the others is taken to need no more, to put nothing on "
                "another's GPU, and to send the values that the running rank holds."
            )
        if self.processes > 1:
            yield f"Host RAM is for a machine with {self.local_ranks} ranks. Only the first saves a whole model."
        elif (cards := torch.cuda.device_count()) > 1 and not any(
            each.gpu for each in self._simulation.recorder.allocations
        ):
            yield f"The script sees {cards} GPUs, and uses only the first."

    def _order_of(self, rank: int, order: Order) -> Order:
        machine, local = divmod(rank, self.local_ranks)
        values = {
            name: value for names, value in zip(_RANK_VARIABLES, (rank, local, machine), strict=True) for name in names
        }
        given = {name: value for name, value in values.items() if name in self._given_variables}
        if not (given or self._has_spawned):  # The script starts the others itself, as Lightning does.
            given = {"LOCAL_RANK": local, "NODE_RANK": machine, "WORLD_SIZE": self.processes}
        variables = order.command.variables | {name: str(value) for name, value in given.items()}
        arguments = tuple(re.sub(r"^(--local[-_]rank=)0$", rf"\g<1>{local}", word) for word in order.command.arguments)
        order = dataclasses.replace(
            order, rank=rank, grows=bool(order.skew), errors_first=0, stop=None, known_peak_bytes=0
        )
        return order.with_command(variables=variables, arguments=arguments)

    def _rendezvous(self, url: str, rank: int = -1, size: int = -1, **_: Any) -> Iterator[tuple[Any, int, int]]:
        """`init_process_group` waits for no other rank."""
        query = dict(parse_qsl(urlparse(url).query))
        rank = rank if rank >= 0 else int(query.get("rank", os.environ.get("RANK", -1)))
        size = size if size >= 0 else int(query.get("world_size", os.environ.get("WORLD_SIZE", -1)))
        if rank < 0 or size < 1:
            raise SimulationError(_NO_LAUNCHER)
        yield dist.HashStore(), rank, size

    def _make_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """It is simulated, and still reports the backend that was asked for."""
        if not self._groups:
            collectives.register()
            self._patches.enter_context(never_pinning())
            when_imported("torch.distributed.fsdp")(lambda _: self._patches.enter_context(fsdp.simulated()))
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        simulated = {"backend": dist.Backend(collectives.BACKEND), "backend_options": None, "device_id": None}
        group, store = original(**given | simulated)
        if store is None:  # This rank is not a member.
            return group, store
        dist.distributed_c10d._world.pg_map[group] = given["backend"], store
        if not dist.is_initialized() and group.rank() != self._simulation.rank:
            raise SimulationError(_NOT_HEEDED.format(group.rank(), self._simulation.rank))
        self._groups.append(group)
        group.sends_from_card = "gloo" not in str(given["backend"])
        if group.size() > self.size:
            self.size = group.size()
            self._make_room_for_nccl()
        return group, store

    def _with_nccl(self, groups: int) -> Device:
        device = self._simulation.device
        links = dataclasses.replace(device.links, node_devices=self.local_ranks)
        return with_nccl(dataclasses.replace(device, links=links), groups)

    def _make_room_for_nccl(self) -> None:
        """A GPU that is in use keeps its size until the script ends. The replay has the true one."""
        simulation = self._simulation
        assert simulation.recorder.card is not None
        simulation.device = simulation.recorder.card.device = self._with_nccl(1)

    def _spawn(self, _: Any, fn: Any, args: Any = (), nprocs: int = 1, *__: Any, **___: Any) -> Any:
        """One of the processes runs in this one."""
        if nprocs > torch.cuda.device_count():
            raise SimulationError(
                f"The script spawns {nprocs} processes, and memfit needs a GPU for each. Add --devices {nprocs}."
            )
        if self._simulation.recorder.allocations:
            raise SimulationError(
                "The script uses the GPU and then spawns processes, which would share it. Start it with torchrun."
            )
        self._started, self._has_spawned = max(self._started, nprocs), True
        fn(self._simulation.rank % nprocs, *args)
        return types.SimpleNamespace(join=answering(True), pids=answering([]), processes=[])


def layout_options(recipe: Recipe) -> dict[str, Any]:
    """Several processes count as ddp unless a library has said more, so that alone says nothing."""
    options = {name: value for name in (*LAYOUT_OPTIONS, "offload") if (value := getattr(recipe, name))}
    return {} if options.keys() <= {"devices", "parallel"} and recipe.parallel in (None, "ddp") else options


def _split_group(parent_pg: Any = None, split_ranks: Any = (), *_: Any, **__: Any) -> Any:
    """PyTorch's own needs NCCL's communicator. The ranks are numbered within the parent."""
    members = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    own = next((ranks for ranks in split_ranks if dist.get_rank(parent_pg) in ranks), None)
    return None if own is None else dist.new_group([members[rank] for rank in own])
