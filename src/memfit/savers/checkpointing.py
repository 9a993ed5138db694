"""Gradient checkpointing: keep only each block's input, and recompute the rest during backward.

transformers' own switch does the work, since it knows what each model must do about its cache. memfit chooses the
blocks and the function that checkpoints them. That function can also keep the results of expensive ops (selective
checkpointing), and move each block's input to the host's RAM (activation offload).
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from memfit.core.errors import InputError
from memfit.core.options import chosen_blocks, naming_flag
from memfit.models.parts import bare_model, find_blocks
from memfit.savers import devices, internals
from memfit.savers.recompute import RandomState, with_current_settings

_SWITCH = "gradient_checkpointing"
_SETTINGS = (_SWITCH, internals.CHECKPOINT_FUNCTION, internals.CHECKPOINT_SETTER, *internals.INPUT_HOOK_HANDLES)
_EARLIER_SETTINGS = "_memfit_before_checkpointing"
_OWN_HOOKS = "_memfit_input_hooks"
# Selective checkpointing keeps these ops' results.
# Batched matmuls are left out: they are eager attention's scores, which grow with the square of the length.
_KEPT_OPS = {
    "mm",
    "addmm",
    "_grouped_mm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
}


def check(model: Any, blocks: str | None = None, selective: bool = False, offload: bool = False) -> None:
    model = bare_model(model)
    if not model.supports_gradient_checkpointing or not any(hasattr(m, _SWITCH) for m in model.modules()):
        name = type(model).__name__
        raise InputError(f"transformers has no gradient checkpointing for {name}. Leave --checkpointing out.")
    _skipped_blocks(model, blocks)


def apply(model: Any, blocks: str | None = None, selective: bool = False, offload: bool = False) -> None:
    check(model, blocks, selective, offload)
    model = bare_model(model)
    remove(model)
    switches = [module for module in model.modules() if hasattr(module, _SWITCH)]
    for module in {model, *switches}:
        vars(module)[_EARLIER_SETTINGS] = {name: vars(module)[name] for name in _SETTINGS if name in vars(module)}
    earlier_hooks = vars(model).get(internals.INPUT_HOOK_HANDLES[0])
    # transformers renamed it after 5.17.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    hooks = vars(model).get(internals.INPUT_HOOK_HANDLES[0])
    vars(model)[_OWN_HOOKS] = [] if hooks is earlier_hooks else list(hooks or ())
    for handle in vars(model)[_OWN_HOOKS]:
        internals.swap_hook(handle, _require_gradient)  # transformers' own is a closure, which does not pickle.
    for module in {model, model.base_model}:  # LoRA's wrapper calls `forward`, past the model's own hooks.
        vars(model)[_OWN_HOOKS].append(module.register_forward_pre_hook(_refuse_cache, with_kwargs=True))
    function = _Checkpoint(selective, _ActivationOffload() if offload else None)
    vars(model)[internals.CHECKPOINT_SETTER] = functools.partial(_switch, model, function, blocks)
    _switch(model, function, blocks)


def remove(model: Any) -> None:
    for module in model.modules():
        for handle in vars(module).pop(_OWN_HOOKS, ()):
            handle.remove()
        if (earlier := vars(module).pop(_EARLIER_SETTINGS, None)) is not None:
            for name in _SETTINGS:
                vars(module).pop(name, None)
            vars(module).update(earlier)


def switch_off(model: torch.nn.Module) -> None:
    """Whoever switched it on: the config, peft or the user."""
    for module in model.modules():
        if getattr(module, _SWITCH, False) is True:
            setattr(module, _SWITCH, False)


def foreign_function(module: torch.nn.Module) -> Any:
    """What checkpoints it, unless that is memfit's."""
    function = vars(module).get(internals.CHECKPOINT_FUNCTION)
    return None if isinstance(function, _Checkpoint) else function


