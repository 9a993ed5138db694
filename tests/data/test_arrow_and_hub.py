"""Files are written by the real `datasets`. Only `load_dataset`, which needs the hub, is replaced."""

import gzip
import io
from pathlib import Path

import datasets
import pytest
from PIL import Image

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.data.sources import open_source

TASK = "sequence-classification"


def labelled(texts, labels):
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "maybe"]))
    return datasets.Dataset.from_dict({"sentence": texts, "label": labels}, features)


@pytest.fixture
def hub(monkeypatch, save):
    sets = {}

    def load_dataset(repository, config):
        if (repository, config) not in sets:
            raise ValueError("Config name is missing." if repository == "org/glue" else "Not found.")
        return datasets.DatasetDict(sets[repository, config])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return sets


def test_parquet_and_saved_data_sets_keep_their_class_names(save, read):
    rows = labelled(["a", "b", "c"], [1, 0, -1])
    rows.to_parquet("a.parquet")
    datasets.DatasetDict(train=rows, validation=rows).save_to_disk("saved")
    packed = save("a.parquet.gz", gzip.compress(Path("a.parquet").read_bytes()))
    for name in ("a.parquet", packed, "saved"):
        assert read(name, TASK, skip_unusable=True) == [("a", None, "maybe"), ("b", None, "no")]
        assert read.class_names == ("no", "maybe")
        assert "Skipped 1 row with no label" in read.notes
    assert read.source.has_evaluation_split()
    with pytest.raises(InputError, match=r"cut\.parquet is not a whole Parquet file"):
        read(save("cut.parquet", Path("a.parquet").read_bytes()[:-20]), TASK)


@pytest.mark.parametrize("form", ["parquet", "csv", "json"])
def test_squad_and_chats_survive_each_export(form, save, read):
    squad = {"question": "Where?", "context": "In Rome", "answers": {"text": ["Rome", "In"], "answer_start": [3, 0]}}
    messages = [{"role": "user", "content": "It's\nme"}, {"role": "assistant", "content": "Hi"}]
    for name, row in (("squad", squad), ("chat", {"messages": messages})):
        getattr(datasets.Dataset.from_list([row]), f"to_{form}")(f"{name}.{form}")
    assert read(f"squad.{form}", "question-answering") == [("Where?", "In Rome", ((3, "Rome"), (0, "In")))]
    assert read(f"chat.{form}", "causal-lm") == [(messages,)]


def test_images_stay_bytes(hub, read):
    stream = io.BytesIO()
    Image.new("L", (4, 4)).save(stream, "PNG")
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = datasets.Dataset.from_dict({"img": [{"bytes": stream.getvalue(), "path": None}], "label": [1]}, features)
    rows.to_parquet("a.parquet")
    hub["pets", None] = {"train": rows}
    for name in ("a.parquet", "pets"):
        assert read(name, "image-classification") == [(stream.getvalue(), "dog")]
        assert read.class_names == ("cat", "dog")


def test_a_hub_set_and_its_splits(hub, read):
    names = ("train", "validation_matched", "validation_mismatched", "test")
    hub["org/glue", "mnli"] = {name: labelled([name], [0]) for name in names}
    assert read("org/glue:mnli", TASK) == [("train", None, "no")]
    assert read.records[0].where == "org/glue:mnli:train, row 1"
    assert read.source.has_evaluation_split()
    signature = read.source.signature()
    assert read("org/glue:mnli", TASK, is_evaluation=True) == [("validation_matched", None, "no")]
    assert "chosen over validation_mismatched" in read.notes
    assert read.source.signature() != signature == open_source("org/glue:mnli", Data()).signature()
    assert read("org/glue:mnli:test", TASK) == [("test", None, "no")]
    assert not read.source.has_evaluation_split()


@pytest.mark.parametrize(("label", "is_evaluation"), [(0, True), (-1, False)])
def test_a_test_split_serves_only_old_runs_and_only_with_its_labels(label, is_evaluation, hub):
    hub["imdb", None] = {"train": labelled(["a"], [0]), "test": labelled(["b"], [label])}
    assert not open_source("imdb", Data()).has_evaluation_split()
    assert open_source("imdb", Data(legacy_reading=True)).has_evaluation_split() == is_evaluation


def test_one_of_several_training_splits_must_be_named(hub):
    hub["org/chat", None] = {name: labelled([name], [0]) for name in ("train_gen", "train_sft")}
    with pytest.raises(InputError, match=r"train_gen, train_sft\. Name one"):
        open_source("org/chat", Data())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/glue", "as in org/glue:NAME"),
        ("org/none", "no file or folder org/none, and the hub did not serve it"),
        ("org/glue:rte:trian", "no trian split.* Choose from: train"),
        ("org/glue.csv", "no file or folder 'org/glue.csv'"),
    ],
)
def test_bad_names(name, message, hub):
    hub["org/glue", "rte"] = {"train": labelled(["a"], [0])}
    with pytest.raises(InputError, match=message):
        open_source(name, Data())
