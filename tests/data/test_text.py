import gzip
import os
import random
import re
import tracemalloc
from pathlib import Path

import pytest

import memfit.data
from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.data.files import PIECE_BYTES
from memfit.data.formats import ANY_FORMAT, FORMATS
from memfit.data.records import Notes
from memfit.data.sources import open_source


@pytest.mark.parametrize("unit", ["A line, café.\n", "word ", "字"])
def test_pieces_are_bounded_lose_nothing_and_ignore_how_the_file_was_saved(unit, save, read):
    text = (unit * (5 * PIECE_BYTES // len(unit))).rstrip() + "\n"
    pieces = read(save("a.txt", text), "causal-lm")
    assert "".join(piece for piece, _ in pieces) == text
    assert max(len(piece) for piece, _ in pieces) <= 2 * PIECE_BYTES + 1
    assert [ends for _, ends in pieces] == [False] * (len(pieces) - 1) + [True]
    windows = text.rstrip().replace("\n", "\r\n").encode("utf-16")
    others = read(save("b.txt.gz", gzip.compress(windows)), "causal-lm", encoding="utf-16")
    assert "".join(piece for piece, _ in others) == text


def test_line_by_line(save, read):
    name = save("a.txt", "One\r\n\r\n  Two \r\nThree")
    assert read(name, "masked-lm", line_by_line=True) == [("One", True), ("Two", True), ("Three", True)]
    assert read.records[2].where == "a.txt, line 4"


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.txt", "", "{}\n", ""), ("a.csv", "text\n", "{}\n", ""), ("a.json", '{"data": [', '{{"text": "{}"}},', "]}")],
)
def test_a_file_ten_times_larger_takes_the_same_memory(name, start, row, end, save):
    def peak_bytes(rows):
        source = open_source(save(name, start + row.format("word " * 400) * rows + end), Data())
        tracemalloc.start()
        try:
            assert sum(len(record.text) for record in source.records(FORMATS["causal-text"], Notes())) >= 2000 * rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(2000) < 1.2 * peak_bytes(200)


def test_a_code_page_is_never_guessed(save, read):
    text = "plain\n" * 30_000 + "Łódź była\n"
    with pytest.raises(InputError, match=r"line 30001: bytes that are not utf-8.* --encoding"):
        read(save("a.txt", text.encode("cp1250")), "causal-lm")
    assert "".join(piece for piece, _ in read("a.txt", "causal-lm", encoding="windows-1250")) == text


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("café\nthé\n".encode() + b"caf\xe9\n", {}, "line 3: after 'caf' it has bytes that are not utf-8"),
        ("café\n".encode() + b"th\xe9\ncaf\xe9\n", {}, "line 2: after 'th' it has bytes"),
        ("one\ntwo".encode("utf-16")[:-1], {"encoding": "utf-16"}, "line 2: .* not utf-16"),
        ("one".encode("utf-16-le"), {"encoding": "utf-16"}, "--encoding .*utf-16-le"),
        (b"one\ntwo\0\n", {}, "line 2: .* a zero byte"),
        (b"text", {"encoding": "klingon"}, "--encoding klingon is unknown"),
        (b"\xef\xbb\xbf \r\n", {}, "a.txt is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
    ],
)
def test_bad_text_gets_its_line_and_cause(content, flags, message, save, read):
    with pytest.raises(InputError, match=message):
        read(save("a.txt", content), "causal-lm", **flags)


def test_prose_is_no_table_and_serves_no_classifier(save, read):
    name = save("a.txt", "Dear Ann, hello.\nDear Bob, goodbye.\n")
    assert read(name, "causal-lm") == [("Dear Ann, hello.\nDear Bob, goodbye.\n", True)]
    with pytest.raises(InputError, match=r"a\.txt is plain text"):
        read(name, "sequence-classification")


def test_any_file_opens_for_its_bytes(save):
    source = open_source(save("a.bin", random.Random(0).randbytes(5000)), Data())
    assert not source.has_evaluation_split()
    with pytest.raises(InputError, match="--tokenizer bytes"):
        source.kind(ANY_FORMAT)


def test_the_signature_follows_content_and_flags_but_not_the_place(save):
    def signature(name, content, **flags):
        return open_source(save(name, content), Data(**flags)).signature()

    assert signature("a.txt", "one") == signature("other/b.txt", "one")
    assert (
        len({signature("a.txt", "one"), signature("a.txt", "two"), signature("a.txt", "one", line_by_line=True)}) == 3
    )


def test_a_missing_file_and_a_pipe_are_explained(save):
    save("notes.txt", "text")
    with pytest.raises(InputError, match=r"no file or folder 'ntoes\.txt'.* notes\.txt"):
        open_source("ntoes.txt", Data())
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="more than once"):
        open_source("pipe", Data())


def test_datasets_is_imported_only_once_data_is_read():
    for module in Path(memfit.data.__file__).parent.glob("*.py"):
        assert not re.search(r"(?m)^(import|from) (datasets|pyarrow)", module.read_text("utf-8")), module


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ("utf-16-le", "utf-16-be", "byte order is the reverse"),
        ("utf-32", "utf-8", "utf-32"),
        ("utf-32", "utf-16", "utf-32"),
    ],
)
def test_the_wrong_unicode_encoding_is_refused(save, read, saved, given, message):
    with pytest.raises(InputError, match=message):
        read(save("notes.txt", "\ufeffone line".encode(saved)), "causal-lm", encoding=given)
