"""`memfit.plan`, `memfit.plan_script`, `memfit.calibrate` and `memfit.training_arguments`."""

import dataclasses
import functools
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

from memfit.api.measure import read_device
from memfit.api.observing import observer
from memfit.api.request import (
    DATA_OPTIONS,
    JOB_OPTIONS,
    LINK_OPTIONS,
    RECIPE_OPTIONS,
    Devices,
    Model,
    Request,
    Size,
    check_names,
    given,
    read_devices,
)
from memfit.core.calibration import Calibration
from memfit.core.data import Data
from memfit.core.device import Device
from memfit.core.errors import DoesNotFitError, InputError, PlanWarning
from memfit.core.forecast import Forecast
from memfit.core.job import MESH_OPTIONS, Recipe
from memfit.core.options import flag_name, option_names, read_values
from memfit.core.packages import FLASH_ATTN
from memfit.core.plan import Advice, File, FoundJob, Goal, Plan, can_train, load_plan
from memfit.core.trainer_options import arguments_for, trainer_options
from memfit.measurement.trials import worker_environment
from memfit.models.sources import ModelSource
from memfit.planning.knobs import Bounds, Problem
from memfit.planning.planner import Planner
from memfit.process.lazy import lazy_imports
from memfit.process.worker import Worker
from memfit.reports.plan import refusal, untrainable
from memfit.scripts.command import Command, Order
from memfit.scripts.launch import run_script

with lazy_imports():
    from memfit.measurement.calibration import calibrate as measure_rates
    from memfit.scripts.check.simulation import choose_device
    from memfit.scripts.check.trainer import simulate_plan
    from memfit.scripts.trainer_job import read_trainer
    from memfit.tasks.base.task import task_of

_GOAL_OPTIONS = option_names(Goal)
_UNDER_TRAINER = Bounds(may_drop_mask=False, may_step_in_backward=False, may_choose_layout=False)
_WITH_PACKING = Bounds(may_drop_mask=False).without("flash-attn")  # Only a mask keeps a row's examples apart.


def plan(
    model: Model | Any,
    device: Devices = None,
    *,
    memory: Size = None,
    host_memory: Size = None,
    margin: Size = None,
    quiet: bool = False,
    **options: Any,
) -> Plan:
    """Find the fastest recipe that fits, with no GPU and no weights, or raise `DoesNotFitError`.

    If the best is only `tight`, it is returned with a `PlanWarning`.

    `model` is a hub id, a folder, a preset or a `Trainer`, whose job is then read from it. Several devices give the
    plan for the smallest that fits. `options` are the fields of `Goal`, `Job`, `Data` and `Links`; those of
    `Recipe` fix a knob. `plan.advice` holds the runners-up and the trade-offs.

        >>> memfit.plan("gpt2", "t4", seq=1024, global_batch=32).save("plan.json")  # doctest: +SKIP
    """
    links = {name: options.pop(name, None) for name in LINK_OPTIONS}
    trainers = sys.modules.get("transformers.trainer")
    if trainers is None or not isinstance(model, trainers.Trainer):
        cards = read_devices(device, memory, host_memory, links, margin)
        return Question.about_model(model, cards, options).plan(quiet)
    found = read_trainer(model)
    if device is None:
        device = choose_device(model.args.device, None, memory, None)
    cards = read_devices(device, memory, host_memory, links, margin)
    return Question.about_trainer(found, functools.partial(simulate_plan, model), cards, options).plan(quiet)


def plan_script(
    command: str | Sequence[str | os.PathLike[str]],
    device: Devices = None,
    *,
    memory: Size = None,
    host_memory: Size = None,
    margin: Size = None,
    quiet: bool = False,
    **options: Any,
) -> Plan:
    """`plan`, for the `Trainer` that a script makes. The script is stopped as it calls `train`."""
    links = {name: options.pop(name, None) for name in LINK_OPTIONS}
    return Question.about_script(command, read_devices(device, memory, host_memory, links, margin), options).plan(quiet)


def calibrate(device: str | None = None) -> Calibration:
    """Measure this machine's GPU, or its CPU, and store the rates for every later prediction of time on it."""
    name = read_device(device, "calibrate")
    with Worker(worker_environment(on_cpu=name == "cpu")) as worker:
        calibration = worker.call(measure_rates, name)
    calibration.save()
    return calibration


