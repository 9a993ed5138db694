"""QLoRA under FSDP2: two real processes against one, and its forecasts."""

import shutil

import pytest
import ranked
from corpora import sentence

import memfit

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
QLORA = {"quantize": "nf4", "lora": 3, "lora_targets": "all-linear"}
ALONE, FSDP = {"grad_accum": 2}, {"parallel": "fsdp"}


def test_two_ranks_update_as_one_process_does_and_resume_on_another_layout(tmp_path):
    """Rows of 321 weights end in the middle of a scale's 64, and GPT-2 stores its weights transposed."""
    pairs = [{"prompt": sentence(row, 3 + row % 5), "completion": sentence(-row, 1 + row % 7)} for row in range(19)]
    data, held_out = (ranked.rows_file(tmp_path / f"{count}.jsonl", pairs[:count]) for count in (19, 2))
    job = QLORA | {"data": data, "eval_data": held_out, "steps": 3, "save_every": 2, "save_limit": 3, "batch": 2}
    job |= {"lr": 1.0, "optimizer": "sgd", "optimizer_arg": {"momentum": 0.9}, "precision": "fp32"}
    llama = job | {"model": ranked.model_folder(tmp_path, "llama", "CausalLM", intermediate_size=321)}
    gpt2 = job | {"model": ranked.model_folder(tmp_path, "gpt2", "CausalLM")}

    def run(name, options, resumes=None):
        if resumes:
            shutil.copytree(tmp_path / resumes / "checkpoint-2", tmp_path / name / "checkpoint-2")
        return options | {"output": str(tmp_path / name), "resume": resumes is not None}

    alone = {name: ranked.train(run(name, options | ALONE)) for name, options in (("llama", llama), ("gpt2", gpt2))}
    cases = {
        "llama, sharded": llama | FSDP,
        "llama, with savers": llama | FSDP | {"checkpointing": True, "chunk_tokens": 8, "tile_tokens": 8},
        "gpt2, sharded": gpt2 | FSDP,
    }
    cases = {name: run(name, options) for name, options in cases.items()}
    cases["llama, resumed on two"] = run("llama, resumed on two", llama | FSDP, "llama")
    results = ranked.on_ranks(2, ranked.train_each, cases)[0]
    results["llama, resumed alone"] = ranked.train(run("llama, resumed alone", llama | ALONE, "llama, sharded"))
    for name, result in results.items():
        assert not isinstance(result, Exception), (name, result)
        expected = tmp_path / (model := name.partition(",")[0])
        assert ranked.update_error(expected / "checkpoint-2", expected, tmp_path / name) < TOLERANCE, name
        assert result.metrics["loss"] == pytest.approx(alone[model].metrics["loss"], rel=TOLERANCE)


def test_no_gpu_holds_the_whole_quantized_model():
    job = QLORA | {"precision": "bf16", "no_upcast": True, "seq": 16, "batch": 1, "checkpointing": True}
    smaller = {"num_hidden_layers": 12, "vocab_size": 1024}
    forecast = memfit.estimate("llama-3-8b", "t4", devices=8, set=smaller, **job | FSDP | {"lora_targets": "q_proj"})
    assert forecast.model.parameters == pytest.approx(12 * 218.1e6 + 2 * 1024 * 4096, rel=0.001)
    packed_bytes = forecast.model.parameters * (1 / 2 + 4 / 64)
    assert packed_bytes / 8 < forecast.peak_allocated_bytes < packed_bytes * 3 / 4
    assert forecast.host_bytes_by_stage["load"] > 2 * forecast.model.parameters
