"""transformers' Trainer and Accelerate: checkpoints go to scratch, and loops can skip ahead to the evaluation."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from memfit.core.errors import SimulationError
from memfit.core.patches import around, refusing, replace
from memfit.core.units import MIB
from memfit.scripts.guards.files import FileGuard
from memfit.scripts.imports import when_imported
from memfit.scripts.libraries import internals
from memfit.scripts.libraries.unsupported import REASONS
from memfit.scripts.watching.longest import length_of
from memfit.scripts.watching.pacing import Pacer

_MAX_REPEATED_BYTES = 256 * MIB
_SKIPPED = {
    "save_state": "Trainer's state in",
    "save_metrics": "Trainer's metrics in",
    "create_model_card": "Trainer's model card in",
    "push_to_hub": "Trainer's push_to_hub from",
    internals.PUSH_CHECKPOINT: "Trainer's push_to_hub from",
    "init_hf_repo": "Trainer's push_to_hub from",
}


def install(pacer: Pacer, guard: FileGuard) -> None:
    when_imported("transformers.trainer")(lambda module: _adapt_trainer(module, pacer, guard))

    @when_imported("transformers.training_args")
    def adapt_arguments(module: Any) -> None:
        @around(module.TrainingArguments, "__post_init__")
        def check(original: Any, arguments: Any) -> None:
            for field, package in (("deepspeed", "deepspeed"), ("use_liger_kernel", "liger_kernel")):
                if getattr(arguments, field):
                    raise SimulationError(REASONS[package])
            _withhold_trackers(arguments.report_to, guard)
            arguments.report_to = "none"
            original(arguments)

    @when_imported("accelerate.accelerator")
    def adapt_accelerator(module: Any) -> None:
        replace(module, filter_trackers=lambda log_with, *_, **__: _withhold_trackers(log_with, guard))
        replace(module.DeepSpeedPlugin, __post_init__=refusing(REASONS["deepspeed"]))


def _withhold_trackers(trackers: Any, guard: FileGuard) -> list[Any]:
    for tracker in trackers if isinstance(trackers, (list, tuple)) else [trackers]:
        if tracker not in (None, "none"):
            guard.withhold(f"logging to {getattr(tracker, 'name', tracker)}")
    return []


def _adapt_trainer(module: Any, pacer: Pacer, guard: FileGuard) -> None:
    trainer_class = module.Trainer
    replace(trainer_class, **{name: _skipping(action, guard) for name, action in _SKIPPED.items()})
    _checkpoint_to_scratch(trainer_class, guard)

    @around(trainer_class, "__init__")
    def make(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        type(trainer).create_model_card = trainer_class.create_model_card  # TRL's trainers have their own.
        original(trainer, *args, **kwargs)

    class Pacing(module.TrainerCallback):  # type: ignore[misc]
        def __init__(self, trainer: Any) -> None:
            self._trainer, self._has_saved = trainer, False

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            pacer.begin_stage()
            pacer.planned_steps = len(pacer.steps) + state.max_steps - state.global_step

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if not self._has_saved:
                self._has_saved = True
                _rehearse_saving(self._trainer, guard)
            if pacer.skips_to_end and state.global_step < state.max_steps:
                pacer.has_skipped = control.should_training_stop = True
                if _has_own_callbacks(self._trainer):
                    control.should_log = args.logging_strategy != "no"
                    control.should_save = args.save_strategy == "steps"
                control.should_evaluate = args.eval_strategy == "steps"  # The end of the epoch does it by itself.

    @around(trainer_class, "evaluation_loop")
    def evaluate(original: Any, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        def score_all(given: Any, **options: Any) -> Any:
            rows = (length_of(dataloader.dataset) or 0) * pacer.has_skipped
            names = "predictions", "label_ids", "inputs", "losses"
            return score(type(given)(*(_repeated(getattr(given, name), rows) for name in names)), **options)

        if (score := trainer.compute_metrics) and not trainer.args.batch_eval_metrics:
            trainer.compute_metrics = score_all
        try:
            output = original(trainer, dataloader, *args, **kwargs)
        finally:
            trainer.compute_metrics = score
        if not pacer.has_skipped:
            return output
        rows = output.num_samples or 0
        predictions, labels = (_repeated(each, rows) for each in (output.predictions, output.label_ids))
        return module.EvalLoopOutput(predictions, labels, output.metrics, output.num_samples)

    @around(trainer_class, "train")
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        pacer.expects_evaluation |= trainer.args.eval_strategy != "no"
        pacer.has_more_to_show |= _has_own_callbacks(trainer)  # They may use the card as an epoch or the run ends.
        pacer.framework_skips = True
        trainer.add_callback(Pacing(trainer))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            pacer.framework_skips = False
            trainer.remove_callback(Pacing)


def _has_own_callbacks(trainer: Any) -> bool:
    modules = (type(callback).__module__ for callback in trainer.callback_handler.callbacks)
    return not all(module.startswith(("memfit.", "transformers.")) for module in modules)


def _repeated(outputs: Any, rows: int) -> Any:
    """An evaluation was cut short, and the script may count on a prediction for each example."""
    if isinstance(outputs, (list, tuple)):
        return type(outputs)(_repeated(each, rows) for each in outputs)
    is_short = getattr(outputs, "ndim", 0) and 0 < len(outputs) < rows
    if not is_short or outputs[:1].nbytes * rows > _MAX_REPEATED_BYTES:
        return outputs
    return outputs[[row % len(outputs) for row in range(rows)]]


def _checkpoint_to_scratch(trainer_class: Any, guard: FileGuard) -> None:
    """Saving, rotating and loading the best one all run as they are, on a folder that holds none of the user's."""

    @around(trainer_class, internals.OUTPUT_FOLDER)
    def find_folder(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> str:
        folder = Path(original(trainer, *args, **kwargs)).resolve()
        return str(guard.scratch_folder(str(Path("checkpoints", *folder.parts[1:]))))

    @around(trainer_class, internals.SAVE_CHECKPOINT)
    def save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        guard.withhold("Trainer's checkpoints and their rotation in", trainer.args.output_dir)
        original(trainer, *args, **kwargs)


def _rehearse_saving(trainer: Any, guard: FileGuard) -> None:
    """The script is stopped long before its first save, whose memory belongs in the forecast all the same."""
    if trainer.args.save_strategy != "no":
        getattr(trainer, internals.SAVE_CHECKPOINT)(trainer.model, None)
        return
    with suppress(Exception):  # The script may never save this model, or have its own way.
        internals.save_model(trainer, str(guard.scratch_folder("model")))


def _skipping(action: str, guard: FileGuard) -> Any:
    return lambda trainer, *_, **__: guard.withhold(action, trainer.args.output_dir)
