"""FSDP2: each device holds some rows of every weight, and gathers one block at a time."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from memfit.core.errors import InputError
from memfit.core.job import LOOP_ONLY_OPTIMIZERS, Job, Recipe
from memfit.core.partition import Mesh
from memfit.parallel.mesh_strategy import MeshStrategy
from memfit.parallel.strategy import Wrapper, root_around
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.parallel.internals import forget_forward_order, use_collectives_in_place
    from memfit.parallel.quantized import quantize
    from memfit.parallel.shards import repeated_blocks
    from memfit.savers.devices import is_cpu


class FSDP(MeshStrategy):
    splits_model = shards_weights = True

    def mesh(self) -> Mesh:
        mesh, devices = super().mesh(), self.recipe.devices
        if mesh.data % (shards := self.recipe.shard_group or mesh.data):
            among = f"the {mesh.data} data-parallel ranks of " * (mesh.data < devices)
            raise InputError(f"--shard-group {shards} does not divide {among}--devices {devices}.")
        return mesh._replace(data=mesh.data // shards, shard=shards)

    def reconcile(self, job: Job) -> Job:
        if job.quantize == "int8":
            reason = "--quantize int8: its layers keep their weights outside the parameters that FSDP gathers"
        elif job.optimizer in LOOP_ONLY_OPTIMIZERS:
            reason = f"--optimizer {job.optimizer}: its state spans a weight's rows, which lie on different devices"
        else:
            return super().reconcile(job)
        raise InputError(f"--parallel fsdp cannot take {reason}. Leave that out, or use --parallel ddp.")

    @classmethod
    def variants(cls, devices: int, node_devices: int, accumulates: bool) -> Iterator[dict[str, Any]]:
        groups = [node_devices, None] if 1 < node_devices < devices and devices % node_devices == 0 else [None]
        for group, syncs, keeps in product(groups, (False, True) if accumulates else (False,), (True, False)):
            yield {"shard_group": group, "sync_each_batch": syncs, "keep_gathered": keeps}

    def spread(self, model: Any, job: Job, mesh: Any, device: Any, move: Any, experts: Any = None) -> Wrapper:
        """Each unit goes to the device whole, and all but this rank's rows are dropped."""
        from torch.distributed.fsdp import fully_shard

        if scalars := [name for name, weight in model.named_parameters() if weight.dim() == 0]:
            raise InputError(
                f"--parallel fsdp splits weights by rows, and {scalars[0]} is a single number. Use --parallel ddp."
            )
        gc.collect()  # A saver's proof leaves cycles, in which the whole weights would outlive their sharding.
        units, options = [*_own_blocks(model), root_around(model)], self._options(job, mesh, device)
        units[:0] = experts.stacks if experts else ()
        for unit in units:
            if job.quantize:
                quantize(unit, mesh.get_group("shard"), device)
            if move:
                move(unit)
            fully_shard(unit, **options | (experts.fsdp_options(unit) if experts else {}))
            if is_cpu(device):
                use_collectives_in_place(unit)
        return _Sharded(units, self.recipe)

    def _options(self, job: Job, mesh: Any, device: Any) -> dict[str, Any]:
        import torch
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

        from memfit.models.config import AUTOCAST_DTYPES

        options: dict[str, Any] = {
            "mesh": mesh[mesh.mesh_dim_names[:-1]] if self.recipe.tensor_parallel else mesh,
            "reshard_after_forward": not self.recipe.keep_gathered,
        }
        if dtype := AUTOCAST_DTYPES.get(job.precision):  # Gathering in 16 bits halves the traffic.
            options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        if "optimizer" in self.recipe.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type != "cpu")
        return options

    def assumptions(self, job: Job) -> Iterator[str]:
        mixed = ", gathered in 16 bits, with gradients summed in 32" * job.precision.startswith("amp")
        yield f"FSDP2 has a unit for each block and one for the rest{mixed}."
        yield from super().assumptions(job)

    def warnings(self, job: Job, model: Any) -> Iterator[str]:
        yield from super().warnings(job, model)
        recipe, shards = self.recipe, self.recipe.shards
        if shards > 1 and recipe.grad_accum > 1 and not recipe.sync_each_batch:
            yield (
                "During gradient accumulation, every device holds the whole gradients. "
                "--sync-each-batch shards them after each micro-batch, at the cost of more traffic."
            )
        weights = dict(model.named_parameters())
        short = {
            name: weight for name, weight in weights.items() if len(weight) < shards and not recipe.expert_parallel
        }
        if 2 * sum(weight.numel() for weight in short.values()) > sum(weight.numel() for weight in weights.values()):
            name = max(short, key=lambda name: short[name].numel())
            rows = len(short[name])
            yield (
                f"FSDP2 splits weights by rows, and {name} has only {rows}. Past {rows} devices its shards get no "
                f"smaller, and what is gathered is padded. --shard-group {math.gcd(rows, recipe.copies)} avoids the "
                "padding."
            )

    def saved_fields(self) -> dict[str, Any]:
        return super().saved_fields() | {"kind": "fsdp2", "reshard_after_forward": not self.recipe.keep_gathered}


def _own_blocks(model: Any) -> Iterator[Any]:
    """A block that shares a weight with another part stays in the root, as tied embeddings do."""

    def uses(module: Any) -> Counter[Any]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    for block in repeated_blocks(model):
        if (inside := uses(block)) and all(everywhere[weight] == count for weight, count in inside.items()):
            yield block


class _Sharded(Wrapper):
    is_sharded = True

    def __init__(self, units: list[Any], recipe: Recipe) -> None:
        self._units, self._root, self._recipe = units, units[-1], recipe

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        self._root.set_requires_gradient_sync(is_last or self._recipe.sync_each_batch)
        self._root.set_requires_all_reduce(is_last)
        yield

    def train(self, forward: Callable[[], Any]) -> Any:
        return self._root(forward)

    def evaluate(self, work: Callable[[], Any]) -> Any:
        results = []  # The root's hooks would search a returned one for tensors.
        self._root(lambda: results.append(work()))
        for unit in self._units:  # No backward follows to do it.
            unit.reshard()
            forget_forward_order(unit)
        return results[0]


STRATEGY = FSDP
