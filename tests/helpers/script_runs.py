"""Run unchanged scripts on the simulated card, beside the figure that each should reach."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from measured_runs import Run, config_folder

import memfit
from memfit.models.sources import find_model

ROOT = Path(__file__).resolve().parents[2]
_JOBS = Path(__file__).with_name("script_jobs")
TRAINER_CARD = "a100-80gb"


@dataclass(frozen=True)
class ScriptResult:
    forecast: dict[str, Any]
    output: str
    peak_ram_bytes: int
    """Of memfit and the script's process together."""


def run_script(folder: Path, card: str, *words: object, steps: str | None = None) -> ScriptResult:
    flags = ["--device", card, "--json", *(["--steps", steps] if steps else [])]
    command = [sys.executable, "-m", "memfit", "estimate", *flags, "--", sys.executable, *map(str, words)]
    with tempfile.TemporaryFile("w+") as report, tempfile.TemporaryFile("w+") as output:
        peak_ram_bytes = _wait_and_sample(psutil.Popen(command, cwd=folder, stdout=report, stderr=output))
        report.seek(0)
        output.seek(0)
        if not (text := report.read()):
            raise subprocess.SubprocessError(f"{command} gave no report:\n{output.read()}")
        return ScriptResult(json.loads(text)["results"][0], output.read(), peak_ram_bytes)


def _wait_and_sample(process: psutil.Popen) -> int:
    peak_bytes = 0
    while True:
        with suppress(psutil.NoSuchProcess):
            family = process, *process.children(recursive=True)
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
        with suppress(psutil.TimeoutExpired):
            process.wait(timeout=0.05)
            return peak_bytes


def has_plain_loop(run: Run) -> bool:
    """Whether plain_loop_job.py can repeat it."""
    is_known = run.tier == "current" and "unrecorded-loop" not in run.differences
    return is_known and not run.is_parallel and "quantize" not in run.options


def printed_by_plain_loop(run: Run) -> int | None:
    """The allocated bytes that the script prints. None if it runs out of memory."""
    arguments = config_folder(run.model), json.dumps(run.options), json.dumps(sorted(run.differences))
    with tempfile.TemporaryDirectory() as folder:
        result = run_script(Path(folder), run.card, _JOBS / "plain_loop_job.py", *arguments, steps="all")
    if result.forecast["out_of_memory"]:
        return None
    return int(re.search(r"allocated bytes: (\d+)", result.output)[1])


def trainer_and_estimate(model: str, options: dict[str, Any]) -> tuple[int, int]:
    """Allocated bytes of a Trainer script, and of `memfit.estimate`."""
    with tempfile.TemporaryDirectory() as folder:
        _write_config(Path(folder), model, options.get("set", {}))
        script = _JOBS / "trainer_job.py"
        result = run_script(Path(folder), TRAINER_CARD, script, folder, json.dumps(options))
    estimate = memfit.estimate(model, device=TRAINER_CARD, **options)
    return result.forecast["peak_allocated_bytes"], estimate.peak_allocated_bytes


def large_trainer(model: str, steps: str | None = None) -> ScriptResult:
    """examples/trainer.py, on a folder that holds only the model's config."""
    with tempfile.TemporaryDirectory() as folder:
        _write_config(Path(folder), model, {})
        return run_script(Path(folder), TRAINER_CARD, ROOT / "examples" / "trainer.py", "--model", folder, steps=steps)


def _write_config(folder: Path, model: str, changes: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(find_model(model).fields | changes))
