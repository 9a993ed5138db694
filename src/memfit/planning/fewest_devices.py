"""When one device is not enough: the fewest that are."""

import dataclasses
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator

from memfit.core.limits import MAX_DEVICES
from memfit.core.plan import Advice
from memfit.planning.layouts import leanest_search
from memfit.planning.problem import Problem
from memfit.planning.splits import Split, shared_out, splits_of
from memfit.reports.flags import spell_options


def on_fewest_devices(
    problem: Problem, splits: list[Split], on_one: Advice, fastest: Callable[[Problem, list[Split]], Advice]
) -> Advice:
    """Only counts that divide the global batch keep the training the same."""
    if problem.pinned.get("step_in_backward"):
        return _with_note(on_one, "--step-in-backward keeps the job on one device. Leave it out to try more.")
    divisors = (count for count, _ in splits_of(math.prod(splits[0])))
    counts = [count for count in divisors if 1 < count <= MAX_DEVICES and shared_out(splits, count)]

    def among(count: int) -> tuple[Problem, list[Split]]:
        return problem.pinning({"devices": count}), shared_out(splits, count)

    def may_fit(count: int) -> bool:
        return leanest_search(*among(count)).least_load() <= 1

    if enough := next(filter(may_fit, _falling(counts)), None):
        for count in counts[bisect_left(counts, True, hi=counts.index(enough), key=may_fit) :]:
            advice = fastest(*among(count))
            if advice.results[0].fits:
                return dataclasses.replace(advice, notes=(*_why_so_many(count, on_one), *advice.notes))
    tried = f"Nor does it fit on up to {counts[-1]} devices. " if counts else ""
    return _with_note(on_one, f"{tried}More devices need a larger --global-batch.")


def _falling(counts: list[int]) -> Iterator[int]:
    """The most, then about half, and so on. A stack of experts is padded to the ranks, so more can need more."""
    while counts:
        yield (most := counts[-1])
        counts = [count for count in counts if 2 * count <= most]


def _why_so_many(count: int, on_one: Advice) -> Iterator[str]:
    yield f"One device is not enough, and {count} are the fewest that fit and divide the global batch."
    if ways := [spell_options(each.options) for each in on_one.trade_offs if each.makes_it_fit]:
        yield f"One would do with a change to what is learned: {'; or '.join(ways)}."


def _with_note(advice: Advice, note: str) -> Advice:
    return dataclasses.replace(advice, notes=(*advice.notes, note))
