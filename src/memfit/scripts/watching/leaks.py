"""Find tensors that each step makes, or every Nth, and that none releases."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memfit.allocator.blocks import block_bytes
from memfit.core.forecast import Leak
from memfit.core.trace import Trace
from memfit.estimation.tracker import Step
from memfit.scripts.watching.pacing import Pacer

# A loop may rightly hold the last step's output and the next one's batch, so two rises prove nothing.
_HIGHS = 4
LONG_RUN_STEPS = 1_000_000


class _Growth(NamedTuple):
    line: str
    bytes_each: float
    steps_so_far: float
    ends_at: float
    """The step at which a branch that was taken early stops it."""


class _Held(NamedTuple):
    """What one line holds, at the end of a step at which that has changed."""

    step: int
    blocks: int
    size_bytes: int


def training_leaks(pacer: Pacer) -> list[Leak]:
    held = _held_by_line(pacer.recorder.trace(), pacer.steps)
    return [leak for gpu in sorted(held) for leak in _leaks_on(gpu, held[gpu], pacer)]


def _leaks_on(gpu: int, held_by_line: dict[str, list[_Held]], pacer: Pacer) -> list[Leak]:
    steps = pacer.steps
    found = (_growth(line, held, steps) for line, held in held_by_line.items())
    growths = sorted(filter(None, found), key=lambda growth: -growth.bytes_each)
    if not growths:
        return []
    peak_bytes = steps[-1].starts_bytes.get(gpu, 0) + max(step.rise_bytes_on(gpu) for step in steps[1:])
    spare_bytes = pacer.card.device.usable_bytes - peak_bytes
    fills_at = round(growths[0].steps_so_far) + steps_to_fill(spare_bytes, sum(each.bytes_each for each in growths))
    lasting = (each for each in growths if each.ends_at >= fills_at / 2)  # The others are emptied long before.
    ends = ((each, min(each.ends_at, pacer.planned_steps or math.inf)) for each in lasting)
    return [
        Leak("step", each.line, math.ceil(each.bytes_each), fills_at, round(end) if math.isfinite(end) else None, gpu)
        for each, end in ends
    ]


def may_fill(leak: Leak) -> bool:
    return leak.fills_at <= (leak.planned or LONG_RUN_STEPS)


def steps_to_fill(spare_bytes: int, bytes_each: float) -> int:
    return math.floor(max(spare_bytes, 0) / bytes_each) + 1


def _growth(line: str, held: list[_Held], steps: Sequence[Step]) -> _Growth | None:
    needed = _HIGHS if len(steps) >= _HIGHS else _HIGHS - 1
    highs = list(_highs(held, "blocks"))
    if len(highs) < needed:
        highs = list(_highs(held, "size_bytes"))
        if len(highs) < _HIGHS or not _is_joined(highs, steps):
            return None
    pairs = list(itertools.pairwise(highs))
    waits = [round(steps[later.step].number - steps[earlier.step].number) for earlier, later in pairs]
    settled = waits[2:] if len(waits) > _HIGHS else waits[-1:]
    threes = list(zip(waits, waits[1:], waits[2:], strict=False))
    is_each_step = (1, 1, 1) in threes
    # The last wait may span turns that were skipped.
    longest_wait = period = 1.0 if is_each_step else statistics.median_low(waits[-max(len(settled), 2) :])
    if is_whole := highs[-1].step - highs[0].step == sum(waits):  # The mean serves a leak that comes by chance.
        longest_wait, period = max(settled), statistics.mean(settled)
    ends_at = math.inf
    if len(steps) - 1 - highs[-1].step >= 2 * longest_wait or held[-1].blocks < highs[-1].blocks / 2:
        ends_at = steps[highs[-1].step + 1].number
        if ends_at - steps[highs[-1].step].number <= 1 and is_whole:  # It stopped by itself, within the trace.
            return None
    gain_bytes = statistics.median(later.size_bytes - earlier.size_bytes for earlier, later in pairs)
    # It may begin long after the line first holds something.
    first = threes.index((1, 1, 1)) if is_each_step else waits.index(round(period)) if period in waits else 0
    steps_so_far = steps[highs[first].step].number - 1 + (len(highs) - first) * period
    return _Growth(line, gain_bytes / period, steps_so_far, ends_at) if gain_bytes > 0 else None


def _is_joined(highs: list[_Held], steps: Sequence[Step]) -> bool:
    """`kept = torch.cat([kept, new])` leaves nothing old behind, but grows evenly or at every step."""
    pairs = list(itertools.pairwise(highs[-_HIGHS:]))
    if all(steps[later.step].input_size > steps[earlier.step].input_size for earlier, later in pairs):
        return False
    gains = [later.size_bytes - earlier.size_bytes for earlier, later in pairs]
    return max(gains) - min(gains) <= block_bytes(1) or len(highs) >= max(len(steps) - 1, _HIGHS + 1)


def _highs(held: list[_Held], field: str) -> Iterator[_Held]:
    highest = 0
    for each in held:
        if getattr(each, field) > highest:
            highest = getattr(each, field)
            yield each


def _held_by_line(trace: Trace, steps: Sequence[Step]) -> dict[int, dict[str, list[_Held]]]:
    """For each GPU."""
    held: dict[int, dict[str, list[_Held]]] = {}
    blocks: Counter[tuple[int, str]] = Counter()
    sizes: Counter[tuple[int, str]] = Counter()
    events, starts = itertools.chain.from_iterable(trace.steps), [0, *itertools.accumulate(map(len, trace.steps))]
    done = 0
    for number, step in enumerate(steps):
        changes: dict[int, int] = {}
        for event in itertools.islice(events, (end := starts[step.end[0]] + step.end[1]) - done):
            if changes.pop(index := max(event, ~event), None) is None:
                changes[index] = 1 if event >= 0 else -1
        done, places = end, set()
        for index, sign in changes.items():
            if (allocation := trace.allocations[index]).kind != "optimizer_state":
                places.add(place := (allocation.gpu, allocation.site.lines))
                blocks[place] += sign
                sizes[place] += sign * block_bytes(allocation.size_bytes)
        for gpu, line in places:
            held.setdefault(gpu, {}).setdefault(line, []).append(_Held(number, blocks[gpu, line], sizes[gpu, line]))
    return held
