"""Data that once taught a model something other than its owner meant, or that was refused although it is clean."""

import pytest
from corpora import CLASSES, PAIR, TURNS, folder, learned, said, table, turn
from PIL import Image

from memfit.core.errors import InputError

CHAT = {"messages": [turn("user", "w1"), turn("assistant", "w2")]}


def classes(corpus):
    return list(corpus.job.set["id2label"].values())


def images(bench, *names):
    for name in names:
        (bench.folder / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16)).save(bench.folder / "d" / name)
    return bench.folder / "d"


@pytest.mark.parametrize(
    ("names", "training", "held_out"),
    [
        (["train_data/a.csv", "test_data/a.csv"], 2, 0),
        (["seg_train/a.csv", "seg_val/a.csv", "seg_test/a.csv"], 2, 4),
        (["TrainingSet/a.csv", "TestSet/a.csv"], 2, 0),
        (["trainData.csv", "testData.csv"], 2, 0),
        (["trainset.csv", "devset.csv", "testset.csv"], 2, 4),
        (["train.csv", "holdout.csv"], 2, 0),
        (["en/train/a.csv", "de/train/a.csv", "en/dev/a.csv", "de/test/a.csv"], 6, 8),
        (["blood_test/a.csv", "urine/a.csv"], 6, 0),
        (["contest.csv", "latestData.csv", "DevOps.csv", "devices.csv"], 30, 0),
    ],
)
def test_splits_are_found_however_they_are_spelled(names, training, held_out, bench):
    corpus = bench.prepare("bert", folder(bench, *names))
    assert (len(corpus.training), len(corpus.evaluation or ())) == (training, held_out)


@pytest.mark.parametrize(
    ("names", "place"),
    [
        (["data/a.csv", "test/a.csv"], "d/test"),
        (["reviews/a.csv", "reviews_test/a.csv"], "d/reviews_test"),
        (["en/a.csv", "en/val/a.csv", "de/a.csv"], "d/en/val"),
        (["train/a.csv", "train/val/a.csv", "test/a.csv"], "d/train/val"),
        (["data.csv", "holdout.csv"], "d/holdout.csv"),
        (["data.csv", "testset.csv"], "d/testset.csv"),
    ],
)
def test_what_may_be_held_out_is_not_trained_on(names, place, bench):
    with pytest.raises(InputError, match=f"{place} may be the"):
        bench.prepare("bert", folder(bench, *names))


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["seg_train/cat", "seg_train/dog", "seg_test/cat"], ["cat", "dog"]),
        (["training_set/training_set/cat", "training_set/training_set/dog", "test_set/test_set/cat"], ["cat", "dog"]),
        (["cat/train", "dog/train", "cat/test", "dog/test"], ["cat", "dog"]),
        (["bullet_train", "test_tube"], ["bullet_train", "test_tube"]),
    ],
)
def test_a_split_is_no_class_of_images(folders, names, bench):
    corpus = bench.prepare("vit", images(bench, *(f"{one}/a.png" for one in folders)))
    assert (classes(corpus), len(corpus.training)) == (names, 2)


def test_an_image_that_no_table_labels_is_left_out_only_when_asked(bench):
    data = images(bench, "a.png", "b.png", "c.png")
    labels = bench.write("file_name,label\na.png,cat\n./b.png,dog\n", "d/metadata.csv")
    with pytest.raises(InputError, match=r"c\.png: .* has no label for it"):
        bench.prepare("vit", data)
    assert len(bench.prepare("vit", data, skip_unusable=True).training) == len(bench.prepare("vit", labels).training)


def test_a_manual_is_read_whole_and_a_run_inside_it_is_not(bench):
    (bench.folder / "d/out/checkpoint-1").mkdir(parents=True)
    for name in ("intro.md", "training.md", "evaluation.md", "README.md", "out/checkpoint-1/memfit.json"):
        bench.write("w1 w2", f"d/{name}")
    corpus = bench.prepare("gpt2", bench.folder / "d", line_by_line=True)
    assert (len(corpus.training), corpus.evaluation) == (3, None) and "Left out 1 README" in said(corpus)


