"""Predict the GPU memory of a transformer training job, with no GPU and no weights.

Importing this package does not import torch: the work happens in a worker process.
"""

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
from memfit.core.errors import DoesNotFitError, InputError, MemfitError, PlanWarning, SimulationError, WorkerError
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
