"""Simulate one rank of a pipeline. Two micro-batches run, and their events are repeated in the timetable's order."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from memfit.core.device import Device, Kernel
from memfit.core.job import Job, Recipe
from memfit.core.partition import Turn, timetable
from memfit.core.trace import Allocation
from memfit.estimation.estimator import simulate_job
from memfit.estimation.forecast import SimulatedRun
from memfit.estimation.timing import saver_overhead, seconds_in_layout
from memfit.models.sources import ModelSource
from memfit.pipeline.channel import Channel, Form, Message, message_seconds
from memfit.pipeline.dataflow import Dataflow
from memfit.simulator import state
from memfit.simulator.device import forget_values

_MICRO_BATCHES = 2


@dataclass(frozen=True, kw_only=True)
class _SimulatedChannel(Channel):
    """What arrives has the shapes that the dataflow says, and unknown values."""

    starts: list[int]
    in_training: Dataflow
    in_evaluation: Dataflow | None

    def send(self, message: Message, rank: int, stage: int, phase: str) -> None:
        state.current().recorder.synchronize()

    def receive(self, rank: int, stage: int, phase: str, device: torch.device) -> Message:
        flow = self.in_training if torch.is_grad_enabled() else self.in_evaluation
        assert flow is not None
        if phase == "backward":
            sent = flow.crossing(self.starts[stage + 1]).items()
            return Message({place: _unknown(form, device) for place, form in sent if form.needs_gradient})
        crossing = flow.crossing(self.starts[stage]).items()
        tensors = {place: _unknown(form, device).requires_grad_(form.needs_gradient) for place, form in crossing}
        return Message(tensors, dict(zip(flow.parts[: self.starts[stage]], flow.outputs, strict=False)))

    def open_groups(self, groups: Sequence[tuple[int, ...]]) -> None:
        """There are no other ranks."""

    def add_up(self, tensor: torch.Tensor, ranks: tuple[int, ...]) -> None:
        forget_values(tensor)
        if (kernels := state.current().recorder.kernels) is not None:
            kernels.append(Kernel("all-reduce", "", tensor.nbytes, len(ranks)))


def _unknown(form: Form, device: torch.device) -> torch.Tensor:
    forget_values(tensor := form.empty(device))
    return tensor


class SimulatedRank:
    def __init__(
        self,
        source: ModelSource,
        job: Job,
        recipe: Recipe,
        device: Device,
        rank: int,
        flows: tuple[Dataflow, Dataflow | None],
    ) -> None:
        assert recipe.partition is not None
        self._recipe, self._stages, self._rank, self._flow = recipe, recipe.partition.stages, rank, flows[0]
        self._starts = list(accumulate((len(stage.parts) for stage in self._stages), initial=0))
        one_by_one = dataclasses.replace(recipe, schedule="sequential")
        channel = _SimulatedChannel(rank, starts=self._starts, in_training=flows[0], in_evaluation=flows[1])
        self._run = simulate_job(source, job, one_by_one, device, channel, _MICRO_BATCHES)
        self._turns = self._own(timetable(self._stages, "sequential", min(recipe.grad_accum, _MICRO_BATCHES)))

    def turn_seconds(self) -> dict[tuple[int, str], float]:
        """By stage and phase, with the messages at either end."""
        seconds = self._section_seconds()
        return {
            (turn.stage, turn.phase): seconds[n] + self._message_seconds(turn) for n, turn in enumerate(self._turns)
        }

    def update_seconds(self) -> float:
        return self._section_seconds()[len(self._turns)]

    def under(self, recipe: Recipe) -> SimulatedRun:
        """The whole run. `recipe` has this one's stages, with their times."""
        assert recipe.partition is not None
        turns = self._own(timetable(recipe.partition.stages, recipe.schedule or "1f1b", recipe.grad_accum))
        trace, allocations = self._run.trace, list(self._run.trace.allocations)
        steps = [trace.steps[0]]
        for number, events in enumerate(trace.steps[1:], start=1):
            starts = self._run.phase_starts[number][: len(self._turns) + 1]
            pieces = {turn[:3]: events[a:b] for turn, a, b in zip(self._turns, starts, starts[1:], strict=False)}
            repeated = _in_order(pieces, turns, allocations)
            steps.append(_possible((*events[: starts[0]], *repeated, *events[starts[-1] :])))
        whole = dataclasses.replace(trace, allocations=tuple(allocations), steps=tuple(steps), sections=())
        filled = dataclasses.replace(self._run.recipe, schedule=recipe.schedule or "1f1b", partition=recipe.partition)
        return dataclasses.replace(self._run, recipe=filled, trace=whole)

    def _own(self, turns: list[Turn]) -> list[Turn]:
        return [turn for turn in turns if self._stages[turn.stage].rank == self._rank]

    def _section_seconds(self) -> list[float]:
        trace, device, recipe = self._run.trace, self._run.device, self._recipe
        return [seconds_in_layout(each, trace, device, recipe) * saver_overhead(recipe) for each in trace.sections]

    def _message_seconds(self, turn: Turn) -> float:
        cuts = (self._starts[n] for n in (turn.stage, turn.stage + 1) if 0 < n < len(self._stages))
        sizes = (self._flow.message_bytes(cut, turn.phase) for cut in cuts)
        return sum(message_seconds(size_bytes, self._run.device, self._recipe) for size_bytes in sizes)


def _in_order(pieces: dict[Any, tuple[int, ...]], turns: list[Turn], allocations: list[Allocation]) -> Iterator[int]:
    """Later micro-batches repeat the second, with new copies of the allocations that it both makes and releases."""
    copies: dict[tuple[int, int], dict[int, int]] = {}
    for turn in turns:
        if turn.micro_batch < _MICRO_BATCHES:
            yield from pieces[turn[:3]]
            continue
        if turn.phase == "forward":
            both = {*pieces["forward", turn.stage, 1], *pieces["backward", turn.stage, 1]}
            own = sorted(event for event in both if event >= 0 and ~event in both)
            copies[turn[1:3]] = {index: len(allocations) + place for place, index in enumerate(own)}
            allocations += [allocations[index] for index in own]
        new = copies[turn[1:3]]
        events = pieces[turn.phase, turn.stage, 1]
        yield from (new[event] if event >= 0 else ~new[~event] for event in events if max(event, ~event) in new)


def _possible(events: tuple[int, ...]) -> tuple[int, ...]:
    """A release that the new order has put before its allocation waits for the end of the step."""
    coming = {event for event in events if event >= 0}
    kept: list[int] = []
    late: list[int] = []
    for event in events:
        coming.discard(event)
        (late if event < 0 and ~event in coming else kept).append(event)
    return (*kept, *late)
