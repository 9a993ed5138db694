"""Every private name of PyTorch, transformers and peft that these savers use. `tests/savers` tries each."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
"""Where a transformers module keeps the function that checkpoints it."""
CHECKPOINT_SETTER = "_set_gradient_checkpointing"
"""The method through which a transformers model switches checkpointing on and off, under either public name."""
REPLICATING_METHOD = "_replicate_for_data_parallel"
"""What `nn.DataParallel` calls on each module, to copy it for another card."""
INPUT_HOOK_HANDLES = "_require_grads_hooks", "_require_grads_hook"
"""Where a transformers model keeps the handles of `enable_input_require_grads`: all of them, and the first."""
ADAPTER_SWITCHES = "_active_adapter", "_disable_adapters"
"""Where a peft layer keeps what `set_adapter` and `disable_adapter` have chosen."""
PRIVATE_DESCRIPTIONS = ("_base",)
"""A tensor's properties that need no values. FSDP reads this one of every output."""

_Subclass = TypeVar("_Subclass", bound=torch.Tensor)


def op_name(op: Any) -> str:
    """`mm`, for any overload of `aten::mm`."""
    return op._schema.name.partition("::")[2]


def written_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for place, argument in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


def tensor_without_storage(subclass: type[_Subclass], like: torch.Tensor, device: torch.device) -> _Subclass:
    """It takes no memory, and its every op goes to the subclass."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(subclass, like.shape, strides=like.stride(), dtype=like.dtype, device=device)


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Inside, a subclass's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def unobserved() -> AbstractContextManager[Any]:
    """Inside, dispatch modes are not called."""
    return torch._C._DisableTorchDispatch()


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """torch/optim/optimizer.py, `_patch_step_function`, wraps the class's step in the function that runs the hooks."""
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    return has_forward_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


def is_dispatched(module: torch.nn.Module) -> bool:
    """Accelerate has wrapped its forward, to move its arguments to its device."""
    return "_hf_hook" in vars(module)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The table itself, not a copy."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The table itself, not a copy."""
    return module._buffers


def saved_tensors_hooks() -> Any:
    """The pair that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def swap_hook(handle: Any, hook: Callable[..., Any]) -> None:
    handle.hooks_dict_ref()[handle.id] = hook


def with_children(module: torch.nn.Module, children: dict[str, Any]) -> Any:
    """A stand-in for a module that shares its weights and has some children, or attributes, replaced."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), **children)  # Python looks here before `Module.__getattr__` does.
    return stand_in


def symbolic_module(module: torch.nn.Module, children: dict[str, Any]) -> Any:
    """A stand-in with none of the module's hooks, and with copies of the tables that a forward could write to."""
    tables = {name: type(table)() for name, table in vars(module).items() if "_hooks" in name and name[0] == "_"}
    tables |= {"_parameters": dict(module._parameters), "_buffers": dict(module._buffers)}
    modules = {name: children.get(name, child) for name, child in module._modules.items()}
    return with_children(module, tables | {"_modules": modules})
