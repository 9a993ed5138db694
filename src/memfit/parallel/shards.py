"""What a rank holds of a model that no rank holds whole, and how it loads one with only that much RAM.

The model is made exactly as one process makes it, so a seed gives the same weights under every strategy. Once the work
has moved on from a weight, the pages of the other ranks' rows go back to the system, and read as zeros.
"""

import ctypes
import functools
import mmap
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from unittest import mock

import torch

from memfit.core.units import ceil_div
from memfit.models.parts import find_blocks
from memfit.models.pretrained import holds_positions
from memfit.parallel.internals import TorchDispatchMode, tree_leaves
from memfit.parallel.ranks import Ranks

CONTAINERS = torch.nn.ModuleList, torch.nn.ModuleDict
_DEEPEST = 32  # A module may hold its own parent.


def repeated_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those that transformers checkpoints, or else the members of the outermost lists."""
    return find_blocks(model) or _listed_modules(model)


def _listed_modules(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList):
        return [child for child in module if not isinstance(child, CONTAINERS)]
    return [block for child in module.children() for block in _listed_modules(child)]


class Holding(Protocol):
    @property
    def ranks(self) -> Ranks: ...

    def kept(self, name: str, count: int) -> slice:
        """Of a weight's `count` rows, those that must stay in RAM. While a model is built, `name` lacks its start."""

    def gather_each(self, model: Any, weights: Iterable[torch.nn.Parameter]) -> Iterator[torch.Tensor | None]:
        """Each whole, on the first rank's host. Every rank must go through them all."""


@dataclass(frozen=True)
class Rows:
    """The `Holding` of a rank that has some rows of every weight."""

    ranks: Ranks
    shards: int

    def kept(self, name: str, count: int) -> slice:
        return self._of(self.ranks.rank % self.shards, count)

    def gather_each(self, model: Any, weights: Iterable[torch.nn.Parameter]) -> Iterator[torch.Tensor | None]:
        """Each rank gives DTensors, or tensors whose own rows are right."""
        for weight in weights:
            piece = weight.to_local() if hasattr(weight, "to_local") else weight[self.kept("", len(weight))]
            yield self.ranks.assemble(weight, piece, {rank: self._of(rank, len(weight)) for rank in range(self.shards)})

    def _of(self, shard: int, count: int) -> slice:
        """As `torch.chunk` splits them."""
        each = ceil_div(count, self.shards)
        return slice(min(shard * each, count), min((shard + 1) * each, count))


class _Trimmer(TorchDispatchMode):
    def __init__(self, holding: Holding) -> None:
        super().__init__()
        self._holding = holding
        self._parents: dict[int, tuple[int, str]] = {}
        """For a module's id or a weight's address, the id of the module that has it, and its name there."""
        self._weights: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._in_use: set[int] = set()
        self._vocabularies: set[int] = set()

    def on_new_module(self, parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        """With added tokens there are two vocabularies: the job's, and the checkpoint's."""
        if isinstance(module, torch.nn.Embedding) and not holds_positions(name):
            self._vocabularies.add(module.num_embeddings)
        if module is not None:
            self._parents[id(module)] = id(parent), name
            weakref.finalize(module, self._parents.pop, id(module), None).atexit = False  # Ids are used again.

    def on_new_weight(self, module: torch.nn.Module, name: str, weight: torch.Tensor | None) -> None:
        """Tables of tokens and positions stay whole, and so does the head, since growing one reads all of its rows."""
        if weight is None or weight.dim() == 0 or isinstance(module, torch.nn.Embedding):
            return
        if weight.is_cpu and weight.is_contiguous() and len(weight) not in self._vocabularies:
            self._weights[weight.data_ptr()] = weight
            self._parents[weight.data_ptr()] = id(module), name
            self.move_on({weight.data_ptr()})

    def _name(self, key: int) -> str:
        names: list[str] = []
        while key in self._parents and len(names) < _DEEPEST:
            key, name = self._parents[key]
            names.append(name)
        return ".".join(reversed(names))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.is_cpu)
        if used := {tensor.data_ptr() for tensor in tensors}.intersection(self._weights):
            self.move_on(used)
        return op(*args, **kwargs or {})

    def move_on(self, used: set[int]) -> None:
        for address in self._in_use - used:
            if (weight := self._weights.get(address)) is not None and weight.data_ptr() == address and weight.numel():
                own, row_bytes = self._holding.kept(self._name(address), len(weight)), weight.nbytes // len(weight)
                _give_back(address, address + own.start * row_bytes)
                _give_back(address + own.stop * row_bytes, address + weight.nbytes)
        if self._in_use - used and hasattr(_c_library(), "malloc_trim"):  # glibc would keep what was freed meanwhile.
            _c_library().malloc_trim(0)
        self._in_use = used


@functools.cache
def _c_library() -> Any:
    return ctypes.CDLL(None)


def _give_back(start: int, end: int) -> None:
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        _c_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@contextmanager
def keeping_only(holding: Holding | None) -> Iterator[None]:
    """Only Linux takes pages back in this way. Elsewhere the model stays whole until it is sharded."""
    if holding is None or holding.ranks.size == 1 or sys.platform != "linux":
        yield
        return
    trimmer = _Trimmer(holding)
    with (
        mock.patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"),  # Its threads would load ahead of the trimming.
        torch.nn.modules.module.register_module_module_registration_hook(trimmer.on_new_module),
        torch.nn.modules.module.register_module_parameter_registration_hook(trimmer.on_new_weight),
        trimmer,
    ):
        yield
    trimmer.move_on(set())
