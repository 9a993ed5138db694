"""Scripts under a launcher, whose ranks are alike, so that only the first runs."""

import os
import sys
from pathlib import Path

import pytest
import torch
from script_models import LLAMA, assumes, contents, write_model
from scripting import really, run_command, write_script

import memfit

pytestmark = pytest.mark.slow

START = """
    import json, os, sys, torch, torch.distributed as dist
"""
TRAINER = """
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    def rows(lengths):
        return [{"input_ids": row, "labels": row} for row in (torch.randint(4, 14, (n,)) for n in lengths)]
    def trainer(lengths=[64] * 400, **options):
        arguments = TrainingArguments("out", per_device_train_batch_size=1, disable_tqdm=True, **options)
        model = AutoModelForCausalLM.from_pretrained("model")
        return Trainer(model, arguments, train_dataset=rows(lengths), eval_dataset=rows([64] * 40))
"""
LLAMA_LOOP = """
    from transformers import AutoConfig, AutoModelForCausalLM
    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in range(4):
            ids = torch.randint(4, 14, (4, 256)).cuda()
            model(input_ids=ids, labels=ids.clone(), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer
"""
WIDE = LLAMA | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 8}
JOB = {"batch": 4, "seq": 256, "padding": "none", "precision": "fp32", "devices": 4}


