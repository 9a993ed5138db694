"""Find the transformers model inside a wrapper, and the blocks inside a model."""

from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer


def has_adapters(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def bare_model(model: Any) -> Any:
    """The transformers model inside peft's wrapper, or the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def find_blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Those that transformers can checkpoint, in the order of `named_modules`: an encoder's before its decoder's."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in find_blocks(child)))
