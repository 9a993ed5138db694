"""Expert parallelism on real processes, and what is refused."""

import pytest
import ranked
import split_experts
from small_configs import small_config

import memfit
from memfit.core.job import Recipe
from memfit.models.mesh import check_mesh

SPLIT, FSDP = {"expert_parallel": 2}, {"expert_parallel": 2, "parallel": "fsdp"}


@pytest.mark.slow
def test_a_step_is_the_plain_models():
    cases = {
        "mixtral": ("mixtral", {}, SPLIT),
        "qwen3, checkpointed": ("qwen3_moe", {}, FSDP | {"checkpointing": True}),
        "gpt-oss, with biases": ("gpt_oss", {}, FSDP),
        "deepseek, with shared experts": ("deepseek_v3", {}, SPLIT),
        "frozen experts": ("granitemoe", {}, FSDP | {"lora": 2, "lora_targets": ("q_proj",)}),
        "a rank with no tokens": ("mixtral", {}, FSDP | {"starves_last_rank": True}),
    }
    refused = {"llama4": ("llama4_text", {}, SPLIT)}
    for errors in ranked.on_ranks(2, split_experts.errors_of_steps, cases | refused):
        assert "this llama4_text model has none" in errors.pop("llama4")
        assert all(error < 1e-4 for error in errors.values()), errors


@pytest.mark.slow
def test_so_is_one_with_other_axes():
    cases = {
        "copies of each expert": ("mixtral", {}, SPLIT),
        "shards within an expert": ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1}, FSDP),
        "hybrid": ("mixtral", {}, FSDP | {"shard_group": 2}),
        "tensor": ("qwen3_moe", {}, FSDP | {"tensor_parallel": 2}),
        "context": ("qwen3_moe", {}, FSDP | {"context_parallel": 2}),
    }
    for errors in ranked.on_ranks(4, split_experts.errors_of_steps, cases):
        assert all(error < 1e-4 for error in errors.values()), errors


@pytest.mark.slow
def test_every_real_rank_is_within_two_percent(model_folder):
    folder = model_folder(**small_config("mixtral") | {"hidden_size": 128, "intermediate_size": 512})
    cases = [SPLIT, FSDP | {"checkpointing": True, "precision": "amp-fp16", "eval_batch": 2}]
    measured = ranked.measured_on_ranks(2, folder, [{"batch": 2, "seq": 256} | case for case in cases])
    for case, ranks in zip(cases, measured, strict=True):
        assert all(abs(rank.error) < 0.02 for rank in ranks), (case, [rank.error for rank in ranks])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"model_type": "mixtral", "num_local_experts": 6},
            "4 does not divide the model's 6 experts; give one of 1, 2",
        ),
        ({"model_type": "deepseek_v3", "n_routed_experts": 10}, "4 does not divide the model's 10 experts"),
        ({"model_type": "llama"}, "this llama model has none"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 0}, "this granitemoehybrid model has none"),
    ],
)
def test_a_degree_that_does_not_suit_the_model_is_refused_from_its_config(fields, message):
    with pytest.raises(memfit.InputError, match=message):
        check_mesh(fields, Recipe(devices=4, expert_parallel=4))


def test_the_degree_must_divide_a_shard_group(model_folder):
    with pytest.raises(memfit.InputError, match="--expert-parallel 4 does not divide --shard-group 2"):
        memfit.estimate(model_folder(**small_config("mixtral")), "t4", devices=8, shard_group=2, expert_parallel=4)