def test_a_column_of_splits_is_not_passed_over(bench):
    rows = [PAIR | {"split": "train"}, PAIR | {"split": "test"}]
    with pytest.raises(InputError, match=r"line 2: .* both training and held-out rows"):
        bench.prepare("llama", bench.write(rows))
    assert len(bench.prepare("llama", bench.write(rows[1:] * 2)).training) == 2


def test_eval_data_is_held_out(bench):
    data = folder(bench, "a.csv", "b.csv")
    for training, held_out in ((data, data / "b.csv"), (data / "b.csv", data)):
        with pytest.raises(InputError, match=r"b\.csv is part of both"):
            bench.prepare("bert", training, eval_data=held_out)
    copy = bench.write((data / "a.csv").read_text(), "copy.csv")
    assert "its scores are not held out" in said(bench.prepare("bert", data / "a.csv", eval_data=copy))


def test_eval_data_takes_a_test_split_only_by_its_own_name(bench):
    data = folder(bench, "train.csv", "test.csv")
    with pytest.raises(InputError, match="a test split must not pick"):
        bench.prepare("bert", data, eval_data=data)
    assert len(bench.prepare("bert", data, eval_data=data / "test.csv").evaluation) == 4


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["250.0", "250.00", "401.9"] * 3, r"line 3: the label '250\.00' has zeros"),
        (["1.1", "1.2", "1.10"], r"line 4: the label '1\.10' has zeros"),
        (["008.45", "401.9"], r"line 2: the label '008\.45' has zeros"),
        (["pos", "neg"] * 30 + ["?"], r"line 62: the label '\?' is rare"),
        (["pos", "neg"] * 30 + ["4.5"], r"line 62: the label '4\.5' is rare"),
        (["[0]", '"[0, 1]"'], "line 3: .* each example has one class"),
        (["['a']", "['a' 'b']"], "line 3: .* each example has one class"),
        (["a", "b\nlabel,text", "a"], "line 4: this is a second header"),
    ],
)
def test_labels_that_are_no_plain_classes_or_scores_are_refused(labels, message, bench):
    with pytest.raises(InputError, match=message):
        bench.prepare("bert", bench.write(table(labels), "a.csv"))


@pytest.mark.parametrize(
    ("labels", "flags", "names"),
    [
        (["250.0", "250.00"] * 99 + ["250", "401.9"], {"set": CLASSES}, ["250", "250.0", "250.00", "401.9"]),
        (["1", "1.0", "2.00"], {}, ["1", "2"]),
        (["5.000", "3.800", "0.5"], {}, ["score"]),
        (["[0]", "[1]"], {}, ["0", "1"]),
        (["[NEG]", "[0-10]"], {}, ["[0-10]", "[NEG]"]),
        (["a", "b", "?"] * 20, {}, ["?", "a", "b"]),
        (["a", "b\nText, Label", "a"], {}, ["a", "b"]),
    ],
)
def test_the_classes_are_those_meant(labels, flags, names, bench):
    assert classes(bench.prepare("bert", bench.write(table(labels), "a.csv"), **flags)) == names


def test_an_encoder_takes_a_named_column_as_classes_only_if_they_repeat(bench):
    flags = {"text_column": "words", "label_column": "Class Index"}
    rows = "".join(f"{row % 2},w{row},w{row}\n" for row in range(8))
    assert classes(bench.prepare("bert", bench.write(f"Class Index,words,de\n{rows}", "a.csv"), **flags)) == ["0", "1"]
    with pytest.raises(InputError, match="holds sources and targets"):
        bench.prepare("bert", bench.folder / "a.csv", **flags | {"label_column": "de"})


@pytest.mark.parametrize(
    ("row", "mark"),
    [(PAIR, "train"), (PAIR, "is_correct"), ({"text": "w1"}, "weight"), ({"text": "w1", "label": 0}, "weight")],
)
def test_a_row_that_may_be_marked_as_bad_is_not_trained_on(row, mark, bench):
    rows = [row | {mark: 1}, row | {mark: False}, row | {mark: 1} | ({"label": 1} if "label" in row else {})]
    path, flags = bench.write(rows), {"line_by_line": row == {"text": "w1"}}
    with pytest.raises(InputError, match=r"line 2: .* is false or 0.* rename that column"):
        bench.prepare("llama", path, **flags)
    assert len(bench.prepare("llama", path, skip_unusable=True, **flags).training) == 2


