"""Copy a subject to a file. The original is only read."""

import contextlib
import functools
import importlib
import io
import marshal
import mmap
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from memfit.core.errors import InputError, MemfitError, SimulationError, summarise
from memfit.scripts.check import internals, tensors
from memfit.scripts.check.subject import Subject, refuse_several_cards
from memfit.scripts.check.tensors import Block
from memfit.scripts.guards.trackers import TRACKERS, Inert
from memfit.scripts.libraries.unsupported import REASONS
from memfit.simulator.internals import storage_key
from memfit.simulator.recorder import is_users_own

_PROTOCOL = 5  # It writes a tensor's bytes with no copy in between.


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], subject: Subject) -> None:
        super().__init__(file, _PROTOCOL)
        self.subject = subject

    def reducer_override(self, value: Any) -> Any:
        if tensors.is_plain(value):
            return self.reduce_tensor(value)
        if isinstance(value, torch.device):
            return self.reduce_device(value)
        edited = self.subject.edits.get(id(value))
        if isinstance(value, torch.nn.Module) and (plain := internals.without_hub_kernels(edited or vars(value))):
            return *value.__reduce_ex__(_PROTOCOL)[:2], plain, None, None, _set_attributes
        if edited is not None:
            return _with_attributes(value, edited)
        for cls, make in self.subject.stand_ins.items():
            if isinstance(value, cls):
                return make, ()
        if isinstance(value, torch.optim.Optimizer):
            return _reduce_optimizer(value)
        if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
            return _with_attributes(value, vars(value))  # It refuses to be pickled.
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which the report needs.
            return marshal.loads, (marshal.dumps(value),)
        if (module := internals.inside_compiled(value)) is not None:
            return _compile, (module,)
        if handle := reduce_handle(value):
            return handle
        by_value = super().reducer_override(value)
        if by_value is not NotImplemented and type(value) is types.FunctionType and is_from_library(value):
            return reduce_closure(value)
        return by_value

    def reduce_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        raise NotImplementedError

    def reduce_device(self, device: torch.device) -> Any:
        raise NotImplementedError


class _Survey(_Packer):
    """A first pass, which writes nothing and leaves the data out."""

    def __init__(self, file: IO[bytes], subject: Subject) -> None:
        super().__init__(file, subject)
        self.block_keys: set[int] = set()
        self.devices: list[torch.device] = []
        self.classes: set[type] = set()
        self._data = {id(each) for each in subject.data if each is not None}

    def persistent_id(self, value: Any) -> int | None:
        is_data = id(value) in self._data or issubclass(type(value), (Dataset, DataLoader, Sampler))
        return 0 if is_data else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module) or id(value) in self.subject.edits:
            self.classes.add(type(value))
        return super().reducer_override(value)

    def reduce_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        self.block_keys.add(storage_key(tensor))
        return dict, (), vars(tensor)

    def reduce_device(self, device: torch.device) -> Any:
        self.devices.append(device)
        return NotImplemented


class _Writer(_Packer):
    def __init__(self, file: IO[bytes], subject: Subject, survey: _Survey) -> None:
        super().__init__(file, subject)
        self.blocks: dict[int, Block] = {}
        self._survey = survey
        # On the CPU, nothing shows what the user would have moved to a card. All but the data is taken to go there.
        self._moves_from_host = subject.home.type == "cpu" and bool(subject.placed)

    def block_of(self, tensor: torch.Tensor) -> Block:
        if (key := storage_key(tensor)) not in self.blocks:
            is_data = key not in self._survey.block_keys
            is_counter = not tensor.dim() and not isinstance(tensor, torch.nn.Parameter)  # As an optimizer's steps.
            on_card = not tensor.is_cpu or (self._moves_from_host and not is_data and not is_counter)
            self.blocks[key] = Block(tensor, on_card, is_data)
        return self.blocks[key]

    def reduce_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensors.reduce_tensor(tensor, self.block_of(tensor))

    def reduce_device(self, device: torch.device) -> Any:
        is_home = device.type == self.subject.home.type
        if is_home and device.type == "cpu":
            is_home = self._moves_from_host and any(device is each for each in self._survey.devices)
        return (torch.device, ("cuda", 0)) if is_home else NotImplemented


def pack(subject: Subject, path: Path) -> list[Block]:
    """The file holds the weights' blocks, the user's patches and `subject.train`. Returns every block."""
    try:
        with copying_unimportable_modules(), Path(os.devnull).open("wb") as sink, path.open("wb") as file:
            survey = _Survey(sink, subject)
            survey.dump(subject.train)
            writer = _Writer(file, subject, survey)
            weights = [writer.block_of(tensor) for model in subject.placed for tensor in tensors.in_moving_order(model)]
            writer.dump((weights, patches_to(survey.classes), subject.train))
    except MemfitError:
        raise
    except Exception as error:
        raise InputError(
            f"The trainer, its model or its data cannot be copied to the simulator's process. {summarise(error)}. "
            "Make that object where it is used, or run the whole script: memfit estimate --device D -- python train.py"
        ) from error
    blocks = list(writer.blocks.values())
    if len(cards := sorted({str(block.source.device) for block in blocks if block.source.is_cuda})) > 1:
        refuse_several_cards(f"tensors on {' and '.join(cards)}", "Put them on one.")
    return blocks


