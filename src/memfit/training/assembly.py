"""Set up a real run: find its weights, build the forecast's model with them, and size its job by its data."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging import ERROR, getLogger
from pathlib import Path

import torch
from transformers.initialization import no_init_weights
from transformers.utils import logging

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.hardware import stand_in
from memfit.core.job import Job, Padding, Recipe
from memfit.core.measurement import Hardware
from memfit.core.options import flag_name
from memfit.core.patches import answering, replacing
from memfit.core.run import Schedule
from memfit.data.preparing import Corpus, prepare
from memfit.models.pretrained import Start, load_weights
from memfit.models.sources import ModelSource, find_model
from memfit.parallel.ranks import ALONE, Ranks
from memfit.parallel.shards import keeping_only
from memfit.parallel.strategy import strategy_of
from memfit.tasks.base.resolve import ResolvedJob, resolve
from memfit.training.checkpoints.files import load_adapters
from memfit.training.logs import require_tensorboard
from memfit.training.workload import Workload

_WEIGHT_FILES = "*.safetensors", "pytorch_model*.bin"


@dataclass(frozen=True)
class Origin:
    """Where a run's config, tokenizer and weights come from."""

    source: ModelSource
    tokenizer_location: str | None
    has_weights: bool


def find_origin(name: str, source: ModelSource, wants_weights: bool) -> Origin:
    """A preset describes a hub model. With its weights comes its real config."""
    location = source.location or source.hub_id
    if not wants_weights or location is None:
        return Origin(source, location, has_weights=False)
    if source.location is None:
        found = source if source.hub_problem else find_model(location, source.revision)
        if found.hub_problem:
            raise InputError(f"{found.hub_problem} Its weights are needed, except by `memfit train --from-scratch`.")
        source = found.without_checkpointing() if source.leaves_checkpointing else found
    elif Path(location).is_dir() and not any(any(Path(location).glob(pattern)) for pattern in _WEIGHT_FILES):
        raise InputError(
            f"{name} has a config and no weights. Add --from-scratch to `memfit train` to start from random ones."
        )
    return Origin(source, location, has_weights=True)


def assemble(
    origin: Origin,
    job: Job,
    recipe: Recipe,
    hardware: Hardware,
    checkpoint: Path | None = None,
    on_start: Callable[[Start], None] = lambda _: None,
    ranks: Ranks = ALONE,
) -> Workload:
    """`on_start` sees the model on the host, before savers, adapters and quantization."""
    card = stand_in(hardware)
    resolved = resolve(origin.source, job, recipe, card.backend)
    whole_checkpoint = str(checkpoint) if checkpoint and not job.lora else None
    with keeping_only(strategy_of(recipe).holding(ranks), resolved.outline):
        if origin.has_weights or whole_checkpoint:
            start = load_model(resolved, whole_checkpoint)
        else:
            start = Start(resolved.build_model(), resolved.job, (), ())
    on_start(start)
    workload = Workload.build(resolved, card, start.model)
    is_adapted = workload.model is not workload.base_model
    if checkpoint and is_adapted:  # Before they are sharded.
        load_adapters(workload.model, checkpoint)
    workload = workload.loaded(torch.device(hardware.torch_name), ranks=ranks)
    if checkpoint and job.lora and not is_adapted:  # Only now has it any.
        load_adapters(workload.model, checkpoint)
    return workload


def load_model(resolved: ResolvedJob, checkpoint: str | None = None) -> Start:
    """With the source's own weights, or with those of a `checkpoint` of this very job.

    The model is built as the forecast builds it, and then copied into. Mapped weights would lie at other alignments
    than fresh ones, and that changes how matmuls round.
    """
    with no_init_weights():
        model = resolved.build_model()
    return load_weights(model, resolved.source, resolved.job, resolved.task.prepare_config, checkpoint)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """transformers' tables and bars for each load and save would bury the run's own. Downloads still show theirs."""
    from accelerate.utils import other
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
        # Each save would import an installed DeepSpeed, which takes seconds and logs to stdout.
        with replacing(other, is_deepspeed_available=answering(False)):
            yield
    finally:
        logging.set_verbosity(verbosity)
        kernels.setLevel(kernels_level)
        if had_bars:
            logging.enable_progress_bar()


def check_flags(job: Job, recipe: Recipe, data: Data, schedule: Schedule) -> None:
    """What `train` refuses before it reads any data or weights."""
    for name in ("lr", "weight_decay"):
        if name in job.optimizer_arg:
            raise InputError(f"--optimizer-arg: {name} has a flag of its own. Use {flag_name(name)}.")
    if data.packing and recipe.attention in ("flash", "flash-attn"):
        raise InputError(
            f"--attention {recipe.attention} takes no mask, which --packing needs to keep examples apart. Use sdpa."
        )
    if job.eval_examples:
        raise InputError("--eval-examples sizes the outputs that Trainer keeps. train keeps none. Leave it out.")
    if schedule.tensorboard:
        require_tensorboard()


def check_output_spares(output: Path, source: Path, what: str) -> None:
    """--overwrite would remove the very files that are being read."""
    files = [source, *source.iterdir()] if source.is_dir() else [source]  # They may be links.
    if source.exists() and any(
        file.resolve().is_relative_to(output.resolve()) and (file == source or file.is_file()) for file in files
    ):
        raise InputError(f"--output holds {what}. Give another folder.")


def worst_job(corpus: Corpus) -> Job:
    """The job whose batch is the worst that the data can make."""
    job = corpus.job
    extents = [examples.extent for examples in (corpus.training, corpus.evaluation) if examples is not None]
    padding: Padding = "padded" if any(extent.is_padded for extent in extents) else "none"
    job = dataclasses.replace(job, padding=padding)
    if job.extend_positions:  # The lengths then size a table of weights too.
        return job
    seq, target_seq = (max(getattr(extent, name) or 0 for extent in extents) or None for name in ("seq", "target_seq"))
    return dataclasses.replace(job, seq=seq, target_seq=target_seq)


def size_job(data: Data, job: Job, source: ModelSource) -> tuple[Job, tuple[str, ...]]:
    """For `estimate --data` and `measure --data`: the job, and what was learned from the data."""
    origin = find_origin(job.model, source, wants_weights=False)
    corpus = prepare(data, job, source, origin.tokenizer_location, lambda *_: None)
    worst = worst_job(corpus)
    lengths = " and ".join(f"{length:,}" for length in (worst.seq, worst.target_seq) if length)
    found = f"The batch is the worst that {data.data} can make" + (f": {lengths} tokens a row." if lengths else ".")
    return worst, (found, *corpus.notes)
