"""Keep an optimizer's state in the host's RAM, and pass it through the device piece by piece.

The update runs on the device, with the optimizer's own kernels, so its result is the same. While one piece is updated,
the next arrives and the last leaves. `optimizer.step()` is called as ever: hooks do the work.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from memfit.core.units import KIB
from memfit.savers import devices, internals
from memfit.savers.optimizer_pieces import bare_optimizer, check_piecewise, parameters_of, piece_bytes

_ATTRIBUTE = "_memfit_offload"
_MIN_BYTES = 4 * KIB  # Step counters and bitsandbytes' shared code tables stay where the kernels expect them.

Piece = list[torch.Tensor]
Slot = tuple[torch.Tensor, str]
"""A parameter, and a key of its state."""


class _Offload:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.links = devices.Links()
        self.leaving: list[devices.Copy] = []
        self.hidden_gradients: dict[torch.Tensor, torch.Tensor] = {}
        self.handles = [
            optimizer.register_step_pre_hook(self.before_step),
            optimizer.register_step_post_hook(self.after_step),
            optimizer.register_state_dict_pre_hook(self.synchronize),
        ]
        # bitsandbytes' runs no hooks. The reference is weak, so that an optimizer that is dropped frees its state.
        vars(optimizer)["load_state_dict"] = functools.partial(_load, weakref.ref(optimizer))

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Make the whole update, and leave the optimizer's own step no gradient to act on."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure and closure()
        self.update(optimizer)
        self.hidden_gradients = _take_gradients(optimizer)
        return args[:1], kwargs | {"closure": closure and (lambda: loss)}

    def after_step(self, *_: Any) -> None:
        _give_gradients(self.hidden_gradients)
        self.hidden_gradients = {}
        self.release()

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = _take_gradients(optimizer)
        pieces = list(_pieces(gradients, piece_bytes(optimizer))) or [[]]  # The first step is always one of these.
        try:
            arriving = self._fetch(optimizer, pieces[0])
            for piece, following in zip(pieces, [*pieces[1:], []], strict=False):
                arrived, arriving = arriving, self._fetch(optimizer, following)
                buffers = {slot: optimizer.state[slot[0]][slot[1]] for slot in arrived}
                while arrived:
                    (parameter, key), copy = arrived.popitem()
                    optimizer.state[parameter][key] = copy.wait()
                    del copy
                _give_gradients({parameter: gradients[parameter] for parameter in piece})
                _step_alone(optimizer, piece)
                for parameter in piece:
                    parameter.grad = None
                self.send(optimizer, piece, buffers)
        finally:
            _give_gradients(gradients)

    def send(self, optimizer: torch.optim.Optimizer, piece: Piece, buffers: dict[Slot, torch.Tensor]) -> None:
        self.release()
        for (parameter, key), tensor in _movable(optimizer, piece):
            buffer = buffers.get((parameter, key))
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = devices.host_buffer(tensor, parameter.device)
            self.leaving.append(self.links[parameter.device].send(tensor, buffer))
            optimizer.state[parameter][key] = buffer

    def release(self) -> None:
        while self.leaving:
            self.leaving.pop().wait()

    def synchronize(self, *_: Any) -> None:
        """After this the host may read the state."""
        self.release()
        for link in self.links.values():
            link.synchronize()

    def _fetch(self, optimizer: torch.optim.Optimizer, piece: Piece) -> dict[Slot, devices.Copy]:
        offloaded = ((slot, tensor) for slot, tensor in _movable(optimizer, piece) if tensor.is_cpu)
        return {slot: self.links[slot[0].device].fetch(tensor) for slot, tensor in offloaded}


def check(optimizer: Any) -> None:
    check_piecewise(bare_optimizer(optimizer), "--offload optimizer")


def apply(optimizer: Any) -> None:
    check(optimizer)
    optimizer = bare_optimizer(optimizer)
    if _ATTRIBUTE not in vars(optimizer):
        offload = vars(optimizer)[_ATTRIBUTE] = _Offload(optimizer)
        offload.send(optimizer, list(parameters_of(optimizer)), {})
        offload.synchronize()


def remove(optimizer: Any) -> None:
    optimizer = bare_optimizer(optimizer)
    if offload := vars(optimizer).pop(_ATTRIBUTE, None):
        offload.synchronize()
        for handle in offload.handles:
            handle.remove()
        del vars(optimizer)["load_state_dict"]
        for (parameter, key), tensor in _movable(optimizer, list(parameters_of(optimizer))):
            optimizer.state[parameter][key] = tensor.to(parameter.device)


def update(optimizer: torch.optim.Optimizer) -> None:
    """Update the parameters that have gradients now, wherever their state is, without running the step's hooks."""
    if offload := vars(optimizer).get(_ATTRIBUTE):
        offload.update(optimizer)
    else:
        internals.step_without_hooks(optimizer)


