"""Figures that other people measured with kernel libraries and torch.compile, and predictions of them.

They are in tests/accuracy/kernel_measurements.json, where each study names its source. `ops` are single layers and
losses, and `runs` are whole training runs.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import memfit
from memfit.core.device import Device
from memfit.core.errors import MemfitError
from memfit.core.units import GIB, MIB

OP_JOB = Path(__file__).with_name("script_jobs") / "op_job.py"
KERNEL_JOB = OP_JOB.with_name("kernel_job.py")
EXACT_TOLERANCE = 0.005

_FIGURES = json.loads((Path(__file__).parents[1] / "accuracy" / "kernel_measurements.json").read_text(encoding="utf-8"))
assert _FIGURES["format"] == 1
UNITS = {"bytes": 1, "MiB": MIB, "GiB": GIB, "GB": 10**9}


class Row(NamedTuple):
    options: dict[str, Any]
    swept: str
    """The option that differs between its points."""
    measured_bytes: dict[Any, float]

    @property
    def points(self) -> list[dict[str, Any]]:
        return [self.options | {self.swept: value} for value in self.measured_bytes]


@dataclass(frozen=True)
class Study:
    source: str
    gpu: str
    card: str
    """The nearest in memfit's catalogue."""
    figure: str
    note: str
    rows: list[Row]
    releases: dict[str, str] = field(default_factory=dict)
    is_exact: bool = False
    """Its job and its library's release are known."""
    obstacle: str = ""
    """Why it cannot be repeated."""


def _study(unit: str, rows: list[dict[str, Any]], options: dict[str, Any] | None = None, **fields: Any) -> Study:
    read = [
        Row((options or {}) | row["options"], row["swept"], {x: y * UNITS[unit] for x, y in row["points"]})
        for row in rows
    ]
    return Study(rows=read, **fields)


OPS, RUNS = ({name: _study(**study) for name, study in _FIGURES[part].items()} for part in ("ops", "runs"))


def simulated_output(card: str | Device, command: Sequence[object], releases: Path | None = None) -> str:
    """What Python prints on the simulated card. The packages in the folder `releases` come before installed ones."""
    path = [f"PYTHONPATH={releases}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"] if releases else []
    with tempfile.TemporaryFile("w+") as output:
        try:
            memfit.estimate_script([*path, sys.executable, *map(str, command)], card, steps="all", stdout=output)
        except MemfitError as error:
            error.add_note(_read(output))
            raise
        return _read(output)


def predict_script(name: str, card: Device) -> dict[str, int]:
    """One of the GPU check's."""
    return json.loads(re.findall("^peaks: (.*)", simulated_output(card, [KERNEL_JOB, name]), re.MULTILINE)[0])


def read_bytes(output: str) -> list[int]:
    return [int(found) for found in re.findall(r"^measured bytes: (\d+)$", output, re.MULTILINE)]


def printed_bytes(card: str | Device, command: Sequence[object], releases: Path | None = None) -> list[int]:
    return read_bytes(simulated_output(card, command, releases))


def _read(file: Any) -> str:
    file.seek(0)
    return file.read()
