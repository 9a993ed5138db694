"""Predictions beside `memfit measure` on real CPU ranks, for each rank of small models."""

import json
import tempfile
from pathlib import Path
from typing import Any

from small_configs import small_config

import memfit
from benchmarks.running import Lines, Options, signed, table, target
from memfit.reports.flags import spell_options

_FSDP = {"parallel": "fsdp"}
_JOBS: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"devices": 2}),
    ("gpt2", {"devices": 2, "bucket_view": True, "grad_accum": 2}),
    ("bert", {"devices": 4, "task": "masked-lm"}),
    ("llama", _FSDP | {"devices": 2, "grad_accum": 3, "precision": "amp-bf16"}),
    ("qwen3", _FSDP | {"devices": 3, "precision": "amp-fp16"}),
    ("t5", _FSDP | {"devices": 2, "checkpointing": True, "grad_accum": 2, "sync_each_batch": True}),
    ("gpt2", _FSDP | {"devices": 2, "lora": 4, "keep_gathered": True}),
    ("mixtral", _FSDP | {"devices": 4, "shard_group": 2, "loss": "chunked"}),
    ("llama", {"devices": 2, "tensor_parallel": 2}),
    ("qwen3", {"devices": 4, "tensor_parallel": 2, "lora": 4, "precision": "amp-bf16"}),
    ("llama", _FSDP | {"devices": 4, "tensor_parallel": 2, "grad_accum": 2}),
    ("llama", _FSDP | {"devices": 4, "tensor_parallel": 2, "context_parallel": 2, "checkpointing": True}),
    ("llama", {"parallel": "zero1", "devices": 2, "grad_accum": 3, "precision": "amp-bf16"}),
    ("bert", {"parallel": "zero1", "devices": 4, "task": "sequence-classification"}),
    ("gpt2", {"parallel": "zero2", "devices": 2, "lora": 4, "precision": "amp-fp16"}),
    ("qwen3", {"parallel": "zero2", "devices": 4, "grad_accum": 2, "precision": "bf16"}),
    ("t5", {"parallel": "zero3", "devices": 2, "checkpointing": True, "eval_batch": 2}),
    ("mixtral", {"parallel": "zero3", "devices": 2, "precision": "bf16"}),
    ("llama", {"parallel": "zero3", "devices": 4, "grad_accum": 2, "precision": "amp-bf16"}),
]


def run(options: Options) -> Lines:
    errors = []

    def row(model_type: str, layout: dict[str, Any]) -> tuple[object, ...]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(small_config(model_type)))
            result = memfit.measure(folder, "cpu", batch=2, seq=32, **layout)
        errors.extend(map(abs, result.errors_by_rank))
        peaks, by_rank = result.peak_allocated_bytes_by_rank, map(signed, result.errors_by_rank)
        return f"{model_type} {spell_options(layout)}", ", ".join(map(str, peaks)), ", ".join(by_rank)

    rows = (row(*job) for job in options.some(_JOBS))
    yield from table("Peak memory of each rank", "job | measured bytes | error", rows)
    yield target("Worst error", max(errors), at_most=0.02)
