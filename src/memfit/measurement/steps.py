"""Run a job's steps for real, in this process, and read their memory from PyTorch's own allocator."""

import contextlib
import dataclasses
import gc
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from memfit.core.errors import summarise
from memfit.core.hardware import stand_in
from memfit.core.limits import MAX_MICRO_STEPS
from memfit.core.measurement import Failure, MeasuredPhase, Measurement
from memfit.core.trace import Phase
from memfit.models.sources import ModelSource
from memfit.parallel.experts import route_evenly
from memfit.parallel.ranks import ALONE, Ranks, join
from memfit.parallel.shards import keeping_only
from memfit.parallel.strategy import strategy_of
from memfit.process.ranks import RankInfo
from memfit.process.worker import be_killed_first
from memfit.tasks.base.resolve import resolve
from memfit.training import meters, zero
from memfit.training.devices import engine_for, find_oom, open_meter, probe
from memfit.training.meters import Meter, Reading
from memfit.training.step import TrainingStep
from memfit.training.workload import MIN_STEPS, Workload

MAX_STEPS = 10


class _Stretch(NamedTuple):
    step: int
    phase: Phase
    seconds: float
    finished: bool


class PhaseLog:
    """Each phase's time, and a mark of the meter at its end. Figures may be read once the meter has stopped."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.step = 0
        self.phase: Phase | None = None
        self._stretches: list[_Stretch] = []
        self._started = 0.0

    def enter(self, phase: Phase) -> None:
        if phase != self.phase:
            self.leave()
            self.phase, self._started = phase, time.perf_counter()

    def leave(self, finished: bool = True) -> None:
        if self.phase is None:
            return
        self.meter.synchronize()
        seconds = time.perf_counter() - self._started
        self.meter.mark()
        self._stretches.append(_Stretch(self.step, self.phase, seconds, finished))
        self.phase = None

    def step_seconds(self) -> float:
        return sum(stretch.seconds for stretch in self._stretches if stretch.step == self.step)

    def phases(self) -> tuple[MeasuredPhase, ...]:
        """Loading, any evaluation, then the last run of each phase in the last step."""
        latest = {
            stretch.phase: MeasuredPhase(
                stretch.phase,
                reading.allocated_bytes,
                reading.reserved_bytes,
                reading.driver_bytes,
                reading.peak_allocated_bytes,
                stretch.seconds,
            )
            for stretch, reading in zip(self._stretches, self.meter.readings, strict=True)
            if stretch.finished and (stretch.step in (0, self.step) or stretch.phase == "evaluation")
        }
        return tuple(latest.values())


def measure_rank(source: ModelSource, trial: Measurement, snapshot: str | None, rank_info: RankInfo) -> Measurement:
    """The snapshot is the first rank's."""
    be_killed_first()
    hardware = probe(trial.hardware.kind, rank_info)
    # The group is never left: after a failure, the others would not let it close.
    ranks = join(rank_info, hardware.kind)
    trial = dataclasses.replace(trial, hardware=hardware, worst_rank=rank_info.rank)
    return measure_trial(source, trial, snapshot if ranks.is_first else None, ranks=ranks)


def measure_trial(
    source: ModelSource, trial: Measurement, snapshot: str | None = None, steps: int | None = None, ranks: Ranks = ALONE
) -> Measurement:
    """Fill in a pending measurement. Running out of memory is a result, not an error."""
    meter = open_meter(trial.hardware.torch_name)
    run = _Run(trial, PhaseLog(meter), ranks)
    if snapshot:
        meters.record_history(meter.api)
    torch.manual_seed(0)
    gc.collect()  # The release of an earlier run's tensors would count against this one.
    with zero.isolated(trial.recipe, meter.torch_device), meter.running():
        try:
            run.execute(source, steps or (trial.predicted.steps_simulated if trial.predicted else MIN_STEPS), snapshot)
        except Exception as error:
            if not run.record_oom(error):
                raise
            run.save_snapshot(snapshot)  # While the error's traceback still holds the step's tensors.
    return _with_figures(run.result, run.log)


