"""Build a job's model from its config, on the default device. No weights are read."""

import dataclasses
import re
from typing import Any

import torch

from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.job import Job, Recipe
from memfit.models.config import extend_positions, fill_lengths, make_config, weight_dtype
from memfit.models.sources import ModelSource, default_beams
from memfit.tasks.task import auto_class, choose_task


def build_model(source: ModelSource, job: Job, recipe: Recipe) -> tuple[Any, Job]:
    """The model, and the job with its task and lengths filled in."""
    config = make_config(source, job)
    job = dataclasses.replace(job, task=choose_task(config, job.task))
    if job.eval_generate and job.eval_beams is None:
        job = dataclasses.replace(job, eval_beams=default_beams(source))
    prepare_for_task(config, job)
    model = _instantiate(config, job, recipe)
    job = fill_lengths(job, config, model)
    if extend_positions(job, config, model):
        model = _instantiate(config, job, recipe)
    if (source.fields | job.set).get("tie_word_embeddings") is False:
        _untie_head(model)
    _keep_fragile_weights_in_fp32(model)
    return model.train(), job


def prepare_for_task(config: Any, job: Job) -> None:
    for part in (config, config.get_text_config()):
        if "use_cache" not in job.set:
            part.use_cache = False  # As Trainer sets it.
        if job.task == "sequence-classification" and getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = 0  # Decoders find each row's last token by it, and refuse a batch without it.
    config.architectures = config.architectures or []  # A model with two heads for a task cannot take None.
    if job.task == "question-answering":
        config.num_labels = 2  # A start and an end, whatever the head that was saved.


def _instantiate(config: Any, job: Job, recipe: Recipe) -> Any:
    assert job.task is not None
    options: dict[str, Any] = {"dtype": weight_dtype(job.precision)}
    if recipe.attention not in (None, "windowed", "dense"):  # Those two are savers, on the model's own default.
        options["attn_implementation"] = "eager" if recipe.attention == "eager" else "sdpa"
    try:
        model = auto_class(job.task).from_config(config, trust_remote_code=job.trust_remote_code, **options)
    except MemfitError:
        raise
    except Exception as error:
        if options.get("attn_implementation") == "sdpa" and "scaled_dot_product_attention" in str(error):
            raise InputError(f"{config.model_type} models have only eager attention. Leave --attention out.") from error
        raise InputError(f"transformers cannot build {job.model} from its config. {summarise(error)}") from error
    model.tie_weights()  # Skipping initialisation skips this too.
    return model


def _untie_head(model: Any) -> None:
    """T5 ties its head whatever the config says, and only loading a checkpoint such as Flan-T5's unties it."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _keep_fragile_weights_in_fp32(model: Any) -> None:
    """A model may name weights that overflow in 16 bits, as T5 does. Only `from_pretrained` heeds that."""
    patterns = [glob.replace("*", ".*") for glob in fp32_globs(model)]
    for name, tensor in model.state_dict(keep_vars=True).items() if patterns else ():
        if any(re.search(pattern, name) for pattern in patterns) and tensor.is_floating_point():
            tensor.data = tensor.data.float()


# JOINED: Every private name of transformers that building a model relies on.


def uses_sdpa(model: Any) -> bool:
    return model.config._attn_implementation == "sdpa"


def fp32_globs(model: Any) -> list[str]:
    """The weights that `from_pretrained` keeps in fp32, at the model's present dtype."""
    # The plain list is for fp16 alone, except in the first releases of transformers 5, which have no dtype plan.
    heeds_plain_list = model.dtype == torch.float16 or not hasattr(model, "_get_dtype_plan")
    plain = model._keep_in_fp32_modules if heeds_plain_list else None
    return [*(model._keep_in_fp32_modules_strict or ()), *(plain or ())]
