"""`metrics.jsonl`, with one line for each step and each evaluation, and TensorBoard."""

import importlib.util
import json
import math
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

from memfit.core.errors import InputError
from memfit.core.units import ceil_div

METRICS_FILE, TENSORBOARD_FOLDER = "metrics.jsonl", "tensorboard"

_LOSSES_KEPT = 500
_STEP_KEYS = {"step", "epoch", "loss", "lr", "tokens", "seconds", "memory_bytes"}


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs that package. Run: pip install 'memfit[tensorboard]'")


class MetricsLog:
    def __init__(self, folder: Path, steps_done: int, tensorboard: bool) -> None:
        """What a killed run logged after its last checkpoint is dropped, since those steps are taken again."""
        path = folder / METRICS_FILE
        self._file = path.open("ab", buffering=0)
        self._file.truncate(_bytes_up_to(path, steps_done) if steps_done else 0)
        self._unwritten = bytearray()
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / TENSORBOARD_FOLDER), purge_step=steps_done + 1)

    def write(self, step: int, figures: dict[str, float]) -> None:
        """Lines that the disk refuses wait for the next call."""
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        self._unwritten += json.dumps({"step": step, **finite}).encode() + b"\n"
        while self._unwritten:
            del self._unwritten[: self._file.write(self._unwritten)]
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)

    def close(self) -> None:
        for each in filter(None, (self._file, self._board)):
            with suppress(OSError):  # A log is no reason for a run to fail.
                each.close()


def is_own_log(path: Path) -> bool:
    """Other tools write a file of this name too. An empty one is that of a run that took no step."""
    with suppress(OSError, ValueError, TypeError, KeyError), path.open("rb") as file:
        whole = (line for line in file if line.endswith(b"\n") or not line.startswith(b'{"step": '))
        for figures in map(json.loads, whole):
            if figures["step"] or "eval_loss" not in figures:
                return set(figures) == _STEP_KEYS
        return True
    return False


def read_losses(folder: Path) -> tuple[tuple[int, float], ...]:
    """Each step's training loss, or the means of equal runs of steps. A curve is no reason for a run to fail."""
    losses = []
    with suppress(OSError, ValueError, KeyError, AttributeError), (folder / METRICS_FILE).open("rb") as file:
        for figures in map(json.loads, file):
            if figures.get("loss") is not None:
                losses.append((figures["step"], figures["loss"]))
    stretch = ceil_div(len(losses), _LOSSES_KEPT) or 1
    runs = (losses[start : start + stretch] for start in range(0, len(losses), stretch))
    return tuple((run[-1][0], statistics.fmean(loss for _, loss in run)) for run in runs)


def _bytes_up_to(path: Path, step: int) -> int:
    size_bytes = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            size_bytes += len(line)
    return size_bytes
