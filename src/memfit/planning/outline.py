"""A step in outline: for each stretch of it, the memory that it keeps, how high it rises, and its time.

A stretch is one block's forward or backward, or what lies between blocks. Knobs that act on different stretches add
up, and checkpointing some blocks takes their stretches from one outline and the rest from another. So a few probes
give every combination of knobs by arithmetic alone.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from memfit.core.job import Job


class Stretch(NamedTuple):
    block: int | None
    kept_bytes: int
    rise_bytes: int
    seconds: float
    """Without the collectives that run beside it."""
    spare_seconds: float = 0
    """How much longer its work takes than those. What it lacks, other stretches of its pass may hide."""
    pass_number: int = 0

    def shifted(self, before: "Stretch", after: "Stretch") -> "Stretch":
        return Stretch(
            self.block,
            self.kept_bytes + after.kept_bytes - before.kept_bytes,
            self.rise_bytes + after.rise_bytes - before.rise_bytes,
            self.seconds + after.seconds - before.seconds,
            self.spare_seconds + after.spare_seconds - before.spare_seconds,
            self.pass_number,
        )


@dataclass(frozen=True)
class Outline:
    resident_bytes: int
    """In use as the step begins."""
    stretches: tuple[Stretch, ...]
    host_bytes: int
    offloaded_bytes: int
    """What each checkpointed block offloads to the host."""
    matmul_flops: int = 0
    """Of the shortened model. Only a probe's own outline has this and the next."""
    is_launch_bound: bool = False
    """The GPU waits for Python to queue its kernels."""

    @property
    def peak_bytes(self) -> int:
        levels = accumulate((stretch.kept_bytes for stretch in self.stretches), initial=self.resident_bytes)
        return max(level + stretch.rise_bytes for level, stretch in zip(levels, self.stretches, strict=False))

    @property
    def floor_bytes(self) -> int:
        """What backward leaves: weights, gradients and the optimizer's state. No saver of activations lowers it."""
        return self.resident_bytes + sum(stretch.kept_bytes for stretch in self.stretches)

    @property
    def seconds(self) -> float:
        passes = groupby(self.stretches, key=lambda stretch: stretch.pass_number)
        exposed = sum(max(-sum(stretch.spare_seconds for stretch in each), 0) for _, each in passes)
        return sum(stretch.seconds for stretch in self.stretches) + exposed

    def checkpointing(self, blocks: Collection[int], plain: "Outline") -> "Outline":
        """This outline checkpoints every block. The result leaves all but `blocks` as they are in `plain`."""
        stretches = tuple(
            own if own.block is None or own.block in blocks else other
            for own, other in zip(self.stretches, plain.stretches, strict=True)
        )
        return Outline(self.resident_bytes, stretches, self.host_bytes + len(blocks) * self.offloaded_bytes, 0)

    def holding(self, more_bytes: int) -> "Outline":
        return replace(self, resident_bytes=self.resident_bytes + more_bytes)

    def shifted(self, before: "Outline", after: "Outline") -> "Outline":
        """With the difference that another knob made elsewhere."""
        if before is after:
            return self
        stretches = tuple(
            own.shifted(old, new)
            for own, old, new in zip(self.stretches, before.stretches, after.stretches, strict=True)
        )
        resident_bytes = self.resident_bytes + after.resident_bytes - before.resident_bytes
        host_bytes = self.host_bytes + after.host_bytes - before.host_bytes
        return Outline(resident_bytes, stretches, host_bytes, self.offloaded_bytes)


@dataclass(frozen=True)
class Traits:
    """What a probe learns of the model, which decides the knobs that are worth trying."""

    job: Job
    """With every default filled in."""
    is_causal: bool
    predicts_tokens: bool
    blocks: int
    attention: str
    has_windows: bool
    longest_seq: int | None
    kernels_differ: bool
    """Eager and fused attention compute different things, as with Gemma 2's soft cap."""
    may_lack_fused_kernel: bool
    has_dropout: bool
    has_batch_norm: bool
    has_router_loss: bool
    model_type: str
    runs_flash: bool
    """All its attention runs on PyTorch's copy of flash-attn's kernel."""


@dataclass(frozen=True)
class Survey:
    """The whole model on one device with no savers, from which any layout's figures follow by arithmetic."""

    traits: Traits
    weight_bytes: int
    gradient_bytes: int
    trained_parameters: int
    state_bytes: int
    """The optimizer's."""
    activation_bytes: int
    """For each example, like the next three."""
    hidden_bytes: int
    """What passes from one block to the next."""
    forward_seconds: float
    backward_seconds: float
    fixed_seconds: float
    """The GPU's work for a micro-batch of any size, such as reading the weights."""
    launch_seconds: float
    """The host's for a micro-batch."""
    update_seconds: float
    key_share: float
    """Key-value heads over query heads."""
    experts: int
    expert_share: float
    """Of the weights."""
    setting: dict[str, Any] = field(default_factory=dict)
    """The attention kernel with which it was made."""


class Probe(NamedTuple):
    outline: Outline
    traits: Traits
    stranded_bytes: int
    """What the allocator reserved beyond the tensors, with the roomiest settings. Zero unless it was asked for."""
