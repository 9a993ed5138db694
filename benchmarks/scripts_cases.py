"""Run unchanged scripts on the simulated card, beside the figure that each should reach."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from reference_runs import DATA, Run

import memfit
from memfit.models.sources import find_model

ROOT = Path(__file__).resolve().parents[1]
TRAINER_CARD = "a100-80gb"
_CAUSAL = {"task": "causal-lm", "batch": 2, "seq": 1024}
_ENCODER = {"batch": 16, "seq": 384}
_SEQ2SEQ = {"task": "seq2seq", "batch": 8, "seq": 512, "target_seq": 128}
TRAINER_JOBS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("gpt2", _CAUSAL | {"precision": "fp32"}),
    ("llama-3.2-1b", _CAUSAL | {"precision": "bf16"}),
    ("llama-3.2-1b", _CAUSAL | {"precision": "amp-bf16", "optimizer": "adamw-8bit", "grad_accum": 2}),
    ("llama-3.2-1b", _CAUSAL | {"precision": "amp-bf16", "lora": 16, "quantize": "nf4"}),
    ("qwen2.5-0.5b", _CAUSAL | {"precision": "amp-fp16", "checkpointing": True}),
    ("gemma-3-1b", _CAUSAL | {"precision": "bf16", "lora": 16}),
    ("mixtral-8x7b", _CAUSAL | {"precision": "bf16", "set": {"num_hidden_layers": 2}}),
    ("roberta-base", _ENCODER | {"task": "masked-lm", "precision": "amp-fp16"}),
    ("bert-base", _ENCODER | {"task": "sequence-classification", "precision": "fp32"}),
    ("distilbert-base", _ENCODER | {"task": "question-answering", "precision": "amp-bf16"}),
    ("flan-t5-base", _SEQ2SEQ | {"precision": "bf16", "optimizer": "adafactor"}),
    ("bart-base", _SEQ2SEQ | {"precision": "amp-fp16"}),
    ("vit-base", {"task": "image-classification", "batch": 32, "precision": "amp-bf16"}),
)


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


def is_rebuilt(run: Run) -> bool:
    """The condition at the top of rerun.py."""
    is_plain = bool(run.loop) and not run.parallel and not run.quantize
    return run.tier == "current" and is_plain and run.task in ("causal-lm", "base-model")


def rerun(run: Run) -> int | None:
    """The allocated bytes that rerun.py prints. None if it runs out of memory."""
    with tempfile.TemporaryDirectory() as folder:
        result = run_script(Path(folder), run.card, DATA / "rerun.py", run.id, steps="all")
    if result.forecast["out_of_memory"]:
        return None
    (line,) = (line for line in result.output.splitlines() if line.startswith('{"allocated_bytes"'))
    return json.loads(line)["allocated_bytes"]


def trainer_and_estimate(model: str, options: dict[str, Any]) -> tuple[int, int]:
    """Allocated bytes of a Trainer script, and of `memfit.estimate`."""
    with tempfile.TemporaryDirectory() as folder:
        _write_config(Path(folder), model, options.get("set", {}))
        script = Path(__file__).with_name("scripts_trainer_job.py")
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
