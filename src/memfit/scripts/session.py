"""One run of a script on the simulated card, from its first line to its forecast."""

import dataclasses
import gc
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from memfit.core.errors import DoesNotFitError, InputError, MemfitError, SimulationError
from memfit.core.forecast import Ending, Forecast
from memfit.core.patches import around, on_moved
from memfit.core.plan import FoundJob
from memfit.scripts import failures, ranks, supervisor
from memfit.scripts.command import count_cards
from memfit.scripts.guards import compiled, saving, trackers, uploads
from memfit.scripts.guards import saving as sharded
from memfit.scripts.guards.files import FileGuard, describe_guards
from memfit.scripts.imports import when_imported
from memfit.scripts.launch import PEAK_FILE, Order
from memfit.scripts.launchers import Handover
from memfit.scripts.libraries import adapting
from memfit.scripts.outcome import script_forecast
from memfit.scripts.ranks import World
from memfit.scripts.runner import run_exit_handlers, unexpected
from memfit.scripts.stopping import STOPS, Stopper
from memfit.scripts.watching.watcher import Watcher
from memfit.simulator.cuda_shim import simulate_cuda

Result = Forecast | FoundJob | Order | MemfitError
Answer = Callable[[Result], NoReturn]


class ScriptSession:
    def __init__(self, order: Order, scratch: Path, stopper: Stopper, answer: Answer) -> None:
        self._order, self._stopper, self._answer = order, stopper, answer
        self._guard = FileGuard(scratch, order.caches, order.temporary_folders)
        self._peak_file = scratch / PEAK_FILE
        self._landlock_version = int((scratch / supervisor.LANDLOCK_FILE).read_text())
        self._handover = Handover(order, has_used_card=lambda: bool(self._watcher.simulation.recorder.allocations))
        self._unsimulated: list[SimulationError] = []

    def run(self, script: Callable[[], None]) -> NoReturn:
        on_moved.append(self._leave)
        cards = count_cards(self._order.cards, self._order.command.variables)
        with simulate_cuda(self._order.device, cards or 1) as simulation:
            self._world = World(simulation, self._order.processes)
            self._watcher = Watcher(simulation, self._order.steps, self._order.stretches, self._conclude)
            self._watcher.card.errors_first = self._order.errors_first
            self._install()
            with self._watcher.watching():
                try:
                    self._keep_peak()
                    self._stopper.arm(self._conclude)
                    script()
                except KeyboardInterrupt:
                    self._conclude("interrupted")
                except BaseException as error:
                    self._conclude(None, None if failures.is_clean_exit(error) else error)
                self._conclude(None)

    def _install(self) -> None:
        guard, watcher = self._guard, self._watcher
        guard.install(model_has_run=lambda: watcher.model_has_run)
        compiled.install(guard)
        self._saves = saving.install(guard, watcher.simulation)
        sharded.install_sharded(guard, self._saves, watcher.simulation.host)
        self._world.install()
        ranks.install()
        uploads.install(guard.withhold)
        trackers.install(guard.withhold)
        adapting.install(watcher, guard)
        if self._order.command.is_console_script and self._order.follows_handover:
            self._handover.install(end=lambda: self._conclude(None))
        if self._order.seeks_job:
            when_imported("transformers.trainer")(self._stop_at_training)
        if self._order.plan:
            when_imported("transformers.trainer")(self._train_as_planned)

        @around(SimulationError, "__init__")
        def remember(original: Any, error: SimulationError, *args: Any) -> None:
            original(error, *args)
            self._unsimulated.append(error)  # The script may swallow it, and skip the work that it stood for.

    def _keep_peak(self) -> None:
        """On disk, for the process that answers in this one's place if it has to be killed."""
        peak_bytes = int(self._peak_file.read_text() or 0) if self._peak_file.exists() else 0
        if self._stopper.ending and peak_bytes:
            torch.empty(peak_bytes, dtype=torch.uint8, device="cuda")

        def note(*_: Any) -> None:
            nonlocal peak_bytes
            if (now_bytes := torch.cuda.max_memory_allocated()) > peak_bytes:
                self._peak_file.write_text(str(peak_bytes := now_bytes))

        register_optimizer_step_post_hook(note)

    def _train_as_planned(self, module: Any) -> None:
        @around(module.Trainer, "train")
        def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            from memfit.scripts.plans import put_on_trainer  # Not at the top: it imports transformers.

            assert self._order.plan is not None
            put_on_trainer(trainer, self._order.plan)
            return original(trainer, *args, **kwargs)

    def _stop_at_training(self, module: Any) -> None:
        @around(module.Trainer, "train")
        def read(_: Any, trainer: Any, *__: Any, **___: Any) -> NoReturn:
            from memfit.scripts.trainer_job import read_trainer  # Not at the top: it imports the Trainer.

            try:
                self._leave(read_trainer(trainer))
            except MemfitError as failure:
                self._leave(failure)
            except Exception as failure:
                self._leave(unexpected(failure))

    def _conclude(self, stop: Ending | None, error: BaseException | None = None) -> NoReturn:
        """`stop` is why memfit stops the script. Without one, the script has ended by itself."""
        self._stopper.disarm()
        if asked := self._stopper.ending:  # Whatever the script has done since may be its answer to the signal.
            stop, error = asked, None
        try:
            if error is None and stop in (None, "settled"):
                self._watcher.survive_repeats()
            self._watcher.close()
            if isinstance(error, InputError) and self._order.command.is_console_script:  # From its launcher.
                raise error
            if not asked and (order := self._handover.next_order(failed=error is not None)):
                self._leave(order)
            if error is not None:
                failures.print_traceback(error, self._order.command.secrets)
            _flush_files()
            self._guard.list_written()
            forecast = self._forecast(stop, error)
            if stop is None:
                run_exit_handlers()  # Last, because PyTorch's own unregisters the simulator's kernels.
            self._leave(forecast)
        except MemfitError as failure:
            self._leave(failure)
        except Exception as failure:
            self._leave(unexpected(failure))

    def _forecast(self, stop: Ending | None, error: BaseException | None) -> Forecast:
        watcher = self._watcher
        if self._unsimulated:
            raise failures.unsimulated(self._unsimulated[0], error)
        if isinstance(error, DoesNotFitError) and error.forecast.device == self._order.device:
            return error.forecast  # The script's own `memfit.check` has run what the script would have.
        if error is not None and watcher.fatal_refusal is None and not watcher.pacer.skipping:
            if not (watcher.passes and failures.may_be_refused_write(error)):
                raise failures.explain(error, watcher, self._guard.withheld)
            watcher.simulation.find(failures.after_refused_write(error))
            error = None
        if stop not in STOPS:
            failures.require_use_of_card(watcher, stop)
        ending = stop or ("settled" if watcher.pacer.has_skipped else "finished")
        withheld = tuple(self._guard.withheld)
        guards = describe_guards(self._landlock_version)
        order = dataclasses.replace(self._order, assumptions=(*self._order.assumptions, guards))
        forecast = script_forecast(order, watcher, self._world, ending, error, withheld, self._saves)
        if forecast.verdict != "does-not-fit" and stop not in STOPS:
            self._world.require_group()
        return forecast

    def _leave(self, result: Result) -> NoReturn:
        self._stopper.disarm()
        _flush_files()
        self._answer(result)


def _flush_files() -> None:
    """The process leaves without closing those that the script has open."""
    for stream in gc.get_objects():
        if type(stream) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(Exception):
                stream.flush()
