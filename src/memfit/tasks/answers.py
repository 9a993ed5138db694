"""Score answers: the best span of each context, or the text that a seq2seq model generates."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memfit.core.job import Job
from memfit.data.rows import Rows
from memfit.tasks.base.batches import PROMPT_INPUTS, Batch
from memfit.tasks.metrics import rouge_scores, squad_scores

MAX_ANSWER_TOKENS = 30  # As in transformers' SQuAD example.


Scores = dict[str, float]


def _means(scored: Sequence[Scores]) -> Scores:
    return {name: sum(scores[name] for scores in scored) / len(scored) for name in (scored[0] if scored else ())}


class SpanScorer:
    """The windows of a question come in order. It may go unanswered only if the data has questions with no answer."""

    def __init__(self, rows: Rows) -> None:
        self._store = rows.store
        self._spans: list[tuple[float, str]] = []
        self._abstentions: list[float] = []
        self.scored: list[tuple[Scores, Scores, bool]] = []
        """For each question: its scores if it must be answered and if it need not, and whether it has no answer."""

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        logits = zip(output.start_logits.cpu().float(), output.end_logits.cpu().float(), strict=True)
        for index, (starts, ends) in zip(indices, logits, strict=True):
            window = json.loads(self._store.text("scoring", index))
            offsets = self._store.get("offsets", index).reshape(-1, 2)
            context = slice(window["context_start"], window["context_start"] + len(offsets))
            score, first, last = best_span(starts[context], ends[context])
            self._spans.append((score, window["context"][offsets[first, 0] : offsets[last, 1]]))
            self._abstentions.append(float(starts[window["nowhere"]] + ends[window["nowhere"]]))
            if window["is_last"]:
                score, text = max(self._spans, key=lambda span: span[0])
                cautious, answers = "" if min(self._abstentions) > score else text, window["answers"]
                self.scored.append((squad_scores(text, answers), squad_scores(cautious, answers), not answers))
                self._spans, self._abstentions = [], []

    def metrics(self) -> dict[str, float]:
        may_abstain = any(is_unanswerable for *_, is_unanswerable in self.scored)
        return _means([abstaining if may_abstain else answering for answering, abstaining, _ in self.scored])


def best_span(starts: torch.Tensor, ends: torch.Tensor) -> tuple[float, int, int]:
    """Its score, first token and last token."""
    reachable = torch.nn.functional.pad(ends, (0, MAX_ANSWER_TOKENS - 1), value=-torch.inf)
    scores = starts[:, None] + reachable.unfold(0, MAX_ANSWER_TOKENS, 1)
    first, more = divmod(int(scores.argmax()), MAX_ANSWER_TOKENS)
    return float(scores[first, more]), first, min(first + more, len(starts) - 1)


class GenerationScorer:
    def __init__(
        self, model: Any, device: torch.device, rows: Rows, tokenizer: Any, job: Job, loss_of: Callable[[Batch], float]
    ) -> None:
        self._device = device
        self._model, self._rows, self._tokenizer, self._job, self._loss_of = model, rows, tokenizer, job, loss_of
        self.scored: list[Scores] = []
        self._candidates: list[tuple[int, str]] = []

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None:
        generated = self._model.generate(
            **{name: tensor.to(self._device) for name, tensor in batch.items() if name in PROMPT_INPUTS},
            max_new_tokens=self._job.eval_generate or self._job.target_seq,
            num_beams=self._job.eval_beams or 1,
            num_return_sequences=1,
            do_sample=False,
            use_cache=True,
            return_dict_in_generate=False,
        )
        texts = self._tokenizer.batch_decode(generated.tolist(), skip_special_tokens=True)
        for index, text in zip(indices, texts, strict=True):
            if "reference" in self._rows.store:
                self._add_text(text, self._rows.store.text("reference", index))
            else:
                self._add_window(index, text.strip())

    def metrics(self) -> dict[str, float]:
        return _means(self.scored)

    def _add_text(self, text: str, reference: str) -> None:
        """Decoding does not always give a text back: it may be lower-cased, or spaced differently."""
        ids = self._tokenizer(text_target=reference, verbose=False)["input_ids"]
        writable = self._tokenizer.decode(ids, skip_special_tokens=True)
        forms = [reference] if self._tokenizer.unk_token_id in ids else [reference, writable]
        is_exact = text.split() in [form.split() for form in forms]
        self.scored.append(rouge_scores(text, reference) | {"exact_match": float(is_exact)})

    def _add_window(self, index: int, text: str) -> None:
        """A window without the answer gives nothing. Of several answers, the one that the model is surest of counts."""
        window = json.loads(self._rows.store.text("scoring", index))
        self._candidates += [(index, text)] if text else []
        if not window["is_last"]:
            return
        if len({text for _, text in self._candidates}) > 1:
            self._candidates.sort(key=self._doubt)
        answer = self._candidates[0][1] if self._candidates else ""
        rouges = [rouge_scores(answer, reference) for reference in window["answers"] or [""]]
        best_rouges = {name: max(scores[name] for scores in rouges) for name in rouges[0]}
        self.scored.append(best_rouges | squad_scores(answer, window["answers"]))
        self._candidates = []

    def _doubt(self, candidate: tuple[int, str]) -> float:
        index, text = candidate
        ids = self._tokenizer(text_target=text, verbose=False)["input_ids"][: self._job.target_seq]
        return self._loss_of(self._rows.batch([index], seed=0) | self._rows.targets([ids])) if ids else torch.inf
