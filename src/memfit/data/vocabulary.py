"""What a model's config must say to agree with its tokenizer."""

from typing import Any

from memfit.core.errors import InputError
from memfit.core.job import Job

_ROLES = ("bos", "eos", "pad", "sep", "cls", "mask")
_SPARE_ROWS = 1.05  # Embeddings are often rounded up past the tokenizer's size.


def vocabulary_size(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def vocabulary_fields(config: Any, job: Job, tokenizer: Any, is_own: bool, has_grown: bool) -> dict[str, Any]:
    """Overrides for `Job.set`. `is_own`: the model was made for this tokenizer."""
    text_config = config if hasattr(config, "vocab_size") else config.get_text_config()
    prefix = next((f"{name}." for name, part in vars(config).items() if part is text_config), "")
    fields: dict[str, Any] = {}
    size, rows = vocabulary_size(tokenizer), getattr(text_config, "vocab_size", None)
    if rows is None:
        return fields
    if f"{prefix}vocab_size" in job.set:
        if size > rows:
            raise InputError(f"--set vocab_size={rows} is less than the tokenizer's {size:,} tokens. Leave it out.")
    elif (size > rows and (has_grown or not is_own)) or (rows > size * _SPARE_ROWS and not is_own):
        fields["vocab_size"] = rows = size
    if not is_own:
        fields |= _special_ids(text_config, tokenizer, rows)
    if job.task in ("sequence-classification", "seq2seq"):  # These models find padding by its id.
        fields["pad_token_id"] = tokenizer.pad_token_id
    if job.task == "seq2seq" and getattr(text_config, "decoder_start_token_id", 0) is None:
        fields["decoder_start_token_id"] = tokenizer.pad_token_id
    return {
        prefix + name: value
        for name, value in fields.items()
        if hasattr(text_config, name) and getattr(text_config, name) != value and prefix + name not in job.set
    }


def _special_ids(config: Any, tokenizer: Any, rows: int) -> dict[str, Any]:
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in _ROLES}
    ids["eos"] = ids["sep"] if ids["eos"] is None else ids["eos"]
    fields: dict[str, Any] = {}
    for role, new in ids.items():
        old = getattr(config, f"{role}_token_id", None)
        if old is None or (isinstance(old, list) and new in old and max(old) < rows):
            continue
        # The padding's embedding is never trained, and the end of a text must be.
        is_shared_padding = role == "pad" and new == ids["eos"]
        if not (is_shared_padding and 0 <= old < rows):
            fields[f"{role}_token_id"] = None if is_shared_padding else new
    if (start := getattr(config, "decoder_start_token_id", None)) is not None:
        roles = [role for role in _ROLES if getattr(config, f"{role}_token_id", None) == start]
        fields["decoder_start_token_id"] = next((ids[role] for role in roles if ids[role] is not None), ids["pad"])
    return fields
