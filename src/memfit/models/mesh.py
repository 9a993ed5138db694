"""Whether a mesh suits a model, from its config's fields. No torch is imported, so mistakes are answered at once."""

from collections.abc import Mapping
from typing import Any

from memfit.core.errors import InputError
from memfit.core.job import Recipe
from memfit.core.packages import source_text

_SPLIT_SIZES = {
    "num_attention_heads": "the model's {:,} attention heads",
    "num_key_value_heads": "the model's {:,} key-value heads",
    "intermediate_size": "the model's MLP width of {:,}",
}
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_SPLIT_BY_TOKEN = {"full_attention", "sliding_attention"}


def check_mesh(fields: Mapping[str, Any], recipe: Recipe, seq: int | None = None) -> None:
    """Sizes that `fields` leave to transformers' defaults pass here, and `resolve` checks them."""
    text = fields["text_config"] if isinstance(fields.get("text_config"), Mapping) else fields
    kind = str(text.get("model_type") or fields.get("model_type"))
    if recipe.tensor_parallel:
        _check_tensor(text, kind, recipe.tensor_parallel)
    if recipe.context_parallel:
        _check_context(text, kind, recipe.context_parallel, seq)
    if recipe.expert_parallel:
        _check_experts(text, kind, recipe.expert_parallel)


def check_expert_count(experts: int, count: int) -> None:
    if experts % count:
        valid = [n for n in range(1, experts + 1) if not experts % n]
        raise InputError(
            f"--expert-parallel {count} does not divide the model's {experts:,} experts; "
            f"give one of {', '.join(map(str, valid))}."
        )


def no_plan(kind: str, count: int) -> InputError:
    return InputError(
        f"--tensor-parallel {count} follows the model's own plan, and transformers has none that splits the layers of "
        f"{kind} models; --parallel fsdp shards any model."
    )


def not_by_token(kind: str, count: int, reason: str) -> InputError:
    return InputError(
        f"--context-parallel {count} cannot split the sequences of {kind} models: {reason}. Leave it out."
    )


def _config_source(kind: str) -> str | None:
    folder = kind.removesuffix("_text")
    return (
        source_text("transformers", "models", folder, f"configuration_{folder}.py") if folder.isidentifier() else None
    )


def _check_experts(fields: Mapping[str, Any], kind: str, count: int) -> None:
    given = [fields[name] for name in _EXPERT_COUNTS if isinstance(fields.get(name), int)]
    is_dense = "expert" not in (_config_source(kind) or "expert") and "auto_map" not in fields
    if is_dense or (given and max(given) < 2):
        raise InputError(
            f"--expert-parallel {count} divides a model's experts, and this {kind} model has none; "
            "--parallel fsdp shards any model."
        )
    if len(set(given)) == 1:
        check_expert_count(given[0], count)


def _check_tensor(fields: Mapping[str, Any], kind: str, count: int) -> None:
    code = _config_source(kind)
    if code and "tp_plan" not in code and "auto_map" not in fields:
        raise no_plan(kind, count)
    sizes = {text: fields[name] for name, text in _SPLIT_SIZES.items() if isinstance(fields.get(name), int)}
    if uneven := [text.format(size) for text, size in sizes.items() if size % count]:
        valid = [n for n in range(1, min(sizes.values()) + 1) if not any(size % n for size in sizes.values())]
        raise InputError(
            f"--tensor-parallel {count} does not divide {' or '.join(uneven)}; "
            f"give {'one of ' * (len(valid) > 1)}{', '.join(map(str, valid))}."
        )


def _check_context(fields: Mapping[str, Any], kind: str, count: int, seq: int | None) -> None:
    if others := sorted(set(map(str, fields.get("layer_types") or ())) - _SPLIT_BY_TOKEN):
        raise not_by_token(kind, count, f"it serves full and sliding attention, and they have {others[0]} layers")
    if fields.get("output_router_logits"):
        raise not_by_token(kind, count, "the router's loss, which output_router_logits adds, needs whole sequences")
    if seq and seq % count:
        raise InputError(
            f"--context-parallel {count} does not divide the sequence length of {seq:,}; "
            f"give --seq {seq + -seq % count}, for example."
        )
