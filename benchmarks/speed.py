"""memfit against PyTorch's MemTracker on the same job, and memfit's own RAM and time as jobs grow.

python benchmarks/speed.py        writes docs/benchmarks/speed.md; run it on an idle machine
"""

import json
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/benchmarks/speed.md"
MODEL, SEQ = "llama-3.1-8b", 4096
GROWTH = [
    ("llama-3.1-8b", 1, 4096),
    ("llama-3.1-8b", 64, 4096),
    ("llama-3.1-8b", 1, 128_000),
    ("llama-3.1-70b", 1, 4096),
    ("led-large", 8, 16_384),
]


@dataclass(frozen=True)
class Run:
    command_seconds: float
    work_seconds: float
    """After imports."""
    ram_bytes: int


def simulate(model: str, batch: str, seq: str) -> float:
    """What the worker process does for one size."""
    import gc

    import transformers

    from memfit import Job, Recipe
    from memfit.core.catalogue import find_device
    from memfit.estimation.estimator import forecast_job
    from memfit.models.sources import find_model

    _ = transformers.LlamaForCausalLM, transformers.LEDForConditionalGeneration  # Imported on first use.
    gc.freeze()
    started = time.perf_counter()
    job = Job(model, seq=int(seq), precision="bf16")
    forecast_job(find_model(model), job, Recipe(batch=int(batch)), find_device("a100-80gb"))
    return time.perf_counter() - started


def track() -> float:
    """Two steps under MemTracker and FakeTensorMode, with no mask and no clipping, which can only favour it."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from transformers import AutoConfig, LlamaForCausalLM

    from memfit.models.sources import presets

    started = time.perf_counter()
    config = AutoConfig.for_model(**presets()[MODEL].fields, use_cache=False)
    with FakeTensorMode():
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids = torch.full((1, SEQ), 5)
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(2):
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    return time.perf_counter() - started


def in_a_process(*arguments: object) -> Run:
    started = time.perf_counter()
    command = [sys.executable, "-W", "ignore", __file__, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        work_seconds = json.loads(process.stdout.read())
        ram_bytes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
    return Run(time.perf_counter() - started, work_seconds, ram_bytes)


def whole_command_seconds() -> float:
    flags = f"estimate {MODEL} --device a100-80gb --batch 1 --seq {SEQ} --precision bf16"
    started = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", "memfit", *flags.split()], capture_output=True, check=False)
    assert result.returncode in (0, 1), result.stderr
    return time.perf_counter() - started


def main() -> None:
    runs = {case: in_a_process("simulate", *case) for case in GROWTH}
    ours, command_seconds, peer = runs[MODEL, 1, SEQ], whole_command_seconds(), in_a_process("track")
    growth = "\n".join(
        f"| {model} | {batch} | {seq:,} | {run.work_seconds:.1f} s | {run.ram_bytes / 2**20:,.0f} MiB |"
        for (model, batch, seq), run in runs.items()
    )
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    work_ratio, command_ratio = peer.work_seconds / ours.work_seconds, peer.command_seconds / command_seconds
    page = f"""# Speed

Measured by `python benchmarks/speed.py`, which writes this page: one run each, on {cores},
with torch {version("torch")} and transformers {version("transformers")}.

## Against MemTracker

Two bf16 AdamW steps of Llama-3.1-8B at {SEQ:,} tokens. PyTorch's `MemTracker` runs under `FakeTensorMode`.

| | memfit | MemTracker | ratio | target |
|---|--:|--:|--:|--:|
| after imports | {ours.work_seconds:.1f} s | {peer.work_seconds:.1f} s | {work_ratio:.0f} | 25 |
| whole command | {command_seconds:.1f} s | {peer.command_seconds:.1f} s | {command_ratio:.1f} | 5 |

## As jobs grow

Time follows the number of layers, not the batch or the length. RAM is the peak resident size of the process that
simulates, imports included; the target is under 2 GiB.

| model | batch | tokens | after imports | RAM |
|---|--:|--:|--:|--:|
{growth}
"""
    PAGE.write_text(page, encoding="utf-8")
    print(page)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print({"simulate": simulate, "track": track}[sys.argv[1]](*sys.argv[2:]))
