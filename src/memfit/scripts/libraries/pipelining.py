"""torch.distributed.pipelining and ZeroRedundancyOptimizer, whose ranks hold different parts of a model."""

import dataclasses
import itertools
import sys
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.forecast import Finding
from memfit.core.patches import around, is_at_least, replacing
from memfit.scripts.libraries import Script
from memfit.simulator.imports import patch, when_imported
from memfit.simulator.state import Simulation

_ALL_STAGES = 4
_REDUNDANCY = "torch.distributed.optim.zero_redundancy_optimizer"


def install(script: Script) -> None:
    when_imported("torch.distributed.pipelining.stage")(lambda module: _follow_stages(module, script.simulation))
    _follow_optimizer_shards(script.simulation)


def _follow_stages(module: Any, simulation: Simulation) -> None:
    @around(module._PipelineStageBase, "__init__")
    def make(original: Any, stage: Any, *args: Any, **kwargs: Any) -> None:
        original(stage, *args, **kwargs)
        group: Any = stage.group or dist.group.WORLD
        _name_roles(group.peers, simulation)

    if not is_at_least("torch", 2, 12):  # Until then, shapes pass only forward, from ranks that have already run.
        return

    @around(module.PipelineStage, "_warmup_backward_result")
    def agree(_: Any, _stage: Any, received_result: Any = None) -> Any:
        """Later stages vote as this one does on whether shapes are given or inferred."""
        return received_result

    @around(module.PipelineStage, "_recv_meta")
    def receive(original: Any, stage: Any, src_stage: int) -> Any:
        """A later stage sends back gradients shaped like this one's outputs."""
        if src_stage < stage.stage_index:
            return original(stage, src_stage)
        outputs = stage._stage_meta.outputs
        forms = (dataclasses.replace(each, requires_grad=False) if each.requires_grad else None for each in outputs)
        return module._StageBackwardMeta(backward_metas=tuple(forms))


def _name_roles(peers: Any, simulation: Simulation) -> None:
    """Of the ranks in the middle, the earliest holds the most micro-batches."""
    replicas = dist.get_world_size() // peers.size
    simulation.layout.update(parallel="pipeline", replicas=replicas if replicas > 1 else None)
    simulation.assume("The step time is the busiest stage's own work, without its waits for the others.")
    for rank in range(1, peers.size) if peers.size <= _ALL_STAGES else (1, peers.size - 1):
        peers.note_role(rank, f"it is rank {rank + 1} of {peers.size} in the pipeline")
    if peers.size > _ALL_STAGES:
        text = (
            f"Of the pipeline's {peers.size} ranks, the first two and the last ran. Those between them are taken to "
            "need no more than the second, and to pass on tensors of the shapes that it does."
        )
        simulation.find(Finding("stages-not-run", text, "wider-margin"))


def _follow_optimizer_shards(simulation: Simulation) -> None:
    @patch(f"{_REDUNDANCY}:ZeroRedundancyOptimizer._init_local_optimizer")
    def make(original: Any, optimizer: Any) -> None:
        original(optimizer)
        shares = [
            sum(weight.nbytes for group in groups for weight in group["params"] if weight.requires_grad)
            for groups in optimizer._partition_parameters()
        ]
        optimizer.process_group.peers.note_role(shares.index(max(shares)), "it has the most optimizer state")

    @patch(f"{_REDUNDANCY}:ZeroRedundancyOptimizer.consolidate_state_dict")
    def consolidate(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        def broadcast(state: Any, src_rank: int, group: Any, device: torch.device) -> Any:
            """The pickle passes through the GPU, and a receiver loads its tensors there."""
            if src_rank != dist.get_rank():
                state = _state_of(optimizer, dist.get_group_rank(group, src_rank))
            tensors = (each for own in state["state"].values() for each in own.values() if torch.is_tensor(each))
            torch.empty(sum(each.nbytes for each in tensors), dtype=torch.uint8, device=device)
            return state

        with replacing(sys.modules[_REDUNDANCY], _broadcast_object=broadcast):
            original(optimizer, *args, **kwargs)


def _state_of(optimizer: Any, rank: int) -> dict[str, Any]:
    """Another rank's state dict: each of its weights has what one of this rank's does."""
    sample: dict[str, Any] = next(iter(optimizer.optim.state.values()), {})
    numbers = itertools.count()
    groups = [{next(numbers): each for each in group["params"]} for group in optimizer._partition_parameters()[rank]]
    state = {
        number: {
            name: torch.empty_like(weight, dtype=value.dtype) if torch.is_tensor(value) and value.dim() else value
            for name, value in sample.items()
        }
        for group in groups
        for number, weight in group.items()
        if weight.requires_grad
    }
    return {"state": state, "param_groups": [{"params": list(group)} for group in groups]}