def test_ordinary_metadata_marks_nothing(bench):
    more = {"id": 0, "split": "train", "loss": 0.0, "score": 0, "verified": False, "options": {"seed": 0}}
    assert len(bench.prepare("llama", bench.write([PAIR | more, PAIR | more | {"labels": ["a"]}])).training) == 2
    rows = [{"text": "w1", "label": label, "weight": 12.5} | more for label in (0, 1)]
    assert len(bench.prepare("bert", bench.write(rows)).training) == 2


def test_more_marks_and_system_prompts_are_followed(bench):
    chat = [turn("user", "w1"), turn("assistant", "w3", loss_scale=0), *CHAT["messages"]]
    rows = [{"messages": chat, "system_message": "w7", "labels": True}, CHAT | {"labels": False}]
    ((text, scored),) = learned(bench.prepare("llama", bench.write(rows), TURNS))
    assert text.startswith("<turn> system w7") and scored == "w2 <end>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"label": "FALSCH"}, "may mark a bad answer"),
        (PAIR | {"labels": "undesirable"}, "may mark a bad answer"),
        ({"messages": [turn("user", "w1"), turn("assistant", "w2", train_detail=[{"train": False}])]}, "or not"),
        ({"messages": [turn("user", "w1"), turn("assistant", "w2", thinking="w3")]}, "lose their thinking"),
        (CHAT | {"context": "w7"}, "the context 'w7' would be left out"),
        (PAIR | {"choices": ["w7", "w8"]}, "the choices .* Write it into the prompt"),
        ({"instruction": "w1", "input": "w3", "output": "w2", "context": "w7"}, "Write it into the prompt"),
        ({"question": "w1", "context": "w3", "answer": "w2"}, "--task causal-lm"),
    ],
)
def test_a_doubtful_chat_is_refused_with_advice_that_helps(row, message, bench):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        bench.prepare("llama", bench.write([row]), TURNS)


@pytest.mark.parametrize(
    "rows",
    [
        [PAIR | {"history": []}, PAIR | {"history": [["w5", "w6"]]}],
        [{"messages": [turn("user", "w1")], "response": "w2"}],
        [PAIR | {"label": True}, PAIR | {"label": False}],
    ],
)
def test_only_unused_columns_are_called_so(rows, bench):
    assert "Not used: 'url'." in said(bench.prepare("llama", bench.write([row | {"url": "u"} for row in rows]), TURNS))


@pytest.mark.parametrize("header", [",messages", '"","messages"'])
def test_one_column_beside_an_index(header, bench):
    path = bench.write(f'{header}\n0,"{CHAT["messages"]}"\n1,"{CHAT["messages"]}"\n', "a.csv")
    assert [scored for _, scored in learned(bench.prepare("llama", path, TURNS))] == ["w2 <end>"] * 2


@pytest.mark.parametrize(
    ("last", "saved", "named"),
    [("café", "utf-8", "cp1252"), ("tea", "utf-8-sig", "cp1252"), ("tea", "utf-8", "utf-16-le")],
)
def test_utf8_is_never_read_as_another_encoding(last, saved, named, bench):
    path = bench.write(table(["tea"] * 5000 + [last]).encode(saved), "a.csv")
    with pytest.raises(InputError, match=f"a.csv is UTF-8, and --encoding {named} would garble it"):
        bench.prepare("bert", path, encoding=named)


def test_an_old_run_keeps_its_reading(bench):
    data = folder(bench, "trainData.csv", "testData.csv")
    bench.write(table(["[0]", "1.0\nText,Label"]), "d/trainData.csv")
    corpus = bench.prepare("bert", data, eval_data=data / "testData.csv", legacy_reading=True)
    assert (len(corpus.training), classes(corpus)) == (7, ["0", "1", "[0]", "Label"])
