"""Train to the end of the schedule: step, log, evaluate and save."""

import dataclasses
import math
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from memfit.core.errors import MemfitError
from memfit.core.run import Observer, Schedule, StepReport
from memfit.data.preparing import Corpus
from memfit.parallel.ranks import Ranks
from memfit.training.checkpoints.files import write_checkpoint
from memfit.training.checkpoints.folder import OutputFolder, checkpoints_in
from memfit.training.checkpoints.record import Record
from memfit.training.devices import keeping_freed_memory
from memfit.training.logs import MetricsLog
from memfit.training.scoring import evaluate
from memfit.training.stepper import StepOutOfMemory, Stepper

_RECENT_STEPS = 20


@dataclass
class StopRequest:
    signal_name: str | None = None

    def agreed(self, ranks: Ranks) -> str | None:
        """A signal to any rank stops them all at the same place."""
        name = self.signal_name
        return next(filter(None, ranks.gather(name))) if ranks.any(name is not None) else None


@contextmanager
def deferring_signals(note: Callable[[str], None]) -> Iterator[StopRequest]:
    """SIGTERM, Ctrl-C and a closed terminal end a run between two steps, so that it can save first.

    A second Ctrl-C stops at once. Only the main thread can take signals.
    """
    request = StopRequest()

    def defer(number: int, _: object) -> None:
        if request.signal_name == "SIGINT" and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_name = signal.Signals(number).name
        if number == signal.SIGINT:  # A step can be long, and silence invites the second Ctrl-C.
            with suppress(RuntimeError):  # The signal came in the middle of another write.
                note("Stopping after this step, to save a checkpoint. Ctrl-C again stops at once, without it.")

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup has it ignored.
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, defer) for number in numbers if is_main}
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class _Stopped(Exception):
    """A signal came during an evaluation."""


