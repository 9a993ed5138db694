"""`memfit.train`, `memfit.evaluate` and `memfit.merge`. They import torch into the caller's process, when called."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memfit.api import observing
from memfit.api.estimate import forecaster
from memfit.api.measure import fitted_to, read_device, real_device_for, why_unpredicted
from memfit.api.plan import Question
from memfit.api.request import DATA_OPTIONS, JOB_OPTIONS, RECIPE_OPTIONS, Model, Request, check_names, given
from memfit.core.allocator_settings import SETTINGS_VARIABLES
from memfit.core.catalogue import find_device
from memfit.core.device import Device
from memfit.core.errors import DoesNotFitError, InputError, MemfitError, SimulationError, WorkerError
from memfit.core.forecast import Forecast
from memfit.core.hardware import free_ram_bytes, stand_in
from memfit.core.job import LAYOUT_OPTIONS, Job, Recipe
from memfit.core.measurement import Hardware
from memfit.core.options import naming_flag, option_names
from memfit.core.packages import check_packages
from memfit.core.plan import Goal, Plan, can_train
from memfit.core.run import Observer, RunSummary, Schedule, Score
from memfit.core.units import parse_bytes, parse_margin
from memfit.core.xla import XLA, require_xla
from memfit.diagnosis.own_failures import explaining_failures
from memfit.estimation.workers import simulate_in_worker
from memfit.measurement.trials import find_hardware
from memfit.models.sources import ModelSource
from memfit.planning.libraries import PACKAGES
from memfit.process.lazy import lazy_imports
from memfit.process.ranks import RankInfo, run_on_ranks
from memfit.process.worker import NO_GPU, call_simulator, close_simulator
from memfit.reports.estimate import headline
from memfit.reports.flags import recipe_flags

with lazy_imports():
    from memfit.estimation.estimator import warm_up
    from memfit.training.checkpoints.folder import checkpoints_to_resume
    from memfit.training.evaluate import score_models
    from memfit.training.merge import merge_adapters
    from memfit.training.train import Run

File = str | os.PathLike[str]

_SCHEDULE_OPTIONS = option_names(Schedule)
_WAYS_OUT = (
    "Give --global-batch in place of --batch and --grad-accum, and train finds the fastest recipe that fits; "
    "`memfit plan` says what else would help."
)


@dataclasses.dataclass(frozen=True)
class _Budget:
    memory: str | int | None
    margin: str | int | None

    def on(self, device: Device, recipe: Recipe) -> Device:
        """The real device, with the RAM that is free now. A GPU's own figures already count other processes."""
        free_bytes = free_ram_bytes()
        if device.backend != "cpu":
            return find_device(device, self.memory, f"{free_bytes}B", margin=self.margin)
        if self.memory is not None and parse_bytes(self.memory) * recipe.devices <= free_bytes:
            return find_device(device, self.memory, margin=self.margin)
        return find_device(dataclasses.replace(device, memory_bytes=free_bytes), margin=self.margin)


