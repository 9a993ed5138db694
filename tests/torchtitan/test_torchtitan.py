"""torchtitan's own trainer, unchanged. The flags are those of 0.2.2, the last release for torch 2.13."""

import json
from importlib.util import find_spec

import pytest
from scripting import run_command
from tokenizers import Tokenizer, models, pre_tokenizers

# This folder has the same name, and may be found as a package with no file.
IS_INSTALLED = bool(getattr(find_spec("torchtitan"), "origin", None))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IS_INSTALLED, reason="torchtitan is not installed.")]


def train(folder, model, flavor, batch, seq, **degrees):
    """Its forecast on 8 GPUs, with a tokenizer of three words."""
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "word": 2}, "word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "data").mkdir()
    (folder / "data/train.json").write_text((json.dumps({"text": "word " * 1000}) + "\n") * 64)
    command = f"""
        torchrun --nproc-per-node 8 -m torchtitan.train --model.name {model} --model.flavor {flavor}
        --model.hf_assets_path . --training.dataset c4_test --training.dataset_path data
        --training.local_batch_size {batch} --training.seq_len {seq} --training.steps 2
    """.split()
    command += [f"--parallelism.{axis}_parallel_degree={degree}" for axis, degree in degrees.items()]
    run = run_command(folder, *command, flags="--device h100")
    assert run.result and run.script["optimizer_steps"] == 2, run.output
    return run.result


def test_llama_3_runs_with_fsdp_and_tensor_and_context_parallelism(tmp_path):
    forecast = train(tmp_path, "llama3", "debugmodel", 2, 256, tensor=2, context=2)
    state_bytes = 2 * 4 * forecast["model"]["parameters"] / 8
    assert forecast["verdict"] == "fits" and forecast["imbalance"] is None
    assert forecast["bytes_by_kind"]["optimizer_state"] == pytest.approx(state_bytes, rel=0.02)


def test_a_mixture_of_experts_is_judged_at_its_worst_imbalance(tmp_path):
    """Top-8 of 64 experts on 4 ranks, so one rank can get every token."""
    forecast = train(tmp_path, "qwen3", "debugmodel_moe", 2, 256, expert=4, tensor=2)
    assert forecast["verdict"] == "fits"
    assert forecast["imbalance"] == {"most": 4, "fits_up_to": None, "runs_out_from": None}
