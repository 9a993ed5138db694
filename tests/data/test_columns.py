import json

import pytest

from memfit.core.errors import InputError
from memfit.data.formats import ANY_FORMAT
from memfit.data.records import Chat, LabelledText, Pair, Question, Text

CLASSIFY = "sequence-classification"
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief"}
TRANSLATION = {"translation": {"de": "Hund", "en": "dog"}}


@pytest.fixture
def read_rows(save, read):
    return lambda rows, task, **flags: read(save("a.jsonl", "\n".join(map(json.dumps, rows))), task, **flags)


@pytest.mark.parametrize(
    ("row", "task", "expected", "look"),
    [
        ({"id": 1, "text": "a", "url": "u"}, "causal-lm", ("a", True), Text),
        ({"id": 1, "lyrics": "a"}, "masked-lm", ("a", True), Text),
        ({"text": "a", "label": 1}, "causal-lm", ("a", True), LabelledText),
        ({"text": "a", "summary": "b"}, "causal-lm", ("a", True), Pair),
        ({"source": "web", "text": "a", "target": 1}, "causal-lm", ("a", True), LabelledText),
        ({"idx": 0, "sentence": "a", "label": 1}, CLASSIFY, ("a", None, "1"), LabelledText),
        ({"Review": "a", "Sentiment": "good"}, CLASSIFY, ("a", None, "good"), LabelledText),
        ({"headline": "a", "label": 1}, CLASSIFY, ("a", None, "1"), LabelledText),
        ({"text": "a", "target": 1, "keyword": "k"}, CLASSIFY, ("a", None, "1"), LabelledText),
        ({"text": "a", "label": 1, "category": "c"}, CLASSIFY, ("a", None, "1"), LabelledText),
        ({"Sentence 1": "a", "Sentence 2": "b", "label": 1}, CLASSIFY, ("a", "b", "1"), LabelledText),
        ({"premise": "a", "hypothesis": "b", "label": 1}, CLASSIFY, ("a", "b", "1"), LabelledText),
        ({"question": "a", "sentence": "b", "label": 1}, CLASSIFY, ("a", "b", "1"), LabelledText),
        ({"question1": "a", "question2": "b", "is_duplicate": 1}, CLASSIFY, ("a", "b", "1"), LabelledText),
        ({"Quality": 1, "#1 ID": 7, "#1 String": "a", "#2 String": "b"}, CLASSIFY, ("a", "b", "1"), LabelledText),
        ({"question": "a", "passage": "b", "answer": True}, CLASSIFY, ("a", "b", "true"), LabelledText),
        ({"prompt": "a", "completion": " b"}, "causal-lm", ("a", " b"), Pair),
        ({"prompt": "a", "completion": " b"}, "seq2seq", ("a", "b"), Pair),
        ({"instruction": "a", "input": "c", "output": "b", "text": "t"}, "causal-lm", ("a\n\nc", "b"), Pair),
        ({"instruction": "a", "input": "", "output": "b"}, "causal-lm", ("a", "b"), Pair),
        ({"instruction": "a", "context": "c", "response": "b", "category": "x"}, "seq2seq", ("a\n\nc", "b"), Pair),
        ({"article": "a", "highlights": "b", "id": "x"}, "seq2seq", ("a", "b"), Pair),
        ({"dialogue": "a", "summary": "b"}, "seq2seq", ("a", "b"), Pair),
        ({"question": "a", "answer": 4}, "seq2seq", ("a", "4"), Pair),
        ({"question": "a", "context": "b c", "answer": "c"}, "seq2seq", ("a", "b c", ((2, "c"),)), Question),
        ({"question": "a", "context": "b c", "answer": "c"}, "causal-lm", ("a\n\nb c", "c"), Question),
        ({"messages": [USER, ANSWER], "prompt": "Hi"}, "causal-lm", ([USER, ANSWER],), Chat),
        ({"messages": json.dumps([USER, ANSWER])}, "causal-lm", ([USER, ANSWER],), Chat),
        ({"messages": f"[{USER}\n {ANSWER}]"}, "causal-lm", ([USER, ANSWER],), Chat),
        ({"prompt": [USER], "completion": [ANSWER]}, "causal-lm", ([USER, ANSWER],), Chat),
        ({"system": "Be brief", "prompt": "Hi", "response": "Hello"}, "causal-lm", ([SYSTEM, USER, ANSWER],), Chat),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            "causal-lm",
            ([USER, ANSWER],),
            Chat,
        ),
        (
            {"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}], "name": None}, ANSWER]},
            "causal-lm",
            ([USER, ANSWER],),
            Chat,
        ),
    ],
)
def test_columns_are_inferred(row, task, expected, look, read_rows, read):
    assert read_rows([row], task) == [expected]
    assert read.source.kind(ANY_FORMAT) is look


