"""Every private PyTorch name that a script's ranks use. `tests/scripts/test_ranks.py` exercises each."""

import datetime
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from memfit.simulator.collectives import BACKEND
from memfit.simulator.face.patching import around, replace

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
