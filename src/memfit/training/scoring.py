"""Run a model over a corpus's evaluation examples."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from memfit.core.errors import InputError
from memfit.core.job import Recipe
from memfit.core.units import ceil_div
from memfit.data.batches import Examples
from memfit.data.preparing import Corpus
from memfit.data.records import Progress
from memfit.parallel.ranks import ALONE, Ranks
from memfit.parallel.strategy import Wrapper
from memfit.tasks.base.batches import Batch, to_device
from memfit.tasks.base.metrics import Evaluation, Scorer, Scores
from memfit.tasks.base.task import task_of
from memfit.training.devices import engine_for
from memfit.training.engine import Engine
from memfit.training.step import forward_context, model_inputs

_SEED = 0  # Every evaluation hides the same tokens, so scores compare across steps and runs.
_MAX_EXPONENT = 700  # exp overflows soon after.


def evaluate(
    model: Any,
    corpus: Corpus,
    recipe: Recipe,
    device: torch.device,
    progress: Progress,
    wrapper: Wrapper | None = None,
    ranks: Ranks = ALONE,
) -> Scores:
    """The mean loss over all scored tokens or examples, and the task's metrics. Each example counts once."""
    examples, job, wrapper = corpus.evaluation, corpus.job, wrapper or Wrapper()
    if examples is None:
        raise InputError("There is no data to evaluate on. Give --eval-data or --eval-share.")
    task, engine, size = task_of(job), engine_for(device), min(job.eval_batch or recipe.batch, len(examples))
    forward = functools.partial(task.forward, model)

    def for_generation() -> tuple[Any, torch.device, Callable[[Batch], float]]:
        generator, where = engine.for_generation(model)

        def loss_of(batch: Batch) -> float:
            return float(task.forward(generator, **model_inputs(to_device(batch, where), job, recipe)).loss)

        return generator, where, loss_of

    can_generate = recipe.mesh.pipeline == 1  # `generate` does not go through the stages.
    evaluation = Evaluation(job, model.config, examples, corpus.preprocessor, for_generation if can_generate else None)
    scorer = task.scorer(evaluation)
    if wrapper.is_sharded and scorer and scorer.runs_model:
        ranks = ALONE  # Shards must make the same calls in the same order, so all generate for every example.

    def score(indices: range, scorer: Scorer | None) -> tuple[float, int]:
        """The summed loss, and the number of its targets."""
        host_batch = examples.batch(indices, _SEED)
        batch, weight = engine.send(model, host_batch, size, examples.extent), task.count_targets(host_batch)
        with forward_context(job, recipe, device):
            inputs = model_inputs(batch, job, recipe)
            output = wrapper.predict(lambda: engine.predict(forward, inputs, len(indices), not task.predicts_tokens))
            if output is None:
                return 0.0, 0
            loss = float(output.loss)
            if task.predicts_tokens:
                output = None  # Logits are never read, so the chunked loss never makes them.
            if scorer:
                scorer.add(indices, host_batch, output)
        return loss * weight, weight

    shares = _shares(examples, ceil_div(ranks.size, wrapper.ranks_per_copy))
    total_loss, total_weight = 0.0, 0.0
    with _undisturbed(model, engine), torch.no_grad():
        for first in range(0, max(map(len, shares)), size):
            if indices := shares[ranks.rank // wrapper.ranks_per_copy][first : first + size]:
                loss, weight = wrapper.evaluate(functools.partial(score, indices, scorer))
                total_loss, total_weight = total_loss + loss, total_weight + weight
            elif wrapper.is_sharded:  # The others need this rank's shards.
                wrapper.evaluate(functools.partial(score, range(1), None))
            progress("Evaluating", sum(min(len(each), first + size) for each in shares), len(examples))
    total_loss, total_weight = ranks.sum([total_loss, total_weight])
    metrics = {"loss": total_loss / total_weight}
    if scorer:
        scorer.scored = [each for scored in ranks.gather(scorer.scored)[:: wrapper.ranks_per_result] for each in scored]
        metrics |= scorer.metrics()
    elif task.predicts_tokens:
        metrics["perplexity"] = math.exp(min(metrics["loss"], _MAX_EXPONENT))
    return metrics | ({"bits_per_byte": metrics["loss"] / math.log(2)} if examples.is_bytes else {})


def _shares(examples: Examples, count: int) -> list[range]:
    """One for each copy of the model, of about equal length. The windows of a question stay together."""
    ends = [ceil_div(len(examples) * rank, count) for rank in range(count + 1)]
    for rank in range(1, count):
        while not examples.reference(ends[rank] - 1).get("is_last", True):
            ends[rank] += 1
    return [range(start, end) for start, end in itertools.pairwise(ends)]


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
