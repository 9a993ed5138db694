"""Fill a job's model from a checkpoint, growing the weights that the job has made larger."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from transformers.initialization import no_init_weights

from memfit.core.errors import InputError, summarise
from memfit.core.job import Job, Recipe
from memfit.models.build import build_model, prepare_for_task
from memfit.models.config import make_config
from memfit.models.growing import grown
from memfit.models.sources import ModelSource

_GROWN_OR_UNTIED = "vocab_size", "pad_token_id", "tie_word_embeddings", "n_positions", "position_embeddings"


@dataclass(frozen=True)
class Start:
    model: Any
    job: Job
    new_weights: tuple[str, ...]
    """Those that the checkpoint lacks, or has for other labels. They start at random."""
    grown_weights: tuple[str, ...]


def load_model(source: ModelSource, job: Job, recipe: Recipe, checkpoint: str | None = None) -> Start:
    """From the source's own weights, or from a `checkpoint` of this very job.

    The model is built as the forecast builds it, and then copied into. Mapped weights would lie at other alignments
    than fresh ones, and that changes how matrix products round.
    """
    with no_init_weights():
        model, job = build_model(source, job, recipe)
    config = model.config if checkpoint else _stored_config(source, job)
    place = (checkpoint, None) if checkpoint else (source.location, source.commit)
    stored, report = _read(type(model), *place, config, model.dtype)
    mismatched = sorted(entry[0] if isinstance(entry, tuple) else entry for entry in report["mismatched_keys"])
    for name in (name for name in mismatched if name.startswith(f"{model.base_model_prefix}.")):
        raise InputError(
            f"The job changes the shape of {name}, so the weights of {job.model} no longer fit it. "
            "Leave that --set out, or train with --from-scratch."
        )
    grown_weights = _copy_weights(stored, model)
    if model.can_generate():
        model.generation_config = stored.generation_config
    return Start(model, job, (*sorted(report["missing_keys"]), *mismatched), grown_weights)


def _stored_config(source: ModelSource, job: Job) -> Any:
    kept = {name: value for name, value in job.set.items() if not name.endswith(_GROWN_OR_UNTIED)}
    config = make_config(source, dataclasses.replace(job, set=kept, image_size=None))
    prepare_for_task(config, job)
    return config


def _read(
    model_class: Any, location: str | None, commit: str | None, config: Any, dtype: torch.dtype
) -> tuple[Any, dict[str, Any]]:
    try:
        return model_class.from_pretrained(
            location,
            revision=commit,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except Exception as error:
        advice = "`memfit train --from-scratch` starts without them."
        raise InputError(f"The weights of {location} cannot be loaded. {summarise(error)} {advice}") from error


@torch.no_grad()
def _copy_weights(stored: Any, model: Any) -> tuple[str, ...]:
    sources = dict(stored.named_parameters(remove_duplicate=False)) | dict(stored.named_buffers(remove_duplicate=False))
    grown_weights, names = [], Counter(sources.values())
    for name, target in (*model.named_parameters(), *model.named_buffers()):
        source = sources.get(name)
        if source is not None and source.shape == target.shape:
            target.copy_(source)
            if names[source] == 1:  # A converted weight takes RAM, and the model should not be there twice.
                source.data = source.new_empty(0)
        elif source is not None and isinstance(target, torch.nn.Parameter):
            target.copy_(grown(name, source, target.shape, model.get_submodule(name.rpartition(".")[0])))
            grown_weights.append(name)
        elif isinstance(target, torch.nn.Parameter):
            raise InputError(f"The checkpoint has nothing for {name}. Leave --set out, or train with --from-scratch.")
    return tuple(grown_weights)
