"""How a model is divided among devices: the Mesh of any strategy, and a pipeline's Partition into stages.

A partition's timetable is here too, since running, predicting and reporting must all use the same one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

from memfit.core.errors import InputError

PipelineSchedule = Literal["sequential", "gpipe", "1f1b", "interleaved", "async"]
Staleness = Literal["stale", "stash", "predict"]
Direction = Literal["forward", "backward"]
_DIRECTIONS: tuple[Direction, ...] = "forward", "backward"


class Mesh(NamedTuple):
    """The number of devices along each axis. Later axes join nearer ranks.

    The product of all but `expert` is `Recipe.devices`.
    """

    data: int = 1
    """Each has a copy of the weights, and micro-batches of its own."""
    shard: int = 1
    """Each has a slice of every weight, and micro-batches of its own."""
    pipeline: int = 1
    """Each has some of the blocks, and every micro-batch passes through them all."""
    context: int = 1
    """Each has a part of every sequence. Where weights are sharded, they are sharded along this axis too."""
    tensor: int = 1
    """Each has a slice of every matmul."""
    expert: int = 1
    """Each has some of the experts. These are neighbours along the `data` and `shard` axes."""


@dataclass(frozen=True)
class Crossing:
    """An output of an earlier part that a later stage needs. Its shape is that of the batch that was planned for."""

    part: str
    output: int
    shape: tuple[int, ...]
    dtype: str
    needs_gradient: bool


@dataclass(frozen=True)
class Stage:
    rank: int
    parts: tuple[str, ...]
    """Modules, in the order in which forward calls them. A second call of one is `name#2`."""
    depth: int = 0
    """The stages that follow it."""
    sends: tuple[Crossing, ...] = ()
    forward_seconds: float = 1.0
    backward_seconds: float = 2.0
    """Predicted for one micro-batch. They decide the order of a rank's work, and never its result."""

    def seconds(self, phase: Direction) -> float:
        return self.forward_seconds if phase == "forward" else self.backward_seconds


@dataclass(frozen=True)
class Partition:
    stages: tuple[Stage, ...]

    @property
    def parts(self) -> list[str]:
        return [part for stage in self.stages for part in stage.parts]

    @property
    def ranks(self) -> int:
        return 1 + max(stage.rank for stage in self.stages)

    def has_parts_inside(self, module: str) -> bool:
        return any(part.startswith(f"{module}.") for part in self.parts)

    @classmethod
    def read(cls, fields: Any) -> "Partition":
        """Only each stage's rank and parts count. The rest follows from them, and is worked out again at each use."""
        stages = fields.get("stages") if isinstance(fields, dict) else None
        if not isinstance(stages, list) or not stages:
            raise InputError('it is an object with a list of "stages".')
        for number, stage in enumerate(stages):
            rank, parts = (stage.get(name) if isinstance(stage, dict) else None for name in ("rank", "parts"))
            if type(rank) is not int or not 0 <= rank < len(stages):
                raise InputError(f"stages[{number}].rank is a whole number from 0 to {len(stages) - 1}.")
            if not (isinstance(parts, list) and parts and all(isinstance(part, str) for part in parts)):
                raise InputError(f"stages[{number}].parts is a list of one or more names of modules.")
        partition = cls(tuple(Stage(stage["rank"], tuple(stage["parts"])) for stage in stages))
        if idle := set(range(partition.ranks)) - {stage.rank for stage in partition.stages}:
            raise InputError(f"rank {min(idle)} has no stage.")
        return partition


def module_name(part: str) -> str:
    return part.partition("#")[0]


class Turn(NamedTuple):
    phase: Direction
    stage: int
    micro_batch: int
    start_seconds: float
    end_seconds: float


class Delivery(NamedTuple):
    """A message that one stage's turn has made goes to the stage that follows it in that phase."""

    phase: Direction
    sender: int

    @property
    def receiver(self) -> int:
        return self.sender + (1 if self.phase == "forward" else -1)

    @classmethod
    def to(cls, stage: int, phase: Direction) -> "Delivery":
        return cls(phase, stage - (1 if phase == "forward" else -1))


