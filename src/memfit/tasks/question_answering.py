"""Find the span of a context that answers a question. It is scored as SQuAD is."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.models.auto import modeling_auto

from memfit.core.job import Job
from memfit.models.positions import has_global_attention
from memfit.tasks.base.batches import Batch, real_tokens, special_id, text_example
from memfit.tasks.base.metrics import Evaluation, Scorer, Scores, mean_scores, squad_scores
from memfit.tasks.base.task import Task

# As in transformers' SQuAD example.
MAX_QUESTION_TOKENS = 64
MAX_ANSWER_TOKENS = 30


class QuestionAnswering(Task):
    auto_class = modeling_auto.AutoModelForQuestionAnswering
    model_classes = modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES
    priority = 60
    data_format = "answer-spans"
    has_new_head = True
    peft_task_type = "QUESTION_ANS"

    def prepare_config(self, config: Any) -> None:
        config.num_labels = 2  # A start and an end, whatever the head that was saved.

    def default_global_attention(self, job: Job) -> str:
        return f"the question is global, and is taken as {question_tokens(job.seq or 0)} tokens long."

    def worst_example(self, job: Job, config: Any) -> Batch:
        example = {name: row for name, row in text_example(job, config).items() if name != "labels"}
        separator, last = special_id(config, "sep_token_id"), real_tokens(job) - 1
        if has_global_attention(config) and separator is not None and last > 2:
            end = question_tokens(job.seq or 0)
            example["input_ids"][[end, end + 1, last]] = separator  # Longformer finds the question by these.
        return example | {"start_positions": torch.tensor(0), "end_positions": torch.tensor(0)}

    def scorer(self, evaluation: Evaluation) -> Scorer:
        return SpanScorer(evaluation.examples)


TASK = QuestionAnswering()


def question_tokens(seq: int) -> int:
    """The longest question. Longformer gives each of its tokens global attention."""
    return max(1, min(MAX_QUESTION_TOKENS, seq // 4))


class SpanScorer(Scorer):
    """The windows of a question come in order. It may go unanswered only if the data has questions with no answer."""

    scored: list[tuple[Scores, Scores, bool]]
    """For each question: its scores if it must be answered and if it need not, and whether it has no answer."""

    def __init__(self, examples: Any) -> None:
        super().__init__()
        self._examples = examples
        self._spans: list[tuple[float, str]] = []
        self._no_answer_scores: list[float] = []

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        logits = zip(output.start_logits.cpu().float(), output.end_logits.cpu().float(), strict=True)
        for index, (starts, ends) in zip(indices, logits, strict=True):
            window = self._examples.reference(index)
            offsets = window["offsets"]
            context = slice(window["context_start"], window["context_start"] + len(offsets))
            score, first, last = best_span(starts[context], ends[context])
            self._spans.append((score, window["context"][offsets[first][0] : offsets[last][1]]))
            self._no_answer_scores.append(float(starts[window["nowhere"]] + ends[window["nowhere"]]))
            if window["is_last"]:
                score, text = max(self._spans, key=lambda span: span[0])
                cautious, answers = "" if min(self._no_answer_scores) > score else text, window["answers"]
                self.scored.append((squad_scores(text, answers), squad_scores(cautious, answers), not answers))
                self._spans, self._no_answer_scores = [], []

    def metrics(self) -> Scores:
        may_abstain = any(is_unanswerable for *_, is_unanswerable in self.scored)
        return mean_scores([abstaining if may_abstain else answering for answering, abstaining, _ in self.scored])


def best_span(starts: torch.Tensor, ends: torch.Tensor) -> tuple[float, int, int]:
    """Its score, first token and last token."""
    reachable = torch.nn.functional.pad(ends, (0, MAX_ANSWER_TOKENS - 1), value=-torch.inf)
    scores = starts[:, None] + reachable.unfold(0, MAX_ANSWER_TOKENS, 1)
    first, more = divmod(int(scores.argmax()), MAX_ANSWER_TOKENS)
    return float(scores[first, more]), first, min(first + more, len(starts) - 1)
