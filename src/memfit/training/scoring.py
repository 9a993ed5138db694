"""Run a model over a corpus's evaluation examples."""

import functools
import itertools
import json
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from memfit.core.errors import InputError
from memfit.core.job import TOKEN_TASKS, Recipe
from memfit.core.units import ceil_div
from memfit.data.blocks import Blocks
from memfit.data.corpus import Corpus, Examples, Progress
from memfit.data.rows import Rows
from memfit.parallel.ranks import ALONE, Ranks
from memfit.parallel.strategy import Strategy
from memfit.tasks.answers import GenerationScorer, SpanScorer
from memfit.tasks.base.batches import Batch, to_device
from memfit.tasks.batches import count_targets
from memfit.tasks.metrics import ClassScorer, RegressionScorer
from memfit.training.devices import engine_for
from memfit.training.engine import Engine
from memfit.training.step import forward_context, model_inputs

_SEED = 0  # Every evaluation hides the same tokens, so scores compare across steps and runs.
_MAX_EXPONENT = 700  # exp overflows soon after.


class Scorer(Protocol):
    scored: list[Any]
    """An entry for each example, from which `metrics` follow."""

    def add(self, indices: Sequence[int], batch: Batch, output: Any) -> None: ...

    def metrics(self) -> dict[str, float]: ...


def evaluate(
    model: Any,
    corpus: Corpus,
    recipe: Recipe,
    device: torch.device,
    progress: Progress,
    strategy: Strategy | None = None,
    ranks: Ranks = ALONE,
) -> dict[str, float]:
    """The mean loss over all scored tokens or examples, and the task's metrics. Each example counts once."""
    examples, job, strategy = corpus.evaluation, corpus.job, strategy or Strategy()
    if examples is None:
        raise InputError("There is no data to evaluate on. Give --eval-data or --eval-share.")
    engine, size = engine_for(device), min(job.eval_batch or recipe.batch, len(examples))
    scorer = _scorer(model, corpus, recipe, engine)
    wants_logits = job.task not in TOKEN_TASKS
    if strategy.is_sharded and isinstance(scorer, GenerationScorer):
        ranks = ALONE  # Shards must make the same calls in the same order, so all generate for every example.

    def score(indices: range, scorer: Scorer | None) -> tuple[float, int]:
        """The summed loss, and the number of its targets."""
        host_batch = examples.batch(indices, _SEED)
        batch, weight = engine.send(model, host_batch, size, examples.extent), count_targets(host_batch, job.task)
        with forward_context(job, recipe, device):
            inputs = model_inputs(batch, job, recipe)
            output = strategy.predict(lambda: engine.predict(model, inputs, len(indices), wants_logits))
            if output is None:
                return 0.0, 0
            loss = float(output.loss)
            if not wants_logits:
                output = None  # Logits are never read, so the chunked loss never makes them.
            if scorer:
                scorer.add(indices, host_batch, output)
        return loss * weight, weight

    stretches = _stretches(examples, ranks.size // strategy.ranks_per_copy)
    total_loss, total_weight = 0.0, 0.0
    with _undisturbed(model, engine), torch.no_grad():
        for first in range(0, max(map(len, stretches)), size):
            if indices := stretches[ranks.rank // strategy.ranks_per_copy][first : first + size]:
                loss, weight = strategy.evaluate(functools.partial(score, indices, scorer))
                total_loss, total_weight = total_loss + loss, total_weight + weight
            elif strategy.is_sharded:  # The others need this rank's shards.
                strategy.evaluate(functools.partial(score, range(1), None))
            progress("Evaluating", sum(min(len(each), first + size) for each in stretches), len(examples))
    total_loss, total_weight = ranks.sum([total_loss, total_weight])
    loss = total_loss / total_weight
    if scorer:
        scorer.scored = [each for scored in ranks.gather(scorer.scored) for each in scored]
        return {"loss": loss} | scorer.metrics()
    is_bytes = isinstance(examples, Blocks) and examples.is_bytes
    bits = {"bits_per_byte": loss / math.log(2)} if is_bytes else {}
    return {"loss": loss, "perplexity": math.exp(min(loss, _MAX_EXPONENT))} | bits


def _stretches(examples: Examples, count: int) -> list[range]:
    """One for each rank, of about equal length. The windows of a question stay together."""
    ends = [ceil_div(len(examples) * rank, count) for rank in range(count + 1)]
    if isinstance(examples, Rows) and "scoring" in examples.store:
        for rank in range(1, count):
            while not json.loads(examples.store.text("scoring", ends[rank] - 1))["is_last"]:
                ends[rank] += 1
    return [range(start, end) for start, end in itertools.pairwise(ends)]


def _scorer(model: Any, corpus: Corpus, recipe: Recipe, engine: Engine) -> Scorer | None:
    examples, job = corpus.evaluation, corpus.job
    if job.task in ("sequence-classification", "image-classification"):
        return RegressionScorer() if model.config.num_labels == 1 else ClassScorer(model.config.num_labels)
    if job.task not in ("question-answering", "seq2seq"):
        return None
    assert isinstance(examples, Rows)
    if job.task == "question-answering":
        return SpanScorer(examples)
    if recipe.parallel == "pipeline":  # `generate` does not go through the stages.
        return None
    model, device = engine.for_generation(model)

    def loss_of(batch: Batch) -> float:
        return float(model(**model_inputs(to_device(batch, device), job, recipe)).loss)

    return GenerationScorer(model, device, examples, corpus.preprocessor, job, loss_of)


@contextmanager
def _undisturbed(model: torch.nn.Module, engine: Engine) -> Iterator[None]:
    """Some models draw random numbers even to evaluate, and training must not depend on when it is scored."""
    modes = {module: module.training for module in model.modules()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    model.eval()
    try:
        with engine.own_randomness():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, is_training in modes.items():
            module.training = is_training
