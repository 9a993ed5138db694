"""Forecast a job given by flags: run memfit's own training step on the simulated GPU, under the tracker."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from transformers.initialization import no_init_weights
from transformers.integrations import sdpa_attention

from memfit.core.device import Device
from memfit.core.errors import InputError, SimulationError, summarise
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.messages import Sent
from memfit.core.patches import is_at_least, replacing
from memfit.core.trace import Phase
from memfit.estimation import deep_compile, findings, host
from memfit.estimation.forecast import SimulatedRun, make_forecast
from memfit.estimation.repeats import Irregular
from memfit.estimation.roles import worst_of
from memfit.estimation.routing import with_imbalance
from memfit.estimation.tracker import Tracker
from memfit.models.sources import ModelSource
from memfit.parallel.ranks import ALONE, Ranks
from memfit.parallel.zero import stage_of
from memfit.process.ranks import threads_per_rank
from memfit.savers import liger
from memfit.simulator.collectives import among_ranks
from memfit.simulator.compiler.compile_cpu import compiling_for_cpu
from memfit.simulator.cuda_shim import has_shim, simulate_job_on_shim
from memfit.simulator.device import label, move_to_device, simulate, unrecorded
from memfit.simulator.state import Simulation
from memfit.tasks.base.resolve import resolve
from memfit.training import zero
from memfit.training.workload import Workload

_MAX_STEPS = 5
_ALL_CPU_RANKS = 4  # So few can also be run for real on one machine, and compared one by one.


class Role(NamedTuple):
    """The part that a simulation plays among the job's ranks."""

    rank: int = 0
    heard: Sent | None = None
    """What the first rank sent."""
    skew: float = 0.0
    """Of the routing to experts: at 1, every token chooses those of the first rank."""


_FIRST = Role()


def warm_up() -> None:
    """Calling it makes a worker import this module."""


def forecast_job(source: ModelSource, job: Job, recipe: Recipe, device: Device, any_padding: bool = False) -> Forecast:
    """Real data makes batches with padding and without. With `any_padding`, the worse of the two is the forecast."""
    run = simulate_job(source, job, recipe, device)
    forecast = forecast_ranks(source, job, recipe, device, run)
    if not (run.mask_may_help and (forecast.is_worth_trying or any_padding)):
        return forecast
    job = dataclasses.replace(job, padding="none")
    unpadded = forecast_ranks(source, job, recipe, device, simulate_job(source, job, recipe, device))
    if any_padding:
        return findings.worse_padding(forecast, unpadded)
    return dataclasses.replace(forecast, warnings=(*forecast.warnings, *findings.unpadded_warnings(forecast, unpadded)))


def forecast_ranks(source: ModelSource, job: Job, recipe: Recipe, device: Device, first: SimulatedRun) -> Forecast:
    """That of the worst, among the first rank and those that its run has named."""
    roles = first.differing_ranks
    if roles and device.backend == "cpu" and recipe.devices <= _ALL_CPU_RANKS:
        roles = dict.fromkeys(range(1, recipe.devices), "ranks differ") | roles
    simulate = functools.partial(simulate_job, source, job, recipe, device)
    forecasts, failures = {0: make_forecast(first)}, {}
    for rank in sorted(roles.keys() - {0}):
        try:
            forecasts[rank] = make_forecast(simulate(role=Role(rank, first.sent)))
        except (InputError, SimulationError) as error:
            failures[rank] = str(error)
    return with_imbalance(worst_of(forecasts, roles, failures), lambda: make_forecast(simulate(role=Role(skew=1.0))))


def simulate_job(
    source: ModelSource,
    job: Job,
    recipe: Recipe,
    device: Device,
    ranks: Ranks = ALONE,
    micro_batches: int | None = None,
    compiles_whole: bool = False,
    role: Role = _FIRST,
) -> SimulatedRun:
    """Take steps until memory has settled, and evaluate. `micro_batches` limits how many of them each step runs."""
    loading = functools.partial(simulating, source, job, recipe, device.in_layout(recipe), ranks=ranks, role=role)
    for depths in deep_compile.DEPTHS if recipe.compile and not compiles_whole else ():
        with suppress(Irregular), loading() as run:
            deep_compile.extend(run.workload.base_model, run.workload.recipe, depths)
            return _settle(run, recipe, device, micro_batches)
    with loading() as run:
        return _settle(run, recipe, device, micro_batches)


def _settle(run: "SimulatedJob", recipe: Recipe, device: Device, micro_batches: int | None) -> SimulatedRun:
    tracker, kernels = run.tracker, run.simulation.attention_kernels
    device = device.in_layout(recipe, run.workload.wrapper.communicators)
    workload = dataclasses.replace(run.workload, card=device)
    while len(tracker.steps) < _MAX_STEPS and not tracker.has_settled():
        run.train(micro_batches)
    kept_outputs = []
    if workload.job.eval_batch:
        kept_outputs = run.evaluate()
        run.train(micro_batches)  # Training goes on in the cache that evaluation leaves.
        if stage_of(recipe) == 3 and not tracker.has_settled():  # It gathers again what evaluation released.
            run.train(micro_batches)
    if device.backend != "cpu":
        host.note_trainers_needs(tracker, workload, run.step.optimizer, kept_outputs)
    trace = run.recorder.trace()
    result = tracker.result(
        trace,
        workload.job,
        workload.recipe,
        device,
        local_ranks=device.local_ranks(workload.recipe),
        assumptions=findings.job_assumptions(workload),
        warnings=findings.job_warnings(workload, kernels),
        findings=findings.job_findings(workload, trace),
    )
    return dataclasses.replace(
        result,
        micro_batches_left_out=workload.recipe.grad_accum - 1 - trace.sections[-1].micro_batch,
        mask_may_help=findings.mask_may_help(workload, kernels) and not deep_compile.always_makes_mask(),
        phase_starts=run.phase_starts,
        differing_ranks=run.simulation.differing_ranks,
        sent=run.simulation.messages.own,
    )


