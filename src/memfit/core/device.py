"""A Device: the memory that a job may use, how fast it works, its links to others, and which kernels it runs."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from memfit.core.errors import InputError
from memfit.core.job import Recipe
from memfit.core.options import COUNT, Reader, flag, read_options, split_list
from memfit.core.units import KIB, MIB, parse_bytes

Backend = Literal["cuda", "rocm", "cpu"]
MACHINE_RAM = "this machine's RAM"

_RATE = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*([MG])(B|b|bit)(?:/s|ps)")
_SIZES = Reader(lambda value: tuple(map(parse_bytes, split_list(value))), "SIZE[,...]")

# NCCL 2.27, src/init.cc, `computeBuffSizes`: each connection has a buffer for each of three protocols.
_CONNECTION_BYTES = 4 * MIB + 512 * KIB + 4800 * KIB
_CONNECTIONS = 4  # For each channel: one in the ring, and up to three in the tree.
_PCIE_CHANNELS, _NVLINK_CHANNELS = 4, 32
_PROCESS_BYTES = 1024 * MIB  # A judgement: Python, torch and transformers take half of it before CUDA loads.
_KERNELS_BYTES = 128 * MIB  # A guess.
# From each compute capability on: `max_shared_memory_per_block_optin`, in NVIDIA/cccl@004ad198's arch_traits.h.
_SHARED_KIB = {(0, 0): 48, (7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (9, 0): 227, (12, 0): 99}
_ROCM_SHARED_KIB = 64


def bytes_per_second(rate: str) -> float:
    match = _RATE.fullmatch(rate)
    if not match or not float(match[1]):
        raise InputError(f"{rate!r} is not a rate. Write it like 25GB/s for bytes, or 100Gbit/s for bits.")
    return float(match[1]) * {"M": 1e6, "G": 1e9}[match[2]] / (1 if match[3] == "B" else 8)


def _read_rate(value: Any) -> str:
    bytes_per_second(rate := str(value).strip())
    return rate


def _read_link(value: Any) -> str:
    kind = str(value).strip().lower()
    if kind in ("pcie", "nvlink"):
        return kind
    if not kind[:1].isdigit():
        raise InputError(f"{value!r} is not known. Give pcie, nvlink, or a rate such as 25GB/s.")
    return _read_rate(value)


@dataclass(frozen=True)
class Links:
    """How devices are connected."""

    link: str | None = flag(
        None, Reader(_read_link, "pcie|nvlink|RATE"), "Between one machine's GPUs. The GPU's fastest when absent."
    )
    network: str = flag("100Gbit/s", Reader(_read_rate, "RATE"), "Between machines. All the GPUs of one share it.")
    node_devices: int = flag(8, COUNT, "Devices in each machine.")
    memories: tuple[int, ...] = flag((), _SIZES, "pipeline: the memory of each of its GPUs, where they differ.")

    def __post_init__(self) -> None:
        read_options(self)


def collective_bytes(over_nvlink: bool, groups: int) -> int:
    """An estimate of what NCCL holds outside PyTorch's allocator, with a communicator for each of some `groups`."""
    channels = _NVLINK_CHANNELS if over_nvlink else _PCIE_CHANNELS
    return _KERNELS_BYTES + groups * channels * _CONNECTIONS * _CONNECTION_BYTES


def _communicators(recipe: Recipe) -> int:
    """The process groups in which one rank uses NCCL."""
    mesh = recipe.mesh
    sharded = recipe.shards
    copied = mesh.data * mesh.shard * mesh.context // sharded  # The parts of a sequence sum their gradients too.
    axes = sum(size > 1 for size in (sharded, copied, mesh.pipeline, mesh.context, mesh.tensor, mesh.expert))
    neighbours = min(mesh.pipeline - 1, 2)  # An end has one, and the other end if they share a weight.
    has_copied_experts = 1 < mesh.expert < recipe.copies
    # The loss and the gradients' norm are summed over all the ranks, which none of those groups then spans.
    has_world = 1 < mesh.tensor < recipe.devices or recipe.parallel in ("zero1", "zero2")  # Their engine clones it.
    return axes + neighbours + has_copied_experts + has_world


Family = Literal[
    "product",  # A matmul or a convolution. Calibration files store these names.
    "attention",
    "attention-backward",
    "arithmetic",
    "strided",
    "selection",
    "transcendental",
    "softmax",
    "norm",
    "reduction",
    "random",
    "indexing",
    "adam",
    "to-host",
    "to-device",
    "on-host",
    "all-gather",
    "reduce-scatter",
    "all-reduce",
    "all-to-all",
    "send",  # Or a broadcast, or a receive that no send pairs with.
]
COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "send")


class Kernel(NamedTuple):
    """The work of one op."""

    family: Family
    dtype: str
    size_bytes: int
    """All that it reads and writes. For a collective, the whole tensor; for all-to-all, all that this rank sends."""
    work: int
    """FLOPs for matmuls and attention. For a collective, its ranks. For the rest, its largest tensor's elements."""
    is_intercepted: bool = False
    """It passed through a dispatch mode in Python, as under selective checkpointing."""
    is_graphed: bool = False
    """It is replayed in a CUDA graph, so the host does not launch it."""
    stride: int = 1
    """For a collective, how far apart the neighbouring ranks of its group are."""
    is_awaited: bool = False
    """The next op needs this collective's result, so no compute hides it."""