def train(
    model: Model | Plan | None = None,
    data: File | None = None,
    output: File | None = None,
    device: str | None = None,
    *,
    memory: str | int | None = None,
    margin: str | int | None = None,
    global_batch: int | str | None = None,
    quiet: bool = False,
    **options: Any,
) -> RunSummary:
    """Fine-tune a model on a file, and leave it in `output`, where `from_pretrained` loads it.

    `options` are the fields of `Job`, `Recipe`, `Data` and `Schedule`: the command's flags, with underscores.
    A `Plan`, or `plan=` with its path, stands for the model and the job. With `global_batch`, it plans by itself.
    A job whose verdict is `does-not-fit` or `unknown` raises `DoesNotFitError`, and a `tight` one starts.
    Progress goes to stderr unless `quiet`.

        >>> memfit.train("distilgpt2", "notes.txt", "out", steps=100).loss  # doctest: +SKIP
    """
    if data is None or output is None:
        raise InputError(
            "train needs --data and --output, as in: memfit train distilgpt2 --data notes.txt --output out"
        )
    check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS, *DATA_OPTIONS, *_SCHEDULE_OPTIONS, "plan"])
    schedule = Schedule(**given(options, _SCHEDULE_OPTIONS))
    if rank_info := RankInfo.from_launcher():
        options, quiet = options | {"devices": rank_info.devices(options.get("devices"))}, quiet or rank_info.rank > 0
    request = Request.read(model, {"data": data} | {k: v for k, v in options.items() if k not in _SCHEDULE_OPTIONS})
    _refuse_untrained(request.recipe)
    name, memory = real_device_for(request, read_device(device, "train"), memory)
    request = fitted_to(name, request)
    with naming_flag("memory"):  # Only to refuse a mistyped size before any work.
        most_bytes = sys.maxsize if memory is None else parse_bytes(memory)
    with naming_flag("margin"):
        parse_margin(margin or 0, most_bytes)
    budget = _Budget(memory, margin)
    if global_batch is not None:
        request = _planned(request, Goal(global_batch=global_batch), options, name, budget, quiet)  # type: ignore[arg-type]
    recipe = _with_allocator_settings(request.recipe)
    request = request.with_recipe(recipe)
    run = functools.partial(_train_here, request, schedule, _folder(output), name, budget)
    with observing.observer(quiet) as observer:
        for warning in request.warnings:
            observer.note(warning)
        if recipe.parallel and rank_info is None:
            environment = NO_GPU if name == "cpu" else {}
            with _offering_to_resume(_folder(output), schedule.overwrite and not request.job.resume):
                return run_on_ranks(recipe.devices, environment, run, listener=observer)[0]
        return run(rank_info if recipe.parallel else None, observer)


def _refuse_untrained(recipe: Recipe) -> None:
    if not can_train(recipe):
        flag = "--expert-parallel" if recipe.expert_parallel else f"--parallel {recipe.parallel}"
        raise InputError(
            f"memfit predicts {flag}, and train does not run it. Give --parallel fsdp in its place, which shards "
            "every weight, or train in a stack that has it."
        )


@contextlib.contextmanager
def _offering_to_resume(output: Path, is_replacing: bool) -> Iterator[None]:
    replaced = {*output.glob("checkpoint-*"), *output.glob("*/checkpoint-*")} if is_replacing else set()
    try:
        yield
    except WorkerError as error:
        if set(checkpoints_to_resume(output)) - replaced:
            error.args = (f"{error} The checkpoints in {output} are whole. The same command with --resume goes on.",)
        raise


def _train_here(
    request: Request,
    schedule: Schedule,
    output: Path,
    name: str | None,
    budget: _Budget,
    rank_info: RankInfo | None,
    observer: Observer | None = None,
) -> RunSummary:
    """A rank that `train` has started has no observer of its own, and reports to the caller's."""
    is_first = rank_info is None or rank_info.rank == 0
    observer = observer or observing.Relay(is_heard=is_first)
    recipe = dataclasses.replace(request.recipe, no_cudnn_attention=True)
    if name != XLA and is_first:
        threading.Thread(target=_warm_up_simulator, daemon=True).start()

    check_fit = functools.partial(_check_fit, recipe, budget, schedule, observer)
    job = request.source, request.job, recipe, request.data, schedule
    with explaining_failures():
        return Run(*job, output, name, observer, check_fit, rank_info).train()


def evaluate(
    model: Model,
    data: File | None = None,
    device: str | None = None,
    *,
    checkpoints: bool = False,
    quiet: bool = False,
    **options: Any,
) -> list[Score]:
    """Score a model on a file, or with `checkpoints` each checkpoint in a run's folder.

    A run's own settings and held-out data are used, unless others are given.
    """
    check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS, *DATA_OPTIONS])
    options |= {"data": data, "no_cudnn_attention": True}
    groups = given(options, JOB_OPTIONS), given(options, RECIPE_OPTIONS), given(options, DATA_OPTIONS)
    if Recipe(**given(options, list(LAYOUT_OPTIONS))).parallel:
        raise InputError("evaluate runs on one device, whatever trained the model. Leave out --devices and --parallel.")
    if (name := read_device(device, "evaluate")) == XLA:
        require_xla()
    with observing.observer(quiet) as observer:
        return score_models(os.fspath(model), checkpoints, groups, name, observer)