@pytest.fixture(autouse=True)
def own_launchers(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-default-config"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def launch(folder, launcher, *parts, flags="--device a100-40gb"):
    write_script(folder, *parts)
    return run_command(folder, *launcher.split(), flags=flags)


def test_a_ddp_loop_needs_what_the_same_job_by_flags_does(tmp_path):
    folder = write_model(tmp_path / "model", WIDE)
    script = """
        dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model = AutoModelForCausalLM.from_pretrained("model").train().cuda()
        train(torch.nn.parallel.DistributedDataParallel(model, device_ids=[0], find_unused_parameters=True))
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), "final.pt")
        dist.destroy_process_group()
    """
    run = launch(tmp_path, "torchrun --nproc-per-node 4 train.py", START, LLAMA_LOOP, script)
    expected = memfit.estimate(folder, device="a100-40gb", parallel="ddp", **JOB)
    assert (run.script["ending"], run.result["world_size"]) == ("finished", 4)
    assert run.result["peak_allocated_bytes"] == pytest.approx(expected.peak_allocated_bytes, rel=0.001)
    assert run.result["bytes_by_kind"]["context"] == expected.bytes_by_kind["context"]
    assert run.result["bytes_by_module"]["(DDP's buckets)"] >= 4 * expected.model.parameters
    assert run.result["model"]["architecture"] == "LlamaForCausalLM"
    assert assumes(run, "Only rank 0 of 4 ran") and not (tmp_path / "final.pt").exists()


def test_an_fsdp2_loop_built_on_meta_agrees_with_the_flags_and_leaves_checkpoints_alone(tmp_path):
    folder = write_model(tmp_path / "model", WIDE)
    (tmp_path / "old").mkdir()
    for name in (".metadata", "__0_0.distcp"):
        (tmp_path / "old" / name).write_bytes(b"mine")
    script = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
        from torch.distributed.fsdp import fully_shard
        mesh = dist.init_device_mesh("cuda", (4,))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model"))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        model.to_empty(device="cuda")
        for weight in model.parameters():
            torch.nn.init.normal_(weight)
        optimizer = train(model)
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": 4}
        dcp.save(state, checkpoint_id="old")
        dcp.async_save(state, checkpoint_id="new/step_4").result()
        state["step"] = 0
        dcp.load(state, checkpoint_id="new/step_4")
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        torch.save(whole, "whole.pt")
        torch.save(model.state_dict(), "shards.pt")
        model.load_state_dict(torch.load("shards.pt"))
        print(json.dumps({"step": state["step"], "rows": len(whole["lm_head.weight"])}))
    """
    before = contents(tmp_path)
    launcher = "python -m torch.distributed.run --nnodes 2 --nproc_per_node gpu -m train"
    run = launch(tmp_path, launcher, START, LLAMA_LOOP, script, flags="--device a100-40gb --devices 4")
    expected = memfit.estimate(folder, device="a100-40gb", parallel="fsdp", **JOB)
    assert (run.script["ending"], run.printed()) == ("finished", {"step": 4, "rows": 2048})
    assert run.result["peak_allocated_bytes"] == pytest.approx(expected.peak_allocated_bytes, rel=0.001)
    assert contents(tmp_path).keys() - before.keys() == {tmp_path / "train.py"}
    assert contents(tmp_path).items() >= before.items()
    assert "torch.distributed.checkpoint to old" in run.script["withheld"]


def test_rank_0_gets_the_launchers_world_and_collectives_answer_without_a_socket(tmp_path):
    script = """
        from pathlib import Path
        from torch.utils.data import DataLoader, DistributedSampler
        dist.init_process_group()
        on_host, pair = dist.new_group(backend="gloo"), dist.new_group([0, 1], backend="nccl")
        dist.new_group([2, 3])
        mesh = dist.init_device_mesh("cuda", (2, 3), mesh_dim_names=("copy", "shard"))
        count, objects, gathered = torch.tensor([5], device="cuda"), [None] * 6, [None] * 6
        dist.all_reduce(count, group=mesh.get_group("shard"))
        dist.reduce(count, 0, group=pair)
        dist.all_gather_object(objects, {"a": 1})
        dist.gather_object("b", gathered, group=on_host)
        dist.broadcast_object_list(objects)
        dist.barrier()
        dist.monitored_barrier(on_host)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(8, 64).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        data = [torch.zeros(999 if index == 1 else 9, dtype=torch.long) for index in range(600)]  # For rank 1.
        print(json.dumps({
            "arguments": sys.argv[1:],
            "world": [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")],
            "cards": torch.cuda.device_count(),
            "backends": [dist.get_backend(on_host), dist.get_backend(pair)],
            "answers": [count.item(), objects[5], gathered[5]],
            "sockets": [fd.name for fd in Path("/proc/self/fd").glob("*") if fd.is_socket() and int(fd.name) > 2],
        }))
        for batch in DataLoader(data, sampler=DistributedSampler(data, shuffle=False)):
            model(batch.cuda()).sum().backward()
            optimizer.step()
    """
    launcher = "python -m torch.distributed.launch --nnodes=2:4 --nproc_per_node=3 --master_port 7 train.py --nnodes"
    run = launch(tmp_path, launcher, START, script)
    assert run.script["longest_batch"]["shape"] == [1, 999]
    assert run.printed() == {
        "arguments": ["--local-rank=0", "--nnodes"],
        "world": ["0", "6", "3", "7"],
        "cards": 3,
        "backends": ["gloo", "nccl"],
        "answers": [30, {"a": 1}, "b"],
        "sockets": [],
    }
    assert assumes(run, "the fewest machines")


def test_trainer_under_ddp_meets_the_longest_batch_of_any_rank_and_evaluates(tmp_path):
    write_model(tmp_path / "model", LLAMA)
    script = """
        lengths = [500 if index == 1 else 64 for index in range(400)]
        running = trainer(lengths, eval_strategy="epoch", bf16=True, train_sampling_strategy="sequential")
        running.compute_metrics = lambda found: {"rows": len(found.predictions)}
        running.train()
    """
    run = launch(tmp_path, "torchrun --standalone --nproc_per_node=2 train.py", START, TRAINER, script)
    assert (run.script["evaluated"], run.script["longest_batch"]["shape"]) == (True, [1, 500])
    assert (run.result["world_size"], run.result["warnings"]) == (2, [])
    assert not (tmp_path / "out").exists()


def test_trainer_under_fsdp2_from_a_config_of_accelerate(tmp_path):
    write_model(tmp_path / "model", WIDE)
    (tmp_path / "fsdp.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: FSDP\nmixed_precision: bf16\nnum_machines: 1\n"
        "num_processes: 8\nfsdp_config:\n  fsdp_version: 2\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
        "  fsdp_cpu_ram_efficient_loading: true\n  fsdp_reshard_after_forward: true\n"
        "  fsdp_state_dict_type: FULL_STATE_DICT\n"
    )
    script = """
        running = trainer(max_steps=4, save_steps=2, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
        running.train()
        running.save_model("final")
    """
    run = launch(tmp_path, "accelerate launch --config_file fsdp.yaml train.py", START, TRAINER, script)
    assert (run.script["ending"], run.script["optimizer_steps"], run.result["world_size"]) == ("finished", 4, 8)
    parameters = run.result["model"]["parameters"]
    assert run.result["bytes_by_kind"]["optimizer_state"] == pytest.approx(8 * parameters / 8, rel=0.05)
    assert run.result["host_bytes_by_stage"]["save"] == pytest.approx(8 * parameters, rel=0.01)  # AdamW's, once.
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fsdp.yaml", "model", "train.py"]


@pytest.mark.parametrize(
    ("options", "kind"),
    [("", "MULTI_GPU"), ("--use_fsdp --fsdp_version 2 --fsdp_state_dict_type SHARDED_STATE_DICT", "FSDP")],
)
def test_an_accelerate_loop_takes_its_launchers_flags(tmp_path, options, kind):
    script = """
        from accelerate import Accelerator
        accelerator = Accelerator(gradient_accumulation_steps=2)
        model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 64))
        loader = torch.utils.data.DataLoader(torch.zeros(256, 64), 8)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
        for rows in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(rows).mean())
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state("state")
        accelerator.load_state("state")
        gathered = len(accelerator.gather(rows))
        print(json.dumps({"is": [accelerator.distributed_type.value, accelerator.mixed_precision, gathered]}))
    """
    launcher = f"accelerate launch --mixed_precision bf16 {options} train.py"
    run = launch(tmp_path, launcher, START, script, flags="--device a100-40gb --devices 4")
    assert (run.script["optimizer_steps"], run.result["world_size"]) == (4, 4)
    assert run.printed() == {"is": [kind, "bf16", 32]}
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def write_checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    dcp.save({"weight": torch.ones(512, 512), "epoch": 7}, checkpoint_id=folder, no_dist=True)


def test_a_real_sharded_checkpoint_gives_its_counters(tmp_path):
    really(write_checkpoint, tmp_path / "saved")
    script = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard
        layer = fully_shard(torch.nn.Linear(512, 512))
        state = {"weight": layer.weight.detach(), "epoch": 0}
        dcp.load(state, checkpoint_id="saved")
        print(json.dumps({"epoch": state["epoch"]}))
    """
    run = launch(tmp_path, "torchrun --nproc-per-node 2 train.py", START, script)
    assert (run.script["ending"], run.printed()) == ("finished", {"epoch": 7})


