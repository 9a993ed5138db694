"""Train a plain model and one with the chunked loss in real trainers, and save what each found.

python tests/helpers/chunked_training.py FOLDER

It has a process of its own, since Accelerate would take a registered simulated device for a real one.
"""

import importlib.util
import sys
from pathlib import Path

import torch
import transformers
from chunking import WORDS, batch, own_loss, results, small_model, with_saver
from torch.distributed.fsdp import fully_shard

from memfit.savers import chunked_loss
from memfit.savers.chunked.record import Record

EXAMPLES = [dict(zip(batch(), row, strict=True)) for row in zip(*batch(rows=8).values(), strict=True)]
ARGUMENTS = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",
    "learning_rate": 10.0,
    "lr_scheduler_type": "constant",
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}
reads = []


def metrics(evaluation):
    predictions = evaluation.predictions
    predictions = predictions[0] if isinstance(predictions, tuple) else predictions
    return {"size": float(abs(predictions).mean()), "shape": float(predictions.size)}


def train(trainer):
    before = [weight.detach().clone() for weight in trainer.model.parameters()]
    loss = trainer.train().training_loss
    found = {"reads": len(reads), "training": {"loss": torch.tensor(loss)}}
    for (name, weight), old in zip(trainer.model.named_parameters(), before, strict=True):
        found["training"][name] = weight.detach() - old
    evaluation = trainer.evaluate()
    return found | {"evaluation": [evaluation[f"eval_{name}"] for name in ("loss", "size", "shape")]}


def trainer(model, folder, **arguments):
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | arguments)
    return train(transformers.Trainer(model, arguments, None, EXAMPLES, EXAMPLES, compute_metrics=metrics))


def seq2seq_trainer(model, folder, **arguments):
    arguments = transformers.Seq2SeqTrainingArguments(folder, generation_max_length=5, **ARGUMENTS | arguments)
    examples = [example | {"decoder_input_ids": example["input_ids"].flip(0)} for example in EXAMPLES]
    return train(transformers.Seq2SeqTrainer(model, arguments, None, examples, examples, compute_metrics=metrics))


def sft_trainer(model, folder, applied_late=False, **arguments):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(word): word for word in range(WORDS)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )
    data = datasets.Dataset.from_dict({"input_ids": batch(rows=8)["input_ids"].tolist()})
    is_late = applied_late and "forward" in vars(model)
    if is_late:
        chunked_loss.remove(model)
    config = trl.SFTConfig(folder, bf16=False, **ARGUMENTS | arguments)
    sft = trl.SFTTrainer(model, config, None, data, data, tokenizer, compute_metrics=metrics)
    if is_late:
        chunked_loss.apply(model)
    return train(sft)


def ddp(model, _):
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    results(wrapped)
    found = {"training": results(wrapped), "reads": len(reads)}

    def with_logits(model):
        output = model(**batch())
        return output.loss + output.logits.square().mean()

    return found | {"evaluation": [tensor.norm().item() for tensor in results(wrapped, with_logits).values()]}


def fsdp(model, _):
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    gradients = {name: t if name == "loss" else t.full_tensor() for name, t in results(model, own_loss).items()}
    found = {"training": gradients, "reads": len(reads)}
    return found | {"evaluation": [model(**batch()).logits.abs().mean().item()]}


CAUSAL, MASKED, SEQ2SEQ = ("gemma2", "causal-lm"), ("bert", "masked-lm"), ("bart", "seq2seq")
CASES = {
    "Trainer": (trainer, CAUSAL, {}),
    "Trainer, masked": (trainer, MASKED, {}),
    "Trainer, smoothed": (trainer, CAUSAL, {"label_smoothing_factor": 0.1}),
    "Trainer, bf16": (trainer, CAUSAL, {"bf16": True}),
    "Trainer, smoothed bf16": (trainer, CAUSAL, {"label_smoothing_factor": 0.1, "bf16": True}),
    "Seq2SeqTrainer": (seq2seq_trainer, SEQ2SEQ, {}),
    "Seq2SeqTrainer, generating": (
        seq2seq_trainer,
        SEQ2SEQ,
        {"predict_with_generate": True, "label_smoothing_factor": 0.1},
    ),
    "SFTTrainer": (sft_trainer, CAUSAL, {}),
    "SFTTrainer, smoothed": (sft_trainer, CAUSAL, {"label_smoothing_factor": 0.1}),
    "SFTTrainer, applied afterwards": (sft_trainer, CAUSAL, {"applied_late": True}),
    "DDP": (ddp, CAUSAL, {}),
    "FSDP2": (fsdp, CAUSAL, {}),
}


def main(folder):
    run_record = Record._run
    Record._run = lambda record: reads.append(None) or run_record(record)
    found = {}
    for name, (run, kind, arguments) in CASES.items():
        if run is sft_trainer and not importlib.util.find_spec("trl"):
            continue
        if run is ddp:
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        for model in (with_saver(small_model(*kind)), small_model(*kind)):
            reads.clear()
            found.setdefault(name, []).append(run(model, folder, **arguments))
    torch.distributed.destroy_process_group()
    torch.save(found, Path(folder) / "found.pt")


if __name__ == "__main__":
    main(sys.argv[1])
