"""Train to the end of the schedule: step, log, evaluate and save."""

import dataclasses
import gc
import math
import signal
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from memfit.core.errors import MemfitError, summarise
from memfit.core.job import TOKEN_TASKS
from memfit.core.run import Observer, Schedule, StepReport
from memfit.core.units import ceil_div
from memfit.data.corpus import Corpus, Examples
from memfit.parallel.ranks import ALONE, Ranks
from memfit.tasks.batches import Batch, count_targets
from memfit.training.checkpoints.folder import OutputFolder, checkpoints_in
from memfit.training.checkpoints.record import Record
from memfit.training.checkpoints.saving import write_checkpoint
from memfit.training.engine import Engine, engine_for, find_oom, keeping_freed_memory
from memfit.training.logs import MetricsLog
from memfit.training.order import DataOrder, derived_seed
from memfit.training.scoring import evaluate
from memfit.training.step import TrainingStep

# JOINED: Let SIGTERM, Ctrl-C and a closed terminal end a run between two steps, so that it can save first.


@dataclass
class StopRequest:
    signal_name: str | None = None

    def agreed(self, ranks: Ranks) -> str | None:
        """A signal to any rank stops them all at the same place."""
        name = self.signal_name
        return next(filter(None, ranks.gather(name))) if ranks.any(name is not None) else None


@contextmanager
def deferring_signals(note: Callable[[str], None]) -> Iterator[StopRequest]:
    """A second Ctrl-C stops at once. Only the main thread can take signals."""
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


# JOINED: Take one optimizer step on real data, and take it again in smaller pieces if memory runs out.


@dataclass
class StepOutOfMemory(Exception):
    """Smaller pieces cannot help. Only a change of the recipe can be resumed: one of the job needs a new run."""

    problem: str
    in_recipe: list[str]
    in_job: str
    spared_weights: bool


