"""`memfit train` beside transformers' Trainer: the same weights, batches and settings, each in a process of its own."""

import json
import random
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training_turns import Turns, in_turns

BATCH, ACCUMULATION, SEQ, LINES = 4, 2, 256, 800
LR, WARMUP, WEIGHT_DECAY = 1e-3, 3, 0.1


@dataclass(frozen=True)
class Comparison:
    steps: int
    worst_loss_difference: float
    speed_ratio: float
    """The median, over the steps, of Trainer's time for the step over ours."""
    memory_ratio: float
    """Our peak resident memory, over Trainer's."""


def compare_with_trainer(folder: Path, width: int, layers: int, steps: int) -> Comparison:
    """Lines differ in length, so the loss matches only if it is normalised over the whole global batch."""
    write_model_and_lines(folder, width, layers)
    ours, theirs = in_turns(folder, *([__file__, side, str(steps)] for side in ("memfit", "trainer")))
    difference = max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    speed = statistics.median(b / a for a, b in zip(ours["seconds"], theirs["seconds"], strict=True))
    return Comparison(steps, difference, speed, ours["memory"] / theirs["memory"])


def write_model_and_lines(folder: Path, width: int, layers: int) -> None:
    import tokenizers
    import torch
    import transformers

    rng = random.Random(0)
    words = Path(random.__file__).read_text().split()
    (folder / "lines.txt").write_text(
        "".join(" ".join(rng.sample(words, rng.randint(3, 30))) + "\n" for _ in range(LINES))
    )
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")
    tokenizer.save_pretrained(folder / "start")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "start")


def _run_memfit(steps: int, turns: Turns) -> list[float]:
    """Before its first turn, it writes down the micro-batches that it is going to train on."""
    import memfit
    from memfit.training.stepper import Stepper

    take = Stepper.take

    def in_turn(stepper: Stepper, steps_done: int) -> Any:
        if not steps_done:
            batches = [batch for step in range(steps) for batch in stepper._own_work(step)[0]]
            Path("batches.json").write_text(json.dumps([{k: rows.tolist() for k, rows in b.items()} for b in batches]))
        turns.wait()
        return take(stepper, steps_done)

    Stepper.take = in_turn
    options = {"batch": BATCH, "grad_accum": ACCUMULATION, "lr": LR, "warmup": WARMUP, "weight_decay": WEIGHT_DECAY}
    options |= {"line_by_line": True, "seq": SEQ, "steps": steps}
    memfit.train("start", "lines.txt", "ours", "cpu", quiet=True, overwrite=True, **options)
    return [json.loads(line)["loss"] for line in Path("ours/metrics.jsonl").read_text().splitlines()]


def _run_trainer(steps: int, turns: Turns) -> list[float]:
    import torch
    import transformers

    batches = [
        {name: torch.tensor(rows) for name, rows in b.items()} for b in json.loads(Path("batches.json").read_text())
    ]

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return self.accelerator.prepare(torch.utils.data.DataLoader(batches, batch_size=None))

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.wait()

    arguments = transformers.TrainingArguments(
        "theirs",
        max_steps=steps,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=LR,
        warmup_steps=WARMUP,
        weight_decay=WEIGHT_DECAY,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = InOrder(transformers.AutoModelForCausalLM.from_pretrained("start"), arguments, callbacks=[Timing()])
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


if __name__ == "__main__":
    turns = Turns()
    turns.report(losses={"memfit": _run_memfit, "trainer": _run_trainer}[sys.argv[1]](int(sys.argv[2]), turns))
