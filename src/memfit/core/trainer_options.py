"""How transformers' `TrainingArguments` spell a plan."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

from memfit.core.errors import InputError, PlanWarning
from memfit.core.job import LAYOUT_OPTIONS, LOOP_ONLY_OPTIMIZERS, STRATEGIES, Recipe
from memfit.core.options import flag_name
from memfit.core.plan import Plan, can_train
from memfit.core.units import round_up

OPTIMIZERS = {
    "adamw_torch_fused": ("adamw", "fused"),
    "adamw_torch": ("adamw", None),
    "sgd": ("sgd", None),
    "adafactor": ("adafactor", None),
    "adamw_8bit": ("adamw-8bit", None),
    "adamw_bnb_8bit": ("adamw-8bit", None),
    "paged_adamw_32bit": ("paged-adamw", None),
    "paged_adamw_8bit": ("paged-adamw-8bit", None),
}
"""For each `optim`, the optimizer and its implementation. None is PyTorch's default for the device."""
CHECKPOINTING_SWITCHES = "gradient_checkpointing", "activation_checkpointing"
"""`apply` checkpoints by block, and Trainer would then switch it on for all. It has two names in transformers 5."""
_ADAM_NAMES = {"eps": "adam_epsilon", "weight_decay": "weight_decay", "lr": "learning_rate"}
LENGTH_OPTIONS = {
    "seq": ("max_length", "max_seq_length", "model_max_length", "max_source_length", "block_size", "cutoff_len"),
    "target_seq": ("max_target_length",),
}
"""What subclasses of `TrainingArguments`, such as TRL's, call the lengths at which they cut or pack."""
_AUTO_MULTIPLE = 128  # TRL's `pad_to_multiple_of="auto"`, which stays so only where PyTorch prefers cuDNN's attention.


def suits_trainer(recipe: Recipe) -> bool:
    """Trainer wraps a model only in plain DDP."""
    return recipe.parallel is None or STRATEGIES[recipe.parallel](recipe).suits_trainer


def layout_flags(recipe: Recipe) -> str:
    values = {name: getattr(recipe, name) for name in LAYOUT_OPTIONS[1:]}
    return " ".join(flag_name(name) + f" {value}" * (value is not True) for name, value in values.items() if value)


def trainer_options(plan: Plan) -> dict[str, Any]:
    """Autocast over 16-bit weights is left alone."""
    job, recipe = plan.job, plan.recipe
    if recipe.step_in_backward:
        raise InputError("Trainer cannot step in backward, as this plan does. Plan from it: memfit.plan(trainer).")
    if not suits_trainer(recipe):
        raise InputError(
            f"This plan needs {layout_flags(recipe)}, which memfit cannot set up in a Trainer. "
            f"{'Run it with `memfit train`' if can_train(recipe) else 'Set that up yourself'}, or plan from the "
            "trainer, which uses only plain DDP: memfit.plan(trainer, devices=N)."
        )
    autocast = {"bf16": job.precision == "amp-bf16", "fp16": job.precision == "amp-fp16"}
    return {
        "per_device_train_batch_size": recipe.batch,
        "gradient_accumulation_steps": recipe.grad_accum,
        **({} if job.precision in ("bf16", "fp16") else autocast),
        **({"optim": trainer_optim(plan)} if trainer_optim(plan) else {}),
        "max_grad_norm": job.max_grad_norm,
        **_adam_options(job.optimizer_arg if "adamw" in job.optimizer else {}),
        **({"per_device_eval_batch_size": job.eval_batch} if job.eval_batch else {}),
        **({"use_cpu": True} if plan.devices[0].backend == "cpu" else {}),
        **library_options(plan),
    }


def library_options(plan: Plan) -> dict[str, Any]:
    """Trainer repeats what `apply` has done. Its Liger would replace tiles, a chunked loss or a classifier's forward.

    A plan that was confirmed on a trainer leaves both to that trainer, with its own settings.
    """
    recipe, is_trainers = plan.recipe, plan.peculiarity is not None
    options: dict[str, Any] = {}
    has_own_forwards = recipe.defers_logits or recipe.tiling
    if recipe.kernels == "liger" or has_own_forwards:
        # Trainer would put a language model's forward on a classifier too.
        is_language_model = plan.model.architecture.endswith(("ForCausalLM", "ForConditionalGeneration"))
        may_repeat = is_trainers or (is_language_model and not has_own_forwards)
        options["use_liger_kernel"] = recipe.kernels == "liger" and may_repeat
    if recipe.compile:  # Deferred logits cannot be traced. A backend alone would switch compiling on.
        may_repeat = is_trainers or not recipe.defers_logits
        options |= {"torch_compile": True} if may_repeat else {"torch_compile": False, "torch_compile_backend": None}
    return options


