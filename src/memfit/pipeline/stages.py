"""One rank of a pipeline: its weights, its turns, and the gradients that it shares with other ranks.

Every stage calls the model's own `forward`. Earlier parts replay what they returned, and a later one is never reached.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from memfit.core.errors import MemfitError
from memfit.core.job import Recipe
from memfit.core.partition import Delivery, Partition, Stage, Turn, module_name, timetable, with_deliveries
from memfit.models.parts import bare_model
from memfit.parallel.internals import tree_flatten, tree_unflatten
from memfit.parallel.ranks import Ranks
from memfit.parallel.shards import repeated_blocks
from memfit.parallel.strategy import Wrapper
from memfit.pipeline.channel import Channel, Form, Message, Place, forms_in
from memfit.pipeline.parts import holders, intercept, name_of_call
from memfit.savers.checkpointing import switch_off

_Result = TypeVar("_Result")


class _StandIns:
    """Tensors that take no room. If one ever reached the loss, that would be NaN, and the run would stop."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._scalars: dict[torch.dtype, torch.Tensor] = {}

    def like(self, tensor: Form | torch.Tensor) -> torch.Tensor:
        if (dtype := tensor.dtype) not in self._scalars:
            filling = torch.nan if dtype.is_floating_point else 0
            self._scalars[dtype] = torch.full((), filling, dtype=dtype, device=self._device)
        return self._scalars[dtype].expand(tensor.shape)


class Pipelined(Wrapper):
    def __init__(
        self, model: Any, recipe: Recipe, device: torch.device, ranks: Ranks, move: Callable[[Any], object]
    ) -> None:
        """The model is on the host. Only this rank's weights go to the device, and stand-ins replace the rest."""
        assert recipe.partition is not None
        channel = ranks if isinstance(ranks, Channel) else Channel(ranks.rank, ranks.size, ranks.group)
        self.stages, self._channel, self._device = recipe.partition.stages, channel, device
        self._schedule, self.ranks_per_copy = recipe.schedule or "1f1b", recipe.partition.ranks
        self._first_rank = channel.rank - channel.rank % self.ranks_per_copy
        self.own_stages = [n for n, stage in enumerate(self.stages) if self._first_rank + stage.rank == channel.rank]
        self._everyone = tuple(range(recipe.devices))
        self._holders = {
            weight: tuple(rank for rank in self._everyone if rank % self.ranks_per_copy in holding)
            for weight, holding in holders(model, recipe.partition).items()
        }
        self._shared = [weight for weight, ranks in self._holders.items() if weight.requires_grad and len(ranks) > 1]
        groups = sorted({self._everyone, *(self._holders[weight] for weight in self._shared)})
        channel.open_groups(groups)
        beside = (n + step for n in self.own_stages for step in (-1, 1) if 0 <= n + step < len(self.stages))
        peers = set(map(self._rank_of, beside))  # PyTorch makes a communicator for each pair that sends.
        self.communicators = sum(channel.rank in group for group in groups) + len(peers)
        stand_ins = _StandIns(device)
        for weight in self._holders:
            if not self.holds(weight):
                weight.data = stand_ins.like(weight)
        move(model)
        self._runner = _Runner(bare_model(model), recipe.partition, device)
        self._in_flight: dict[tuple[int, int], tuple[Message, Callable[[], Any]]] = {}
        self._recomputes = recipe.staleness is not None
        self.turns = functools.cache(self._turns)

    def holds(self, weight: torch.nn.Parameter) -> bool:
        return self._channel.rank in self._holders[weight]

    def _turns(self, micro_batches: int) -> list[Turn | Delivery]:
        events = with_deliveries(timetable(self.stages, self._schedule, micro_batches), len(self.stages))
        return [each for each in events if isinstance(each, Delivery) or each.stage in self.own_stages]

    def deliver(self, delivery: Delivery) -> None:
        """Every rank calls this for every message, in the same order."""
        sender, receiver = self._rank_of(delivery.sender), self._rank_of(delivery.receiver)
        if sender == self._channel.rank != receiver:
            self._channel.send(delivery, receiver)
        elif receiver == self._channel.rank != sender:
            self._channel.receive(delivery, sender, self._device)

    def forward(self, stage: int, micro_batch: int, loss_of: Callable[[], torch.Tensor], seed: int) -> None:
        received = self._receive(stage)
        recomputes = self._recomputes and stage < len(self.stages) - 1
        with torch.set_grad_enabled(not recomputes):
            result = self._run_and_send(stage, loss_of, received, seed)
        run_again = functools.partial(self._runner.run, stage, loss_of, received, seed)
        self._in_flight[stage, micro_batch] = received, run_again if recomputes else lambda: result

    def backward(self, stage: int, micro_batch: int) -> None:
        received, get_result = self._in_flight.pop((stage, micro_batch))
        result = get_result()
        if isinstance(result, Message):
            gradients = self._channel.take(Delivery.to(stage, "backward"), self._device).tensors
            torch.autograd.backward([result.tensors[place] for place in gradients], list(gradients.values()))
        else:
            result.backward()
        if stage:
            back = {place: tensor.grad for place, tensor in received.tensors.items() if tensor.grad is not None}
            self._channel.put(Delivery("backward", stage), Message(back))

    def predict(self, forward: Callable[[], _Result]) -> _Result | None:
        result = None
        for stage in range(len(self.stages)):
            if stage:
                self.deliver(Delivery.to(stage, "forward"))
            if stage in self.own_stages:
                result = self._run_and_send(stage, forward, self._receive(stage), seed=0)
        self._channel.finish()
        return None if isinstance(result, Message) else result

    def add_up_gradients(self) -> None:
        """Of weights that are tied across ranks, or that each replica holds."""
        self._channel.finish()
        is_used = self._channel.sum([weight.grad is not None for weight in self._shared]) if self._shared else []
        for weight in filter(self.holds, itertools.compress(self._shared, is_used)):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            self._channel.add_up(weight.grad, self._holders[weight])

    def gradient_norm(self) -> torch.Tensor:
        """Over the whole model, with each weight counted once."""
        counted = (weight for weight, ranks in self._holders.items() if ranks[0] == self._channel.rank)
        gradients = [weight.grad for weight in counted if weight.grad is not None]
        square = torch.nn.utils.get_total_norm(gradients).to(self._device, torch.float32).square()
        self._channel.add_up(square, self._everyone)
        return square.sqrt()

    def _receive(self, stage: int) -> Message:
        if stage == 0:
            return Message()
        received = self._channel.take(Delivery.to(stage, "forward"), self._device)
        if self._recomputes and torch.is_grad_enabled():  # Its sender kept no graph, and so could not say.
            for crossing in self.stages[stage - 1].sends:
                if (tensor := received.tensors.get((crossing.part, crossing.output))) is not None:
                    tensor.requires_grad_(crossing.needs_gradient)
        return received

    def _run_and_send(self, stage: int, forward: Callable[[], Any], received: Message, seed: int) -> Any:
        result = self._runner.run(stage, forward, received, seed)
        if isinstance(result, Message):
            self._channel.put(Delivery("forward", stage), result)
        return result

    def _rank_of(self, stage: int) -> int:
        return self._first_rank + self.stages[stage].rank


