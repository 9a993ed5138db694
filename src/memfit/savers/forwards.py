"""Replace the `forward` of one module instance, so that the model still copies, pickles and saves as before.

A replacement is called as `replacement(module, inner, *args, **kwargs)`, where `inner(*args, **kwargs)` runs what it
replaced. It is copied and pickled with the module, so it is a module-level function, a `functools.partial` of one, or
an instance of a module-level class, and never a closure. Each saver has its own name, and they come off in any order.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint

from memfit.core.errors import InputError
from memfit.savers import internals
from memfit.savers.internals import REPLICATING_METHOD

Replacement = Callable[..., Any]

_ATTRIBUTE = "_memfit_forwards"


@dataclass
class _Stack:
    base: Callable[..., Any] | None
    """The forward that another library had put on the instance, if any."""
    replacements: dict[str, Replacement]
    """Innermost first."""


class _Forward:
    """Stands in for a bound method, which would unpickle as the class's own forward.

    Accelerate rebinds `__func__`, and Trainer and `generate` read the signature.
    """

    __name__ = "forward"

    def __init__(self, module: torch.nn.Module) -> None:
        self.__self__ = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self.__self__, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_class_forward(self.__self__))

    @property
    def __func__(self) -> Callable[..., Any]:
        def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _run(module, *args, **kwargs)

        # Not `functools.wraps`: Accelerate unwraps to the end of that chain, which would drop the savers.
        forward.__signature__ = inspect.signature(type(self.__self__).forward)  # type: ignore[attr-defined]
        return forward


def replace_forward(module: torch.nn.Module, name: str, replacement: Replacement, *, innermost: bool = False) -> None:
    """A new name goes around the others, or inside them if it never calls `inner`. A known one keeps its place."""
    if _ATTRIBUTE not in vars(module):
        vars(module)[_ATTRIBUTE] = _Stack(vars(module).get("forward"), {})
        vars(module)["forward"] = _Forward(module)
        vars(module)[REPLICATING_METHOD] = _refuse_replicas
    stack = vars(module)[_ATTRIBUTE]
    if innermost and name not in stack.replacements:
        stack.replacements = {name: replacement, **stack.replacements}
    stack.replacements[name] = replacement


def replacement_of(module: torch.nn.Module, name: str) -> Any:
    """What `replace_forward` was given under this name, or None."""
    stack = vars(module).get(_ATTRIBUTE)
    return stack.replacements.get(name) if stack else None


def restore_forwards(model: torch.nn.Module, name: str) -> None:
    """Take the replacements of this name off a module and everything in it."""
    for module in model.modules():
        stack = vars(module).get(_ATTRIBUTE)
        if stack is None:
            continue
        stack.replacements.pop(name, None)
        # If another library has wrapped the forward since, the empty stack stays beneath it and passes calls on.
        if not stack.replacements and isinstance(vars(module).get("forward"), _Forward):
            del vars(module)[_ATTRIBUTE], vars(module)["forward"], vars(module)[REPLICATING_METHOD]
            if stack.base is not None:
                vars(module)["forward"] = stack.base


def has_foreign_forward(module: torch.nn.Module) -> bool:
    """Another library has put a forward on the instance, which a replacement that never calls `inner` would skip."""
    stack = vars(module).get(_ATTRIBUTE)
    return (stack.base if stack else vars(module).get("forward")) is not None


def bare_model(model: Any) -> Any:
    """The transformers model inside peft's wrapper, or the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _refuse_replicas() -> NoReturn:
    """A replica copies the instance's attributes, so its forward would run the first card's weights."""
    raise InputError(
        "Savers do not work under nn.DataParallel, which Trainer picks when one process sees several cards. "
        "Start one process for each card with torchrun, or set CUDA_VISIBLE_DEVICES to one."
    )


def _class_forward(module: torch.nn.Module) -> Callable[..., Any]:
    return type(module).forward.__get__(module)


def _run(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    stack = vars(module).get(_ATTRIBUTE) or _Stack(None, {})
    forward = stack.base or _class_forward(module)
    for replacement in stack.replacements.values():
        forward = functools.partial(replacement, module, forward)
    return forward(*args, **kwargs)


# JOINED: Remember how some modules were set during forward, so that backward recomputes the same function.
#
# A plain graph does not mind `model.eval()`, another adapter, the end of `disable_adapter()`, or that of
# `torch.func.functional_call`, before its backward.

Mode = Callable[[], AbstractContextManager[Any]]

_NAMES = ("training", *internals.ADAPTER_SWITCHES)
# Reentrant checkpoints are autograd functions, as are DeepSpeed's and other libraries'.
_RECOMPUTING_FILES = torch.utils.checkpoint.__file__, torch.autograd.function.__file__
_mode: ContextVar[tuple[Mode, Any] | None] = ContextVar("mode", default=None)


@contextmanager
def under_mode(mode: Mode | None) -> Iterator[None]:
    """What a saver runs in here, and recomputes in backward, is then under the same mode."""
    token = _mode.set((mode, _open_checkpoints()) if mode else None)
    try:
        with mode() if mode else nullcontext():
            yield
    finally:
        _mode.reset(token)


def mode_in_force() -> Mode | None:
    """None inside a checkpoint that began under the mode, since backward will recompute that part without it."""
    entered = _mode.get()
    return entered[0] if entered and entered[1] == _open_checkpoints() else None


def _open_checkpoints() -> tuple[int, Any]:
    """Grad mode would not tell: a reentrant checkpoint further out turns it off in one pass and on in the other."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return sum(file in _RECOMPUTING_FILES for file in files), internals.saved_tensors_hooks()


class Switches:
    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._mode = mode_in_force()
        self._entries: list[tuple[dict[str, Any], str, Any]] = []
        self._trained: list[tuple[torch.Tensor, bool]] = []
        for module in modules:
            state, weights = vars(module), internals.own_parameters(module)
            self._entries += [(state, name, state[name]) for name in _NAMES if name in state]
            for table in (weights, internals.own_buffers(module)):
                self._entries += [(table, name, tensor) for name, tensor in table.items()]
            self._trained += [(weight, weight.requires_grad) for weight in weights.values() if weight is not None]

    @contextmanager
    def restored(self, stand_ins: Mapping[int, torch.Tensor] | None = None) -> Iterator[None]:
        """`stand_ins` take the place of the weights whose ids they are under."""
        wanted = ((table, name, (stand_ins or {}).get(id(then), then)) for table, name, then in self._entries)
        changed = [(table, name, then, table[name]) for table, name, then in wanted if _differs(table, name, then)]
        flipped = [(weight, then) for weight, then in self._trained if weight.requires_grad != then and weight.is_leaf]
        try:
            for table, name, then, _ in changed:
                table[name] = then
            for weight, then in flipped:
                weight.requires_grad_(then)
            with under_mode(self._mode):
                yield
        finally:
            for table, name, _, now in changed:
                table[name] = now
            for weight, then in flipped:
                weight.requires_grad_(not then)


def as_set_now(module: torch.nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for `checkpoint` to call now and again in backward."""
    if torch.compiler.is_compiling():  # The compiled graph is recomputed, and reads no switch.
        return function
    switches = Switches(module.modules())

    def run(*args: Any, **kwargs: Any) -> Any:
        with switches.restored():
            return function(*args, **kwargs)

    return run


def _differs(table: dict[str, Any], name: str, value: Any) -> bool:
    """FSDP's hooks swap a shard for the gathered weight and back, and that is left to them."""
    now = table.get(name, value)
    return now is not value and getattr(now, "placements", None) == getattr(value, "placements", None)
