"""`memfit.check` as a callback. A framework is imported only when its callback is made."""

import functools
import importlib
import inspect
import sys
from typing import Any, Self

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.scripts.check.lightning import check_fit
    from memfit.scripts.check.trainer import check_trainer

_LIGHTNING_PACKAGES = "lightning.pytorch", "pytorch_lightning"


class _Check:
    def __new__(cls, *_: Any, **__: Any) -> Self:
        bases: list[Any] = [cls, *cls._framework_classes()]
        return object.__new__(_with_bases(*bases))

    def __init__(
        self,
        device: str | Device | None = None,
        *,
        memory: str | int | None = None,
        host_memory: str | int | None = None,
        margin: str | int | None = None,
    ) -> None:
        self.target = device, memory, host_memory, margin
        self.forecast: Forecast | None = None
        """That of the last check that passed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[0], (), vars(self)

    @staticmethod
    def _framework_classes() -> list[type]:
        raise NotImplementedError


class TrainerCheck(_Check):
    """For transformers' Trainer: before the first step, `train` raises DoesNotFitError unless the run is worth trying.

    >>> Trainer(model, args, train_dataset=data, callbacks=[memfit.TrainerCheck()])  # doctest: +SKIP
    """

    @staticmethod
    def _framework_classes() -> list[type]:
        return [importlib.import_module("transformers").TrainerCallback]

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.forecast = check_trainer(_calling_trainer(args), self.target)


class LightningCheck(_Check):
    """For Lightning: before the weights move to the GPU, `fit` raises DoesNotFitError unless the run is worth trying.

    >>> lightning.Trainer(callbacks=[memfit.LightningCheck()])  # doctest: +SKIP
    """

    @staticmethod
    def _framework_classes() -> list[type]:
        """Lightning has two packages, and each accepts only its own callbacks."""
        names = [name for name in _LIGHTNING_PACKAGES if name in sys.modules] or _LIGHTNING_PACKAGES[:1]
        try:
            return [importlib.import_module(name).Callback for name in names]
        except ModuleNotFoundError:
            raise InputError("LightningCheck needs Lightning. Import it first, or run: pip install lightning") from None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # `Tuner` works through a `fit` that it ends before training.
        is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if stage == "fit" and not is_tuning:
            self.forecast = check_fit(trainer, pl_module, self.target)


@functools.cache
def _with_bases(cls: type, *bases: type) -> Any:
    return cls if set(bases) <= set(cls.__mro__) else type(cls.__name__, (cls, *bases), {"__module__": cls.__module__})


def _calling_trainer(args: Any) -> Any:
    """Trainer hands its callbacks everything but itself."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "train" and getattr(owner := frame.f_locals.get("self"), "args", None) is args:
            return owner
    raise InputError("TrainerCheck was called from outside Trainer.train. Call memfit.check(trainer) instead.")
