"""`torch.save` and safetensors write no weights, and loading reads none.

A save leaves an outline in the scratch folder, with shapes in place of simulated tensors, so that a script
can load its best checkpoint again.
"""

import copy
import io
import os
import pickle
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch

from memfit.core.patches import around
from memfit.scripts.guards.files import FileGuard
from memfit.scripts.imports import when_imported
from memfit.scripts.ranks import DCP_GATHER, DCP_LOAD, DCP_SAVE
from memfit.simulator.host import MIN_UNMATERIALISED_BYTES, HostMemory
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
        if not (isinstance(value, torch.Tensor) and (value.is_cuda or self._host.is_unmaterialised(value))):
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
            tensor = self._host.unmaterialised_like(torch.empty(shape, dtype=dtype, device="meta")).to(
                self._place(device)
            )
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
        if value.is_floating_point() and value.nbytes >= MIN_UNMATERIALISED_BYTES and str(name).endswith(_WEIGHT_NAMES):
            host.mark_unmaterialised(value)
        return value.to(place(value))
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _placed(value[key], key, host, place)
    elif type(value) is tuple:
        return tuple(_placed(item, name, host, place) for item in value)
    return value


# JOINED: `torch.distributed.checkpoint` writes nothing, and reads no weights. A script can still load what it saved.

_MAX_READ_ELEMENTS = 2**14  # Counters and random states are read. They decide what a script does next.


def install_sharded(guard: FileGuard, saves: Saves, host: HostMemory) -> None:
    _count_whole_state_dicts(saves, host)
    saved: dict[Path, dict[Any, Any]] = {}

    @when_imported(DCP_SAVE[0])
    def guard_saving(module: Any) -> None:
        @around(module, DCP_SAVE[1])
        def save(_: Any, state_dict: Any, storage_writer: Any, *__: Any, **___: Any) -> Any:
            folder = _folder(storage_writer)
            guard.withhold("torch.distributed.checkpoint to", folder)
            if folder and "://" not in folder:  # The script may put files of its own there.
                Path(folder).mkdir(parents=True, exist_ok=True)
                guard.divert(folder).mkdir(parents=True, exist_ok=True)
            saved[Path(folder).resolve()] = _without_tensors(state_dict)
            shards_bytes = sum(local(tensor).nbytes for tensor in _tensors(state_dict) if tensor.is_cuda)
            saves.peak_host_bytes = max(saves.peak_host_bytes, shards_bytes * torch.cuda.device_count())
            return module.Metadata({})

        @around(module, "async_save")
        def save_at_once(_: Any, state_dict: Any, **options: Any) -> Any:
            names = "checkpoint_id", "storage_writer"
            done: Any = Future()
            done.set_result(module.save(state_dict, **{name: options.get(name) for name in names}))
            done.staging_completion = done.upload_completion = done
            return done

    @when_imported(DCP_LOAD[0])
    def guard_loading(module: Any) -> None:
        @around(module, DCP_LOAD[1])
        def load(original: Any, state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any) -> None:
            if (values := saved.get(Path(_folder(storage_reader)).resolve())) is not None:
                return _restore(state_dict, values)
            return original(state_dict, storage_reader, *args, **kwargs)

    @when_imported("torch.distributed.checkpoint.filesystem")
    def read_no_weights(module: Any) -> None:
        @around(module.FileSystemReader, "read_data")
        def read(original: Any, reader: Any, plan: Any, planner: Any) -> Any:
            def is_weight(item: Any) -> bool:
                return item.lengths.numel() > _MAX_READ_ELEMENTS and planner.resolve_tensor(item).is_floating_point()

            return original(reader, replace(plan, items=[item for item in plan.items if not is_weight(item)]), planner)


def _count_whole_state_dicts(saves: Saves, host: HostMemory) -> None:
    """Only the first rank gets one on its host, so it is part of the save, and not of what every rank holds."""
    held: list[tuple[weakref.ref[torch.Tensor], int]] = []

    @when_imported(DCP_GATHER[0])
    def follow(module: Any) -> None:
        @around(module, DCP_GATHER[1])
        def gather(original: Any, state_dict: Any, info: Any) -> Any:
            peak_bytes, gathered = host.peak_bytes, original(state_dict, info)
            if info.full_state_dict and info.cpu_offload:
                own = set(map(id, _tensors(state_dict)))
                new = [
                    (weakref.ref(each), host.stop_counting(each)) for each in _tensors(gathered) if id(each) not in own
                ]
                held[:] = [(tensor, size_bytes) for tensor, size_bytes in (*held, *new) if tensor() is not None]
                host.peak_bytes = peak_bytes
                saves.peak_host_bytes = max(saves.peak_host_bytes, sum(size_bytes for _, size_bytes in held))
            return gathered


def _folder(storage: Any) -> str:
    return os.fspath(getattr(storage, "path", ""))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _without_tensors(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Tensors are loaded in place, and their values mean nothing."""
    return {
        key: _without_tensors(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for key, value in state.items()
        if isinstance(value, Mapping) or next(_tensors(value), None) is None
    }


def _restore(state: MutableMapping[Any, Any], values: Mapping[Any, Any]) -> None:
    for key in state.keys() & values.keys():
        if isinstance(state[key], MutableMapping) and isinstance(values[key], Mapping):
            _restore(state[key], values[key])
        else:
            state[key] = copy.deepcopy(values[key])
