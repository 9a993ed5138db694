"""Accelerate's loops, as scripts."""

import json
import math
import re
import sys

import pytest
from scripting import EXAMPLES, run_command, run_script

import memfit

START = """
    import json, torch
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration, find_executable_batch_size
    from torch.utils.data import DataLoader, TensorDataset

    def make(batch, count=40_000):
        model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 64))
        return model, torch.optim.AdamW(model.parameters()), DataLoader(TensorDataset(torch.zeros(count, 64)), batch)
"""


def files_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_whole_loop_accumulates_evaluates_and_leaves_checkpoints_alone(tmp_path):
    for number in (0, 1):
        (folder := tmp_path / "run" / "checkpoints" / f"checkpoint_{number}").mkdir(parents=True)
        (folder / "model.safetensors").write_bytes(b"weights")
        (folder / "random_states_0.pkl").write_bytes(b"seeds")
    before = files_in(tmp_path / "run")
    script = """
        project = ProjectConfiguration("run", automatic_checkpoint_naming=True, total_limit=2, iteration=2)
        accelerator = Accelerator(
            mixed_precision="fp16", gradient_accumulation_steps=4, log_with=["tensorboard", "wandb"],
            project_config=project,
        )
        accelerator.init_trackers("project", config={"rate": 1})
        model, optimizer, loader = accelerator.prepare(*make(8))
        held_out = accelerator.prepare(make(8, 4000)[2])
        dtypes = set()
        model[0].register_forward_hook(lambda *call: dtypes.add(str(call[-1].dtype)))
        for epoch in range(3):
            model.train()
            for (rows,) in loader:
                with accelerator.accumulate(model):
                    loss = model(rows).square().mean()
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    accelerator.log({"loss": loss.item()})
                    saved = accelerator.save_state()
            accelerator.load_state(saved)
            model.eval()
            for (rows,) in held_out:
                with torch.no_grad():
                    accelerator.gather_for_metrics(model(rows))
            accelerator.get_tracker("wandb", unwrap=True)
            accelerator.save_model(model, "run/final")
            print(json.dumps({"dtypes": sorted(dtypes), "device": str(rows.device)}))
    """
    run = run_script(tmp_path, START, script)
    assert run.printed() == {"dtypes": ["torch.float16"], "device": "cuda:0"}
    assert math.ceil(run.script["backward_passes"] / 4) == run.script["optimizer_steps"] < 25
    assert (run.script["ending"], run.script["evaluated"], run.result["warnings"]) == ("settled", True, [])
    assert files_in(tmp_path / "run") == before
    withheld = " ".join(run.script["withheld"])
    assert all(words in withheld for words in ("deleting run/checkpoints/checkpoint_0", "tensorboard", "wandb"))


@pytest.mark.slow
def test_find_executable_batch_size_shrinks_the_batch_until_it_fits(tmp_path):
    script = """
        accelerator = Accelerator(mixed_precision="bf16")

        @find_executable_batch_size(starting_batch_size=48)
        def train(batch):
            accelerator.free_memory()
            print(json.dumps({"batch": batch}))
            model, optimizer, loader = accelerator.prepare(*make(batch, 38_000))
            for (rows,) in loader:
                loss = model(rows).mean()
                torch.empty(batch, 2**30, dtype=torch.uint8, device=accelerator.device)
                accelerator.backward(loss)
                optimizer.step()

        train()
    """
    run = run_script(tmp_path, START, script, flags="--device a100-40gb")
    assert run.printed() == {"batch": 38}
    assert (run.result["verdict"], run.result["batch"], run.script["caught_out_of_memory"]) == ("tight", 38, 2)
    assert [size for size, peak in run.script["peak_by_batch"].items() if peak] == ["38"]


@pytest.mark.slow
def test_the_example_tries_each_batch_and_shows_the_optimizer_apart(tmp_path):
    config = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 256, "intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "num_attention_heads": 4}))
    example = EXAMPLES / "accelerate_batch_sizes.py"
    run = run_command(tmp_path, sys.executable, example, "--model", ".", flags="--device h200")
    lines = dict(re.findall(r"batch (\d+): (.*)", run.output))
    assert (list(lines), lines["64"]) == (["16", "32", "64"], "out of memory")
    job = {"batch": 32, "seq": 2048, "precision": "bf16", "padding": "none", "optimizer": "sgd"}
    expected = memfit.estimate(tmp_path, device="h200", **job)
    assert float(lines["32"].split()[0]) == pytest.approx(expected.peak_allocated_bytes / 2**30, rel=0.01)
    assert run.script["peak_by_batch"]["32"] == pytest.approx(expected.peak_allocated_bytes, rel=0.01)
    assert (run.status, run.script["optimizer_steps"]) == (1, 0)
    assert run.script["unstepped_state_bytes"] == 2 * 2 * expected.model.parameters
