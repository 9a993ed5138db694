"""A Trace: every allocation and release of a run, in order, each with where it came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal, NamedTuple

from memfit.core.device import Kernel

Phase = Literal["load", "forward", "backward", "optimizer", "evaluation", "execution"]
"""Only XLA has the last. There the three before evaluation only record what it then runs."""
Kind = Literal["weights", "gradients", "optimizer_state", "activations", "logits", "temporaries", "cache", "context"]


class Site(NamedTuple):
    """Where an allocation was made. In backward, module and line are those of the op being differentiated."""

    step: int
    phase: Phase
    module: str
    line: str
    script_line: str = ""
    """The innermost line of the user's own code, when a script is run."""

    @property
    def lines(self) -> str:
        return describe_line(self.line, self.script_line)


def describe_line(line: str, script_line: str) -> str:
    """The user's line, and the library's where that says more."""
    return f"{script_line} ({line})" if script_line and line and script_line != line else script_line or line


class Allocation(NamedTuple):
    """One request for memory. A kernel's scratch space has no shape or dtype."""

    size_bytes: int
    kind: Kind
    site: Site
    shape: tuple[int, ...] = ()
    dtype: str = ""
    stream: int = 0
    used_on: tuple[int, ...] = ()
    """Other streams, which must finish before its block is free again."""
    pool: int = 0
    """The private pool of a CUDA graph or a `MemPool` that it comes from, or zero."""
    is_captured: bool = False
    """It was made during a graph's capture, when a full GPU cannot empty its cache and retry."""
    restores: int | None = None
    """An earlier allocation of its pool, whose block it takes again: a graph's output, before the next is captured."""
    gpu: int = 0


class Section(NamedTuple):
    """A stretch of one step: a phase of a micro-batch, or the part of one that `place` names."""

    micro_batch: int
    phase: Phase
    place: str
    events: tuple[int, ...]
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Trace:
    allocations: tuple[Allocation, ...]
    steps: tuple[tuple[int, ...], ...]
    """The events of loading, then of each optimizer step: `i` allocates `allocations[i]`, and `~i` releases it."""
    cache_emptied_before: frozenset[int] = frozenset()
    """The allocations that follow a call to `empty_cache`."""
    synchronized_before: frozenset[int] = frozenset()
    """Those that follow the host's waiting for the device. So does the first of each step."""
    goes_on: bool = True
    """More steps like the last one follow."""
    met_full_card: bool = False
    """The program caught an out-of-memory error, so the rest holds only for the order of blocks that it met."""
    sections: tuple[Section, ...] = ()
    """One whole step again, with its kernels: the last or, for a script, a typical one. Empty if none was timed."""
    pools_released_before: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """For an allocation, the private pools whose last user has just died."""

    @property
    def gpus(self) -> list[int]:
        return sorted({allocation.gpu for allocation in self.allocations})

    def on(self, gpu: int) -> "Trace":
        """What one GPU's allocator sees of it. The allocations keep their numbers."""
        is_here = [allocation.gpu == gpu for allocation in self.allocations]
        steps = tuple(tuple(event for event in events if is_here[max(event, ~event)]) for events in self.steps)
        return replace(self, steps=steps)

    def kept_and_rise_bytes(self, events: Iterable[int]) -> tuple[int, int]:
        """What some events leave allocated, and the most that they add on the way."""
        sizes = self.allocations
        changes = (sizes[event].size_bytes if event >= 0 else -sizes[~event].size_bytes for event in events)
        levels = list(accumulate(changes, initial=0))
        return levels[-1], max(levels)

    def handed_on(self) -> dict[int, int] | None:
        """For each allocation that the last step leaves behind, the like one that it found and released.

        None if the two do not pair up, so that the step cannot simply be repeated.
        """
        made = {event for event in self.steps[-1] if event >= 0}
        released = {~event for event in self.steps[-1] if event < 0}
        left, found = sorted(made - released), sorted(released - made)
        if [self.allocations[i].size_bytes for i in left] != [self.allocations[i].size_bytes for i in found]:
            return None
        return dict(zip(left, found, strict=True))
