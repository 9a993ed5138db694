"""An ordinary Trainer script for the job that `memfit estimate` would run with the same options.

Arguments: a config's folder, and the options as JSON.
"""

import json
import sys
from typing import Any

import torch
import transformers

AUTO_CLASSES = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
}
OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor", "sgd": "sgd"}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def load(folder: str, job: dict[str, Any]) -> Any:
    options = {"dtype": DTYPES.get(job["precision"], torch.float32)}
    if job.get("quantize"):
        half = DTYPES[job["precision"].removeprefix("amp-")]
        four_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=half
        )
        options = {"dtype": half, "quantization_config": four_bits, "device_map": "auto"}
    model = getattr(transformers, AUTO_CLASSES[job["task"]]).from_pretrained(folder, **options)
    if not job.get("lora"):
        return model
    import peft

    if job.get("quantize"):
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return peft.get_peft_model(model, peft.LoraConfig(r=job["lora"], task_type="CAUSAL_LM"))


def example(job: dict[str, Any], config: Any) -> dict[str, Any]:
    if job["task"] == "image-classification":
        return {"pixel_values": torch.rand(3, config.image_size, config.image_size), "labels": 0}
    ids = torch.randint(10, 100, (job["seq"],))
    mask = (torch.arange(job["seq"]) < job["seq"] - 1).long()
    targets = {
        "seq2seq": {"labels": torch.randint(10, 100, (job.get("target_seq", 1),))},
        "sequence-classification": {"labels": 0},
        "question-answering": {"start_positions": 0, "end_positions": 0},
    }
    return {"input_ids": ids, "attention_mask": mask} | targets.get(job["task"], {"labels": ids})


def main() -> None:
    folder, job = sys.argv[1], json.loads(sys.argv[2])
    model = load(folder, job)
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=job["batch"],
        gradient_accumulation_steps=job.get("grad_accum", 1),
        gradient_checkpointing=job.get("checkpointing", False),
        optim=OPTIMIZERS[job.get("optimizer", "adamw")],
        fp16=job["precision"] == "amp-fp16",
        bf16=job["precision"] == "amp-bf16",
        max_steps=1000,
    )
    transformers.Trainer(model, arguments, train_dataset=[example(job, model.config)] * 1024).train()


if __name__ == "__main__":
    main()
