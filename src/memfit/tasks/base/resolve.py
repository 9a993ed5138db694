"""Fill in a job's defaults from its model, once. Estimating, measuring and training all start from the result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.initialization import no_init_weights

from memfit.core.errors import InputError
from memfit.core.job import Attention, Job, Recipe, default_optimizer_impl, reconcile
from memfit.core.limits import check_tokens
from memfit.core.options import flag_name
from memfit.models.build import instantiate, uses_sdpa
from memfit.models.config import make_config
from memfit.models.lora import lora_config, lora_targets
from memfit.models.mesh import check_mesh
from memfit.models.positions import count_global_tokens, extend_positions, has_global_attention
from memfit.models.sources import ModelSource, default_beams
from memfit.tasks.base.task import Task, choose_task, inferable_tasks


@dataclass(frozen=True)
class ResolvedJob:
    """Nothing changes it. To try another length or recipe, resolve another job."""

    source: ModelSource
    asked: Job
    """As it was given, which tells the defaults from the user's choices."""
    job: Job
    recipe: Recipe
    """With `job`, what results and plans show. A field that is still None is a feature that is off."""
    task: Task
    lengths: dict[str, Any]
    """Each of the task's lengths, as keywords of Job."""
    attention: Attention
    lora: Any
    """peft's config, in a job with adapters."""
    outline: Any
    """The model on the meta device."""
    build_model: Callable[[], Any]
    """Builds a new model on the default device, with no pretrained weights, savers or adapters."""


def resolve(source: ModelSource, asked: Job, recipe: Recipe | None = None, backend: str = "cuda") -> ResolvedJob:
    """`backend` is the device's. Leave it and the recipe out where only the job and its model matter."""
    job, recipe = reconcile(asked, recipe or Recipe(batch=1))
    config = make_config(source, job)
    if recipe.parallel:  # A length that comes from the data need not divide: the step pads it.
        check_mesh(config.to_dict(), recipe)
    task = choose_task(config, job.task)
    task.prepare_config(config)
    build_model = functools.partial(instantiate, task.auto_class, config, source, job, recipe.attention)
    outline = _on_meta(build_model)

    defaults = task.default_lengths(outline)
    lengths: dict[str, Any] = {name: getattr(job, name) or default for name, default in defaults.items()}
    beams = job.eval_beams or (default_beams(source) if job.eval_generate else None)
    job = replace(job, task=task.name, eval_beams=beams, lora_targets=lora_targets(job, outline), **lengths)
    _check(job, task, config)
    if extend_positions(job, outline, config):
        outline = _on_meta(build_model)
    check_tokens(job, recipe)

    attention = recipe.attention or ("sdpa" if uses_sdpa(outline) else "eager")
    optimizer_impl = recipe.optimizer_impl or default_optimizer_impl(job.optimizer, on_cpu=backend == "cpu")
    config_asks = bool(source.fields.get("gradient_checkpointing")) and outline.supports_gradient_checkpointing
    checkpointing = recipe.checkpointing or config_asks
    recipe = replace(recipe, attention=attention, optimizer_impl=optimizer_impl, checkpointing=checkpointing)
    lora = lora_config(job, outline, task.has_new_head, task.peft_task_type) if job.lora else None
    return ResolvedJob(source, asked, job, recipe, task, lengths, attention, lora, outline, build_model)


def _on_meta(build_model: Callable[[], Any]) -> Any:
    """Some models draw random numbers on the CPU even so, which must not change a seeded run."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"), no_init_weights():
        return build_model().to("meta")  # XLNet makes its weights with a constructor that ignores the device.


def _check(job: Job, task: Task, config: Any) -> None:
    for name in ("seq", "target_seq", "image_size"):
        if getattr(job, name) is not None and name not in task.lengths:
            taken = " and ".join(map(flag_name, task.lengths))
            raise InputError(f"{task.name} takes {taken}, not {flag_name(name)}. Leave it out, or give another --task.")
    if job.eval_generate and not task.generates:
        names = " and ".join(sorted(each.name for each in inferable_tasks() if each.generates))
        raise InputError(f"--eval-generate is for {names}, not {task.name}. Leave it out.")
    if job.global_tokens is not None and not has_global_attention(config):
        raise InputError(f"--global-tokens is for Longformer and LED, not {config.model_type}. Leave it out.")
    if (count_global_tokens(job) or 0) > (job.seq or 0):
        raise InputError(f"--global-tokens {job.global_tokens} is more than --seq {job.seq}. Give fewer, or 100%.")