def test_a_script_that_spawns_its_own_ranks(tmp_path):
    script = """
        def work(rank, size):
            dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1", rank=rank, world_size=size)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(rank))
            model(torch.ones(8).to(rank)).sum().backward()
        torch.multiprocessing.spawn(work, args=(torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
    """
    run = launch(tmp_path, "CUDA_VISIBLE_DEVICES=0,2,3 python train.py", START, script)
    assert (run.script["backward_passes"], run.result["world_size"]) == (1, 3)


def test_lightning_starts_ddp_by_itself_on_several_cards(tmp_path):
    script = """
        import lightning as L
        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(64, 4096)
            def training_step(self, rows):
                return self.layer(rows).mean()
            def validation_step(self, rows):
                self.log("loss", self.layer(rows).mean(), sync_dist=True)
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        loader = lambda: torch.utils.data.DataLoader(torch.zeros(4000, 64), 8)
        L.Trainer(max_epochs=2, enable_progress_bar=False).fit(Model(), loader(), loader())
    """
    run = launch(tmp_path, "python train.py", START, script, flags="--device t4 --devices 2")
    assert (run.script["ending"], run.script["evaluated"], run.result["world_size"]) == ("settled", True, 2)
    assert run.result["model"]["architecture"] == "Model"
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def errors_of(folder, launcher, reasons, start, flags="--device t4"):
    script = f"""
        errors = {{}}
        for line in {list(reasons)}:
            try:
                eval(line)
            except Exception as error:
                errors[line] = str(error)
        print(json.dumps(errors))
    """
    run = launch(folder, launcher, START, start, script, flags=flags)
    assert (run.status, run.result) == (2, None)
    return run.printed()


def test_what_cannot_be_followed_is_refused_by_name(tmp_path):
    start = "import torch.distributed._symmetric_memory as symmetric"
    reasons = {
        "torch.multiprocessing.spawn(print, nprocs=4)": "Add --devices 4",
        "dist.TCPStore('127.0.0.1', 0, 1, True)": "TCPStore",
        "symmetric.get_backend('cuda')": "symmetric memory",
        "dist.init_process_group('nccl')": "Give its launcher too",
    }
    errors = errors_of(tmp_path, "python train.py", reasons, start, flags="--device t4 --devices 2")
    assert {line: reason for line, reason in reasons.items() if reason not in errors[line]} == {}, errors


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        ("torchrun --nproc-per-node auto train.py", "--devices N"),
        ("torchrun --nproc-per-node 2 train.py", "whether they share a GPU"),
        ("torchrun --oops train.py", "unrecognized arguments: --oops"),
        ("accelerate launch train.py", "--devices N"),
    ],
)
def test_a_launch_that_cannot_be_followed_says_why(tmp_path, launcher, message):
    run = launch(tmp_path, launcher, START, "torch.ones(2, device='cuda')")
    assert run.status == 2 and message in " ".join(run.output.split()), run.output
