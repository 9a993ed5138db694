"""What a run learns is what the user meant, or it is refused. All through `prepare`, whatever reads the files."""

import json

import pytest
from corpora import (
    CLASSES,
    PAIR,
    TURNS,
    everything,
    folder,
    learned,
    no_progress,
    said,
    sentence,
    table,
    turn,
    word_tokenizer,
    words,
)

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.data.preparing import prepare_for_scoring

MARKED = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}\n{% endfor %}"
)
TOOLS = "{% for tool in tools or [] %}tool {{ tool.name }} {% endfor %}"


@pytest.mark.parametrize("name", ["text", "json", "csv", "parquet", "imagefolder", "text:default"])
def test_a_formats_name_is_not_the_working_directory(name, bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    bench.write(sentence(0, 900), "diary.txt")
    with pytest.raises(InputError, match=r"There is no file or folder .* not its format"):
        bench.prepare("gpt2", name)


@pytest.mark.parametrize("flags", [{}, {"tokenizer": "bytes"}])
@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl", "a"])
def test_a_failed_download_is_refused(name, flags, bench):
    page = "\n<!DOCTYPE html>\n<html>" + "<p>Sign in</p>\n" * 200
    with pytest.raises(InputError, match="download"):
        bench.prepare("gpt2", bench.write(page, name), **flags)
    assert len(bench.prepare("gpt2", bench.write(page, "a.html"), **flags).training) > 1


def test_an_old_run_on_the_bytes_of_a_web_page_resumes(bench):
    path = bench.write("<html>" + "<p>Hello</p>\n" * 200)
    assert len(bench.prepare("gpt2", path, tokenizer="bytes", legacy_reading=True).training) > 1


@pytest.mark.parametrize(
    ("model_type", "content", "name", "flags", "lengths"),
    [
        ("llama", [{"text": sentence(0, n), "label": n} for n in (3, 700)], None, {}, (701, None)),
        ("llama", [{"prompt": sentence(0, 700), "completion": "w1"}], None, {}, (703, None)),
        ("llama", f"w1\n{sentence(0, 700)}", "a.txt", {"line_by_line": True, "packing": True}, (702, None)),
        ("t5", [{"source": sentence(0, 700), "target": sentence(1, 200)}], None, {}, (701, 201)),
        ("t5", [{"question": "w1", "context": "w2", "answer": sentence(1, 200)}], None, {}, (512, 201)),
    ],
    ids=["labelled", "completion", "packed", "seq2seq", "question"],
)
def test_with_no_length_given_nothing_is_cut(model_type, content, name, flags, lengths, bench):
    corpus = bench.prepare(model_type, bench.write(content, name), **flags)
    assert (corpus.job.seq, corpus.job.target_seq) == lengths and "truncated" not in said(corpus)
    assert corpus.training.extent.target_seq == lengths[1]
    assert lengths[0] == 512 or everything(corpus.training)["input_ids"].shape[1] == lengths[0]


def test_held_out_data_is_not_cut_either(bench):
    long = bench.write([{"prompt": sentence(0, 700), "completion": "w1"}], "long.jsonl")
    assert bench.prepare("llama", bench.write([PAIR]), eval_data=long).evaluation.extent.seq == 703


def test_past_the_models_positions_only_the_user_may_cut(bench):
    path = bench.write([{"text": sentence(0, n), "label": n} for n in (3, 700)])
    for _ in range(2):  # The second is served from the cache.
        with pytest.raises(InputError, match=r"line 2: .* longer than the 512 tokens.* --seq 512"):
            bench.prepare("bert", path)
    assert bench.prepare("bert", path, seq=512).training.extent.seq == 512
    assert bench.prepare("bert", path, extend_positions=True).training.extent.seq == 702


def test_the_end_of_a_short_text_is_trained_on(bench):
    text = sentence(0, 59)
    rows = everything((corpus := bench.prepare("gpt2", bench.write(text), seq=32)).training)["input_ids"]
    assert [words(corpus, row).split() for row in rows] == [text.split()[:32], [*text.split()[28:], "</s>"]]


@pytest.mark.parametrize(
    ("model_type", "row", "template"),
    [
        ("bert", lambda text: {"text": text, "label": len(text)}, None),
        ("bert", lambda text: {"sentence1": "w1", "sentence2": text, "label": len(text)}, None),
        ("t5", lambda text: {"source": text, "target": text}, None),
        ("llama", lambda text: {"prompt": "w1", "completion": text}, None),
        ("llama", lambda text: {"prompt": "w1", "completion": text}, MARKED),
    ],
)
def test_of_a_huge_row_only_the_start_is_tokenized(model_type, row, template, bench, monkeypatch):
    sizes, kind, text = [], type(word_tokenizer("bert")), sentence(0, 100)
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda *args, **flags: sizes.append(len(str((args[1:], flags)))) or call(*args, **flags)
    )
    flags = {"seq": 32} | ({"target_seq": 16} if model_type == "t5" else {})
    short, huge = (
        everything(bench.prepare(model_type, bench.write([row("w1"), row(one)]), template, **flags).training)
        for one in (text, text + " w1" * 10**6)
    )
    assert {name: rows.tolist() for name, rows in huge.items()} == {name: rows.tolist() for name, rows in short.items()}
    assert max(sizes) < 10**5


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2, 3, 4, 5] * 40 + [4.5], r"line 202: the label '4\.5'.*problem_type=regression"),
        ([0, 1] * 20 + ["NA"], "line 42: the label 'NA' is not a number"),
        (range(100, 130), "may be scores"),
        (["yes", "null", "no"], "line 3: .*If 'null' is a class"),
        (["yes", "no", ""], "line 4: this is a row with no label"),
        (["Co", "CO"], "line 3: the labels 'CO' and 'Co' may be one class or two"),
    ],
)
def test_unclear_labels_are_refused(labels, message, bench):
    with pytest.raises(InputError, match=message):
        bench.prepare("bert", bench.write(table(labels), "a.csv"))


