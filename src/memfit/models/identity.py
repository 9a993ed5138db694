"""Whether a model is the one that a plan was made for."""

from typing import Any

from memfit.core.errors import InputError
from memfit.core.plan import Plan
from memfit.models.quantization import parameter_count

_TOLERANCE = 0.01  # A few added tokens do not make another model.


def check_class(model: Any, plan: Plan, name: str = "this model") -> None:
    if (planned := plan.model.architecture) not in (each.__name__ for each in type(model).__mro__):
        raise InputError(
            f"model.architecture: the plan is for a {planned}, and {name} is a {type(model).__name__}. "
            "Plan again for this model."
        )


def check_model(model: Any, plan: Plan, name: str = "this model") -> None:
    """With adapters or without, since `train` adds them later."""
    check_class(model, plan, name)
    planned = plan.model
    count = sum(map(parameter_count, model.parameters()))
    accepted = planned.parameters, planned.parameters - planned.trainable_parameters
    if all(abs(count - each) > _TOLERANCE * count for each in accepted):
        raise InputError(
            f"model.parameters: the plan is for a model with {planned.parameters:,}, and {name} has {count:,}. "
            "Plan again for this model."
        )
