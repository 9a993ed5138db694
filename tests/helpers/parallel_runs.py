"""Figures that other people measured on several GPUs, and predictions of them.

They are in tests/accuracy/parallel_measurements.json, where each study names its source and the script that repeats its
job. Its `configs` were retyped from the models' published sizes.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernel_runs import UNITS
from measured_runs import CONFIGS

import memfit

EXACT_TOLERANCE = 0.01

_ROOT = Path(__file__).parents[2]
_FIGURES = json.loads((_ROOT / "tests" / "accuracy" / "parallel_measurements.json").read_text(encoding="utf-8"))
assert _FIGURES["format"] == 1
STUDIES: dict[str, dict[str, Any]] = _FIGURES["studies"]
_GPUS_PER_MACHINE = 8


@dataclass(frozen=True)
class Run:
    study: str
    id: str
    card: str
    devices: int
    measured_bytes: dict[str, float]
    """`allocated`, `reserved` or `device`, which is what nvidia-smi shows."""
    options: dict[str, Any] = field(default_factory=dict)
    is_exact: bool = False
    obstacle: str = ""
    """Why it cannot be repeated."""

    def forecast(self, releases: Path | None = None, stdout: Any = subprocess.DEVNULL) -> memfit.Forecast:
        """The packages in the folder `releases` come before installed ones."""
        path = [f"PYTHONPATH={releases}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"] if releases else []
        local = min(self.devices, _GPUS_PER_MACHINE)
        launcher = "-m", "torch.distributed.run", f"--nnodes={self.devices // local}", f"--nproc-per-node={local}"
        with tempfile.TemporaryDirectory() as model:
            Path(model, "config.json").write_text(json.dumps((CONFIGS | _FIGURES["configs"])[self.options["model"]]))
            job = _ROOT / STUDIES[self.study]["job"], json.dumps(self.options | {"model": model})
            command, steps = [*path, sys.executable, *launcher, *job], STUDIES[self.study].get("steps")
            return memfit.estimate_script(command, self.card, steps=steps, timeout=3600, stdout=stdout)

    def errors(self, forecast: memfit.Forecast) -> dict[str, float]:
        """Of the highest figure that any rank has."""
        device_bytes = max((rank.peak_device_bytes for rank in forecast.ranks), default=forecast.peak_device_bytes)
        predicted_bytes = {
            "allocated": max(each.peak_allocated_bytes for each in (forecast, *forecast.ranks)),
            "reserved": device_bytes - forecast.device.outside_bytes,
            "device": device_bytes,
        }
        return {name: predicted_bytes[name] / size_bytes - 1 for name, size_bytes in self.measured_bytes.items()}


def _run(name: str, study: dict[str, Any], measured: dict[str, float], **row: Any) -> Run:
    measured_bytes = {figure: size * UNITS[study["unit"]] for figure, size in measured.items()}
    options = study.get("options", {}) | row.pop("options", {})
    return Run(name, **{"card": study["card"]} | row, measured_bytes=measured_bytes, options=options)


RUNS = {row["id"]: _run(name, study, **row) for name, study in STUDIES.items() for row in study["rows"]}
