"""A pipeline's Forecast. The graph proposes a partition, and only a simulation of each rank says that it fits."""

import dataclasses
import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import torch

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device, Kernel
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast, RankLoad
from memfit.core.job import Job, Recipe
from memfit.core.partition import Delivery, Partition, Stage, Turn, timetable, with_deliveries
from memfit.core.trace import Allocation, Site
from memfit.core.units import format_bytes
from memfit.estimation.estimator import simulate_job
from memfit.estimation.findings import worse_padding
from memfit.estimation.forecast import SimulatedRun, allowed_bytes, make_forecast, margin_bytes, shortfall
from memfit.estimation.timing import saver_overhead, seconds_in_layout
from memfit.models.sources import ModelSource
from memfit.pipeline.channel import Channel, Form, Message, message_seconds
from memfit.pipeline.graph import Dataflow, measure_graph, trace_dataflow
from memfit.pipeline.partitioners import Cutter, Graph, Placement, step_seconds
from memfit.simulator import state
from memfit.simulator.device import forget_values

_ATTEMPTS = 3
_MICRO_BATCHES = 2
_BALANCED = 1.05  # The busiest card over the mean. Above it, blocks may be cut in two.
_WORTH_MORE_STAGES = 1.02
_USUAL_CACHE_SHARE = 0.05
_NEXT_TRY_SHARE = 0.99  # Below what the graph expected, so that the same cut is not proposed again.


def forecast_pipeline(
    source: ModelSource, job: Job, recipe: Recipe, device: Device, any_padding: bool = False
) -> Forecast:
    pipeline = _Pipeline(source, job, recipe, device)
    forecast = pipeline.simulate(recipe.partition) if recipe.partition else pipeline.best()
    if any_padding and pipeline.mask_may_help:
        assert forecast.recipe.partition is not None
        unpadded = _Pipeline(source, dataclasses.replace(job, padding="none"), recipe, device)
        forecast = worse_padding(forecast, unpadded.simulate(forecast.recipe.partition))
    if forecast.verdict != "does-not-fit" or recipe.partition:
        return forecast
    return dataclasses.replace(forecast, warnings=(*forecast.warnings, *pipeline.too_large()))


def outline_pipeline(source: ModelSource, job: Job, recipe: Recipe, device: Device) -> tuple[float, float]:
    """By the graph alone: the fullest card's share of its budget, and the time of a step."""
    cutter, placement = _Pipeline(source, job, recipe, device).propose()
    return cutter.fullness(placement), cutter.step_seconds(placement) * saver_overhead(recipe)


