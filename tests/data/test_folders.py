import io
from pathlib import Path

import pytest
from PIL import Image

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.data.formats import ANY_FORMAT
from memfit.data.records import LabelledImage
from memfit.data.sources import open_source

IMAGES, CLASSIFY = "image-classification", "sequence-classification"


@pytest.fixture
def save_images(save):
    stream = io.BytesIO()
    Image.effect_noise((16, 16), 50).save(stream, "PNG")
    return lambda *names: [save(f"d/{name}", stream.getvalue()) for name in names]


def test_each_folder_is_a_class_even_one_named_train(save_images, save, read):
    save_images("train/b.PNG", "bus/z.png", "bus/more/a.png", "loose.png", ".cache/x.png", "__MACOSX/bus/._z.png")
    save("d/bus/Thumbs.db", "x")
    save("d/bus/notes.txt", "x")
    expected = [(Path("d/bus/more/a.png"), "bus"), (Path("d/bus/z.png"), "bus"), (Path("d/train/b.PNG"), "train")]
    assert read("d", IMAGES, skip_unusable=True) == expected
    assert (read.source.kind(ANY_FORMAT), read.class_names) == (LabelledImage, ("bus", "train"))
    assert not read.source.has_evaluation_split()
    assert "Skipped 1 file in no class folder (d/loose.png)" in read.notes
    assert "Left out 1 other file in a folder of images (d/bus/notes.txt)" in read.notes


@pytest.mark.parametrize("around", ["", "unpacked/"])
@pytest.mark.parametrize("held_out", ["val", "Validation", "test"])
def test_split_folders(held_out, around, save_images, read):
    save_images(*(around + name for name in ("train/10/a.png", "train/9/a.png", f"{held_out}/9/b.png")))
    assert [label for _, label in read("d", IMAGES)] == ["10", "9"]
    assert read.class_names == ("9", "10")
    assert read.source.has_evaluation_split() == (held_out != "test")
    assert read("d", IMAGES, is_evaluation=True) == [(Path(f"d/{around}{held_out}/9/b.png"), "9")]


def test_a_test_split_without_labels_is_no_evaluation(save_images, save):
    save_images("train/cat/a.png", "train/dog/a.png", "test/b.png")
    save("t/train.csv", "id,text,label\n1,a,1\n")
    save("t/test.csv", "id,text\n2,b\n")
    assert not open_source("d", Data(legacy_reading=True)).has_evaluation_split()
    assert not open_source("t", Data(legacy_reading=True)).has_evaluation_split()


def test_a_table_labels_images(save_images, save, read):
    save_images("pics/a.png")
    save("d/metadata.csv", "file_name,label\npics\\a.png,cat\n")
    assert read("d", IMAGES) == read("d/metadata.csv", IMAGES) == [(Path("d/pics/a.png"), "cat")]
    save("d/metadata.csv", "file_name,label\nb.png,cat\n")
    with pytest.raises(InputError, match=r"line 2: there is no image at .*b\.png"):
        read("d", IMAGES)


def test_bad_image_folders(save_images, save, read):
    (name,) = save_images("a.png")
    with pytest.raises(InputError, match="d has no labels"):
        read("d", IMAGES)
    with pytest.raises(InputError, match="holds images"):
        read("d", "causal-lm")
    for content in (Path(name).read_bytes()[:120], b"<html>"):
        save("d/cat/b.png", content)
        with pytest.raises(InputError, match=r"d/cat/b\.png: .* Replace or remove it"):
            read("d", IMAGES, skip_unusable=True)


def test_a_folder_of_texts(save, read):
    for name, text in {
        "pos/the-train.txt": "One",
        "neg/test-of-time.txt": "Two",
        "neg/x.txt": "",
        "README.md": "x",
    }.items():
        save(f"d/{name}", text)
    save("d/neg/scan.pdf", "%PDF-1.4")
    Path("d/pos/loop").symlink_to("..")
    assert read("d", "causal-lm", skip_unusable=True) == [("Two\n", True), ("One\n", True)]
    assert "Skipped 1 empty file (d/neg/x.txt)" in read.notes
    assert "other than text (d/neg/scan.pdf)" in read.notes
    assert read("d", CLASSIFY, skip_unusable=True) == [("Two", None, "neg"), ("One", None, "pos")]


def test_shards_are_split_by_their_names(save, read):
    save("d/data/train-00001-of-00002.jsonl", '{"text": "b", "label": 0}')
    save("d/data/train-00000-of-00002.csv", "Label;Text\n1;a\n")
    save("d/data/dev.csv", "text,label\nc,1\n")
    save("d/data/test.csv", "text,label\nd,1\n")
    assert read("d", CLASSIFY) == [("a", None, "1"), ("b", None, "0")]
    assert read("d", CLASSIFY, is_evaluation=True) == [("c", None, "1")]


def test_held_out_files_are_never_trained_on(save, read):
    for name in ("wiki.train.raw", "wiki.valid.raw", "notes.txt"):
        save(f"d/{name}", name)
    assert read("d", "causal-lm", skip_unusable=True) == [("wiki.train.raw\n", True)]
    assert "Left out 1 file in no split (d/notes.txt)" in read.notes


def test_a_table_named_test_is_held_out_from_the_others(save, read):
    save("d/reviews.csv", "text\na\n")
    save("d/test.csv", "text\nb\n")
    assert (read("d", "causal-lm"), read("d", "causal-lm", is_evaluation=True)) == ([("a", True)], [("b", True)])


def test_files_must_hold_one_kind(save, read):
    save("d/a.jsonl", '{"text": "a"}')
    save("d/b.jsonl", '{"prompt": "a", "completion": "b"}')
    with pytest.raises(InputError, match=r"b\.jsonl holds sources and targets, but .* before it hold plain text"):
        read("d", "causal-lm")


def test_moving_an_image_to_another_class_changes_the_signature(save_images):
    save_images("cat/a.png", "dog/b.png")
    before = open_source("d", Data()).signature()
    Path("d").rename("e")
    assert open_source("e", Data()).signature() == before
    Path("e/cat/a.png").rename("e/dog/a.png")
    assert open_source("e", Data()).signature() != before


def test_an_empty_folder(tmp_path):
    with pytest.raises(InputError, match="is an empty folder"):
        open_source(str(tmp_path), Data())
