"""Lightning: its module and data are copied, and get a new Trainer with the same settings."""

import functools
import importlib
import sys
from typing import Any

from memfit.core.errors import SimulationError
from memfit.core.forecast import Forecast
from memfit.scripts.check.copying import Subject
from memfit.scripts.check.simulation import Target, check, own_callbacks
from memfit.scripts.libraries.unsupported import REASONS, refuse_several_cards

_SETTINGS = """
    accumulate_grad_batches check_val_every_n_epoch gradient_clip_algorithm gradient_clip_val limit_train_batches
    limit_val_batches max_epochs max_steps num_sanity_val_steps overfit_batches reload_dataloaders_every_n_epochs
    val_check_interval
"""
_SHAPE_MEMORY = """
    BaseFinetuning BatchSizeFinder GradientAccumulationScheduler ModelPruning StochasticWeightAveraging WeightAveraging
"""
_SWITCHES = {
    "enable_checkpointing": "Checkpoint",
    "enable_model_summary": "ModelSummary",
    "enable_progress_bar": "ProgressBar",
}
_NAMED_PRECISIONS = "Precision", "HalfPrecision", "DoublePrecision", "MixedPrecision"
_WAS_FP16 = (
    'On the CPU, Lightning turns precision="16-mixed" into "bf16-mixed", and this forecast is for bf16. '
    "If you will train in fp16, run the script under `memfit estimate`."
)


def check_fit(trainer: Any, module: Any, target: Target) -> Forecast:
    """From a callback's `setup`, when the weights are still on the host."""
    strategy = type(trainer.strategy).__name__
    if "DeepSpeed" in strategy:
        raise SimulationError(REASONS["deepspeed"])
    if trainer.world_size > 1:
        refuse_several_cards(f"{strategy} over {trainer.world_size} processes", "Check it with devices=1.")
    device, memory, *_ = target
    return check(_subject(trainer, module, for_card=bool(device or memory)), target)


def _subject(trainer: Any, module: Any, for_card: bool, has_extras: bool = True) -> Subject:
    is_standalone = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(trainer).__mro__)
    package = sys.modules["pytorch_lightning" if is_standalone else "lightning.pytorch"]
    classes = tuple(filter(None, (getattr(package.callbacks, name, None) for name in _SHAPE_MEMORY.split())))
    extras = [each for each in own_callbacks(trainer.callbacks) if has_extras and not isinstance(each, classes)]
    kept = [callback for callback in trainer.callbacks if isinstance(callback, classes) or callback in extras]
    options = {name: getattr(trainer, name) for name in _SETTINGS.split()} | _precision(trainer, package)
    if options["num_sanity_val_steps"] == float("inf"):
        options["num_sanity_val_steps"] = -1
    # What `fit` was given for training and validation: loaders, or the module or data module that makes them.
    sources = [loop._data_source.instance for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop)]
    loaders = [None if each in (module, trainer.datamodule) else each for each in sources]
    home = trainer.strategy.root_device
    may_be_fp16 = for_card and home.type == "cpu" and trainer.precision == "bf16-mixed"
    options |= {"callbacks": kept, "logger": bool(trainer.loggers)}
    for option, name in _SWITCHES.items():
        options[option] = any(isinstance(callback, getattr(package.callbacks, name)) for callback in kept)
    return Subject(
        name=type(module).__name__,
        train=functools.partial(_fit, package.__name__, options, module, loaders, trainer.datamodule),
        home=home,
        data=(*loaders, trainer.datamodule),
        stand_ins={package.Trainer: _nothing},
        seeks_batch_size=any(isinstance(callback, package.callbacks.BatchSizeFinder) for callback in kept),
        warnings=(_WAS_FP16,) * may_be_fp16,
        extras=tuple(dict.fromkeys(type(callback).__name__ for callback in extras)),
        without_extras=_subject(trainer, module, for_card, has_extras=False) if extras else None,
    )


def _precision(trainer: Any, package: Any) -> dict[str, Any]:
    """Lightning's own plugins are made anew, since they hold the device's type and its scaler."""
    plugin = trainer.precision_plugin
    is_named = any(type(plugin) is getattr(package.plugins, name) for name in _NAMED_PRECISIONS)
    return {"precision": trainer.precision} if is_named else {"plugins": [plugin]}


def _nothing() -> None:
    return None


def _fit(package_name: str, options: dict[str, Any], module: Any, loaders: list[Any], data: Any, output: str) -> None:
    for owner in [module] if data is None else [module, data]:
        vars(owner)["prepare_data"] = _nothing  # The real run has called it.
    vars(module)["configure_callbacks"] = _nothing
    package = importlib.import_module(package_name)
    trainer = package.Trainer(accelerator="cuda", devices=1, default_root_dir=output, **options)
    trainer.fit(module, *loaders, datamodule=data)