class _Pipeline:
    def __init__(self, source: ModelSource, job: Job, recipe: Recipe, device: Device) -> None:
        self._source, self._job, self._recipe = source, job, recipe
        self._cards = list(_cards(device.in_layout(recipe), recipe.mesh.pipeline))
        least = 2 * (len(recipe.partition.stages) if recipe.partition else len(self._cards)) - 2
        if recipe.schedule == "async" and recipe.grad_accum < least:
            raise InputError(f"--schedule async needs --grad-accum {least} or more, or it drains at every step.")
        self.mask_may_help = False
        self._flow = functools.cache(self._trace)
        settings = AllocatorSettings.parse(recipe.alloc_conf)
        kept_share = 1 if device.backend == "cpu" else 1 - _USUAL_CACHE_SHARE
        self._budgets_bytes = [int(kept_share * (allowed_bytes(c, settings) - margin_bytes(c))) for c in self._cards]

    @functools.cached_property
    def graph(self) -> Graph:
        return measure_graph(self._source, self._job, self._recipe, self._cards[0], self._flow(()))

    def best(self) -> Forecast:
        """What a card turns out to lack comes off its budget, and the model is cut again."""
        forecasts: dict[Placement, Forecast] = {}
        for _ in range(_ATTEMPTS):
            cutter, placement = self.propose()
            if placement in forecasts:
                break
            forecast = forecasts[placement] = self.simulate(self._partition(placement))
            if forecast.verdict in ("fits", "unknown") or cutter.fullness(placement) > 1:
                break
            for load, expected_bytes in zip(forecast.ranks, cutter.bytes_by_rank(placement), strict=True):
                spare_bytes = load.memory_bytes - load.peak_device_bytes - margin_bytes(self._cards[load.rank])
                if load.verdict != "fits":
                    self._budgets_bytes[load.rank] = max(int(_NEXT_TRY_SHARE * expected_bytes) + min(spare_bytes, 0), 1)
        return min(forecasts.values(), key=shortfall)

    def propose(self) -> tuple[Cutter, Placement]:
        cutter, placement = self._propose(may_open=False)
        if placement:
            loads = cutter.loads(placement)
            if cutter.fullness(placement) <= 1 and max(loads) <= _BALANCED * sum(loads) / len(loads):
                return cutter, placement
        cutter, finer = self._propose(may_open=True)
        if finer is None:
            raise InputError(
                f"The model can be split into {len(cutter.cuts) - 1} stages at most, which is too few for "
                f"{len(self._cards)} devices. Give fewer, or add --replicas."
            )
        return cutter, _best(cutter, [placement, finer] if placement else [finer])

    def _propose(self, may_open: bool) -> tuple[Cutter, Placement | None]:
        recipe = self._recipe
        budgets = [max(size_bytes, 1) for size_bytes in self._budgets_bytes]
        cutter = Cutter(self.graph, budgets, recipe.schedule or "1f1b", recipe.grad_accum, may_open)
        if len(cutter.cuts) <= len(budgets) * (2 if recipe.schedule == "interleaved" else 1):
            return cutter, None
        if recipe.schedule == "interleaved":
            return cutter, cutter.interleaved()
        # Mixed-pipe's search is local, and may miss the best of its own special cases.
        mixed = cutter.mixed() if recipe.partitioner in (None, "mixed") else ()
        return cutter, _best(cutter, [cutter.contiguous(recipe.partitioner == "memory"), *mixed])

    def _partition(self, placement: Placement) -> Partition:
        ends = [self.graph.units[bound - 1] for bound in placement.bounds[1:-1]]
        parts = self._flow(tuple(unit.opens for unit in ends if unit.opens)).parts
        starts = [1 + max(n for n, part in enumerate(parts) if f"{part}.".startswith(f"{unit.last}.")) for unit in ends]
        spans = zip(placement.ranks, pairwise([0, *starts, len(parts)]), strict=True)
        return Partition(tuple(Stage(rank, tuple(parts[start:end])) for rank, (start, end) in spans))

    def _trace(self, opened: tuple[str, ...], trains: bool = True) -> Dataflow:
        recipe = self._recipe if trains else dataclasses.replace(self._recipe, batch=self._job.eval_batch or 1)
        return trace_dataflow(self._source, self._job, recipe, self._cards[0], opened, trains)

    def simulate(self, partition: Partition) -> Forecast:
        opened = tuple(filter(partition.has_parts_inside, self._flow(()).parts))
        flows = self._flow(opened), self._flow(opened, False) if self._job.eval_batch else None
        recipe = dataclasses.replace(self._recipe, partition=_with_crossings(partition, flows[0], self._flow(())))
        ranks = [_SimulatedRank(self._source, self._job, recipe, card, n, flows) for n, card in enumerate(self._cards)]
        seconds = {key: each for rank in ranks for key, each in rank.turn_seconds().items()}
        assert recipe.partition is not None
        stages = tuple(
            dataclasses.replace(stage, forward_seconds=seconds[n, "forward"], backward_seconds=seconds[n, "backward"])
            for n, stage in enumerate(recipe.partition.stages)
        )
        runs = [rank.under(dataclasses.replace(recipe, partition=Partition(stages))) for rank in ranks]
        self.mask_may_help = any(run.mask_may_help for run in runs)
        return _together(list(map(make_forecast, runs)), [rank.update_seconds() for rank in ranks])

    def too_large(self) -> Iterator[str]:
        unit = max(self.graph.units, key=lambda unit: unit.state_bytes + unit.kept_bytes + unit.rise_bytes)
        size_bytes = unit.state_bytes + unit.kept_bytes + unit.rise_bytes
        if size_bytes > max(card.usable_bytes for card in self._cards):
            yield f"{unit.last} alone needs {format_bytes(size_bytes)}, more than any GPU has. More GPUs cannot help."


