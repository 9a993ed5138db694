"""Predict the GPU memory of a transformer training job, with no GPU and no weights.

Each name is imported on its first use, because every worker and every simulated script runs this file. None of them
imports torch: that work happens in a worker process.
"""

import importlib
from typing import TYPE_CHECKING, Any

from memfit.core import result as _result
from memfit.core.errors import DoesNotFitError, InputError, MemfitError, PlanWarning, SimulationError, WorkerError

if TYPE_CHECKING:
    from memfit.api.apply import apply, remove
    from memfit.api.estimate import estimate
    from memfit.api.explain import explain
    from memfit.api.measure import measure
    from memfit.api.plan import calibrate, plan, plan_script, training_arguments
    from memfit.api.scripts import check, estimate_script
    from memfit.api.train import evaluate, merge, train
    from memfit.core.catalogue import devices
    from memfit.core.device import Device
    from memfit.core.diagnosis import Diagnosis
    from memfit.core.forecast import Finding, Forecast
    from memfit.core.job import Job, Recipe
    from memfit.core.measurement import Measurement
    from memfit.core.plan import Plan
    from memfit.core.run import RunSummary, Score
    from memfit.scripts.callbacks import LightningCheck, TrainerCheck

__version__ = "0.1.0"

__all__ = [
    "Device",
    "Diagnosis",
    "DoesNotFitError",
    "Finding",
    "Forecast",
    "InputError",
    "Job",
    "LightningCheck",
    "Measurement",
    "MemfitError",
    "Plan",
    "PlanWarning",
    "Recipe",
    "RunSummary",
    "Score",
    "SimulationError",
    "TrainerCheck",
    "WorkerError",
    "apply",
    "calibrate",
    "check",
    "devices",
    "estimate",
    "estimate_script",
    "evaluate",
    "explain",
    "measure",
    "merge",
    "plan",
    "plan_script",
    "remove",
    "train",
    "training_arguments",
]
_NAMES_BY_MODULE = {
    "memfit.api.apply": "apply remove",
    "memfit.api.estimate": "estimate",
    "memfit.api.explain": "explain",
    "memfit.api.measure": "measure",
    "memfit.api.plan": "calibrate plan plan_script training_arguments",
    "memfit.api.scripts": "check estimate_script",
    "memfit.api.train": "evaluate merge train",
    "memfit.core.catalogue": "devices",
    "memfit.core.device": "Device",
    "memfit.core.diagnosis": "Diagnosis",
    "memfit.core.forecast": "Finding Forecast",
    "memfit.core.job": "Job Recipe",
    "memfit.core.measurement": "Measurement",
    "memfit.core.plan": "Plan",
    "memfit.core.run": "RunSummary Score",
    "memfit.scripts.callbacks": "LightningCheck TrainerCheck",
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            return globals().setdefault(name, getattr(importlib.import_module(module), name))
    raise AttributeError(f"module 'memfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _load_renderer() -> _result.Renderer:
    from memfit.reports import render

    return render


_result.Result.load_renderer = _load_renderer
