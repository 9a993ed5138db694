"""What deserves a warning: the forecast may not describe the job that the user has in mind, or the job is unwise."""

import math
import tomllib
from collections.abc import Collection, Iterator
from importlib import resources

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.forecast import Forecast
from memfit.core.job import Job
from memfit.core.trace import Trace
from memfit.core.units import format_bytes
from memfit.models.sources import ModelSource
from memfit.profiling.workload import Workload
from memfit.savers.attention_kernel import has_grouped_heads


def job_warnings(
    source: ModelSource, asked: Job, workload: Workload, trace: Trace, kernels: Collection[str]
) -> Iterator[str]:
    device = workload.card
    yield from _model_warnings(source, asked, workload)
    if device.emulates_bf16 and workload.job.precision.endswith("bf16"):
        yield (
            f"{device.name} only emulates bf16: it is slow, and no fused attention kernel takes it. "
            "--precision amp-fp16 suits this card."
        )
    elif "math" in kernels and device.backend != "cpu":
        yield (
            "No fused attention kernel takes these inputs, so PyTorch falls back to one whose memory grows with the "
            "square of the length. --attention efficient avoids that, or says why it cannot."
        )
    settings = AllocatorSettings.parse(workload.recipe.alloc_conf)
    can_collect = settings.per_process_memory_fraction < 1 and not settings.expandable_segments
    if workload.recipe.alloc_conf and device.backend == "cpu":
        yield "--alloc-conf has no effect on the CPU, which has no caching allocator."
    elif settings.garbage_collection_threshold and not can_collect:
        yield "PyTorch ignores garbage_collection_threshold without a memory fraction, and with expandable segments."
    if workload.job.dense_attention or any(step > 1 for step in workload.job.dilation):
        flag = "--attention dense" if workload.job.dense_attention else "--dilation"
        yield f"{flag} changes which tokens attend to which, so the results differ from the plain model's."
    if workload.recipe.offload and device.backend == "cpu":
        yield "--offload moves nothing on the CPU, whose memory is the host's."
    if workload.recipe.lean_dropout and device.backend != "cpu":
        yield "--lean-dropout changes nothing on a card, whose kernels already fuse dropout and keep a byte or less."
    if workload.recipe.shards > 1 and workload.recipe.grad_accum > 1 and not workload.recipe.sync_each_batch:
        yield (
            "While micro-batches accumulate, every device holds the whole gradients. "
            "--sync-each-batch shards them each time, for more traffic."
        )
    yield from _layout_warnings(workload)
    if workload.recipe.staleness:
        yield "--schedule async updates the weights while micro-batches are under way, which changes what is learned."
    if asked.eval_generate and workload.recipe.parallel == "pipeline":
        yield "A pipeline does not generate, so its evaluation gives only the loss. `memfit evaluate` scores the text."
    if trace.growth_bytes() > 0:
        yield f"Memory still grew by {format_bytes(trace.growth_bytes())} in the last step simulated, and may go on."


def mask_may_help(workload: Workload, kernels: Collection[str]) -> bool:
    """With no mask, transformers leaves heads grouped. Where flash cannot run, that may leave only the math kernel."""
    job, device = workload.job, workload.card
    lacks_flash = job.precision == "fp32" or device.capability < (8, 0) or job.quantize is not None
    is_fused = workload.recipe.attention == "sdpa" and "math" not in kernels and device.backend != "cpu"
    return job.padding == "padded" and lacks_flash and is_fused and has_grouped_heads(workload.base_model)


def unpadded_warnings(padded: Forecast, unpadded: Forecast) -> Iterator[str]:
    matters = padded.batch == 1 or unpadded.verdict != padded.verdict
    if matters and "math" in unpadded.attention_kernels and unpadded.peak_device_bytes > padded.peak_device_bytes:
        consequence = "still fits" if unpadded.is_worth_trying else "does not fit"
        which = "Every batch of 1 that is not padded to a fixed length" if padded.batch == 1 else "A batch of full rows"
        yield (
            f"{which} has no mask, and its grouped heads then take the unfused attention kernel. At batch "
            f"{padded.batch} that needs {format_bytes(unpadded.peak_device_bytes)}, which {consequence}. "
            "--padding none shows it; --attention efficient, or a padding token in every batch, avoids it."
        )


def unverified_architectures() -> dict[str, str]:
    return tomllib.loads(resources.files("memfit.models").joinpath("unverified.toml").read_text(encoding="utf-8"))


def _layout_warnings(workload: Workload) -> Iterator[str]:
    recipe = workload.recipe
    if recipe.parallel and recipe.devices == 1:
        yield f"--parallel {recipe.parallel} saves nothing on one device. --devices says how many there are."
    weights = dict(workload.base_model.named_parameters()) if recipe.shards > 1 else {}
    short = {name: weight for name, weight in weights.items() if len(weight) < recipe.shards}
    if 2 * sum(weight.numel() for weight in short.values()) > sum(weight.numel() for weight in weights.values()):
        name = max(short, key=lambda name: short[name].numel())
        rows = len(short[name])
        yield (
            f"FSDP2 cuts weights by rows, and {name} has only {rows}. Past {rows} devices its shards get no smaller, "
            f"and what is gathered is padded. --shard-group {math.gcd(rows, recipe.devices)} avoids the padding."
        )


def _model_warnings(source: ModelSource, asked: Job, workload: Workload) -> Iterator[str]:
    config, built = workload.base_model.config, type(workload.base_model).__name__
    if source.warning:
        yield source.warning
    if "auto_map" in source.fields and not asked.trust_remote_code:
        yield f"The model has code of its own, and {built} stands in for it. --trust-remote-code runs its own."
    elif asked.task is None and config.architectures and built not in config.architectures:
        yield (
            f"The checkpoint is a {config.architectures[0]}, which is none of memfit's tasks, so it is sized as a "
            f"{built}. Give --task to choose the head nearest to yours."
        )
    if unverified := unverified_architectures().get(config.model_type):
        yield f"memfit's accuracy is not confirmed for this architecture: {unverified}. `memfit measure` can check it."
