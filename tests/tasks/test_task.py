"""A task is one file, and no other file knows a task by its name."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import memfit
from memfit.core.job import TASKS
from memfit.tasks.base.task import inferable_tasks

PACKAGE = Path(memfit.__file__).parent

NEW_TASK = '''
"""A language model with a loss, an input and a metric of its own."""

from memfit.tasks.base.metrics import Scorer
from memfit.tasks.causal_lm import CausalLM


class Rows(Scorer):
    def add(self, indices, batch, output):
        self.scored += [{"tokens": float(len(row))} for row in batch["input_ids"]]


class PenalisedLM(CausalLM):
    def forward(self, model, /, **inputs):
        output = model(**inputs)
        output.loss = output.loss + 100 + 0 * output.logits.repeat(1, 1, 64).square().mean()
        return output

    def scorer(self, evaluation):
        return Rows()


TASK = PenalisedLM()
'''

USE = """
import contextlib, io, sys
import memfit
from memfit.cli.main import main


def said(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        with contextlib.suppress(SystemExit):
            main(list(words))
    return "".join(out.getvalue().split())


if __name__ == "__main__":
    model, job = sys.argv[1], {"task": "penalised-lm", "seq": 32, "batch": 2}
    assert "penalised-lm" in said("estimate", "--help")
    assert "penalised-lm" in said("estimate", model, "--device", "t4", "--task", "penalized")
    forecast, plain = (memfit.estimate(model, "t4", **job | {"task": task}) for task in ("penalised-lm", None))
    assert (forecast.job.task, plain.job.task) == ("penalised-lm", "causal-lm")
    assert forecast.peak_allocated_bytes > plain.peak_allocated_bytes + 2 * 32 * 512 * 64 * 4
    memfit.plan(model, "t4", global_batch=2, **job).save("plan.json")
    assert "torch" not in sys.modules

    measured = memfit.measure(model, "cpu", **job)
    assert measured.failure is None and abs(measured.error) < 0.05
    options = {"tokenizer": "bytes", "from_scratch": True, "steps": 2, "eval_share": 0.2, "quiet": True}
    run = memfit.train(model, "notes.txt", "out", "cpu", **job, **options)
    assert run.job.task == "penalised-lm" and run.loss > 100 and run.metrics["loss"] > 100
    assert 0 < run.metrics["tokens"] <= 32
"""


@pytest.mark.slow
def test_a_new_task_is_one_file(tmp_path, model_folder):
    shutil.copytree(PACKAGE, tmp_path / "memfit")
    (tmp_path / "memfit/tasks/penalised_lm.py").write_text(NEW_TASK)
    (tmp_path / "use.py").write_text(USE)
    (tmp_path / "notes.txt").write_text("the card is full again\n" * 100)
    variables = {"PYTHONPATH": str(tmp_path), "MEMFIT_CACHE": str(tmp_path / "cache"), "COLUMNS": "400"}
    command = [sys.executable, "use.py", model_folder()]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_no_code_names_a_task():
    found = [
        f"{file.relative_to(PACKAGE)}:{node.lineno}"
        for file in PACKAGE.rglob("*.py")
        if any(f'"{name}"' in file.read_text(encoding="utf-8") for name in TASKS)
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in list(TASKS)
    ]
    assert not found, "Ask the Task for what differs."


def test_each_task_is_named_after_its_file_and_has_a_priority_of_its_own():
    assert [task.name for task in TASKS.values()] == list(TASKS)
    priorities = [task.priority for task in inferable_tasks()]
    assert len(set(priorities)) == len(priorities)
