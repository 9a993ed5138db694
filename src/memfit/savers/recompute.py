"""Make backward recompute the function that forward ran: the same settings, torch function mode and random numbers.

A plain graph does not mind `model.eval()`, another adapter, the end of `disable_adapter()`, or that of
`torch.func.functional_call`, before its backward. Neither may a saver that recomputes.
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

_SETTINGS = ("training", *internals.ADAPTER_SWITCHES)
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


def active_mode() -> Mode | None:
    """None inside a checkpoint that began under the mode, since backward will recompute that part without it."""
    entered = _mode.get()
    return entered[0] if entered and entered[1] == _open_checkpoints() else None


def _open_checkpoints() -> tuple[int, Any]:
    """Grad mode would not tell: a reentrant checkpoint further out turns it off in one pass and on in the other."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return sum(file in _RECOMPUTING_FILES for file in files), internals.saved_tensors_hooks()


class ModuleSettings:
    """The training flags, adapters, weights and buffers that some modules have now."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._mode = active_mode()
        self._entries: list[tuple[dict[str, Any], str, Any]] = []
        self._trained: list[tuple[torch.Tensor, bool]] = []
        for module in modules:
            state, weights = vars(module), internals.own_parameters(module)
            self._entries += [(state, name, state[name]) for name in _SETTINGS if name in state]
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


def with_current_settings(module: torch.nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for `checkpoint` to call now and again in backward."""
    if torch.compiler.is_compiling():  # The compiled graph is recomputed, and reads no setting.
        return function
    settings = ModuleSettings(module.modules())

    def run(*args: Any, **kwargs: Any) -> Any:
        with settings.restored():
            return function(*args, **kwargs)

    return run


def _differs(table: dict[str, Any], name: str, value: Any) -> bool:
    """FSDP's hooks swap a shard for the gathered weight and back, and that is left to them."""
    now = table.get(name, value)
    return now is not value and getattr(now, "placements", None) == getattr(value, "placements", None)


class RandomState:
    """Where a device's random numbers stand now, so that they can be drawn again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._state: bytes | None = self._read()

    def forget_if_unchanged(self) -> None:
        """Nothing has been drawn since, so there is nothing to replay."""
        if self._state == self._read():
            self._state = None

    def restore(self) -> None:
        if not self._state:
            return
        state = torch.frombuffer(bytearray(self._state), dtype=torch.uint8)
        if self._device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        present = RandomState(self._device) if self._state else self
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def _read(self) -> bytes:
        """As bytes: on the CPU a tensor would count as the job's memory, which the same job on a GPU does not hold."""
        if self._device.type == "cpu":
            return torch.get_rng_state().numpy().tobytes()
        return torch.get_device_module(self._device).get_rng_state(self._device).numpy().tobytes()