@pytest.mark.parametrize(
    ("row", "task", "flags", "expected"),
    [
        (TRANSLATION, "seq2seq", {"text_column": "en", "label_column": "de"}, ("dog", "Hund")),
        (TRANSLATION, "seq2seq", {"text_column": "translation.de"}, ("Hund", "dog")),
        (TRANSLATION, "masked-lm", {"text_column": "de"}, ("Hund", True)),
        ({"prompt": "a", "completion": "b"}, "causal-lm", {"text_column": "completion"}, ("b", True)),
        ({"q": "a", "r": "b", "text": "c"}, "causal-lm", {"text_column": "q", "label_column": "r"}, ("a", "b")),
        ({"text": "a", "label": 1, "My Tag": "x"}, CLASSIFY, {"label_column": "my_tag"}, ("a", None, "x")),
        ({"text": "a", "b": "b", "label": 1}, CLASSIFY, {"pair_column": "b"}, ("a", "b", "1")),
        ({"text": "a", "meta": {"kind": "x"}}, CLASSIFY, {"label_column": "meta.kind"}, ("a", None, "x")),
        ({"chosen": [USER, ANSWER], "rejected": [USER]}, "causal-lm", {"text_column": "chosen"}, ([USER, ANSWER],)),
    ],
)
def test_flags_name_columns(row, task, flags, expected, read_rows):
    assert read_rows([row], task, **flags) == [expected]


@pytest.mark.parametrize(
    ("row", "task", "flags", "message"),
    [
        (TRANSLATION, "seq2seq", {}, "--text-column de --label-column en, or the reverse"),
        ({"text": "a", "topic": 1, "rating": 2}, CLASSIFY, {}, "whether to read topic or rating.* --label-column"),
        ({"body": "a", "comment": "b"}, "causal-lm", {}, "whether to read body or comment"),
        ({"a": "a", "b": "b"}, CLASSIFY, {}, "has the columns 'a', 'b', but sequence-classification needs"),
        ({"sentence2": "a", "label": 1}, CLASSIFY, {}, "has the columns 'sentence2', 'label'"),
        ({"text": "a", "id": 1}, CLASSIFY, {}, "has the columns 'text', 'id'"),
        ({"label": 1}, "causal-lm", {}, "has the columns 'label'"),
        ({"text": "a", "label": 1}, CLASSIFY, {"text_column": "txet"}, "no column 'txet'.* Choose from: text, label"),
        ({"text": "a", "Text": "b"}, "causal-lm", {}, "'text' and 'Text' have one name"),
        ({"messages": [USER, ANSWER]}, "masked-lm", {}, "masked-lm needs text"),
        ({"messages": [{"role": "judge", "content": "a"}]}, "causal-lm", {}, "line 1.*message 1 has the role 'judge'"),
        ({"messages": [USER, {"role": "assistant"}]}, "causal-lm", {}, "message 2 needs a role and a content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "causal-lm", {}, "text only"),
    ],
)
def test_what_is_ambiguous_is_refused(row, task, flags, message, read_rows):
    with pytest.raises(InputError, match=message):
        read_rows([row], task, **flags)


def test_a_column_that_first_comes_late_is_used_or_counted(read_rows, read):
    row = {"instruction": "a", "output": "b"}
    assert read_rows([row] * 150 + [row | {"input": "c", "topic": "t"}], "causal-lm")[-1] == ("a\n\nc", "b")
    assert "Did not use 'topic' in 1 row" in read.notes


def test_tool_calls_are_kept_and_unanswered_chats_are_counted(read_rows, read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    rows = [{"messages": [USER, call], "source": "x"}, {"messages": [USER]}]
    assert read_rows(rows, "causal-lm", skip_unusable=True) == [([USER, {**call, "content": ""}],)]
    assert read.sentences == [
        "a.jsonl: messages from 'messages'. Not used: 'source'.",
        "Skipped 1 row with no answer from the assistant (a.jsonl, line 2).",
    ]
