"""The real peak of a plan on the CPU, through `memfit.train` and through `memfit.apply` in a plain loop."""

import json
import random
import tempfile
import warnings
from pathlib import Path

import torch
from peak_memory import peak_bytes
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

import memfit
from benchmarks.planning._jobs import Case
from memfit.tasks.base.task import task_of

_STEPS = 2
_SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}


def through_apply(case: Case, plan: memfit.Plan) -> int:
    task = task_of(plan.job)

    def loop() -> None:
        config = AutoConfig.from_pretrained(case.folder)
        config.update({"image_size": plan.job.image_size} if plan.job.image_size else {})
        model = task.auto_class.from_config(config).train()
        with warnings.catch_warnings(action="ignore", category=memfit.PlanWarning):
            memfit.apply(model, plan)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(_STEPS):
            for _ in range(plan.recipe.grad_accum):
                batch = {
                    name: rows.clone() for name, rows in task.worst_batch(plan.job, config, plan.recipe.batch).items()
                }
                (model(**batch).loss / plan.recipe.grad_accum).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return peak_bytes(loop)


def through_train(case: Case, plan: memfit.Plan) -> int:
    """On rows that fill the plan's lengths."""
    with tempfile.TemporaryDirectory() as folder:
        data, output = _write_data(case, plan, Path(folder)), Path(folder, "out")
        return peak_bytes(lambda: memfit.train(plan, data, output, steps=_STEPS, from_scratch=True, quiet=True))


def _write_data(case: Case, plan: memfit.Plan, folder: Path) -> Path:
    job, rows, rng = plan.job, range(_STEPS * plan.global_batch + 2), random.Random(0)
    if job.task == "image-classification":
        for row in rows:
            (folder / "images" / str(row % 2)).mkdir(parents=True, exist_ok=True)
            noise = Image.effect_noise((job.image_size, job.image_size), 64).convert("RGB")
            noise.save(folder / "images" / str(row % 2) / f"{row}.png")
        return folder / "images"
    words = _write_tokenizer(Path(case.folder))

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length + 8))

    def record(row: int) -> dict[str, object]:
        if job.task == "seq2seq":
            return {"source": text(job.seq), "target": text(job.target_seq)}
        return {"text": text(job.seq)} | ({"label": row % 2} if job.task == "sequence-classification" else {})

    (folder / "rows.jsonl").write_text("".join(json.dumps(record(row)) + "\n" for row in rows))
    return folder / "rows.jsonl"


def _write_tokenizer(folder: Path) -> list[str]:
    words = [f"w{number}" for number in range(AutoConfig.from_pretrained(folder).vocab_size - len(_SPECIAL))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate([*_SPECIAL.values(), *words])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL).save_pretrained(folder)
    return words
