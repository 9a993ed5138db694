import bz2
import csv
import gzip
import io
import lzma
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.data.formats import FORMATS
from memfit.data.records import Notes
from memfit.data.sources import open_source

TASK = "sequence-classification"
ROWS = [("Great café, loved it", "1"), ('She said "wow"\nand left', "0"), ("So so; £5", "1")]
EXPECTED = [(text, None, label) for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **dialect).writerows([header, *rows])
    return stream.getvalue()


CLEAN = table()
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode() + b"\x1a",
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons": table(delimiter=";"),
    "declared separator": "sep=|\n" + table(delimiter="|"),
    "tabs": table(delimiter="\t"),
    "header case": table(header=(" Text", "LABEL ")),
    "blank rows": "\n" + table([(), *ROWS[:1], ("", ""), ("  ",), *ROWS[1:], ()]),
    "title": "Reviews, all shops\nExported:,2024\n\n" + CLEAN,
    "title that is a column name": "Review\n" + CLEAN,
    "padded title": "Reviews;\n;\n" + table(delimiter=";"),
    "footer": CLEAN + "\n3 rows\n",
    "index": table([(n, *row) for n, row in enumerate(ROWS)], ("", "text", "label")),
    "empty margins": table([("", *row, "") for row in ROWS], ("", "text", "label", "")),
    "spaces after commas": "label, text\n" + table([row[::-1] for row in ROWS], (), quoting=1).replace('","', '", "'),
    "spaces after quotes": table(quoting=1).replace('","', '" ,"').replace('1"\n', '1" \n'),
    "numbers": table([(text, label) for (text, _), label in zip(ROWS, ("1.0", " 0,0", "+1"), strict=True)]),
    "joined": table(ROWS[:1]).encode("utf-8-sig") + table(ROWS[1:]).encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_records(form, save, read):
    assert read(save("a.csv", SAVED[form]), TASK) == EXPECTED


def test_excels_unicode_text_is_a_table(save, read):
    assert read(save("a.txt", table(delimiter="\t").encode("utf-16")), TASK, encoding="utf-16") == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-16", "utf-16-be", "utf-32"])
def test_another_encoding_is_read_once_it_is_named(encoding, save, read):
    name = save("a.csv", CLEAN.encode(encoding))
    with pytest.raises(InputError, match=r"a\.csv.* not utf-8.*--encoding"):
        read(name, TASK)
    assert read(name, TASK, encoding=encoding) == EXPECTED


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ,;|"\t\né', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_wrote_comes_back(texts, separator):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.csv")
        path.write_text(table([(text, "x") for text in texts], delimiter=separator), "utf-8")
        assert [one.text for one in open_source(str(path), Data()).records(FORMATS["masked-text"], Notes())] == texts


def test_records_name_the_line_on_which_they_start(save, read):
    read(save("a.csv", "Title\n\n" + CLEAN), TASK)
    assert [record.where for record in read.records] == ["a.csv, line 4", "a.csv, line 5", "a.csv, line 7"]
    assert "starts on line 3" in read.notes


@pytest.mark.parametrize("second", ['no end"', '"Hi" he said', "plain"])
def test_glues_stray_quotes_never_join_rows(second, save, read):
    name = save("a.tsv", f'sentence\tlabel\n"no start\t1\n{second}\t0\n')
    assert read(name, TASK) == [('"no start', None, "1"), (second, None, "0")]


def test_a_lone_column_keeps_its_commas(save, read):
    name = save("a.csv", 'text\nOne, two, three\n"Four\nfive"\nSix; seven\n')
    assert [text for text, _ in read(name, "causal-lm")] == ["One, two, three", "Four\nfive", "Six; seven"]


def test_a_file_with_no_header_takes_numbers(save, read):
    name = save("cola.tsv", "gj04\t1\t\tOur friends left.\ngj04\t0\t*\tLeft friends our.\n")
    with pytest.raises(InputError, match="by number if there is no header"):
        read(save("a.csv", "a,1\nb,0\n"), TASK)
    records = read(name, TASK, text_column="4", label_column="2")
    assert records == [("Our friends left.", None, "1"), ("Left friends our.", None, "0")]
    assert "line 1 is data" in read.notes


def test_one_known_name_marks_a_header_unless_it_is_a_label(save, read):
    assert read(save("a.csv", "News, 2024\nheadline,label\na,1\n"), TASK) == [("a", None, "1")]
    name = save("b.csv", "line,act\na,question\nb,order\nc,question\n")
    assert len(read(name, TASK, text_column="line")) == 3


def test_scores_may_have_a_decimal_comma(save, read):
    name = save("a.csv", "text;score\na;3,8\nb;3.800\nc;5.000\nd;0,125\n")
    assert [label for *_, label in read(name, TASK)] == ["3.8", "3.800", "5.000", "0.125"]


def test_a_long_cell_is_read(save, read):
    assert read(save("a.csv", table([("word " * 50_000 + "end", "1")])), TASK)[0][0].endswith("word end")


def test_skipped_rows_are_counted_and_spellings_settled(save, read):
    name = save("a.csv", "text,label\na,Good.\nb,\nc,N/A\n,good\nd,good\ne,good\nf,TRUE\n")
    assert [label for *_, label in read(name, TASK, skip_unusable=True)] == ["good", "good", "good", "true"]
    assert "Skipped 2 rows with no label (first: a.csv, line 3)." in read.sentences
    assert "Skipped 1 row with no text (a.csv, line 5)." in read.sentences
    assert "Read 1 label spelled 'Good.' as 'good' (a.csv, line 2)." in read.sentences


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,1\nb, c,0\n", "line 3: the row has 3 cells, but line 1 has 2"),
        ("text,label,\na,1,\nb, c,0\n", "line 3: the row has 3 cells, but line 1 has 2"),
        ("text,label\nb, c,0\nd, e,1\n", "line 2: the row has 3 cells"),
        ("label,text\n1,first half\nsecond half\n0,b\n", "line 3: the row has 1 cell"),
        ("text,label\na,1\n\nstray\nb,0\n", "line 4: the row has 1 cell"),
        ("text,label\na,1\ncut sho", "line 3: the row has 1 cell"),
        ('text,label\na,1\n"open,0\nb,1\n', "line 3: a quote opens here and is never closed"),
        ('text,label\n"open,0\nb,1\n"c, d",1\n', "line 2: a quote opens here .* line 4"),
        ('text, label\na, 1\nb, "0\nc, 1\n', "line 3: a quote opens here"),
        ('text,label\n"Hi" he said,1\n', "line 2: text follows a closing quote"),
        ("text,label,label\na,1,0\n", "line 1: two columns are named 'label'"),
        ("text;label\na;1\nb;1,234\n", "line 3: the comma in the label 1,234 may mark thousands"),
        ("text,label\n", "a.csv is empty"),
        ("", "a.csv is empty"),
        ("text,label\na,\n", "line 2: this is a row with no label"),
        pytest.param(gzip.compress(CLEAN.encode())[:-12], "damaged or cut short", id="cut gzip"),
        (b"PK\x03\x04rest", "a zip archive or an Office file"),
    ],
)
def test_what_is_broken_gets_its_line_and_cause(content, message, save, read):
    with pytest.raises(InputError, match=message):
        read(save("a.csv", content), TASK)