class Loop:
    def __init__(
        self,
        stepper: Stepper,
        corpus: Corpus,
        schedule: Schedule,
        folder: OutputFolder,
        record: Record,
        observer: Observer,
    ) -> None:
        """`record` says where the run stands, and is kept up to date."""
        self.record = record
        self.recent: deque[StepReport] = deque(maxlen=_RECENT_STEPS)
        self.peak_memory_bytes = 0
        self._stepper, self._corpus, self._schedule = stepper, corpus, schedule
        self._folder, self._observer = folder, observer
        self._saved_step, self._ranks = record.step, stepper.ranks
        self._log_has_failed = self._wants_save = False

    def run(self, log: MetricsLog | None) -> str | None:
        """Returns the signal that stopped it, if any. Only the first rank has a log."""
        self._log = log
        with deferring_signals(self._observer.note) as stop, keeping_freed_memory(self._stepper.step.device):
            if self._is_evaluation_due():  # Before the first step, or a signal had cut it short.
                self._evaluate(stop)
            while self.record.step < self._stepper.total_steps and not stop.agreed(self._ranks):
                self._take_step()
                is_best = self._is_evaluation_due() and self._evaluate(stop)
                if self._ranks.any(self._wants_save) or is_best or self.record.step % self._schedule.save_every == 0:
                    self._save()
            self._save()
            if self.record.step:
                self._ranks.on_first(lambda: self._folder.publish(checkpoints_in(self._folder.path)[-1]))
            return stop.agreed(self._ranks)

    def _take_step(self) -> None:
        try:
            report = self._stepper.take(self.record.step)
        except StepOutOfMemory as failure:
            if failure.spared_weights:
                self._rescue()
            raise self._failure(failure.problem, " or ".join(failure.in_recipe), failure.in_job) from None
        if not math.isfinite(report.loss):
            raise self._divergence(f"The loss is {report.loss} at step {report.step:,}, so the run has stopped.")
        self.record = dataclasses.replace(self.record, step=report.step)
        self.recent.append(report)
        self.peak_memory_bytes = max(self.peak_memory_bytes, report.memory_bytes)
        self._write(
            report.step, {name: value for name, value in vars(report).items() if name not in ("step", "counts_images")}
        )
        self._observer.step(report, self._stepper.total_steps)

    def _is_evaluation_due(self) -> bool:
        step, schedule = self.record.step, self._schedule
        if self._corpus.evaluation is None or any(score["step"] == step for score in self.record.scores):
            return False
        if step == 0:
            return schedule.eval_first
        return (
            step % (schedule.eval_every or self._stepper.order.steps_per_epoch) == 0
            or step == self._stepper.total_steps
        )

    def _evaluate(self, stop: StopRequest) -> bool:
        """Whether this is the best score yet."""

        def progress(activity: str, done: int, total: int | None) -> None:
            if stop.agreed(self._ranks):
                raise _Stopped
            self._observer.progress(activity, done, total)

        step, record = self._stepper.step, self.record
        step.drain()
        try:
            metrics = evaluate(step.model, self._corpus, step.recipe, step.device, progress, step.wrapper, self._ranks)
        except _Stopped:
            return False
        except Exception:
            self._rescue()
            raise
        earlier = [score["metrics"]["loss"] for score in record.scores if score["step"]]
        self.record = dataclasses.replace(record, scores=[*record.scores, {"step": record.step, "metrics": metrics}])
        self._write(record.step, {f"eval_{name}": value for name, value in metrics.items()})
        figures = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items())
        self._observer.note(f"Evaluation at step {record.step:,}: {figures}")
        return metrics["loss"] < min(filter(math.isfinite, earlier), default=math.inf)

    def _write(self, step: int, figures: dict[str, float]) -> None:
        try:
            if self._log:
                self._log.write(step, figures)
        except OSError as error:
            if not self._log_has_failed:  # A full disk must show now, and not at a save that is hours away.
                self._log_has_failed = self._wants_save = True
                self._observer.note(
                    f"The metrics cannot be written in {self._folder.path}: {error.strerror}. "
                    "The run saves, and goes on. They are written once that is possible."
                )

    def _rescue(self) -> None:
        """Keep the steps taken before a failure. Several ranks cannot, since the others have not heard of it."""
        if self._ranks.size == 1:
            with suppress(MemfitError, RuntimeError, MemoryError):  # The first failure is the one to report.
                self._save()

    def _divergence(self, problem: str) -> MemfitError:
        self._ranks.on_first(self._folder.mark_diverged)
        slower = f"a lower --lr, such as {self._schedule.lr / 10:g}"
        anew = f"{slower}, a longer --warmup" + ", --precision amp-bf16" * ("fp16" in self._stepper.step.job.precision)
        # With no update since the checkpoint, its own weights give this loss at any rate.
        return self._failure(problem, slower if self.record.step > self._saved_step else "", f"any of: {anew}")

    def _failure(self, problem: str, resumable: str, anew: str) -> MemfitError:
        """`resumable` is a remedy that --resume takes, if there is one, and `anew` one that it refuses."""
        if not checkpoints_in(self._folder.path):
            return MemfitError(
                f"{problem} Start again with {anew if resumable in anew else f'{resumable}, or {anew}'}."
            )
        go_on = f"{self._folder.advice(f'Give {resumable}')} Or start" if resumable else "Start"
        return MemfitError(f"{problem} {go_on} a new run, with another --output and {anew}.")

    def _save(self) -> None:
        """A checkpoint is never replaced, so one that lacks only its evaluation stays as it is."""
        if self.record.step == self._saved_step:
            return
        self._wants_save, step = False, self._stepper.step
        step.drain()
        if self._ranks.any(not self._stepper.engine.are_finite(step.parameters)):
            raise self._divergence(
                f"Some weights are not finite after step {self.record.step:,}, so the run has stopped without them."
            )
        self._observer.progress(f"Saving checkpoint-{self.record.step}", 0, None)
        record = dataclasses.replace(
            self.record, scaler=step.scaler.state_dict(), micro_batch=self._stepper.micro_batch
        )
        preprocessor = self._corpus.preprocessor
        self._folder.add_checkpoint(record, lambda folder: write_checkpoint(step, preprocessor, folder, self._ranks))
        self._ranks.on_first(lambda: self._folder.rotate(self._schedule.save_limit))
        self._saved_step = self.record.step
