"""A measured run as a plain loop under DDP, FSDP2 or DeepSpeed. Its argument is the run's options, as JSON."""

import contextlib
import json
import os
import sys

import torch
import transformers

STEPS = 100


def build(job):
    dtype = torch.bfloat16 if job["parallel"] == "deepspeed" else torch.float32
    options = {"dtype": dtype, "attn_implementation": job.get("attention", "sdpa")}
    if job.get("attention") == "flash_attention_2":
        import flash_attn  # noqa: F401  # A script gets a stand-in by asking for it.
    elif job.get("attention") == "flash_attention_3":
        import flash_attn_interface  # noqa: F401
    auto_class = transformers.AutoModelForCausalLM
    if job.get("liger"):
        from liger_kernel.transformers import AutoLigerKernelForCausalLM as auto_class
    if job.get("loads"):
        model = auto_class.from_pretrained(job["model"], **options)
    else:
        with torch.device("meta" if job["parallel"] == "fsdp2" and job["checkpointing"] else "cuda"):  # Too large.
            model = auto_class.from_config(transformers.AutoConfig.from_pretrained(job["model"]), **options)
    if job["checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.config.use_cache = bool(job.get("loads")) and not job["checkpointing"]
    return model.train()


def with_deepspeed(model, job, batches):
    import deepspeed

    sizes = {"train_micro_batch_size_per_gpu": job["batch"], "gradient_accumulation_steps": len(batches)}
    optimizer = None if "optimizer" in job["config"] else torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=job["config"] | sizes)
    for _ in range(STEPS):
        for ids in batches:
            output = engine(input_ids=ids, labels=ids)
            loss = output.loss
            if not job.get("keeps_output"):
                del output
            engine.backward(loss)
            engine.step()


def with_pytorch(model, job, batches):
    is_ddp = job["parallel"] == "ddp"
    if is_ddp:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(torch.bfloat16, getattr(torch, job["reduce_dtype"]))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mp_policy=policy, reshard_after_forward=True)
        if model.device.type == "meta":
            model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        for number, ids in enumerate(batches, start=1):
            if not is_ddp:
                model.set_requires_gradient_sync(number == len(batches))
            with model.no_sync() if is_ddp and number < len(batches) else contextlib.nullcontext():
                with torch.autocast("cuda", torch.bfloat16, enabled=is_ddp):
                    loss = model(input_ids=ids, labels=ids).loss
                (loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()


def train(job):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_per_process_memory_fraction(job.get("fraction", 1.0))
    torch.distributed.init_process_group("nccl")
    model = build(job)
    batches = [torch.randint(1000, (job["batch"], job["seq"])).cuda() for _ in range(job.get("grad_accum", 1))]
    (with_deepspeed if job["parallel"] == "deepspeed" else with_pytorch)(model, job, batches)


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
