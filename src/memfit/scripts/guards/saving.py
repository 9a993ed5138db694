"""PyTorch's saves write no weights, and its loads read none. A script can still load what it has saved.

`torch.save` leaves an outline in the scratch folder: a pickle with shapes in place of simulated tensors.
`torch.distributed.checkpoint` writes nothing, and what is not a tensor is remembered here.
"""

import contextlib
import copy
import dataclasses
import io
import mmap
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import torch

from memfit.core.limits import limit_bytes
from memfit.core.patches import around, refusing
from memfit.core.units import MIB
from memfit.scripts.guards.files import FileGuard
from memfit.simulator.host import MIN_UNMATERIALISED_BYTES, HostMemory
from memfit.simulator.imports import patch
from memfit.simulator.internals import local
from memfit.simulator.state import Simulation

OUTLINE_MARK = b"memfit: no weights\n"
LARGE_FILE_BYTES = 64 * MIB
"""A smaller file may hold data, whose values matter."""

_WEIGHT_NAMES = "weight", "bias", "exp_avg", "exp_avg_sq", "momentum_buffer", "_proj"
_PICKLED_WEIGHT = re.compile(rb"[.\x00]weight")
_UNGUARDED_SAVE = (
    "A save got past memfit's patch of safetensors, and would have filled the disk with meaningless weights."
)
_SHARDED = "torch.distributed.checkpoint"
_MAX_READ_ELEMENTS = 2**14  # Counters and random states are read. They decide what a script does next.

_Place = Callable[[str], Any]


