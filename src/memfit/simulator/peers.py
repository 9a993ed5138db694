"""What the other ranks send. Each is taken to hold what this one does, unless a rank that ran earlier sent it.

Counts, flags and shapes keep their values, since they size tensors. Weights and gradients have none to keep.
"""

import inspect
import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.forecast import Finding
from memfit.core.messages import Topic
from memfit.core.patches import around
from memfit.core.units import KIB, MIB
from memfit.simulator import state, storage
from memfit.simulator.device import forget_values
from memfit.simulator.guesses import read
from memfit.simulator.layout import Layout
from memfit.simulator.recorder import is_users_own, reading_frame
from memfit.simulator.values import copy_of

_KNOWN_BYTES = 64 * KIB
_MESSAGE_BYTES, _MESSAGE_FLOATS = 4 * MIB, 16
_EVEN_SPLITS = 1.02


class Peers:
    """The ranks of one group. They are numbered within it, except in `ranks`."""

    def __init__(self, ranks: Sequence[int], own: int) -> None:
        self.ranks, self.own, self.size = ranks, own, len(ranks)
        self.stride = abs(ranks[-1] - ranks[0]) // (self.size - 1) if self.size > 1 else 1

    def reduce(self, tensor: torch.Tensor, options: Any) -> None:
        if not _keeps_values(tensor):
            forget_values(tensor)
        elif tensor.dtype != torch.bool and (options is None or _operation(options) == dist.ReduceOp.SUM):
            tensor.data.mul_(self.size)

    def exchange(self, output: torch.Tensor, sent: torch.Tensor, output_rows: Any, sent_rows: Any) -> None:
        """Each rank sends this one the rows that this one keeps. Otherwise it is a permutation, as round a ring."""
        self.note_busiest(sent_rows)
        if not _keeps_values(sent):
            forget_values(output)
        elif not (sent_rows or output_rows):
            repeat(output, sent.reshape(self.size, sent.numel() // self.size)[self.own])
        elif sent_rows and set(output_rows) == {sent_rows[self.own]}:
            repeat(output, sent.narrow(0, sum(sent_rows[: self.own]), sent_rows[self.own]))
        else:
            fill([output], sent)

    def scatter(self, operation: str, output: torch.Tensor, pieces: list[torch.Tensor], root: int) -> None:
        """A broadcast has one piece for all."""
        topic = self.topic(operation, root, str(output.dtype), *output.shape)
        if root == self.own:
            _send(topic, pieces)
            if operation == "scatter":
                fill([output], pieces[root])
            return
        self.note_source(root)
        _receive(topic, output, self.own if operation == "scatter" else 0)

    def send(self, tensor: torch.Tensor, target: int) -> None:
        self.note_neighbour(target)
        _send(self.topic("send", (target - self.own) % self.size, str(tensor.dtype), *tensor.shape), [tensor])

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        self.note_neighbour(source)
        _receive(self.topic("send", (self.own - source) % self.size, str(tensor.dtype), *tensor.shape), tensor, 0)

    def topic(self, *details: str | int) -> Topic:
        """Groups of one form play the same part in a mesh."""
        return self.size, self.stride, *details

    def note_role(self, rank: int, why: str) -> None:
        """Only the first rank to show a role is named. memfit's own jobs know theirs."""
        simulation = state.current()
        if simulation.runs_script and rank != self.own and why not in simulation.differing_ranks.values():
            simulation.differing_ranks.setdefault(self.ranks[rank], why)

    def note_source(self, rank: int) -> None:
        """In libraries the ranks take turns as the source, and all do the same work."""
        if is_users_own(reading_frame().f_code.co_filename):
            self.note_role(rank, "it sends to all the others")

    def note_neighbour(self, rank: int) -> None:
        self.note_role(self.size - 1, "it ends a chain of sends")
        self.note_role(rank, "it is a peer of rank 0")

    def note_busiest(self, sizes: Sequence[int]) -> None:
        """A tensor that goes whole to one rank is a permutation."""
        if sizes and sum(sizes) > max(sizes) > _EVEN_SPLITS * sizes[self.own]:
            self.note_role(sizes.index(max(sizes)), "it receives the most in an all-to-all")


def fill(outputs: Sequence[torch.Tensor], piece: torch.Tensor) -> None:
    keeps_values = _keeps_values(piece)
    for output in outputs:
        if keeps_values and output.numel() == piece.numel():
            output.data.copy_(piece.detach().reshape(output.shape))
        else:
            forget_values(output)


def repeat(whole: torch.Tensor, piece: torch.Tensor) -> None:
    if not _keeps_values(piece):
        forget_values(whole)
    elif piece.numel():
        whole.data.view(-1, piece.numel()).copy_(piece.detach().reshape(1, -1))


def _keeps_values(tensor: torch.Tensor) -> bool:
    is_data = tensor.dtype in (torch.int64, torch.int32, torch.bool) or not storage.is_simulated(tensor)
    return (is_data or tensor.nbytes <= _KNOWN_BYTES) and storage.is_known(tensor)


def _operation(options: Any) -> Any:
    return getattr(options, "reduceOp", options)


def _is_message(tensor: torch.Tensor) -> bool:
    is_weight_like = tensor.is_floating_point() and tensor.numel() > _MESSAGE_FLOATS
    return 0 < tensor.nbytes <= _MESSAGE_BYTES and not is_weight_like and not tensor.is_meta


def _send(topic: Topic, pieces: list[torch.Tensor]) -> None:
    if _is_message(pieces[0]) and not (pieces[0].is_floating_point() and len(pieces) > _MESSAGE_FLOATS):
        values = [each for piece in pieces if (each := read(piece)) is not None]
        whole = torch.stack(values).detach().view(-1).view(torch.uint8) if len(values) == len(pieces) else None
        state.current().messages.send(topic, None if whole is None else whole.numpy().tobytes())


def _receive(topic: Topic, tensor: torch.Tensor, index: int) -> None:
    simulation = state.current()
    if not _is_message(tensor):
        if not _keeps_values(tensor):
            forget_values(tensor)
    elif content := simulation.messages.receive(topic):
        _write(tensor, torch.frombuffer(bytearray(content), dtype=tensor.dtype).view(-1, *tensor.shape)[index])
    elif storage.is_simulated(tensor):
        held = read(tensor)
        if held is None or not (held > 0).any():  # It only made room, so reading it is a guess, as of any unknown.
            forget_values(tensor)
    elif not (tensor.is_floating_point() or tensor.dtype == torch.bool):
        _note_unheard(f"The integers received on the host at {simulation.where()}")


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Where it can, with no copy from the host, which would be timed."""
    if storage.is_simulated(tensor) and tensor.is_contiguous():
        target = storage.storage_of(tensor)
        if Layout.of(tensor).covers(target.size_bytes):
            target.content, target.is_unwritten = copy_of(values.clone()), False
            return
    tensor.data.copy_(values)


def _note_unheard(what: str) -> None:
    text = f"{what} come from a rank that memfit has not run, so they keep the values that they had here."
    state.current().guess(text)
    remedy = "If they size later tensors, the job may need more. Setting them on every rank would settle it."
    state.current().find(Finding("unknown-message", f"{text} {remedy}", "no-verdict"))


def install() -> None:
    """A pickle cannot be guessed, so objects are passed whole, and not as the tensors that would carry them."""
    for owner in (dist, dist.distributed_c10d):
        around(owner, "broadcast_object_list", "scatter_object_list", "send_object_list", "recv_object_list")(_objects)


def _objects(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    group: Any = given.get("group") or dist.group.WORLD
    if (peers := getattr(group, "peers", None)) is None:
        return original(*args, **kwargs)
    operation, objects = original.__name__.partition("_")[0], next(iter(given.values()))
    end = "dst" if operation == "send" else "src"
    if (other := given.get(f"group_{end}")) is None:
        other = peers.ranks.index(given.get(end) or 0)
    messages = state.current().messages
    if operation in ("send", "recv"):
        peers.note_neighbour(other)
        distance = other - peers.own if operation == "send" else peers.own - other
        topic = peers.topic("send objects", distance % peers.size, len(objects))
    else:
        peers.note_source(other)
        topic = peers.topic(f"{operation} objects", other, len(objects))
    content: bytes | None
    if is_sender := operation == "send" or (operation != "recv" and other == peers.own):
        messages.send(topic, content := pickle.dumps(given.get("scatter_object_input_list", objects)))
    else:
        content = messages.receive(topic)
    if content is None:
        _note_unheard(f"The objects received at {state.current().where()}")
    elif operation == "scatter":
        objects[0] = pickle.loads(content)[peers.own]
    elif not is_sender:
        objects[:] = pickle.loads(content)
    group.carry_bytes(len(content or b""))
    return peers.ranks[other] if operation == "recv" else None
