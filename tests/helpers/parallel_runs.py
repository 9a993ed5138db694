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

from kernel_runs import UNITS, read_bytes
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

    def predict(self, releases: Path | None = None) -> tuple[dict[str, float], str]:
        """The error of each figure, and the verdict. The packages in `releases` come before installed ones."""
        path = os.pathsep.join([*[str(releases)] * bool(releases), os.environ.get("PYTHONPATH", "")])
        with tempfile.TemporaryDirectory() as model:
            Path(model, "config.json").write_text(json.dumps((CONFIGS | _FIGURES["configs"])[self.options["model"]]))
            run = self._on_its_own if STUDIES[self.study].get("installs_simulator") else self._as_script
            predicted_bytes, verdict = run(_ROOT / STUDIES[self.study]["job"], self.options | {"model": model}, path)
        return {name: predicted_bytes[name] / size - 1 for name, size in self.measured_bytes.items()}, verdict

    def _as_script(self, job: Path, options: dict[str, Any], path: str) -> tuple[dict[str, int], str]:
        """Each figure is the highest that any rank has."""
        local = min(self.devices, _GPUS_PER_MACHINE)
        launcher = "-m", "torch.distributed.run", f"--nnodes={self.devices // local}", f"--nproc-per-node={local}"
        command = [f"PYTHONPATH={path}", sys.executable, *launcher, job, json.dumps(options)]
        steps = STUDIES[self.study].get("steps")
        forecast = memfit.estimate_script(command, self.card, steps=steps, stdout=subprocess.DEVNULL)
        device_bytes = max(each.peak_device_bytes for each in (forecast, *forecast.ranks))
        return {
            "allocated": max(each.peak_allocated_bytes for each in (forecast, *forecast.ranks)),
            "reserved": device_bytes - forecast.device.outside_bytes,
            "device": device_bytes,
        }, forecast.verdict

    def _on_its_own(self, job: Path, options: dict[str, Any], path: str) -> tuple[dict[str, int], str]:
        command = [sys.executable, "-W", "ignore", job, json.dumps([options | {"devices": self.devices}]), self.card]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
        return {"allocated": read_bytes(output)[0]}, output.split("verdict:")[1].strip()


def _run(name: str, study: dict[str, Any], measured: dict[str, float], **row: Any) -> Run:
    measured_bytes = {figure: size * UNITS[study["unit"]] for figure, size in measured.items()}
    options = study.get("options", {}) | row.pop("options", {})
    return Run(name, **{"card": study["card"]} | row, measured_bytes=measured_bytes, options=options)


RUNS = {row["id"]: _run(name, study, **row) for name, study in STUDIES.items() for row in study["rows"]}
