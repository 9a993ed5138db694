"""What a forecast says about a job given by flags, besides its figures.

Findings bear on the verdict. Warnings say that the job is unwise. Assumptions say what was taken for granted.
"""

import inspect
import re
import tomllib
from collections.abc import Collection, Iterator
from importlib import resources
from typing import Any

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.forecast import Finding, Forecast
from memfit.core.job import Job
from memfit.core.options import flag_name
from memfit.core.trace import Trace
from memfit.core.units import format_bytes
from memfit.estimation.forecast import shortfall, with_findings
from memfit.estimation.timing import links_assumption
from memfit.estimation.workers import packages_of_model
from memfit.models.positions import has_global_attention
from memfit.models.sources import ModelSource
from memfit.parallel.strategy import strategy_of
from memfit.savers.attention_kernel import has_grouped_heads
from memfit.simulator.cuda_shim import has_shim
from memfit.training.workload import Workload

_ASKS_FOR_CUDA = re.compile(r"""\.is_cuda\b|\.type\s*(==|!=|in)\s*\(?["']cuda|is_autocast_enabled\(\)""")
_OTHER_INPUTS = re.compile("vision|visual|image|video|audio|speech")
_WIDEST_FLASH_HEAD = 192  # That every card with the flash kernel can train.
_OWN_SCRIPT = "memfit estimate --device D -- python train.py"


def job_findings(workload: Workload, trace: Trace) -> Iterator[Finding]:
    asked, job, model = workload.resolved.asked, workload.job, workload.base_model
    config, built = model.config, type(model).__name__
    saved = built if built in config.architectures else next(iter(config.architectures), built)
    is_multimodal = any(_OTHER_INPUTS.search(name) and getattr(config, name, None) for name in config.sub_configs)
    # No head is wider than the vocabulary, but multiple choice multiplies the batch.
    may_need_more = "MultipleChoice" in saved or ("For" in saved and not workload.resolved.task.predicts_tokens)
    if is_multimodal and asked.task is None and (job.seq is not None or saved != built):
        kind = "images" if job.seq is None else "text"
        text = (
            f"The model takes more than {kind}, and the simulated batch holds nothing else. If yours does not either, "
            f"give --task {job.task}. Otherwise simulate your own script: {_OWN_SCRIPT}"
        )
        yield Finding("multimodal-inputs", text, "no-verdict")
    elif asked.task is None and saved != built and not hasattr(config, "auto_map"):
        text = (
            f"The checkpoint is a {saved}, which is none of memfit's tasks, so it is sized as a {built}. "
            f"Give --task to choose the head that you train, or simulate your own script: {_OWN_SCRIPT}"
        )
        yield Finding("stand-in-head", text, "no-verdict" if may_need_more else "none")
    if unverified := unverified_architectures().get(config.model_type):
        text = f"memfit's accuracy is not confirmed for this architecture: {unverified}. `memfit measure` can check it."
        yield Finding("unchecked-architecture", text, "wider-margin")
    if workload.card.backend != "cpu" and not has_shim() and _branches_on_cuda(model):
        text = "The model's code has branches for CUDA tensors, and the simulation takes the other ones."
        yield Finding("cuda-branches", text, "wider-margin")
    if (growth_bytes := trace.kept_and_rise_bytes(trace.steps[-1])[0]) > 0:
        text = (
            f"Memory still grew by {format_bytes(growth_bytes)} in the last step simulated. "
            f"memfit follows a script for more steps: {_OWN_SCRIPT}"
        )
        yield Finding("still-growing", text, "no-verdict")


def job_warnings(workload: Workload, kernels: Collection[str]) -> Iterator[str]:
    source, asked = workload.resolved.source, workload.resolved.asked
    job, recipe, device = workload.job, workload.recipe, workload.card
    if source.warning:
        yield source.warning
    if "auto_map" in source.fields and not asked.trust_remote_code:
        built = type(workload.base_model).__name__
        yield f"The model has code of its own, and memfit uses {built} instead. --trust-remote-code runs its own."
    if device.emulates_bf16 and job.precision.endswith("bf16"):
        yield (
            f"{device.name} only emulates bf16: it is slow, and no fused attention kernel takes it. "
            "--precision amp-fp16 suits this GPU."
        )
    elif "math" in kernels and device.backend != "cpu":
        yield (
            "No fused attention kernel takes these inputs, so PyTorch falls back to one whose memory grows with the "
            "square of the sequence length. --attention efficient avoids that, or says why it cannot."
        )
    settings = AllocatorSettings.parse(recipe.alloc_conf)
    can_collect = settings.per_process_memory_fraction < 1 and not settings.expandable_segments
    if recipe.alloc_conf and device.backend == "cpu":
        yield "--alloc-conf has no effect on the CPU, which has no caching allocator."
    elif settings.garbage_collection_threshold and not can_collect:
        yield "PyTorch ignores garbage_collection_threshold without a memory fraction, and with expandable segments."
    if job.dense_attention or any(step > 1 for step in job.dilation):
        flag = "--attention dense" if job.dense_attention else "--dilation"
        yield f"{flag} changes which tokens attend to which, so the results differ from the plain model's."
    if recipe.offload and device.backend == "cpu":
        yield "--offload moves nothing on the CPU, whose memory is the host's."
    if recipe.lean_dropout and device.backend != "cpu":
        yield "--lean-dropout changes nothing on a GPU, whose fused dropout already keeps at most a byte per element."
    if recipe.parallel and recipe.devices == 1 and {"optimizer", "parameters"}.isdisjoint(recipe.offload):
        yield f"--parallel {recipe.parallel} saves nothing on one device. --devices says how many there are."
    yield from strategy_of(recipe).warnings(asked, workload.base_model)