def arguments_for(plan: Plan, arguments: Any, others: dict[str, Any]) -> Any:
    """`arguments` is a class or an instance. The plan replaces its defaults, and what the user chose must agree."""
    kind = arguments if isinstance(arguments, type) else type(arguments)
    _check_class(kind)
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    present = {} if arguments is kind else {name: getattr(arguments, name) for name in defaults}
    chosen = {name: value for name, value in present.items() if defaults[name] not in (None, value)}
    # TRL's default is None, which it turns to True. The older name warns, so it is set only where it would prevail.
    switches = [name for name in CHECKPOINTING_SWITCHES if name in defaults]
    options = trainer_options(plan) | {
        name: False for name in switches if name == switches[-1] or present.get(name, defaults[name]) or name in others
    }
    for name in options.keys() & others.keys():
        if others[name] != options[name]:
            raise InputError(f"The plan needs {name}={options[name]!r}, not {others[name]!r}. Leave it out.")
    if differences := "; ".join(changes_to_learning(plan, chosen)):
        raise InputError(f"The arguments would train something else: {differences}. Plan from the trainer itself.")
    is_planned_from = bool(present) and plan.config is not None  # The plan has then seen what they make of the data.
    if not is_planned_from:
        # TRL autocasts by default, even over 16-bit weights.
        options = {name: False for name in ("bf16", "fp16") if name not in chosen} | options
        generation = {"generation_max_length": plan.job.eval_generate, "generation_num_beams": plan.job.eval_beams}
        options |= {name: value for name, value in generation.items() if name in defaults and not present.get(name)}
    options |= _lengths(plan, defaults, chosen | others, is_planned_from) | others
    made = kind(**options) if arguments is kind else dataclasses.replace(arguments, **options)
    if not is_planned_from:
        _check_padding(plan, made)
    return made


def _check_class(kind: type) -> None:
    of_trl = [each.__name__ for each in kind.__mro__ if each.__module__.startswith("trl.")]
    if of_trl and "SFTConfig" not in of_trl:
        raise InputError(
            f"A plan assumes one sequence per example, and {of_trl[0]}'s trainer runs pairs or generations. Size its "
            "script with `memfit estimate -- python train.py`, and name the savers in memfit.apply."
        )


def _lengths(plan: Plan, defaults: dict[str, Any], chosen: dict[str, Any], is_planned_from: bool) -> dict[str, int]:
    lengths = {}
    for field, names in LENGTH_OPTIONS.items():
        planned = getattr(plan.job, field)
        for name in defaults.keys() & set(names if planned else ()):
            value = chosen.get(name, defaults[name])
            is_longer = not isinstance(value, int) or value > planned
            if is_longer and is_planned_from:
                continue
            if is_longer and name in chosen:
                raise InputError(
                    f"{name}={value} allows longer sequences than the plan's {planned:,} tokens. Leave it out, which "
                    f"truncates them, or plan again with a longer --{field.replace('_', '-')}."
                )
            if is_longer and plan.config is None:
                text = f"{name} is the plan's {planned:,} tokens, not {value}. Longer sequences will be truncated."
                warnings.warn(text, PlanWarning, stacklevel=4)
            if name not in chosen:
                lengths[name] = planned
    return lengths


def _check_padding(plan: Plan, arguments: Any) -> None:
    multiple, seq = getattr(arguments, "pad_to_multiple_of", None), plan.job.seq
    if multiple and seq:
        longest = min(getattr(arguments, "max_length", None) or seq, seq)
        if (padded := round_up(longest, _AUTO_MULTIPLE if multiple == "auto" else multiple)) > seq:
            raise InputError(
                f"pad_to_multiple_of={multiple!r} pads sequences to {padded:,} tokens, and the plan is for {seq:,}. "
                f"Plan again with --seq {padded}."
            )


def changes_to_learning(plan: Plan, chosen: dict[str, Any]) -> Iterator[str]:
    """Where the plan differs from the settings that a user has `chosen`, in more than its recipe."""
    batch, accumulation = "per_device_train_batch_size", "gradient_accumulation_steps"
    alone = chosen.get(batch, Recipe.batch) * chosen.get(accumulation, 1)  # What a plan from the trainer keeps.
    total = alone * plan.recipe.devices
    if chosen.keys() & {batch, accumulation} and plan.global_batch not in (alone, total):
        yield f"a global batch of {total}, where the plan has {plan.global_batch}"
    optim = getattr(chosen.get("optim"), "value", chosen.get("optim"))
    if optim and OPTIMIZERS.get(optim, ("",))[0] != plan.job.optimizer:
        yield f"optim={optim!r}, where the plan has {plan.job.optimizer}"
    for name, value in trainer_options(plan).items():
        if (
            name not in (batch, accumulation, "optim", "use_cpu", "per_device_eval_batch_size", *library_options(plan))
            and chosen.get(name, value) != value
        ):
            yield f"{name}={chosen[name]!r}, where the plan has {value!r}"


def _adam_options(arguments: dict[str, Any]) -> dict[str, Any]:
    options = {_ADAM_NAMES[name]: value for name, value in arguments.items() if name in _ADAM_NAMES}
    return options | dict(zip(("adam_beta1", "adam_beta2"), arguments.get("betas", ()), strict=False))


def trainer_optim(plan: Plan) -> str | None:
    """None where Trainer has no name for the plan's optimizer, and must be given it."""
    job, impl = plan.job, plan.recipe.optimizer_impl
    if job.optimizer_arg.keys() - ({"betas", *_ADAM_NAMES} if "adamw" in job.optimizer else set()):
        return None
    is_default = impl == ("single" if plan.devices[0].backend == "cpu" else "foreach")
    if job.optimizer in LOOP_ONLY_OPTIMIZERS or is_default:
        impl = None
    elif impl is None and job.optimizer == "adamw":
        impl = "fused"
    return next((name for name, spelled in OPTIMIZERS.items() if spelled == (job.optimizer, impl)), None)
