"""An ordinary Trainer script with a DeepSpeed config, for the job that `memfit estimate` would run under ZeRO.

Arguments: a config's folder, the options as JSON, and DeepSpeed's config as JSON.
"""

import json
import sys

import transformers
from trainer_job import example, load

folder, job, config = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
arguments = transformers.TrainingArguments(  # Before the model, which ZeRO-3 shards as it is built.
    "out",
    per_device_train_batch_size=job["batch"],
    gradient_accumulation_steps=job.get("grad_accum", 1),
    gradient_checkpointing=job.get("checkpointing", False),
    fp16=job["precision"].endswith("fp16"),
    bf16=job["precision"].endswith("bf16"),
    max_steps=1000,
    deepspeed=config,
)
model = load(folder, job)
transformers.Trainer(model, arguments, train_dataset=[example(job, model.config)] * 1024).train()
