"""Metrics of classification and regression, as GLUE has them."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from memfit.tasks.base.batches import Batch


class ClassScorer:
    def __init__(self, classes: int = 0) -> None:
        """Without `classes`, the first output tells."""
        self.scored: list[tuple[int, int]] = []
        """The predicted class and the true one."""
        self._classes = classes

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        self._classes = output.logits.shape[-1]
        self.scored += zip(output.logits.argmax(-1).tolist(), batch["labels"].tolist(), strict=True)

    def metrics(self) -> dict[str, float]:
        """F1 is the second class's where there are two, and otherwise the mean over those that occur."""
        predicted, true = map(Counter, zip(*self.scored, strict=True))
        right, count = Counter(ours for ours, theirs in self.scored if ours == theirs), len(self.scored)
        classes = [1] if self._classes == 2 else list(predicted | true)
        f1 = sum(2 * right[label] / max(1, predicted[label] + true[label]) for label in classes) / len(classes)
        covariance = right.total() * count - sum(predicted[label] * true[label] for label in true)
        strategy = math.prod(count**2 - sum(times**2 for times in side.values()) for side in (predicted, true))
        return {"accuracy": right.total() / count, "f1": f1, "matthews": covariance / math.sqrt(strategy or 1)}


class RegressionScorer:
    def __init__(self) -> None:
        self.scored: list[tuple[float, float]] = []

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        self.scored += zip(output.logits.flatten().tolist(), batch["labels"].tolist(), strict=True)

    def metrics(self) -> dict[str, float]:
        predicted, true = map(list, zip(*self.scored, strict=True))
        return {"pearson": _correlation(predicted, true), "spearman": _correlation(_ranks(predicted), _ranks(true))}


def _correlation(one: Any, other: Any) -> float:
    """Zero where either is constant."""
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _ranks(values: list[float]) -> Any:
    """Equal values share their mean rank."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[kinds]


# JOINED: How closely a text matches a reference: SQuAD's exact match and F1, and ROUGE. All lie between 0 and 1.

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character counts as a word.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def squad_scores(prediction: str, answers: Sequence[str]) -> dict[str, float]:
    """The best over the answers (Rajpurkar et al. 2016). With none, only an empty prediction is right."""
    predicted = _squad_words(prediction)
    references = [words for answer in answers if (words := _squad_words(answer))] or [[]]
    return {
        "exact_match": float(predicted in references),
        "f1": max(_overlap(predicted, words) if predicted and words else predicted == words for words in references),
    }


def rouge_scores(prediction: str, reference: str) -> dict[str, float]:
    """F-measures (Lin 2004) on lower-cased words, without stemming."""
    ours, theirs = _WORD.findall(prediction.lower()), _WORD.findall(reference.lower())
    return {
        "rouge1": _overlap(ours, theirs),
        "rouge2": _overlap(list(pairwise(ours)), list(pairwise(theirs))),
        "rougeL": 2 * _longest_common_subsequence(ours, theirs) / max(1, len(ours) + len(theirs)),
    }


def _squad_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    return 2 * (Counter(ours) & Counter(theirs)).total() / max(1, len(ours) + len(theirs))


def _longest_common_subsequence(ours: list[str], theirs: list[str]) -> int:
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        above, lengths = lengths, [0]
        for place, other in enumerate(theirs):
            lengths.append(above[place] + 1 if word == other else max(above[place + 1], lengths[-1]))
    return lengths[-1]
