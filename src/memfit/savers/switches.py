"""Remember how some modules were set during forward, so that backward recomputes the same function.

A plain graph does not mind `model.eval()`, another adapter, the end of `disable_adapter()`, or that of
`torch.func.functional_call`, before its backward.
"""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.checkpoint

from memfit.savers import internals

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