def training_arguments(plan: Plan | File, arguments: Any = None, /, **others: Any) -> Any:
    """The `TrainingArguments` that match a plan, with `others` besides.

    `arguments` is another class to make, such as `SFTConfig`, or an instance whose other settings are kept.
    The model still needs `memfit.apply(model, plan)`.
    """
    plan = load_plan(plan)
    options = trainer_options(plan)
    if "optim" not in options:
        wanted = f"{plan.recipe.optimizer_impl} {plan.job.optimizer} {plan.job.optimizer_arg or ''}".rstrip()
        warnings.warn(f"Trainer has no optim for {wanted}. Give it one, in optimizers=.", PlanWarning, stacklevel=2)
    if arguments is None:
        from transformers import TrainingArguments

        from memfit.scripts.trl_arguments import TrainingArgumentsWithLength

        may_reach_trl = "trl" in sys.modules and plan.job.task and task_of(plan.job).is_causal
        arguments = TrainingArgumentsWithLength if may_reach_trl else TrainingArguments
    arguments = arguments_for(plan, arguments, others)
    # Trainer takes its number of processes from the launcher, and the global batch follows it.
    planned, found = plan.recipe.devices, arguments.world_size
    if planned != found:
        launch = f"torchrun --nproc-per-node {planned}" if planned > 1 else "python"
        raise InputError(
            f"The plan is for {planned} device{'s' * (planned > 1)} and this run has {found}, so its global batch "
            f"would be {plan.global_batch // planned * found}, not {plan.global_batch}. Start the script with "
            f"`{launch}`, or plan again with --devices {found}."
        )
    return arguments


@dataclass(frozen=True)
class Question:
    """A planner that is ready to run, and what its plan keeps of where the job came from."""

    planner: Planner
    config: dict[str, Any] | None = None
    data: Data | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    peculiarity: str | None = None

    @classmethod
    def about_model(cls, model: Model, devices: list[Device], options: dict[str, Any]) -> "Question":
        check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS, *DATA_OPTIONS, *_GOAL_OPTIONS])
        goal = _goal(options)
        if goal.maximize == "seq" and (options.get("seq") or options.get("data")):
            raise InputError("--maximize seq finds the length itself. Leave --seq and --data out.")
        flags = {name: value for name, value in _with_devices(options).items() if name not in _GOAL_OPTIONS}
        return cls.about_request(Request.read(model, flags).sized_by_data(), devices, goal, options)

    @classmethod
    def about_request(
        cls, request: Request, devices: list[Device], goal: Goal, options: dict[str, Any], trains: bool = False
    ) -> "Question":
        """If it `trains`, the layout must be one that `memfit train` runs."""
        pinned, adds_devices = _pinned(_with_devices(options)), options.get("devices") is None
        if not (goal.global_batch or goal.maximize or "batch" in pinned) and "batch" in request.source.options:
            goal = dataclasses.replace(goal, global_batch=request.recipe.global_batch)
        bounds = dataclasses.replace(_WITH_PACKING if request.data.packing else Bounds(), may_only_predict=not trains)
        problem = Problem(request.source.without_checkpointing(), request.job, devices[0], pinned, bounds)
        planner = Planner(problem, devices, goal, adds_devices=adds_devices)
        return cls(planner, data=request.data, notes=request.notes)

    @classmethod
    def about_trainer(
        cls, found: FoundJob, simulate: Callable[[Plan], Forecast], devices: list[Device], options: dict[str, Any]
    ) -> "Question":
        check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS, *_GOAL_OPTIONS])
        if missing := [flag_name(name) for name in found.unmeasured if not options.get(name)]:
            raise InputError(
                f"{' '.join(found.warnings)} So no plan could promise to fit. Give {' and '.join(missing)} (in Python, "
                "the keyword), the most that the data can have; or truncate its rows to max_length, or load it whole."
            )
        goal = _goal(options)
        if goal.global_batch is None and goal.maximize != "batch":
            goal = dataclasses.replace(goal, global_batch=found.global_batch)
        job = dataclasses.replace(found.on(_pinned(options).get("devices", 1)), **given(options, JOB_OPTIONS))
        kept, warnings = dict(found.libraries), found.warnings
        if "attention" in kept and (reason := next(filter(None, (FLASH_ATTN.obstacle(job, d) for d in devices)), None)):
            del kept["attention"]
            warnings += (f"The plan uses PyTorch's own attention kernels in place of flash-attn's, since {reason}.",)
        bounds = _UNDER_TRAINER.without("flash-attn") if job.padding == "none" else _UNDER_TRAINER  # It may pack rows.
        if found.peculiarity:  # Its own code may read the logits, or be the forward that Liger would replace.
            bounds = bounds.without("liger", "cce")
        problem = Problem(ModelSource(found.config), job, devices[0], kept | _pinned(options), bounds)
        if found.peculiarity is None:
            is_shared = problem.pinned.get("devices", 1) > 1 and not options.get("global_batch") and goal.global_batch
            shared = f"The devices share the trainer's batch of {found.global_batch}. --global-batch sets another."
            notes = (shared,) if is_shared else ()
        elif job != found.job or goal.allow or goal.maximize == "seq" or Recipe(**problem.pinned).parallel:
            raise InputError(
                f"{found.peculiarity}, so a plan must be confirmed on that trainer as it stands, which rules out job "
                "flags, --devices, --allow and --maximize seq. Make the change in the trainer, and plan again."
            )
        else:
            on_trainer = functools.partial(_on_the_trainer, simulate, found.peculiarity)
            problem = dataclasses.replace(problem, simulate_trainer=on_trainer)
            notes = (f"{found.peculiarity}, so the plan was tried on a simulation of that trainer.",)
        return cls(Planner(problem, devices, goal), found.config, None, notes, warnings, found.peculiarity)

    @classmethod
    def about_script(
        cls, command: Any, devices: list[Device], options: dict[str, Any], stdout: IO[Any] | int | None = None
    ) -> "Question":
        _goal(options)  # Only to refuse a mistake before the script starts.
        if devices[0].backend == "cpu":
            raise InputError("--device: a script runs on a simulated GPU. Give a GPU from `memfit devices`.")
        found = run_script(Order(Command.read(command), devices[0], grows=True, seeks_job=True), stdout)
        if not isinstance(found, FoundJob):
            raise InputError(
                "The script never called a transformers Trainer's `train`, so its job cannot be read. Give the model "
                "and its job as flags instead: memfit plan MODEL --seq N --global-batch N."
            )

        def simulate(plan: Plan) -> Forecast:
            order = Order(Command.read(command), plan.devices[0], grows=True, plan=plan)
            return run_script(order, subprocess.DEVNULL, subprocess.DEVNULL)  # Its output has been shown once.

        return cls.about_trainer(found, simulate, devices, options)

    def advise(self, quiet: bool) -> Advice:
        with observer(quiet) as display:
            self.planner.report_to(lambda activity: display.progress(activity, 0, None))
            advice = self.planner.advise()
        return dataclasses.replace(advice, notes=(*self.notes, *advice.notes), warnings=self.warnings)

    def fitting_layouts(self, count: int, quiet: bool) -> list[Forecast]:
        with observer(quiet) as display:
            self.planner.report_to(lambda activity: display.progress(activity, 0, None))
            return self.planner.fitting_layouts(count)

    def plan(self, quiet: bool) -> Plan:
        advice = self.advise(quiet)
        best = advice.results[0]
        if not best.is_worth_trying:
            raise DoesNotFitError(refusal(advice), best)
        with observer(quiet) as display:
            needs = (f"The plan needs {each.name} where it runs: {each.install}" for each in advice.packages)
            caveats = [] if can_train(best.recipe) else [untrainable(best.recipe)]
            for text in (*needs, *caveats, *advice.notes, *best.warnings):
                display.note(f"memfit: {text}")
        for text in (*advice.warnings, *([] if best.fits else [refusal(advice)])):
            warnings.warn(text, PlanWarning, stacklevel=3)
        return self.plan_of(advice)

    def plan_of(self, advice: Advice) -> Plan:
        return dataclasses.replace(Plan.of(advice, self.config, self.data), peculiarity=self.peculiarity)