class _StageEnded(Exception):
    """Leaves the model's `forward` after a stage's last part."""


@dataclass
class _Pass:
    stage: Stage
    received: Message
    sent: Message
    seed: int
    calls: Counter[str] = field(default_factory=Counter)


class _Runner:
    def __init__(self, model: torch.nn.Module, partition: Partition, device: torch.device) -> None:
        self._stages, self._known, self._device = partition.stages, set(partition.parts), device
        self._stand_ins = _StandIns(device)
        self._pass: _Pass | None = None
        blocks = set(repeated_blocks(model))
        for name, module in model.named_modules():
            if module in blocks and partition.has_parts_inside(name):  # Its recomputation would need both stages.
                switch_off(module)
        names = [module_name(part) for part in partition.parts]
        in_blocks = {module for block in blocks for module in block.modules()}
        last = max(number for number, name in enumerate(names) if model.get_submodule(name) in in_blocks)
        for name in set(names[: last + 1]):  # What follows the blocks is always the last stage's.
            intercept(model.get_submodule(name), functools.partial(self._call, name))

    def run(self, number: int, forward: Callable[[], Any], received: Message, seed: int) -> Any:
        """What `forward` returns for the last stage. For any other, the Message for the next."""
        stage = self._stages[number]
        relayed = {place: tensor for place, tensor in received.tensors.items() if self._sends(stage, place)}
        sent = Message(relayed, dict(received.outputs))
        self._pass = _Pass(stage, received, sent, seed)
        self._reseed(seed)
        try:
            result = forward()
        except _StageEnded:
            return sent
        finally:
            self._pass = None
        if stage.depth:
            raise _depends_on_the_batch(f"never called {stage.parts[-1]}")
        return result

    def _call(self, name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (now := self._pass) is None:
            return run(*args, **kwargs)
        now.calls[name] += 1
        part = name_of_call(name, now.calls[name])
        self._pass = None  # A part may call another.
        if part in now.received.outputs:
            output = self._replayed(part, now.received)
        elif self._as_traced(part) in now.stage.parts:
            output = self._noted(part, run(*args, **kwargs), now)
        else:
            raise _depends_on_the_batch(f"called {part} out of turn")
        if now.stage.depth and part == now.stage.parts[-1]:
            raise _StageEnded
        self._pass = now
        self._reseed(now.seed + now.calls.total())
        return output

    def _as_traced(self, part: str) -> str:
        """A call that only some batches make, as LED's to embed its padding, goes with the module's first."""
        return part if part in self._known else module_name(part)

    def _sends(self, stage: Stage, place: Place) -> bool:
        return any((each.part, each.output) == (self._as_traced(place[0]), place[1]) for each in stage.sends)

    def _replayed(self, part: str, received: Message) -> Any:
        leaves, structure = tree_flatten(received.outputs[part])
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, Form):
                tensor = received.tensors.get((part, number))
                leaves[number] = self._stand_ins.like(leaf) if tensor is None else tensor
        return tree_unflatten(leaves, structure)

    def _noted(self, part: str, output: Any, now: _Pass) -> Any:
        leaves, structure = tree_flatten(output)
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and self._sends(now.stage, (part, number)):
                # Laid out as the receiver will have it, since dropout's mask follows the layout.
                leaves[number] = now.sent.tensors[part, number] = leaf.contiguous()
        now.sent.outputs[part] = forms_in(output)
        return tree_unflatten(leaves, structure)

    def _reseed(self, seed: int) -> None:
        """Dropout between two parts may run in several stages, and must draw the same mask in each."""
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _depends_on_the_batch(what: str) -> MemfitError:
    return MemfitError(
        f"The model {what}. Its dataflow depends on the batch, so a pipeline cannot split it. Use --parallel fsdp."
    )