def merge(adapters: File, output: File, *, base: Model | None = None, overwrite: bool = False) -> Path:
    """Fold LoRA adapters into their base model, and save the whole in `output`, which is returned."""
    merge_adapters(Path(adapters).expanduser(), _folder(output), os.fspath(base) if base else None, overwrite)
    return _folder(output)


def _folder(output: File) -> Path:
    if not os.fspath(output).strip():
        raise InputError("--output is empty. Give a folder.")
    return Path(output).expanduser()


def _planned(
    request: Request, goal: Goal, options: dict[str, Any], name: str | None, budget: _Budget, quiet: bool
) -> Request:
    """With the fastest recipe for the device that is here, and for the data's real lengths."""
    if request.plan is not None:
        raise InputError("The plan has a global batch already. Leave out either --plan or --global-batch.")
    hardware = find_hardware(name)
    if hardware.modelled_as is None:
        raise InputError(f"{why_unpredicted(hardware)} So it cannot plan. Give --batch and --grad-accum.")
    inherited = {"alloc_conf": _inherited_settings()} if _inherited_settings() else {}
    pinned = inherited | given(options, RECIPE_OPTIONS)
    pinned |= {"no_cudnn_attention": True} if hardware.modelled_as.prefers_cudnn_attention else {}
    installed = tuple(name for name, package in PACKAGES.items() if package.is_installed and name != "compile")
    goal = dataclasses.replace(goal, libraries=installed or ("none",))
    question = Question.about_request(
        request.sized_by_data(), [budget.on(hardware.modelled_as, request.recipe)], goal, pinned, trains=True
    )
    question.planner.explains = False
    recipe = question.advise(quiet).results[0].recipe  # If even that does not fit, the forecast before the run says so.
    with observing.observer(quiet) as observer:
        observer.note(f"Planned: {recipe_flags(recipe)}")
    return dataclasses.replace(request, source=request.source.without_checkpointing()).with_recipe(recipe)


def _inherited_settings() -> str:
    return next(filter(None, map(os.environ.get, SETTINGS_VARIABLES)), "")


def _with_allocator_settings(recipe: Recipe) -> Recipe:
    """What runs must be what is predicted, and PyTorch reads these settings once."""
    inherited = _inherited_settings()
    if not recipe.alloc_conf:
        return dataclasses.replace(recipe, alloc_conf=inherited)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized() and inherited != recipe.alloc_conf:
        raise InputError("This process has already used the GPU, so alloc_conf comes too late. Set PYTORCH_ALLOC_CONF.")
    os.environ.update({name: recipe.alloc_conf for name in SETTINGS_VARIABLES if name in os.environ})
    os.environ[SETTINGS_VARIABLES[-1]] = recipe.alloc_conf
    return recipe


def _warm_up_simulator() -> None:
    """Its imports take as long as this process's, and can run beside them."""
    with contextlib.suppress(MemfitError):
        call_simulator(warm_up)


def _check_fit(
    recipe: Recipe,
    budget: _Budget,
    schedule: Schedule,
    observer: Observer,
    source: ModelSource,
    job: Job,
    hardware: Hardware,
) -> Forecast | None:
    check_packages(job, recipe, stand_in(hardware), is_real=True)
    if hardware.modelled_as is None:
        observer.note(f"{why_unpredicted(hardware)} So the run starts without a forecast.")
        return None
    observer.progress("Checking that it fits", 0, None)
    try:
        card = budget.on(hardware.modelled_as, recipe)
        forecast = simulate_in_worker(forecaster(recipe), source, job, recipe, card, True)
    except SimulationError as error:
        observer.note(f"The job cannot be simulated, so the run starts without a forecast. {error}")
        return None
    finally:
        close_simulator()  # The run may want its RAM.
    verdict = headline(forecast)
    if not (forecast.is_worth_trying or schedule.try_anyway):
        ways = [_WAYS_OUT] * (forecast.verdict == "does-not-fit")
        raise DoesNotFitError(
            " ".join([verdict.text, *verdict.details, *ways, "--try-anyway starts regardless."]), forecast
        )
    tensors_only = " That counts tensors only; Python and its libraries come on top." * (hardware.kind == "cpu")
    for text in (f"Predicted: {verdict.text}{tensors_only}", *forecast.warnings):
        observer.note(text)
    return forecast
