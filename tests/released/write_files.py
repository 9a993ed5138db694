"""Write `0.1.0/`: what that release stores. Run it with the release's source first on PYTHONPATH, and a new folder."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

WORDS = ["the", "card", "is", "full", "again", "today", "small", "batch", "fits", "not"]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
SCHEDULE = {"steps": 4, "save_every": 2, "save_limit": 4, "lr": 1e-2}
SHARED = SCHEDULE | {"device": "cpu", "quiet": True, "batch": 4, "eval_share": 0.2}
RUNS = {
    "text": {"model": "llama", "data": "notes.txt", "seq": 16},
    "completions": {"model": "llama", "data": "completions.jsonl", "seq": 32, "packing": True, "lora": 2},
    "classes": {"model": "bert", "data": "reviews.csv", "seq": 16, "lora": 2},
    "answers": {"model": "bert", "data": "questions.jsonl", "seq": 32},
}


def write_inputs():
    import tokenizers
    import transformers

    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(4, 9))) for _ in range(40)]
    Path("notes.txt").write_text("\n".join(texts) + "\n")
    rows = "".join(f"{text};{draw.choice(['good', 'bad'])}\r\n" for text in texts)
    Path("reviews.csv").write_text(f"Text;Label\r\n{rows}", encoding="utf-8-sig", newline="")
    tables = {
        "completions": [{"prompt": text, "completion": f" {text.split()[0]}"} for text in texts],
        "questions": [
            {
                "context": text,
                "question": "is the card full",
                "answers": {"text": [text.split()[0]], "answer_start": [0]},
            }
            for text in texts
        ],
    }
    for name, table in tables.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[END]", "[UNK]", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[END]")
    transformers.set_seed(0)
    for name, kind in (("llama", transformers.AutoModelForCausalLM), ("bert", transformers.AutoModel)):
        config = transformers.AutoConfig.for_model(name, vocab_size=16, max_position_embeddings=32, **SIZES)
        kind.from_config(config).save_pretrained(name)
        tokenizer.save_pretrained(name)


def main():
    import memfit

    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ["MEMFIT_CACHE"] = str(Path("cache").resolve())
    write_inputs()
    for name, options in RUNS.items():
        memfit.train(output=name, **SHARED | options)
        for path in Path(name).iterdir():  # As if it had been killed, but for its log, which the tests compare with.
            if path.name not in ("checkpoint-2", "base", "metrics.jsonl"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    memfit.plan("llama-3.2-1b", "t4", global_batch=4, seq=128, set={"num_hidden_layers": 2}).save("plan.json")
    memfit.plan("llama", "cpu", memory="1GiB", global_batch=4, seq=16, devices=2, parallel="pipeline").save(
        "pipeline.json"
    )
    memfit.measure("llama", "cpu", batch=2, seq=16, save_run="runs.json")
    os.system(f"{sys.executable} -m memfit estimate llama --device t4 --seq 16 --json > forecast.json")
    Path(memfit.calibrate("cpu").file).rename("calibration.json")
    shutil.rmtree("cache")


if __name__ == "__main__":
    main()
