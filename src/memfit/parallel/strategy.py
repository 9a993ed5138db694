"""A Strategy: how a model is spread over a mesh of devices. A Wrapper: what a step then calls on one rank.

The caller's process asks a strategy for its mesh, so neither this file nor a strategy's own may load torch on import.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import MESH_OPTIONS, STRATEGIES, Job, Recipe
from memfit.core.options import flag_name
from memfit.core.partition import Mesh

if TYPE_CHECKING:
    import torch

    from memfit.models.quantization import Move
    from memfit.parallel.ranks import Ranks
    from memfit.parallel.shards import Holding

_Result = TypeVar("_Result")


class Wrapper:
    """This one is for a model that is whole on its device, and talks to no other."""

    is_sharded = False
    """Every rank must then call the model as often as the others, even to evaluate."""
    ranks_per_copy = 1
    """So many neighbouring ranks work on the same micro-batches."""
    ranks_per_result = 1
    """So many of them end with the same loss and outputs, or with a part of their mean."""
    seeds_per_copy = 1
    """They draw so many different dropout masks."""
    communicators: int | None = None
    """The process groups in which this rank uses NCCL, where they depend on the model."""

    def holds(self, weight: torch.nn.Parameter) -> bool:
        return True

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        """Held through its forward and backward."""
        return nullcontext()

    def train(self, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`forward` calls the model, and returns its loss."""
        return forward()

    def finish_gradients(self, weights: Sequence[torch.Tensor]) -> None:
        """After the last backward, and before the gradients are unscaled."""

    def clip(self, weights: Sequence[torch.Tensor], max_norm: float) -> None:
        import torch

        torch.nn.utils.clip_grad_norm_(weights, max_norm)

    def evaluate(self, work: Callable[[], _Result]) -> _Result:
        return work()

    def predict(self, forward: Callable[[], _Result]) -> _Result | None:
        """One call of the model, within `evaluate`. Only the rank that runs its end has a result."""
        return forward()


@dataclass(frozen=True)
class Strategy:
    """This one is a single device. Most others need only override `wrap`."""

    recipe: Recipe

    splits_model: ClassVar[bool] = False
    """No device holds the whole model, so `wrap` gets it on the host, and every block must run in every step."""
    shards_weights: ClassVar[bool] = False
    """Each device holds a slice of each weight, and the strategy does any offloading of the optimizer itself."""
    takes_mesh: ClassVar[bool] = False
    """It goes with tensor, context and expert parallelism."""
    trains: ClassVar[bool] = True
    """`memfit train` runs it. The others are only predicted and measured."""
    forecast: ClassVar[Callable[..., Forecast] | None] = None
    """In place of the estimator's `forecast_job`, where one rank does not stand for all."""
    search: ClassVar[Callable[..., Forecast | None] | None] = None
    """In place of the planner's search: `search(problem, splits, seconds_to_beat)`."""

    def mesh(self) -> Mesh:
        """It raises InputError if the recipe's flags make none."""
        recipe = self.recipe
        tensor, context, expert = (getattr(recipe, name) or 1 for name in MESH_OPTIONS)
        flags = {name: f"{flag_name(name)} {getattr(recipe, name)}" for name in MESH_OPTIONS if getattr(recipe, name)}
        inner = " times ".join(text for name, text in flags.items() if name != "expert_parallel")
        if recipe.devices % (tensor * context):
            raise InputError(f"{inner} does not divide --devices {recipe.devices}, which counts all the devices.")
        if (data := recipe.devices // (tensor * context)) % expert:
            among = f"the {data} data-parallel ranks that {inner} leaves of " * bool(inner)
            raise InputError(f"{flags['expert_parallel']} does not divide {among}--devices {recipe.devices}.")
        if (recipe.shard_group or expert) % expert:
            raise InputError(f"{flags['expert_parallel']} does not divide --shard-group {recipe.shard_group}.")
        return Mesh(data=data, context=context, tensor=tensor, expert=expert)

    def reconcile(self, job: Job) -> Job:
        """Refuse a job that the strategy cannot run, and drop from it what it does not do."""
        return job

    @property
    def places_model(self) -> bool:
        """`wrap` gets the model on the host."""
        return self.splits_model or bool(self.recipe.tensor_parallel or self.recipe.expert_parallel)

    @property
    def suits_trainer(self) -> bool:
        """The transformers Trainer wraps a model in the same way by itself."""
        return self.recipe.parallel is None

    @classmethod
    def variants(cls, devices: int, node_devices: int, accumulates: bool) -> Iterator[dict[str, Any]]:
        """The settings of its own flags that the planner tries unasked, from the least traffic to the least memory."""
        return iter(())

    def settled(self, predicted: Forecast | None, note: Callable[[str], None]) -> Recipe:
        """The recipe for a real run, with whatever only its forecast can choose."""
        return self.recipe

    def holding(self, ranks: Ranks) -> Holding | None:
        """What a rank keeps of the weights as they load, and gives when they are saved. None if it has them all."""
        return None

    def wrap(self, model: Any, job: Job, device: torch.device, ranks: Ranks, move: Move | None) -> Wrapper:
        """Only the simulator gives `move`, which must then be used in place of `Module.to`."""
        return Wrapper()

    def step_class(self) -> Any:
        """A subclass of `TrainingStep`, or None for the usual one."""
        return None

    def assumptions(self, job: Job) -> Iterator[str]:
        return iter(())

    def warnings(self, job: Job, model: Any) -> Iterator[str]:
        """`job` is as the user gave it."""
        return iter(())

    def saved_fields(self) -> dict[str, Any]:
        """How a saved run describes it."""
        return {"kind": self.recipe.parallel, "world_size": self.recipe.devices}


def strategy_of(recipe: Recipe) -> Strategy:
    return STRATEGIES[recipe.parallel](recipe) if recipe.parallel else Strategy(recipe)


def root_around(model: torch.nn.Module) -> Any:
    """What DDP and FSDP wrap: `root(work)` calls `work()`.

    So the model keeps its class, and its outputs, which may be lazy, stay out of their hooks.
    """
    import torch

    root = torch.nn.Module()
    root.model, root.forward = model, operator.call
    return root
