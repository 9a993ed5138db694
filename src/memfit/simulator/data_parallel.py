"""What `nn.DataParallel` needs of CUDA's C++ and of NCCL, from torch/csrc/cuda/comm.cpp, 2.13. Its own Python runs."""

import dataclasses
import functools
import importlib
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from memfit.core.device import collective_bytes
from memfit.core.patches import add, replace
from memfit.simulator import gpus, internals, state, streams
from memfit.simulator.call import run_op
from memfit.simulator.device import forget_values
from memfit.simulator.values import tensors_in


def install() -> None:
    add(
        torch._C,  # A CPU build has none of these names.
        _scatter=_scatter,
        _gather=_gather,
        _broadcast=_broadcast,
        _broadcast_coalesced=_broadcast_coalesced,
        _nccl_reduce=_reduce,
        _nccl_all_reduce=_reduce,
    )
    in_turn = types.SimpleNamespace(Lock=threading.Lock, Thread=_Replica)
    replace(importlib.import_module("torch.nn.parallel.parallel_apply"), threading=in_turn)


class _Replica:
    """Stands in for a replica's thread, and runs when it is started. Each has a GPU to itself, so their order can hide
    no peak.
    """

    _errors_before = 0

    def __init__(self, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._work, self._number, self._gpu = functools.partial(target, *args), args[0], args[4]

    def start(self) -> None:
        recorder = state.current().recorder
        if not self._number:
            _Replica._errors_before = len(recorder.oom_errors)
        elif len(recorder.oom_errors) > _Replica._errors_before:  # The script gets only the first error.
            return
        else:
            recorder.beside.add(self._gpu)
        name, recorder.thread.name = recorder.thread.name, "replica"  # A thread has a cuBLAS workspace of its own.
        # Nor does it inherit hooks that would offload or recompute what it saves.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with unhooked if internals.has_saved_tensors_hooks() else nullcontext():
            self._work()  # It catches every error.
        recorder.thread.name = name

    def join(self) -> None:
        """It has ended."""


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, on_streams: Sequence[Any] | None
) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    scattered = []
    for chunk, gpu, stream in zip(chunks, devices, on_streams or [None] * len(devices), strict=False):
        with streams.stream(stream):
            scattered.append(chunk.to(torch.device("cuda", gpu)))
    return scattered


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    device = torch.device("cpu") if destination == -1 else torch.device("cuda", gpus.index_of(destination))
    shape = torch.cat([torch.empty(each.shape, device="meta") for each in tensors], dim).shape
    formats = set(map(suggest_memory_format, tensors))
    memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
    whole = torch.empty(shape, dtype=tensors[0].dtype, device=device, memory_format=memory_format)
    for part, tensor in zip(whole.split([each.shape[dim] for each in tensors], dim), tensors, strict=True):
        part.copy_(tensor)
    return whole


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    copies = [tensor if gpu == tensor.get_device() else tensor.new_empty(tensor.shape, device=gpu) for gpu in devices]
    for copy in copies:
        if copy is not tensor:
            run_op(torch.ops.aten.copy_.default, copy, tensor)  # For its values. NCCL's ring sends it only once.
    if len(devices) > 1:
        _use_nccl(tensor)
    return copies


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_bytes: int) -> list[list[Tensor]]:
    """The first GPU gets the tensors themselves. Each of the others gets views of flat buffers."""
    state.current().assume(
        f"DataParallel splits each batch among {len(devices)} GPUs, and gathers the outputs on the first. Trainer "
        "picks it by itself when one process sees several, and multiplies its batch by their number."
    )
    copies = [list(tensors) for _ in devices]
    for places in _buckets(tensors, buffer_bytes):
        bucket = [tensors[place].data for place in places]
        for own, flat in zip(copies[1:], _broadcast(_flatten_dense_tensors(bucket), devices)[1:], strict=True):
            for place, view in zip(places, _unflatten_dense_tensors(flat, bucket), strict=True):
                own[place] = view.data  # It needs a version counter of its own.
    return copies


def _buckets(tensors: Sequence[Tensor], buffer_bytes: int) -> Iterator[list[int]]:
    """torch/csrc/utils/tensor_flatten.cpp, `take_tensors`: unlike its namesake in Python, it ends one past the size."""
    places: defaultdict[torch.dtype, list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.dtype].append(place)
        if sum(tensors[each].nbytes for each in places[tensor.dtype]) >= buffer_bytes:
            yield places.pop(tensor.dtype)
    yield from places.values()


def _reduce(inputs: Sequence[Tensor], results: Tensor | Sequence[Tensor], *_: Any) -> None:
    for result in tensors_in([results]):
        forget_values(result)
    _use_nccl(inputs[0])


def _use_nccl(tensor: Tensor) -> None:
    simulation = state.current()
    gpus.note_sent(tensor.nbytes)
    if not (device := simulation.device).collective_bytes and simulation.recorder.card:
        size_bytes = collective_bytes(device.nvlink_bytes_per_second is not None, 1)
        simulation.device = simulation.recorder.card.device = dataclasses.replace(device, collective_bytes=size_bytes)
