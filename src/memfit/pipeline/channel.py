"""The point-to-point channel between a pipeline's ranks.

Tensors go from device to device: over NCCL between GPUs, and over gloo between CPUs. Their shapes go ahead on the host.
NCCL has no tags, and a send occupies the GPU until it is received. So every rank makes its deliveries in one order,
which cannot deadlock even if each of them blocks.
"""

import pickle
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.device import Device, Kernel
from memfit.core.job import Recipe
from memfit.core.partition import Delivery
from memfit.estimation.timing import collective_seconds
from memfit.parallel.internals import tree_map_only
from memfit.parallel.ranks import Ranks

_MESSAGE_SECONDS = 3e-4  # A guess, in round figures.
_LENGTH_BYTES = 8  # A message is the length of its header, the header, and then its tensors.

Place = tuple[str, int]
"""A call of a part, and one leaf of what it returned."""


@dataclass(frozen=True)
class Form:
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)

    @property
    def size_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


@dataclass
class Message:
    tensors: dict[Place, torch.Tensor] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    """What each part so far returned, with a Form for each tensor. So every micro-batch may have its own shapes."""


def forms_in(output: Any) -> Any:
    return tree_map_only(torch.Tensor, Form.of, output)


@dataclass(frozen=True)
class Channel(Ranks):
    _queues: dict[Delivery, deque[Message]] = field(default_factory=lambda: defaultdict(deque))
    """On the sender, messages that wait for their delivery. On the receiver, those that wait for their turn."""
    _sending: list[tuple[Any, torch.Tensor]] = field(default_factory=list)
    _groups: dict[tuple[int, ...], Any] = field(default_factory=dict)

    def put(self, delivery: Delivery, message: Message) -> None:
        tensors = message.tensors.items()
        detached = {place: each.detach().contiguous().requires_grad_(each.requires_grad) for place, each in tensors}
        self._queues[delivery].append(Message(detached, message.outputs))

    def take(self, delivery: Delivery, device: torch.device) -> Message:
        return self._queues[delivery].popleft()

    def send(self, delivery: Delivery, rank: int) -> None:
        """It waits only for the message before."""
        self.finish()
        message = self._queues[delivery].popleft()
        header = pickle.dumps((forms_in(message.tensors), message.outputs))
        for piece in map(_host_bytes, (len(header).to_bytes(_LENGTH_BYTES), header)):
            self._sending.append((dist.isend(piece, rank, self.group), piece))
        self._sending.extend((dist.isend(each.detach(), rank), each) for each in message.tensors.values())

    def receive(self, delivery: Delivery, rank: int, device: torch.device) -> None:
        dist.recv(length := _host_bytes(_LENGTH_BYTES), rank, self.group)
        dist.recv(header := _host_bytes(int.from_bytes(length.numpy())), rank, self.group)
        forms, outputs = pickle.loads(header.numpy().data)
        tensors = {place: form.empty(device).requires_grad_(form.needs_gradient) for place, form in forms.items()}
        for tensor in tensors.values():
            dist.recv(tensor.detach(), rank)
        self._queues[delivery].append(Message(tensors, outputs))

    def finish(self) -> None:
        """Wait until what was sent has arrived."""
        for work, _ in self._sending:
            work.wait()
        self._sending.clear()

    def open_groups(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Every rank gives every group that `add_up` will be given on any."""
        self._groups.update({ranks: dist.new_group(list(ranks)) for ranks in groups})

    def add_up(self, tensor: torch.Tensor, ranks: tuple[int, ...]) -> None:
        dist.all_reduce(tensor, group=self._groups[ranks])


def message_seconds(size_bytes: int, device: Device, recipe: Recipe) -> float:
    """How long one holds up the rank at either end."""
    kernel = Kernel("send", "", size_bytes, max(recipe.mesh.pipeline, 2))
    return _MESSAGE_SECONDS + collective_seconds(kernel, device, recipe.devices) / 2


def _host_bytes(content: bytes | int) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
