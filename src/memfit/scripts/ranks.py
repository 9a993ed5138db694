"""The processes that a script believes it has. Every process group is simulated, and no socket is opened."""

import dataclasses
import datetime
import importlib
import inspect
import os
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from memfit.core.device import Device, collective_bytes
from memfit.core.errors import SimulationError
from memfit.core.forecast import HostStage
from memfit.core.patches import answering, around, is_at_least, refusing, replace
from memfit.scripts.imports import when_imported
from memfit.simulator import collectives
from memfit.simulator.collectives import BACKEND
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
        meet_nobody(_world_size)
        simulate_every_group(self._before_group, self._after_group)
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
        from memfit.simulator import collectives as sharding  # Not at the top: it imports FSDP.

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


# JOINED: Ways of using several cards that memfit cannot follow. Each is refused by name.

FSDP1 = (
    "memfit cannot simulate FSDP1 (FullyShardedDataParallel). Use FSDP2: `fully_shard`, or version 2 in the FSDP "
    "config of Accelerate or Trainer (--fsdp_version 2)."
)
_INSTEAD = "It follows DDP, and FSDP2 with or without copies."
TENSOR_PARALLEL = f"memfit cannot simulate tensor parallelism. {_INSTEAD}"
_ZERO = "memfit cannot simulate ZeroRedundancyOptimizer, whose ranks hold unequal shares. Use FSDP2, or its plain one."


def install() -> None:
    _refuse_one_process_on_several_cards()
    _refuse("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", FSDP1)
    _refuse("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer", _ZERO)
    _refuse(*PIPELINE_STAGE, f"memfit cannot simulate a script's pipeline parallelism. {_INSTEAD}")

    @when_imported("torch.distributed.tensor.parallel.api")
    def refuse_tensor_parallelism(module: Any) -> None:
        replace(module, parallelize_module=refusing(TENSOR_PARALLEL))

    @when_imported("torch.distributed.rpc")
    def refuse_calls(module: Any) -> None:
        if module.is_available():
            replace(module, init_rpc=refusing(f"memfit cannot simulate torch.distributed.rpc. {_INSTEAD}"))

    @when_imported("accelerate.parallelism_config", since=(1, 10))
    def check_accelerate(module: Any) -> None:
        @around(module.ParallelismConfig, "__post_init__")
        def check(original: Any, config: Any) -> None:
            original(config)
            for field, kind in (("tp_size", "tensor"), ("cp_size", "context"), ("sp_size", "sequence")):
                is_known = field != "sp_size" or is_at_least("accelerate", 1, 12)
                if is_known and (getattr(config, field) or 1) > 1:
                    raise SimulationError(f"memfit cannot simulate {kind} parallelism ({field}). {_INSTEAD}")

    @when_imported("transformers.modeling_utils")
    def check_transformers(module: Any) -> None:
        @around(module.PreTrainedModel, "from_pretrained")
        def load(original: Any, *args: Any, **kwargs: Any) -> Any:
            if name := next(filter(kwargs.get, ("tp_plan", "tp_size", "distributed_config")), None):
                raise SimulationError(
                    f"memfit cannot simulate from_pretrained({name}=...), which splits a model as it loads. {_INSTEAD}"
                )
            refuse_spreading(kwargs.get("device_map"))
            return original(*args, **kwargs)


def _refuse(module_name: str, class_name: str, reason: str) -> None:
    @when_imported(module_name)
    def refuse(module: Any) -> None:
        around(getattr(module, class_name), "__init__")(refusing(reason))


def refuse_spreading(device_map: Any) -> None:
    spreads = isinstance(device_map, str) and device_map.startswith(("auto", "bal", "seq"))
    if spreads and (cards := torch.cuda.device_count()) > 1:
        raise SimulationError(
            f'device_map="{device_map}" spreads the model over {cards} cards in one process, which memfit cannot '
            'simulate. Shard it with FSDP2, or keep it on its process\'s own card with device_map={"": local_rank}.'
        )


def _refuse_one_process_on_several_cards() -> None:
    @around(torch.nn.DataParallel, "__init__")
    def make(original: Any, wrapper: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
        if (cards := torch.cuda.device_count() if device_ids is None else len(device_ids)) > 1:
            raise SimulationError(
                f"memfit cannot simulate DataParallel over {cards} cards, which Trainer picks by itself when one "
                f"process sees several. Start one for each card, with `torchrun --nproc-per-node {cards}` and DDP, "
                "or show it one card."
            )
        original(wrapper, module, device_ids, *args, **kwargs)


# JOINED: Every private PyTorch name that a script's ranks use. `tests/scripts/test_ranks.py` exercises each.

_C10D: Any = dist.distributed_c10d

DCP_SAVE = "torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"
DCP_LOAD = "torch.distributed.checkpoint.state_dict_loader", "_load_state_dict"
DCP_GATHER = "torch.distributed.checkpoint.state_dict", "_maybe_full_or_cpu_state_dict"
PIPELINE_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"


def meet_nobody(world_size: Callable[[str, int, int], int]) -> None:
    """`world_size` gets the address, the rank and the size that `init_process_group` was given."""

    def rendezvous(url: str, rank: int = -1, size: int = -1, **_: Any) -> Iterator[tuple[Any, int, int]]:
        yield dist.HashStore(), 0, world_size(url, rank, size)

    replace(_C10D, rendezvous=rendezvous)
    replace(_C10D, default_pg_nccl_timeout=datetime.timedelta(minutes=10))  # It is None in a build without NCCL.


def simulate_every_group(before: Callable[[], None], after: Callable[[Any, str], None]) -> None:
    """Each still reports the backend that was asked for. `after` gets the group and that name."""

    @around(_C10D, "_new_process_group_helper")
    def make(original: Any, *args: Any, **kwargs: Any) -> Any:
        before()
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        group, store = original(
            **given | {"backend": dist.Backend(BACKEND), "backend_options": None, "device_id": None}
        )
        if store is not None:  # This rank is a member.
            _C10D._world.pg_map[group] = given["backend"], store
            after(group, str(given["backend"]))
        return group, store


def around_making_buckets(wrapper: Callable[..., Any]) -> None:
    """DDP makes them as it is built, and again in the order of the first backward pass."""
    around(DistributedDataParallel, "_ddp_init_helper")(wrapper)
    around(dist.Reducer, "_rebuild_buckets")(wrapper)
