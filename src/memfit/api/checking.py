"""`memfit.check`."""

import importlib
import sys
from typing import Any

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast

_TRAINER = "memfit.integrations.checking.trainer"  # It imports torch, so it is loaded on first use.


def check(
    trainer: Any,
    device: str | Device | None = None,
    *,
    memory: str | int | None = None,
    host_memory: str | int | None = None,
    margin: str | int | None = None,
) -> Forecast:
    """Predict the memory of `trainer.train()`, and raise DoesNotFitError if it will not fit, or if that is unknown.

    A copy of the trainer, without its weights, runs on a simulated card in another process. With no `device`, that
    is the one that the trainer will use. The trainer and the real GPU are left as they were.

        >>> memfit.check(trainer, "t4").headroom_bytes  # doctest: +SKIP
    """
    trainers = sys.modules.get("transformers.trainer")
    if trainers is None or not isinstance(trainer, trainers.Trainer):
        cls = type(trainer)
        raise InputError(
            f"memfit.check takes a transformers Trainer, not a {cls.__module__.partition('.')[0]}.{cls.__name__}. "
            "Give Lightning callbacks=[memfit.LightningCheck()], and run any other loop as a script: "
            "memfit estimate --device D -- python train.py"
        )
    return importlib.import_module(_TRAINER).check_trainer(trainer, device, memory, host_memory, margin)
