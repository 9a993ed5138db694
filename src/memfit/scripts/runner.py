"""The script's process: put the simulated GPU, the guards and the adapters in place, run the script, and answer."""

import atexit
import gc
import io
import os
import runpy
import sys
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from memfit.core.errors import DoesNotFitError, InputError, MemfitError, SimulationError
from memfit.core.forecast import Ending, Forecast
from memfit.core.patches import around, on_moved
from memfit.process.lazy import lazy_imports
from memfit.process.supervised import STOPS, Stopper
from memfit.process.supervisor import LANDLOCK_VARIABLE
from memfit.process.worker import be_killed_first, exit_with, explained, tell_caller
from memfit.scripts import failures, libraries
from memfit.scripts.command import ACCELERATE, Command, Order, RankResult
from memfit.scripts.guards import compiled
from memfit.scripts.guards.files import FileGuard, describe_guards
from memfit.scripts.guards.saving import Saves
from memfit.scripts.launchers import Handover, first_rank
from memfit.scripts.outcome import script_forecast
from memfit.scripts.ranks import World
from memfit.scripts.watching.source import compile_script
from memfit.scripts.watching.watcher import Watcher
from memfit.simulator.cuda_shim import simulate_cuda
from memfit.simulator.imports import patch
from memfit.simulator.state import Simulation

with lazy_imports():  # These import transformers.
    from memfit.scripts.plans import apply_to_trainer
    from memfit.scripts.trainer_job import read_trainer


def run(order: Order, scratch: Path, caches: dict[str, str]) -> NoReturn:
    """It answers with a RankResult, a FoundJob, an error, or the Order for another process."""
    be_killed_first()
    stopper = Stopper(order.stop)
    if order.command.has_launcher:
        launcher, order = order.command, first_rank(order)
        if launcher.target == ACCELERATE:
            exit_with(order)
        os.environ.update(order.command.variables.items() - launcher.variables.items())
    guard = FileGuard(scratch, caches, order.temporary_folders)
    with simulate_cuda(order.device, order.visible_cards() or 1) as simulation:
        _Run(order, simulation, guard, stopper).run()