@dataclass(frozen=True)
class _Checkpoint:
    selective: bool
    offload: "_ActivationOffload | None"

    def __call__(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        keywords, module = getattr(block, "keywords", {}), _module_of(block)
        if not args and "hidden_states" in keywords:
            # `checkpoint` finds the device whose random state it keeps, and what it saves, among positional arguments.
            args, block = (keywords.pop("hidden_states"),), functools.partial(_by_keyword, block)
        if module is not None:
            block = with_current_settings(module, block)
        if self.selective:  # torch.compile fails on `context_fn`'s default if it is spelled out.
            kwargs["context_fn"] = _selective_contexts
        hidden = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        with self.offload.moving(hidden) if self.offload and hidden is not None else contextlib.nullcontext():
            return checkpoint(block, *args, use_reentrant=False, **kwargs)


def _switch(model: Any, function: _Checkpoint, blocks: str | None, /, enable: bool = True, **_: Any) -> None:
    """Whoever switches checkpointing on again, as TRL's trainers do by default, gets these blocks and this function."""
    skipped = {module for block in _skipped_blocks(model, blocks) for module in block.modules()}
    for module in model.modules():
        if hasattr(module, _SWITCH):
            setattr(module, internals.CHECKPOINT_FUNCTION, function)
            setattr(module, _SWITCH, enable and module not in skipped)


def _skipped_blocks(model: torch.nn.Module, choice: str | None) -> list[torch.nn.Module]:
    if choice is None:
        return []
    blocks = find_blocks(model)
    with naming_flag("checkpoint_blocks"):
        if not blocks:
            raise InputError(f"{type(model).__name__} checkpoints all its blocks or none. Give --checkpointing alone.")
        chosen = chosen_blocks(choice, len(blocks))
    return [block for number, block in enumerate(blocks) if number not in chosen]


def _module_of(block: Any) -> torch.nn.Module | None:
    """transformers passes a method or a module, either of them perhaps in a `partial`."""
    if isinstance(block, functools.partial):
        candidates = [block.func, getattr(block.func, "__self__", None), *block.args[:1]]
    else:
        candidates = [block, getattr(block, "__self__", None)]
    return next((candidate for candidate in candidates if isinstance(candidate, torch.nn.Module)), None)


def _by_keyword(block: Callable[..., Any], hidden_states: torch.Tensor) -> Any:
    return block(hidden_states=hidden_states)


def _refuse_cache(model: torch.nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
    """transformers takes the cache from a checkpointed block, which then does not see the tokens in it."""
    if model.training and torch.is_grad_enabled() and any(map(_holds_tokens, kwargs.values())):
        raise InputError(
            "Checkpointed blocks cannot read a cache of earlier tokens, such as the one that prefix tuning passes. "
            "Pass the whole sequence, or leave --checkpointing out."
        )


def _holds_tokens(value: Any) -> bool:
    layers = getattr(getattr(value, "self_attention_cache", value), "layers", ()) if isinstance(value, Cache) else ()
    return any(hasattr(layer, "get_seq_length") and layer.get_seq_length() for layer in layers)


def _require_gradient(_: torch.nn.Module, __: Any, output: torch.Tensor) -> None:
    output.requires_grad_(True)


@dataclass
class _Kept:
    call: tuple[Any, ...]
    result: Any
    """None once it has been written to, and so must be computed again."""
    addresses: set[int]
    random_state_after: RandomState | None


def _selective_contexts() -> tuple[Any, Any]:
    """For `checkpoint`'s `context_fn`: keep the results of expensive ops, and reuse them when recomputing.

    `torch.utils.checkpoint.create_selective_checkpoint_contexts` (2.13) does this too, but gives wrong gradients in two
    cases. It misses a write to a kept matmul that was made through `_unsafe_view`, as `Linear` without a bias makes it.
    And it skips a kept attention's random draws, so the dropout that follows is recomputed with other masks.
    """
    kept: deque[_Kept] = deque()
    return _Keeping(kept), _Reusing(kept)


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


class _Reusing(_Keeping):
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
    return torch.is_grad_enabled() and internals.op_name(op) in _KEPT_OPS


def _call(op: Any, args: Any) -> tuple[Any, ...]:
    return op, *(tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor))


def _addresses(tensors: Any) -> set[int]:
    leaves = internals.tree_leaves(tensors)
    return {leaf.untyped_storage().data_ptr() for leaf in leaves if type(leaf) is torch.Tensor and leaf.numel()}


class _Offloaded:
    """An input that is on the host."""

    def __init__(self, link: devices.Link, buffer: torch.Tensor, earlier: "weakref.ref[_Offloaded] | None") -> None:
        self.link, self.buffer, self.earlier = link, buffer, earlier
        self.returning: devices.Copy | None = None

    def prefetch(self) -> devices.Copy:
        self.returning = self.returning or self.link.fetch(self.buffer)
        return self.returning

    def take(self) -> torch.Tensor:
        copy, self.returning = self.prefetch(), None
        if earlier := self.earlier and self.earlier():
            earlier.prefetch()
        else:
            # A pinned buffer is reused only once its copy has run. A host that ran ahead would pin a second set.
            self.link.synchronize()
        return copy.wait()


class _ActivationOffload:
    """Keeps each block's input on the host. One serves all of a model's blocks, since it follows their order.

    An input leaves while its own block runs, and returns while the next block's backward runs. The block's other
    arguments, such as masks and an encoder's output, are shared by all the blocks, so moving them would free nothing.
    """

    def __init__(self) -> None:
        self._links = devices.Links()
        self._latest: weakref.ref[_Offloaded] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ActivationOffload, ()

    @contextmanager
    def moving(self, hidden: torch.Tensor) -> Iterator[None]:
        """Around a call of `checkpoint`, which saves its arguments as an op would."""
        if devices.is_host(hidden.device) or not hidden.numel() or not devices.is_dense(hidden):
            yield
            return
        wanted = [(hidden.data_ptr(), hidden.shape)]  # Autograd keeps `pack`, which must not keep the tensor.
        leaving: list[devices.Copy] = []

        def pack(tensor: torch.Tensor) -> torch.Tensor | _Offloaded:
            if (tensor.data_ptr(), tensor.shape) not in wanted:
                return tensor.detach()
            wanted.clear()
            buffer = devices.host_buffer(tensor, tensor.device)
            offloaded = _Offloaded(self._links[tensor.device], buffer, self._latest)
            leaving.append(offloaded.link.send(tensor, buffer))
            self._latest = weakref.ref(offloaded)
            return offloaded

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                yield
        finally:
            while leaving:
                leaving.pop().wait()


def _unpack(saved: torch.Tensor | _Offloaded) -> torch.Tensor:
    return saved.take() if isinstance(saved, _Offloaded) else saved
