"""Give a text a class or a number. It is scored as GLUE is."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.models.auto import modeling_auto

from memfit.core.job import Job
from memfit.tasks.base.batches import Batch, real_tokens, special_id, text_config, text_example
from memfit.tasks.base.metrics import Evaluation, Scorer, Scores
from memfit.tasks.base.task import Task


class SequenceClassification(Task):
    auto_class = modeling_auto.AutoModelForSequenceClassification
    model_classes = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    priority = 50
    data_format = "labelled-text"
    finds_end_by_padding = True
    has_new_head = True
    peft_task_type = "SEQ_CLS"

    def prepare_config(self, config: Any) -> None:
        for part in (config, config.get_text_config()):
            if getattr(part, "pad_token_id", None) is None:
                part.pad_token_id = 0  # Decoders refuse a batch without one.

    def default_global_attention(self, job: Job) -> str:
        return "the first token is global, as the model arranges by itself."

    def worst_example(self, job: Job, config: Any) -> Batch:
        example = text_example(job, config)
        if (end := special_id(text_config(config), "eos_token_id")) is not None:
            example["input_ids"][real_tokens(job) - 1] = end  # BART and T5 classify from there.
        return example | {"labels": class_label(config)}

    def scorer(self, evaluation: Evaluation) -> Scorer:
        return label_scorer(evaluation.config)


TASK = SequenceClassification()


def class_label(config: Any) -> torch.Tensor:
    if config.problem_type == "multi_label_classification":
        return torch.zeros(config.num_labels)
    if config.num_labels == 1 or config.problem_type == "regression":
        return torch.zeros(config.num_labels).squeeze()
    return torch.tensor(0)


def label_scorer(config: Any) -> Scorer:
    return RegressionScorer() if config.num_labels == 1 else ClassScorer(config.num_labels)


class ClassScorer(Scorer):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self._classes = classes

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        self.scored += zip(output.logits.argmax(-1).tolist(), batch["labels"].tolist(), strict=True)

    def metrics(self) -> Scores:
        """F1 is the second class's where there are two, and otherwise the mean over those that occur."""
        predicted, true = map(Counter, zip(*self.scored, strict=True))
        right, count = Counter(ours for ours, theirs in self.scored if ours == theirs), len(self.scored)
        classes = [1] if self._classes == 2 else list(predicted | true)
        f1 = sum(2 * right[label] / max(1, predicted[label] + true[label]) for label in classes) / len(classes)
        covariance = right.total() * count - sum(predicted[label] * true[label] for label in true)
        variances = math.prod(count**2 - sum(times**2 for times in side.values()) for side in (predicted, true))
        return {"accuracy": right.total() / count, "f1": f1, "matthews": covariance / math.sqrt(variances or 1)}


class RegressionScorer(Scorer):
    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        self.scored += zip(output.logits.flatten().tolist(), batch["labels"].tolist(), strict=True)

    def metrics(self) -> Scores:
        predicted, true = map(list, zip(*self.scored, strict=True))
        return {"pearson": _correlation(predicted, true), "spearman": _correlation(_ranks(predicted), _ranks(true))}


def _correlation(one: Any, other: Any) -> float:
    """Zero where either is constant."""
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _ranks(values: list[float]) -> Any:
    """Equal values share their mean rank."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[kinds]
