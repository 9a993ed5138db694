import csv
import io
import json

import pytest

from memfit.core.errors import InputError

TASK = "question-answering"
CONTEXT = "In Paris, a stone; one café in Paris."
EXPECTED = [("Where?", CONTEXT, ((31, "Paris"),)), ("Who?", CONTEXT, ())]


def table(*rows):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, ["question", "context", *(name for name in rows[0] if name != "context")])
    writer.writeheader()
    writer.writerows(
        {"question": q, "context": CONTEXT, **row} for q, row in zip(("Where?", "Who?"), rows, strict=False)
    )
    return stream.getvalue()


def test_squads_json(save, read):
    questions = [
        {"id": "q1", "question": " Where?", "answers": [{"text": "Paris", "answer_start": 32}]},
        {"id": "q2", "question": "Who?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "a"}]},
    ]
    squad = {"version": "v2.0", "data": [{"title": "T", "paragraphs": [{"context": f" {CONTEXT}", "qas": questions}]}]}
    assert read(save("a.json", json.dumps(squad)), TASK) == EXPECTED
    assert read.records[1].where == "a.json, line 1, item 1, question 'q2'"
    assert "Moved" not in read.notes
    assert "1 question with no answer" in read.notes


@pytest.mark.parametrize(
    "rows",
    [
        ({"answers": '{"text": ["Paris"], "answer_start": [31]}'}, {"answers": '{"text": [], "answer_start": []}'}),
        ({"answers": [{"text": "Paris", "answer_start": 31}]}, {"answers": []}),
        (
            {"answers": "{'text': array(['Paris'], dtype=object), 'answer_start': array([31], dtype=int32)}"},
            {"answers": "{'text': array([], dtype=object), 'answer_start': array([], dtype=int32)}"},
        ),
        (
            {"answers.text": "['Paris']", "answers.answer_start": "[31]"},
            {"answers.text": "[]", "answers.answer_start": "[]"},
        ),
        ({"Answer": "Paris", "Answer start": "31.0"}, {"Answer": "[]", "Answer start": ""}),
    ],
)
def test_each_flat_form(rows, save, read):
    assert read(save("a.csv", table(*rows)), TASK) == EXPECTED


def test_numpys_lists_have_no_commas(save, read):
    name = save("a.csv", table({"answers.text": "['Paris' 'café']", "answers.answer_start": "[31 23]"}))
    assert read(name, TASK)[0][2] == ((31, "Paris"), (23, "café"))


def test_answers_that_are_moved_or_guessed_are_counted(save, read):
    name = save("a.csv", table({"answer": "Paris", "answer_start": 29}, {"answer": "one", "answer_start": ""}))
    assert [answers for *_, answers in read(name, TASK)] == [((31, "Paris"),), ((19, "one"),)]
    assert "Moved 1 answer" in read.notes
    assert "first of several places" in read.notes


def test_an_answer_outside_the_context_serves_only_generation(save, read):
    name = save("a.csv", table({"answer": "France"}, {"answer": "café"}))
    assert [question for question, *_ in read(name, TASK, skip_unusable=True)] == ["Who?"]
    assert "Skipped 1 row whose answer is not in the context (a.csv, line 2)." in read.sentences
    assert read(name, "seq2seq")[0][2] == ((-1, "France"),)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answers": '{"text": ["Paris"'}, "not valid JSON"),
        ({"answers": "{'text': [print('Paris')]}"}, "not valid JSON"),
        ({"answers": '{"text": ["a", "b"], "answer_start": [1]}'}, "2 answers and 1 starts"),
        ({"answer": "Paris", "answer_start": "soon"}, "not a whole number"),
    ],
)
def test_broken_answers(row, message, save, read):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read(save("a.csv", table(row)), TASK)
