"""Kill `memfit train` with SIGKILL at random moments, resume it, and compare its weights with an unbroken run's."""

import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

STEPS = 40
# The forecast is left out, since it would take most of the time and changes nothing on the disk.
_TRAIN = f"""
import sys, memfit, memfit.api.train as api
api._check_fit = api._warm_up_simulator = lambda *_: None
memfit.train("byte-lm", "notes.txt", sys.argv[1], "cpu", quiet=True, resume=True, steps={STEPS}, save_every=3,
             batch=4, grad_accum=2, seq=64, lr=1e-3, warmup=4, eval_share=0.01, eval_every=10,
             set=dict(n_layer=2, n_embd=64, n_inner=256))
"""


@dataclass(frozen=True)
class Kills:
    kills: int
    while_saving: int
    """Those that left a checkpoint half written or half removed."""
    matches: int


def killed_runs_match(folder: Path, kills: int, while_saving: int) -> Kills:
    """The first `while_saving` kills wait for a save to begin. The others fall anywhere in the run."""
    rng = random.Random(0)
    (folder / "notes.txt").write_bytes(Path(random.__file__).read_bytes())
    process = _start(folder, "whole")
    _wait_until(process, lambda: (folder / "whole" / "metrics.jsonl").exists())
    start = time.monotonic()
    _wait_until(process, lambda: (folder / "whole" / "config.json").exists())
    run_seconds = time.monotonic() - start
    process.wait()
    expected = (folder / "whole" / "model.safetensors").read_bytes()
    killed = torn = matches = 0
    while killed < kills:
        output = folder / f"run-{rng.getrandbits(32)}"
        process = _start(folder, output.name)
        _wait_until(process, (output / "metrics.jsonl").exists)
        time.sleep(rng.uniform(0, run_seconds * (0.5 if killed < while_saving else 1)))
        if killed < while_saving:
            _wait_until(process, lambda output=output: _is_saving(output))
        process.kill()
        if process.wait() >= 0:  # It had finished first.
            continue
        killed, torn = killed + 1, torn + _is_saving(output)
        matches += _start(folder, output.name).wait() == 0 and (output / "model.safetensors").read_bytes() == expected
    return Kills(kills, torn, matches)


def _start(folder: Path, output: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-c", _TRAIN, output], cwd=folder)


def _is_saving(output: Path) -> bool:
    return any(output.glob(".memfit-partial-*"))


def _wait_until(process: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.001)