def _cards(device: Device, count: int) -> Iterator[Device]:
    sizes = device.links.memories or [device.memory_bytes] * count
    if len(sizes) != count:
        raise InputError(f"--memories takes a size for each of the pipeline's {count} devices, and has {len(sizes)}.")
    if min(sizes) <= device.outside_bytes:
        raise InputError(f"--memories: a GPU needs more than {format_bytes(device.outside_bytes)} for its context.")
    return (dataclasses.replace(device, memory_bytes=size_bytes) for size_bytes in sizes)


def _best(cutter: Cutter, placements: list[Placement]) -> Placement:
    """The first is the simplest, and one with more stages must clearly beat it."""

    def cost(placement: Placement) -> tuple[float, float]:
        handicap = _WORTH_MORE_STAGES if len(placement.ranks) > len(placements[0].ranks) else 1
        return max(cutter.fullness(placement), 1), cutter.step_seconds(placement) * handicap

    return min(placements, key=cost)


def _with_crossings(partition: Partition, flow: Dataflow, whole: Dataflow) -> Partition:
    places = (f"stages[{n}].parts[{i}]" for n, stage in enumerate(partition.stages) for i in range(len(stage.parts)))
    for place, theirs, ours in zip_longest(places, partition.parts, flow.parts):
        if theirs != ours:
            found = f"{place} is {theirs}" if theirs else "it ends"
            raise InputError(
                f"The plan's partition: {found}, where the model calls {ours or 'nothing more'}. "
                "List each part once, in the order of the calls, or plan again."
            )
    starts = list(accumulate(len(stage.parts) for stage in partition.stages))
    if (tail := whole.parts[whole.blocks[-1] + 1 :]) and len(partition.stages[-1].parts) < len(tail):
        raise InputError(f"partition: the last stage must have all that follows the blocks, from {tail[0]} on.")
    last = len(starts) - 1
    return Partition(
        tuple(
            dataclasses.replace(stage, depth=last - number, sends=flow.sends(starts[number]) if number < last else ())
            for number, stage in enumerate(partition.stages)
        )
    )


def _together(forecasts: list[Forecast], update_seconds: list[float]) -> Forecast:
    recipe = forecasts[0].recipe
    assert recipe.partition is not None and recipe.schedule is not None
    stages = recipe.partition.stages
    loads = []
    for rank, each in enumerate(forecasts):
        turns = sum(stage.forward_seconds + stage.backward_seconds for stage in stages if stage.rank == rank)
        sizes = each.device.memory_bytes, each.peak_allocated_bytes, each.peak_device_bytes
        loads.append(RankLoad(rank, each.verdict, *sizes, recipe.grad_accum * turns + update_seconds[rank]))
    worst = max(range(len(forecasts)), key=lambda rank: shortfall(forecasts[rank]))
    return dataclasses.replace(
        forecasts[worst],
        worst_rank=worst,
        ranks=tuple(loads),
        step_seconds=step_seconds(stages, recipe.schedule, recipe.grad_accum) + max(update_seconds),
        assumptions=tuple(dict.fromkeys(text for each in forecasts for text in each.assumptions)),
        warnings=tuple(dict.fromkeys(text for each in forecasts for text in each.warnings)),
    )


@dataclass(frozen=True, kw_only=True)
class _SimulatedChannel(Channel):
    """What arrives has the shapes that the dataflow says, and unknown values."""

    starts: list[int]
    in_training: Dataflow
    in_evaluation: Dataflow | None

    def put(self, *_: Any) -> None:
        """Messages that wait are added to the trace once the timetable is known."""

    send = receive = put  # type: ignore[assignment]

    def take(self, delivery: Delivery, device: torch.device) -> Message:
        stage = delivery.receiver
        flow = self.in_training if torch.is_grad_enabled() else self.in_evaluation
        assert flow is not None
        if delivery.phase == "backward":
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
            kernels.append(
                Kernel(
                    "all-reduce", "", tensor.nbytes, len(ranks), stride=(ranks[-1] - ranks[0]) // max(len(ranks) - 1, 1)
                )
            )


def _unknown(form: Form, device: torch.device) -> torch.Tensor:
    forget_values(tensor := form.empty(device))
    return tensor


