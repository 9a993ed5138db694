"""fms-acceleration's benchmark, on its own releases of transformers, peft and Accelerate.

`memfit estimate` refuses transformers 4, so this puts the simulated GPU in place itself. Arguments: the
options of points that differ only in their batch, and the card. A point that names a `loss` uses fms's own kernels.
"""

import dataclasses
import importlib.metadata
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from measured_runs import CONFIGS

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.catalogue import find_device
from memfit.estimation.forecast import judge
from memfit.scripts.ranks import World
from memfit.simulator import fsdp1, imports
from memfit.simulator.device import unrecorded

SEQ = 4096
FSDP = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_BACKWARD_PREFETCH": "BACKWARD_PRE",
    "FSDP_SHARDING_STRATEGY": "1",
    "FSDP_USE_ORIG_PARAMS": "true",
}


def use_kernels(network: Any, loss: str) -> None:
    from fms_acceleration.model_patcher import ModelPatcher
    from fms_acceleration_foak.framework_plugin_fast_kernels import register_foak_model_patch_rules

    kernels = {"rms", "rope", "fused-lce" if loss == "liger" else "cross-ent"}
    register_foak_model_patch_rules("auto_gptq", kernels, network.config)
    ModelPatcher.patch(network)


def train(job: dict[str, Any], batches: list[int], folder: str) -> None:
    import flash_attn  # noqa: F401  # A script gets the stand-in by asking for it.
    import peft
    import transformers

    fields = CONFIGS.get(job["model"]) or json.loads(Path(job["model"], "config.json").read_text())
    config = transformers.AutoConfig.for_model(**fields)
    config.vocab_size += job.get("pad_tokens", 0)
    with unrecorded() if job.get("on_host") else torch.device("cuda"):  # One that no GPU holds whole.
        options = {"torch_dtype": torch.bfloat16, "attn_implementation": "flash_attention_2"}
        network = transformers.AutoModelForCausalLM.from_config(config, **options)
    if "loss" in job:
        use_kernels(network, job["loss"])
    if job.get("lora"):
        network.enable_input_require_grads()
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_dropout=0.1, target_modules=targets)
        network = peft.get_peft_model(network, adapters)
    sizes = itertools.chain(batches[:1], batches, itertools.repeat(1))  # The first step makes the optimizer's state.

    def packed(_: object) -> dict[str, torch.Tensor]:
        ids = torch.randint(config.vocab_size, (next(sizes), job.get("seq", SEQ)))
        return {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}

    class Meter(transformers.TrainerCallback):
        def on_step_end(self, _: object, state: Any, *__: object, **___: object) -> None:
            if state.global_step > 1:
                print(f"measured bytes: {torch.cuda.max_memory_allocated()}")
            torch.cuda.reset_peak_memory_stats()

    options = {
        "bf16": "loss" in job,
        "gradient_checkpointing": True,
        "save_strategy": "no",
        "dataloader_pin_memory": False,
    }
    arguments = transformers.TrainingArguments(folder, max_steps=len(batches) + 1, report_to=[], **options)
    transformers.Trainer(network, arguments, packed, range(1000), callbacks=[Meter()]).train()


def main(points: list[dict[str, Any]], card: str) -> None:
    options, patch, version = points[0], imports.patch, importlib.metadata.version
    devices = options["devices"]
    if devices > 1:
        os.environ |= FSDP | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(devices), "MASTER_ADDR": "localhost"}
    sys.modules |= {"datasets": None, "bitsandbytes": None}  # Trainer would import them, and they are too new for it.
    os.environ["TRITON_ALLOW_NON_CONSTEXPR_GLOBALS"] = "1"  # As Triton 3.0 did.
    # memfit's patches are for transformers 5, and transformers 4 looks for flash-attn's metadata.
    imports.patch = lambda *targets: patch(*(each for each in targets if not each.startswith("transformers")))
    versions = mock.patch("importlib.metadata.version", lambda name: "2.7.0" if name == "flash_attn" else version(name))
    from memfit.simulator.cuda_shim import simulate_cuda

    with simulate_cuda(find_device(card), devices) as simulation, versions, tempfile.TemporaryDirectory() as folder:
        simulation.recorder.card.grows = True  # The batches share a process, and so a fragmented cache.
        (world := World(simulation, devices)).install()
        fsdp1.install()
        train(options, [point["batch"] for point in points], folder)
        trace = dataclasses.replace(simulation.recorder.trace(), goes_on=False)
        print("verdict:", judge(trace, world.device, AllocatorSettings(), quick=True).verdict)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
