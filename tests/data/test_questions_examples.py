import json
from types import SimpleNamespace

import pytest
import torch
from corpora import WORDS, everything, said, score, words

from memfit.core.errors import InputError
from memfit.tasks.question_answering import best_span

CONTEXT = " ".join(WORDS[:60])


def squad(bench, *answers, contexts=(CONTEXT,)):
    def question(context, answer):
        found = [{"text": answer, "answer_start": context.index(answer)}] if answer else []
        return {"id": "0", "question": "w70 w71", "answers": found, "is_impossible": not answer}

    paragraphs = [{"context": text, "qas": [question(text, answer) for answer in answers]} for text in contexts]
    return bench.write(json.dumps({"data": [{"title": "t", "paragraphs": paragraphs}]}), "squad.json")


class Oracle(torch.nn.Module):
    """Points where the labels do, `late` tokens later."""

    config = None

    def __init__(self, late=0):
        super().__init__()
        self.late = late

    def forward(self, input_ids, start_positions, end_positions, **_):
        ends = end_positions + self.late * (end_positions > 0)
        starts, ends = (torch.nn.functional.one_hot(at, input_ids.shape[1]).float() for at in (start_positions, ends))
        return SimpleNamespace(loss=torch.tensor(0.0), start_logits=starts, end_logits=ends)


@pytest.mark.parametrize("model_type", ["bert", "longformer"])
def test_windows_overlap_and_point_at_the_answer(bench, model_type):
    corpus = bench.prepare(model_type, squad(bench, "w16 w17"), seq=24, stride=6)
    batch = everything(corpus.training)
    spans = zip(batch["input_ids"], batch["start_positions"], batch["end_positions"], strict=True)
    assert [words(corpus, ids[start : end + 1]) for ids, start, end in spans][:3] == ["w16 w17", "w16 w17", "<s>"]
    windows = [[word for word in words(corpus, ids).split() if word in WORDS] for ids in batch["input_ids"]]
    assert all(window[:2] == ["w70", "w71"] for window in windows)
    assert windows[0][-6:] == windows[1][2:8]
    assert {word for window in windows for word in window[2:]} == set(WORDS[:60])
    assert corpus.job.task == "question-answering" and "1 of 1 examples are split" in said(corpus)
    assert bench.model(corpus)(**batch).loss.isfinite()


def test_an_answer_across_windows_is_skipped_in_training_and_still_scored(bench):
    path = squad(bench, "w0", " ".join(WORDS[10:30]))
    corpus = bench.prepare("bert", path, seq=24, eval_data=path, skip_unusable=True)
    assert "1 of 2 examples have an answer that no window holds" in said(corpus)
    assert score(Oracle(), corpus)["exact_match"] == 0.5


def test_spans_are_scored_over_all_windows(bench):
    path = squad(bench, "w0", "w40 w41", None)
    corpus = bench.prepare("bert", path, seq=24, eval_data=path, eval_batch=3)
    assert score(Oracle(), corpus) == {"loss": 0, "exact_match": 1, "f1": 1}
    late = score(Oracle(late=1), corpus)
    assert (late["exact_match"], late["f1"]) == pytest.approx((1 / 3, (2 / 3 + 4 / 5 + 1) / 3))


def test_a_span_never_ends_before_it_starts():
    assert best_span(torch.tensor([0.0, 1, 9]), torch.tensor([8.0, 2, 1])) == (10, 2, 2)


def test_questions_feed_t5(bench):
    path = squad(bench, "w2 w3")
    corpus = bench.prepare("t5", path, seq=40, eval_data=path, eval_generate=4)
    batch = everything(corpus.training)
    assert all(words(corpus, ids).startswith("question : w70 w71 context : w") for ids in batch["input_ids"])
    assert [words(corpus, labels) for labels in batch["labels"]] == ["w2 w3 </s>", "</s>", "</s>"]


def test_of_two_generated_answers_the_surer_counts(bench):
    path = squad(bench, "w2 w3")
    corpus = bench.prepare("t5", path, seq=40, eval_data=path)
    right, wrong = (corpus.preprocessor(text)["input_ids"] for text in ("w2 w3", "w8 w9"))
    model = Oracle()
    model.generate = lambda **_: torch.tensor([wrong, right, [2, 0, 0]])
    model.forward = lambda labels, **_: SimpleNamespace(loss=torch.tensor(float(labels.tolist() != [right])))
    assert score(model, corpus)["exact_match"] == 1


def test_a_context_is_held_out_with_all_its_questions(bench):
    contexts = [f"w0 w1 {word}" for word in WORDS[2:22]]
    corpus = bench.prepare("bert", squad(bench, "w0", "w1", contexts=contexts), eval_share=0.25)
    ours, theirs = (
        {tuple(r) for r in everything(e)["input_ids"].tolist()} for e in (corpus.training, corpus.evaluation)
    )
    assert not ours & theirs and len(corpus.training) + len(corpus.evaluation) == 40 and 4 <= len(theirs) <= 6


def test_a_stride_that_leaves_no_room_is_refused(bench):
    with pytest.raises(InputError, match="Lower --stride"):
        bench.prepare("bert", squad(bench, "w0"), seq=24, stride=19)
