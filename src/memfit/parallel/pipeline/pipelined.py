"""One rank of a pipeline: its weights, its turns, and the gradients that it shares with other ranks."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from memfit.core.job import Recipe
from memfit.core.timetable import Turn, timetable
from memfit.parallel.pipeline.messages import Message, StandIns
from memfit.parallel.pipeline.parts import holders
from memfit.parallel.pipeline.post import Post
from memfit.parallel.pipeline.stages import Stages
from memfit.parallel.spread import Spread
from memfit.savers.forwards import bare_model

_Result = TypeVar("_Result")


class Pipelined(Spread):
    def __init__(
        self, model: Any, recipe: Recipe, device: torch.device, post: Post, move: Callable[[Any], object]
    ) -> None:
        """The model is on the host. Only this rank's weights go to the device, and stand-ins replace the rest."""
        assert recipe.partition is not None
        self.stages, self._post, self._device = recipe.partition.stages, post, device
        self._schedule, self.ranks_per_copy = recipe.schedule or "1f1b", recipe.partition.ranks
        self._first_rank = post.rank - post.rank % self.ranks_per_copy
        self.own_stages = [n for n, stage in enumerate(self.stages) if self._first_rank + stage.rank == post.rank]
        self._everyone = tuple(range(recipe.devices))
        self._holders = {
            weight: tuple(rank for rank in self._everyone if rank % self.ranks_per_copy in ranks)
            for weight, ranks in holders(model, recipe.partition).items()
        }
        self._shared = [weight for weight, ranks in self._holders.items() if weight.requires_grad and len(ranks) > 1]
        groups = sorted({self._everyone, *(self._holders[weight] for weight in self._shared)})
        post.open_groups(groups)
        self.communicators = sum(post.rank in group for group in groups)
        stand_ins = StandIns(device)
        for weight in self._holders:
            if not self.holds(weight):
                weight.data = stand_ins.like(weight)
        move(model)
        self._runner = Stages(bare_model(model), recipe.partition, device)
        self._in_flight: dict[tuple[int, int], tuple[Message, Callable[[], Any]]] = {}
        self._recomputes = recipe.staleness is not None
        self.turns = functools.cache(self._turns)

    def holds(self, weight: torch.nn.Parameter) -> bool:
        return self._post.rank in self._holders[weight]

    def _turns(self, micro_batches: int) -> list[Turn]:
        return [turn for turn in timetable(self.stages, self._schedule, micro_batches) if turn.stage in self.own_stages]

    def forward(self, stage: int, micro_batch: int, loss_of: Callable[[], torch.Tensor], seed: int) -> None:
        received = self._receive(stage)
        if self._recomputes and stage < len(self.stages) - 1:
            with torch.no_grad():
                self._run_and_send(stage, loss_of, received, seed)
            self._in_flight[stage, micro_batch] = (
                received,
                functools.partial(self._runner.run, stage, loss_of, received, seed),
            )
        else:
            result = self._run_and_send(stage, loss_of, received, seed)
            self._in_flight[stage, micro_batch] = received, lambda: result

    def backward(self, stage: int, micro_batch: int) -> None:
        received, get_result = self._in_flight.pop((stage, micro_batch))
        result = get_result()
        if isinstance(result, Message):
            gradients = self._post.receive(self._rank_of(stage + 1), stage, "backward", self._device).tensors
            torch.autograd.backward([result.tensors[place] for place in gradients], list(gradients.values()))
        else:
            result.backward()
        if stage:
            back = {place: tensor.grad for place, tensor in received.tensors.items() if tensor.grad is not None}
            self._post.send(Message(back), self._rank_of(stage - 1), stage - 1, "backward")

    def wait_for_messages(self) -> None:
        self._post.finish()

    def predict(self, forward: Callable[[], _Result]) -> _Result | None:
        results = [self._run_and_send(stage, forward, self._receive(stage), seed=0) for stage in self.own_stages]
        self._post.finish()
        return None if isinstance(results[-1], Message) else results[-1]

    def add_up_gradients(self) -> None:
        """Of weights that are tied across ranks, or that each replica holds."""
        self._post.finish(only_older=self._recomputes)
        is_used = self._post.on_any_rank([weight.grad is not None for weight in self._shared])
        for weight in filter(self.holds, itertools.compress(self._shared, is_used)):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            self._post.add_up(weight.grad, self._holders[weight])

    def gradient_norm(self) -> torch.Tensor:
        """Over the whole model, with each weight counted once."""
        counted = (weight for weight, ranks in self._holders.items() if ranks[0] == self._post.rank)
        gradients = [weight.grad for weight in counted if weight.grad is not None]
        square = torch.nn.utils.get_total_norm(gradients).to(self._device, torch.float32).square()
        self._post.add_up(square, self._everyone)
        return square.sqrt()

    def _receive(self, stage: int) -> Message:
        if stage == 0:
            return Message()
        received = self._post.receive(self._rank_of(stage - 1), stage, "forward", self._device)
        if self._recomputes and torch.is_grad_enabled():  # Its sender kept no graph, and so could not say.
            for crossing in self.stages[stage - 1].sends:
                if (tensor := received.tensors.get((crossing.part, crossing.output))) is not None:
                    tensor.requires_grad_(crossing.needs_gradient)
        return received

    def _run_and_send(self, stage: int, forward: Callable[[], Any], received: Message, seed: int) -> Any:
        result = self._runner.run(stage, forward, received, seed)
        if isinstance(result, Message):
            self._post.send(result, self._rank_of(stage + 1), stage + 1, "forward")
        return result

    def _rank_of(self, stage: int) -> int:
        return self._first_rank + self.stages[stage].rank
