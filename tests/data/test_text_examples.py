import gzip
import math
import random

import pytest
import torch
import transformers
from corpora import everything, said, score, sentence, words

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.data.preparing import prepare_for_scoring
from memfit.data.tokenizing import byte_tokenizer, is_byte_tokenizer

NOISE = random.Random(0).randbytes(4000)


def test_blocks_hold_the_text_in_order_across_pieces(bench):
    text = sentence(0, 20_000)
    corpus = bench.prepare("llama", bench.write(text), seq=64)
    batch = everything(corpus.training)
    assert words(corpus, batch["input_ids"].flatten()).split() == ["<s>", *text.split()][: 312 * 64]
    assert torch.equal(batch["labels"], batch["input_ids"])
    assert "last 34 tokens" in said(corpus)
    assert (corpus.job.task, corpus.job.padding) == ("causal-lm", "none")


def test_a_share_is_held_out_from_the_end(bench):
    text = sentence(0, 999)
    corpus = bench.prepare("gpt2", bench.write(text), seq=50, eval_share=0.1)
    assert len(corpus.training) == 18
    assert words(corpus, everything(corpus.evaluation)["input_ids"].flatten()).split() == [*text.split()[900:], "</s>"]


def test_the_fingerprint_follows_the_text_and_not_its_file(bench):
    text = "\n".join(sentence(line, 9) for line in range(3000))
    saved = [text, text.replace("\n", "\r\n").encode("utf-8-sig"), text + " w1"]
    clean, windows, other = (bench.prepare("gpt2", bench.write(c, f"{i}.txt")).fingerprint for i, c in enumerate(saved))
    assert clean == windows != other


@pytest.mark.parametrize(("text", "message"), [("", "empty"), (" \n\n", "empty"), ("w1 w2 w3", "fewer than one block")])
def test_too_little_text_is_explained(bench, text, message):
    with pytest.raises(InputError, match=message):
        bench.prepare("gpt2", bench.write(text), seq=32)


def test_lines_end_unless_they_were_cut(bench):
    corpus = bench.prepare("gpt2", bench.write("w1 w2\n\nw3 w4 w5 w6 w7\n"), seq=4, line_by_line=True)
    batch = everything(corpus.training)
    assert [words(corpus, row) for row in batch["labels"]] == ["w1 w2 </s>", "w3 w4 w5 w6"]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert "1 of 2 examples are truncated to --seq 4" in said(corpus)
    assert "pad_token_id" not in corpus.job.set  # The end's embedding would never train.


def test_masking_has_berts_shares_and_spares_special_tokens(bench):
    corpus = bench.prepare("bert", bench.write(sentence(0, 40_000)), seq=64, mlm_probability=0.25)
    batch = everything(corpus.training)
    ids, labels = batch["input_ids"], batch["labels"]
    is_hidden = labels != -100
    assert (ids[:, 0] == 1).all() and (ids[:, -1] == 2).all() and not is_hidden[:, [0, -1]].any()
    assert is_hidden[:, 1:-1].float().mean() == pytest.approx(0.25, abs=0.01)
    assert (ids[is_hidden] == 4).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (ids == labels)[is_hidden].float().mean() == pytest.approx(0.1, abs=0.015)


def test_masking_depends_only_on_the_seed_and_the_example(bench):
    examples = bench.prepare("bert", bench.write(sentence(0, 400)), seq=64).training
    alone = examples.batch([3], seed=7)["labels"][0]
    assert torch.equal(examples.batch([1, 3], seed=7)["labels"][1], alone)
    assert not torch.equal(examples.batch([3], seed=8)["labels"][0], alone)


def test_a_short_line_always_hides_something(bench):
    examples = bench.prepare("bert", bench.write("w1\n" * 30), line_by_line=True).training
    assert (everything(examples)["labels"][:, 1] != -100).all()


@pytest.mark.parametrize("name", ["noise.bin", "noise.csv"])
def test_bytes_are_random_windows_of_any_file(bench, name):
    corpus = bench.prepare("gpt2", bench.write(NOISE, name), tokenizer="bytes", seq=32, eval_share=0.2)
    starts = {NOISE.index(bytes(row.tolist())) for row in everything(corpus.training)["input_ids"]}
    assert len(starts) > 90 and max(starts) <= 3200 - 32 and any(start % 32 for start in starts)
    assert bytes(everything(corpus.evaluation)["input_ids"].flatten().tolist()) == NOISE[3200:]
    assert corpus.job.set["vocab_size"] == 256
    assert not (bench.folder / "cache").exists()
    scores = score(bench.model(corpus), corpus)
    assert scores["bits_per_byte"] == pytest.approx(8, abs=0.1)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


def test_bytes_of_a_compressed_file_are_its_content(bench):
    corpus = bench.prepare("gpt2", bench.write(gzip.compress(NOISE), "noise.gz"), tokenizer="bytes", seq=32)
    assert all(bytes(row.tolist()) in NOISE for row in everything(corpus.training)["input_ids"])


def test_a_saved_byte_tokenizer_is_still_bytes(bench):
    corpus = bench.prepare("gpt2", path := bench.write(NOISE, "noise.bin"), tokenizer="bytes", seq=32)
    bench.model(corpus).save_pretrained(saved := bench.folder / "saved")
    corpus.preprocessor.save_pretrained(saved)
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    text = "".join(map(chr, range(0x180))) + " 日本 ,\n"
    assert is_byte_tokenizer(tokenizer)
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    job = Job("saved", seq=32, set=corpus.job.set)
    again = prepare_for_scoring(Data(data=path), job, bench.source, str(saved), lambda *_: None)
    assert bytes(everything(again.evaluation)["input_ids"].flatten().tolist()) == NOISE


def test_bytes_end_each_text_of_a_pair():
    assert byte_tokenizer(ends_texts=True)("a", "b")["input_ids"] == [97, 3, 98, 3]


def test_a_file_that_shrinks_is_reported(bench):
    corpus = bench.prepare("gpt2", bench.write(NOISE, "noise.bin"), tokenizer="bytes", seq=32)
    bench.write(b"x", "noise.bin")
    with pytest.raises(InputError, match="shorter"):
        everything(corpus.training)
