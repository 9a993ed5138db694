"""What a forecast takes for granted about the job and the device."""

from collections.abc import Iterator
from typing import Any

from memfit.core.job import Job
from memfit.core.options import flag_name
from memfit.models.batches import question_tokens
from memfit.models.lengths import has_global_attention
from memfit.models.sources import ModelSource
from memfit.profiling.communication import links_assumption
from memfit.profiling.premises import device_assumptions, software_assumption
from memfit.profiling.workload import Workload


def job_assumptions(source: ModelSource, asked: Job, workload: Workload) -> Iterator[str]:
    job, device, config = workload.job, workload.card, workload.base_model.config
    yield software_assumption()
    for name in ("seq", "target_seq"):
        if getattr(asked, name) is None and getattr(job, name) is not None:
            yield f"No {flag_name(name)} was given, so it is taken as {getattr(job, name):,} tokens."
    if has_global_attention(config) and job.global_tokens is None:
        yield f"No --global-tokens was given, so {_default_global_attention(workload)}"
    if job.eval_generate:
        yield "No generated sequence ends early."
    if job.eval_generate and asked.eval_beams is None:
        yield f"No --eval-beams was given, so it is {job.eval_beams}."
    if job.lora_targets == ("all-linear",) and not asked.lora_targets:
        yield f"peft has no default targets for {config.model_type}, so every linear layer is adapted."
    if defaulted := ", ".join(_defaulted_sizes(source, job, config)):
        yield f"The config leaves these sizes to transformers' defaults: {defaulted}."
    if job.seq is not None and any(getattr(config, tower, None) for tower in ("vision_config", "audio_config")):
        yield "The batch holds only text, so the model's image and audio parts count only as weights."
    if workload.recipe.offload and device.backend != "cpu":
        yield "Offloaded tensors are pinned, and PyTorch rounds each pinned buffer up to a power of two."
    if workload.drops_layers:
        yield "LayerDrop skips no layer, as in the step that needs the most."
    yield from _layout_assumptions(workload)
    yield from device_assumptions(device)


def _layout_assumptions(workload: Workload) -> Iterator[str]:
    recipe = workload.recipe
    if recipe.devices > 1:
        yield links_assumption(workload.card, recipe)
        each = "pipeline" if recipe.parallel == "pipeline" else "rank"
        batches = f"Every {each} gets a batch of this size, and " * (recipe.copies > 1)
        yield f"{batches}{workload.card.local_ranks(recipe)} ranks share a machine's RAM."
    if recipe.parallel == "pipeline":
        yield "Messages between stages go through buffers of the host's, which are not counted."
    if recipe.parallel == "fsdp":
        mixed = ", gathered in 16 bits, with gradients summed in 32" * workload.job.precision.startswith("amp")
        yield f"FSDP2 has a unit for each block and one for the rest{mixed}."


def _defaulted_sizes(source: ModelSource, job: Job, config: Any) -> Iterator[str]:
    given = {config.attribute_map.get(name, name) for name in source.fields | job.set}
    if "encoder_layers" in given:
        given.add("num_hidden_layers")
    for size in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"):
        name = config.attribute_map.get(size, size)
        if name in vars(config) and name not in given:
            yield f"{name}={getattr(config, name)}"


def _default_global_attention(workload: Workload) -> str:
    job = workload.job
    if workload.base_model.config.is_encoder_decoder:
        return "no token is global, as when LED gets no global mask. Summarisers usually want --global-tokens 1."
    if job.task == "sequence-classification":
        return "the first token is global, as the model arranges by itself."
    if job.task == "question-answering":
        return f"the question is global, and is taken as {question_tokens(job.seq or 0)} tokens long."
    return "no token is global, as when the model gets no global mask."
