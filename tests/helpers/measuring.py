"""Real steps on the CPU, in this process."""

from memfit.core.errors import MemfitError
from memfit.core.forecast import Forecast
from memfit.core.hardware import this_cpu
from memfit.core.job import Job, Recipe
from memfit.core.measurement import Measurement
from memfit.measurement.steps import measure_trial
from memfit.measurement.trials import pending
from memfit.models.sources import ModelSource
from memfit.training.workload import MIN_STEPS


def measure_job(source: ModelSource, predicted: Forecast) -> Measurement:
    """Measure a forecast's job on the CPU."""
    trial = pending(predicted.job, predicted.recipe, this_cpu(), predicted.device.memory_bytes, predicted)
    return measure_trial(source, trial)


def cpu_peak_bytes(source: ModelSource, job: Job, recipe: Recipe, steps: int = MIN_STEPS) -> int:
    """The most that the CPU's allocator holds during real steps. It needs no forecast."""
    cpu = this_cpu()
    result = measure_trial(source, pending(job, recipe, cpu, cpu.memory_bytes, None), steps=steps)
    if result.failure:
        raise MemfitError(f"{job.model} ran out of RAM. {result.failure.message}")
    assert result.peak_allocated_bytes is not None
    return result.peak_allocated_bytes
