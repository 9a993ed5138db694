"""Whatever the task, `evaluate` finds the run's own held-out rows, and `--resume` knows its data and model again."""

import json
from pathlib import Path

import pytest
from corpora import MODELS, sentence, word_tokenizer
from PIL import Image

import memfit

ROWS = {
    "chat": lambda n: {"prompt": sentence(n, 3 + n % 4), "completion": sentence(-n, 3)},
    "text": lambda n: {"text": sentence(n, 20)},
    "classes": lambda n: {"text": sentence(n, 3 + n % 4), "label": ["no", "yes", "maybe"][n % 3]},
    "scores": lambda n: {"text": sentence(n, 4), "label": n / 7},
    "questions": lambda n: {
        "question": sentence(n, 2),
        "context": "w1 " + sentence(-n, 8),
        "answers": {"text": ["w1"], "answer_start": [0]},
    },
    "images": lambda n: {"image": f"{n}.png", "label": "ab"[n % 2]},
}


@pytest.mark.parametrize(
    ("model_type", "rows", "options"),
    [
        ("llama", "chat", {"packing": True, "seq": 32, "add_tokens": "w5", "lora": 2}),
        ("gpt2", "text", {"seq": 8, "add_tokens": "extra"}),
        ("bert", "text", {"task": "masked-lm", "seq": 16}),
        ("bert", "classes", {"task": "sequence-classification", "lora": 2}),
        ("llama", "scores", {"task": "sequence-classification", "set": {"num_labels": 1}}),
        ("bert", "questions", {"task": "question-answering"}),
        ("t5", "chat", {"task": "seq2seq", "prefix": "w2 ", "lora": 2}),
        ("vit", "images", {"task": "image-classification", "image_size": 24}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_is_scored_and_resumed_on_its_own_data(train, here, model_type, rows, options):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": model_type} | MODELS[model_type]))
    Path("rows.jsonl").write_text("".join(json.dumps(ROWS[rows](number)) + "\n" for number in range(20)))
    if rows == "images":
        for number in range(20):
            Image.new("RGB", (16, 16), (number * 12, 0, 0)).save(f"{number}.png")
    else:
        word_tokenizer(model_type).save_pretrained("model")
    job = {"model": "model", "data": "rows.jsonl", "tokenizer": None, "seq": None, "from_scratch": True} | options
    train(steps=1, eval_share=0.2, **job)
    run = train(steps=2, eval_share=0.2, resume=True, **job)
    assert memfit.evaluate("out", device="cpu", quiet=True)[0].metrics == pytest.approx(run.metrics, nan_ok=True)
    assert not any(str(here) in path.read_text() for path in Path("out").rglob("*.json"))