@pytest.mark.parametrize(
    ("labels", "flags", "names"),
    [
        (["0010", "010", "10", "V10"], {}, ["0010", "010", "10", "V10"]),
        (["02134", "10001"], {}, ["02134", "10001"]),
        (["1.1", "1.10"], {"set": CLASSES}, ["1.1", "1.10"]),
        ([1, 2] * 10 + [4.5], {"set": CLASSES}, ["1", "2", "4.5"]),
        ([1, 2] * 10 + [4.5], {"set": {"problem_type": "regression"}}, ["score"]),
        (["no", "no", "No", "yes", "yes", "YES"], {}, ["no", "yes"]),
    ],
)
def test_classes_are_named_as_typed(labels, flags, names, bench):
    corpus = bench.prepare("bert", bench.write(table(labels), "a.csv"), **flags)
    assert list(corpus.job.set["id2label"].values()) == names


def test_the_test_split_is_scored_only_when_asked_for(bench):
    data = folder(bench, "train.csv", "test.csv")
    corpus = bench.prepare("bert", data)
    assert (len(corpus.training), corpus.evaluation) == (2, None)
    job = Job("bert", task="sequence-classification", set=corpus.job.set)
    scored = prepare_for_scoring(Data(str(data)), job, bench.source, str(bench.folder / "own"), no_progress)
    assert len(scored.evaluation) == 4


@pytest.mark.parametrize(
    ("names", "training", "held_out"),
    [
        (["a.json", "state.json"], 6, 0),
        (["a.csv", "blood_test_notes.csv"], 6, 0),
        (["a.csv", "license/b.csv"], 6, 0),
        (["imdb_train.csv", "imdb_val.csv", "imdb_test.csv"], 2, 4),
        (["train-v1.1.json", "dev-v1.1.json"], 2, 4),
        (["train-00000-of-00001-a09b74b3ef9c3b56.csv", "validation-00000-of-00001-ffe2c5aa91b3d0c7.csv"], 2, 4),
    ],
)
def test_each_file_of_a_folder_has_its_place(names, training, held_out, bench):
    corpus = bench.prepare("bert", folder(bench, *names))
    assert (len(corpus.training), len(corpus.evaluation or ())) == (training, held_out)


@pytest.mark.parametrize(
    "names",
    [
        ["train.csv", "blood_test_notes.csv"],
        ["train.csv", "dev_tools.csv"],
        ["reviews.csv", "reviews_test.csv"],
        ["train.csv", "extra.csv"],
        ["a.csv", "b.csv", "c.txt"],
        ["train/a.csv", "test/a.csv", "more/b.csv"],
    ],
)
def test_a_file_with_no_clear_place_is_refused(names, bench):
    with pytest.raises(InputError, match=f"d/{names[-1]}"):
        bench.prepare("bert", folder(bench, *names))


@pytest.mark.parametrize(
    ("content", "name", "message", "left"),
    [
        (table([0, 1]) + ",1\n", "a.csv", "line 4: this is a row with no text", 2),
        ("w1,0\n" + table([0, 1]), "a.csv", "line 1: this row is above the header", 2),
        ([PAIR, PAIR | {"completion": ""}], None, "line 2: this is a row with no target", 1),
        ([PAIR, PAIR | {"prompt": sentence(0, 40)}], None, "line 2: .* no answer within --seq 32", 1),
        (json.dumps({"data": [PAIR], "more": [PAIR]}), "a.json", "more holds rows", 1),
        (
            [{"question": "w1", "context": "w2", "answer": one} for one in ("w2", "")],
            None,
            "line 2: .* blank answer",
            1,
        ),
    ],
)
def test_rows_are_left_out_only_when_asked(content, name, message, left, bench):
    path, model_type = bench.write(content, name), "bert" if "blank" in message else "llama"
    assert len(bench.prepare(model_type, path, seq=32, skip_unusable=True).training) == left
    with pytest.raises(InputError, match=f"{message}.*--skip-unusable"):
        bench.prepare(model_type, path, seq=32)


