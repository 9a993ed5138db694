"""Build the optimizer as the transformers Trainer would."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from memfit.core.errors import InputError, suggest, summarise
from memfit.core.job import BITSANDBYTES_OPTIMIZERS, LOOP_ONLY_OPTIMIZERS, Job, OptimizerImpl
from memfit.core.run import Schedule

Groups = list[dict[str, Any]]

IMPL_ARGUMENTS = {"foreach": {"foreach": True}, "fused": {"fused": True}, "single": {"foreach": False}}
_NOT_FOR_USERS = {"params", "foreach", "fused", "args", "optim_bits"}
_IS_EMBEDDING = "memfit_is_embedding"


def mark_embeddings(model: torch.nn.Module) -> None:
    """An optimizer sees only parameters, and the 8-bit one must tell these from the rest."""
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            setattr(module.weight, _IS_EMBEDDING, True)


def decay_groups(model: torch.nn.Module, weight_decay: float, holds: Callable[[Any], bool] = lambda _: True) -> Groups:
    """Biases and norms are spared. They are the weights with one dimension, in whatever model."""
    trained = [weight for weight in model.parameters() if weight.requires_grad and holds(weight)]
    decays = {weight: len(getattr(weight, "ds_shape", weight.shape)) > 1 for weight in trained}  # ZeRO-3 empties them.
    groups: Groups = [
        {"params": [weight for weight in trained if decays[weight]], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if not decays[weight]], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def make_optimizer(
    parameters: list[torch.nn.Parameter], job: Job, impl: OptimizerImpl, groups: Groups | None = None
) -> torch.optim.Optimizer:
    optimizer_class, arguments = _class_and_defaults(job, impl)
    accepted = [name for name in inspect.signature(optimizer_class).parameters if name not in _NOT_FOR_USERS]
    for name, value in job.optimizer_arg.items():
        if name not in accepted:
            raise InputError(f"--optimizer-arg: {job.optimizer} takes no {name!r}. {suggest(name, accepted)}")
        if isinstance(value, str):
            raise InputError(f"--optimizer-arg: {name}={value} is not a number, a list of numbers, true or false.")
        arguments[name] = tuple(value) if isinstance(value, list) else value
    if arguments.get("is_paged"):
        raise InputError("--optimizer-arg: for paged state, leave is_paged out and use --optimizer paged-adamw-8bit.")
    try:
        optimizer = optimizer_class(groups or [{"params": parameters}], **arguments)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(f"--optimizer-arg: {job.optimizer} refuses these arguments. {summarise(error)}") from error
    if job.optimizer.endswith("8bit"):
        _keep_embeddings_in_32_bits(optimizer, parameters)
    return optimizer


def _keep_embeddings_in_32_bits(optimizer: Any, parameters: list[torch.nn.Parameter]) -> None:
    """transformers/trainer.py, `create_optimizer`. Its manager is process-wide and would carry over to later jobs."""
    optimizer.mng = copy.copy(optimizer.mng)
    optimizer.mng.initialize()
    embeddings = [parameter for parameter in parameters if hasattr(parameter, _IS_EMBEDDING)]
    optimizer.mng.override_config(embeddings, "optim_bits", 32)


def _class_and_defaults(job: Job, impl: OptimizerImpl) -> tuple[Any, dict[str, Any]]:
    defaults = {"lr": Schedule.lr, "weight_decay": Schedule.weight_decay}
    if job.optimizer not in LOOP_ONLY_OPTIMIZERS:
        classes = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
        return classes[job.optimizer], defaults | IMPL_ARGUMENTS[impl]
    if impl != "single":
        raise InputError(f"{job.optimizer} has no {impl} implementation. Leave --optimizer-impl out.")
    if job.optimizer in BITSANDBYTES_OPTIMIZERS:
        from bitsandbytes.optim.adamw import AdamW8bit, PagedAdamW8bit, PagedAdamW32bit

        kinds = {"adamw-8bit": AdamW8bit, "paged-adamw": PagedAdamW32bit, "paged-adamw-8bit": PagedAdamW8bit}
        return kinds[job.optimizer], defaults
    from transformers.optimization import Adafactor

    return Adafactor, defaults | {"scale_parameter": False, "relative_step": False}
