"""Trainer scripts beside the same jobs as flags, and the RAM that memfit takes for a large one."""

from typing import Any

from measured_runs import worst
from script_runs import large_trainer, trainer_and_estimate

from benchmarks.running import Lines, Options, mib, signed, table, target
from memfit.core.units import GIB
from memfit.reports.flags import spell_options

_CAUSAL = {"task": "causal-lm", "batch": 2, "seq": 1024}
_ENCODER = {"batch": 16, "seq": 384}
_SEQ2SEQ = {"task": "seq2seq", "batch": 8, "seq": 512, "target_seq": 128}
_JOBS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("gpt2", _CAUSAL | {"precision": "fp32"}),
    ("llama-3.2-1b", _CAUSAL | {"precision": "bf16"}),
    ("llama-3.2-1b", _CAUSAL | {"precision": "amp-bf16", "optimizer": "adamw-8bit", "grad_accum": 2}),
    ("llama-3.2-1b", _CAUSAL | {"precision": "amp-bf16", "lora": 16, "quantize": "nf4"}),
    ("qwen2.5-0.5b", _CAUSAL | {"precision": "amp-fp16", "checkpointing": True}),
    ("gemma-3-1b", _CAUSAL | {"precision": "bf16", "lora": 16}),
    ("mixtral-8x7b", _CAUSAL | {"precision": "bf16", "set": {"num_hidden_layers": 2}}),
    ("roberta-base", _ENCODER | {"task": "masked-lm", "precision": "amp-fp16"}),
    ("bert-base", _ENCODER | {"task": "sequence-classification", "precision": "fp32"}),
    ("distilbert-base", _ENCODER | {"task": "question-answering", "precision": "amp-bf16"}),
    ("flan-t5-base", _SEQ2SEQ | {"precision": "bf16", "optimizer": "adafactor"}),
    ("bart-base", _SEQ2SEQ | {"precision": "amp-fp16"}),
    ("vit-base", {"task": "image-classification", "batch": 32, "precision": "amp-bf16"}),
)


def run(options: Options) -> Lines:
    differences = []

    def row(model: str, job: dict[str, Any]) -> tuple[str, ...]:
        script, flags = trainer_and_estimate(model, job)
        differences.append(script / flags - 1)
        return f"{model} {spell_options(job)}", mib(script), mib(flags), signed(differences[-1])

    rows = (row(*job) for job in options.some(_JOBS))
    yield from table("Predicted peak allocated memory", "job | script, MiB | flags, MiB | difference", rows)
    yield target("Worst difference", abs(worst(differences)), at_most=0.01)
    model = "smollm2-135m" if options.quick else "llama-3.1-8b"
    yield target(f"GiB of RAM for examples/trainer.py on {model}", large_trainer(model).peak_ram_bytes / GIB, at_most=2)
