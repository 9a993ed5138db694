"""A process that uses several GPUs: the forecast is the worst one's. And ranks that use each other's."""

import dataclasses
import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from memfit.core.forecast import Finding, Forecast, RankLoad
from memfit.core.units import format_bytes
from memfit.estimation.forecast import SimulatedRun, make_forecast, shortfall
from memfit.estimation.roles import common_alloc_conf
from memfit.scripts.ranks import World
from memfit.simulator.recorder import is_users_own
from memfit.simulator.state import Simulation

# `torch.load` restores a tensor to the GPU that it was saved from.
_MAY_NAME_GPU_0 = re.compile(
    rb"""cuda:0|\.(cuda|to)\(0\)|device\(0\)|cuda["'], *0\)|(""|''): *0\b|device(_map)? *= *0\b"""
    rb"|torch\.load\((?![^\n]*map_location *= *.(cpu|meta))"
)


def worst_gpu(forecasts: dict[int, Forecast], has_died: bool) -> Forecast:
    """If the script died of an OOM error on one, the others have not shown all that they need."""
    gpu = max(forecasts, key=lambda gpu: shortfall(forecasts[gpu]))
    worst = dataclasses.replace(forecasts[gpu], better_alloc_conf=common_alloc_conf(forecasts[gpu], forecasts.values()))
    if len(forecasts) == 1 or worst.world_size > 1:
        return worst
    loads = tuple(
        RankLoad(
            index,
            "unknown" if has_died and each.is_worth_trying else each.verdict,
            each.device.memory_bytes,
            each.peak_allocated_bytes,
            each.peak_device_bytes,
            busy_seconds=0.0,
        )
        for index, each in forecasts.items()
    )
    return dataclasses.replace(worst, worst_rank=gpu, ranks=loads)


def name_rank_that_may_stray(simulation: Simulation, world: World) -> None:
    """GPU 0 is rank 0's own, so only another rank can show that the script sends them all there."""
    if simulation.rank or world.local_ranks < 2 or any(rank % world.local_ranks for rank in simulation.differing_ranks):
        return
    if len(simulation.recorder.gpus) > 1 or simulation.allocations_before_set_device or _may_name_gpu_0():
        simulation.differing_ranks[1] = "it may use another rank's GPU"
    elif simulation.allocations_before_set_device is None:
        simulation.assume(
            "The script never calls torch.cuda.set_device, and each rank is taken to name its own GPU. "
            'If it says only .cuda() or "cuda", they all use GPU 0, which NCCL refuses.'
        )


def with_other_ranks(run: SimulatedRun, simulation: Simulation, world: World) -> SimulatedRun:
    """What this rank puts on another's GPU, every rank of its machine is taken to put there too."""
    used, local_rank = run.trace.gpus, int(os.environ.get("LOCAL_RANK") or simulation.rank % world.local_ranks)
    if world.local_ranks < 2 or _are_its_own(used, local_rank, world.local_ranks, simulation.device_count()):
        return run
    strays = [gpu for gpu in used if gpu != local_rank]
    needs = {gpu: make_forecast(dataclasses.replace(run, trace=run.trace.on(gpu))) for gpu in strays}
    gpu = max(strays, key=lambda gpu: needs[gpu].peak_reserved_bytes)
    each_bytes, others = needs[gpu].peak_reserved_bytes + run.device.context_bytes, world.local_ranks - 1
    text = (
        f"Rank {simulation.rank} also uses GPU {gpu}, which is not its own, at {needs[gpu].peak_site.lines}. With a "
        f"CUDA context it holds {format_bytes(each_bytes)} there. The figures are for a GPU that holds that for "
        f"{others} other rank{'s' * (others > 1)}, counted as context. Call torch.cuda.set_device(local_rank) first, "
        "and give torch.load a map_location and from_pretrained a device_map of this rank's GPU."
    )
    device = dataclasses.replace(run.device, context_bytes=run.device.context_bytes + others * each_bytes)
    return dataclasses.replace(run, device=device, findings=(*run.findings, Finding("shared-gpu", text)))


def _are_its_own(used: Collection[int], local_rank: int, local_ranks: int, shown: int) -> bool:
    """A rank may have several, side by side or evenly spaced. If it sees too few for all, it has hidden the rest."""
    count = len(used)
    side_by_side = range(local_rank * count, (local_rank + 1) * count)
    is_its_share = set(used) in (set(side_by_side), set(range(local_rank, count * local_ranks, local_ranks)))
    return shown < local_ranks or (is_its_share and count * local_ranks <= shown)


def _may_name_gpu_0() -> bool:
    for module in list(sys.modules.values()):
        with suppress(OSError, TypeError):  # It may have no file.
            file = vars(module).get("__file__") or ""
            if file.endswith(".py") and is_users_own(file) and _MAY_NAME_GPU_0.search(Path(file).read_bytes()):
                return True
    return False
