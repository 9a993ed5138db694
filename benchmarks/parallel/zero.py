"""ZeRO given by flags, beside the same job as a Trainer script with the same DeepSpeed config."""

import json
import tempfile
from pathlib import Path
from typing import Any

from zero_runs import flags_and_trainer

from benchmarks.running import Lines, Options, mib, signed, table, target
from memfit.models.sources import find_model
from memfit.reports.flags import spell_options

_MODEL = "llama-3.2-1b"
_JOB = {"devices": 4, "batch": 1, "seq": 1024}
_JOBS: list[dict[str, Any]] = [
    {"parallel": "zero3", "precision": "amp-bf16", "checkpointing": True},
    {"parallel": "zero3", "precision": "bf16", "lora": 16},
    {"parallel": "zero3", "precision": "bf16", "offload": "optimizer,parameters", "grad_accum": 2},
    {"parallel": "zero2", "precision": "amp-fp16", "offload": "optimizer"},
    {"parallel": "zero1", "precision": "fp32", "grad_accum": 2},
]


def run(options: Options) -> Lines:
    errors = []
    config = find_model(_MODEL).fields | {"num_hidden_layers": 1 if options.quick else 4}

    def row(job: dict[str, Any]) -> tuple[object, ...]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            both = flags_and_trainer(folder, _JOB | job)
        errors.append(error := both[0]["peak_allocated_bytes"] / both[1]["peak_allocated_bytes"] - 1)
        names = "peak_allocated_bytes", "peak_device_bytes"
        sizes = [[each[name] for each in both] for name in names]
        sizes.append([max(each["host_bytes_by_stage"].values()) for each in both])
        return spell_options(job), *(" / ".join(map(mib, pair)) for pair in sizes), signed(error)

    title = f"{config['num_hidden_layers']} layers of {_MODEL} {spell_options(_JOB)}: flags / script, in MiB"
    yield from table(title, "job | allocated | whole GPU | host | allocated, apart", map(row, options.some(_JOBS)))
    yield target("The furthest apart", max(map(abs, errors)), at_most=0.01)
