"""`memfit.estimate_script` and `memfit.check`."""

import dataclasses
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import IO, Any

from memfit.api.request import LINK_OPTIONS, given
from memfit.core.allocator_settings import SETTINGS_VARIABLES, AllocatorSettings
from memfit.core.catalogue import find_device
from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.options import naming_flag
from memfit.core.units import parse_count
from memfit.process.lazy import lazy_imports
from memfit.scripts.command import Command, Order, Steps
from memfit.scripts.launch import run_script

with lazy_imports():
    from memfit.scripts.check.trainer import check_trainer

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def estimate_script(
    command: str | Sequence[str | os.PathLike[str]],
    device: str | Device | None = None,
    *,
    memory: str | int | None = None,
    host_memory: str | int | None = None,
    margin: str | int | None = None,
    devices: int | str | None = None,
    steps: int | str | None = None,
    timeout: float | str | None = None,
    alloc_conf: str | None = None,
    stdout: IO[Any] | int | None = None,
    link: str | None = None,
    network: str | None = None,
) -> Forecast:
    """Run a training script, unchanged, on a simulated GPU, and predict its memory.

    It is stopped once its peak has settled, unless `steps` is a number or "all". `forecast.script` says how far
    it ran and what else was seen. Its output goes where this process's does, or to the file `stdout`.
    After `timeout` seconds it is stopped wherever it is, and the verdict is `unknown`. On Ctrl-C, the
    KeyboardInterrupt has such a `forecast`.
    Under a launcher it runs as rank 0, and again as each rank that may need more. `devices` is how many GPUs there are.

        >>> memfit.estimate_script("python train.py --epochs 3", "a100-40gb").fits
        True
    """
    script = Command.read(command)
    card = find_device(device, memory, host_memory, given({"link": link, "network": network}, LINK_OPTIONS), margin)
    if card.backend == "cpu":
        raise InputError("--device: a script runs on a simulated GPU. Give one from `memfit devices`.")
    if alloc_conf is not None:
        with naming_flag("alloc_conf"):
            settings = dict.fromkeys(SETTINGS_VARIABLES, str(AllocatorSettings.parse(alloc_conf)))
        script = dataclasses.replace(script, variables=script.variables | settings)
    with naming_flag("devices"):
        cards = None if devices is None else parse_count(devices)
    order = Order(script, card, _read_steps(steps), cards=cards, timeout_seconds=_read_timeout(timeout))
    return run_script(order, stdout)


def check(
    trainer: Any,
    device: str | Device | None = None,
    *,
    memory: str | int | None = None,
    host_memory: str | int | None = None,
    margin: str | int | None = None,
) -> Forecast:
    """Predict the memory of `trainer.train()`, and raise DoesNotFitError if it will not fit, or if that is unknown.

    A copy of the trainer, without its weights, runs on a simulated GPU in another process. With no `device`, that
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
    return check_trainer(trainer, (device, memory, host_memory, margin))


def _read_steps(steps: int | str | None) -> Steps:
    if steps is None:
        return None
    with naming_flag("steps"):
        return "all" if str(steps).strip().lower() == "all" else parse_count(steps)


def _read_timeout(timeout: float | str | None) -> float:
    if timeout is None:
        return math.inf
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(|s|m|min|h)", str(timeout).strip())
    if not match or not float(match[1]):
        raise InputError(f"--timeout: {timeout!r} is not a time above zero. Give seconds, or a time such as 10m or 1h.")
    return float(match[1]) * _SECONDS[match[2]]
