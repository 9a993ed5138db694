"""`SFTTrainer` copies plain `TrainingArguments` into its own config, whose default length would cut the plan's rows."""

from dataclasses import dataclass

from transformers import TrainingArguments


@dataclass
class TrainingArgumentsWithLength(TrainingArguments):  # type: ignore[misc]
    max_length: int | None = 0
    """Zero is shorter than any plan's, which then replaces it."""
