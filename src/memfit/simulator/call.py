"""One op on the simulated device: allocate its results, and pass on what is known of their values.

Most kernels allocate their results and nothing else. For the others a platform has a rule, which
is given the Call and the op's arguments. It may `hold` scratch space before or after it asks for
the `results`, or make the results itself and return them.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.errors import SimulationError
from memfit.core.forecast import Finding
from memfit.simulator import gpus, internals, state, storage
from memfit.simulator.internals import Op, tree_map_only
from memfit.simulator.layout import Layout
from memfit.simulator.values import Computation, Target, Unknown, Written, copy_of, tensors_in
from memfit.simulator.work import is_intercepted, kernel_of

ANY_ELEMENTWISE = "(elementwise)"
"""In place of an op's name: the rule for elementwise ops that have none of their own."""

_PENDING: Any = object()
_KEEP_UPPER_BOUND = {"max", "min", "amax.out", "amin.out", "max.dim_max", "min.dim_min", "any.out", "any.all_out"}
_META = torch.device("meta")
# Schemas mark an argument as written, but not whether it is read first.
_OVERWRITING = {"copy_", "fill_", "zero_"}
_UNTAGGED_ELEMENTWISE = _OVERWRITING | {"masked_fill_", "where"}
# What scripts make batches and masks from. A draw on the host is as good as one on the card.
_DRAWS = {"random_", "uniform_", "bernoulli_", "randperm"}
# A mask may be among the indices, but by then PyTorch has counted it and sized `out`.
_SIZED_BY_CALLER = {"index.Tensor_out"}
_SIZED_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_META_RESULTS: dict[Any, Any] = {}


def run_op(op: Op, *args: Any, **kwargs: Any) -> Any:
    call = Call(op, args, kwargs)
    rules = call.simulation.rules
    rule = rules.get(call.signature.name) or (rules.get(ANY_ELEMENTWISE) if call.signature.elementwise else None)
    recorder, previous_gpu = call.simulation.recorder, None
    if len(recorder.gpus) > 1:
        previous_gpu = gpus.select(gpus.of_op(call.signature.name, [*args, *kwargs.values()]))
    try:
        results = rule(call, *args, **kwargs) if rule else None
        results = call.results() if results is None else results
        call.note_work(results)
        return results
    finally:
        call.release_scratch()
        if previous_gpu is not None:
            recorder.thread.gpu = previous_gpu


@dataclass(frozen=True, slots=True)
class Signature:
    """What an op's schema and tags say about it."""

    name: str
    names: tuple[str, ...]
    """Of its arguments."""
    written: tuple[int | str, ...]
    """Positions, or keywords, of the arguments that the op writes to."""
    overwritten: frozenset[int | str]
    """Those among them that it does not read first."""
    returned: tuple[int | str, ...] | None
    """The arguments that it returns, or None if it returns anything new."""
    has_out: bool
    """It has `out` arguments, which its caller may have left for it to size."""
    elementwise: bool
    random: bool
    draws_data: bool
    sized_by_values: bool


