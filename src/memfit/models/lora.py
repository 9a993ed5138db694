"""LoRA adapters, through peft. It takes a second to import, which jobs without adapters should not pay."""

import copy
import re
import warnings
from typing import Any

import torch

from memfit.core.errors import InputError, suggest, summarise
from memfit.core.job import Job

HEAD_NAMES = ("classifier", "score", "qa_outputs")  # peft/peft_model.py, 0.22, matches them as suffixes.
_ALL_LINEAR = ("all-linear",)


def lora_targets(job: Job, model: Any) -> tuple[str, ...]:
    """The job's own, or else peft's choice for the model."""
    if job.lora is None:
        return ()
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    usual = defaults.get(model.config.model_type, ())
    if isinstance(usual, str):  # A pattern, which keeps the adapters out of a vision tower with the same layer names.
        usual = [name for name, _ in model.named_modules() if re.fullmatch(usual, name)]
    if job.lora_targets not in (tuple(usual), _ALL_LINEAR):
        _check_names(model, job.lora_targets, "--lora-targets")
    return job.lora_targets or tuple(usual) or _ALL_LINEAR


def lora_config(job: Job, model: Any, has_new_head: bool, task_type: str | None) -> Any:
    """A new head is trained whole, with no adapter. peft finds it by the task type, where it has one."""
    from peft import LoraConfig

    _check_names(model, job.lora_extra_modules, "--lora-extra-modules")
    head = [name for name, _ in model.named_children() if has_new_head and name.endswith(HEAD_NAMES)]
    trained_whole = ["classifier"] if has_new_head and task_type is None else []
    alpha = job.lora_alpha or float(LoraConfig.lora_alpha)
    return LoraConfig(
        r=job.lora,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=job.lora_dropout or 0.0,
        target_modules="all-linear" if job.lora_targets == _ALL_LINEAR else list(job.lora_targets),
        exclude_modules=head or None,
        modules_to_save=[*trained_whole, *job.lora_extra_modules] or None,
        task_type=task_type if has_new_head else None,
    )


def trained_head(lora: Any) -> list[str]:
    """The names of the task's new layers."""
    return sorted(lora.exclude_modules or ())


def add_adapters(model: Any, lora: Any) -> Any:
    from peft import get_peft_model

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out is set")  # peft sets it right for each layer by itself.
            return get_peft_model(model, copy.deepcopy(lora))  # peft changes the config that it is given.
    except (ValueError, TypeError) as error:
        targets = lora.target_modules
        names = targets if isinstance(targets, str) else ", ".join(sorted(targets))
        advice = "Name other modules with --lora-targets."
        raise InputError(f"peft cannot adapt this model's {names} modules. {advice} {summarise(error)}") from error


def _check_names(model: torch.nn.Module, targets: tuple[str, ...], flag: str) -> None:
    """peft ignores a mistyped target as long as another one matches."""
    modules = dict(model.named_modules())
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            matrices = [name for name, each in modules.items() if getattr(getattr(each, "weight", 0), "ndim", 0) > 1]
            valid = ["all-linear", *(name.rpartition(".")[2] for name in matrices)]
            raise InputError(f"{flag}: the model has no module {target!r}. {suggest(target, valid)}")