def _step_alone(optimizer: torch.optim.Optimizer, piece: Piece) -> None:
    """It sees no other state, since bitsandbytes' first step moves all that it finds to the device."""
    whole = optimizer.state
    optimizer.state = defaultdict(dict, {parameter: whole[parameter] for parameter in piece if parameter in whole})
    try:
        internals.step_without_hooks(optimizer)
    finally:
        whole.update(optimizer.state)
        optimizer.state = whole


def _load(reference: weakref.ref[Any], state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """The optimizer's own `load_state_dict` is given an empty tensor for each large one, and shows how it casts it."""
    optimizer: Any = reference()
    large: dict[Slot, torch.Tensor] = {}

    def emptied(parameter: torch.Tensor, key: str, value: Any) -> Any:
        if isinstance(value, dict):  # bitsandbytes saves its tensors one level down.
            return {name: emptied(parameter, name, inner) for name, inner in value.items()}
        return large.setdefault((parameter, key), value).new_empty(0) if _moves(value, parameter) else value

    numbers = (number for group in state_dict["param_groups"] for number in group["params"])
    owners = dict(zip(numbers, parameters_of(optimizer), strict=False))
    states = {n: emptied(owners[n], "", state) if n in owners else state for n, state in state_dict["state"].items()}
    kwargs.pop("move_to_device", None)  # bitsandbytes' switch, which would strand the small tensors on the host.
    type(optimizer).load_state_dict(optimizer, state_dict | {"state": states}, *args, **kwargs)
    while large:  # `emptied` is in a cycle, and would keep the whole checkpoint.
        (parameter, key), value = large.popitem()
        cast = torch.empty_like(value, dtype=optimizer.state[parameter][key].dtype, device="meta")
        optimizer.state[parameter][key] = devices.host_buffer(cast, parameter.device).copy_(value)


def _moves(value: Any, parameter: torch.Tensor) -> bool:
    is_large = isinstance(value, torch.Tensor) and value.nbytes >= _MIN_BYTES
    return is_large and not devices.is_host(parameter.device) and devices.is_dense(value)


def _movable(optimizer: torch.optim.Optimizer, piece: Piece) -> list[tuple[Slot, torch.Tensor]]:
    states = ((parameter, optimizer.state.get(parameter, {})) for parameter in piece)
    return [((owner, key), value) for owner, state in states for key, value in state.items() if _moves(value, owner)]


def _pieces(parameters: dict[torch.Tensor, Any], enough_bytes: int) -> Iterator[Piece]:
    piece, size_bytes = [], 0
    for parameter in parameters:
        piece.append(parameter)
        size_bytes += parameter.nbytes
        if size_bytes >= enough_bytes:
            yield piece
            piece, size_bytes = [], 0
    if piece:
        yield piece


def _take_gradients(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, torch.Tensor]:
    gradients = {parameter: parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None}
    for parameter in gradients:
        parameter.grad = None
    return gradients


def _give_gradients(gradients: dict[torch.Tensor, torch.Tensor]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
