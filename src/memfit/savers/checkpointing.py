"""Keep only each block's input, and recompute the rest during backward.

transformers' own switch does the work, since it knows what each model must do about its cache. memfit chooses the
blocks and the function that checkpoints them.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from memfit.core.errors import InputError
from memfit.core.options import chosen_blocks, naming_flag
from memfit.models.parts import bare_model
from memfit.savers import devices, internals
from memfit.savers.forwards import as_set_now
from memfit.savers.selective import selective_contexts

# JOINED: Keep each checkpointed block's input in the host's RAM.
#
# It leaves while its own block runs, and returns while the next block's backward runs. The block's other arguments,
# such as masks and an encoder's output, are shared by all the blocks, so moving them would free nothing.


class _Away:
    """An input that is on the host."""

    def __init__(self, link: devices.Link, buffer: torch.Tensor, earlier: "weakref.ref[_Away] | None") -> None:
        self.link, self.buffer, self.earlier = link, buffer, earlier
        self.returning: devices.Copy | None = None

    def start_back(self) -> devices.Copy:
        self.returning = self.returning or self.link.fetch(self.buffer)
        return self.returning

    def take(self) -> torch.Tensor:
        copy, self.returning = self.start_back(), None
        if earlier := self.earlier and self.earlier():
            earlier.start_back()
        else:
            # A pinned buffer is reused only once its copy has run. A host that ran ahead would pin a second set.
            self.link.synchronize()
        return copy.wait()


class ActivationOffload:
    """One for all of a model's blocks, since it follows the order in which they run."""

    def __init__(self) -> None:
        self._links = devices.Links()
        self._latest: weakref.ref[_Away] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ActivationOffload, ()

    @contextmanager
    def moving(self, hidden: torch.Tensor) -> Iterator[None]:
        """Around a call of `checkpoint`, which saves its arguments as an op would."""
        if devices.is_host(hidden.device) or not hidden.numel() or not devices.is_dense(hidden):
            yield
            return
        wanted = [(hidden.data_ptr(), hidden.shape)]  # Autograd keeps `pack`, which must not keep the tensor.
        leaving: list[devices.Copy] = []

        def pack(tensor: torch.Tensor) -> torch.Tensor | _Away:
            if (tensor.data_ptr(), tensor.shape) not in wanted:
                return tensor.detach()
            wanted.clear()
            buffer = devices.host_buffer(tensor, tensor.device)
            away = _Away(self._links[tensor.device], buffer, self._latest)
            leaving.append(away.link.send(tensor, buffer))
            self._latest = weakref.ref(away)
            return away

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                yield
        finally:
            while leaving:
                leaving.pop().wait()


def _unpack(saved: torch.Tensor | _Away) -> torch.Tensor:
    return saved.take() if isinstance(saved, _Away) else saved


_SWITCH = "gradient_checkpointing"
_SETTINGS = (_SWITCH, internals.CHECKPOINT_FUNCTION, internals.CHECKPOINT_SETTER, *internals.INPUT_HOOK_HANDLES)
_EARLIER_SETTINGS = "_memfit_before_checkpointing"
_OWN_HOOKS = "_memfit_input_hooks"


@dataclass(frozen=True)
class _Checkpoint:
    selective: bool
    offload: ActivationOffload | None

    def __call__(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        keywords, module = getattr(block, "keywords", {}), _module_of(block)
        if not args and "hidden_states" in keywords:
            # `checkpoint` finds the device whose random state it keeps, and what it saves, among positional arguments.
            args, block = (keywords.pop("hidden_states"),), functools.partial(_by_keyword, block)
        if module is not None:
            block = as_set_now(module, block)
        if self.selective:  # torch.compile fails on `context_fn`'s default if it is spelled out.
            kwargs["context_fn"] = selective_contexts
        hidden = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        with self.offload.moving(hidden) if self.offload and hidden is not None else contextlib.nullcontext():
            return checkpoint(block, *args, use_reentrant=False, **kwargs)


def check(model: Any, blocks: str | None = None, selective: bool = False, offload: bool = False) -> None:
    model = bare_model(model)
    if not model.supports_gradient_checkpointing or not any(hasattr(m, _SWITCH) for m in model.modules()):
        raise InputError(f"transformers has no checkpointing for {type(model).__name__}. Leave --checkpointing out.")
    _skipped_blocks(model, blocks)


def apply(model: Any, blocks: str | None = None, selective: bool = False, offload: bool = False) -> None:
    check(model, blocks, selective, offload)
    model = bare_model(model)
    remove(model)
    switches = [module for module in model.modules() if hasattr(module, _SWITCH)]
    for module in {model, *switches}:
        vars(module)[_EARLIER_SETTINGS] = {name: vars(module)[name] for name in _SETTINGS if name in vars(module)}
    earlier_hooks = vars(model).get(internals.INPUT_HOOK_HANDLES[0])
    # transformers renamed it partway through version 5.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    hooks = vars(model).get(internals.INPUT_HOOK_HANDLES[0])
    vars(model)[_OWN_HOOKS] = [] if hooks is earlier_hooks else list(hooks or ())
    for handle in vars(model)[_OWN_HOOKS]:
        internals.swap_hook(handle, _require_gradient)  # transformers' own is a closure, which does not pickle.
    for module in {model, model.base_model}:  # LoRA's wrapper calls `forward`, past the model's own hooks.
        vars(model)[_OWN_HOOKS].append(module.register_forward_pre_hook(_refuse_cache, with_kwargs=True))
    function = _Checkpoint(selective, ActivationOffload() if offload else None)
    vars(model)[internals.CHECKPOINT_SETTER] = functools.partial(_switch, model, function, blocks)
    _switch(model, function, blocks)


def _switch(model: Any, function: _Checkpoint, blocks: str | None, /, enable: bool = True, **_: Any) -> None:
    """Whoever switches checkpointing on again, as TRL's trainers do by default, gets these blocks and this function."""
    skipped = {module for block in _skipped_blocks(model, blocks) for module in block.modules()}
    for module in model.modules():
        if hasattr(module, _SWITCH):
            setattr(module, internals.CHECKPOINT_FUNCTION, function)
            setattr(module, _SWITCH, enable and module not in skipped)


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


def find_blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """In the order of `named_modules`, so an encoder's come before its decoder's."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in find_blocks(child)))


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
            "Checkpointed blocks cannot read a cache of earlier tokens, such as prefix tuning passes. "
            "Pass the whole sequence, or leave --checkpointing out."
        )


def _holds_tokens(value: Any) -> bool:
    layers = getattr(getattr(value, "self_attention_cache", value), "layers", ()) if isinstance(value, Cache) else ()
    return any(hasattr(layer, "get_seq_length") and layer.get_seq_length() for layer in layers)


def _require_gradient(_: torch.nn.Module, __: Any, output: torch.Tensor) -> None:
    output.requires_grad_(True)
