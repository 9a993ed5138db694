import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch
from corpora import everything, score, sentence
from torch.utils._python_dispatch import TorchDispatchMode

import memfit
from memfit.models.lora import add_adapters
from memfit.tasks.base.metrics import rouge_scores, squad_scores
from memfit.tasks.base.resolve import resolve
from memfit.tasks.sequence_classification import ClassScorer, RegressionScorer

LINES = "\n".join(sentence(row, 1 + 3 * row) for row in range(11))
PAIRS = [{"source": sentence(row, 3 + row), "target": sentence(-row, 1 + row)} for row in range(5)]
LABELLED = [{"text": sentence(row, 3 + row), "label": row % 3} for row in range(7)]
QUESTIONS = [
    {"question": "w1", "context": "w2 " + sentence(row, 5 * row), "answers": {"text": ["w2"], "answer_start": [0]}}
    for row in range(5)
]
CASES = {"llama": LINES, "bert": LINES, "t5": PAIRS, "gpt2": LABELLED, "longformer": QUESTIONS}


def corpus_of(bench, model_type, **flags):
    path = bench.write(CASES[model_type])
    flags |= {"target_seq": 8} if model_type == "t5" else {"line_by_line": CASES[model_type] is LINES}
    return bench.prepare(model_type, path, eval_data=path, **flags)


@pytest.mark.parametrize("model_type", CASES)
def test_the_loss_is_that_of_one_whole_batch(bench, model_type):
    corpus = corpus_of(bench, model_type, eval_batch=2)
    model = bench.model(corpus)
    scores = score(model, corpus)
    assert model.training
    assert scores["loss"] == pytest.approx(model.eval()(**everything(corpus.evaluation)).loss.item(), rel=1e-5)
    assert score(model, corpus) == scores and not model.training


def test_no_generator_moves(bench):
    corpus = corpus_of(bench, "bert")
    model = bench.model(corpus)

    def draw(*_):
        torch.rand(1)
        random.random()

    model.register_forward_pre_hook(draw)
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    score(model, corpus)
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and result.shape[-1] == 128:
            self.rows = max(self.rows, 0 if result.is_meta else len(result))
        return result


@pytest.mark.parametrize("model_type", ["llama", "bert", "t5"])
def test_the_chunked_loss_under_lora_scores_the_same_with_no_full_logits(bench, model_type):
    corpus = corpus_of(bench, model_type, eval_batch=4)
    model = bench.model(corpus)
    with LargestLogits() as plain:
        expected = score(model, corpus)
    memfit.apply(model, loss="chunked", chunk_tokens=4)
    adapted = add_adapters(model, resolve(bench.source, dataclasses.replace(corpus.job, lora=2)).lora)
    with LargestLogits() as chunked:
        assert score(adapted, corpus) == pytest.approx(expected, rel=1e-5)
    assert chunked.rows <= 4 < plain.rows


def test_a_model_that_has_learned_its_targets_generates_them(bench):
    corpus = corpus_of(bench, "t5")
    model, batch = bench.model(corpus).eval(), everything(corpus.training)
    assert score(model, corpus)["exact_match"] == 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(60):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    scores = score(model, corpus)
    assert (scores["exact_match"], scores["rouge1"], scores["rougeL"]) == (1, 1, 1)


def test_rouge():
    scores = rouge_scores("The cat, was found under the bed.", "the cat was under the bed")
    assert scores == pytest.approx({"rouge1": 12 / 13, "rouge2": 8 / 11, "rougeL": 12 / 13})
    assert rouge_scores("b a", "a b") == {"rouge1": 1, "rouge2": 0, "rougeL": 0.5}
    assert rouge_scores("日本語", "日本")["rouge1"] == 0.8


def test_squad_scores():
    assert squad_scores("The Broncos!", ["Denver Broncos", "broncos"]) == {"exact_match": 1, "f1": 1}
    assert squad_scores("the Denver team", ["Denver Broncos"]) == {"exact_match": 0, "f1": 0.5}
    assert (squad_scores("", [])["f1"], squad_scores("x", [])["f1"], squad_scores("", ["x"])["f1"]) == (1, 0, 0)


def metrics(scorer, logits, labels):
    scorer.add([], {"labels": torch.tensor(labels)}, SimpleNamespace(logits=logits))
    return scorer.metrics()


def test_class_metrics():
    binary = metrics(ClassScorer(2), torch.eye(2)[[1, 0, 1, 1]], [1, 1, 1, 0])
    assert binary == pytest.approx({"accuracy": 0.5, "f1": 2 / 3, "matthews": -1 / 3})
    assert metrics(ClassScorer(3), torch.eye(3)[[0, 2, 1, 0, 0, 1]], [0, 1, 2] * 2)["f1"] == pytest.approx(0.8 / 3)


def test_regression_metrics():
    scores = metrics(RegressionScorer(), torch.tensor([[1.0], [1], [2], [8]]), [1.0, 2, 3, 4])
    assert scores == pytest.approx({"pearson": 11 / (34 * 5) ** 0.5, "spearman": 0.9**0.5})