def with_deliveries(turns: Sequence[Turn], stages: int) -> list[Turn | Delivery]:
    """One order for all ranks, in which each message is delivered as the turn that makes it ends."""
    events: list[tuple[float, int, Turn | Delivery]] = []
    for turn in turns:
        events.append((turn.start_seconds, len(events), turn))
        if 0 <= (delivery := Delivery(turn.phase, turn.stage)).receiver < stages:
            events.append((turn.end_seconds, len(events), delivery))
    return [event for *_, event in sorted(events)]


def most_in_flight(schedule: str, depth: int, ranks: int, micro_batches: int) -> int:
    """The micro-batches whose activations a stage may hold at once."""
    limit = {"sequential": 1, "gpipe": micro_batches, "async": 2 * depth + 1}
    return min(limit.get(schedule, min(depth + 1, 2 * ranks)), micro_batches)


def lags(stage: int, stages: int) -> tuple[int, int]:
    """Under `async`, the ticks from a micro-batch's entry to its forward and to its backward in that stage."""
    return stage, 2 * (stages - 1) - stage


def timetable(stages: Sequence[Stage], schedule: str, micro_batches: int) -> list[Turn]:
    """By start. Whichever turn can start first does, and of those a backward, and then the oldest micro-batch."""
    ranks, last = 1 + max(stage.rank for stage in stages), len(stages) - 1
    limits = [most_in_flight(schedule, last - number, ranks, micro_batches) for number in range(len(stages))]
    ends: dict[Direction, list[list[float]]] = {phase: [[] for _ in stages] for phase in _DIRECTIONS}
    free_seconds, turns = [0.0] * ranks, []

    def end_of(phase: Direction, stage: int, micro_batch: int) -> float:
        done = ends[phase][stage]
        return 0.0 if micro_batch < 0 else done[micro_batch] if micro_batch < len(done) else math.inf

    def ready_seconds(phase: Direction, stage: int, micro_batch: int) -> float:
        if micro_batch == micro_batches:
            return math.inf
        if phase == "forward":
            has_room = end_of("backward", stage, micro_batch - limits[stage])
            return max(has_room, end_of("forward", stage - 1, micro_batch) if stage else 0)
        if stage < last:
            return end_of("backward", stage + 1, micro_batch)
        return end_of("forward", last, micro_batches - 1 if schedule == "gpipe" else micro_batch)

    for _ in range(2 * len(stages) * micro_batches):
        start, phase, micro_batch, number = min(
            (max(ready_seconds(phase, number, len(done)), free_seconds[stages[number].rank]), phase, len(done), number)
            for phase, by_stage in ends.items()
            for number, done in enumerate(by_stage)
        )
        stage = stages[number]
        end = free_seconds[stage.rank] = start + stage.seconds(phase)
        ends[phase][number].append(end)
        turns.append(Turn(phase, number, micro_batch, start, end))
    return turns


def async_timetable(stages: Sequence[Stage], micro_batches: int) -> list[Turn]:
    """By tick, from an empty pipeline. The next step's micro-batches would follow these with no gap."""
    ends: dict[tuple[str, int, int], float] = {}
    free_seconds, turns = dict.fromkeys((stage.rank for stage in stages), 0.0), []
    for tick, (number, stage) in product(range(micro_batches + 2 * len(stages) - 2), enumerate(stages)):
        for phase, lag, sender in zip(_DIRECTIONS, lags(number, len(stages)), (number - 1, number + 1), strict=True):
            if 0 <= (micro_batch := tick - lag) < micro_batches:
                start = max(free_seconds[stage.rank], ends.get((phase, sender, micro_batch), 0))
                end = ends[phase, number, micro_batch] = free_seconds[stage.rank] = start + stage.seconds(phase)
                turns.append(Turn(phase, number, micro_batch, start, end))
    return turns