@functools.cache
def _signature_of(op: Op) -> Signature:
    schema = internals.schema(op)
    packet = schema.name.removeprefix("aten::")
    name = f"{packet}.{schema.overload_name}".rstrip(".")
    places = {arg.name: arg.name if arg.kwarg_only else index for index, arg in enumerate(schema.arguments)}
    written = [arg for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
    place_of_alias = {frozenset(arg.alias_info.before_set): places[arg.name] for arg in written}
    aliases = [frozenset(result.alias_info.before_set) if result.alias_info else None for result in schema.returns]
    returned = tuple(place_of_alias[alias] for alias in aliases if alias in place_of_alias)
    returns_only_arguments = bool(written) and len(returned) == len(aliases)
    return Signature(
        name=name,
        names=tuple(places),
        written=tuple(places[arg.name] for arg in written),
        overwritten=frozenset(places[arg.name] for arg in written if arg.is_out or packet in _OVERWRITING | _DRAWS),
        returned=returned if returns_only_arguments else None,
        has_out=any(arg.is_out for arg in written) and name not in _SIZED_BY_CALLER,
        elementwise=torch.Tag.pointwise in op.tags or packet in _UNTAGGED_ELEMENTWISE,
        random=torch.Tag.nondeterministic_seeded in op.tags,
        draws_data=packet in _DRAWS,
        sized_by_values=name not in _SIZED_BY_CALLER and not _SIZED_BY_VALUES.isdisjoint(op.tags),
    )


class Call:
    __slots__ = ("_results", "_scratch", "args", "kwargs", "op", "signature", "simulation")

    def __init__(self, op: Op, args: Any, kwargs: dict[str, Any]) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.signature = _signature_of(op)
        self.simulation = state.current()
        self._results = _PENDING
        self._scratch: list[int] = []

    def hold(self, *sizes_bytes: int) -> None:
        """Allocate scratch space that lasts until the kernel returns."""
        if self.simulation.recording:
            self._scratch += [self.simulation.recorder.allocate(size) for size in sizes_bytes if size]

    def hold_briefly(self, *sizes_bytes: int) -> None:
        """Allocate scratch space that is released before the kernel's next allocation."""
        held = len(self._scratch)
        self.hold(*sizes_bytes)
        self.release_scratch(keep=held)

    def hold_contiguous(self, *tensors: torch.Tensor | None) -> None:
        """Hold a copy of each tensor that is not contiguous."""
        self.hold(*(tensor.nbytes for tensor in tensors if tensor is not None and not tensor.is_contiguous()))

    def release_scratch(self, keep: int = 0) -> None:
        while len(self._scratch) > keep:
            self.simulation.recorder.release(self._scratch.pop())

    def results(self) -> Any:
        if self._results is _PENDING:
            self._results = self._make_results()
        return self._results

    def note_work(self, results: Any) -> None:
        recorder = self.simulation.recorder
        if (kernels := recorder.kernels) is None:
            return
        written = [self._argument(place) for place in self.signature.written] if results is None else results
        if kernel := kernel_of(self.signature.name, self._named_arguments, self._read(), written):
            if recorder.thread.gpu in recorder.beside:
                kernel = kernel._replace(size_bytes=0, work=0)
            kernels.append(kernel._replace(is_intercepted=True) if is_intercepted() else kernel)

    def cannot_size(self, reason: str) -> SimulationError:
        return SimulationError(f"memfit cannot size {self.op}, called at {self.simulation.where()}: {reason}")

    def guessed_size(self) -> None:
        text = (
            f"A number read at {self.simulation.where()} depends on the weights and sets the size of later tensors, "
            "so the job may need more. Replace it with the largest value that it can take, and estimate again."
        )
        self.simulation.find(Finding("guessed-size", text, "no-verdict"))

    def _make_results(self) -> Any:
        signature = self.signature
        written = self._written()
        if signature.sized_by_values:
            self.simulation.recorder.refuse_in_capture()
            return self._compute_now(written)
        if signature.has_out and not all(tensor.numel() for tensor in written):  # The caller left sizing to us.
            for tensor, meta in zip(written, tensors_in([self._meta_results()]), strict=False):
                storage.restride(tensor, meta.shape, meta.stride())
        computation = self._computation()
        bound = self._upper_bound(written) if computation is None and self.simulation.runs_script else None
        if signature.returned is None:
            results = _map_results(self._meta_results(), _allocate_like)
            written += tensors_in([results])
        else:
            returned = tuple(map(self._argument, signature.returned))
            results = returned[0] if len(returned) == 1 else returned or None
        for slot, tensor in enumerate(written):
            _write(tensor, computation, slot)
        if bound is not None and Layout.of(written[0]).covers((first := storage.storage_of(written[0])).size_bytes):
            first.upper_bound = bound
        return results

    def _upper_bound(self, written: list[torch.Tensor]) -> float | None:
        """Follow the count of an unknown mask through the ops that keep its order."""
        name = self.signature.name
        if name == "copy_":
            return storage.upper_bound(self.args[1]) if self.args[0].dtype != torch.bool else None
        if name in _KEEP_UPPER_BOUND:
            return storage.upper_bound(self.args[0])
        if name == "sum.IntList_out" and (most := storage.upper_bound(self.args[0])) is not None:
            return most * (self.args[0].numel() // max(written[0].numel(), 1))
        if (
            name == "add.out"
            and isinstance(self.args[1], int)
            and (most := storage.upper_bound(self.args[0])) is not None
        ):
            return most + self.args[1] * self.kwargs.get("alpha", 1)
        return None

    def _argument(self, place: int | str) -> Any:
        if isinstance(place, str):
            return self.kwargs.get(place)
        return self.args[place] if place < len(self.args) else None

    def _named_arguments(self) -> dict[str, Any]:
        return dict(zip(self.signature.names, self.args, strict=False)) | self.kwargs

    def _written(self) -> list[torch.Tensor]:
        return tensors_in([self._argument(place) for place in self.signature.written])

    def _read(self) -> list[torch.Tensor]:
        arguments = [*enumerate(self.args), *self.kwargs.items()]
        return tensors_in([value for place, value in arguments if place not in self.signature.overwritten])

    def _meta_results(self) -> Any:
        is_custom = self.op.namespace != "aten"
        try:
            results = _run_on_meta(self.op, self.args, self.kwargs)
        except RuntimeError as error:
            if not (isinstance(error, NotImplementedError) or "no fake impl" in str(error)):
                raise
            if is_custom:
                raise self.cannot_size("it is a custom kernel with no shape function.") from error
            raise self.cannot_size("PyTorch has no shape function for it.") from error
        if is_custom and self.simulation.torch_device.type == "cuda":
            operand_bytes = sum(tensor.nbytes for tensor in (*self._read(), *tensors_in([results])))
            text = f"The scratch space of custom kernels, such as {self.op}, is unknown. The margin has room for"
            text += " a copy of one call's operands and results."
            self.simulation.find(Finding("custom-kernel", text, "wider-margin", operand_bytes))
        return results

    def _computation(self) -> Computation | None:
        """The call in a form that can be run later, if all that it reads is known."""
        signature, read = self.signature, self._read()
        is_script = self.simulation.runs_script
        if (signature.random and not (is_script and signature.draws_data)) or not all(map(storage.is_known, read)):
            return None
        if self.op.namespace != "aten" and not self.op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU):
            return None
        if is_script and any(map(_is_weight, (*read, *self._written()))):
            return None
        targets: list[Target] = []

        def freeze(place: int | str, value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [freeze(place, item) for item in value]
            if not isinstance(value, torch.Tensor):
                return value
            if place not in signature.written:
                return storage.operand(value)
            initial = None if place in signature.overwritten else storage.operand(value)
            targets.append(Target(len(targets), Layout.of(value), initial))
            return targets[-1]

        args = [freeze(place, value) for place, value in enumerate(self.args)]
        kwargs = {place: freeze(place, value) for place, value in self.kwargs.items()}
        return Computation(self.op, args, kwargs, signature.elementwise)

    def _compute_now(self, written: list[torch.Tensor]) -> Any:
        computation = self._computation()
        try:
            if computation is None:
                raise Unknown
            returned, host_written = computation.run()
        except Unknown:
            if self.simulation.runs_script and not written:
                return self._guess_results()
            reason = "its result depends on values that are unknown without real weights and data."
            raise self.cannot_size(reason) from None
        for tensor, value in zip(written, host_written, strict=True):
            _fill(storage.resize(tensor, value.shape), value)
        if written:
            return written[0] if len(written) == 1 else tuple(written)
        return tree_map_only(torch.Tensor, _from_host, returned)

    def _guess_results(self) -> Any:
        """Scripts filter and count their predictions. A mask selects everything, which is the most that it can."""
        name, tensor, where = self.signature.name, self.args[0], self.simulation.where()
        if name in ("equal", "allclose"):
            self.simulation.guess(f"A comparison at {where} depends on the weights, and is taken as False.")
            return False
        if name in ("nonzero", "masked_select"):
            self.simulation.guess(f"The mask at {where} is unknown, and is taken as all true.")
            places = torch.broadcast_shapes(*(each.shape for each in tensors_in(self.args))).numel()
            is_listing = name == "nonzero"
            return storage.empty(
                (places, tensor.dim()) if is_listing else (places,), torch.int64 if is_listing else tensor.dtype
            )
        stand_ins = tree_map_only(torch.Tensor, lambda each: torch.zeros_like(each, device="cpu"), self.args)
        taken_as = "zeros"
        if "unique" in name and tensor.numel():  # Their largest result.
            taken_as, distinct = "all different", torch.arange(tensor.numel(), device="cpu").view(tensor.shape)
            most = storage.upper_bound(tensor)
            stand_ins = ((distinct if most is None else distinct.clamp(max=most)).to(tensor.dtype), *stand_ins[1:])
        elif name.startswith("repeat_interleave"):
            if (most := storage.upper_bound(tensor)) is None:
                self.guessed_size()
            taken_as, stand_ins = f"{most or 1}", (stand_ins[0].fill_(most or 1), *stand_ins[1:])
        self.simulation.guess(f"The values that size {name} at {where} are unknown, and are taken as {taken_as}.")
        returned = self.op(*stand_ins, **self.kwargs)
        return tree_map_only(torch.Tensor, _from_host, returned)


def _is_weight(tensor: torch.Tensor) -> bool:
    """However a script initialises or loads one, its real values are others."""
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _map_results(results: Any, function: Any) -> Any:
    if isinstance(results, (list, tuple)):
        return type(results)([_map_results(result, function) for result in results])
    return function(results) if isinstance(results, torch.Tensor) else results


def _allocate_like(tensor: torch.Tensor) -> torch.Tensor:
    return storage.empty_strided(tensor.shape, tensor.stride(), tensor.dtype)


def _from_host(value: torch.Tensor) -> torch.Tensor:
    return _fill(_allocate_like(value), value)


def _fill(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    target = storage.storage_of(tensor)
    laid_out = torch.empty(target.size_bytes // tensor.element_size(), dtype=tensor.dtype, device="cpu")
    Layout.of(tensor).view_of(laid_out).copy_(value)
    target.content, target.is_unwritten = copy_of(laid_out), False
    return tensor


def _write(tensor: torch.Tensor, computation: Computation | None, slot: int) -> None:
    target = storage.storage_of(tensor)
    beneath, was_unwritten = target.content, target.is_unwritten
    target.content, target.upper_bound, target.is_unwritten = None, None, False
    if computation is None:
        return
    layout = Layout.of(tensor)
    is_whole = layout.covers(target.size_bytes)
    if is_whole or beneath or was_unwritten:
        target.content = Written(computation, slot, layout, target.size_bytes, None if is_whole else beneath).read


def _run_on_meta(op: Op, args: Any, kwargs: Any) -> Any:
    """The op's results on the meta device. Layers repeat, so nearly every call is answered from the cache."""
    key = op, _describe(args), _describe(tuple(kwargs.items())), torch.get_default_dtype()
    if key not in _META_RESULTS:
        args, kwargs = tree_map_only((torch.Tensor, torch.device), _on_meta, (args, kwargs))
        _META_RESULTS[key] = op(*internals.numbers_as_tensors(op, args), **kwargs)
    return _META_RESULTS[key]


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    return type(value), value  # 1, 1.0 and True are equal, and promote differently.


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return _META
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
