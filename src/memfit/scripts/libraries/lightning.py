"""Lightning and Fabric: no loggers, and a way to skip ahead to validation. Their checkpoints meet the file guard."""

import importlib
import math
import os
from typing import Any

import torch

from memfit.core.errors import SimulationError
from memfit.core.patches import answering, around, refusing, replace, require
from memfit.scripts.libraries import Script
from memfit.simulator.imports import patch, when_imported

_TRAINERS, _FABRICS = ("lightning.pytorch", "pytorch_lightning"), ("lightning.fabric", "lightning_fabric")
_NO_SPAWN = 'memfit cannot follow a strategy that spawns or forks. Use strategy="ddp", which needs the same memory.'


def install(script: Script) -> None:
    when_imported(*_TRAINERS)(lambda package: _adapt(package, script))
    patch(*(f"{each}.plugins.environments.lightning:find_free_network_port" for each in _FABRICS))(answering(29500))

    @when_imported(*(f"{package}.strategies.launchers" for package in (*_TRAINERS, *_FABRICS)))
    def start_no_ranks(module: Any) -> None:
        replace(module._SubprocessScriptLauncher, _call_children_scripts=_be_first)
        replace(module._MultiProcessingLauncher, launch=refusing(_NO_SPAWN))

    @when_imported(*_FABRICS)
    def adapt_fabric(package: Any) -> None:
        @around(package.Fabric, "__init__")
        def make(original: Any, fabric: Any, **options: Any) -> None:
            _refuse_unsupported(options)
            if options.get("loggers"):
                options["loggers"] = _silent_logger(_TRAINERS[_FABRICS.index(package.__name__)], script)
            original(fabric, **options)


def _adapt(package: Any, script: Script) -> None:
    pacer, simulation = script.watcher.pacer, script.simulation

    class Pacing(package.Callback):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, module: Any) -> None:
            pacer.begin_stage()
            pacer.framework_skips = pacer.has_more_to_show = True  # A hook may use the GPU as an epoch ends.
            pacer.expects_evaluation |= bool(trainer.enable_validation)
            if math.isfinite(planned := trainer.estimated_stepping_batches) and planned > 0:
                pacer.planned_steps = len(pacer.steps) + int(planned) - trainer.global_step

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            if pacer.skips_to_end:  # Lightning validates before it stops.
                require(trainer, "should_stop", "check_val_every_n_epoch")
                require(trainer.fit_loop, "min_epochs")
                require(trainer.fit_loop.epoch_loop, "min_steps")
                pacer.has_skipped = trainer.should_stop = True
                trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None
                trainer.check_val_every_n_epoch = 1

        def on_train_end(self, *_: Any) -> None:
            pacer.framework_skips = False

    @around(package.Trainer, "__init__")
    def make(original: Any, trainer: Any, **options: Any) -> None:
        _refuse_unsupported(options)
        if options.get("logger") is not False and not options.get("barebones"):
            options["logger"] = _silent_logger(package.__name__, script)
        original(trainer, **options)
        trainer.callbacks.append(Pacing())

    @around(package.strategies.Strategy, "training_step", "validation_step", "test_step", "predict_step")
    def step(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        with script.watcher.whole_pass(strategy.lightning_module, args[:1]):
            return original(strategy, *args, **kwargs)

    @around(package.strategies.Strategy, "teardown")
    def move_to_host(original: Any, strategy: Any) -> None:
        """Nothing branches on the weights and the state that it copies, so the report need not list those reads."""
        assumptions, last_guess = dict(simulation.assumptions), simulation.last_guess
        original(strategy)
        simulation.assumptions, simulation.last_guess = assumptions, last_guess

    @around(package.callbacks.BatchSizeFinder, "scale_batch_size")
    def find_batch_size(original: Any, *args: Any, **kwargs: Any) -> None:
        pacer.is_tuning = True
        try:
            original(*args, **kwargs)
        finally:
            pacer.is_tuning = pacer.evaluated = False  # Its trials validate at other sizes.


def _refuse_unsupported(options: dict[str, Any]) -> None:
    devices = options.get("devices", 1)
    cards = int(devices) if str(devices).isdigit() else len(str(devices).strip("[](),").split(","))
    if cards > torch.cuda.device_count():
        raise SimulationError(f"The script asks Lightning for devices={devices!r}. Add --devices {cards}, before `--`.")


def _be_first(launcher: Any) -> None:
    """What Lightning tells its own process, as it starts the others."""
    os.environ.update(LOCAL_RANK="0", NODE_RANK="0", WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes))


def _silent_logger(package: str, script: Script) -> Any:
    """Scripts put files of their own in a logger's folder, so it has one."""
    script.guard.note_skipped("Lightning's loggers")
    dummy = importlib.import_module(f"{package}.loggers.logger").DummyLogger
    folder = str(script.guard.scratch_folder("lightning_logs"))
    fields = {"log_dir": folder, "root_dir": folder, "save_dir": folder, "name": "lightning_logs", "version": 0}
    return type(dummy.__name__, (dummy,), fields | {"__reduce__": lambda _: (dummy, ())})()