class _SimulatedRank:
    """Only two micro-batches run, and their events are then repeated in the timetable's order."""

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
        turns = timetable(recipe.partition.stages, recipe.schedule or "1f1b", recipe.grad_accum)
        order = with_deliveries(turns, len(self._stages))
        trace, allocations = self._run.trace, list(self._run.trace.allocations)
        steps = [trace.steps[0]]
        for number, events in enumerate(trace.steps[1:], start=1):
            starts = self._run.phase_starts[number][: len(self._turns) + 1]
            pieces = {turn[:3]: events[a:b] for turn, a, b in zip(self._turns, starts, starts[1:], strict=False)}
            repeated = self._with_messages(order, _in_order(pieces, self._own(turns), allocations), allocations, number)
            steps.append(_possible((*events[: starts[0]], *repeated, *events[starts[-1] :])))
        whole = dataclasses.replace(trace, allocations=tuple(allocations), steps=tuple(steps), sections=())
        filled = dataclasses.replace(self._run.recipe, schedule=recipe.schedule or "1f1b", partition=recipe.partition)
        return dataclasses.replace(self._run, recipe=filled, trace=whole)

    def _with_messages(
        self, order: list[Turn | Delivery], turns: Iterator[Iterable[int]], allocations: list[Allocation], step: int
    ) -> Iterator[int]:
        """A message waits on its receiver for its turn, and stays on its sender until the next one is sent."""
        waiting: defaultdict[Delivery, deque[int]] = defaultdict(deque)
        sending: list[int] = []

        def allocate(delivery: Delivery) -> int:
            size_bytes = self._flow.message_bytes(self._starts[max(delivery.sender, delivery.receiver)], delivery.phase)
            site = Site(step, delivery.phase, "(pipeline message)", "")
            allocations.append(Allocation(max(size_bytes, 1), "activations", site))
            return len(allocations) - 1

        for each in order:
            if isinstance(each, Turn):
                if self._stages[each.stage].rank == self._rank:
                    if queue := waiting[Delivery.to(each.stage, each.phase)]:
                        yield ~queue.popleft()  # The turn's own events allocate it.
                    yield from next(turns)
            elif self._stages[each.receiver].rank == self._rank:
                waiting[each].append(index := allocate(each))
                yield index
            elif self._stages[each.sender].rank == self._rank:
                yield from (~index for index in sending)
                is_kept_anyway = each.phase == "forward" and not self._recipe.staleness  # For backward.
                yield from (sending := [] if is_kept_anyway else [allocate(each)])
        yield from (~index for index in sending)

    def _own(self, turns: list[Turn]) -> list[Turn]:
        return [turn for turn in turns if self._stages[turn.stage].rank == self._rank]

    def _section_seconds(self) -> list[float]:
        trace, device, recipe = self._run.trace, self._run.device, self._recipe
        return [seconds_in_layout(each, trace, device, recipe) * saver_overhead(recipe) for each in trace.sections]

    def _message_seconds(self, turn: Turn) -> float:
        cuts = (self._starts[n] for n in (turn.stage, turn.stage + 1) if 0 < n < len(self._stages))
        sizes = (self._flow.message_bytes(cut, turn.phase) for cut in cuts)
        return sum(message_seconds(size_bytes, self._run.device, self._recipe) for size_bytes in sizes)


def _in_order(
    pieces: dict[Any, tuple[int, ...]], turns: list[Turn], allocations: list[Allocation]
) -> Iterator[Iterable[int]]:
    """Each turn's events. Later micro-batches repeat the second, with new copies of what it both makes and releases."""
    copies: dict[tuple[int, int], dict[int, int]] = {}
    for turn in turns:
        if turn.micro_batch < _MICRO_BATCHES:
            yield pieces[turn[:3]]
            continue
        if turn.phase == "forward":
            both = {*pieces["forward", turn.stage, 1], *pieces["backward", turn.stage, 1]}
            own = sorted(event for event in both if event >= 0 and ~event in both)
            copies[turn[1:3]] = {index: len(allocations) + place for place, index in enumerate(own)}
            allocations += [allocations[index] for index in own]
        new = copies[turn[1:3]]
        events = pieces[turn.phase, turn.stage, 1]
        yield [new[event] if event >= 0 else ~new[~event] for event in events if max(event, ~event) in new]


def _possible(events: tuple[int, ...]) -> tuple[int, ...]:
    """A release that the new order has put before its allocation waits for the end of the step."""
    coming = {event for event in events if event >= 0}
    kept: list[int] = []
    late: list[int] = []
    for event in events:
        coming.discard(event)
        (late if event < 0 and ~event in coming else kept).append(event)
    return (*kept, *late)
