"""Apply a plan to a user's own model, or refuse one that does not suit it, and say what only their loop can do."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch

from memfit.core.allocator_settings import SETTINGS_VARIABLES
from memfit.core.errors import InputError, summarise
from memfit.core.job import LAYOUT_OPTIONS, MESH_OPTIONS, Job, Recipe, reconcile
from memfit.core.options import chosen_blocks
from memfit.core.patches import require
from memfit.core.plan import Plan, can_train, installed_release, naming_field
from memfit.core.trainer_options import CHECKPOINTING_SWITCHES, layout_flags, trainer_optim
from memfit.models.config import WEIGHT_DTYPES
from memfit.models.parts import bare_model, find_blocks
from memfit.models.quantization import parameter_count, quantization_of
from memfit.models.sources import ModelSource
from memfit.parallel.strategy import strategy_of
from memfit.reports.flags import spell_options
from memfit.savers import checkpointing, windowed_attention
from memfit.savers.attention_kernel import drop_padding_mask
from memfit.savers.optimizer_pieces import bare_optimizer
from memfit.savers.order import apply_savers, check_targets, remove_savers
from memfit.scripts.trainer_job import adapters_of, has_flash_attn, optimizer_of
from memfit.tasks.base.resolve import resolve
from memfit.tasks.base.task import Task, task_of, task_of_model
from memfit.training.optimizers import IMPL_ARGUMENTS

_TOLERANCE = 0.01
_SDPA_KERNELS = "sdpa", "flash", "efficient"
_WITH_IMPLS = "adamw", "adam", "sgd"
_AUTOCAST_DTYPES = {"amp-bf16": "torch.bfloat16", "amp-fp16": "torch.float16, with a GradScaler"}


def apply_plan(model: Any, plan: Plan, optimizer: Any) -> list[str]:
    """The plan replaces earlier savers. Returns what is left to the caller."""
    if not can_train(plan.recipe) or any(getattr(plan.recipe, name) for name in MESH_OPTIONS):
        how = "Run it with `memfit train --plan`, or set" if can_train(plan.recipe) else "Set"
        raise InputError(
            f"The plan needs {layout_flags(plan.recipe)}, and memfit.apply only adds savers to a whole model. "
            f"{how} that up in your own trainer, and give apply the plan's savers as keywords."
        )
    check_targets(model, optimizer)
    bare = bare_model(model)
    _check_class(bare, plan)
    if differences := "; ".join([*_of_the_model(model, plan), *_of_the_optimizer(optimizer, plan)]):
        raise InputError(
            f"The plan is for another job, and would not hold. Plan again for this one, or: {differences}."
        )
    _check_model(bare, plan)
    _apply(model, plan, optimizer)
    return list(_for_the_loop(plan, optimizer, _task(bare, plan.job)))


def _apply(model: Any, plan: Plan, optimizer: Any) -> None:
    bare = bare_model(model)
    job, recipe = reconcile(plan.job, plan.recipe)
    _check_recipe(bare, recipe)
    remove_savers(model)
    if recipe.attention in ("eager", *_SDPA_KERNELS):
        _set_attention(bare, "eager" if recipe.attention == "eager" else "sdpa")
    checkpointing.switch_off(bare)
    apply_savers(job, _left_to_apply(bare, plan, recipe), model=model, optimizer=optimizer)
    if recipe.attention == "flash" and (task := _task(bare, job)) and task.is_causal:
        # Trainer applies Liger again, which replaces the whole model's forward.
        drop_padding_mask(bare.base_model if recipe.kernels == "liger" else bare)
    if "use_cache" not in job.set:  # A cache would hold every block's keys and values, as Trainer knows too.
        bare.config.use_cache = bare.config.get_text_config().use_cache = False
    if optimizer is not None and job.optimizer in _WITH_IMPLS and recipe.optimizer_impl:
        _set_impl(bare_optimizer(optimizer), recipe.optimizer_impl)


def _left_to_apply(model: Any, plan: Plan, recipe: Recipe) -> Recipe:
    """A trainer that confirmed the plan applies Liger and compiles by itself, as TRL's must."""
    if recipe.attention == "flash-attn" and has_flash_attn(model):  # It may be the Hub's copy, with no package.
        recipe = dataclasses.replace(recipe, attention=None)
    if plan.peculiarity is None:
        return recipe
    return dataclasses.replace(recipe, kernels=None if recipe.kernels == "liger" else recipe.kernels, compile=False)


