"""A checkpoint resumes only on examples with its fingerprint. These are the ones that the first release computed."""

import gzip

import pytest
from corpora import TURNS, WORDS, sentence, table, turn

BOOK = "\r\n".join(sentence(line, 12) + " é" for line in range(6000))  # Longer than one group of pieces.
CHATS = [{"messages": [turn("user", sentence(row, 3)), turn("assistant", sentence(-row, row + 1))]} for row in range(9)]
PAIRS = [{"source": sentence(row, 3 + row), "target": sentence(-row, 1 + row)} for row in range(9)]
QUESTIONS = [{"question": "w70", "context": " ".join(WORDS[:60]), "answer": word} for word in ("w3", "w50")]
IMAGES = {f"d/{name}/a.pgm": b"P5 1 1 255 " + name[0].encode() for name in ("cat", "dog")}
CASES = {
    "blocks": ("llama", {"a.txt": BOOK}, {"seq": 64, "eval_share": 0.1}),
    "masked lines": ("bert", {"a.txt": BOOK[:900]}, {"seq": 8, "line_by_line": True}),
    "bytes": ("gpt2", {"a.txt": BOOK}, {"seq": 64, "tokenizer": "bytes"}),
    "compressed bytes": ("gpt2", {"a.gz": gzip.compress(BOOK.encode() * 4, 1)}, {"seq": 64, "tokenizer": "bytes"}),
    "packed chats": ("llama", {"a.jsonl": CHATS}, {"seq": 32, "packing": True, "template": TURNS}),
    "pairs": ("t5", {"a.jsonl": PAIRS}, {"seq": 8, "target_seq": 6}),
    "spans": ("bert", {"a.jsonl": QUESTIONS}, {"seq": 24}),
    "generated answers": ("t5", {"a.jsonl": QUESTIONS}, {"seq": 40, "target_seq": 6}),
    "labels": ("bert", {"a.csv": table(["01", "2", "N/A", "1.0"] * 5)}, {"seq": 8, "eval_share": 0.2}),
    "images": ("vit", IMAGES, {}),
}
FINGERPRINTS = {
    "blocks": "64e235af2c7606fa",
    "masked lines": "f08ea2f06319d962",
    "bytes": "b2e339060e103350",
    "compressed bytes": "7700c83c1167f6ad",
    "packed chats": "b52c35883b6165e3",
    "pairs": "abaa97c806a33d08",
    "spans": "92d3b0891d6086b0",
    "generated answers": "1edcdfe5943a5c0f",
    "labels": "ca6a49428bb0c681",
    "images": "a7932b025fc21359",
}


@pytest.mark.parametrize("case", CASES)
def test_the_fingerprint_is_that_of_the_first_release(case, bench):
    model_type, files, flags = CASES[case]
    for name, content in files.items():
        (bench.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path = bench.write(content, name)
    corpus = bench.prepare(model_type, path if len(files) == 1 else bench.folder / "d", legacy_reading=True, **flags)
    assert corpus.fingerprint[:16] == FINGERPRINTS[case]
