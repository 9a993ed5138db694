"""Forecasts of varied jobs and scripts, to the byte, so that no change moves one unnoticed.

They are memfit's own predictions, not measurements. After a change that should move them, run this file with Python to
record them again, and give the reason in the commit.
"""

import dataclasses
import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import memfit

PINNED = Path(__file__).with_name("pinned.json")
EXAMPLES = Path(__file__).parents[2] / "examples"
LIBRARIES = "torch", "transformers"
FIELDS = """verdict peak_allocated_bytes peak_reserved_bytes headroom_bytes margin_bytes allocator_retries
    better_alloc_conf bytes_by_kind host_bytes_by_stage attention_kernels step_seconds worst_rank"""

LLAMA = {"model": "llama-3.2-1b", "device": "a100-40gb", "seq": 1024, "set": {"num_hidden_layers": 4}}
BF16 = LLAMA | {"precision": "bf16"}
JOBS = {
    "gpt2 fp32": {"model": "gpt2", "device": "t4", "batch": 2},
    "gpt2 oom": {"model": "gpt2", "device": "t4", "batch": 24, "precision": "amp-fp16"},
    "gpt2 cpu": {"model": "distilgpt2", "device": "cpu", "memory": "8GiB", "seq": 128},
    "llama bf16": BF16 | {"batch": 4},
    "llama autocast": LLAMA | {"precision": "amp-bf16", "grad_accum": 4, "optimizer_impl": "foreach"},
    "llama unpadded on t4": LLAMA | {"device": "t4", "precision": "amp-fp16", "padding": "none"},
    "llama cudnn": BF16 | {"device": "h100-80gb", "batch": 8},
    "llama rocm": BF16 | {"device": "mi300x"},
    "llama lora": BF16 | {"lora": 16, "checkpointing": True},
    "llama qlora": LLAMA | {"device": "t4", "precision": "amp-fp16", "lora": 8, "quantize": "nf4"},
    "llama 8-bit adamw": BF16 | {"optimizer": "adamw-8bit"},
    "llama chunked and tiled": BF16 | {"seq": 16384, "loss": "chunked", "tiling": True, "checkpointing": True},
    "llama offload": BF16 | {"checkpointing": True, "offload": "activations,optimizer"},
    "llama step in backward": BF16 | {"step_in_backward": True, "max_grad_norm": 0},
    "llama selective": BF16 | {"checkpointing": True, "checkpoint_mode": "selective", "attention": "eager"},
    "llama expandable": BF16 | {"batch": 3, "alloc_conf": "expandable_segments:True"},
    "llama evaluation": BF16 | {"eval_batch": 4, "eval_examples": 16, "keep_outputs": True},
    "llama resumed": BF16 | {"resume": True},
    "llama ddp": BF16 | {"parallel": "ddp", "devices": 4},
    "llama fsdp": LLAMA | {"precision": "amp-bf16", "parallel": "fsdp", "devices": 8},
    "llama pipeline": BF16 | {"parallel": "pipeline", "devices": 2, "grad_accum": 4},
    "mixtral": BF16 | {"model": "mixtral-8x7b", "device": "a100-80gb", "set": {"num_hidden_layers": 1}},
    "gemma classes": BF16 | {"model": "gemma-3-1b", "task": "sequence-classification", "batch": 8},
    "bert masked": {"model": "bert-base", "device": "rtx-4090", "batch": 32, "precision": "amp-bf16"},
    "roberta answers": {
        "model": "roberta-base",
        "device": "l4",
        "task": "question-answering",
        "batch": 12,
        "optimizer": "sgd",
    },
    "t5 generating": {"model": "t5-small", "device": "t4", "eval_batch": 4, "eval_generate": 16, "target_seq": 64},
    "bart adafactor": {"model": "bart-base", "device": "v100-16gb", "batch": 4, "optimizer": "adafactor"},
    "led windowed": {"model": "led-base", "device": "t4", "seq": 4096, "attention": "windowed", "global_tokens": 8},
    "vit": {"model": "vit-base", "device": "l4", "batch": 64, "precision": "amp-bf16"},
}