def _on_the_trainer(simulate: Callable[[Plan], Forecast], peculiarity: str, by_flags: Forecast) -> Forecast:
    """The trainer's memory. A script's forecast knows little of its job, so the rest comes from the flags'."""
    seen = simulate(dataclasses.replace(Plan.of(Advice(Goal(), (by_flags,))), peculiarity=peculiarity))
    kept = {name: getattr(by_flags, name) for name in ("job", "recipe", "device", "model", "step_seconds", "script")}
    return dataclasses.replace(seen, **kept)


def _goal(options: dict[str, Any]) -> Goal:
    rules_out: dict[str, Any] = {"libraries": "none"} if options.get("libraries") in (False, (), []) else {}
    return Goal(**given(options, _GOAL_OPTIONS) | rules_out)


def _with_devices(options: dict[str, Any]) -> dict[str, Any]:
    """Without `--devices`, the search starts from the fewest that make the mesh which was asked for."""
    least = math.prod(read_values(Recipe, given(options, list(MESH_OPTIONS))).values())
    return options | {"devices": least} if least > 1 and options.get("devices") is None else options


def _pinned(options: dict[str, Any]) -> dict[str, Any]:
    """As `Recipe` reads them. In Python, False or () rules a saver out."""
    typed = {name: options[name] for name in RECIPE_OPTIONS if options.get(name) is not None}
    recipe = Recipe(**typed)
    return {name: getattr(recipe, name) for name in typed}
