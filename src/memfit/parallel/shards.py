"""What a rank holds of a model that no rank holds whole, and how it loads one with only that much RAM.

The model is made exactly as one process makes it, so a seed gives the same weights under every strategy. Once the work
has moved on from a weight, the pages of the other ranks' rows go back to the system, and read as zeros.
"""

import ctypes
import functools
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from unittest import mock

import torch

from memfit.core.job import Recipe
from memfit.models.parts import find_blocks
from memfit.models.pretrained import holds_positions
from memfit.parallel.cuts import Cut, cuts_of, span_of
from memfit.parallel.internals import TorchDispatchMode, mesh_without_groups, tree_leaves
from memfit.parallel.ranks import Ranks
from memfit.parallel.tensor_plan import TensorPlan
from memfit.simulator.internals import local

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
    """The `Holding` of a rank that has some rows of every weight, or of its slice under tensor parallelism."""

    ranks: Ranks
    shards: int
    recipe: Recipe = field(default_factory=Recipe)
    dims: dict[str, set[int | None]] = field(default_factory=dict)
    """For each end of a name, the dimensions along which the weights of that name will be sliced."""

    def of(self, model: Any) -> "Rows":
        """For loading a model like this one. Until it is known, a tensor-parallel rank keeps everything."""
        if not self.recipe.tensor_parallel:
            return self
        planned, dims = TensorPlan.of(model, self.recipe).dims(model), defaultdict(set)
        for name, _ in model.named_parameters():
            for start in range(len(parts := name.split("."))):
                dims[".".join(parts[start:])].add(planned.get(name))
        return replace(self, dims=dict(dims))

    def kept(self, name: str, count: int) -> slice:
        return self._kept(name, (count, 0))[0]

    def kept_columns(self, name: str, count: int) -> slice:
        return self._kept(name, (0, count))[1]

    def _kept(self, name: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
        dims = self.dims.get(name, ()) if self.recipe.tensor_parallel else {None}
        return self._region(self.ranks.rank, shape, *dims) if len(dims) == 1 else tuple(slice(0, n) for n in shape)

    def gather_each(self, model: Any, weights: Iterable[torch.nn.Parameter]) -> Iterator[torch.Tensor | None]:
        """Each rank gives its own part, or, before the model is split, a tensor in which that part is right."""
        cuts, slices = cuts_of(model), self.recipe.mesh.tensor
        planned = TensorPlan.of(model, self.recipe).dims(model) if slices > 1 and not cuts else {}
        dims = {model.get_parameter(name): dim for name, dim in planned.items()}
        for weight in weights:
            dim, shape = cuts.get(weight) or (dims.get(weight), weight.shape)
            holders = range(0, self.shards * slices, slices if dim is None else 1)
            if hasattr(weight, "to_local"):
                piece = weight.to_local()
            else:
                piece = weight if weight in cuts else weight[self._region(self.ranks.rank, shape, dim)]
            like = torch.empty(shape, dtype=weight.dtype, device="meta")
            yield self.ranks.assemble(like, piece, {rank: self._region(rank, shape, dim) for rank in holders})

    def as_whole(self, piece: Any, cut: Cut) -> Any:
        """A DTensor over the same memory, which says where a piece of a sliced weight's state lies in the whole."""
        from torch.distributed.tensor import DTensor, Shard

        slices, whole = self.recipe.mesh.tensor, torch.empty(cut.whole_shape, device="meta")
        first = self.ranks.rank - self.ranks.rank % (self.shards * slices)
        ranks = torch.arange(first, first + self.shards * slices, device="cpu").view(self.shards, slices).T
        return DTensor.from_local(
            piece.to_local() if hasattr(piece, "to_local") else piece,
            mesh_without_groups(piece.device.type, ranks),
            [Shard(cut.dim), Shard(0)],
            shape=whole.shape,
            stride=whole.stride(),
        )

    def _region(self, rank: int, shape: tuple[int, ...], dim: int | None) -> tuple[slice, ...]:
        """A weight is sliced along `dim`, and the slice is then sharded by rows."""
        slices, region = self.recipe.mesh.tensor, [slice(0, size) for size in shape]
        if dim is not None:
            region[dim] = span_of(rank % slices, slices, shape[dim])
        if region:
            own = span_of(rank // slices % self.shards, self.shards, region[0].stop - region[0].start)
            region[0] = slice(region[0].start + own.start, region[0].start + own.stop)
        return tuple(region)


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
                if isinstance(self._holding, Rows) and weight.dim() == 2:
                    columns = self._holding.kept_columns(self._name(address), weight.shape[1])
                    _give_back_columns(weight, own, columns)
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


def _give_back_columns(weight: torch.Tensor, rows: slice, kept: slice) -> None:
    """From the end of the kept columns in one row to their start in the next."""
    size, width, address = weight.element_size(), weight.shape[1], weight.data_ptr()
    if (width - kept.stop + kept.start) * size >= mmap.PAGESIZE:
        for row in range(rows.start, rows.stop - 1):
            _give_back(address + (row * width + kept.stop) * size, address + ((row + 1) * width + kept.start) * size)


def untrimmed_bytes(model: torch.nn.Module) -> int:
    """What loading keeps beside this rank's columns: the rest of the pages at both ends of each row."""
    return sum(
        len(local(weight)) * min(2 * mmap.PAGESIZE, (cut.whole_shape[1] - weight.shape[1]) * weight.element_size())
        for weight, cut in cuts_of(model).items()
        if cut.dim == 1
    )


@contextmanager
def keeping_only(holding: Holding | None, outline: Any = None) -> Iterator[None]:
    """Only Linux takes pages back in this way. Elsewhere the model stays whole until it is sharded."""
    if holding is None or holding.ranks.size == 1 or sys.platform != "linux":
        yield
        return
    trimmer = _Trimmer(holding.of(outline) if isinstance(holding, Rows) and outline is not None else holding)
    with (
        mock.patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"),  # Its threads would load ahead of the trimming.
        torch.nn.modules.module.register_module_module_registration_hook(trimmer.on_new_module),
        torch.nn.modules.module.register_module_parameter_registration_hook(trimmer.on_new_weight),
        trimmer,
    ):
        yield
    trimmer.move_on(set())
