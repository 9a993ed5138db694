"""A published run as a Trainer script, under FSDP1 or ZeRO-3. Its argument is the run's options, as JSON."""

import json
import os
import sys
from typing import Any

import flash_attn  # noqa: F401  # A script gets the stand-in by asking for it.
import torch
import torch.nn.functional as F
import transformers
from transformers.models.mistral.modeling_mistral import MistralMLP
from transformers.models.mixtral import modeling_mixtral

FSDP = {"version": 1, "backward_prefetch": "backward_pre", "use_orig_params": True}


def zero3(offloads: bool) -> dict[str, Any]:
    """As transformers' manual gives it."""
    buckets = "reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"
    zero = {"stage": 3, "overlap_comm": True, "contiguous_gradients": True, **dict.fromkeys(buckets, "auto")}
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": True}} if offloads else {}
    sizes = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    return {"bf16": {"enabled": True}, "zero_optimization": zero | offload, **dict.fromkeys(sizes, "auto")}


def use_old_loss(model: Any) -> None:
    """transformers 4 copied the logits to shift them. Its GPTBigCode took the loss in their own dtype."""
    dtype = torch.bfloat16 if model.config.model_type == "gpt_bigcode" else torch.float32

    def loss(logits: torch.Tensor, labels: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        logits = logits.to(dtype)
        return F.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), labels[:, 1:].flatten())

    model.loss_function = loss


class OldExperts(torch.nn.Module):
    """transformers 4 had linear layers for each expert, so bitsandbytes quantized them. It leaves today's stacks."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.each = torch.nn.ModuleList(MistralMLP(config) for _ in range(config.num_local_experts))

    def forward(self, tokens: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(tokens)
        for number, expert in enumerate(self.each):
            rows, slots = torch.where(choices == number)
            total.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None].to(total.dtype))
        return total


def read_arguments(job: dict[str, Any]) -> Any:
    options: dict[str, Any] = {"deepspeed": zero3(job.get("offload", False)), "bf16": True}
    if job["parallel"] == "fsdp1":
        options = {"fsdp": True, "fsdp_config": FSDP, "bf16": job.get("quantize", False)}
    if job.get("ulysses", 1) > 1:
        from accelerate import ParallelismConfig
        from accelerate.utils import DeepSpeedSequenceParallelConfig

        handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="flash_attention_2")
        options["parallelism_config"] = ParallelismConfig(
            sp_backend="deepspeed", sp_size=job["ulysses"], sp_handler=handler
        )
    return transformers.TrainingArguments(
        per_device_train_batch_size=job["batch"],
        gradient_accumulation_steps=job.get("grad_accum", 1),
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True},
        optim="adamw_torch",
        max_steps=100,
        save_strategy="no",
        **options,
    )


def load(job: dict[str, Any]) -> Any:
    options: dict[str, Any] = {"dtype": torch.bfloat16, "attn_implementation": "flash_attention_2"}
    if job.get("quantize"):
        modeling_mixtral.MixtralExperts = OldExperts
        modeling_mixtral.MixtralPreTrainedModel._init_weights = transformers.PreTrainedModel._init_weights
        dtypes = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", **dtypes
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **options)
    model.config.use_cache = False
    if job.get("old_loss"):
        use_old_loss(model)
    if "lora" not in job:
        return model
    import peft

    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **job["lora"]))


def train(job: dict[str, Any]) -> None:
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    arguments = read_arguments(job)
    ids = torch.randint(1000, (job["seq"],))
    examples = [{"input_ids": ids, "labels": ids, "position_ids": torch.arange(job["seq"])}] * 10_000
    transformers.Trainer(load(job), arguments, train_dataset=examples).train()


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
