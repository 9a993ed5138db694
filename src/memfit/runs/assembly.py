"""Build the model that a run trains: the forecast's, with real weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import ERROR, getLogger
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from memfit.core.job import Job, Recipe
from memfit.core.measurement import Hardware
from memfit.models.build import build_model
from memfit.models.pretrained import Start, load_model
from memfit.models.sources import ModelSource
from memfit.parallel.holding import Holding
from memfit.parallel.pipeline.post import RankPost
from memfit.parallel.trimming import keeping_only
from memfit.profiling.hardware import stand_in
from memfit.profiling.workload import Workload
from memfit.runs.origin import Origin
from memfit.training.checkpoints.weights import load_adapters


def assemble(
    origin: Origin,
    job: Job,
    recipe: Recipe,
    hardware: Hardware,
    checkpoint: Path | None = None,
    on_start: Callable[[Start], None] = lambda _: None,
    holding: Holding | None = None,
) -> Workload:
    """`on_start` sees the model on the host, before savers, adapters and quantization."""
    whole_checkpoint = str(checkpoint) if checkpoint and not job.lora else None

    def make_model(source: ModelSource, job: Job, recipe: Recipe) -> tuple[Any, Job]:
        with keeping_only(holding):
            if origin.has_weights or whole_checkpoint:
                start = load_model(source, job, recipe, whole_checkpoint)
            else:
                start = Start(*build_model(source, job, recipe), (), ())
        on_start(start)
        return start.model, start.job

    workload = Workload.build(origin.source, job, recipe, stand_in(hardware), make_model)
    if checkpoint and job.lora and not job.quantize:  # Before they are sharded.
        load_adapters(workload.model, checkpoint)
    post = RankPost(holding.ranks) if holding and recipe.partition else None
    workload = workload.loaded(torch.device(hardware.torch_name), post=post)
    if checkpoint and job.quantize:  # Only now has it any.
        load_adapters(workload.model, checkpoint)
    return workload


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """transformers' tables and bars for each load and save would bury the run's own. Downloads still show theirs."""
    from huggingface_hub.utils import enable_progress_bars  # type: ignore[attr-defined]

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    # peft imports bitsandbytes, which warns about a kernel for inference in 4 bits, even in a job that has none.
    kernels = getLogger("bitsandbytes.backends.cpu.ops")
    kernels_level = kernels.level
    kernels.setLevel(ERROR)
    if had_bars:
        logging.disable_progress_bar()
        enable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        kernels.setLevel(kernels_level)
        if had_bars:
            logging.enable_progress_bar()
