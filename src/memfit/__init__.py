"""Predict the GPU memory of a transformer training job, with no GPU and no weights.

Importing this package does not import torch: the work happens in a worker process.
"""

from memfit.api.applying import apply, remove
from memfit.api.checking import check
from memfit.api.estimating import estimate
from memfit.api.explaining import explain
from memfit.api.measuring import measure
from memfit.api.planning import calibrate, plan, plan_script, training_arguments
from memfit.api.scripting import estimate_script
from memfit.api.training import evaluate, merge, train
from memfit.core.catalogue import devices
from memfit.core.device import Device
from memfit.core.diagnosis import Diagnosis
from memfit.core.errors import DoesNotFitError, InputError, MemfitError, PlanWarning, SimulationError, WorkerError
from memfit.core.finding import Finding
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.measurement import Measurement
from memfit.core.plan import Plan
from memfit.core.run import RunSummary, Score
from memfit.integrations.callbacks import LightningCheck, TrainerCheck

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
