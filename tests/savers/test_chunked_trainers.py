"""Real trainers get the plain model's updates and metrics, and never make the logits while they train."""

import os
import subprocess
import sys

import chunked_training
import pytest
import torch
from chunking import error

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, chunked_training.__file__, str(folder)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return torch.load(folder / "found.pt")


@pytest.mark.parametrize("case", chunked_training.CASES)
def test_trainers(found, case):
    if case.startswith("SFTTrainer") and case not in found:
        pytest.skip("trl is not installed")
    ours, plain = found[case]
    tolerance = 0.05 if "bf16" in case else 1e-4
    assert ours["reads"] == 0
    assert error(ours["training"], plain["training"]) < tolerance
    assert ours["evaluation"] == pytest.approx(plain["evaluation"], rel=tolerance)
