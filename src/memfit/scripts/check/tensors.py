"""Tensors travel as views of blocks, one for each storage, so that ties survive. A weight's block has no values."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.errors import SimulationError
from memfit.scripts.check import internals
from memfit.simulator import state, storage
from memfit.simulator.device import forget_values
from memfit.simulator.guesses import read
from memfit.simulator.host import MIN_UNMATERIALISED_BYTES


@dataclass(frozen=True, eq=False)
class Block:
    """It unpickles as a tensor that covers its storage."""

    source: torch.Tensor
    on_card: bool
    is_data: bool

    @property
    def size_bytes(self) -> int:
        return self.source.untyped_storage().nbytes()

    def __reduce__(self) -> tuple[Any, ...]:
        source = self.source
        is_whole = source.is_contiguous() and source.nbytes == self.size_bytes
        shape = tuple(source.shape) if is_whole else (self.size_bytes // source.element_size(),)
        return _make_block, (shape, source.dtype, self.on_card, self._values(shape))

    def _values(self, shape: tuple[int, ...]) -> pickle.PickleBuffer | None:
        """Models branch on ids, masks and small constants. Bulk floats and packed bytes are weights or their state."""
        source = self.source
        is_bulk = self.size_bytes >= MIN_UNMATERIALISED_BYTES and (
            source.is_floating_point() or source.dtype == torch.uint8
        )
        is_wanted = (self.is_data and not self.on_card) or not is_bulk
        if isinstance(source, torch.nn.Parameter) or source.is_meta or not (is_wanted and self.size_bytes):
            return None
        whole: torch.Tensor | None = source.detach().as_strided((torch.Size(shape).numel(),), (1,), 0)
        if state.running and whole is not None:  # The caller is itself a simulated script.
            whole = read(whole) if storage.is_simulated(whole) else None if _is_hollow(whole) else whole
        return None if whole is None else pickle.PickleBuffer(whole.cpu().contiguous().view(torch.uint8).numpy().data)


def is_plain(value: Any) -> bool:
    """Sparse and lazy tensors pickle in their own way."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    if internals.wraps_other_tensors(value):
        raise SimulationError(f"memfit cannot size a model or data made of {type(value).__name__} tensors.")
    return value.layout == torch.strided and not value.is_quantized


def reduce_tensor(tensor: torch.Tensor, block: Block) -> tuple[Any, ...]:
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    making = _make_tensor, (block, type(tensor), tensor.requires_grad and tensor.is_leaf, *layout)
    hooks = internals.hooks_of(tensor) if tensor.is_leaf else ([], [])
    return (*making, (vars(tensor), hooks), None, None, _finish_tensor) if vars(tensor) or any(hooks) else making


def in_moving_order(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """That of `Module.to`, which decides how the weights lie in the allocator's segments."""
    for child in module.children():
        yield from in_moving_order(child)
    yield from filter(is_plain, (*module.parameters(recurse=False), *module.buffers(recurse=False)))


def _is_hollow(tensor: torch.Tensor) -> bool:
    return state.current().host.is_unmaterialised(tensor)


def _make_block(shape: tuple[int, ...], dtype: torch.dtype, on_card: bool, values: Any) -> torch.Tensor:
    if values is not None:
        writable = values if isinstance(values, bytearray) else bytearray(values)
        return torch.frombuffer(writable, dtype=dtype).view(shape).to("cuda" if on_card else "cpu").detach()
    if on_card:
        forget_values(block := torch.empty(shape, dtype=dtype, device="cuda"))
        return block
    outline = torch.empty(shape, dtype=dtype, device="meta")
    is_small = outline.nbytes < MIN_UNMATERIALISED_BYTES  # A mapping for each would soon pass the system's limit.
    return torch.zeros(shape, dtype=dtype) if is_small else state.current().host.unmaterialised_like(outline)


def _make_tensor(block: torch.Tensor, cls: Any, requires_grad: bool, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    typed = block if dtype == block.dtype else block.view(-1).view(dtype)
    return internals.as_leaf(cls, typed.as_strided(*layout).detach(), requires_grad)


def _finish_tensor(tensor: torch.Tensor, extras: tuple[dict[str, Any], internals.Hooks]) -> None:
    attributes, (gradient_hooks, accumulation_hooks) = extras
    vars(tensor).update(attributes)
    for hook in gradient_hooks if tensor.requires_grad else ():
        tensor.register_hook(hook)
    for hook in accumulation_hooks if tensor.requires_grad else ():
        tensor.register_post_accumulate_grad_hook(hook)
