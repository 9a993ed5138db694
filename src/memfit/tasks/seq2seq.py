"""Write a target text from a source text, with an encoder and a decoder. The text that it generates is scored."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.models.auto import modeling_auto

from memfit.core.job import Job
from memfit.tasks.base.batches import PROMPT_INPUTS, Batch, ordinary_ids, text_example
from memfit.tasks.base.metrics import Evaluation, Scorer, rouge_scores, squad_scores
from memfit.tasks.base.task import Task


class Seq2Seq(Task):
    auto_class = modeling_auto.AutoModelForSeq2SeqLM
    model_classes = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    priority = 10  # BART has the other language-model heads too.
    data_format = "source-target"
    lengths: Mapping[str, str] = {"seq": "input_ids", "target_seq": "labels"}
    predicts_tokens = True
    generates = True
    peft_task_type = "SEQ_2_SEQ_LM"

    def class_names(self, config: Any) -> tuple[str, ...]:
        """transformers lists some audio decoders under this task too."""
        return super().class_names(config) if getattr(config, "is_encoder_decoder", False) else ()

    def worst_example(self, job: Job, config: Any) -> Batch:
        assert job.target_seq is not None
        source = {name: row for name, row in text_example(job, config).items() if name != "labels"}
        target = ordinary_ids(config.get_text_config(decoder=True), job.target_seq)
        return source | {"decoder_input_ids": target, "labels": target}

    def scorer(self, evaluation: Evaluation) -> Scorer | None:
        return GenerationScorer(evaluation) if evaluation.for_generation else None


TASK = Seq2Seq()


class GenerationScorer(Scorer):
    runs_model = True

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__()
        assert evaluation.for_generation is not None
        self._model, self._device, self._loss_of = evaluation.for_generation()
        self._job, self._examples, self._tokenizer = evaluation.job, evaluation.examples, evaluation.tokenizer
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
            reference = self._examples.reference(index)
            if "text" in reference:
                self._add_text(text, reference["text"])
            else:
                self._add_window(index, text.strip(), reference)

    def _add_text(self, text: str, reference: str) -> None:
        """Decoding does not always give a text back: it may be lower-cased, or spaced differently."""
        ids = self._tokenizer(text_target=reference, verbose=False)["input_ids"]
        writable = self._tokenizer.decode(ids, skip_special_tokens=True)
        forms = [reference] if self._tokenizer.unk_token_id in ids else [reference, writable]
        is_exact = text.split() in [form.split() for form in forms]
        self.scored.append(rouge_scores(text, reference) | {"exact_match": float(is_exact)})

    def _add_window(self, index: int, text: str, window: Mapping[str, Any]) -> None:
        """A window without the answer gives no text. If windows disagree, the answer with the lowest loss counts."""
        self._candidates += [(index, text)] if text else []
        if not window["is_last"]:
            return
        if len({text for _, text in self._candidates}) > 1:
            self._candidates.sort(key=self._loss_of_candidate)
        answer = self._candidates[0][1] if self._candidates else ""
        rouges = [rouge_scores(answer, reference) for reference in window["answers"] or [""]]
        best_rouges = {name: max(scores[name] for scores in rouges) for name in rouges[0]}
        self.scored.append(best_rouges | squad_scores(answer, window["answers"]))
        self._candidates = []

    def _loss_of_candidate(self, candidate: tuple[int, str]) -> float:
        index, text = candidate
        ids = self._tokenizer(text_target=text, verbose=False)["input_ids"][: self._job.target_seq]
        return (
            self._loss_of(self._examples.batch([index], seed=0) | self._examples.targets([ids])) if ids else torch.inf
        )
