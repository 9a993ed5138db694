"""A small config of any transformers architecture: its defaults, with every size cut down. And a job for it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import transformers

from memfit.core.job import Job, Recipe
from memfit.models.config import make_config
from memfit.models.sources import ModelSource
from memfit.tasks.base.task import choose_task

WRITTEN_FOR_TRANSFORMERS = "5.27.1"  # In another release, a few of the small configs may not build.
BATCH, SEQ, TARGET_SEQ = 2, 128, 32

_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size hidden_size_global d_embed lru_width "
    "attention_hidden_size true_hidden_size intra_bottleneck_size projection_dim d_latents",
    160: "intermediate_size d_ff n_inner d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size "
    "dff feed_forward_size shared_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "dense_intermediate_size dim_ff mlp_dim",
    48: "moe_intermediate_size expert_ffn_hidden_size expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads zero_expert_num",
    16: "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim rotary_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size attention_head_dim "
    "hidden_size_per_layer_input index_head_dim",
    32: "kv_lora_rank q_lora_rank o_lora_rank attention_window sliding_window chunk_size mamba_chunk_size",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    512: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_VOCABULARY = _SMALL["vocab_size"]


# What a class's defaults leave unset, or what must agree with the sizes above.
_ALSO: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 32},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kimi_linear": {"num_experts_per_token": 2},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16, "visual_embed": False, "has_spatial_attention_bias": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"qk_head_dim": 32},
    "ministral": {"head_dim": 16},
    "mistral4": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"max_position_embeddings": 128},
    "reformer": {
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [8, 16],
        "attn_layers": ["local", "lsh"],
        "is_decoder": False,
        "num_buckets": 4,
    },
    "whisper": {"architectures": ["WhisperForCausalLM"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"], "attention_head_dim": 32, "attention_hidden_size": 128},
}
# Their layers refer to one another by number, so all are kept.
_KEEP_LAYERS = {"dory", "kolibri1_1"}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# A config derives these again from its sizes.
_DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names", "attention_layers", "qk_head_dim")
_DERIVED_BY_ZAMBA2 = ("attention_head_dim", "attention_hidden_size", "mamba_headdim", "kv_channels", "hybrid_layer_ids")


@dataclass(frozen=True)
class Case:
    source: ModelSource
    job: Job
    recipe: Recipe


def small_case(model_type: str, **options: Any) -> Case:
    source = ModelSource(small_config(model_type))
    job = Job(model_type, **options)
    task = choose_task(make_config(source, job), job.task)
    if "seq" in task.lengths:
        target_seq = TARGET_SEQ if "target_seq" in task.lengths else None
        job = dataclasses.replace(job, seq=job.seq or SEQ, target_seq=target_seq, extend_positions=True)
    return Case(source, dataclasses.replace(job, task=task.name), Recipe(batch=BATCH))


def small_config(model_type: str) -> dict[str, Any]:
    """The fields of a `config.json`."""
    fields = _shrink(transformers.AutoConfig.for_model(model_type).to_dict()) | {"model_type": model_type}
    for name in ("pad_token_id", "decoder_start_token_id") if fields.get("is_encoder_decoder") else ():
        fields[name] = fields.get(name) or 0  # Checkpoints give these, and some classes have no default.
    return fields


def _shrink(fields: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in fields.items() if name.lstrip("_") not in _DERIVED}
    model_type = fields.get("model_type", "")
    if "depth_coefficient" in fields:  # EfficientNet's default is its largest.
        return fields | {"depth_coefficient": 0.3, "width_coefficient": 0.5, "hidden_dim": 640, "image_size": 96}
    if "depths" in fields or "hidden_sizes" in fields:  # A vision backbone in stages is small as it is.
        depths = fields.get("depths")
        return fields | ({"depths": [min(depth, 2) for depth in depths]} if isinstance(depths, list) else {})
    layers = fields.get("num_hidden_layers")
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and "model_type" in value:
            small[name] = _shrink(value)
        elif model_type in _KEEP_LAYERS and (name in _LAYER_COUNTS or isinstance(value, list)):
            small[name] = value
        elif name in _SMALL and type(value) is int and value > 0:
            small[name] = min(value, _SMALL[name])
        elif name.endswith(("token_id", "token_index", "_index")) and type(value) is int and value >= _VOCABULARY:
            small[name] = _VOCABULARY - 1 - value % 61
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            small[name] = _first_of_each_kind(value)
        else:
            small[name] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:  # Latent attention has no grouped heads.
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "mamba_n_heads" in small:
        small |= {"mamba_n_heads": 8, "mamba_d_head": "auto"} | ({"mamba_d_ssm": 128} if "mamba_d_ssm" in small else {})
    if model_type == "zamba2":
        small = {name: value for name, value in small.items() if name not in _DERIVED_BY_ZAMBA2}
    if model_type == "mamba2":
        small["num_heads"] = small["hidden_size"] * small["expand"] // small["head_dim"]
    return small | _ALSO.get(model_type, {})


def _first_of_each_kind(per_layer: list[Any]) -> list[Any]:
    """Two layers, of different kinds where the model has them."""
    return [per_layer[0], next((kind for kind in per_layer if kind != per_layer[0]), per_layer[0])]