@dataclass(frozen=True)
class Speed:
    """Rates that are really reached, not the peaks of a datasheet."""

    basis: str
    """Where they come from. It completes "The time is predicted from ..."."""
    launch_seconds: float
    """The host's time for each op: Python, the dispatcher and autograd."""
    memory_bytes_per_second: float
    work_per_second: dict[str, float]
    """By `family/dtype`, or by family alone. A family that is absent is bound by memory only."""
    link_bytes_per_second: float | None = None
    """To or from the host. None for the CPU."""
    cached_bytes_per_second: float | None = None
    """For tensors that fit in a CPU's cache."""
    fresh_bytes_per_second: float | None = None
    """How fast the system maps new pages for the CPU's allocator."""
    product_bytes_per_second: dict[str, float] = field(default_factory=dict)
    """By dtype: how fast a matmul reads its operands, which is what slows a thin one."""


# A guess at eight recent cores, in round figures. Only their ratios decide between recipes.
CPU_SPEED = Speed(
    basis="default rates for a CPU, which may be several times off; `memfit calibrate` measures this one",
    launch_seconds=10e-6,
    memory_bytes_per_second=40e9,
    cached_bytes_per_second=150e9,
    fresh_bytes_per_second=8e9,
    work_per_second={
        "product": 400e9,
        "product/float16": 100e9,
        "attention": 300e9,
        "attention-backward": 300e9,
        **dict.fromkeys(("strided", "selection", "transcendental", "softmax", "norm", "indexing"), 4e9),
        "random": 0.3e9,
    },
)

# The shares of a datasheet's peaks that are taken as reached. None was fitted to a measurement.
_MATMUL_SHARE, _ATTENTION_SHARE, _MEMORY_SHARE, LINK_SHARE = 0.7, 0.45, 0.8, 0.75
_LAUNCH_SECONDS = 12e-6


def datasheet_speed(name: str, row: dict[str, float]) -> Speed:
    """`row` is a table of speeds.toml."""
    peaks = {"float32": row["fp32_tflops"], "float16": row["fp16_tflops"], "bfloat16": row["bf16_tflops"]}
    shares = {"product": _MATMUL_SHARE, "attention": _ATTENTION_SHARE, "attention-backward": _ATTENTION_SHARE}
    rates = {f"{family}/{dtype}": share * peaks[dtype] * 1e12 for family, share in shares.items() for dtype in peaks}
    return Speed(
        basis=f"the peak rates of {name}, never checked on that GPU; `memfit calibrate` there measures them",
        launch_seconds=_LAUNCH_SECONDS,
        memory_bytes_per_second=_MEMORY_SHARE * row["memory_gb_per_second"] * 1e9,
        work_per_second=rates | {family: rates[f"{family}/float32"] for family in shares},
        link_bytes_per_second=LINK_SHARE * row["link_gb_per_second"] * 1e9,
    )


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
    """The nominal rate to another GPU, in one direction, where it has NVLink or AMD's equivalent."""
    collective_bytes: int = 0
    """What NCCL holds beside the context, once `in_layout` has said how many devices there are."""
    margin_bytes: int | None = None
    """The headroom that `fits` takes, where the user sets it."""

    def in_layout(self, recipe: Recipe, communicators: int | None = None) -> "Device":
        """As one rank has it. `communicators` are the rank's own count, where that depends on its weights."""
        if recipe.devices > 1 and self.sources.get("memory") == MACHINE_RAM:
            sources = self.sources | {"memory": f"a process's share of {MACHINE_RAM}"}
            return replace(self, memory_bytes=self.memory_bytes // recipe.devices, sources=sources)
        if recipe.devices == 1 or self.backend == "cpu":
            return replace(self, collective_bytes=0)
        return with_nccl(self, communicators or _communicators(recipe))

    def local_ranks(self, recipe: Recipe) -> int:
        """The processes that share one machine's RAM."""
        return min(recipe.devices, self.links.node_devices)

    def host_room_bytes(self, recipe: Recipe) -> float:
        """The host RAM that tensors may take and leave room for their processes, unless the user sets the margin."""
        processes_bytes = self.local_ranks(recipe) * _PROCESS_BYTES if self.margin_bytes is None else 0
        return (self.host_memory_bytes or math.inf) - processes_bytes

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
    def max_shared_bytes(self) -> int:
        """The most shared memory that one block of a kernel can have."""
        nearest = max(capability for capability in _SHARED_KIB if capability <= self.capability)
        return (_ROCM_SHARED_KIB if self.backend == "rocm" else _SHARED_KIB[nearest]) * KIB

    @property
    def prefers_cudnn_attention(self) -> bool:
        """`check_prefer_cudnn_attention`, in PyTorch's sdp_utils.cpp: Hopper, and the data centre's Blackwell."""
        return self.backend == "cuda" and self.capability[0] in (9, 10)

    @property
    def estimated_figures(self) -> dict[str, str]:
        """The reasoning behind each figure that nobody measured."""
        mark = "estimated: "
        return {name: source.removeprefix(mark) for name, source in self.sources.items() if source.startswith(mark)}


def with_nccl(device: Device, groups: int) -> Device:
    """With a communicator for each of so many groups."""
    may_use_nvlink = device.nvlink_bytes_per_second is not None and device.links.link != "pcie"
    return replace(device, collective_bytes=collective_bytes(may_use_nvlink, groups))
