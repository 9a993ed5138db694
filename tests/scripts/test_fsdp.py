"""FSDP1, and the CPU offload of both versions."""

import os
import sys
from pathlib import Path

import pytest
from script_models import LLAMA, write_model
from scripting import run_command, write_script

from memfit.core.units import GIB, MIB

pytestmark = pytest.mark.slow

START = """
    import json, os, resource, torch, torch.distributed as dist
    from torch.distributed import fsdp
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    def layers(width):
        return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(4)))
    def wrap(model, **options):
        policy = fsdp.wrap.ModuleWrapPolicy({torch.nn.Linear})
        return FSDP(model, auto_wrap_policy=policy, device_id=torch.cuda.current_device(), **options)
    def train(model, width):
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = ShardedGradScaler() if isinstance(model, FSDP) else torch.GradScaler()
        for _ in range(2):
            scaler.scale(model(torch.ones(1, width, device="cuda")).float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return optimizer
"""


@pytest.fixture(autouse=True)
def own_launchers(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-default-config"))


def launch(folder, launcher, *parts):
    write_script(folder, *parts)
    return run_command(folder, *launcher.split(), "train.py", flags="--device h100 --steps all")


def test_each_strategy_holds_its_share_and_saves_every_weights_state(tmp_path):
    script = """
        found, kept = {}, []
        for name in ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"):
            before = torch.cuda.memory_allocated()
            model = wrap(
                layers(2048),
                sharding_strategy=fsdp.ShardingStrategy[name],
                mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
                sync_module_states=True,
            )
            found[name] = [torch.cuda.memory_allocated() - before]
            train(model, 2048)
            before = torch.cuda.memory_allocated()
            output = model(torch.ones(1, 2048, device="cuda"))
            found[name].append(torch.cuda.memory_allocated() - before)
            output.sum().backward()
            kept.append(model)
        # Rank 0 has no part of three of these weights.
        model = FSDP(layers(2048), device_id=torch.cuda.current_device(), use_orig_params=True)
        optimizer = train(model, 2048)
        for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
            with FSDP.state_dict_type(model, fsdp.StateDictType[kind]):
                saved = FSDP.optim_state_dict(model, optimizer)["state"]
                found[kind] = [list(each["exp_avg"].size()) for each in saved.values()]
                torch.save(model.state_dict(), "weights.pt")
                model.load_state_dict(torch.load("weights.pt"))
        print(json.dumps(found))
    """
    found = launch(tmp_path, "torchrun --nnodes 2 --nproc-per-node 4", START, script).printed()
    assert found.pop("FULL_STATE_DICT") == found.pop("SHARDED_STATE_DICT") == [[2048, 2048]] * 4
    # Of 64 MiB of weights: what wrapping leaves, and what a forward pass keeps gathered in 16 bits.
    assert {name: [round(each / MIB) for each in sizes] for name, sizes in found.items()} == {
        "FULL_SHARD": [8, 0],
        "SHARD_GRAD_OP": [8, 32],
        "HYBRID_SHARD": [16, 0],
        "NO_SHARD": [64, 0],
    }


def test_the_rank_whose_shards_hold_the_trained_weights_is_the_worst(tmp_path):
    script = """
        model = layers(4096).requires_grad_(False)
        model[2].requires_grad_()
        train(FSDP(model, device_id=torch.cuda.current_device(), use_orig_params=True), 4096)
    """
    result = launch(tmp_path, "torchrun --nproc-per-node 4", START, script).result
    assert (result["worst_rank"], result["bytes_by_kind"]["optimizer_state"]) == (2, 128 * MIB)
    assert (result["model"]["parameters"], result["model"]["trainable_parameters"]) == (4 * 4096**2, 4096**2)


@pytest.mark.parametrize(
    "sharding",
    [
        "model = wrap(model, cpu_offload=fsdp.CPUOffload(True))",
        "for unit in (*model, model): fsdp.fully_shard(unit, offload_policy=fsdp.CPUOffloadPolicy())",
    ],
)
def test_offload_counts_every_ranks_ram_and_takes_none(tmp_path, sharding):
    ending = """
        train(model, 2**15)
        print(json.dumps({"KiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))
    """
    run = launch(tmp_path, "torchrun --nproc-per-node 2", START, "model = layers(2**15)", sharding, ending)
    # Weights, gradients and two moments, of 16 GiB each. FSDP1 keeps its shards unpinned too, until they are used.
    assert 64 * GIB <= run.result["host_bytes_by_stage"]["offload"] <= 80 * GIB
    assert not run.result["bytes_by_kind"].get("optimizer_state")
    assert run.printed()["KiB"] < 2**21


def test_trainer_shards_qlora_from_a_config_of_accelerate(tmp_path):
    write_model(tmp_path / "model", LLAMA, hidden_size=1024, intermediate_size=2048, num_hidden_layers=1)
    (tmp_path / "fsdp.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: FSDP\nmixed_precision: 'no'\nnum_processes: 4\n"
        "fsdp_config:\n  fsdp_version: 1\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
        "  fsdp_cpu_ram_efficient_loading: true\n  fsdp_sync_module_states: true\n  fsdp_use_orig_params: false\n"
        "  fsdp_sharding_strategy: FULL_SHARD\n  fsdp_state_dict_type: FULL_STATE_DICT\n"
    )
    script = """
        import json, peft, torch
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments
        arguments = TrainingArguments("out", max_steps=2, per_device_train_batch_size=1, disable_tqdm=True)
        packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
        model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, quantization_config=packing)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj"]))
        counts = model.get_nb_trainable_parameters()
        whole = sum(weight.nbytes for weight in model.parameters())
        Trainer(model, arguments, train_dataset=[{"input_ids": [5] * 8, "labels": [5] * 8}] * 16).train()
        print(json.dumps({"counts": counts, "share": sum(weight.nbytes for weight in model.parameters()) / whole}))
    """
    run = launch(tmp_path, "accelerate launch --config_file fsdp.yaml", script)
    summary, found = run.result["model"], run.printed()
    assert [summary["trainable_parameters"], summary["parameters"]] == found["counts"]
    assert found["share"] == pytest.approx(1 / 4, rel=0.01)
    assert run.result["host_bytes_by_stage"]["save"] >= 2 * 2 * 2048 * 1024  # The embeddings and the head, gathered.
