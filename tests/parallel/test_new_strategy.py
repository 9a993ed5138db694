"""A new strategy is one file. These tests add one to a copy of the package, and change nothing else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranked
from corpora import sentence

import memfit

SPARE_BYTES = 2**24
STRATEGY = f"""
from contextlib import contextmanager

from memfit.parallel.strategy import Strategy, Wrapper


class Averaged(Wrapper):
    def __init__(self, model, device, count):
        import torch

        self.model, self.count = model, count
        self.spare = torch.empty({SPARE_BYTES}, dtype=torch.uint8, device=device)

    @contextmanager
    def micro_batch(self, is_last):
        import torch.distributed as dist

        yield
        for weight in self.model.parameters() if is_last else ():
            dist.all_reduce(weight.grad.div_(self.count))


class ByHand(Strategy):
    def wrap(self, model, job, device, ranks, move):
        return Averaged(model, device, self.mesh().data)


STRATEGY = ByHand
"""
FLAGS = "--device", "cpu", "--devices", 2, "--parallel", "by-hand", "--batch", 2, "--seq", 8, "--json"


@pytest.fixture
def python(tmp_path):
    package = shutil.copytree(Path(memfit.__file__).parent, tmp_path / "copy" / "memfit")
    (package / "parallel" / "strategies" / "by_hand.py").write_text(STRATEGY)

    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        done = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_recipe_takes_it_without_importing_torch(python):
    program = """if True:
        import sys, memfit
        for name in ("by-hand", "ddp", "fsdp", "pipeline"):
            print(*memfit.Recipe(devices=4, parallel=name).mesh[:3])
        assert "torch" not in sys.modules
    """
    assert python("-c", program).splitlines() == ["4 1 1", "4 1 1", "1 4 1", "1 1 4"]
    assert "by-hand" in python("-m", "memfit", "estimate", "--help")


@pytest.mark.slow
def test_estimate_measure_and_train_run_it(python, tmp_path):
    model = ranked.model_folder(tmp_path, "llama", "CausalLM")
    [forecast] = json.loads(python("-m", "memfit", "estimate", model, *FLAGS))["results"]
    alone = memfit.estimate(model, "cpu", batch=2, seq=8)
    assert forecast["peak_allocated_bytes"] - alone.peak_allocated_bytes == pytest.approx(SPARE_BYTES, rel=0.01)

    [measured] = json.loads(python("-m", "memfit", "measure", model, *FLAGS))["results"]
    assert measured["peak_allocated_bytes"] == pytest.approx(forecast["peak_allocated_bytes"], rel=0.01)

    (data := tmp_path / "text.txt").write_text(sentence(0, 400))
    job = "--data", data, "--steps", 2, "--optimizer", "sgd", "--lr", 0.05, "--output", tmp_path / "two"
    python("-m", "memfit", "train", model, *FLAGS, *job)
    options = {"steps": 2, "optimizer": "sgd", "lr": 0.05, "batch": 4, "seq": 8}
    ranked.train(options | {"model": model, "data": data, "output": tmp_path / "one"})
    assert ranked.update_error(model, tmp_path / "one", tmp_path / "two") < 1e-4
