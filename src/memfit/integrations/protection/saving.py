"""`torch.save` and safetensors write no weights, and loading reads none.

A save leaves an outline in the scratch folder, with shapes in place of simulated tensors, so that a script
can load its best checkpoint again.
"""

import io
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from memfit.integrations.imports import when_imported
from memfit.integrations.protection.files import FileGuard
from memfit.simulator.face.patching import around
from memfit.simulator.host import MIN_HOLLOW_BYTES, HostMemory
from memfit.simulator.internals import local
from memfit.simulator.state import Simulation

OUTLINE_MARK = b"memfit: no weights\n"
_WEIGHT_NAMES = "weight", "bias", "exp_avg", "exp_avg_sq", "momentum_buffer", "_proj"
Place = Callable[[str], Any]


@dataclass
class Saves:
    peak_host_bytes: int = 0
    """The most that a real save would bring to the host at once."""


class _OutlineWriter(pickle.Pickler):
    def __init__(self, file: IO[bytes], host: HostMemory) -> None:
        file.write(OUTLINE_MARK)
        super().__init__(file, protocol=4)
        self._host = host
        self.sizes_bytes: list[int] = []

    def persistent_id(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and (value.is_cuda or self._host.is_hollow(value))):
            return None
        if local(value) is not value:  # A DTensor is pickled around its shard.
            return None
        self.sizes_bytes.append(value.nbytes if value.is_cuda else 0)
        is_weight = isinstance(value, torch.nn.Parameter)
        return (value.data_ptr(), tuple(value.shape), value.dtype, str(value.device), is_weight, value.requires_grad)


class _OutlineReader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], host: HostMemory, place: Place) -> None:
        super().__init__(file)
        self._host, self._place = host, place
        self._made: dict[Any, torch.Tensor] = {}

    def persistent_load(self, outline: Any) -> torch.Tensor:
        _, shape, dtype, device, is_weight, requires_grad = outline
        if outline not in self._made:
            tensor = self._host.hollow_like(torch.empty(shape, dtype=dtype, device="meta")).to(self._place(device))
            self._made[outline] = torch.nn.Parameter(tensor, requires_grad) if is_weight else tensor
        return self._made[outline]


def install(guard: FileGuard, simulation: Simulation) -> Saves:
    saves, host = Saves(), simulation.host

    def write(action: str, value: Any, file: Any, at_once: Callable[[list[int]], int]) -> None:
        if isinstance(file, (str, os.PathLike)):
            guard.withhold(action, file)
            with guard.divert(file).open("wb") as scratch:
                return write(action, value, scratch, at_once)
        writer = _OutlineWriter(file, host)
        writer.dump(value)
        saves.peak_host_bytes = max(saves.peak_host_bytes, at_once([0, *writer.sizes_bytes]))
        return None

    def read_outline(file: Any, place: Place) -> tuple[Any] | None:
        if isinstance(file, (str, os.PathLike)):
            with Path(file).open("rb") as opened:
                return read_outline(opened, place)
        start = file.tell()
        if file.read(len(OUTLINE_MARK)) == OUTLINE_MARK:
            return (_OutlineReader(file, host, place).load(),)
        file.seek(start)
        return None

    @around(torch, "save")
    @around(torch.serialization, "save")
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, io.BytesIO) and torch.is_storage(obj):  # That is how any tensor is pickled.
            return original(obj, f, *args, **kwargs)
        return write("torch.save to", obj, f, max)

    @around(torch, "load")
    def load(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        place = _placing(map_location)
        if outline := read_outline(f, place):
            return outline[0]
        places: dict[int, Any] = {}

        def note_place(storage: Any, saved_on: str) -> Any:
            places[storage.data_ptr()] = place(saved_on)
            return storage

        if isinstance(f, (str, os.PathLike)) and zipfile.is_zipfile(f):
            f, kwargs["mmap"] = guard.readable(f), True
        loaded = original(f, note_place, *args, **kwargs)
        return _placed(loaded, "", host, lambda tensor: places.get(tensor.untyped_storage().data_ptr(), "cpu"))

    @when_imported("safetensors.torch")
    def guard_safetensors(module: Any) -> None:
        @around(module, "save_file")
        def save_file(_: Any, tensors: Any, filename: Any, *__: Any, **___: Any) -> None:
            write("safetensors to", tensors, filename, sum)

        @around(module, "save_model")
        def save_model(_: Any, model: Any, filename: Any, *__: Any, **___: Any) -> None:
            write("safetensors to", model.state_dict(), filename, sum)

    return saves


def _placing(map_location: Any) -> Place:
    if isinstance(map_location, Mapping):
        return lambda saved_on: map_location.get(saved_on, saved_on)
    if callable(map_location):  # Nearly always `lambda storage, location: storage`.
        return lambda _: "cpu"
    return lambda saved_on: saved_on if map_location is None else map_location


def _placed(value: Any, name: Any, host: HostMemory, place: Callable[[torch.Tensor], Any]) -> Any:
    """A mapped file's weights become hollow, so that they are never read, and go where a real load puts them."""
    if isinstance(value, torch.nn.Module):
        first = next(value.parameters(), None)
        return value if first is None else value.to(place(first))
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        if value.is_floating_point() and value.nbytes >= MIN_HOLLOW_BYTES and str(name).endswith(_WEIGHT_NAMES):
            host.mark_hollow(value)
        return value.to(place(value))
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _placed(value[key], key, host, place)
    elif type(value) is tuple:
        return tuple(_placed(item, name, host, place) for item in value)
    return value
