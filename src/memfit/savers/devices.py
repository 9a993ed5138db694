"""What savers ask of the device that a tensor is on, whether it is real or simulated."""

import contextlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.units import ceil_div
from memfit.simulator import state


def is_cpu(device: torch.device) -> bool:
    """A simulated CPU is one too, so that a forecast takes the branches that the real run will."""
    return (state.current().device.backend if device.type == state.DEVICE_TYPE else device.type) == "cpu"


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None where autocast is off."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


# JOINED: Copies between a device and the host. Where the device has streams, they run beside its computation.
#
# Device memory is only ever allocated and released on the computing stream, after it has waited for the copy. That
# needs no `record_stream`, under which the moment of a release, and so the peak, would depend on timing.

_PINS = ("cuda", "xpu")
_HAS_NO_STREAMS = ("cpu", "mps", "xla", "meta")


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def streams_of(device: torch.device) -> Any:
    """`torch.cuda` or its like. None for a device that runs one thing at a time."""
    return None if device.type in _HAS_NO_STREAMS else torch.get_device_module(device)


def is_dense(tensor: torch.Tensor) -> bool:
    """Its elements fill one stretch of memory, in whatever order, so one plain copy moves it."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)).is_contiguous()


def host_buffer(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Room on the host for a dense tensor that goes to and from `device`, with its strides."""
    pins = device.type in _PINS
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu", pin_memory=pins)


@dataclass
class Copy:
    """A copy under way. It holds the device's tensor until `wait`."""

    on_device: torch.Tensor
    event: Any

    def wait(self) -> torch.Tensor:
        """The computation waits for it. The host does not."""
        if self.event is not None:
            device = self.on_device.device
            streams_of(device).current_stream(device).wait_event(self.event)
            self.event = None
        return self.on_device

    def __del__(self) -> None:
        self.wait()  # One that nobody needed after all may still be writing to the memory that is being released.


class Link:
    """One stream in each direction, for one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._backend = streams_of(device)
        self._out, self._in = (self._backend.Stream(device) if self._backend else None for _ in range(2))

    def send(self, tensor: torch.Tensor, buffer: torch.Tensor) -> Copy:
        return Copy(tensor, self._copy(buffer, tensor, self._out))

    def fetch(self, buffer: torch.Tensor) -> Copy:
        tensor = torch.empty_strided(buffer.shape, buffer.stride(), dtype=buffer.dtype, device=self.device)
        return Copy(tensor, self._copy(tensor, buffer, self._in))

    def synchronize(self) -> None:
        """The host waits for every copy."""
        for stream in (self._out, self._in) if self._backend else ():
            stream.synchronize()  # type: ignore[union-attr]

    @torch.no_grad()
    def _copy(self, target: torch.Tensor, source: torch.Tensor, stream: Any) -> Any:
        if stream is not None:  # Queued work may still write the source, or use the memory that the target took over.
            stream.wait_stream(self._backend.current_stream(self.device))
        with contextlib.nullcontext() if stream is None else self._backend.stream(stream):
            target.copy_(source, non_blocking=stream is not None)
        return None if stream is None else stream.record_event()


class Links(dict[torch.device, Link]):
    """Made on first use. Streams cannot be copied or pickled, so a copy starts empty."""

    def __missing__(self, device: torch.device) -> Link:
        return self.setdefault(device, Link(device))

    def __reduce__(self) -> tuple[Any, ...]:
        return Links, ()


# JOINED: Draw dropout's masks, and remember where a device's random numbers stood, so that they can be drawn again.

_DRAWS = 2**16
"""Each 64-bit random number is cut into four, which is six times as fast as `bernoulli_`."""


def kept_elements(like: torch.Tensor, probability: float, dtype: torch.dtype) -> torch.Tensor:
    """Ones, and zeros at the nearest multiple of 1/65,536 to `probability`."""
    bits = like.new_empty(ceil_div(like.numel(), 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: like.numel()].view(like.shape)
    dropped = round(probability * _DRAWS)
    return (draws.ge_(dropped - _DRAWS // 2) if dropped < _DRAWS else draws.zero_()).to(dtype)


def rescale_kept(probability: float) -> float:
    """By the share that is really kept, so that the mean is exact."""
    return _DRAWS / max(1, _DRAWS - round(probability * _DRAWS))


def is_drawable(probability: float) -> bool:
    return 0 < round(probability * _DRAWS) < _DRAWS


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._state: bytes | None = self._read()

    def forget_if_unchanged(self) -> None:
        """Nothing has been drawn since, so there is nothing to replay."""
        if self._state == self._read():
            self._state = None

    def restore(self) -> None:
        if not self._state:
            return
        state = torch.frombuffer(bytearray(self._state), dtype=torch.uint8)
        if self._device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        present = RandomState(self._device) if self._state else self
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def _read(self) -> bytes:
        """As bytes: on the CPU a tensor would count as the job's memory, which the same job on a GPU does not hold."""
        if self._device.type == "cpu":
            return torch.get_rng_state().numpy().tobytes()
        return torch.get_device_module(self._device).get_rng_state(self._device).numpy().tobytes()
