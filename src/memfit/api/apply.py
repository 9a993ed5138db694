"""`memfit.apply` and `memfit.remove`."""

import warnings
from typing import Any, TypeVar

from memfit.core.errors import InputError, PlanWarning, suggest
from memfit.core.job import LAYOUT_OPTIONS, Job, Recipe, reconcile
from memfit.core.plan import File, Plan, load_plan
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.savers.order import apply_to_own_model, remove_savers
    from memfit.scripts.plans import apply_plan

Model = TypeVar("Model")

_OPTIONS = (
    "attention",
    "loss",
    "chunk_tokens",
    "tiling",
    "tile_tokens",
    "checkpointing",
    "checkpoint_blocks",
    "checkpoint_mode",
    "offload",
    "step_in_backward",
    "lean_dropout",
    "dilation",
    "kernels",
    "compile",
)


def apply(model: Model, plan: Plan | File | None = None, *, optimizer: Any = None, **options: Any) -> Model:
    """Add memory savers to a transformers model, in place, and return it.

    A `plan`, or the path of one, chooses them. A model or an optimizer that is not the plan's is refused, and what the
    plan needs of your loop is said in a `PlanWarning`. Otherwise `options` are the savers' flags with underscores.
    If one saver refuses, none is applied. Savers from an earlier call stay.
    `offload="optimizer"` and `step_in_backward=True` change the `optimizer`, which must then be given.

        >>> memfit.apply(model, attention="windowed", loss="chunked")  # doctest: +SKIP
    """
    if plan is not None:
        if options:
            raise InputError(f"A plan chooses the savers. Leave out either it or {', '.join(options)}.")
        plan = load_plan(plan)
        left = apply_plan(model, plan, optimizer)
        text = f"The plan is on the model. For it to hold, your loop or TrainingArguments must: {'; '.join(left)}."
        warnings.warn(" ".join([text, *plan.warnings]), PlanWarning, stacklevel=2)
        return model
    for name in options.keys() & {*LAYOUT_OPTIONS}:
        raise InputError(f"memfit.apply adds savers to a whole model, and cannot do {name}=. `memfit train` takes it.")
    if "parameters" in str(options.get("offload")):
        raise InputError('memfit.apply cannot do offload="parameters", which only FSDP and DeepSpeed\'s ZeRO-3 do.')
    for name in options.keys() - set(_OPTIONS):
        raise InputError(f"memfit.apply has no option {name!r}. {suggest(name, _OPTIONS)}")
    options = {name: value for name, value in options.items() if value is not None}
    if not options:
        raise InputError('memfit.apply was given no saver. Name one, such as loss="chunked" or checkpointing=True.')
    # Clipping and loss scaling are the caller's, so a saver that cannot allow them refuses them as they happen.
    job = Job(type(model).__name__, dilation=options.pop("dilation", ()), max_grad_norm=0)
    job, recipe = reconcile(job, Recipe(**options))
    if recipe.attention not in (None, "windowed", "dense", "flash-attn"):
        raise InputError(
            f"memfit.apply takes windowed, dense or flash-attn attention, not {recipe.attention}. Choose eager or "
            "sdpa with model.set_attn_implementation, and a kernel with torch.nn.attention.sdpa_kernel."
        )
    apply_to_own_model(job, recipe, model, optimizer)
    return model


def remove(model: Model) -> Model:
    """Take every saver off a model, and off each optimizer that was given with it. Returns the model."""
    remove_savers(model)
    return model
