import numpy as np
import pytest
import torch
import transformers
from corpora import everything, said, score, sentence
from PIL import Image

from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.data.images import load_image_processor
from memfit.data.preparing import prepare_for_scoring
from memfit.models.config import make_config
from memfit.models.sources import ModelSource

SENTIMENT = {"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}}


def labelled(bench, labels, name=None):
    return bench.write([{"text": sentence(row, 3), "label": label} for row, label in enumerate(labels)], name)


def names(bench, corpus):
    return list(bench.model(corpus).config.id2label.values())


@pytest.mark.parametrize(
    ("labels", "fields", "expected", "ids"),
    [
        (["pos", "neg", "Odd"], {}, ["neg", "Odd", "pos"], [2, 0, 1]),
        ([10, 2, -1], {}, ["-1", "2", "10"], [2, 1, 0]),
        (["negative", "positive"], SENTIMENT, ["POSITIVE", "NEGATIVE"], [1, 0]),
        ([1, 0], SENTIMENT, ["POSITIVE", "NEGATIVE"], [1, 0]),
        (["c", "b", "a"], SENTIMENT | {"num_labels": 2}, ["a", "b", "c"], [2, 1, 0]),
    ],
)
def test_classes_have_a_stable_order(bench, labels, fields, expected, ids):
    corpus = bench.prepare("bert", labelled(bench, labels), fields=fields)
    assert (names(bench, corpus), everything(corpus.training)["labels"].tolist()) == (expected, ids)


def test_preparing_the_filled_job_again_changes_nothing(bench):
    for labels in (["b", "a", "c"], [0.5, 2]):
        first = bench.prepare("gpt2", path := labelled(bench, labels))
        assert bench.prepare("gpt2", path, set=first.job.set).job == first.job


def test_more_classes_can_be_asked_for(bench):
    corpus = bench.prepare("bert", labelled(bench, [0, 3]), set={"num_labels": 5})
    assert len(names(bench, corpus)) == 5 and everything(corpus.training)["labels"].tolist() == [0, 3]


def test_scores_are_regressed_on(bench):
    corpus = bench.prepare("bert", path := labelled(bench, [0.5, 4, 2.25]), eval_data=path)
    assert everything(corpus.training)["labels"].tolist() == [0.5, 4, 2.25]
    assert set(score(bench.model(corpus), corpus)) == {"loss", "pearson", "spearman"}


@pytest.mark.parametrize(
    ("labels", "held_out", "message"),
    [
        (["a", "a"], ["a"], "Every example has the label 'a'"),
        (["a", "b"], ["a", "c"], r"eval.jsonl.*2.*no class for the label 'c'"),
        ([1, 2], [0], "no class for the label '0'"),
        ([0.5, 1.5, 2.5, 3.5, "oops"], [1], "'oops' is not a number"),
    ],
)
def test_bad_labels_are_named(bench, labels, held_out, message):
    with pytest.raises(InputError, match=message):
        bench.prepare("bert", labelled(bench, labels), eval_data=labelled(bench, held_out, "eval.jsonl"))


def test_scoring_follows_the_models_labels(bench):
    fields = SENTIMENT | {"architectures": ["BertForSequenceClassification"]}
    corpus = bench.prepare("bert", labelled(bench, ["negative"]), fields=fields, verb=prepare_for_scoring)
    assert everything(corpus.evaluation)["labels"].tolist() == [1]


@pytest.mark.parametrize("labels", [["a", "b"] * 100, ["a"] * 100 + ["b"] * 100])
def test_a_share_is_fair_to_alternating_and_sorted_labels(bench, labels):
    corpus = bench.prepare("bert", labelled(bench, labels), eval_share=0.1)
    assert len(corpus.training) + len(corpus.evaluation) == 200
    assert everything(corpus.evaluation)["labels"].bincount().tolist() == pytest.approx([10, 10], abs=2)


def test_pairs_are_cut_and_typed_as_the_tokenizer_does_it(bench):
    rows = [{"sentence1": sentence(n, n), "sentence2": sentence(-n, 3), "label": n} for n in (2, 30)]
    corpus = bench.prepare("bert", bench.write(rows), seq=12)
    assert corpus.preprocessor.backend_tokenizer.truncation is None
    texts = ([row[name] for row in rows] for name in ("sentence1", "sentence2"))
    expected = corpus.preprocessor(*texts, truncation=True, max_length=12, padding=True, return_tensors="pt")
    batch = everything(corpus.training)
    assert len(expected) == 3 and all(torch.equal(batch[name], tensor) for name, tensor in expected.items())
    assert "1 of 2 examples are truncated" in said(corpus)


def images(folder):
    for label, shade in (("dark", 0), ("light", 255)):
        (folder / label).mkdir(parents=True)
        Image.new("RGB", (30, 20), (shade,) * 3).save(folder / label / "colour.jpg")
        Image.new("LA", (3, 3), (shade, 255)).save(folder / label / "grey.png")
        Image.fromarray(np.full((9, 9), max(200, shade * 257), np.uint16)).save(folder / label / "deep.png")
    return folder


@pytest.mark.parametrize(
    ("channels", "precision", "dtype"), [(3, "bf16", torch.bfloat16), (1, "amp-bf16", torch.float32)]
)
def test_images_of_any_mode_reach_the_models_shape_and_dtype(bench, channels, precision, dtype):
    folder = str(images(bench.folder / "images"))
    corpus = bench.prepare("vit", folder, fields={"num_channels": channels}, precision=precision, eval_data=folder)
    batch = everything(corpus.training)
    assert (batch["pixel_values"].shape, batch["pixel_values"].dtype) == ((6, channels, 16, 16), dtype)
    assert batch["pixel_values"].mean((1, 2, 3)).tolist() == pytest.approx((batch["labels"] * 2 - 1).tolist(), abs=0.02)
    assert names(bench, corpus) == ["dark", "light"] and "accuracy" in score(bench.model(corpus), corpus)


def test_a_cut_image_is_named_before_training(bench):
    file = images(bench.folder / "images") / "dark" / "colour.jpg"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"colour.jpg cannot be read"):
        bench.prepare("vit", bench.folder / "images")


@pytest.mark.parametrize("kind", ["ViT", "Bit", "ConvNext"])
def test_the_models_own_processor_is_saved_at_the_jobs_size(tmp_path, kind):
    own = getattr(transformers, f"{kind}ImageProcessorPil", None) or getattr(transformers, f"{kind}ImageProcessor")
    own(image_mean=[0.25] * 3).save_pretrained(tmp_path)
    job = Job("vit", image_size=48)
    processor, notes = load_image_processor(job, make_config(ModelSource({"model_type": "vit"}), job), str(tmp_path))
    processor.save_pretrained(tmp_path)
    saved = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert not notes and list(saved.image_mean) == [0.25] * 3
    assert saved(Image.new("RGB", (70, 90)), return_tensors="pt")["pixel_values"].shape == (1, 3, 48, 48)
