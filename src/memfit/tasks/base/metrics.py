"""What a task scores a model with, and the metrics that compare a text with a reference: SQuAD's and ROUGE."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from memfit.core.job import Job
from memfit.tasks.base.batches import Batch

Scores = dict[str, float]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character counts as a word.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


@dataclass(frozen=True)
class Evaluation:
    """What a scorer may use besides the model's output."""

    job: Job
    config: Any
    examples: Any
    """The held-out `memfit.data` examples. `reference(index)` gives what an answer is compared with."""
    tokenizer: Any
    for_generation: Callable[[], tuple[Any, torch.device, Callable[[Batch], float]]] | None
    """Gives a model that can generate, its device, and its loss on a batch. None in a pipeline."""


class Scorer:
    runs_model = False
    """`add` calls the model again, so the ranks that share a sharded model must all score the same examples."""

    def __init__(self) -> None:
        self.scored: list[Any] = []
        """An entry for each example. The ranks' entries are joined before `metrics` is called."""

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        """`output` is None if the task predicts tokens, since its logits may never have been computed."""
        raise NotImplementedError

    def metrics(self) -> Scores:
        return mean_scores(self.scored)


def mean_scores(scored: Sequence[Scores]) -> Scores:
    return {name: sum(scores[name] for scores in scored) / len(scored) for name in (scored[0] if scored else ())}


def squad_scores(prediction: str, answers: Sequence[str]) -> Scores:
    """The best over the answers (Rajpurkar et al. 2016). With none, only an empty prediction is right."""
    predicted = _squad_words(prediction)
    references = [words for answer in answers if (words := _squad_words(answer))] or [[]]
    return {
        "exact_match": float(predicted in references),
        "f1": max(_overlap(predicted, words) if predicted and words else predicted == words for words in references),
    }


def rouge_scores(prediction: str, reference: str) -> Scores:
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
