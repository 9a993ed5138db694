"""`--parallel pipeline`: each device runs some of the model's blocks. Lower packages reach pipelines only here."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.options import flag_name
from memfit.core.packages import packages_of
from memfit.core.partition import Mesh
from memfit.parallel.strategy import Strategy, Wrapper
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.pipeline.forecast import forecast_pipeline
    from memfit.pipeline.parts import StageWeights
    from memfit.pipeline.search import fastest_pipeline
    from memfit.pipeline.stages import Pipelined


class Pipeline(Strategy):
    splits_model = True
    forecast = staticmethod(forecast_pipeline)
    search = staticmethod(fastest_pipeline)

    def mesh(self) -> Mesh:
        recipe, replicas = self.recipe, self.recipe.replicas or 1
        length, left_over = divmod(recipe.devices, replicas)
        if left_over:
            raise InputError(f"--replicas {replicas} does not divide --devices {recipe.devices}.")
        if length < 2:
            raise InputError(f"A pipeline needs two devices or more. Give --devices {2 * replicas}.")
        if recipe.partition and recipe.partition.ranks != length:
            last = recipe.partition.ranks - 1
            raise InputError(f"The stages' last rank is {last}, and a pipeline of {length} devices has {length - 1}.")
        if recipe.staleness and recipe.schedule not in ("async", "sequential"):
            raise InputError("--staleness is for --schedule async. The other schedules have no stale weights.")
        if recipe.schedule == "interleaved" and recipe.partitioner:
            raise InputError("--schedule interleaved gives two stages to each device. Leave --partitioner out.")
        return Mesh(data=replicas, pipeline=length)

    def reconcile(self, job: Job) -> Job:
        for name in ("quantize", "eval_examples"):
            if getattr(job, name):
                raise InputError(
                    f"--parallel pipeline cannot take {flag_name(name)}. Leave it out, or use --parallel ddp."
                )
        if packages := packages_of(self.recipe):  # Stages are cut from a trace of the plain model.
            raise InputError(
                f"--parallel pipeline cannot take {packages[0].flag}. Leave it out, or use --parallel fsdp."
            )
        return dataclasses.replace(job, eval_generate=None, eval_beams=None)

    def settled(self, predicted: Forecast | None, note: Callable[[str], None]) -> Recipe:
        if predicted is None or (partition := predicted.recipe.partition) is None:
            raise InputError(
                "memfit splits a pipeline into stages by simulating it, and this job was not simulated. "
                "Use --parallel fsdp or ddp."
            )
        note(f"The stages end with {'; '.join(f'{each.parts[-1]} on rank {each.rank}' for each in partition.stages)}.")
        return dataclasses.replace(self.recipe, partition=partition)

    def holding(self, ranks: Any) -> StageWeights:
        assert self.recipe.partition is not None
        return StageWeights(ranks, self.recipe.partition)

    def wrap(self, model: Any, job: Job, device: Any, ranks: Any, move: Any) -> Wrapper:
        """The model stays whole until there is a partition, since simulating it whole is how one is found."""
        move = move or (lambda module: module.to(device))
        if self.recipe.partition:
            return Pipelined(model, self.recipe, device, ranks, move)
        move(model)
        return Wrapper()

    def step_class(self) -> Any:
        from memfit.pipeline.step import AsyncStep, PipelineStep

        return self.recipe.partition and (AsyncStep if self.recipe.staleness else PipelineStep)

    def warnings(self, job: Job, model: Any) -> Iterator[str]:
        if self.recipe.staleness:
            yield "--schedule async updates the weights with micro-batches in flight, which changes what is learned."
        if job.eval_generate:
            yield (
                "A pipeline does not generate, so its evaluation gives only the loss. "
                "`memfit evaluate` scores the text."
            )


STRATEGY = Pipeline
