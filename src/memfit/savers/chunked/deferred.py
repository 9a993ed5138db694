"""A tensor that stands for logits and holds none. Ops with a rule stay deferred, and any other makes them whole."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memfit.core.errors import InputError
from memfit.savers.chunked.formula import Formula, Sweep
from memfit.savers.devices import autocast_dtype
from memfit.savers.internals import (
    PRIVATE_DESCRIPTIONS,
    as_plain_tensors,
    tensor_without_storage,
    tree_leaves,
    tree_map_only,
    unobserved,
    viewed_tensor,
    write_count,
)

# JOINED: Logits that are computed late are right only if their operands are as they were.


class Seal:
    """Notices that a tensor was written to. Writes through `.data` are not counted, so weights are also sampled."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._writes = write_count(tensor)
        is_sampled = is_trained(tensor) and torch.is_grad_enabled() and not tensor.is_meta
        self._sample = self._line().clone() if is_sampled else None

    def has_data(self) -> bool:
        """FSDP frees a weight's storage and keeps the tensor."""
        is_weight = isinstance(viewed_tensor(self.tensor), torch.nn.Parameter)
        return not is_weight or not self.tensor.numel() or self.tensor.untyped_storage().nbytes() > 0

    def is_unwritten(self) -> bool:
        return write_count(self.tensor) == self._writes

    def drift(self) -> Tensor | None:
        """A flag, still on the device: whether the sample has changed."""
        return None if self._sample is None else (self._line() - self._sample).abs().gt(0).any()

    def _line(self) -> Tensor:
        """One number for each word."""
        tensor = self.tensor.detach()
        return tensor.select(int(tensor.shape[1] < tensor.shape[0]), 0) if tensor.dim() == 2 else tensor


def is_trained(tensor: Tensor) -> bool:
    viewed = viewed_tensor(tensor)
    return viewed.requires_grad and viewed.is_leaf


# JOINED: Calls that were put off, and running them after all when somebody reads the logits.
#
# They run as they were made, with that autocast and that gradient mode, so the values are the plain model's to the bit.

_CHANGED = (
    "With the chunked loss, logits are computed when they are first read, and the head's weights or input have "
    "changed since the call. Read them before the update, as in `logits = out.logits.detach()`."
)
_FREED = (
    "With the chunked loss, the head's weights are needed after it has run, and FSDP has freed them. "
    "Shard the head with the root module, and read the logits before backward."
)
_SERIALS = itertools.count()
_READING_WEIGHTS: "weakref.WeakSet[Record]" = weakref.WeakSet()


@dataclass
class Watch:
    """What became of the logits of one call of the model."""

    chunk_tokens: int | None
    is_strict: bool
    """The call has labels, so its logits must end in a chunked loss, and anything that needs them whole is refused."""
    is_probe: bool = False
    """Losses are counted and not computed."""
    is_running: bool = True
    refuse: Callable[[str], Exception] | None = None
    """Set while making the whole logits would defeat the saver. It is given the name of the op that needs them."""
    reader: str | None = None
    losses: int = 0
    drifts: list[Tensor] = field(default_factory=list)
    """Flags that a weight had changed too early. Only a reader of the logits waits for them."""


