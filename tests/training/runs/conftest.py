import json
import random

import pytest

import memfit
from memfit.training.stepper import Stepper

BYTE_LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "attention_dropout": 0.2,
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MEMFIT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def no_forecast(monkeypatch):
    """It takes a process of its own, and most of these tests are not about it."""
    monkeypatch.setattr("memfit.api.train._check_fit", lambda *_: None)
    monkeypatch.setattr("memfit.api.train._warm_up_simulator", lambda: None)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A folder with the config `tiny`, and `notes.txt`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps(BYTE_LLAMA))
    words = random.Random(0).choices(["the", "card", "is", "full", "again", "today\n"], k=3000)
    (tmp_path / "notes.txt").write_text(" ".join(words))
    return tmp_path


@pytest.fixture
def train(here, no_forecast):
    def run(output="out", model="tiny", data="notes.txt", **options):
        usual = {"tokenizer": "bytes", "from_scratch": model == "tiny", "seq": 32, "batch": 4, "steps": 6, "lr": 1e-2}
        return memfit.train(model, data, output, "cpu", **{"quiet": True} | usual | options)

    return run


@pytest.fixture
def before_step(monkeypatch):
    """Has something happen once, as a step begins."""
    take = Stepper.take

    def arrange(number, event):
        def interrupted(stepper, steps_done):
            if steps_done + 1 == number:
                monkeypatch.setattr(Stepper, "take", take)
                event()
            return take(stepper, steps_done)

        monkeypatch.setattr(Stepper, "take", interrupted)

    return arrange