class _Run:
    def __init__(self, order: Order, simulation: Simulation, guard: FileGuard, stopper: Stopper) -> None:
        self._order, self._guard, self._stopper = order, guard, stopper
        self._landlock_version = int(os.environ.pop(LANDLOCK_VARIABLE))
        self._world = World(simulation, order.processes)
        simulation.rank, simulation.messages.earlier, simulation.routing.skew = order.rank, order.heard, order.skew
        self._watcher = Watcher(simulation, order.steps, order.grows, self._conclude)
        self._watcher.card.errors_first = order.errors_first
        self._saves = Saves(guard, simulation)
        self._handover = Handover(order, has_used_card=lambda: bool(simulation.recorder.allocations))
        self._unsimulated: list[SimulationError] = []

    def run(self) -> NoReturn:
        on_moved.append(lambda error: self._answer(lambda: error))
        self._install()
        with self._watcher.watching():
            try:
                self._report_peaks()
                self._stopper.arm(self._conclude)
                _execute(self._order.command)
            except KeyboardInterrupt:
                self._conclude("interrupted")
            except BaseException as error:
                self._conclude(None, None if isinstance(error, SystemExit) and not error.code else error)
            self._conclude(None)

    def _install(self) -> None:
        order, guard, watcher = self._order, self._guard, self._watcher
        guard.install(model_has_run=lambda: watcher.model_has_run)
        compiled.install(guard)
        self._saves.install()
        self._world.install()
        libraries.install(libraries.Script(watcher.simulation, watcher, guard, self._saves))
        if order.command.is_console_script and order.follows_handover:
            self._handover.install(end=lambda: self._conclude(None))
        if order.seeks_job or order.plan:
            patch("transformers.trainer:Trainer.train")(self._train)

        @around(SimulationError, "__init__")
        def remember(original: Any, error: SimulationError, *args: Any) -> None:
            original(error, *args)
            self._unsimulated.append(error)  # The script may swallow it, and skip the work that it stood for.

    def _train(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._order.plan is None:
            self._answer(lambda: read_trainer(trainer))
        apply_to_trainer(trainer, self._order.plan)
        return original(trainer, *args, **kwargs)

    def _report_peaks(self) -> None:
        """For the process that answers in this one's place if it has to be killed."""
        if peak_bytes := self._order.known_peak_bytes:
            torch.empty(peak_bytes, dtype=torch.uint8, device="cuda")

        def report(*_: Any) -> None:
            nonlocal peak_bytes
            if (now_bytes := self._watcher.card.highest_bytes) > peak_bytes:
                tell_caller("note_peak", peak_bytes := now_bytes)

        register_optimizer_step_post_hook(report)

    def _conclude(self, stop: Ending | None, error: BaseException | None = None) -> NoReturn:
        """`stop` is why memfit stops the script. Without one, the script has ended by itself."""
        self._answer(lambda: self._result(stop, error))

    def _answer(self, make_result: Callable[[], object]) -> NoReturn:
        self._stopper.disarm()
        try:
            result = make_result()
            _flush_files()
            exit_with(result)
        except Exception as failure:
            exit_with(failure if isinstance(failure, MemfitError) else explained(failure))

    def _result(self, stop: Ending | None, error: BaseException | None) -> RankResult | Order:
        if asked := self._stopper.reason:  # Whatever the script has done since may be its answer to the signal.
            stop, error = asked, None
        if error is None and stop in (None, "settled"):
            self._watcher.survive_repeats()
        self._watcher.close()
        if isinstance(error, InputError) and self._order.command.is_console_script:  # From its launcher.
            raise error
        if not asked and (order := self._handover.next_order(failed=error is not None)):
            return order
        if error is not None:
            failures.print_traceback(error, self._order.command.secrets)
        _flush_files()
        self._guard.list_written()
        forecast, simulation = self._forecast(stop, error), self._watcher.simulation
        if stop is None:
            atexit._run_exitfuncs()  # Last, because PyTorch's own unregisters the simulator's kernels.
        return RankResult(forecast, self._world.others(self._order), simulation.messages.own)

    def _forecast(self, stop: Ending | None, error: BaseException | None) -> Forecast:
        watcher, skipped = self._watcher, tuple(self._guard.skipped)
        if self._unsimulated:
            caught = "" if error is not None else " The script caught that error, so a forecast would leave work out."
            raise SimulationError(f"{self._unsimulated[0]}{caught}")
        if isinstance(error, DoesNotFitError) and error.forecast.device == self._order.device:
            return error.forecast  # The script's own `memfit.check` has run what the script would have.
        if error is not None and watcher.fatal_oom is None and not watcher.pacer.skipping:
            if not (watcher.passes and failures.may_be_refused_write(error)):
                raise failures.explain(error, watcher, has_skipped_writes=bool(skipped))
            watcher.simulation.find(failures.after_refused_write(error))
            error = None
        if stop not in STOPS:
            failures.require_use_of_card(watcher, stop)
        ending = stop or ("settled" if watcher.pacer.has_skipped else "finished")
        order = self._order.assuming(describe_guards(self._landlock_version))
        forecast = script_forecast(order, watcher, self._world, ending, error, skipped, self._saves)
        if forecast.verdict != "does-not-fit" and stop not in STOPS:
            self._world.require_group()
        return forecast


def _execute(command: Command) -> None:
    """As the interpreter would, to the end of its threads."""
    sys.argv = ["-c" if command.kind == "code" else command.target, *command.arguments]
    if not sys.flags.safe_path:
        sys.path.insert(0, str(Path(command.target).resolve().parent if command.kind == "file" else Path.cwd()))
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")  # Held, so its files stay open until the end.
    if command.kind == "module":
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
    elif command.kind == "code":
        exec(compile_script(command.target, "<string>"), vars(main_module))
    elif Path(command.target).is_dir():
        runpy.run_path(command.target, run_name="__main__")
    else:
        main_module.__file__ = str(Path(command.target).absolute())
        exec(compile_script(Path(command.target).read_bytes(), main_module.__file__), vars(main_module))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread() and "Executor" not in thread.name:
            thread.join()


def _flush_files() -> None:
    """The process exits without closing those that the script has open."""
    for stream in gc.get_objects():
        if type(stream) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(Exception):
                stream.flush()