class Record:
    def __init__(
        self,
        call: tuple[Callable[..., Tensor], Any, Any],
        meta: Tensor,
        device: torch.device,
        formula: Formula | None,
        watch: Watch,
    ) -> None:
        """`call` has records in place of deferred tensors. `meta` has the result's sizes, strides and dtype."""
        self.meta, self.device, self.formula, self.watch = meta, device, formula, watch
        self.value: Tensor | None = None
        self.readers: weakref.WeakSet[Record] = weakref.WeakSet()
        self.hooks: list[Callable[..., Any]] = []
        self.is_view = False
        self.uniform_losses: Tensor | None = None
        self._function, *self._arguments = call
        self._serial = next(_SERIALS)
        self._grad_enabled, self._is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = autocast_dtype(device)
        self._seals = [Seal(tensor) for tensor in tree_leaves(self._arguments) if isinstance(tensor, Tensor)]
        for source in self._sources():
            source.readers.add(self)
        if any(is_trained(seal.tensor) for seal in self._seals):
            _watch_optimizers()
            _READING_WEIGHTS.add(self)

    def read(self, reader: str) -> Tensor:
        """Related calls all run now, in order, so that views and later writes behave as if none had been put off."""
        if self.value is None:
            if self.watch.refuse:
                raise self.watch.refuse(reader)
            self.watch.reader = reader
            self.check_unchanged()
            self._run_relatives()
        self._check_drifts()
        assert self.value is not None
        return self.value

    def check_unchanged(self) -> None:
        seals = self._all_seals()
        if not all(seal.has_data() for seal in seals):
            raise InputError(_FREED)
        if not all(seal.is_unwritten() for seal in seals):
            raise InputError(_CHANGED)
        if not self.watch.is_running:  # Reading a flag waits for the device, and no update comes within a call.
            self._note_drifts()
            self._check_drifts()

    def outlive_update(self) -> None:
        """Keep whichever is smaller: the logits, or a copy of the weights that they come from."""
        trained = [seal.tensor for seal in self._seals if is_trained(seal.tensor)]
        if not trained or not all(seal.has_data() and seal.is_unwritten() for seal in self._all_seals()):
            return  # If they are spoilt already, a read fails, and a loop that reads nothing goes on.
        self._note_drifts()
        if self.meta.nbytes <= sum(tensor.nbytes for tensor in trained):
            self._run_relatives()
            return
        for record in self._relatives():
            record.formula = None
        self._arguments = tree_map_only(Tensor, lambda t: t.detach().clone() if is_trained(t) else t, self._arguments)
        self._seals = [seal for seal in self._seals if not is_trained(seal.tensor)]

    def _note_drifts(self) -> None:
        self.watch.drifts += [drift for seal in self._all_seals() if (drift := seal.drift()) is not None]

    def _check_drifts(self) -> None:
        if any(self.watch.drifts):
            raise InputError(_CHANGED)
        self.watch.drifts.clear()

    def _run_relatives(self) -> None:
        pending = sorted(self._relatives(), key=lambda record: -record._serial)
        while pending:  # Each is let go once it has run, so that intermediate results are freed.
            pending.pop()._run()

    def _all_seals(self) -> list[Seal]:
        return [seal for record in self._relatives() for seal in record._seals]

    def _sources(self) -> list["Record"]:
        return [argument for argument in tree_leaves(self._arguments) if isinstance(argument, Record)]

    def _relatives(self) -> set["Record"]:
        found, frontier = {self}, [self]
        while frontier:
            record = frontier.pop()
            new = {other for other in (*record._sources(), *record.readers) if other.value is None} - found
            found |= new
            frontier += new
        return found

    def _run(self) -> None:
        args, kwargs = tree_map_only(Record, lambda source: source.value, self._arguments)
        autocast: Any = contextlib.nullcontext()
        if self._autocast != autocast_dtype(self.device):
            autocast = torch.autocast(self.device.type, self._autocast, bool(self._autocast), cache_enabled=False)
        with torch.inference_mode(self._is_inference), torch.set_grad_enabled(self._grad_enabled), autocast:
            self.value = self._function(*args, **kwargs)
        for hook in self.hooks if self.value.requires_grad else ():
            self.value.register_hook(hook)
        self._arguments, self._seals, self.formula, self.uniform_losses = [], [], None, None


def meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with unobserved():  # A memory tracker would take it for the logits.
        return torch.empty(shape, dtype=dtype, device="meta")


@functools.cache
def _watch_optimizers() -> None:
    """Loops read `out.logits` after `optimizer.step()`. This does nothing once the output has been dropped."""
    register_optimizer_step_pre_hook(_before_update)