class Saves:
    def __init__(self, guard: FileGuard, simulation: Simulation) -> None:
        self._held_bytes = 0
        self._guard, self._simulation, self._host = guard, simulation, simulation.host
        self._saving_ranks = 1
        self._sharded: dict[Path, dict[Any, Any]] = {}

    @property
    def peak_host_bytes(self) -> int:
        """The most that a real save would bring to the host at once."""
        return max(self._held_bytes, self._host.first_rank_peak_bytes)

    def install(self) -> None:
        patch("torch:save", "torch.serialization:save")(self._save)
        patch("safetensors.torch:serialize_file")(refusing(_UNGUARDED_SAVE))
        around(torch, "load")(self._load)
        around(torch.UntypedStorage, "from_file")(self._map_file)
        patch(f"{_SHARDED}.state_dict_saver:_save_state_dict")(self._save_shards)
        patch(f"{_SHARDED}.state_dict_saver:async_save")(_save_shards_at_once)
        patch(f"{_SHARDED}.state_dict_loader:_load_state_dict")(self._load_shards)
        patch(f"{_SHARDED}.filesystem:FileSystemReader.read_data")(_read_no_weights)
        patch(f"{_SHARDED}.state_dict:_maybe_full_or_cpu_state_dict")(self._gather)

    def write(self, action: str, value: Any, file: Any, at_once: Callable[[list[int]], int]) -> None:
        """Of the tensors' sizes, `at_once` says how much the real function holds on the host."""
        if isinstance(file, (str, os.PathLike)):
            self._guard.note_skipped(action, file)
            with self._guard.divert(file).open("wb") as scratch:
                return self.write(action, value, scratch, at_once)
        writer = _OutlineWriter(file, self._host)
        writer.dump(value)
        return self._note_held(at_once([0, *writer.sizes_bytes]) * self._saving_ranks)

    @contextlib.contextmanager
    def on_ranks(self, count: int) -> Iterator[None]:
        """So many of a machine's ranks save at once, each its own part."""
        self._saving_ranks = count
        try:
            yield
        finally:
            self._saving_ranks = 1

    def _note_held(self, size_bytes: int) -> None:
        self._held_bytes = max(self._held_bytes, size_bytes)

    def _save(self, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, io.BytesIO) and torch.is_storage(obj):  # That is how any tensor is pickled.
            return original(obj, f, *args, **kwargs)
        return self.write("torch.save to", obj, f, max)

    def _load(self, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        place, is_path = _placing(map_location), isinstance(f, (str, os.PathLike))
        with Path(f).open("rb") if is_path else contextlib.nullcontext(f) as file:
            start = file.tell()
            if file.read(len(OUTLINE_MARK)) == OUTLINE_MARK:
                return _OutlineReader(file, self._host, place).load()
            file.seek(start)
        places: dict[int, Any] = {}

        def note_place(storage: Any, saved_on: str) -> Any:
            places[storage.data_ptr()] = place(saved_on)
            return storage

        if is_path and zipfile.is_zipfile(f):
            f, kwargs["mmap"] = self._guard.readable(f), True
        loaded = original(f, note_place, *args, **kwargs)
        return _placed(loaded, "", self._host, lambda tensor: places.get(tensor.untyped_storage().data_ptr(), "cpu"))

    def _map_file(self, original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.load` maps a whole file, which a limit on memory would count."""
        if (limit_bytes("-v") or limit_bytes("-d")) and _is_large_checkpoint(Path(filename)):
            return _UnmappedCheckpoint(self._simulation, Path(filename))
        return original(filename, *args, **kwargs)

    def _save_shards(self, _: Any, state_dict: Any, storage_writer: Any, *__: Any, **___: Any) -> Any:
        from torch.distributed.checkpoint import Metadata

        folder = _folder(storage_writer)
        self._guard.note_skipped("torch.distributed.checkpoint to", folder)
        if folder and "://" not in folder:  # The script may put files of its own there.
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._guard.divert(folder).mkdir(parents=True, exist_ok=True)
        self._sharded[Path(folder).resolve()] = _without_tensors(state_dict)
        shards_bytes = sum(local(tensor).nbytes for tensor in _tensors(state_dict) if tensor.is_cuda)
        self._note_held(shards_bytes * torch.cuda.device_count())
        return Metadata({})

    def _load_shards(self, original: Any, state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any) -> None:
        if (values := self._sharded.get(Path(_folder(storage_reader)).resolve())) is not None:
            return _restore(state_dict, values)
        return original(state_dict, storage_reader, *args, **kwargs)

    def _gather(self, original: Any, state_dict: Any, info: Any) -> Any:
        """Only the first rank gets a whole state dict, so it is part of the save, and not of what every rank holds."""
        with self._host.on_first_rank() if info.full_state_dict and info.cpu_offload else contextlib.nullcontext():
            return original(state_dict, info)


def mapped_bytes(file: IO[bytes], start: int, end: int) -> torch.Tensor:
    """A small part of a file is copied, since each mapping holds a descriptor."""
    if start == end:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    skipped = start % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(file.fileno(), end - start + skipped, access=mmap.ACCESS_COPY, offset=start - skipped)
    data = torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
    return data.clone() if end - start < 16 * MIB else data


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
    def __init__(self, file: IO[bytes], host: HostMemory, place: _Place) -> None:
        super().__init__(file)
        self._host, self._place = host, place
        self._made: dict[Any, torch.Tensor] = {}

    def persistent_load(self, outline: Any) -> torch.Tensor:
        _, shape, dtype, device, is_weight, requires_grad = outline
        if outline not in self._made:
            meta = torch.empty(shape, dtype=dtype, device="meta")
            tensor = self._host.unmaterialised_like(meta).to(self._place(device))
            self._made[outline] = torch.nn.Parameter(tensor, requires_grad) if is_weight else tensor
        return self._made[outline]


class _UnmappedCheckpoint:
    """`torch.load` cuts each of a checkpoint's storages from this. Small ones hold counters and random states."""

    def __init__(self, simulation: Simulation, path: Path) -> None:
        self._simulation, self._path = simulation, path
        simulation.guess(f"Under this limit on memory, all tensors of 1 MiB or more in {path.name} read as zeros.")

    def __getitem__(self, span: slice) -> torch.UntypedStorage:
        if (size_bytes := span.stop - span.start) >= MIB:
            outline = torch.empty(size_bytes, dtype=torch.uint8, device="meta")
            return self._simulation.host.unmaterialised_like(outline).untyped_storage()
        with self._path.open("rb") as file:
            return mapped_bytes(file, span.start, span.stop).untyped_storage()


def _is_large_checkpoint(path: Path) -> bool:
    if not zipfile.is_zipfile(path) or path.stat().st_size < LARGE_FILE_BYTES:
        return False
    with zipfile.ZipFile(path) as archive:
        pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return any(_PICKLED_WEIGHT.search(archive.read(name)) for name in pickles)


def _placing(map_location: Any) -> _Place:
    if isinstance(map_location, Mapping):
        return lambda saved_on: map_location.get(saved_on, saved_on)
    if callable(map_location):  # Nearly always `lambda storage, location: storage`.
        return lambda _: "cpu"
    return lambda saved_on: saved_on if map_location is None else map_location


def _placed(value: Any, name: Any, host: HostMemory, place: Callable[[torch.Tensor], Any]) -> Any:
    """A mapped file's weights become unmaterialised, so they are never read, and go where a real load puts them."""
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


def _save_shards_at_once(_: Any, state_dict: Any, **options: Any) -> Any:
    from torch.distributed.checkpoint import save

    done: Any = Future()
    done.set_result(save(state_dict, **{name: options.get(name) for name in ("checkpoint_id", "storage_writer")}))
    done.staging_completion = done.upload_completion = done
    return done


def _read_no_weights(original: Any, reader: Any, plan: Any, planner: Any) -> Any:
    def is_weight(item: Any) -> bool:
        return item.lengths.numel() > _MAX_READ_ELEMENTS and planner.resolve_tensor(item).is_floating_point()

    wanted = [item for item in plan.items if not is_weight(item)]
    return original(reader, dataclasses.replace(plan, items=wanted), planner)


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