TRAINER = """
import sys, torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

config = LlamaConfig(num_hidden_layers=2, hidden_size=512, intermediate_size=1408, num_attention_heads=8)
model = AutoModelForCausalLM.from_config(config)
if "lora" in sys.argv:
    import peft
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.ones(4000, 512, dtype=torch.long)]
options = dict(eval_strategy="steps", eval_steps=100, gradient_accumulation_steps=2) if "eval" in sys.argv else {}
arguments = TrainingArguments("out", per_device_train_batch_size=4, bf16=True, **options)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:16]).train()
"""
LOOP = """
import os, sys, torch.distributed.fsdp
from torch import nn

model = nn.Sequential(nn.Embedding(8000, 1024), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 8000)).cuda()
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
if "ddp" in sys.argv:
    model = nn.parallel.DistributedDataParallel(model)
if "fsdp" in sys.argv:
    torch.distributed.fsdp.fully_shard(model)
optimizer, kept = torch.optim.AdamW(model.parameters()), []
for step in range(100_000):
    ids = torch.ones(512 if "large" in sys.argv else 8, 512, dtype=torch.long, device="cuda")
    logits = model(ids)
    nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if "leak" in sys.argv:
        kept.append(logits.detach().repeat(4, 1, 1))
"""
SEEDED = "import random, torch; random.seed(0); torch.manual_seed(0)\n"
PYTHON, TORCHRUN = [sys.executable], [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
SCRIPTS = {
    "script: loop": (LOOP, "t4", [*PYTHON, "train.py"]),
    "script: loop oom": (LOOP, "t4", [*PYTHON, "train.py", "large"]),
    "script: loop leak": (LOOP, "t4", [*PYTHON, "train.py", "leak"]),
    "script: ddp": (LOOP, "l4", [*TORCHRUN, "train.py", "ddp"]),
    "script: fsdp": (LOOP, "l4", [*TORCHRUN, "train.py", "fsdp"]),
    "script: trainer": (TRAINER, "l4", [*PYTHON, "train.py"]),
    "script: trainer evaluating": (TRAINER, "l4", [*PYTHON, "train.py", "eval"]),
    "script: trainer lora": (TRAINER, "l4", [*PYTHON, "train.py", "lora"]),
    "script: varied lengths": (SEEDED + (EXAMPLES / "plain_loop.py").read_text(), "t4", [*PYTHON, "train.py"]),
    "script: accelerate": ("", "h200", [*PYTHON, EXAMPLES / "accelerate_batch_sizes.py", "--batches", "16", "64"]),
    "script: lightning": ("", "t4", [*PYTHON, EXAMPLES / "lightning_led.py"]),
}


def figures(name):
    if name in JOBS:
        forecast = memfit.estimate(**JOBS[name])
    else:
        source, device, command = SCRIPTS[name]
        Path("train.py").write_text(source)
        forecast = memfit.estimate_script(list(map(str, command)), device)
    found = {field: getattr(forecast, field) for field in FIELDS.split()}
    found["phases"] = [" ".join(map(str, dataclasses.astuple(phase))) for phase in forecast.phases]
    found["findings"] = sorted(finding.code for finding in forecast.findings)
    found["step_seconds"] = found["step_seconds"] and float(f"{found['step_seconds']:.9g}")
    return json.loads(json.dumps(found))


def releases():
    return {name: version(name).partition("+")[0] for name in LIBRARIES}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*JOBS, *SCRIPTS])
def test_a_forecast_stays_the_same_to_the_byte(name, tmp_path, monkeypatch):
    pinned = json.loads(PINNED.read_text())
    if pinned["releases"] != releases():
        pytest.skip(f"recorded on {pinned['releases']}, which `make install` installs")
    monkeypatch.chdir(tmp_path)
    assert figures(name) == pinned[name]


if __name__ == "__main__":
    import contextlib
    import tempfile

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        recorded = {"releases": releases()} | {name: figures(name) for name in [*JOBS, *SCRIPTS]}
    rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(row)}" for name, row in recorded.items())
    PINNED.write_text(f"{{\n{rows}\n}}\n")
