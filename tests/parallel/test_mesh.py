"""Tensor and context parallelism: one step beside one process's, what is predicted, and what is refused."""

import subprocess
import sys

import meshes
import pytest
import ranked

import memfit

TP, CP = {"tensor_parallel": 2}, {"context_parallel": 2}
LORA, GENERATING = {"lora": 3, "lora_targets": "all-linear"}, {"eval_generate": 3}
BIASES = {"vocab_size": 501, "attention_bias": True, "mlp_bias": True, "pad_token_id": 300}
DYNAMIC = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
# The model's type, its config's fields, and the options.
STEPS = {
    "tp, biases and an uneven vocabulary": ("llama", BIASES, TP | GENERATING),
    "tp, a trained head beside adapters": ("llama", {}, TP | LORA | {"lora_extra_modules": "lm_head,embed_tokens"}),
    "tp, adapters on the head": ("llama", {}, TP | {"lora": 2, "lora_targets": "lm_head,embed_tokens,o_proj"}),
    "tp, norms of heads": ("qwen3", {}, TP | {"tile_tokens": 16}),
    "tp, capped and tied logits": ("gemma2", {}, TP | GENERATING | {"checkpoint_mode": "selective"}),
    "tp, gathered outputs": ("phi3", {}, TP | LORA),
    "tp, latent attention": ("deepseek_v3", {"num_key_value_heads": 4}, TP),
    "tp, an activation with weights": ("apertus", {}, TP),
    "cp, heads that do not divide": ("qwen2", {"num_attention_heads": 1, "num_key_value_heads": 1}, CP | GENERATING),
    "cp, packed in sliding windows": ("mistral", {}, CP | {"packing": True, "chunk_tokens": 8}),
    "cp, sinks": ("gpt_oss", {}, CP | {"checkpointing": True}),
    "cp, learned positions": ("gpt2", {}, CP),
    "cp, dynamic rotary": ("llama", DYNAMIC, CP | {"extend_positions": True}),
}
UNSERVED = {"not causal": ("bert", {}, CP), "attention functions": ("gpt_neo", {}, CP)}
JOB = {"batch": 1, "seq": 1024, "precision": "bf16"}


@pytest.fixture(scope="module")
def errors():
    return ranked.on_ranks(2, meshes.errors_of_steps, STEPS | UNSERVED)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_step_equals_one_process(errors, name):
    assert isinstance(errors[name], float) and errors[name] < 1e-4, errors[name]


@pytest.mark.slow
@pytest.mark.parametrize("reason", UNSERVED)
def test_a_model_that_would_be_split_wrongly_is_refused(errors, reason):
    assert "--context-parallel 2 cannot split" in errors[reason] and reason in errors[reason]


@pytest.mark.slow
def test_an_overflow_on_one_rank_skips_the_update_on_all():
    assert not any(map(any, ranked.on_ranks(2, meshes.weights_after_an_overflow)))


@pytest.mark.slow
def test_each_axis_divides_what_it_should(model_folder):
    folder = model_folder(vocab_size=16384, intermediate_size=4096)
    one, tensor, context = (
        memfit.estimate(folder, "a10", **JOB, padding="none", **layout)
        for layout in ({}, TP | {"devices": 2}, CP | {"devices": 2})
    )
    assert one.model == tensor.model == context.model
    state = [each.bytes_by_kind["optimizer_state"] for each in (one, tensor, context)]
    assert state == pytest.approx([state[0], state[0] / 2, state[0]], rel=0.02)
    for split in (tensor, context):
        assert 0 < split.bytes_by_kind["logits"] <= 0.51 * one.bytes_by_kind["logits"]
        assert split.bytes_by_kind["activations"] < 0.6 * one.bytes_by_kind["activations"]


@pytest.mark.slow
def test_kernels_of_other_packages_run_on_a_mesh(model_folder):
    pytest.importorskip("liger_kernel")
    options = JOB | TP | CP | {"devices": 4, "kernels": "liger", "attention": "flash-attn"}
    forecast = memfit.estimate(model_folder(), "a10", **options)
    assert forecast.fits and "The head is whole on each rank" in " ".join(forecast.assumptions)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama-3.1-405b", {"tensor_parallel": 16}, "16 does not divide the model's 8 key-value heads; give one of 1,"),
        ("qwen2.5-7b", {"tensor_parallel": 8}, "28 attention heads or the model's 4 key-value heads"),
        ("llama-3.1-8b", TP | {"set": {"intermediate_size": 1001}}, "MLP width of 1,001"),
        ("gpt2", TP, "none that splits the layers of gpt2 models"),
        ("gpt2", CP | {"seq": 511}, "2 does not divide the sequence length of 511; give --seq 512"),
        ("mixtral-8x7b", CP | {"set": {"output_router_logits": True}}, "the router's loss"),
        ("llama-3.1-8b", CP | {"compile": True}, "--context-parallel cannot take --compile"),
        ("llama-3.1-8b", TP | {"lora": 4, "quantize": "nf4"}, "--tensor-parallel cannot take --quantize"),
        ("llama-3.1-8b", TP | {"optimizer": "adafactor"}, "--tensor-parallel cannot take --optimizer adafactor"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(memfit.InputError, match=message):
        memfit.estimate(model, "a10", devices=16, **options)


def test_a_mesh_is_checked_without_torch():
    code = "import memfit.models.mesh, memfit.parallel.strategies.fsdp, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("layout", [{"expert_parallel": 2}, {"parallel": "zero2"}])
def test_train_refuses_what_is_only_predicted(tmp_path, layout):
    (tmp_path / "notes.txt").write_text("words")
    with pytest.raises(memfit.InputError, match="train does not run it"):
        memfit.train("mixtral-8x7b", tmp_path / "notes.txt", tmp_path / "out", devices=2, **layout)