@dataclass
class _Run:
    result: Measurement
    log: PhaseLog
    ranks: Ranks

    def execute(self, source: ModelSource, min_steps: int, snapshot: str | None) -> None:
        workload, step = self._load(source)
        self._engine = engine_for(step.device)
        if workload.job.eval_batch is not None:  # Before the last step, as in the simulation.
            self._train(workload, step, max(min_steps - 1, MIN_STEPS))
            self.log.enter("evaluation")
            step.drain()
            workload.evaluate(step.device)
            self.log.leave()
            min_steps = self.log.step + 1
        self._train(workload, step, max(min_steps, self._engine.steps_to_measure))
        self.save_snapshot(snapshot)

    def record_oom(self, error: Exception) -> bool:
        if (found := find_oom(error)) is None:
            return False
        printed = "".join(traceback.format_exception(found[1]))
        failure = Failure(found[0], summarise(found[1]), self.log.phase, self.log.step, printed)
        self.result = dataclasses.replace(self.result, failure=failure)
        with contextlib.suppress(RuntimeError):  # After some errors the device answers nothing more.
            self.log.leave(finished=False)
        return True

    def save_snapshot(self, file: str | None) -> None:
        if file is None:
            return
        try:
            meters.dump_snapshot(self.log.meter.api, file)
            self.result = dataclasses.replace(self.result, snapshot=file)
        except (OSError, RuntimeError) as error:
            self._warn(f"The snapshot could not be saved to {file}. {summarise(error)}")

    def _load(self, source: ModelSource) -> tuple[Workload, TrainingStep]:
        device = self.log.meter.torch_device
        self.log.enter("load")
        card = stand_in(self.result.hardware)
        resolved = resolve(source, self.result.job, self.result.recipe, card.backend)
        with keeping_only(strategy_of(resolved.recipe).holding(self.ranks), resolved.outline):
            workload = Workload.build(resolved, card)
        workload = workload.loaded(device, ranks=self.ranks)
        if workload.recipe.expert_parallel:  # Random weights route arbitrarily, and the forecast is the balanced case.
            route_evenly(workload.model)
        self.result = dataclasses.replace(self.result, job=workload.job, recipe=workload.recipe)
        step = workload.training_step(device)
        step.start_unscaled()
        self.log.leave()
        return workload, step

    def _train(self, workload: Workload, step: TrainingStep, min_steps: int) -> None:
        """A GPU's cache may grow for some steps after the requests have begun to repeat, so it runs on until then."""
        log, readings = self.log, self.log.meter.readings
        cache_grew = False
        while log.step < min_steps or (cache_grew and log.step < MAX_STEPS):
            log.step += 1
            earlier = len(readings)
            with self._engine.counting(log.step, self._warn):
                log.enter("forward")
                workload.run_step(step, workload.load_batches(step.device), log.enter)
                log.leave()
            if readings:
                cache_grew = self.ranks.any(_most_reserved_bytes(readings) > _most_reserved_bytes(readings[:earlier]))
        self.result = dataclasses.replace(self.result, step_seconds=log.step_seconds(), xla=self._engine.metrics)
        if cache_grew:
            self._warn(f"Reserved memory still grew in step {log.step}, the last, and may go on.")
        if step.has_skipped_update:
            self._warn("fp16 gradients overflowed and an update was skipped, so the real peak may be higher.")

    def _warn(self, warning: str) -> None:
        self.result = dataclasses.replace(self.result, warnings=(*self.result.warnings, warning))


def _most_reserved_bytes(readings: list[Reading]) -> int:
    return max(reading.peak_reserved_bytes for reading in readings)


def _with_figures(result: Measurement, log: PhaseLog) -> Measurement:
    readings, hardware = log.meter.readings, result.hardware
    if not readings:
        return result
    if hardware.kind == "cpu":  # Building the model is not part of the job: a real one loads its weights.
        loaded_bytes = readings[0].allocated_bytes
        readings[0] = readings[0]._replace(peak_allocated_bytes=loaded_bytes, peak_reserved_bytes=loaded_bytes)
    # A driver keeps no peak. What it held beside the allocator at a mark is added to the allocator's peak before it.
    device_bytes = max(one.peak_reserved_bytes + max(one.driver_bytes - one.reserved_bytes, 0) for one in readings)
    return dataclasses.replace(
        result,
        peak_allocated_bytes=max(reading.peak_allocated_bytes for reading in readings),
        peak_reserved_bytes=_most_reserved_bytes(readings),
        peak_device_bytes=min(device_bytes, hardware.memory_bytes) if hardware.kind == "cuda" else device_bytes,
        phases=log.phases(),
        steps=log.step - (result.failure is not None and log.step > 0),
        allocator_retries=log.meter.retries,
        notes=(*result.notes, *_notes(result)),
    )


def _notes(result: Measurement) -> Iterator[str]:
    yield {
        "cpu": "The CPU has no cache and no driver, so those figures equal the allocated ones. Profiling slows it.",
        "mps": "The driver's figure is this process's. The verdict is against Metal's recommended working set.",
        "xla": "XLA has one figure for memory, whose peak is never reset. On its CPU runtime that is the whole "
        "process's. Forward, backward and the optimizer only record ops, which then run in execution.",
    }.get(result.hardware.kind, "The driver's figure is for the whole GPU, and is read as each phase ends.")
    if result.recipe.grad_accum > MAX_MICRO_STEPS and result.recipe.mesh.pipeline == 1:
        yield f"Each step ran {MAX_MICRO_STEPS} of its micro-batches, since the rest repeat them. Its time is theirs."
    if result.snapshot:
        yield "Recording the snapshot slowed the steps."
