"""Every private name of PyTorch and the frameworks that a check uses. `tests/scripts/test_check.py` exercises each."""

import sys
from collections.abc import Callable
from typing import Any

import torch

Hooks = tuple[list[Callable[..., Any]], list[Callable[..., Any]]]

ARGUMENTS_DEVICE_STATE = "_setup_devices", "_n_gpu"
TRAINER_BATCH = "_train_batch_size"
TRAINER_LOADERS = "_eval_dataloaders"
TRAINER_MEMORY_TRACKER = "_memory_tracker"
_UNWRAPPED_FORWARD, _IS_PREPARED = "_original_forward", "_is_accelerate_prepared"


def as_leaf(cls: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """No constructor runs, since those of bitsandbytes' parameters would reset their state."""
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def wraps_other_tensors(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def as_trainer_reads(trainer: Any, data: Any) -> tuple[Any, Any]:
    """The data and the collator, without the columns that the model does not take."""
    if type(data).__module__ == "datasets.arrow_dataset":
        return trainer._remove_unused_columns(data), trainer.data_collator
    return data, trainer._get_collator_with_removed_columns(trainer.data_collator)


def uses_flash_attn(model: Any) -> bool:
    return "flash_attention" in str(model.config._attn_implementation)


def hooks_of(tensor: Any) -> Hooks:
    """Those for `register_hook`, and those for `register_post_accumulate_grad_hook`."""
    return list((tensor._backward_hooks or {}).values()), list((tensor._post_accumulate_grad_hooks or {}).values())


def inside_compiled(value: Any) -> torch.nn.Module | None:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return value._orig_mod if frames and isinstance(value, frames.OptimizedModule) else None


def prepared_models(accelerator: Any) -> list[torch.nn.Module]:
    return list(accelerator._models)


def unprepared_state(model: torch.nn.Module) -> dict[str, Any] | None:
    """Its attributes, as they were before Accelerate put autocast around its forward. None if it never did."""
    if vars(model).keys().isdisjoint((_UNWRAPPED_FORWARD, _IS_PREPARED)) or inside_compiled(model) is not None:
        return None
    state = {name: value for name, value in vars(model).items() if name != _IS_PREPARED}
    if (forward := state.pop(_UNWRAPPED_FORWARD, None)) is not None:
        state["forward"] = forward
        if getattr(forward, "__func__", None) is type(model).forward:
            del state["forward"]
    return state


def without_hub_kernels(state: dict[str, Any]) -> dict[str, Any] | None:
    """A module's attributes with its plain forward back, as the simulator runs it. None if it has no such kernel."""
    if "_kernel_repo" in state:
        return {name: value for name, value in state.items() if name not in ("_kernel_repo", "forward")}
    return state | {"_use_kernels": False, "_kernels_mode": None} if state.get("_use_kernels") else None


def register_outputs(model: Any) -> None:
    """A transformers model's constructor does this. Without it, hidden states and router logits come back empty."""
    registry = sys.modules["transformers.modeling_utils"]._CAN_RECORD_REGISTRY
    registry[str(type(model)) if type(registry) is dict else model] = model._can_record_outputs


def lightning_loaders(trainer: Any) -> list[Any]:
    """What `fit` was given for training and validation: loaders, or the module or data module that makes them."""
    return [loop._data_source.instance for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop)]


def is_lightning_tuning(trainer: Any) -> bool:
    """`Tuner` works through a `fit` that it ends before training."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