def _before_update(*_: Any) -> None:
    while _READING_WEIGHTS:
        _READING_WEIGHTS.pop().outlive_update()


Rule = Callable[..., Any]
"""Called as `rule(function, *args, **kwargs)`. Returns the result, or None if it needs the whole logits."""

_PROPERTIES = "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested "
_PROPERTIES += "is_quantized itemsize nbytes"
_METHODS = "size dim ndimension numel nelement stride element_size is_floating_point is_complex is_contiguous __len__"
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES.split(), *PRIVATE_DESCRIPTIONS)),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.numel,
}


class DeferredLogits(Tensor):
    rules: ClassVar[dict[Any, Rule]] = {}
    record: Record
    _adopted: Tensor | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        deferred = [value for value in tree_leaves((args, kwargs)) if isinstance(value, cls)]
        with as_plain_tensors():
            if function in _DESCRIPTIONS and all(tensor.record.value is None for tensor in deferred):
                return function(*args, **kwargs)
            if function in cls.rules and "out" not in kwargs and all(tensor._is_open() for tensor in deferred):
                result = cls.rules[function](function, *args, **kwargs)
                if result is not None:
                    return result
            args, kwargs = tree_map_only(cls, lambda tensor: tensor._whole(_name(function)), (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, beneath autograd, which has already taken note of the op."""
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.record.read(str(op)).detach(), (args, kwargs or {}))
        return op(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with as_plain_tensors():
            return self._whole("pickle").__reduce_ex__(protocol)

    def _is_open(self) -> bool:
        return self.record.formula is not None

    def _whole(self, reader: str) -> Tensor:
        value = self.record.read(reader)
        if not self.requires_grad or value.requires_grad:
            return value
        if self._adopted is None:
            with torch.enable_grad():
                self._adopted = _Adopt.apply(self)
        return self._adopted


def defer(record: Record, overwritten: DeferredLogits | None = None) -> DeferredLogits:
    """The tensor for a record: a new one, or the one that an in-place op wrote to."""
    with as_plain_tensors():
        tensors = record.formula.tensors.values() if record.formula else ()
        return _Link.apply(overwritten, record, *tensors)


class _Link(torch.autograd.Function):
    """Puts the deferred tensor in the graph, for code that passes it by: DDP's search, a custom autograd function."""

    @staticmethod
    def forward(ctx: Any, overwritten: DeferredLogits | None, record: Record, *tensors: Tensor) -> DeferredLogits:
        ctx.set_materialize_grads(False)
        ctx.formula, ctx.chunk_tokens = record.formula, record.watch.chunk_tokens
        if overwritten is None:
            logits = tensor_without_storage(DeferredLogits, record.meta, record.device)
        else:
            ctx.mark_dirty(logits := overwritten)
        logits.record = record
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        formula: Formula = ctx.formula
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        by_row = gradient.reshape(-1, gradient.shape[-1])
        gradients = Sweep(formula.term, tuple(formula.tensors), ctx.chunk_tokens).run(
            formula.tensors.values(),
            ctx.needs_input_grad[2:],
            formula.row_numbers(gradient.shape).flatten(),
            lambda span, logits: by_row[span].to(logits),
        )
        return None, None, *gradients


class _Adopt(torch.autograd.Function):
    """The values of a deferred tensor that another autograd function returned, with the history that it gave them."""

    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits) -> Tensor:
        return logits.record.read("an autograd function").detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _name(function: Any) -> str:
    described = function.__self__ if getattr(function, "__name__", None) == "__get__" else function
    return getattr(described, "__name__", str(described))


def rule_for(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the methods and functions of these names."""

    def register(rule: Rule) -> Rule:
        for owner in (Tensor, torch, torch.nn.functional):
            functions = [getattr(owner, name, None) for name in names]
            DeferredLogits.rules |= {function: rule for function in functions if callable(function)}
        return rule

    return register
