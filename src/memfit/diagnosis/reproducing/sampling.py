"""The search's work in the simulator's process."""

import dataclasses
from typing import Any

import torch

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.trace import Trace
from memfit.diagnosis.reproducing.setups import ModelFacts
from memfit.estimation.estimator import Role, simulate_job, simulating
from memfit.models.lora import add_adapters
from memfit.models.positions import has_global_attention, longest_seq
from memfit.models.sources import ModelSource
from memfit.tasks.base.resolve import resolve
from memfit.training.workload import MIN_STEPS

_MICRO_BATCHES = 2  # The second runs beside the first's gradients.


def describe(source: ModelSource, job: Job, trainable_parameters: int | None) -> ModelFacts:
    resolved = resolve(source, job)
    model = resolved.outline
    window = job.window or (model.config.attention_window if has_global_attention(model.config) else 0)
    is_partial = trainable_parameters is not None and 2 * trainable_parameters < model.num_parameters()
    return ModelFacts(
        job=resolved.job,
        longest_seq=longest_seq(resolved.job, model),
        window=window if isinstance(window, int) else max(window),
        is_eager=resolved.attention == "eager",
        adapters=_adapters(source, job, trainable_parameters or 0) if is_partial and not job.lora else {},
        is_partly_trained=is_partial,
    )


def sample_trace(source: ModelSource, job: Job, recipe: Recipe, device: Device, rank: int) -> Trace:
    with simulating(source, job, recipe, device.in_layout(recipe), role=Role(rank)) as run:
        for _ in range(MIN_STEPS):
            run.train(_MICRO_BATCHES)
        return dataclasses.replace(run.recorder.trace(), sections=())


def full_trace(source: ModelSource, job: Job, recipe: Recipe, device: Device, rank: int) -> Trace:
    return dataclasses.replace(simulate_job(source, job, recipe, device, role=Role(rank)).trace, sections=())


def _adapters(source: ModelSource, job: Job, trainable_parameters: int) -> dict[str, Any]:
    """The rank and targets that train just so many parameters. The count is linear in the rank."""

    def count(rank: int, targets: tuple[str, ...]) -> int:
        resolved = resolve(source, dataclasses.replace(job, lora=rank, lora_targets=targets))
        with torch.device("meta"):
            model = add_adapters(resolved.outline, resolved.lora)
        return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)

    found: list[dict[str, Any]] = []
    for targets in ((), ("all-linear",), ("q_proj", "k_proj", "v_proj", "o_proj")):
        try:
            first, second = count(1, targets), count(2, targets)
        except InputError:  # The model has no such modules.
            continue
        more, rest = divmod(trainable_parameters - first, second - first)
        if more >= 0 and not rest:
            found.append({"lora": 1 + more, "lora_targets": targets})
    # People choose powers of two. Of equals, the one with more targets needs more, which is the safer.
    return min(found, key=lambda each: (each["lora"].bit_count(), each["lora"]), default={})
