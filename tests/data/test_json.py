import json

import pytest

from memfit.core.errors import InputError
from memfit.data import files

TASK = "sequence-classification"
ROWS = [{"text": "Café \u2028 one", "label": 12345}, {"text": 'two "2" 🙂', "label": 0}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
SHAPES = {
    "lines": "\n".join(LINES),
    "lines with blanks and commas": f"\n{LINES[0]},\r\n\r\n{LINES[1]}\r\n",
    "joined lines": "".join(LINES),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "list": json.dumps(ROWS),
    "indented list": json.dumps(ROWS, indent=2),
    "wrapped": json.dumps({"version": 1.25, "data": ROWS}),
    "wrapped after an object": json.dumps({"info": {"by": "us"}, "Data": ROWS, "total": 2}),
    "wrapped by another name": json.dumps({"source": "shop", "reviews": ROWS}),
    "columns": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas columns": json.dumps({name: {n: row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    "pandas index": json.dumps(dict(enumerate(ROWS))),
    "pandas split": json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
    "key case": json.dumps([ROWS[0], {name.title(): value for name, value in ROWS[1].items()}]),
}
EXPECTED = [(row["text"], None, str(row["label"])) for row in ROWS]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_records_under_either_suffix(shape, suffix, save, read):
    assert read(save(f"a.{suffix}", SHAPES[shape]), TASK) == EXPECTED


@pytest.mark.parametrize("size", [80, 81, 87, 113])
def test_a_value_may_be_cut_anywhere_between_pieces(size, save, read, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", size)
    assert read(save("a.json", json.dumps({"version": 1.25e10, "data": ROWS * 3}, indent=1)), TASK) == EXPECTED * 3
    assert read.records[1].where == "a.json, line 8, item 2"


def test_json_lines_is_known_without_its_suffix(save, read):
    assert read(save("a.txt", SHAPES["lines"]), TASK) == EXPECTED


def test_a_list_of_strings_is_texts_and_half_an_emoji_is_replaced(save, read):
    assert read(save("a.json", r'["one", "cut \ud83d"]'), "causal-lm") == [("one", True), ("cut \ufffd", True)]
    assert "U+FFFD in 1 text" in read.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{LINES[0]}\n\n{{"text": "cut', "line 3: this is not valid JSON: Unterminated string"),
        ("a.jsonl", f"{{'text': 1}}\n{LINES[0]}", "line 1: this is not valid JSON: Expecting property name"),
        ("a.jsonl", f'{LINES[0]}\n{{"text": "b", "lable": 1}}', "line 2: the row has no 'label', only 'text', 'lable'"),
        ("a.jsonl", f"{LINES[0]}\n[1, 2]", "line 2: a row is an object"),
        ("a.jsonl", f'{LINES[0]}\n{{"text": ["a"], "label": 1}}', "line 2: the text should be text"),
        ("a.jsonl", f'{LINES[0]}\n{{"text": "a", "label": [1, 2]}}', "line 2: .* each example has one class"),
        ("a.json", f"[\n{LINES[0]}\n{LINES[1]}]", "line 3: .* expected ',' or ']'"),
        ("a.json", f"[\n{LINES[0]},\n", "may have been cut short"),
        ("a.json", '[\n{"text":\n oops}]', "line 3: .* at 'oops"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "text has 2, label has 1"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "train and test each hold a list of rows"),
        ("a.json", json.dumps({"data": ROWS, "examples": ROWS}), "data and examples each hold a list of rows"),
        ("a.json", "[" * 5000, "line 1: this JSON cannot be read"),
        ("a.jsonl", f'{LINES[0]}\n{{"text": "a", "label": 1, "label": 0}}', "line 2: .* two values for 'label'"),
        ("a.json", '[{"role": "user", "content": "Hi"}]', "one message in each row"),
        ("a.json", "[]", "a.json is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_broken_gets_its_line_and_cause(name, content, message, save, read):
    with pytest.raises(InputError, match=message):
        read(save(name, content), TASK)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_no_value_is_taken_for_another_type(suffix, save, read):
    targets = ["007", "null", "NA", "1.10", "2024-01-02", 4, 4.5]
    lines = "\n".join(json.dumps({"source": "a", "target": target}) for target in targets)
    content = "source,target\n" + "".join(f"a,{target}\n" for target in targets) if suffix == "csv" else lines
    assert read(save(f"a.{suffix}", content), "seq2seq") == [("a", str(target)) for target in targets]
