"""Batches, and the made-up text that the tasks build their worst batch from."""

from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.job import Job
from memfit.models.positions import count_global_tokens

Batch = dict[str, torch.Tensor]
IGNORED_LABEL = -100
PROMPT_INPUTS = "input_ids", "attention_mask", "global_attention_mask"
"""Of a batch, what `generate` is given."""


@dataclass(frozen=True)
class Extent:
    """The worst batch that some examples can make."""

    seq: int | None
    target_seq: int | None
    is_padded: bool


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Always a whole copy, as a collator and a transfer would make, on the CPU too."""
    return {name: torch.empty(t.shape, dtype=t.dtype, device=device).copy_(t) for name, t in batch.items()}


def text_example(job: Job, config: Any) -> Batch:
    """A row of the job's sequence length with its masks, labelled with its own tokens."""
    assert job.seq is not None
    is_real = torch.arange(job.seq) < real_tokens(job)
    ids = ordinary_ids(text_config(config), job.seq)
    example = {"input_ids": ids.where(is_real, special_id(text_config(config), "pad_token_id") or 0)}
    if job.padding == "padded":
        example["attention_mask"] = is_real.long()
    if (global_tokens := count_global_tokens(job)) is not None:
        example["global_attention_mask"] = (torch.arange(job.seq) < global_tokens).long()
    return example | {"labels": ids.where(is_real, IGNORED_LABEL)}


def real_tokens(job: Job) -> int:
    """One token of padding is enough to make the model build a mask."""
    assert job.seq is not None
    return max(job.seq - 1, 1) if job.padding == "padded" else job.seq


def text_config(config: Any) -> Any:
    return config if hasattr(config, "vocab_size") else config.get_text_config()


def ordinary_ids(config: Any, length: int) -> torch.Tensor:
    """Ids that vary along the row, and are none of the model's special tokens."""
    special = {special_id(config, name) for name in config.to_dict() if name.endswith(("token_id", "token_index"))}
    ordinary = [token for token in range(min(getattr(config, "vocab_size", 256), 1024)) if token not in special] or [0]
    return torch.tensor(ordinary)[torch.arange(length) % len(ordinary)]


def special_id(config: Any, name: str) -> int | None:
    value = getattr(config, name, None)
    value = value[0] if isinstance(value, (list, tuple)) and value else value
    return value if isinstance(value, int) and 0 <= value < getattr(config, "vocab_size", value + 1) else None