def test_empty_rows_are_no_loss(bench):
    rows = ["id,text,label", "1,w1,0", "2,,", "", ",,", "3,w2,1"]
    assert len(bench.prepare("bert", bench.write("\n".join(rows), "a.csv")).training) == 2
    texts = [{"text": text, "url": "u"} for text in ("w1", "", "w2")]
    assert len(bench.prepare("gpt2", bench.write(texts), line_by_line=True).training) == 2


@pytest.mark.parametrize("template", [TURNS, MARKED])
@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}])
def test_a_marked_answer_is_read_and_not_learned(mark, template, bench):
    messages = [
        turn("user", "w1"),
        turn("assistant", "w2", **mark),
        turn("user", "w3"),
        turn("assistant", "w4", weight=1),
    ]
    rows = [{"messages": messages}, {"messages": messages[:2]}]
    ((text, scored),) = learned(bench.prepare("llama", bench.write(rows), template))
    assert "w2" in text and scored == "w4 <end>"


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}, {"weight": 0}])
def test_a_rejected_row_is_not_learned(mark, bench):
    rows = [PAIR | dict.fromkeys(mark, True), PAIR | {"completion": "w3"} | mark]
    assert learned(bench.prepare("llama", bench.write(rows))) == [("<s> w1 w2 </s>", "w2 </s>")]


@pytest.mark.parametrize(
    ("row", "text", "scored"),
    [
        (PAIR | {"history": [["w5", "w6"]], "system": "w7"}, "w7 w5 w6 w1 w2", "w6 w2"),
        (PAIR | {"history": json.dumps([turn("user", "w5"), turn("assistant", "w6")])}, "w5 w6 w1 w2", "w6 w2"),
        (PAIR | {"tools": json.dumps([{"name": "w9"}])}, "w9 w1 w2", "w2"),
        (PAIR | {"chat_template_kwargs": {"tools": [{"name": "w9"}]}}, "w9 w1 w2", "w2"),
        ({"messages": [turn("user", "w1"), turn("assistant", "w2")], "tools": [{"name": "w9"}]}, "w9 w1 w2", "w2"),
        ({"messages": [turn("user", "w1")], "response": "w2"}, "w1 w2", "w2"),
        (PAIR | {"prompt": [turn("user", "w5"), turn("assistant", "w6"), turn("user", "w1")]}, "w5 w6 w1 w2", "w2"),
    ],
)
@pytest.mark.parametrize("template", [TURNS, MARKED])
def test_all_of_a_chat_reaches_the_model(row, text, scored, template, bench):
    (found,) = learned(bench.prepare("llama", bench.write([row]), TOOLS + template))
    assert [" ".join(word for word in one.split() if word[0] == "w") for one in found] == [text, scored]


def test_a_system_prompt_that_first_comes_late_is_used(bench):
    corpus = bench.prepare("llama", bench.write([PAIR] * 150 + [PAIR | {"system": "w7"}]), TURNS)
    assert learned(corpus)[-1][0].startswith("<turn> system w7")


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (PAIR | {"tools": [{"name": "w9"}]}, {}, "lose their tools"),
        (
            {"messages": [turn("user", "w1"), turn("assistant", "", tool_calls=[{"id": 1}])]},
            {},
            "lose their tool_calls",
        ),
        (PAIR | {"system": "w7"}, {}, "lose their system message"),
        (PAIR | {"history": "w7"}, {}, "the history is 'w7'"),
        (PAIR | {"context": "w7"}, {}, "--pair-column context"),
        (PAIR | {"images": ["a.png"]}, {}, "text only"),
        (PAIR | {"label": 0}, {}, "the label 0 may mark a bad answer"),
        (PAIR | {"weight": 0.5}, {}, "the weight is '0.5'"),
        (PAIR | {"history": [["w5", "w6"]]}, {"task": "seq2seq"}, "no place for the history"),
    ],
)
def test_what_would_not_reach_the_model_is_refused(row, flags, message, bench):
    template = TURNS.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        bench.prepare("t5" if flags else "llama", bench.write([row]), template, **flags)


def test_a_run_from_before_these_rules_keeps_its_examples(bench):
    data = folder(bench, "train.csv", "test.csv", "extra.csv")
    bench.write(table(["01", "02", "null"]) + f"{sentence(0, 700)},2\n", "d/train.csv")
    bench.write(table(["01", "02"]), "d/test.csv")
    corpus = bench.prepare("llama", data, legacy_reading=True, seq=512)
    assert everything(corpus.training)["labels"].tolist() == [0, 1, 1]
    assert (corpus.job.set["id2label"], corpus.job.seq, len(corpus.evaluation)) == ({"0": "1", "1": "2"}, 512, 2)


def test_each_fingerprint_follows_its_own_examples(bench):
    def fingerprints(first, held_out_first):
        held_out = bench.write(table([0, 1], held_out_first), "b.csv")
        corpus = bench.prepare("bert", bench.write(table([0, 1], first), "a.csv"), eval_data=held_out)
        return corpus.fingerprint, corpus.evaluation_fingerprint

    before, other_training, other_held_out = fingerprints(0, 10), fingerprints(5, 10), fingerprints(0, 15)
    assert other_held_out[0] == before[0] != other_training[0]
    assert other_training[1] == before[1] != other_held_out[1]