def _task(model: Any, job: Job) -> Task | None:
    """A plan that was edited by hand may name none."""
    return task_of(job) if job.task else task_of_model(model)


def _set_impl(optimizer: torch.optim.Optimizer, impl: str) -> None:
    """PyTorch's default on a GPU makes a temporary copy of all the weights. Fused never takes more than another."""
    for group in (optimizer.defaults, *optimizer.param_groups):
        if not group.get("fused"):
            group.update({"foreach": None} | IMPL_ARGUMENTS[impl])
    if optimizer.state:  # Loading puts the step counters where that implementation wants them.
        optimizer.load_state_dict(optimizer.state_dict())


def _set_attention(model: Any, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except ValueError as error:
        raise InputError(f"recipe.attention: {type(model).__name__} cannot use {name}. {summarise(error)}") from error


def apply_to_trainer(trainer: Any, plan: Plan) -> None:
    """What `apply` and `training_arguments` would have done, to a trainer that is about to be simulated."""
    args, recipe = trainer.args, plan.recipe
    args.per_device_train_batch_size, args.gradient_accumulation_steps = recipe.batch, recipe.grad_accum
    require(trainer, "_train_batch_size")
    trainer._train_batch_size = recipe.batch
    args.optim = trainer_optim(plan) or args.optim
    for name in CHECKPOINTING_SWITCHES:
        if getattr(args, name, None):
            setattr(args, name, False)
    args.use_liger_kernel = recipe.kernels == "liger"
    if bool(args.torch_compile) != recipe.compile:
        args.torch_compile, args.torch_compile_backend = recipe.compile, "inductor" if recipe.compile else None
        trainer.create_accelerator_and_postprocess()  # It reads those two.
    _apply(trainer.model, plan, trainer.create_optimizer() if "optimizer" in recipe.offload else None)


def _of_the_model(model: Any, plan: Plan) -> Iterator[str]:
    """What must change for it to be the plan's."""
    job, bare = plan.job, bare_model(model)
    if job.quantize and quantization_of(bare) != job.quantize:
        yield f"load the model in {job.quantize}"
    elif not job.quantize and getattr(bare.config, "quantization_config", None) is not None:
        yield "load the model without quantization"
    elif job.quantize:
        if job.no_upcast and bare.get_input_embeddings().weight.dtype == torch.float32:
            yield "keep the weights that are not quantized in 16 bits, without prepare_model_for_kbit_training"
    elif bare.dtype != (dtype := WEIGHT_DTYPES.get(job.precision, torch.float32)):
        yield f"load the model in {dtype}, not {bare.dtype}"
    yield from _of_the_adapters(model, plan)


def _of_the_adapters(model: Any, plan: Plan) -> Iterator[str]:
    job, found = plan.job, adapters_of(model)
    wanted = f"LoRA adapters of rank {job.lora} to {', '.join(job.lora_targets)}"
    if not job.lora:
        yield from ["train the model without adapters"] * bool(found)
    elif not found:
        yield f"add {wanted} first, with peft.get_peft_model"
    elif found["lora"] != job.lora:
        yield f"add {wanted}, not of rank {found['lora']}"
    elif found["lora_dropout"] and not job.lora_dropout:
        yield "set lora_dropout=0, since with dropout each adapter keeps a copy of its input"
    elif abs((trained := _trained(model)) - plan.model.trainable_parameters) > _TOLERANCE * trained:
        # A trainer's own adapters may have a frozen head, or trained biases, for which its plan has been confirmed.
        is_planned_from = all(found[name] == getattr(job, name) for name in ("lora_targets", "lora_extra_modules"))
        if plan.config is None or not is_planned_from:
            yield f"add {wanted}, which trains {plan.model.trainable_parameters:,} parameters and not {trained:,}"


def _trained(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def _of_the_optimizer(optimizer: Any, plan: Plan) -> Iterator[str]:
    job, recipe = plan.job, plan.recipe
    if optimizer is None:
        offloads = "optimizer" in recipe.offload and not strategy_of(recipe).shards_weights
        if wanted := ["offload its state"] * offloads + ["step in backward"] * recipe.step_in_backward:
            yield f"give apply the optimizer too, as optimizer=, so that it can {' and '.join(wanted)}"
        return
    name, arguments = optimizer_of(bare_optimizer(optimizer))
    if name != job.optimizer:
        yield f"use {job.optimizer}, not {type(bare_optimizer(optimizer)).__name__}"
    elif extra := [key for key in arguments if not job.optimizer_arg.get(key)]:
        yield f"use {job.optimizer} without {' or '.join(extra)}, which adds to its state"


def _for_the_loop(plan: Plan, optimizer: Any, task: Task | None) -> Iterator[str]:
    job, recipe = plan.job, plan.recipe
    if optimizer is None:
        arguments = IMPL_ARGUMENTS.get(recipe.optimizer_impl or "", {}) if job.optimizer in _WITH_IMPLS else {}
        yield f"use {job.optimizer}" + "".join(f" with {name}={value}" for name, value in arguments.items())
    if recipe.no_cudnn_attention and plan.devices[0].prefers_cudnn_attention:
        yield "call torch.backends.cuda.enable_cudnn_sdp(False)"
    length = f" of at most {job.seq:,} tokens" if job.seq else ""
    yield f"feed micro-batches of {recipe.batch}{length}, {recipe.grad_accum} to a step"
    if recipe.parallel:
        layout = spell_options({name: getattr(recipe, name) for name in LAYOUT_OPTIONS})
        yield f"start a process for each device, and wrap the model as `memfit train {layout}` does"
    if job.padding == "none" and job.seq:
        yield "give no padding"
    if job.eval_batch:
        yield f"evaluate in batches of at most {job.eval_batch}"
    else:
        yield "not evaluate (--eval-batch plans that)"
    if job.precision in _AUTOCAST_DTYPES:
        yield f"autocast to {_AUTOCAST_DTYPES[job.precision]}"
    yield from _for_the_libraries(plan)
    if recipe.kernels == "liger" and not recipe.defers_logits and task and task.predicts_tokens:
        yield "give the model labels and read no logits in training, since Liger's loss makes none"
    elif not job.keep_outputs and not recipe.defers_logits and task and task.predicts_tokens:
        yield "keep only the loss of each call, as in model(**batch).loss, since its output holds the logits"
    if recipe.alloc_conf and recipe.alloc_conf not in map(os.environ.get, SETTINGS_VARIABLES):
        yield f"start Python with PYTORCH_ALLOC_CONF={recipe.alloc_conf}"


def _for_the_libraries(plan: Plan) -> Iterator[str]:
    if plan.peculiarity:
        yield from ["set use_liger_kernel=True"] * (plan.recipe.kernels == "liger")
        yield from ["set torch_compile=True"] * plan.recipe.compile
    for each in plan.packages:
        if each.release and (found := installed_release(each.name)) not in (None, each.release):
            yield f"use {each.name} {each.release}, which was simulated, since {found} may need more memory"
    if plan.packages and not torch.cuda.is_available():
        yield f"run on a GPU, which {' and '.join(each.flag for each in plan.packages)} cannot do without"


def check_source(source: ModelSource, job: Job, plan: Plan, overridden: list[str]) -> None:
    """A field that a flag overrides is not the plan's to answer for."""
    own = Recipe(**{name: getattr(plan.recipe, name) for name in {"attention", "checkpoint_blocks"} - set(overridden)})
    model = resolve(source, job).outline
    _check_model(model, plan, job.model)
    if own.attention in _SDPA_KERNELS:
        with naming_field("recipe.attention"):
            resolve(source, job, Recipe(batch=1, attention=own.attention))
    _check_recipe(model, own)


def _check_recipe(model: Any, recipe: Recipe) -> None:
    if recipe.attention in ("windowed", "dense"):
        with naming_field("recipe.attention"):
            windowed_attention.check(model, dense=recipe.attention == "dense")
    if recipe.checkpoint_blocks and (blocks := find_blocks(model)):
        with naming_field("recipe.checkpoint_blocks"):
            chosen_blocks(recipe.checkpoint_blocks, len(blocks))


def _check_class(model: Any, plan: Plan, name: str = "this model") -> None:
    if (planned := plan.model.architecture) not in (each.__name__ for each in type(model).__mro__):
        raise InputError(
            f"model.architecture: the plan is for a {planned}, and {name} is a {type(model).__name__}. "
            "Plan again for this model."
        )


def _check_model(model: Any, plan: Plan, name: str = "this model") -> None:
    """With adapters or without, since `train` adds them later."""
    _check_class(model, plan, name)
    planned = plan.model
    count = sum(map(parameter_count, model.parameters()))
    accepted = planned.parameters, planned.parameters - planned.trainable_parameters
    if all(abs(count - each) > _TOLERANCE * count for each in accepted):
        raise InputError(
            f"model.parameters: the plan is for a model with {planned.parameters:,}, and {name} has {count:,}. "
            "Plan again for this model."
        )