def mask_may_help(workload: Workload, kernels: Collection[str]) -> bool:
    """With no mask, transformers leaves heads grouped. Where flash cannot run, that may leave only the math kernel."""
    job, device = workload.job, workload.card
    is_wide = any(
        (getattr(module, "head_dim", 0) or 0) > _WIDEST_FLASH_HEAD for module in workload.base_model.modules()
    )
    lacks_flash = job.precision == "fp32" or device.capability < (8, 0) or job.quantize is not None or is_wide
    is_fused = workload.recipe.attention == "sdpa" and "math" not in kernels and device.backend != "cpu"
    return job.padding == "padded" and lacks_flash and is_fused and has_grouped_heads(workload.base_model)


def worse_padding(padded: Forecast, unpadded: Forecast) -> Forecast:
    if shortfall(unpadded) <= shortfall(padded):
        return padded
    text = (
        "These figures are for a batch with no padding. With a padding token in every batch (--padding padded) it "
        f"needs {format_bytes(padded.peak_device_bytes)}."
    )
    if "math" in unpadded.attention_kernels:
        text += " Without a mask, grouped heads take PyTorch's unfused math kernel, unless --attention is efficient."
    return with_findings(unpadded, [Finding("unpadded-batch", text)])


def unpadded_warnings(padded: Forecast, unpadded: Forecast) -> Iterator[str]:
    matters = padded.batch == 1 or unpadded.verdict != padded.verdict
    if matters and "math" in unpadded.attention_kernels and unpadded.peak_device_bytes > padded.peak_device_bytes:
        consequence = {"fits": "still fits", "does-not-fit": "does not fit"}.get(unpadded.verdict, "may not fit")
        which = "Every batch of 1 that is not padded to a fixed length" if padded.batch == 1 else "A batch of full rows"
        yield (
            f"{which} has no mask, and its grouped heads then take the unfused attention kernel. At batch "
            f"{padded.batch} that needs {format_bytes(unpadded.peak_device_bytes)}, which {consequence}. "
            "--padding none shows it; --attention efficient, or a padding token in every batch, avoids it."
        )


def unverified_architectures() -> dict[str, str]:
    return tomllib.loads(resources.files("memfit.models").joinpath("unverified.toml").read_text(encoding="utf-8"))


def _branches_on_cuda(model: Any) -> bool:
    try:
        return bool(_ASKS_FOR_CUDA.search(inspect.getsource(inspect.getmodule(model) or inspect)))
    except OSError:
        return False


def job_assumptions(workload: Workload) -> Iterator[str]:
    source, asked = workload.resolved.source, workload.resolved.asked
    job, recipe, device, config = workload.job, workload.recipe, workload.card, workload.base_model.config
    for name in ("seq", "target_seq"):
        if getattr(asked, name) is None and getattr(job, name) is not None:
            yield f"No {flag_name(name)} was given, so it is taken as {getattr(job, name):,} tokens."
    if has_global_attention(config) and job.global_tokens is None:
        yield f"No --global-tokens was given, so {_default_global_attention(workload)}"
    if has_shim() and (packages := packages_of_model(source)):
        yield f"The model uses {' and '.join(packages)}, as installed here. Without that it may need much more."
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
    if recipe.offload and device.backend != "cpu":
        yield "Offloaded tensors are pinned, and PyTorch rounds each pinned buffer up to a power of two."
    if workload.drops_layers:
        yield "LayerDrop skips no layer, as in the step that needs the most."
    if recipe.devices > 1:
        yield links_assumption(device, recipe)
        each = "pipeline" if recipe.mesh.pipeline > 1 else "rank"
        batches = f"Every {each} gets a batch of this size, and " * (recipe.copies > 1)
        yield f"{batches}{device.local_ranks(recipe)} ranks share a machine's RAM."
    yield from strategy_of(recipe).assumptions(job)


def _defaulted_sizes(source: ModelSource, job: Job, config: Any) -> Iterator[str]:
    given = {config.attribute_map.get(name, name) for name in source.fields | job.set}
    if "encoder_layers" in given:
        given.add("num_hidden_layers")
    for size in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"):
        name = config.attribute_map.get(size, size)
        if name in vars(config) and name not in given:
            yield f"{name}={getattr(config, name)}"


def _default_global_attention(workload: Workload) -> str:
    if workload.base_model.config.is_encoder_decoder:
        return "no token is global, as when LED gets no global mask. Summarisers usually want --global-tokens 1."
    return workload.resolved.task.default_global_attention(workload.job)
