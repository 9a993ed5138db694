import pytest
import torch
from corpora import MODELS, everything, no_progress, said, sentence, word_tokenizer, words

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.data.preparing import prepare
from memfit.models.sources import ModelSource
from memfit.tasks.base.task import task_of

TEXT = sentence(0, 300)
PAIRS = [{"source": sentence(row, 3 + row), "target": sentence(-row, 1 + row)} for row in range(4)]
LABELLED = [{"text": sentence(row, 3 + row), "label": row % 2} for row in range(4)]
QUESTIONS = [{"question": "w1", "context": "w2 w3", "answers": {"text": ["w3"], "answer_start": [3]}}]


@pytest.mark.parametrize(
    ("model_type", "content", "flags", "task"),
    [
        ("gpt2", TEXT, {}, "causal-lm"),
        ("bert", TEXT, {}, "masked-lm"),
        ("bart", TEXT, {}, "masked-lm"),
        ("longformer", TEXT, {"global_tokens": "10%"}, "masked-lm"),
        ("llama", PAIRS, {}, "causal-lm"),
        ("t5", PAIRS, {}, "seq2seq"),
        ("m2m_100", PAIRS, {}, "seq2seq"),
        ("t5", QUESTIONS, {}, "seq2seq"),
        ("longformer", QUESTIONS, {}, "question-answering"),
        ("gpt2", LABELLED, {}, "sequence-classification"),
        ("bart", LABELLED, {}, "sequence-classification"),
        ("bart", LABELLED, {"tokenizer": "bytes"}, "sequence-classification"),
        ("t5", PAIRS, {"tokenizer": "bytes"}, "seq2seq"),
        ("bert", TEXT, {"tokenizer": "bytes"}, "masked-lm"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_the_task_follows_the_data_and_batches_are_those_forecast(bench, model_type, content, flags, task):
    corpus = bench.prepare(model_type, bench.write(content), seq=32, **flags)
    model, batch = bench.model(corpus), everything(corpus.training)
    forecast = task_of(corpus.job).worst_batch(corpus.job, model.config, len(corpus.training))
    assert corpus.job.task == task
    assert {n: (t.dtype, t.dim()) for n, t in batch.items()} == {n: (t.dtype, t.dim()) for n, t in forecast.items()}
    assert batch["input_ids"].shape[1] == corpus.training.extent.seq <= 32
    assert model(**batch).loss.isfinite()


@pytest.mark.parametrize("model_type", ["t5", "bart", "mbart", "m2m_100"])
def test_the_decoders_inputs_are_those_that_the_model_would_make(bench, model_type):
    corpus = bench.prepare(model_type, bench.write(PAIRS))
    model, batch = bench.model(corpus).eval(), everything(corpus.training)
    without = {name: tensor for name, tensor in batch.items() if name != "decoder_input_ids"}
    assert torch.equal(model(**batch).logits, model(**without).logits)


def test_sources_and_targets_keep_their_ends_when_cut(bench):
    path = bench.write([{"source": "w1 w2 w3 w4", "target": "w5 w6 w7"}])
    corpus = bench.prepare("t5", path, seq=4, target_seq=3, prefix="w0 ", eval_data=path)
    batch = everything(corpus.training)
    assert (words(corpus, batch["input_ids"][0]), words(corpus, batch["labels"][0])) == ("w0 w1 w2 </s>", "w5 w6 </s>")
    assert "--seq 4" in said(corpus) and "--target-seq 3" in said(corpus)
    assert (corpus.job.eval_generate, corpus.job.eval_batch) == (3, 8)


def test_global_attention_is_on_the_first_real_tokens(bench):
    corpus = bench.prepare("longformer", bench.write(LABELLED), seq=60, global_tokens="10%")
    assert corpus.job.global_tokens == 6
    assert everything(corpus.training)["global_attention_mask"].sum(1).tolist() == [5, 6, 6, 6]


def test_an_encoder_trained_causally_cannot_see_ahead(bench):
    corpus = bench.prepare("bert", bench.write(TEXT), task="causal-lm", seq=16)
    model, ids = bench.model(corpus).eval(), everything(corpus.training)["input_ids"]
    assert torch.allclose(model(ids).logits[:, :4], model(ids[:, :4]).logits, atol=1e-6)


@pytest.mark.parametrize(("rows", "expected"), [(97, 99), (128, 128)])
def test_added_tokens_grow_the_embeddings_only_past_their_spare_rows(bench, rows, expected):
    path = bench.write("new1 new2 " + TEXT)
    corpus = bench.prepare("gpt2", path, fields={"vocab_size": rows}, seq=16, add_tokens=("new1", "new2"))
    assert everything(corpus.training)["input_ids"][0, :2].tolist() == [97, 98]
    assert bench.model(corpus).config.vocab_size == expected


def test_another_tokenizer_brings_its_size_and_special_ids(bench):
    word_tokenizer("t5").save_pretrained(other := bench.folder / "other")
    fields = {"vocab_size": 500, "eos_token_id": 499, "pad_token_id": 498, "decoder_start_token_id": 499}
    config = bench.model(bench.prepare("bart", bench.write(PAIRS), fields=fields, tokenizer=str(other))).config
    assert [getattr(config, name) for name in fields] == [97, 2, 0, 2]


@pytest.mark.parametrize(
    ("model_type", "content", "flags", "message"),
    [
        ("t5", TEXT, {}, "plain text, which t5 models cannot"),
        ("gpt2", TEXT, {"seq": 2000}, "--extend-positions"),
        ("gpt2", TEXT, {"fields": {"vocab_size": 50}, "seq": 8}, "embeddings for 50"),
        ("gpt2", TEXT, {"packing": True}, "--line-by-line"),
        ("bert", TEXT, {"packing": True, "line_by_line": True}, "--packing is for causal-lm"),
        ("bert", TEXT, {"seq": 2}, "no room"),
        ("bert", TEXT, {"stride": 4}, "--stride"),
        ("bert", LABELLED, {"prefix": "a"}, "--prefix"),
        ("bert", LABELLED[:1], {"eval_share": 0.5}, "too small to hold a share out"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_cannot_work_is_refused(bench, model_type, content, flags, message):
    with pytest.raises(InputError, match=message):
        bench.prepare(model_type, bench.write(content), **flags)


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "llama"])
def test_a_folder_with_only_a_config_asks_for_a_tokenizer(bench, model_type):
    bench.write(f'{{"model_type": "{model_type}"}}', "config.json")
    source = ModelSource({"model_type": model_type} | MODELS[model_type])
    for own in (None, str(bench.folder)):
        with pytest.raises(InputError, match="Give --tokenizer"):
            prepare(Data(data=bench.write(TEXT)), Job("model"), source, own, no_progress)
