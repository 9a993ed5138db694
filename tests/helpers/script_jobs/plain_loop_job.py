"""A measured run as an ordinary PyTorch loop with random weights. It prints the peak that CUDA reports.

Arguments: a config's folder, then the run's options and its differences, both as JSON.
"""

import contextlib
import json
import sys

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import sdpa_attention

STEPS = 3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build(folder, job, has_head):
    config = transformers.AutoConfig.from_pretrained(folder, **{"use_cache": False} | job.get("set", {}))
    auto_class = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    attention = "eager" if job["attention"] == "eager" else "sdpa"
    dtype = DTYPES.get(job["precision"], torch.float32)
    model = auto_class.from_config(config, dtype=dtype, attn_implementation=attention).cuda().train()
    if job.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" not in job:
        return model
    import peft

    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=job["lora"], target_modules=job["lora_targets"]))


def attention_kernel(job):
    if job["attention"] != "efficient":
        return contextlib.nullcontext()
    # That kernel takes no grouped heads, so transformers must repeat the keys and values.
    sdpa_attention.use_gqa_in_sdpa = lambda *_, **__: False
    return sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)


def example_batch(job, has_head):
    batch = {"input_ids": torch.randint(10, 1000, (job["batch"], job["seq"]), device="cuda")}
    if has_head:
        batch["labels"] = batch["input_ids"]
    if job["padding"] == "padded":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch["attention_mask"][:, -1] = 0
    return batch


def train(folder, job, differences):
    has_head, zeroes_first = "no-head" not in differences, "zero-grad-first" in differences
    model = build(folder, job, has_head)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, **{job["optimizer_impl"]: True})
    scaler = torch.amp.GradScaler(enabled=job["precision"] == "amp-fp16" or "grad-scaler" in differences)
    autocasts = job["precision"].startswith("amp-") or "autocast" in differences
    batch, micro_batches = example_batch(job, has_head), job.get("grad_accum", 1)
    for _ in range(STEPS):
        if zeroes_first:
            optimizer.zero_grad()
        for _ in range(micro_batches):
            with torch.autocast("cuda", DTYPES[job["precision"].removeprefix("amp-")], enabled=autocasts):
                output = model(**batch)
                loss = output.loss if has_head else output.last_hidden_state.float().square().mean()
            if not job.get("keep_outputs"):
                output = None
            scaler.scale(loss / micro_batches).backward()
        if job["max_grad_norm"]:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(weights, job["max_grad_norm"])
        scaler.step(optimizer)
        scaler.update()
        if not zeroes_first:
            optimizer.zero_grad()
        if not job.get("keep_previous_output"):
            output = None


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    with attention_kernel(options):
        train(sys.argv[1], options, json.loads(sys.argv[3]))
    print("allocated bytes:", torch.cuda.max_memory_allocated())
