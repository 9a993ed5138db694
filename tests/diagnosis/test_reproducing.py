"""With a model: the hidden settings are found, the fixes fit, and where nothing can be vouched for, none is given."""

import json
import re

import pytest
import torch
from memory_errors import message, predicted_message, traceback

import memfit
from memfit.core.units import GIB, MIB
from memfit.diagnosis.messages import Figures
from memfit.diagnosis.reproducing.setups import as_found, infer_gpu
from memfit.measurement.steps import measure_trial
from memfit.training.step import TrainingStep

WIDE = {"hidden_size": 512, "intermediate_size": 4096, "vocab_size": 256000, "max_position_embeddings": 8192}
BANNER = "  Instantaneous batch size per device = 4\n  Gradient Accumulation steps = 2\n"


@pytest.fixture
def model(model_folder):
    return model_folder(**WIDE, num_key_value_heads=4)


def failure(model, **options):
    forecast = memfit.estimate(model, "t4", **{"batch": 4, "precision": "amp-fp16"} | options)
    assert forecast.out_of_memory
    return predicted_message(forecast)


@pytest.mark.slow
def test_the_length_and_precision_are_found_and_the_fixes_fit(model, run, tmp_path):
    (tmp_path / "log").write_text(BANNER + failure(model, seq=1536, grad_accum=2))
    status, out, _ = run("explain", tmp_path / "log", "--model", model, "--json", "-o", tmp_path / "plan.json")
    result = json.loads(out)
    (match,) = result["reproduction"]["matches"]
    assert (status, result["seq"], match["options"], match["is_exact"]) == (0, 1536, {"precision": "amp-fp16"}, True)
    assert (result["cause"], result["reproduction"]["device"]["name"]) == ("logits", "t4")
    assert {(fix["batch"] * fix["recipe"]["grad_accum"], fix["seq"], fix["fits"]) for fix in result["results"]} == {
        (8, 1536, True)
    }
    assert memfit.estimate(plan=tmp_path / "plan.json", device="t4").verdict == "fits"


@pytest.mark.slow
def test_the_report_shows_both_failures_and_lines_that_run(model, run, tmp_path):
    (tmp_path / "log").write_text(failure(model, batch=1, seq=8192, attention="eager", set={"num_attention_heads": 64}))
    flags = "--batch", 1, "--precision", "amp-fp16", "--attention", "eager", "--set", "num_attention_heads=64"
    status, out, _ = run("explain", tmp_path / "log", "--model", model, *flags)
    assert status == 0 and "Reproduced at 8,192 tokens" in out
    assert re.search(r"requested +(\S+ \S+) +\1\n", out)
    assert re.search(r"Fix 1\n(  .*\n)*  (TrainingArguments|memfit train)", out)


@pytest.mark.slow
def test_a_length_that_is_not_round_is_found(model):
    diagnosis = memfit.explain(failure(model, seq=1371), model, batch=4, precision="amp-fp16", fixes=False)
    assert (diagnosis.seq, diagnosis.results) == (1371, ())


def test_with_no_batch_the_settings_that_match_are_all_listed(model):
    text = re.sub(r", and .*", "", failure(model, seq=2048, padding="none"))  # Cut off, as in an issue's title.
    reproduction = memfit.explain(text, model, precision="amp-fp16", padding="none", fixes=False).reproduction
    sizes = [(match.batch, match.seq) for match in reproduction.matches]
    assert len(sizes) > 1 and {batch * seq for batch, seq in sizes} == {4 * 2048}
    assert any("Several settings" in text for text in reproduction.warnings)


def test_a_failure_in_loading_tells_the_weights_precision_and_no_length(model):
    huge = {"hidden_size": 8192, "intermediate_size": 65536}
    text = traceback("torch/nn/modules/module.py convert t.to(") + failure(model, precision="fp32", set=huge)
    reproduction = memfit.explain(text, model, set=huge, batch=4, fixes=False).reproduction
    assert [(match.seq, match.options) for match in reproduction.matches] == [(None, {"precision": "fp32"})]
    assert "does not depend on the sequence length" in reproduction.warnings[0]


def test_no_fix_is_given_for_a_job_that_fits_in_simulation(model):
    diagnosis = memfit.explain(message(), model, batch=1, seq=128, precision="bf16", attention="sdpa")
    assert (diagnosis.results, diagnosis.reproduction.matches) == ((), ())
    assert re.search("No setting that was tried.*the simulated job fits", " ".join(diagnosis.reproduction.warnings))


def test_the_rank_of_the_adapters_follows_from_the_banner(model):
    options = {"lora": 4, "lora_targets": "all-linear", "seq": 2048}
    trained = memfit.estimate(model, "t4", **options).model.trainable_parameters
    text = f"Number of trainable parameters = {trained:,}\n" + failure(model, **options)
    (match,) = memfit.explain(text, model, batch=4, precision="amp-fp16", fixes=False).reproduction.matches
    assert (match.seq, match.is_exact) == (2048, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [("Killed", "no recipe fixes"), ("CUDA out of memory. Tried to allocate 2.00 GiB. GPU", "Give --device")],
)
def test_what_cannot_be_simulated_says_so(model, text, words):
    diagnosis = memfit.explain(text, model)
    assert diagnosis.results == () and words in diagnosis.reproduction.warnings[0]


def test_flags_of_the_job_need_a_model():
    with pytest.raises(memfit.InputError, match=r"--seq .* Add --model"):
        memfit.explain(message(), seq=512)


def test_fixes_get_no_more_room_than_the_log_shows():
    figures = Figures(capacity=int(15.9 * GIB), reserved=10 * GIB, free=GIB)
    card = infer_gpu(figures, "cuda")[0]
    assert (card.name, as_found(card, figures, 100 * MIB).usable_bytes) == ("p100", 11 * GIB - 100 * MIB)
    assert infer_gpu(Figures(capacity=6 * GIB), "cuda")[0].memory_bytes == 6 * GIB


@pytest.fixture
def crowded(monkeypatch):
    """Every forward pass finds that another process has the card."""

    def refuse(*_):
        raise torch.OutOfMemoryError(message(allocated=2 * GIB, free=MIB).partition(": ")[2])

    monkeypatch.setattr(TrainingStep, "_forward", refuse)


def test_train_explains_its_own_failure(crowded, model_folder, tmp_path):
    (tmp_path / "notes.txt").write_text("A line of text to learn from.\n" * 50)
    options = {"tokenizer": "bytes", "from_scratch": True, "seq": 16, "batch": 1, "steps": 1, "quiet": True}
    with pytest.raises(memfit.MemfitError, match=r"(?s)OOM at step 1.*other processes.*nvidia-smi"):
        memfit.train(model_folder(), tmp_path / "notes.txt", tmp_path / "out", device="cpu", **options)


@pytest.mark.slow
def test_measure_explains_its_own_failure(crowded, model_folder, monkeypatch, run):
    monkeypatch.setattr("memfit.api.measure.run_trial", measure_trial)  # In this process, where the card is crowded.
    status, out, _ = run("measure", model_folder(), "--device", "cpu", "--batch", 1, "--seq", 16)
    assert status == 1 and "by other processes" in " ".join(out.split())
