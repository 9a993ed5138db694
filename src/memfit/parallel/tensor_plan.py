"""Read a model's own plan for tensor parallelism, which transformers gives as a style for each pattern of names."""

import inspect
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from memfit.core.errors import InputError
from memfit.core.job import Recipe
from memfit.models.mesh import no_plan
from memfit.models.parts import bare_model

# The dimension of the weight that each style splits. From transformers/distributed/tensor_parallel.py, 5.17 and 5.27.
DIM_OF_STYLE = {"colwise": 0, "colwise_gather_output": 0, "embedding_rowwise": 0}
DIM_OF_STYLE |= {"rowwise": 1, "rowwise_split_input": 1}
_WHOLE_STYLES = "replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"
_OLDER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# These weights see only a rank's own heads or features. Some plans leave them out, which inference does not notice.
_AMONG_SLICES, _WIDENING = ("q_norm", "k_norm", "act_fn"), ("q_proj", "up_proj")
_PART_OF_BLOCK = re.compile(r".*?\.\d+\.[^.]+")


@dataclass(frozen=True)
class TensorPlan:
    styles: dict[Any, str]
    """Of the modules that hold the weights, which under LoRA lie inside those that the plan names."""

    @classmethod
    def of(cls, model: Any, recipe: Recipe) -> "TensorPlan":
        """An attention or MLP with a style that is not known here stays whole, which is always right."""
        model, count = bare_model(model), recipe.mesh.tensor
        modules, named = dict(model.named_modules()), _named_styles(model, recipe)
        leaves = {name: _leaves(modules.get(name), style) for name, style in named.items()}
        whole = {_part(name) for name, found in leaves.items() if not found}
        whole |= _tied_apart(model, named, leaves)
        named = {name: style for name, style in named.items() if _part(name) not in whole}
        if not any(style in DIM_OF_STYLE and _PART_OF_BLOCK.match(name) for name, style in named.items()):
            raise no_plan(model.config.model_type, count)
        for name, style in named.items():
            if style in ("colwise", "rowwise") and (size := leaves[name][0].weight.shape[DIM_OF_STYLE[style]]) % count:
                raise InputError(f"--tensor-parallel {count} does not divide the {size:,} features of {name}.")
        return cls({leaf: style for name, style in named.items() for leaf in leaves[name]})

    def dims(self, model: Module) -> dict[str, int]:
        """For each weight that is split, by its name, the dimension. A bias is added after its matmul's sum."""
        return {
            f"{path}.{name}": dim
            for path, module in model.named_modules()
            if (dim := DIM_OF_STYLE.get(self.styles.get(module, ""))) is not None
            for name, weight in module.named_parameters(recurse=False)
            if dim < weight.dim()
        }


def takes_loss_function(model: Any) -> bool:
    """A causal model that leaves its loss, and the keywords that it was given, to transformers' `loss_function`."""
    try:
        source = inspect.getsource(type(model).forward)
    except OSError:
        return False
    is_causal = re.search(r"self\.loss_function\(.*vocab_size.*\*\*\w*kwargs", source, re.DOTALL)
    return bool(is_causal) and not model.config.is_encoder_decoder


def splits_head(recipe: Recipe) -> bool:
    """The losses that never make the logits read the head's whole weight."""
    return not (recipe.defers_logits or recipe.kernels)


def _named_styles(model: Any, recipe: Recipe) -> dict[str, str]:
    plan = {pattern: _OLDER_NAMES.get(style, style) for pattern, style in (model.tp_plan or {}).items()}
    names = [*dict(model.named_modules()), *dict(model.named_parameters())]
    named = {name: plan[pattern] for name in names if (pattern := re.sub(r"\.\d+\b", ".*", name)) in plan}
    for name, module in model.named_modules() if plan else ():
        if module is model.get_input_embeddings():  # Plans before 5.27 name it only if it is tied.
            named.setdefault(name, "embedding_rowwise")
        elif module is model.get_output_embeddings() and not splits_head(recipe):
            named.pop(name, None)
        elif getattr(module, "activation_sparsity", 0):  # Gemma 3n's MLP takes the mean of a whole row.
            named[name] = "whole rows"
        elif "colwise" in (named.get(f"{name}.{each}") for each in _WIDENING):
            for part in _AMONG_SLICES:
                if isinstance(child := getattr(module, part, None), Module) and [*child.parameters()]:
                    named.setdefault(f"{name}.{part}", "replicated_with_grad_allreduce")
    return named


def _leaves(module: Any, style: str) -> list[Any]:
    """Nothing if the style cannot be applied. Of an adapter's two matmuls, only the one on the split side is split."""
    if module is None or style in _WHOLE_STYLES:
        return [module] * (module is not None)
    if style not in DIM_OF_STYLE:
        return []
    if hasattr(module, "modules_to_save"):
        found = [module.original_module, *module.modules_to_save.values()]
    elif hasattr(module, "lora_A") and style != "embedding_rowwise":
        found = [module.base_layer, *(module.lora_A if DIM_OF_STYLE[style] else module.lora_B).values()]
    else:
        found = [module]
    if style == "embedding_rowwise":
        return found * all(isinstance(leaf, torch.nn.Embedding) and len([*leaf.parameters()]) == 1 for leaf in found)
    return found * all(type(leaf).forward is torch.nn.Linear.forward for leaf in found)


def _part(name: str) -> str:
    return match[0] if (match := _PART_OF_BLOCK.match(name)) else name


def _tied_apart(model: Module, named: dict[str, str], leaves: dict[str, list[Any]]) -> set[str]:
    """The parts with a weight that another module would split differently, or not at all."""
    name_of = {leaf: name for name, found in leaves.items() for leaf in found}
    users = defaultdict(list)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            users[weight].append(name_of.get(module, ""))
    return {
        _part(name)
        for names in users.values()
        if len({DIM_OF_STYLE.get(named.get(name, "")) for name in names}) > 1
        for name in names
    }
