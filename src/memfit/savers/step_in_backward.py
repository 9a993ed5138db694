"""Update weights while backward runs, and drop their gradients, so that the gradients never all exist.

The loop stays as it was: `optimizer.step()` updates the few weights that are left, and ends the step. Until then, one
spent gradient is stood in for by a tensor that refuses every op. Clipping, unscaling or accumulating would otherwise
find no gradients, and do nothing in silence.
"""

import functools
import gc
import sys
import weakref
from typing import Any, NoReturn

import torch

from memfit.core.errors import InputError
from memfit.savers import internals, optimizer_offload
from memfit.savers.optimizer_pieces import bare_optimizer, check_piecewise, parameters_of, piece_bytes

_ATTRIBUTE = "_memfit_step_in_backward"
_ACCUMULATES = (
    "step_in_backward has already used this step's gradients, so they cannot accumulate. Call optimizer.step() after "
    "every backward, and checkpoint with use_reentrant=False; or leave step_in_backward out."
)
_READS = (
    "step_in_backward has already used and dropped the gradients, so nothing can clip, unscale or measure them. "
    "Take out the clipping and the gradient scaler, or leave step_in_backward out. Trainer measures them for its log. "
    "To change over to an optimizer that was made earlier, give that one to memfit.apply."
)


class _SpentGradient(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise InputError(_ACCUMULATES if internals.op_name(op) in ("add", "add_") else _READS)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward has used and dropped>"


class _Stepping:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.piece_bytes = piece_bytes(optimizer)
        self.seen: set[int] = set()
        self.waiting_bytes = 0
        self.settings: list[Any] = []
        self.marked: torch.Tensor | None = None
        self.reference_counts, self.known = _reference_counts(), weakref.WeakSet(_optimizers())
        # The parameters outlive an optimizer that is replaced, and must not go on stepping it.
        on_gradient = functools.partial(_on_gradient, weakref.ref(optimizer))
        trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        self.handles = [
            *(parameter.register_post_accumulate_grad_hook(on_gradient) for parameter in trained),
            optimizer.register_step_pre_hook(self.before_step),
            optimizer.register_step_post_hook(self.after_step),
        ]

    def on_gradient(self, optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> None:
        if id(parameter) in self.seen:
            raise InputError(_ACCUMULATES)
        if not self.seen:
            if self.is_replaced(optimizer):
                remove(optimizer)
                return
            _check_one_device(optimizer)
            self.settings = _settings(optimizer)
        self.seen.add(id(parameter))
        self.waiting_bytes += parameter.nbytes
        if self.waiting_bytes < self.piece_bytes:
            return
        marked = parameter if self.marked is None else self.marked
        self.unmark()
        optimizer_offload.update(optimizer)
        optimizer.zero_grad()
        self.waiting_bytes, self.marked = 0, marked
        marked.grad = internals.tensor_without_storage(_SpentGradient, marked, marked.device)

    def is_replaced(self, optimizer: torch.optim.Optimizer) -> bool:
        """A newer optimizer has its weights. Its scheduler often keeps the old one alive, and PyTorch has no hook."""
        if self.reference_counts == (counts := _reference_counts()):
            return False
        self.reference_counts = counts
        return any(other not in self.known and _takes_over(other, optimizer) for other in _optimizers())

    def unmark(self) -> None:
        if self.marked is not None:
            self.marked.grad, self.marked = None, None

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if any(args[1:]) or kwargs.get("closure"):
            raise InputError("step_in_backward takes no closure. Call backward first, and then optimizer.step().")
        if self.marked is not None and self.settings != _settings(optimizer):
            raise InputError(
                "The optimizer's settings changed after backward, and step_in_backward has already updated weights "
                "with the old ones. Set the learning rate before backward, or after optimizer.step()."
            )
        self.unmark()

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        optimizer.zero_grad()  # The next backward would take what is left for its own.
        self.seen, self.waiting_bytes = set(), 0


def check(optimizer: Any) -> None:
    optimizer = bare_optimizer(optimizer)
    check_piecewise(optimizer, "--step-in-backward")
    _check_one_device(optimizer)
    if _ATTRIBUTE not in vars(optimizer) and any(p.grad is not None for p in parameters_of(optimizer)):
        raise InputError("step_in_backward cannot add to gradients that exist. Call optimizer.zero_grad() first.")


def apply(optimizer: Any) -> None:
    check(optimizer)
    optimizer = bare_optimizer(optimizer)
    if _ATTRIBUTE not in vars(optimizer):
        vars(optimizer)[_ATTRIBUTE] = _Stepping(optimizer)


def remove(optimizer: Any) -> None:
    if stepping := vars(bare_optimizer(optimizer)).pop(_ATTRIBUTE, None):
        stepping.unmark()
        for handle in stepping.handles:
            handle.remove()


def give_way(optimizer: Any, successor: Any) -> None:
    if _takes_over(successor, bare_optimizer(optimizer)):
        remove(optimizer)


def _takes_over(other: Any, optimizer: torch.optim.Optimizer) -> bool:
    other = bare_optimizer(other)
    if other is optimizer or not vars(other).get("param_groups"):
        return False
    return not set(parameters_of(optimizer)).isdisjoint(parameters_of(other))


def _optimizer_classes(kind: type[torch.optim.Optimizer] = torch.optim.Optimizer) -> list[type]:
    return [kind, *(each for subclass in kind.__subclasses__() for each in _optimizer_classes(subclass))]


def _reference_counts() -> list[int]:
    """Each instance refers to its class, so this changes when an optimizer is made. Finding them takes far longer."""
    return list(map(sys.getrefcount, _optimizer_classes()))


def _optimizers() -> list[torch.optim.Optimizer]:
    return [each for each in gc.get_referrers(*_optimizer_classes()) if issubclass(type(each), torch.optim.Optimizer)]


def _on_gradient(reference: weakref.ref[torch.optim.Optimizer], parameter: torch.Tensor) -> None:
    if (optimizer := reference()) is not None:
        vars(optimizer)[_ATTRIBUTE].on_gradient(optimizer, parameter)


def _settings(optimizer: torch.optim.Optimizer) -> list[Any]:
    """A learning rate that is a tensor is left out, since reading it would stall the device."""
    values = (value for group in optimizer.param_groups for value in group.values())
    return [value for value in internals.tree_leaves(list(values)) if isinstance(value, (int, float))]


def _check_one_device(optimizer: torch.optim.Optimizer) -> None:
    if len({parameter.device for parameter in parameters_of(optimizer)}) > 1:
        raise InputError(
            "--step-in-backward needs the trained weights on one device, since each device runs its own backward. "
            "Move them to one, or leave it out."
        )
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise InputError(
            "--step-in-backward would use each gradient before the other processes' are averaged in. "
            "Train in one process, or leave it out."
        )
