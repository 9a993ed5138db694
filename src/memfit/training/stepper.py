"""Take one optimizer step on real data, and take it again in smaller micro-batches after an OOM."""

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from memfit.core.errors import summarise
from memfit.core.run import Schedule, StepReport
from memfit.core.units import ceil_div
from memfit.data.batches import Examples
from memfit.parallel.ranks import ALONE, Ranks
from memfit.tasks.base.batches import Batch
from memfit.tasks.base.task import task_of
from memfit.training.devices import engine_for, find_oom
from memfit.training.engine import Engine
from memfit.training.order import DataOrder, derived_seed
from memfit.training.step import TrainingStep


@dataclass
class StepOutOfMemory(Exception):
    """Smaller micro-batches cannot help. Only a change of the recipe can be resumed: one of the job needs a new run."""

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
        self._copy, self._copies = (count // step.wrapper.ranks_per_copy for count in (ranks.rank, ranks.size))
        self.micro_batch = step.recipe.batch
        self.order = DataOrder(len(examples), step.recipe.global_batch, schedule.seed)
        self.total_steps = schedule.total_steps(self.order.steps_per_epoch)
        self.engine = engine_for(step.device)
        self.clock = PhaseClock(self.engine)
        self._examples, self._schedule, self._note = examples, schedule, note
        self._task = task_of(step.job)
        self._phase: str | None = None
        self.compiling_steps: set[int] = set()
        """A new shape compiles again, which says nothing of the run's speed."""

    def take(self, steps_done: int) -> StepReport:
        start, graphs = time.perf_counter(), self._count_graphs()
        rate = self._schedule.rate(steps_done, self.total_steps)
        for group in self.step.optimizer.param_groups:
            group["lr"] = rate
        with self.engine.counting(steps_done + 1, self._note):
            while (outcome := self._attempt(steps_done)) is None:
                self._halve(steps_done + 1)
        if self._count_graphs() > graphs:
            self.compiling_steps.add(steps_done + 1)
            self.clock.forget_step()
        loss, tokens = outcome
        epoch = (steps_done + 1) / self.order.steps_per_epoch
        seconds = time.perf_counter() - start
        memory_bytes, counts_images = self.engine.memory_bytes(), self.step.job.seq is None
        return StepReport(steps_done + 1, epoch, loss, rate, tokens, seconds, memory_bytes, counts_images)

    def _count_graphs(self) -> int:
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] if self.step.recipe.compile else 0

    def _attempt(self, steps_done: int) -> tuple[float, int] | None:
        """The loss and the tokens, or None if memory ran out and smaller pieces may help."""
        self.clock.begin_step()
        self._enter("data")
        batches, shares, tokens = self._own_work(steps_done)
        if not batches:
            return 0.0, 0
        wrapper = self.step.wrapper
        own_seed = self.ranks.rank * wrapper.seeds_per_copy // wrapper.ranks_per_copy
        self.engine.seed(derived_seed(self._schedule.seed, "step", steps_done) + own_seed)
        try:
            self._enter("transfer")
            rows, extent = min(self.micro_batch, len(self._examples)), self._examples.extent
            moved = [self.engine.send(self.step.model, batch, rows, extent) for batch in batches]
            loss = self.step(moved, self._enter, shares).item()
        except (RuntimeError, MemoryError) as error:
            if find_oom(error) is None:
                raise
            self._raise_unless_halving_helps(error, steps_done + 1)
            return None
        self._enter(None)
        return self.ranks.sum([loss])[0] / (self._copies * wrapper.ranks_per_result), tokens

    def _own_work(self, steps_done: int) -> tuple[list[Batch], list[float], int]:
        """This rank's micro-batches, the weight of each in the loss, and the tokens of all ranks together."""
        indices, seed = self.order.indices(steps_done), self.order.epoch_seed(steps_done)
        pieces = [indices[start : start + self.micro_batch] for start in range(0, len(indices), self.micro_batch)]
        rank, size = self._copy, self._copies
        own = {number: self._examples.batch(pieces[number], seed) for number in range(rank, len(pieces), size)}
        counts = [self._task.count_targets(own[n]) if n in own else 0 for n in range(len(pieces))]
        totals = self.ranks.sum([*counts, sum(map(_count_tokens, own.values()))])
        *targets, tokens = (total / self.step.wrapper.ranks_per_copy for total in totals)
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

    def _raise_unless_halving_helps(self, error: BaseException, step: int) -> None:
        job, recipe, device = self.step.job, self.step.recipe, self.step.device.type
        savers = ["--checkpointing"] * (not recipe.checkpointing)
        savers += ["--loss chunked"] * (self._task.predicts_tokens and recipe.loss != "chunked" and device != "xla")
        rows = recipe.batch * recipe.grad_accum
        sizes = [size for size in range(self.micro_batch // 2, 0, -1) if rows % size == 0]
        halved = [f"--batch {size} --grad-accum {rows // size}" for size in sizes[:1]]
        in_job = "a shorter --seq" if job.seq else "a smaller model"
        if self._phase == "optimizer":
            reason = "in the optimizer, where a smaller batch does not help"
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
        problem = f"OOM at step {step:,} {reason} ({summarise(error)})."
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
            f"OOM at step {step:,}. It is redone with micro-batches of {self.micro_batch}, "
            f"{ceil_div(self.order.global_batch, self.micro_batch)} to a step; the global batch stays "
            f"{self.order.global_batch}."
        )


def _count_tokens(batch: Batch) -> int:
    if "input_ids" not in batch:
        return len(batch["labels"])
    mask = batch.get("attention_mask")
    return int(mask.sum()) if mask is not None and mask.dim() == 2 else batch["input_ids"].numel()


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
        self._before = self._seconds.copy(), 0

    def begin_step(self) -> None:
        self._steps += 1
        if self._steps == self._engine.slow_steps + 1:
            self._seconds.clear()
            self._timed_steps = 0
        self._before = self._seconds.copy(), self._timed_steps
        self._is_timed = not self._engine.waits_to_time or self._steps == 1 or self._steps % _SAMPLE_EVERY == 2
        self._timed_steps += self._is_timed
        self._phase = None

    def forget_step(self) -> None:
        self._seconds, self._timed_steps = self._before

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
