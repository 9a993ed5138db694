"""Choose the process that simulates a job given by flags. Nothing here imports torch."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Concatenate, ParamSpec, TypeVar

from memfit.core.device import Device
from memfit.core.job import Job, Recipe
from memfit.core.packages import source_text
from memfit.models.sources import ModelSource
from memfit.parallel.zero import stage_of
from memfit.process.lazy import lazy_imports
from memfit.process.worker import call_prepared_simulator, call_simulator

with lazy_imports():
    from memfit.simulator.cuda_shim import keep_shim

_P = ParamSpec("_P")
_R = TypeVar("_R")
_USED_IF_INSTALLED = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}


def simulate_in_worker(
    function: Callable[Concatenate[ModelSource, Job, Recipe, Device, _P], _R],
    source: ModelSource,
    job: Job,
    recipe: Recipe,
    device: Device,
    /,
    *args: _P.args,
    **kwargs: _P.kwargs,
) -> _R:
    """Kernel libraries and DeepSpeed ask for CUDA, and remember the GPU that they saw. So each needs a new worker."""
    call = functools.partial(function, source, job, recipe, device, *args, **kwargs)
    asks_for_cuda = recipe.has_cuda_kernels or stage_of(recipe)
    if not (asks_for_cuda or (recipe.mesh.pipeline == 1 and packages_of_model(source))) or device.backend == "cpu":
        return call_simulator(call)
    gpu = device.backend, device.title, device.capability, device.multiprocessors
    return call_prepared_simulator(gpu, functools.partial(keep_shim, device), call)


def packages_of_model(source: ModelSource) -> list[str]:
    """The installed ones that a hybrid model uses unasked on a GPU. Its file in transformers names each in quotes."""
    installed = {module: name for module, name in _USED_IF_INSTALLED.items() if find_spec(module)}
    kind = str(source.fields.get("model_type")).removesuffix("_text")
    if not (installed and kind.isidentifier()):
        return []
    code = source_text("transformers", "models", kind, f"modeling_{kind}.py") or ""
    return [name for module, name in installed.items() if f'"{module}"' in code]
