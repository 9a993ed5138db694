"""A batch of a job's size for each task. Its rows are all alike, so it costs the host one row."""

from typing import Any

import torch

from memfit.core.job import TOKEN_TASKS, Job, Task
from memfit.models.config import count_global_tokens, has_global_attention

Batch = dict[str, torch.Tensor]
IGNORED_LABEL = -100
QUESTION_TOKENS = 64
"""The longest question in transformers' SQuAD examples. Longformer gives a question global attention."""


def example_batch(job: Job, config: Any, batch: int) -> Batch:
    row = _image_row(job, config) if job.task == "image-classification" else _text_row(job, config)
    if job.task in ("sequence-classification", "image-classification"):
        row["labels"] = _class_label(config)
    return {name: tensor.expand(batch, *tensor.shape) for name, tensor in row.items()}


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Always a whole copy, as a collator and a transfer would make, on the CPU too."""
    return {name: torch.empty(t.shape, dtype=t.dtype, device=device).copy_(t) for name, t in batch.items()}


def count_targets(batch: Batch, task: Task | None) -> int:
    """How many terms the model's mean loss has."""
    if task not in TOKEN_TASKS:
        return len(next(iter(batch.values())))
    labels = batch["labels"][:, 1:] if task == "causal-lm" else batch["labels"]
    return int((labels != IGNORED_LABEL).sum())


def question_tokens(seq: int) -> int:
    return max(1, min(QUESTION_TOKENS, seq // 4))


def _text_row(job: Job, config: Any) -> Batch:
    assert job.seq is not None
    text_config = config if hasattr(config, "vocab_size") else config.get_text_config()
    real_tokens = job.seq - 1 if job.padding == "padded" and job.seq > 1 else job.seq
    ids = _ordinary_ids(text_config, job.seq)
    ids[real_tokens:] = _special_id(text_config, "pad_token_id") or 0
    if (end := _special_id(text_config, "eos_token_id")) is not None and job.task == "sequence-classification":
        ids[real_tokens - 1] = end  # BART and T5 classify from there.
    separator = _special_id(config, "sep_token_id")
    if job.task == "question-answering" and has_global_attention(config) and separator is not None and real_tokens > 3:
        question_end = question_tokens(job.seq)
        ids[[question_end, question_end + 1, real_tokens - 1]] = separator  # Longformer finds the question by these.

    row = {"input_ids": ids}
    is_real = torch.arange(job.seq) < real_tokens
    if job.padding == "padded":
        row["attention_mask"] = is_real.long()
    if (global_tokens := count_global_tokens(job)) is not None:
        row["global_attention_mask"] = (torch.arange(job.seq) < global_tokens).long()
    if job.task == "question-answering":
        row["start_positions"] = row["end_positions"] = torch.tensor(0)
    elif job.task == "seq2seq":
        assert job.target_seq is not None
        row["decoder_input_ids"] = row["labels"] = _ordinary_ids(config.get_text_config(decoder=True), job.target_seq)
    else:
        row["labels"] = ids.where(is_real, IGNORED_LABEL)
    return row


def _image_row(job: Job, config: Any) -> Batch:
    assert job.image_size is not None
    channels = getattr(getattr(config, "vision_config", config), "num_channels", 3)
    dtype = config.dtype or torch.float32
    return {"pixel_values": torch.linspace(-1, 1, job.image_size, dtype=dtype).expand(channels, job.image_size, -1)}


def _class_label(config: Any) -> torch.Tensor:
    if config.problem_type == "multi_label_classification":
        return torch.zeros(config.num_labels)
    if config.num_labels == 1 or config.problem_type == "regression":
        return torch.zeros(config.num_labels).squeeze()
    return torch.tensor(0)


def _ordinary_ids(config: Any, length: int) -> torch.Tensor:
    """Ids that vary along the row, and are none of the model's special tokens."""
    names = [name for name in config.to_dict() if name.endswith(("token_id", "token_index"))]
    special = {_special_id(config, name) for name in names}
    ordinary = [token for token in range(min(getattr(config, "vocab_size", 256), 1024)) if token not in special] or [0]
    return torch.tensor(ordinary)[torch.arange(length) % len(ordinary)]


def _special_id(config: Any, name: str) -> int | None:
    value = getattr(config, name, None)
    value = value[0] if isinstance(value, (list, tuple)) and value else value
    return value if isinstance(value, int) and 0 <= value < getattr(config, "vocab_size", value + 1) else None
