"""Selective checkpointing: keep the results of the expensive ops, and hand them back when the block is recomputed.

`torch.utils.checkpoint.create_selective_checkpoint_contexts` (2.13) does this too, but gives wrong gradients in two
cases. It misses a write to a kept product that was made through `_unsafe_view`, as `Linear` without a bias makes it.
And it skips a kept attention's random draws, so the dropout that follows is recomputed with other masks.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from memfit.savers import internals
from memfit.savers.devices import RandomState

# Batched products are left out: they are eager attention's scores, which grow with the square of the length.
KEPT_OPS = {
    "mm",
    "addmm",
    "_grouped_mm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
}


@dataclass
class _Kept:
    call: tuple[Any, ...]
    result: Any
    """None once it has been written to, and so must be computed again."""
    addresses: set[int]
    random_state_after: RandomState | None


def selective_contexts() -> tuple[Any, Any]:
    """For `checkpoint`'s `context_fn`."""
    kept: deque[_Kept] = deque()
    return _Keeping(kept), _HandingBack(kept)


class _Keeping(internals.TorchDispatchMode):
    def __init__(self, kept: deque[_Kept]) -> None:
        super().__init__()
        self.kept = kept

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if written := _addresses(list(internals.written_tensors(op, args, kwargs))):
            for entry in self.kept:
                if entry.addresses & written:
                    entry.result, entry.addresses = None, set()
        result = op(*args, **kwargs)
        if _is_kept(op):
            # Aliases, since the results themselves will point to the graph that holds this.
            aliases = internals.tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            state = RandomState(args[0].device) if torch.Tag.nondeterministic_seeded in op.tags else None
            self.kept.append(_Kept(_call(op, args), aliases, _addresses(aliases), state))
        return result


class _HandingBack(internals.TorchDispatchMode):
    def __init__(self, kept: deque[_Kept]) -> None:
        super().__init__()
        self.kept = kept

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.kept and _is_kept(op):
            entry = self.kept.popleft()
            if entry.call != _call(op, args):
                raise RuntimeError(f"A checkpointed block ran {entry.call} at first, and {_call(op, args)} again.")
            if entry.result is not None:
                if entry.random_state_after:
                    entry.random_state_after.restore()
                return entry.result
        return op(*args, **kwargs or {})

    def __exit__(self, *exception: Any) -> None:
        self.kept.clear()  # Recomputing stops early. A second backward finds nothing kept, and computes it all.
        super().__exit__(*exception)


def _is_kept(op: Any) -> bool:
    """Gradients are off inside a custom Function, such as a tiled block, which decides for itself what to keep."""
    return torch.is_grad_enabled() and internals.op_name(op) in KEPT_OPS


def _call(op: Any, args: Any) -> tuple[Any, ...]:
    return op, *(tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor))


def _addresses(tensors: Any) -> set[int]:
    leaves = internals.tree_leaves(tensors)
    return {leaf.untyped_storage().data_ptr() for leaf in leaves if type(leaf) is torch.Tensor and leaf.numel()}