class SimulatedJob:
    """A job that is loaded on the simulated device, and takes steps on request."""

    def __init__(self, tracker: Tracker, workload: Workload) -> None:
        self.tracker, self.workload = tracker, workload
        self.simulation, self.recorder, self.names = tracker.simulation, tracker.recorder, tracker.labels.names
        self.step = workload.training_step(self.simulation.torch_device)
        self.phase_starts: dict[int, list[int]] = {}
        tracker.labels.add_model(workload.base_model)

    def train(self, micro_batches: int | None = None) -> None:
        self.tracker.begin_step()
        self._take_step(micro_batches)
        self.tracker.labels.label_optimizer(self.step.optimizer)
        self.tracker.end_step()

    def evaluate(self) -> list[torch.Tensor]:
        """Returns the shapes of what evaluation keeps, as meta tensors."""
        self._enter("evaluation")
        kept_outputs = self.workload.evaluate(self.step.device)
        gc.collect()
        return kept_outputs

    def _take_step(self, micro_batches: int | None) -> None:
        """The batches are released as it returns, within the step."""
        batches = self.workload.load_batches(self.step.device)
        for batch in batches:
            for tensor in batch.values():
                label(tensor, "activations", "(batch)")
        self.workload.run_step(self.step, batches[:micro_batches], self._enter)

    def _enter(self, phase: Phase) -> None:
        starts = self.phase_starts.setdefault(self.recorder.sites.step, [])
        starts.append(self.recorder.position)
        # A pipeline's rank may take two turns of one phase in a row, and each is a section.
        self.tracker.enter(phase, f"turn {len(starts)}" if self.workload.recipe.partition else "")


@contextmanager
def simulating(
    source: ModelSource,
    job: Job,
    recipe: Recipe,
    device: Device,
    edit: Callable[[Any], None] | None = None,
    ranks: Ranks = ALONE,
    role: Role = _FIRST,
) -> Iterator[SimulatedJob]:
    """`edit` may change the model before its savers and adapters go on."""
    resolved = resolve(source, job, recipe, device.backend)
    simulator = simulate_job_on_shim if has_shim() else simulate
    compiler = compiling_for_cpu if recipe.compile and device.backend == "cpu" else nullcontext
    with simulator(device) as simulation, _as_rank(recipe, role.rank), _hiding_this_machine(device), compiler():
        simulation.messages.earlier, simulation.routing.skew = role.heard or {}, role.skew
        tracker = Tracker(simulation, has_equal_steps=True)
        with tracker.tracking(), ExitStack() as cleanup:
            cleanup.enter_context(zero.isolated(recipe, simulation.torch_device))
            with unrecorded(), no_init_weights():
                workload = Workload.build(resolved, device, edit=edit)
            cleanup.callback(liger.remove, workload.base_model)  # Or the next job would run on what it patched.
            simulation.offloads_shards = host.offloads_shards(recipe, device)
            cleanup.enter_context(host.simulating_offload(simulation))
            run = SimulatedJob(tracker, workload.loaded(simulation.torch_device, move_to_device, ranks))
            with _blaming_guesses(simulation):
                if workload.job.resume and not simulation.offloads_shards:
                    host.load_optimizer_state(simulation, run.step)
                yield run


@contextmanager
def _blaming_guesses(simulation: Simulation) -> Iterator[None]:
    """When a model fails after it was given a guessed value, the guess may be to blame and not the user."""
    try:
        yield
    except InputError as error:
        if error.__cause__ is None or simulation.last_guess is None:
            raise
        message = f"The model failed after a guess. {simulation.last_guess} Then: {summarise(error.__cause__)}"
        raise SimulationError(message) from error


@contextmanager
def _as_rank(recipe: Recipe, rank: int) -> Iterator[None]:
    if recipe.parallel is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(threads_per_rank(recipe.devices))  # A CPU's kernels keep scratch space for each.
    try:
        with among_ranks(recipe.devices, rank):
            yield
    finally:
        torch.set_num_threads(threads)


def _hiding_this_machine(device: Device) -> AbstractContextManager[object]:
    """transformers groups attention heads differently on a machine that has Apple's or Intel's GPU, as laptops do."""
    if device.backend == "cpu":
        return nullcontext()
    mps = {"_is_torch_mps_available": False} if is_at_least("transformers", 5, 18) else {}
    return replacing(sdpa_attention, _is_torch_xpu_available=False, **mps)
