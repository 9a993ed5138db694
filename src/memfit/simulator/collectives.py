"""A process group with no other processes. It allocates and holds what ProcessGroupNCCL.cpp does, in torch 2.13.

On the CPU it follows ProcessGroupGloo.cpp. What the tensors hold afterwards is decided in `memfit.simulator.peers`.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.device import Family, Kernel
from memfit.simulator import fsdp, internals, peers, state, storage, streams
from memfit.simulator.device import forget_values

BACKEND = "memfit"
Tensors = list[torch.Tensor]
# Their stubs describe the calls from Python, which are not these.
_ProcessGroup: Any = dist.ProcessGroup
_Work: Any = dist.Work


class Work(_Work):  # type: ignore[misc]
    """It keeps its results alive for as long as it lives, and what it has stashed until it is waited for."""

    def __init__(self, results: Sequence[torch.Tensor] = (), source: int = -1) -> None:
        super().__init__()
        self._results, self._source = list(results), source
        self.stash: Tensors = []
        self.on_wait: list[Callable[[], object]] = []

    def wait(self, timeout: Any = None) -> bool:
        while self.on_wait:
            self.on_wait.pop()()
        self.stash.clear()
        return True

    synchronize = block_current_stream = is_completed = is_success = wait

    def result(self) -> Tensors:
        return self._results

    def get_future(self) -> Any:
        future: torch.futures.Future[Tensors] = torch.futures.Future()
        future.set_result(self._results)
        return future

    def source_rank(self) -> int:
        return self._source

    _source_rank = source_rank


class SimulatedGroup(_ProcessGroup):  # type: ignore[misc]
    """Python and C++ call these methods, by the names in torch/csrc/distributed/c10d/PyProcessGroup.hpp."""

    def __init__(self, given: Any, _: Any) -> None:
        super().__init__(given.group_rank, given.group_size)
        self.peers = peers.Peers(given.global_ranks_in_group or range(given.group_size), given.group_rank)
        self.sends_from_card = False
        """It stands for NCCL in a script. Pickled objects then pass through the card, though here they stay off it."""
        self.has_used_card = False
        self._name = self._description = ""
        self._stashes: list[tuple[weakref.ref[Work], Tensors]] = []
        self._coalesced: list[Work] | None = None

    @property
    def _device_types(self) -> list[torch.device]:
        """Loading a whole state dict asks."""
        return [torch.device("cpu"), torch.device(internals.backend_name().lower())]

    @functools.cached_property
    def _stream(self) -> streams.Stream:
        return streams.Stream()

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def barrier(self, opts: Any = None) -> Work:
        self.has_used_card |= self.sends_from_card
        streams.synchronize()
        self._release_abandoned()
        return Work()

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        """Nobody is late."""

    def broadcast(self, tensors: Tensors, options: Any = None) -> Work:
        self._carry(*tensors)
        self.peers.scatter("broadcast", tensors[0], tensors, _root(options))
        return self._start("send", tensors, [], tensors, options)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any = None) -> Work:
        pieces = inputs[0] if inputs else []
        self._carry(*outputs, *pieces)
        self.peers.scatter("scatter", outputs[0], pieces, _root(options))
        return self._start("send", pieces or outputs, pieces, outputs, options)

    def gather(self, outputs: list[Tensors], inputs: Tensors, options: Any = None) -> Work:
        pieces = outputs[0] if outputs else []
        self._carry(*inputs, *pieces)
        self.peers.note_role(_root(options), "it gathers the other ranks' tensors")
        peers.fill(pieces, inputs[0])
        return self._start("send", pieces or inputs, inputs, pieces, options)

    def allreduce(self, tensors: Tensors, options: Any = None) -> Work:
        for tensor in tensors:
            self.peers.reduce(tensor, options)
        return self._start("all-reduce", tensors, [], tensors, options)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, options: Any = None) -> Work:
        if _root(options) == self.rank():
            self.peers.reduce(tensors[0], options)
        return self._start("send", tensors, [], tensors, options)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, options: Any = None) -> Work:
        pieces, piece = outputs[0], inputs[0]
        held = self._flat(pieces)
        self._carry(piece, *pieces, *pieces)
        peers.fill(pieces, piece)
        return self._start("all-gather", pieces, [piece, *held], pieces, options)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, options: Any = None) -> Work:
        for index, piece in enumerate(inputs):
            peers.fill([of_rank[index] for of_rank in outputs], piece)
        pieces = [piece for of_rank in outputs for piece in of_rank]
        return self._start("all-gather", pieces, inputs, pieces, options)

    def all_gather_single(self, whole: torch.Tensor, piece: torch.Tensor, options: Any = None) -> Work:
        return self.all_gather_single_coalesced([whole], [piece], options)

    def all_gather_single_coalesced(self, wholes: Tensors, pieces: Tensors, options: Any = None) -> Work:
        _copies_on_cpu(wholes)
        for whole, piece in zip(wholes, pieces, strict=True):
            self._require_share(piece, whole, "output")
            peers.repeat(whole, piece)
        return self._start("all-gather", wholes, pieces, wholes, options)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any = None) -> Work:
        held = self._flat(inputs[0])
        peers.fill(outputs, inputs[0][self.rank()])
        self.peers.reduce(outputs[0], options)
        return self._start("reduce-scatter", inputs[0], [*inputs[0], *held], outputs, options)

    def reduce_scatter_single(self, piece: torch.Tensor, whole: torch.Tensor, options: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([piece], [whole], options)

    def reduce_scatter_single_coalesced(self, pieces: Tensors, wholes: Tensors, options: Any = None) -> Work:
        for piece, whole in zip(pieces, wholes, strict=True):
            self._require_share(piece, whole, "input")
            self.peers.exchange(piece, whole, [], [])
            self.peers.reduce(piece, options)
        return self._start("reduce-scatter", wholes, [*wholes, *_copies_on_cpu(wholes)], pieces, options)

    def all_to_all_single(
        self, output: torch.Tensor, sent: torch.Tensor, output_rows: Any, sent_rows: Any, options: Any = None
    ) -> Work:
        for tensor, rows in ((output, output_rows), (sent, sent_rows)):
            self._require_splits(tensor, rows)
        self.peers.exchange(output, sent, output_rows, sent_rows)
        state.current().routing.note_exchange(output.numel(), sent.numel())
        return self._start("all-to-all", [sent], [sent], [output], options)

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Work:
        peers.fill(outputs, inputs[self.rank()])
        self.peers.note_busiest(sizes := [piece.numel() for piece in inputs])
        state.current().routing.note_exchange(sum(piece.numel() for piece in outputs), sum(sizes))
        return self._start("all-to-all", inputs, inputs, outputs, options)

    # Their names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, target: int, tag: int = 0) -> Work:
        self._share_with_own_stream(tensors[0])
        self.peers.send(tensors[0], target)
        return self._start("send", tensors, [], tensors, None)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        """The values arrive with the wait, by when a rank in a ring has sent its own."""
        self._share_with_own_stream(tensors[0])
        forget_values(tensors[0])
        work = self._enqueue(Work(tensors, source))
        work.on_wait.append(functools.partial(self.peers.receive, tensors[0], source))
        return work

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, (self.rank() - 1) % self.size())

    def carry_bytes(self, size_bytes: int) -> None:
        """Of a pickle, which NCCL sends from the card."""
        if self.sends_from_card:
            self.has_used_card = True
            storage.empty((size_bytes,), torch.uint8)

    def _start_coalescing(self, device: Any) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: Any) -> Work:
        work, parts, self._coalesced = Work(), self._coalesced or [], None
        work.on_wait += [part.wait for part in reversed(parts)]
        return work

    def _start(self, family: Family, timed: Tensors, held: Tensors, results: Tensors, options: Any) -> Work:
        self.has_used_card |= self.sends_from_card or any(map(storage.is_simulated, timed[:1]))
        work = self._enqueue(Work(results))
        work.stash += [*held, *results]
        self._stashes.append((weakref.ref(work), work.stash))
        if (kernels := state.current().recorder.kernels) is not None:
            size_bytes = sum(tensor.nbytes for tensor in timed)
            kernels.append(Kernel(family, "", size_bytes, self.size(), stride=self.peers.stride))
            work.on_wait.append(functools.partial(_note_wait, kernels, len(kernels)))
        return work

    def _enqueue(self, work: Work) -> Work:
        self._release_abandoned()
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _release_abandoned(self) -> None:
        """The stash of work that nobody can wait for any more goes with the group's next call."""
        self._stashes = [(work, stash) for work, stash in self._stashes if stash and work() is not None]

    def _flat(self, pieces: Tensors) -> Tensors:
        """A list of equal tensors passes through one flat buffer."""
        if not storage.is_simulated(pieces[0]) or any(piece.shape != pieces[0].shape for piece in pieces):
            return []
        return [pieces[0].new_empty(self.size(), *pieces[0].shape)]

    def _carry(self, *tensors: torch.Tensor) -> None:
        if not storage.is_simulated(tensors[0]):
            self.carry_bytes(sum(tensor.nbytes for tensor in tensors))

    def _share_with_own_stream(self, tensor: torch.Tensor) -> None:
        self._carry(tensor)
        self.has_used_card |= storage.is_simulated(tensor)
        if storage.is_simulated(tensor) and state.current().device.backend != "cpu":
            streams.record_stream(tensor, self._stream)

    def _require_share(self, piece: torch.Tensor, whole: torch.Tensor, name: str) -> None:
        if whole.numel() != piece.numel() * self.size():
            raise ValueError(f"The {name} has {whole.numel()} elements, and not {self.size()} times {piece.numel()}.")

    def _require_splits(self, tensor: torch.Tensor, rows: Sequence[int]) -> None:
        if (len(rows), sum(rows)) != (self.size(), len(tensor)) if rows else tensor.numel() % self.size():
            split = f"as {list(rows)}" if rows else "evenly"
            raise ValueError(f"all_to_all_single cannot split {len(tensor)} rows {split} over {self.size()} ranks.")


def _root(options: Any) -> int:
    """A group's own methods also take the bare number."""
    return getattr(options, "rootRank", options or 0)


def _copies_on_cpu(wholes: Tensors) -> Tensors:
    """gloo gathers and reduces in a copy of the whole tensor."""
    on_cpu = state.current().device.backend == "cpu"
    return [torch.empty_like(whole) for whole in wholes if on_cpu and storage.is_simulated(whole)]


def _note_wait(kernels: list[Kernel], count: int) -> None:
    """With no work queued in between, nothing hides the collective's time."""
    if len(kernels) == count and state.current().recorder.stream == 0:
        kernels[-1] = kernels[-1]._replace(is_awaited=True)


@functools.cache
def register() -> None:
    devices = ["cpu", internals.backend_name().lower()]
    dist.Backend.register_backend(BACKEND, SimulatedGroup, extended_api=True, devices=devices)
    peers.install()


@contextmanager
def among_ranks(world_size: int, rank: int = 0) -> Iterator[None]:
    """Be one of so many. Where rows do not divide evenly, the first rank's shards are the largest."""
    register()
    state.current().rank = rank
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
    try:
        with fsdp.simulated(), internals.never_pinning():
            yield
    finally:
        dist.destroy_process_group()