def _with_attributes(value: Any, attributes: dict[str, Any]) -> tuple[Any, ...]:
    return object.__new__, (type(value),), attributes, None, None, _set_attributes


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _reduce_optimizer(optimizer: Any) -> tuple[Any, ...]:
    """Its own pickle forgets hooks, and so memfit's savers. A scheduler's `step` only counts calls."""
    if type(optimizer).__name__ == "AcceleratedOptimizer":  # The copy's Accelerator wraps it anew.
        return operator.getitem, ((optimizer.optimizer,), 0)
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
    if "param_groups" not in attributes:  # It only wraps another.
        return _with_attributes(optimizer, attributes)
    return _blank_optimizer, (type(optimizer),), attributes, None, None, _set_attributes


def _blank_optimizer(cls: type[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    """The base constructor is what makes `step` run hooks, and what shows an optimizer to the watcher."""
    optimizer = object.__new__(cls)
    vars(optimizer)["add_param_group"] = lambda _: None
    torch.optim.Optimizer.__init__(optimizer, [{}], {})
    vars(optimizer).clear()
    return optimizer


def _compile(module: torch.nn.Module) -> Any:
    """The simulator's `torch.compile`, which runs it eagerly and says so."""
    return torch.compile(module)


# JOINED: Code that another process cannot simply import: libraries' closures, patches, and modules loaded from a path.

Patch = tuple[Any, str, Any]
_FUNCTION_FIELDS = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"


def is_from_library(function: types.FunctionType) -> bool:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module is not None and vars(module) is function.__globals__ and not _is_users(function.__globals__)


def reduce_closure(function: types.FunctionType) -> tuple[Any, ...]:
    """cloudpickle would copy the library's globals, but a hook and its reader must share them."""
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The cell is empty.
            contents[index] = cell.cell_contents
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    arguments = function.__code__, function.__globals__["__name__"]
    return _make_closure, arguments, (contents, fields), None, None, _finish_closure


def patches_to(classes: Iterable[type]) -> list[Patch]:
    """What the user has put into these libraries' classes, and into the modules that define them."""
    bases = {base for cls in classes for base in cls.__mro__}
    owners: set[Any] = {base for base in bases if (home := sys.modules.get(base.__module__)) and _is_library(home)}
    owners |= {sys.modules[owner.__module__] for owner in owners}
    patches = []
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if type(value) is not types.FunctionType or name.startswith("__"):
                continue
            if reason := REASONS.get(value.__globals__.get("__name__", "").partition(".")[0]):
                raise SimulationError(reason)
            if _is_users(value.__globals__):
                patches.append((owner, name, value))
    return patches


@contextlib.contextmanager
def copying_unimportable_modules() -> Iterator[None]:
    """Test runners and plug-in loaders import files that `sys.path` does not lead to."""
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and module.__name__ == name and name not in already
        if vars(module).get("__file__") and _is_users(vars(module)) and not _is_importable(name)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_importable(name: str) -> bool:
    top = name.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return top != "__main__" and any(finder.find_spec(top, None) for finder in finders)


def _is_users(names: dict[str, Any]) -> bool:
    return names.get("__name__") == "__main__" or _is_users_file(names.get("__file__"))


@functools.cache
def _is_users_file(file: object) -> bool:
    return isinstance(file, str) and file.endswith(".py") and is_users_own(file) and Path(file).is_file()


def _is_library(module: types.ModuleType) -> bool:
    return "__file__" in vars(module) and not _is_users(vars(module))


def _make_closure(code: types.CodeType, module_name: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module_name)), closure=cells)


def _finish_closure(function: Any, state: tuple[dict[int, Any], dict[str, Any]]) -> None:
    contents, fields = state
    for index, value in contents.items():
        function.__closure__[index].cell_contents = value
    for name, value in fields.items():
        setattr(function, name, value)


# JOINED: Things that belong to one process, and what stands for each in the copy.

_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())
_TRACKERS = tuple(f"{package}." for package in TRACKERS.split())


def reduce_handle(value: Any) -> tuple[Any, ...] | None:
    cls = type(value)
    if cls in (_LOCK, _REENTRANT_LOCK):
        return _make_lock, (cls is _REENTRANT_LOCK,)
    if cls is weakref.ref:
        return (weakref.ref, (target,)) if (target := value()) is not None else (_dead_reference, ())
    if cls is Inert or f"{cls.__module__}.".startswith(_TRACKERS):
        return Inert, ()
    if isinstance(value, io.IOBase) and not isinstance(value, (io.BytesIO, io.StringIO)):
        return _reduce_file(value)
    if (numpy := sys.modules.get("numpy")) and cls is numpy.memmap:
        return _reduce_mapped_array(value, numpy)
    return None


def _reduce_file(file: Any) -> tuple[Any, ...] | None:
    """The copy must not write to the user's log."""
    mode = "" if isinstance(file, io.TextIOBase) else "b"
    if file.closed or file.writable():
        return _open, (os.devnull, f"w{mode}", 0)
    if type(file) is io.BufferedReader and isinstance(file.name, str):
        return _open, (file.name, "rb", file.tell())
    return None


def _reduce_mapped_array(array: Any, numpy: Any) -> tuple[Any, ...] | None:
    """numpy would copy the whole file."""
    root = array if isinstance(array.base, mmap.mmap) else array.base
    if not isinstance(root, numpy.memmap) or root.filename is None or root.mode == "c":
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _map_array, (root.filename, array.shape, array.dtype, offset, array.strides)


def _make_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _dead_reference() -> weakref.ref[Any]:
    return weakref.ref(set[Any]())


def _open(name: str, mode: str, position: int) -> Any:
    file = open(name, mode)  # noqa: PTH123, SIM115 (the copy keeps it)
    file.seek(position)
    return file


def _map_array(name: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, numpy.memmap(name, mode="c"), offset, strides)
