"""A Device: the memory that a job may use, and the facts that decide which kernels run."""

from dataclasses import dataclass, field, replace
from typing import Literal

from memfit.core.job import Recipe
from memfit.core.links import Links, collective_bytes
from memfit.core.speed import Speed

Backend = Literal["cuda", "rocm", "cpu"]
MACHINE_RAM = "this machine's RAM"


@dataclass(frozen=True)
class Device:
    name: str
    title: str
    backend: Backend
    memory_bytes: int
    """The total that PyTorch sees, which is less than the size on the box."""
    context_bytes: int
    """What the process holds outside PyTorch's allocator: the CUDA context, kernels and library handles."""
    capability: tuple[int, int]
    multiprocessors: int
    sources: dict[str, str]
    """Where each figure comes from. One that nobody measured begins with `estimated:`."""
    host_memory_bytes: int | None = None
    """The machine's RAM, where the user gives it as a second budget."""
    speed: Speed | None = None
    """Without it, no time is predicted."""
    links: Links = field(default_factory=Links)
    nvlink_bytes_per_second: float | None = None
    """The nominal rate to another card, in one direction, where it has NVLink or AMD's like of it."""
    collective_bytes: int = 0
    """What NCCL holds beside the context, once `in_layout` has said how many devices there are."""
    margin_bytes: int | None = None
    """The headroom that `fits` takes, where the user sets it."""

    def in_layout(self, recipe: Recipe, communicators: int | None = None) -> "Device":
        """`communicators` are a pipeline rank's own, once its weights are known."""
        if recipe.devices > 1 and self.sources.get("memory") == MACHINE_RAM:
            sources = self.sources | {"memory": f"a process's share of {MACHINE_RAM}"}
            return replace(self, memory_bytes=self.memory_bytes // recipe.devices, sources=sources)
        if recipe.devices == 1 or self.backend == "cpu":
            return replace(self, collective_bytes=0)
        groups = 2 if 1 < recipe.shards < recipe.devices else 1
        if recipe.parallel == "pipeline":  # All ranks; those with the same stage; and those that share a tied weight.
            groups = communicators or 1 + (recipe.copies > 1) + (recipe.devices > 2 * recipe.copies)
        may_use_nvlink = self.nvlink_bytes_per_second is not None and self.links.link != "pcie"
        return replace(self, collective_bytes=collective_bytes(may_use_nvlink, groups))

    def local_ranks(self, recipe: Recipe) -> int:
        """The processes that share one machine's RAM."""
        return min(recipe.devices, self.links.node_devices)

    @property
    def outside_bytes(self) -> int:
        """All that the process holds outside PyTorch's allocator."""
        return self.context_bytes + self.collective_bytes

    @property
    def usable_bytes(self) -> int:
        """The most that the allocator can reserve."""
        return self.memory_bytes - self.outside_bytes

    @property
    def emulates_bf16(self) -> bool:
        return self.backend == "cuda" and self.capability < (8, 0)

    @property
    def prefers_cudnn_attention(self) -> bool:
        """`check_prefer_cudnn_attention`, in PyTorch's sdp_utils.cpp: Hopper, and the data centre's Blackwell."""
        return self.backend == "cuda" and self.capability[0] in (9, 10)

    @property
    def estimated_figures(self) -> dict[str, str]:
        """The reasoning behind each figure that nobody measured."""
        mark = "estimated: "
        return {name: source.removeprefix(mark) for name, source in self.sources.items() if source.startswith(mark)}