class Stepper:
    def __init__(
        self,
        step: TrainingStep,
        examples: Examples,
        schedule: Schedule,
        note: Callable[[str], None],
        ranks: Ranks = ALONE,
    ) -> None:
        self.step, self.ranks = step, ranks
        self._copy, self._copies = (count // step.strategy.ranks_per_copy for count in (ranks.rank, ranks.size))
        self.micro_batch = step.recipe.batch
        self.order = DataOrder(len(examples), step.recipe.global_batch, schedule.seed)
        self.total_steps = schedule.total_steps(self.order.steps_per_epoch)
        self.engine = engine_for(step.device)
        self.clock = PhaseClock(self.engine)
        self._examples, self._schedule, self._note = examples, schedule, note
        self._phase: str | None = None

    def take(self, steps_done: int) -> StepReport:
        start = time.perf_counter()
        rate = self._schedule.rate(steps_done, self.total_steps)
        for group in self.step.optimizer.param_groups:
            group["lr"] = rate
        with self.engine.counting(steps_done + 1, self._note):
            while (outcome := self._attempt(steps_done)) is None:
                self._halve(steps_done + 1)
        loss, tokens = outcome
        epoch = (steps_done + 1) / self.order.steps_per_epoch
        seconds = time.perf_counter() - start
        memory_bytes, counts_images = self.engine.memory_bytes(), self.step.job.task == "image-classification"
        return StepReport(steps_done + 1, epoch, loss, rate, tokens, seconds, memory_bytes, counts_images)

    def _attempt(self, steps_done: int) -> tuple[float, int] | None:
        """The loss and the tokens, or None if memory ran out and smaller pieces may help."""
        self.clock.begin_step()
        self._enter("data")
        batches, shares, tokens = self._own_work(steps_done)
        if not batches:
            return 0.0, 0
        self.engine.seed(derived_seed(self._schedule.seed, "step", steps_done) + self._copy)
        try:
            self._enter("transfer")
            rows, extent = min(self.micro_batch, len(self._examples)), self._examples.extent
            moved = [self.engine.send(self.step.model, batch, rows, extent) for batch in batches]
            loss = self.step(moved, self._enter, shares).item()
        except (RuntimeError, MemoryError) as error:
            if find_oom(error) is None:
                raise
            self._require_a_way_out(error, steps_done + 1)
            return None
        self._enter(None)
        return self.ranks.sum([loss])[0] / self._copies, tokens

    def _own_work(self, steps_done: int) -> tuple[list[Batch], list[float], int]:
        """This rank's micro-batches, the weight of each in the loss, and the tokens of all ranks together."""
        indices, seed = self.order.indices(steps_done), self.order.epoch_seed(steps_done)
        pieces = [indices[start : start + self.micro_batch] for start in range(0, len(indices), self.micro_batch)]
        rank, size = self._copy, self._copies
        own = {number: self._examples.batch(pieces[number], seed) for number in range(rank, len(pieces), size)}
        counts = [count_targets(own[n], self.step.job.task) if n in own else 0 for n in range(len(pieces))]
        totals = self.ranks.sum([*counts, sum(map(_count_tokens, own.values()))])
        *targets, tokens = (total / self.step.strategy.ranks_per_copy for total in totals)
        counted = [number for number, count in enumerate(targets) if count]  # A mean over no targets is not a number.
        batches = [own[number] for number in counted if number in own]
        # Gradients are averaged over the ranks, which `size` undoes.
        shares = [targets[number] / sum(targets) * size for number in counted if number in own]
        # Every rank must take as many turns as the busiest. A spare turn repeats a batch, and counts for nothing.
        if spare := max(Counter(number % size for number in counted).values(), default=0) - len(batches):
            batches += [self._examples.batch(pieces[counted[0]], seed)] * spare
        return batches, shares + [0.0] * spare, int(tokens)

    def _enter(self, phase: str | None) -> None:
        self._phase = phase
        self.clock.enter(phase)

    def _require_a_way_out(self, error: BaseException, step: int) -> None:
        job, recipe, device = self.step.job, self.step.recipe, self.step.device.type
        savers = ["--checkpointing"] * (not recipe.checkpointing)
        savers += ["--loss chunked"] * (job.task in TOKEN_TASKS and recipe.loss != "chunked" and device != "xla")
        rows = recipe.batch * recipe.grad_accum
        sizes = [size for size in range(self.micro_batch // 2, 0, -1) if rows % size == 0]
        halved = [f"--batch {size} --grad-accum {rows // size}" for size in sizes[:1]]
        in_job = "a shorter --seq" if job.seq else "a smaller model"
        if self._phase == "optimizer":
            reason = "in the optimizer, whose needs no smaller batch changes"
            can_offload = "optimizer" not in recipe.offload and device not in ("cpu", "xla")
            in_recipe = [f"--offload {','.join((*recipe.offload, 'optimizer'))}"] * can_offload
            in_job = "a lower --lora" if job.lora else "--lora 16"
        elif self._phase == "execution":
            reason, in_recipe = "in XLA's graph, which may have used up the weights", halved or savers
        elif recipe.step_in_backward:
            reason, in_recipe = "after --step-in-backward may have changed weights, so it cannot be redone", savers
            in_job = "a smaller --batch" if recipe.batch > 1 else in_job
        elif recipe.parallel and self.micro_batch > 1:
            reason, in_recipe = "on one of several devices, which cannot redo it alone", halved
        elif self.micro_batch == 1:
            reason, in_recipe = "with one example at a time", savers
        else:
            return
        problem = f"Memory ran out at step {step:,} {reason} ({summarise(error)})."
        spared_weights = self._phase not in ("optimizer", "execution") and not recipe.step_in_backward
        raise StepOutOfMemory(problem, in_recipe, in_job, spared_weights) from None

    def _halve(self, step: int) -> None:
        """Outside the `except`, whose traceback holds the failed step's tensors."""
        self.step.optimizer.zero_grad()
        gc.collect()
        if self.step.device.type != "cpu":
            torch.get_device_module(self.step.device).empty_cache()
        self.micro_batch = ceil_div(self.micro_batch, 2)
        self._note(
            f"Memory ran out at step {step:,}. It is redone with micro-batches of {self.micro_batch}, "
            f"{ceil_div(self.order.global_batch, self.micro_batch)} to a step; the global batch stays "
            f"{self.order.global_batch}."
        )


def _count_tokens(batch: Batch) -> int:
    if "input_ids" not in batch:
        return len(batch["labels"])
    mask = batch.get("attention_mask")
    return int(mask.sum()) if mask is not None and mask.dim() == 2 else batch["input_ids"].numel()


_RECENT_STEPS = 20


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
            metrics = evaluate(step.model, self._corpus, step.recipe, step.device, progress, step.strategy, self._ranks)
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


# JOINED: The time that each phase of a step takes.

_SAMPLE_EVERY = 20


class PhaseClock:
    """Timing a GPU means waiting for it, which slows the step. So there only one step in twenty is timed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._steps = self._timed_steps = 0
        self._phase: str | None = None
        self._since = 0.0
        self._is_timed = False

    def begin_step(self) -> None:
        self._steps += 1
        if self._steps == self._engine.slow_steps + 1:
            self._seconds.clear()
            self._timed_steps = 0
        self._is_timed = not self._engine.waits_to_time or self._steps == 1 or self._steps % _SAMPLE_EVERY == 2
        self._timed_steps += self._is_timed
        self._phase = None

    def enter(self, phase: str | None) -> None:
        """None ends the step."""
        if not self._is_timed:
            return
        self._engine.end_phase()
        now = time.perf_counter()
        if self._phase is not None:
            self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def seconds_by_phase(self) -> dict[str, float]:
        return {phase: self._seconds[phase] / self._timed_steps for phase in self._engine.phases if self._timed_steps}
