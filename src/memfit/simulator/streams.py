"""Streams and events. The allocator keeps a pool for each stream, so which one is current matters.

Nothing is timed, so work counts as finished only once the host has waited for it. That is the safe side.
"""

import itertools
import time
from typing import Any, Self

import torch

from memfit.simulator import gpus, state, storage

# PyTorch hands out 32 streams of each priority in turn: c10/cuda/CUDAStream.cpp, 2.13
_SIDE_STREAM_IDS = itertools.cycle(range(1, 33)), itertools.cycle(range(33, 65))


def synchronize(device: Any = None) -> None:
    state.current().recorder.synchronize(gpus.index_of(device))


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._seconds = 0.0
        self._gpu: int | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds, self._gpu = time.perf_counter(), (stream or current_stream()).device_index

    def wait(self, stream: Any = None) -> None:
        """One stream's waiting for another frees nothing."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        synchronize(self._gpu)

    def elapsed_time(self, end_event: "Event") -> float:
        state.current().assume("Times that the script measures are the simulator's, and say nothing of the GPU.")
        return (end_event._seconds - self._seconds) * 1000


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **_: Any) -> None:
        self.priority, self.device_index = priority, gpus.index_of(device)
        self.stream_id = self.cuda_stream = next(_SIDE_STREAM_IDS[priority < 0]) if stream_id is None else stream_id
        self._contexts: list[StreamContext] = []

    @property
    def device(self) -> torch.device:
        return torch.device(state.current().torch_device.type, self.device_index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (other.stream_id, other.device_index) == (
            self.stream_id,
            self.device_index,
        )

    def __hash__(self) -> int:
        return self.stream_id

    def __enter__(self) -> Self:
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.pop().__exit__()

    def wait_event(self, event: Any) -> None:
        """One stream's waiting for another frees nothing."""

    wait_stream = wait_event

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return state.current().recorder.capture is not None and self.stream_id != 0

    def synchronize(self) -> None:
        synchronize(self.device_index)


def current_stream(device: Any = None) -> Stream:
    return Stream(gpu := gpus.index_of(device), stream_id=state.current().recorder.streams.get(gpu, 0))


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def set_stream(stream: Stream | None) -> None:
    """Its GPU becomes the current one."""
    if stream is not None:
        gpus.select(stream.device_index)
        state.current().recorder.streams[stream.device_index] = stream.stream_id


class StreamContext:
    """A class, since Dynamo gives it to `isinstance`."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._outer = current_stream(self.stream and self.stream.device_index), current_stream()
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        for each in self._outer:
            set_stream(each)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def record_stream(tensor: Any, stream: Any) -> None:
    """Stands in for the method, which takes only PyTorch's own streams."""
    if not storage.is_simulated(tensor):
        super(torch.Tensor, tensor).record_stream(stream)
    elif (index := storage.storage_of(tensor).index) is not None:
        state.current().recorder.record_stream(index, stream.stream_id)


# What `torch.cuda` has of them, and the module of any other device with streams.
FUNCTIONS: dict[str, Any] = {
    each.__name__: each for each in (Stream, Event, current_stream, default_stream, set_stream, stream, synchronize)
}
