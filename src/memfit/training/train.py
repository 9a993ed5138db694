"""One `memfit train`: everything that can be refused is refused before the output folder changes."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from memfit.core.data import BYTES, Data
from memfit.core.errors import InputError, MemfitError
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe, reconcile
from memfit.core.measurement import Hardware
from memfit.core.run import Observer, RunSummary, Schedule, Score
from memfit.core.units import ceil_div
from memfit.data.preparing import Corpus, prepare
from memfit.models.pretrained import Fingerprint, Start, difference, fingerprint
from memfit.models.sources import ModelSource, find_model
from memfit.parallel.ranks import joined
from memfit.parallel.strategy import strategy_of
from memfit.process.ranks import RankInfo
from memfit.tasks.base.task import task_of
from memfit.training.assembly import (
    Origin,
    assemble,
    check_flags,
    check_output_spares,
    find_origin,
    quiet_libraries,
    worst_job,
)
from memfit.training.checkpoints.files import load_optimizer, write_model
from memfit.training.checkpoints.folder import BASE_FOLDER, OutputFolder
from memfit.training.checkpoints.record import Record, from_here, last_name, plain
from memfit.training.devices import engine_for, probe
from memfit.training.logs import MetricsLog, read_losses
from memfit.training.loop import Loop
from memfit.training.optimizers import decay_groups
from memfit.training.resume import as_recorded, resumed
from memfit.training.stepper import Stepper

_NAMES_SHOWN = 4

CheckFit = Callable[[ModelSource, Job, Hardware], Forecast | None]
"""Raises if the job should not be started."""


@dataclass
class Run:
    source: ModelSource
    job: Job
    recipe: Recipe
    data: Data
    schedule: Schedule
    output: Path
    device: str | None
    observer: Observer
    check_fit: CheckFit
    rank_info: RankInfo | None = None
    """Where there are several processes, or a layout for one, each runs this."""

    def __post_init__(self) -> None:
        self._notes: list[str] = []
        self._base_fingerprint: Fingerprint = {}

    def train(self) -> RunSummary:
        self.job, self.recipe = reconcile(self.job, self.recipe)
        check_flags(self.job, self.recipe, self.data, self.schedule)
        if location := self.source.location:
            check_output_spares(self.output, Path(location), f"{self.job.model}, the model that the run starts from")
        hardware = probe(self.device, self.rank_info)
        with joined(self.rank_info, hardware.kind) as ranks:
            self._ranks, self._folder = ranks, OutputFolder(self.output, ranks)
            self.recipe = ranks.on_first(lambda: self.recipe)  # Each may have planned for itself.
            settings = plain(replace(self.job, model="")), plain(self.schedule)
            if any(theirs != settings for theirs in ranks.gather(settings)):
                raise InputError("The machines were given different flags. Run the same command on each.")
            return self._train(hardware)

    def _train(self, hardware: Hardware) -> RunSummary:
        ranks = self._ranks
        with (
            self._folder.claimed(self.job.resume, self.schedule.overwrite),
            quiet_libraries(),
            _own_randomness(hardware),
        ):
            for file in (self.data.data, self.data.eval_data):
                self._folder.spare(file)
            latest = ranks.on_first(lambda: self._folder.latest(self._note)) if self.job.resume else None
            if self.job.resume and self.schedule.overwrite and not (latest and latest[1].schedule["overwrite"]):
                raise InputError("--resume goes on with a run and --overwrite replaces it. Leave one out.")
            if latest:
                self.source, self.job, self.data = as_recorded(self.source, self.job, self.data, latest[1])
            origin = find_origin(self.job.model, self.source, wants_weights=not self.schedule.from_scratch)
            self.job = replace(self.job, revision=origin.source.commit)
            corpus = self._prepare(origin)
            for note in corpus.notes:
                self._note(note)
            record = self._new_record(origin, corpus, hardware)
            if latest:
                record = resumed(*latest, self._fingerprinted(record, origin), self._folder.has_diverged, self._note)
            elif self.job.resume:
                self._note(f"{self.output} has no checkpoint yet, so the run starts from the beginning.")
            worst = replace(worst_job(corpus), resume=bool(latest))
            smallest = min(ranks.gather(hardware), key=lambda each: each.memory_bytes - each.in_use_bytes)
            predicted = ranks.on_first(lambda: self.check_fit(origin.source, worst, smallest))
            self.recipe = strategy_of(self.recipe).settled(predicted, self._note)
            stepper = self._make_stepper(origin, corpus, hardware, record, latest and latest[0])
            record = replace(self._fingerprinted(record, origin), base_fingerprint=self._base_fingerprint)
            loop = Loop(stepper, corpus, self.schedule, self._folder, record, self.observer)
            with contextlib.closing(self._begin(record.step)) if ranks.is_first else contextlib.nullcontext() as log:
                stopped_by = loop.run(log)
            if loop.record.step == stepper.total_steps:
                self._folder.finish()
            return self._summary(loop, stepper, record.step, stopped_by, hardware, predicted)

    def _prepare(self, origin: Origin) -> Corpus:
        """The first rank fills the cache, from which the others on its machine read."""
        arguments = self.data, self.job, origin.source, origin.tokenizer_location, self.observer.progress
        made: list[Corpus] = []
        self._ranks.on_first(lambda: made.append(prepare(*arguments)))
        corpus = made[0] if made else prepare(*arguments)
        if len(set(self._ranks.gather(corpus.fingerprint))) > 1:
            raise InputError(f"--data: {self.data.data} differs between the machines. Give each the same files.")
        return corpus

    def _note(self, text: str) -> None:
        self._notes.append(text)
        self.observer.note(text)

    def _new_record(self, origin: Origin, corpus: Corpus, hardware: Hardware) -> Record:
        return Record(
            step=0,
            total_steps=self.schedule.total_steps(ceil_div(len(corpus.training), self.recipe.global_batch)),
            model_location=origin.source.location,
            job=plain(corpus.job),
            recipe=plain(self.recipe),
            schedule=plain(self.schedule),
            data=plain(self.data.resolved()),
            data_fingerprint=corpus.fingerprint,
            device=hardware.torch_name,
            micro_batch=self.recipe.batch,
            scaler={},
            scores=[],
            asked_revision=origin.source.revision,
            evaluation_fingerprint=corpus.evaluation_fingerprint,
        )

    def _fingerprinted(self, record: Record, origin: Origin) -> Record:
        """It reads every weight, so a new run leaves it until they have been loaded."""
        if record.model_fingerprint:
            return record
        self.observer.progress("Taking the model's fingerprint", 0, None)
        found = self._ranks.on_first(lambda: fingerprint(origin.source, origin.has_weights, self.job.trust_remote_code))
        return replace(record, model_fingerprint=found)

    def _make_stepper(
        self, origin: Origin, corpus: Corpus, hardware: Hardware, record: Record, checkpoint: Path | None
    ) -> Stepper:
        self.observer.progress("Loading the model", 0, None)
        torch.manual_seed(self.schedule.seed)
        workload = assemble(
            origin,
            corpus.job,
            self.recipe,
            hardware,
            checkpoint,
            lambda start: self._on_start(start, origin, record, checkpoint),
            self._ranks,
        )
        for config in getattr(workload.model, "peft_config", {}).values():
            config.base_model_name_or_path, config.revision = self._name_of_base(origin)
        groups = decay_groups(workload.model, self.schedule.weight_decay, workload.wrapper.holds)
        step = workload.training_step(torch.device(hardware.torch_name), groups)
        step.widens_logits = False
        if checkpoint:
            load_optimizer(step.optimizer, step.model, checkpoint, strategy_of(self.recipe).holding(self._ranks))
            if record.scaler:
                step.scaler.load_state_dict(record.scaler)
        stepper = Stepper(step, corpus.training, self.schedule, self._note, self._ranks)
        stepper.micro_batch = record.micro_batch
        return stepper

    def _on_start(self, start: Start, origin: Origin, record: Record, checkpoint: Path | None) -> None:
        if not checkpoint:
            for note in _notes_on_weights(start):
                self._note(note)
        if start.job.lora and _differs_from_origin(start, origin):
            base = self._folder.path / BASE_FOLDER
            if not (checkpoint and base.exists()):
                base = self._stage_base(start.model)
            self._base_fingerprint = self._ranks.on_first(
                lambda: fingerprint(find_model(str(base.resolve())), trust_remote_code=self.job.trust_remote_code)
            )
            if change := difference(record.base_fingerprint, self._base_fingerprint):
                raise InputError(
                    f"The adapters' base, {self._folder.path / BASE_FOLDER}, now has {change}. Put it back as it was."
                )

    def _stage_base(self, model: Any) -> Path:
        self._ranks.on_first(self._folder.require_room_for_base)
        self._note(f"The adapters' base is not the model as published, so it is saved in {self.output / BASE_FOLDER}.")
        with self._folder.staging(BASE_FOLDER) as partial:
            write_model(model, None, partial, self._ranks, strategy_of(self.recipe).holding(self._ranks))
            self._ranks.wait_for_all()
        return partial

    def _name_of_base(self, origin: Origin) -> tuple[str, str | None]:
        """And its revision, for adapter_config.json."""
        if origin.source.commit and not self._base_fingerprint:
            return origin.source.location or "", origin.source.commit
        base = self.output / BASE_FOLDER if self._base_fingerprint else Path(origin.source.location or "")
        if (name := from_here(base)) is None:
            self._note(
                f"The adapters may be published, so they do not say where {base} is. `memfit merge` and `evaluate` "
                "find it. In your own code, load it, and give it to peft's PeftModel.from_pretrained."
            )
        return name or last_name(str(base)), None

    def _begin(self, steps_done: int) -> MetricsLog:
        if self._folder.path != self.output:
            self._note(f"What {self.output} holds stays until this run has finished, in {self._folder.path}.")
        try:
            self._folder.begin(steps_done)
            return MetricsLog(self._folder.path, steps_done, self.schedule.tensorboard)
        except OSError as error:
            advice = self._folder.advice("Put that right")
            raise MemfitError(f"The run cannot begin in {self.output}: {error}. {advice}") from error

    def _summary(
        self,
        loop: Loop,
        stepper: Stepper,
        resumed_from_step: int,
        stopped_by: str | None,
        hardware: Hardware,
        predicted: Forecast | None,
    ) -> RunSummary:
        recent, best = list(loop.recent), self._folder.best()
        timed = [each for each in recent[stepper.engine.slow_steps :] if each.step not in stepper.compiling_steps]
        timed = timed or recent
        scores = tuple(Score(str(self.output), score["step"], score["metrics"]) for score in loop.record.scores)
        accumulation = ceil_div(stepper.order.global_batch, stepper.micro_batch * self.recipe.copies)
        return RunSummary(
            output=str(self.output),
            steps=loop.record.step,
            total_steps=stepper.total_steps,
            resumed_from_step=resumed_from_step,
            world_size=self._ranks.size,
            stopped_by=stopped_by,
            loss=statistics.fmean(report.loss for report in recent) if recent else None,
            metrics=scores[-1].metrics if scores else {},
            scores=scores,
            best_checkpoint=str(best) if best else None,
            reads_bytes=self.data.tokenizer == BYTES and task_of(stepper.step.job).is_causal,
            tokens_per_second=sum(r.tokens for r in timed) / sum(r.seconds for r in timed) if timed else None,
            seconds_by_phase=stepper.clock.seconds_by_phase(),
            peak_memory_bytes=max(self._ranks.gather(loop.peak_memory_bytes)),
            device=hardware.torch_name,
            job=stepper.step.job,
            recipe=replace(stepper.step.recipe, batch=stepper.micro_batch, grad_accum=accumulation),
            predicted=predicted,
            notes=tuple(self._notes),
            xla=stepper.engine.metrics,
            losses=read_losses(self._folder.path) if self._ranks.is_first else (),
        )


def _own_randomness(hardware: Hardware) -> contextlib.AbstractContextManager[None]:
    """A run seeds every step, and a caller's generators should not feel it."""
    device = torch.device(hardware.torch_name)
    return torch.random.fork_rng(devices=[]) if device.type == "mps" else engine_for(device).own_randomness()


def _notes_on_weights(start: Start) -> Iterator[str]:
    if start.new_weights:
        yield f"These weights start at random: {_some(start.new_weights)}."
    if start.grown_weights:
        frozen = " Under --lora they stay frozen, unless --lora-extra-modules names them." if start.job.lora else ""
        yield f"These weights were resized from the pretrained ones: {_some(start.grown_weights)}.{frozen}"


def _differs_from_origin(start: Start, origin: Origin) -> bool:
    """The padding token matters to a model's result only where it finds a row's last token by it."""
    job = start.job
    changed = set(job.set) - (set() if task_of(job).finds_end_by_padding else {"pad_token_id"})
    is_resized = job.window or job.extend_positions or start.grown_weights
    return bool(not origin.has_weights or start.new_weights or changed or is_resized)


def _some(names: tuple[str, ...]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
