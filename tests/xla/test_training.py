"""Runs on XLA beside the same runs on the CPU."""

import json
import math
from pathlib import Path

import pytest
import torch
from corpora import MODELS, Bench, sentence, word_tokenizer
from PIL import Image
from safetensors.torch import load_file

import memfit
from memfit.core.job import Job
from memfit.models.sources import ModelSource
from memfit.tasks.base.batches import Extent
from memfit.tasks.base.resolve import resolve
from memfit.training.xla.shapes import fixed_shape

# Seven rows of different lengths, in batches of three: every third step is short.
LINES = "\n".join(sentence(row, 2 + 2 * row) for row in range(7))
PAIRS = [{"source": sentence(row, 3 + row), "target": sentence(-row, 1 + row)} for row in range(7)]
CLASSES = [{"text": sentence(row, 3 + row), "label": row % 3} for row in range(7)]
SCORES = [{"text": sentence(row, 3 + row), "label": row / 4} for row in range(7)]
QUESTIONS = [
    {"question": "w1", "context": "w2 " + sentence(row, 2 * row), "answers": {"text": ["w2"], "answer_start": [0]}}
    for row in range(7)
]
DROPOUTS = {
    "bert": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
    "gpt2": ("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    "t5": ("dropout_rate",),
}
SMALL_BYTE_LM = {"n_embd": 32, "n_inner": 64, "n_layer": 1, "n_head": 2}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("memfit.api.train._check_fit", lambda *_: None)


def trainer(model_type, content, fields=None, **usual):
    """Saves a tiny model and its data, and returns a function that trains it."""
    one_layer = {"num_hidden_layers": 1} if "num_hidden_layers" in MODELS[model_type] else {}
    config = MODELS[model_type] | one_layer | dict.fromkeys(DROPOUTS.get(model_type, ()), 0.0) | (fields or {})
    torch.manual_seed(0)
    source = ModelSource({"model_type": model_type} | config)
    resolve(source, Job(model_type, task=usual.get("task"))).build_model().save_pretrained("start")
    if model_type != "vit":
        word_tokenizer(model_type).save_pretrained("start")
    data = content if isinstance(content, Path) else Bench(Path()).write(content)
    # With the usual eps, Adam makes a full step out of the rounding in a gradient that is zero.
    defaults = {"batch": 3, "steps": 7, "lr": 1e-2, "warmup": 2, "optimizer_arg": {"eps": 1e-4}, "quiet": True}
    defaults |= {"line_by_line": content is LINES, "eval_data": data, "eval_every": 100}

    def train(device, output=None, **options):
        return memfit.train("start", data, output or device, device, **defaults | usual | options)

    return train


def losses(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def weights(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def assert_same_training(one, other, tolerance=1e-4):
    assert losses(one) == pytest.approx(losses(other), rel=tolerance)
    start, ours, theirs = weights("start"), weights(one), weights(other)
    assert ours.keys() == theirs.keys()
    shared = {name: start[name] if name in start and start[name].shape == ours[name].shape else 0 for name in ours}
    update = torch.cat([(theirs[name] - shared[name]).flatten() for name in ours])
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).norm() < 10 * tolerance * update.norm()


def assert_steady(run, graphs_per_step=1):
    assert (run.xla.last_compiling_step or 0) <= run.resumed_from_step + 3
    assert run.xla.host_ops == {}
    assert run.xla.transfers_from_device == run.xla.steps
    if graphs_per_step:
        assert run.xla.executions == graphs_per_step * run.xla.steps


def pictures():
    for row in range(7):
        Path("pictures", "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (30 * row, 200 - 20 * row, 9)).save(f"pictures/{'ab'[row % 2]}/{row}.png")
    return Path("pictures")


CASES = {
    "tied weights": ("gpt2", LINES, {"weight_decay": 0.1}),
    "packing": ("llama", LINES, {"packing": True, "seq": 16, "batch": 4}),
    "masked-lm": ("bert", LINES, {"task": "masked-lm"}),
    "seq2seq": ("t5", PAIRS, {"target_seq": 8}),
    "classes": ("gpt2", CLASSES, {"task": "sequence-classification"}),
    "regression": ("bert", SCORES, {"task": "sequence-classification"}),
    "questions": ("bert", QUESTIONS, {"task": "question-answering"}),
    "images": ("vit", None, {}),
    "lora": ("llama", LINES, {"lora": 2, "lora_extra_modules": "lm_head"}),
    "checkpoints with frozen inputs": ("vit", None, {"checkpointing": True, "lora": 2, "lora_targets": "all-linear"}),
    "checkpoints in two stacks": ("t5", PAIRS, {"checkpointing": True, "target_seq": 8, "eval_data": None}),
    "sgd": ("llama", LINES, {"optimizer": "sgd", "optimizer_arg": {"momentum": 0.9}}),
    "adafactor": ("llama", LINES, {"optimizer": "adafactor", "optimizer_arg": {}}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_and_scores_as_the_cpu_does_with_one_graph(case):
    model_type, content, options = CASES[case]
    train = trainer(model_type, content or pictures(), **options)
    on_cpu, on_xla = train("cpu"), train("xla")
    assert_same_training("xla", "cpu")
    assert on_xla.metrics == pytest.approx(on_cpu.metrics, rel=1e-3, abs=1e-5)
    assert_steady(on_xla)
    assert on_cpu.xla is None


def test_accumulation_has_no_new_graph_for_a_short_step():
    train = trainer("llama", LINES, batch=2, grad_accum=3)
    train("cpu")
    assert_steady(train("xla"), graphs_per_step=None)
    assert_same_training("xla", "cpu")


@pytest.mark.parametrize("precision", ["amp-bf16", "bf16"])
def test_bf16(precision):
    train = trainer("llama", LINES, precision=precision)
    train("cpu")
    assert_steady(train("xla"))
    assert losses("xla") == pytest.approx(losses("cpu"), rel=0.02)


def test_checkpointing_draws_the_same_dropout_again():
    train = trainer("gpt2", LINES, {"resid_pdrop": 0.3})
    train("xla", "plain")
    assert_steady(train("xla", checkpointing=True))
    assert_same_training("xla", "plain")


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=["whole", "lora"])
def test_a_resumed_run_with_dropout_reaches_the_same_bits(options):
    train = trainer("llama", LINES, {"attention_dropout": 0.3}, lr_schedule="constant", **options)
    unbroken = train("xla", "unbroken")
    train("xla", steps=3)
    assert_steady(train("xla", resume=True))
    assert all(torch.equal(ours, weights("unbroken")[name]) for name, ours in weights("xla").items())
    assert memfit.evaluate("xla", device="xla", quiet=True)[0].metrics == pytest.approx(unbroken.metrics, rel=1e-5)


def test_a_run_moves_between_the_cpu_and_xla():
    train = trainer("gpt2", LINES, lr_schedule="constant")
    train("cpu")
    for device, steps in (("cpu", 2), ("xla", 5), ("cpu", 7)):
        train(device, "moved", steps=steps, resume=True)
    assert_same_training("moved", "cpu")


def test_the_loss_of_byte_lm_falls_as_on_the_cpu():
    """Its dropout is drawn differently there."""
    Path("notes.txt").write_text("the card is full again today\n" * 100)
    options = {"set": SMALL_BYTE_LM, "seq": 32, "batch": 16, "steps": 40, "lr": 1e-2, "quiet": True}
    on_cpu, on_xla = (memfit.train("byte-lm", "notes.txt", device, device, **options) for device in ("cpu", "xla"))
    assert on_xla.loss == pytest.approx(on_cpu.loss, rel=0.05) and on_xla.loss < math.log(256) / 2
    assert_steady(on_xla)
    assert not any("recompiling" in note for note in on_xla.notes)


def test_it_warns_once_when_graphs_keep_changing():
    train = trainer("bart", PAIRS, {"encoder_layers": 3, "encoder_layerdrop": 0.5}, eval_data=None, lora=1)
    run = train("xla", lora_targets="fc1", target_seq=8)
    assert run.xla.last_compiling_step > 3
    assert sum("XLA keeps recompiling" in note and "LayerDrop" in note for note in run.notes) == 1


def test_rows_are_not_added_where_a_batch_norm_would_count_them():
    config = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    model = resolve(ModelSource(config), Job("resnet", image_size=8)).build_model()
    batch, extent = {"pixel_values": torch.ones(2, 3, 8, 8), "labels": torch.tensor([0, 1])}, Extent(None, None, False)
    assert fixed_shape(model, batch, 3, extent)["labels"].tolist() == [0, 1]
    assert fixed_shape(model.eval(), batch, 3, extent)["labels"].tolist() == [0, 1, -100]
