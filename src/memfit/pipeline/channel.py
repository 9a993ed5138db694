"""The point-to-point channel between a pipeline's ranks. Sending never waits, so no timetable can deadlock.

Messages go through the host, over gloo. Cards without NVLink mostly do that anyway, and it takes none of their memory.
"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.device import LINK_SHARE, Device, bytes_per_second
from memfit.core.job import Recipe
from memfit.core.units import round_up
from memfit.estimation.timing import LOOPBACK_BYTES_PER_SECOND
from memfit.parallel.internals import tree_map_only
from memfit.parallel.ranks import Ranks

_MESSAGE_SECONDS = 3e-4  # A guess, in round figures.
_ALIGNMENT_BYTES = 64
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
    _sent_lately: list[tuple[Any, torch.Tensor]] = field(default_factory=list)
    _sent_earlier: list[tuple[Any, torch.Tensor]] = field(default_factory=list)
    _groups: dict[tuple[int, ...], Any] = field(default_factory=dict)

    def send(self, message: Message, rank: int, stage: int, phase: str) -> None:
        """To the `stage` on that `rank`, for its turn in that `phase`."""
        forms = {place: Form.of(tensor) for place, tensor in message.tensors.items()}
        header = _host_bytes(pickle.dumps((forms, message.outputs)))
        payload = _host_bytes(_payload_bytes(forms))
        for place, slot in _slots(payload, forms):
            slot.copy_(message.tensors[place].detach())
        for piece in (_host_bytes(len(header).to_bytes(_LENGTH_BYTES)), header, payload):
            self._sent_lately.append((dist.isend(piece, rank, self.group, _tag(stage, phase)), piece))

    def receive(self, rank: int, stage: int, phase: str, device: torch.device) -> Message:
        def next_piece(size_bytes: int) -> torch.Tensor:
            dist.recv(piece := _host_bytes(size_bytes), rank, self.group, _tag(stage, phase))
            return piece

        header_bytes = int.from_bytes(next_piece(_LENGTH_BYTES).numpy())
        forms, outputs = pickle.loads(next_piece(header_bytes).numpy().data)
        tensors = {
            place: forms[place].empty(device).copy_(slot).requires_grad_(forms[place].needs_gradient)
            for place, slot in _slots(next_piece(_payload_bytes(forms)), forms)
        }
        return Message(tensors, outputs)

    def finish(self, only_earlier: bool = False) -> None:
        """Wait until all that was sent has arrived, or all that was sent before the last call of this."""
        for work, _ in self._sent_earlier + ([] if only_earlier else self._sent_lately):
            work.wait()
        self._sent_earlier[:] = self._sent_lately if only_earlier else []
        self._sent_lately.clear()

    def open_groups(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Every rank gives every group that `add_up` will be given on any."""
        self._groups.update({ranks: dist.new_group(list(ranks)) for ranks in groups})

    def add_up(self, tensor: torch.Tensor, ranks: tuple[int, ...]) -> None:
        dist.all_reduce(tensor, group=self._groups[ranks])


def message_seconds(size_bytes: int, device: Device, recipe: Recipe) -> float:
    """How long one holds up the rank at either end."""
    rate = LOOPBACK_BYTES_PER_SECOND
    if recipe.mesh.pipeline > device.links.node_devices:
        rate = min(rate, LINK_SHARE * bytes_per_second(device.links.network))
    to_host = device.speed and device.speed.link_bytes_per_second
    return _MESSAGE_SECONDS + size_bytes / (2 * rate) + (size_bytes / to_host if to_host else 0)


def _tag(stage: int, phase: str) -> int:
    return 2 * stage + (phase == "backward") + 1


def _host_bytes(content: bytes | int) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _payload_bytes(forms: dict[Place, Form]) -> int:
    return sum(round_up(form.size_bytes, _ALIGNMENT_BYTES) for form in forms.values()) or _ALIGNMENT_BYTES


def _slots(payload: torch.Tensor, forms: dict[Place, Form]) -> Iterator[tuple[Place, torch.Tensor]]:
    start = 0
    for place, form in forms.items():
        yield place, payload[start : start + form.size_bytes].view(form.dtype).view(form.shape)
        start += round_up(form.size_bytes, _ALIGNMENT_BYTES)
