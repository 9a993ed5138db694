"""The report of `memfit estimate`: the verdict first, then where the memory goes. Other reports reuse its parts."""

import dataclasses
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from memfit.core.forecast import Forecast, LiveTensors, ModelSummary
from memfit.core.trace import Site, describe_line
from memfit.core.units import GIB, MIB, format_bytes, format_seconds
from memfit.reports.flags import flags_of, job_flags, spell_options
from memfit.reports.pipeline import pipeline_view
from memfit.reports.routing import describe_imbalance
from memfit.reports.view import (
    Branch,
    Code,
    Headline,
    Limit,
    Notes,
    OnPage,
    Section,
    Share,
    Status,
    Table,
    Timeline,
    Tree,
)

_SHARES_SHOWN, _TENSORS_SHOWN, _BRANCHES_SHOWN = 8, 6, 24
_PHASES = {
    "load": "loading",
    "forward": "the forward pass of step {}",
    "backward": "the backward pass of step {}",
    "optimizer": "optimizer step {}",
}
_HOST_STAGES = {"load": "loading", "save": "saving", "resume": "resuming", "offload": "offloading"}


def estimate_view(forecast: Forecast) -> Iterator[Section]:
    yield with_step_time(headline(forecast), forecast)
    yield warnings([forecast])
    yield from pipeline_view(forecast)
    yield from ranks_view(forecast)
    yield peaks(forecast)
    yield from breakdown(forecast)
    yield from job_notes([forecast])
    if forecast.verdict == "does-not-fit":
        yield plan_command(forecast)


def headline(forecast: Forecast, at_least: bool = False) -> Headline:
    device, limit_bytes = forecast.device, limit_of(forecast).size_bytes
    if lacks_host_memory(forecast):
        stage = max(forecast.host_bytes_by_stage, key=forecast.host_bytes_by_stage.__getitem__)
        needs = f"{_HOST_STAGES.get(stage, stage)} needs {size_of(forecast.peak_host_bytes, device.host_memory_bytes)}"
        return Headline(forecast.verdict, f"Does not fit in host RAM: {needs}.", ["The GPU has enough memory."])
    needs = "at least " * at_least + size_of(forecast.peak_device_bytes, limit_bytes)
    if limit_bytes < device.memory_bytes:
        needs += ", the limit that the memory fraction sets"
    opening = forecast.verdict.replace("-", " ").capitalize()
    who = f"{_worst_name(forecast)}, the worst," if _gpus(forecast) > 1 else "it"
    if forecast.verdict == "unknown":
        opening, who = "Unknown whether it fits", "the part that was simulated"
    text = f"{opening} on {devices_of(forecast)}: {who} needs {needs}."
    return Headline(forecast.verdict, text, list(_reasons(forecast)))


def lacks_host_memory(forecast: Forecast) -> bool:
    budget_bytes = forecast.device.host_memory_bytes
    return bool(budget_bytes and forecast.peak_host_bytes > budget_bytes and not forecast.out_of_memory)


def _reasons(forecast: Forecast) -> Iterator[str]:
    if forecast.verdict == "unknown":
        yield from (finding.text for finding in forecast.findings if finding.effect == "no-verdict")
    elif failure := forecast.out_of_memory:
        yield (
            f"It runs out of memory (OOM) in {describe_site(failure.site)}, asking for "
            f"{format_bytes(failure.requested_bytes)} with {format_bytes(failure.allocated_bytes)} already allocated."
        )
        is_whole = forecast.script is None or forecast.script.ending != "out-of-memory"
        if is_whole and forecast.fragmentation_bytes + forecast.headroom_bytes >= 0:
            unused = format_bytes(failure.reserved_bytes - failure.allocated_bytes)
            yield f"Its tensors alone would fit, but fragmentation leaves {unused} reserved and unusable."
        if failure.site.line.endswith(("pile_up", "torch_pad_and_concatenate")):
            yield (
                "Trainer keeps every evaluation batch's outputs on the GPU for compute_metrics. "
                "Set preprocess_logits_for_metrics or eval_accumulation_steps to avoid that."
            )
    elif forecast.allocator_retries:
        yield "The cache would fill the GPU, so PyTorch empties it and retries. That is slow, and is in the figures."
    elif forecast.verdict == "tight" and forecast.peak_host_bytes > forecast.device.host_room_bytes(forecast.recipe):
        needs = size_of(forecast.peak_host_bytes, forecast.device.host_memory_bytes)
        yield f"On the host its tensors take {needs}, which may leave too little for each rank's Python and CUDA."
    elif forecast.verdict == "tight":
        yield f"That leaves less than the safety margin of {format_bytes(forecast.margin_bytes)}, so it may still OOM."
    if conf := forecast.better_alloc_conf:
        gain = "gives it enough room" if forecast.is_worth_trying else "is predicted to avoid the OOM"
        yield f"PYTORCH_ALLOC_CONF={conf} alone {gain}. Pass it as --alloc-conf to see the figures."
    if forecast.imbalance:
        yield describe_imbalance(forecast.imbalance)


def with_step_time(verdict: Headline, forecast: Forecast) -> Headline:
    if not (forecast.step_seconds and forecast.is_worth_trying):
        return verdict
    step = f"A step is predicted to take {format_seconds(forecast.step_seconds)}."
    return dataclasses.replace(verdict, details=[*verdict.details, step])


def warnings(forecasts: Sequence[Forecast], *first: str) -> Notes:
    """With the findings that neither the headline nor the margin's notes give."""
    found = (
        finding.text
        for forecast in forecasts
        for finding in forecast.findings
        if finding.effect == "none"
        or (finding.effect == "no-verdict" and (forecast.verdict != "unknown" or len(forecasts) > 1))
    )
    return Notes("Warnings", (*first, *(text for each in forecasts for text in each.warnings), *found), urgent=True)


def ranks_view(forecast: Forecast) -> Iterator[Table]:
    """A pipeline has a table of its own."""
    if not forecast.ranks or forecast.recipe.partition:
        return
    rows = []
    for load in forecast.ranks:
        sizes = format_bytes(load.peak_allocated_bytes), size_of(load.peak_device_bytes, load.memory_bytes)
        rows.append((str(load.rank), Status(load.verdict), *sizes, load.role))
    title, name = ("Each rank that ran", "rank>") if forecast.world_size > 1 else ("Each GPU", "GPU>")
    why = "run because" * (forecast.world_size > 1)
    yield Table(f"{title}, predicted", (name, "verdict", "allocated>", "whole device>", why), rows)


def peaks(forecast: Forecast) -> Table:
    cache, nccl = format_bytes(forecast.fragmentation_bytes), " and NCCL" * bool(forecast.device.collective_bytes)
    figures = [
        ("Allocated", forecast.peak_allocated_bytes, f"tensors; peak in {describe_site(forecast.peak_site)}"),
        ("Reserved", forecast.peak_reserved_bytes, f"adds {cache} of cache and fragmentation"),
        ("Whole device", forecast.peak_device_bytes, f"adds the CUDA context{nccl}, as nvidia-smi does"),
        ("Headroom", forecast.headroom_bytes, f"on {forecast.device.title}"),
    ]
    if forecast.device.backend == "cpu":  # It has neither a cache nor a context.
        del figures[1:3]
    if host := forecast.host_bytes_by_stage:
        stages = ", ".join(f"{_HOST_STAGES.get(stage, stage)} {format_bytes(size)}" for stage, size in host.items())
        figures.append(("Host RAM", forecast.peak_host_bytes, f"tensors in {stages}"))
    rows = [(name, format_bytes(size), f"{size / MIB:,.0f}", note) for name, size, note in figures]
    return Table(f"Predicted peaks{_on_rank(forecast)}", ("", "size>", "MiB>", ""), rows)


def breakdown(forecast: Forecast) -> Iterator[Section]:
    yield timeline(forecast)
    yield by_kind(forecast)
    if forecast.script:
        yield size_shares("By line of your code, at the peak", forecast.bytes_by_line)
    yield size_shares("By module, at the peak", forecast.bytes_by_module)
    rows = []
    for group in forecast.largest_tensors[:_TENSORS_SHOWN]:
        size = f"{group.count} x " * (group.count > 1) + format_bytes(group.each_bytes)
        lines = _describe_tensors(group), group.module, describe_line(group.line, group.script_line)
        rows.append((size, "\n".join(filter(None, lines))))
    yield Table("Largest tensors at the peak", (">", ""), rows)
    yield drilldown(forecast)


def closer_look(forecast: Forecast, subject: str) -> OnPage:
    """Where one of a report's several forecasts has its memory."""
    return OnPage((timeline(forecast), by_kind(forecast), drilldown(forecast)), f"Predicted memory of {subject}")


def timeline(forecast: Forecast) -> Timeline:
    step = forecast.peak_site.step
    title = (f"Memory during step {step}" if step else "Memory while loading") + _on_rank(forecast)
    return Timeline(title, forecast.timeline, True, forecast.device.outside_bytes, [limit_of(forecast)])


def limit_of(forecast: Forecast) -> Limit:
    """The GPU's memory, or as much of it as the allocator's settings allow."""
    name = "the limit" if forecast.device.name in ("custom", "cpu") else f"the limit of {forecast.device.name}"
    return Limit(name, forecast.peak_device_bytes + forecast.headroom_bytes)


def by_kind(forecast: Forecast) -> Table:
    sizes = {kind.replace("_", " "): size for kind, size in forecast.bytes_by_kind.items() if size}
    return size_shares("By kind, at the peak", sizes)


def size_shares(title: str, sizes: dict[str, int]) -> Table:
    """`sizes` has the largest first. A long tail shares one row."""
    items = list(sizes.items())
    if len(rest := items[_SHARES_SHOWN:]) > 1:
        items[_SHARES_SHOWN:] = [(f"{len(rest)} more", sum(size for _, size in rest))]
    total, largest = sum(sizes.values()), max((size for _, size in items), default=0)
    rows = [(name, format_bytes(size), f"{size / total:.0%}", Share(size / largest)) for name, size in items]
    return Table(title, ("", ">", ">", ""), rows)


def drilldown(forecast: Forecast) -> Tree:
    """What is alive at the peak, from the model through its modules to the tensors."""
    name = forecast.model.architecture or "All tensors"
    root = Branch(name, forecast.peak_allocated_bytes, branches=_branches(forecast.live_tensors, 0))
    return Tree("From the model to each tensor, at the peak", root)


def _branches(tensors: Sequence[LiveTensors], depth: int) -> tuple[Branch, ...]:
    branches, by_module = [], defaultdict(list)
    for group in tensors:
        if path := (group.module or "(loss, optimizer and top level)").split(".")[depth:]:
            by_module[path[0]].append(group)
        else:
            count = f"{group.count:,} x {format_bytes(group.each_bytes)}" * (group.count > 1)
            note = ", ".join(filter(None, [count, describe_line(group.line, group.script_line)]))
            branches.append(Branch(_describe_tensors(group), group.held_bytes, note))
    for name, groups in by_module.items():
        inner = _branches(groups, depth + 1)
        if len(inner) == 1 and inner[0].branches:  # A module with nothing but one child shares its row: `layers.*`.
            name, inner = f"{name}.{inner[0].name}", inner[0].branches
        branches.append(Branch(name, sum(branch.size_bytes for branch in inner), branches=inner))
    branches.sort(key=lambda branch: -branch.size_bytes)
    if len(rest := branches[_BRANCHES_SHOWN:]) > 1:
        branches[_BRANCHES_SHOWN:] = [Branch(f"{len(rest):,} more", sum(branch.size_bytes for branch in rest))]
    return tuple(branches)


def job_notes(forecasts: Sequence[Forecast]) -> Iterator[Notes]:
    """The job with every default that it took, the margin and the assumptions."""
    model = f"{forecasts[0].job.model}: {describe_model(forecasts[0].model)}"
    yield Notes("Job, with the defaults used", (model, job_flags(forecasts), describe_kernels(forecasts)))
    yield from assumption_notes(forecasts)


def assumption_notes(forecasts: Sequence[Forecast]) -> Iterator[Notes]:
    is_set = forecasts[0].device.margin_bytes is not None
    title = "What would widen the margin without --margin" if is_set else "What widens the margin"
    widening = (each for forecast in forecasts for each in forecast.findings if each.margin_bytes)
    yield Notes(title, (f"{format_bytes(each.margin_bytes)}: {each.text}" for each in widening))
    names_by_text: dict[str, dict[str, None]] = defaultdict(dict)
    for forecast in forecasts:
        for text in forecast.assumptions:
            names_by_text[text][forecast.device.name] = None
    # One that holds for only some of several GPUs names them.
    count = len({forecast.device.name for forecast in forecasts})
    texts = [f"{', '.join(names)}: " * (len(names) < count) + text for text, names in names_by_text.items()]
    speeds = (forecast.device.speed for forecast in forecasts if forecast.step_seconds)
    yield Notes("Assumptions", (*texts, *(f"Times are predicted from {speed.basis}." for speed in speeds if speed)))


def plan_command(forecast: Forecast) -> Code:
    device, total, is_parallel = forecast.device, forecast.recipe.global_batch, forecast.world_size > 1
    hardware = {
        "device": None if device.name == "custom" else device.name,
        "memory": _exact_size(device.memory_bytes) if device.sources.get("memory") == "--memory" else None,
        "host_memory": _exact_size(device.host_memory_bytes),
        "margin": _exact_size(device.margin_bytes),
    }
    job = forecast.job
    if any(finding.code == "unpadded-batch" for finding in forecast.findings):
        job = dataclasses.replace(job, padding="padded")  # With another kernel, padding may need more.
    words = [shlex.quote(job.model), spell_options(hardware), flags_of(job, only_changed=True)]
    words += ["--attention dense"] if job.dense_attention else []
    words += [f"--devices {forecast.world_size}", flags_of(device.links, only_changed=True)] if is_parallel else []
    command = f"memfit plan {' '.join(filter(None, words))} --global-batch {total}"
    return Code(f"To find the fastest recipe that fits, with the same global batch of {total}", [command])


def _exact_size(size_bytes: int | None) -> str | None:
    units = (GIB, "GiB"), (10**9, "GB"), (MIB, "MiB"), (10**6, "MB"), (1, "B")
    if size_bytes is None:
        return None
    return next(f"{size_bytes // unit}{name}" for unit, name in units if size_bytes % unit == 0)


def size_of(used_bytes: int, total_bytes: int | None) -> str:
    return f"{format_bytes(used_bytes)} of {format_bytes(total_bytes or 0)}"


def devices_of(forecast: Forecast) -> str:
    return f"{_gpus(forecast)} x " * (_gpus(forecast) > 1) + forecast.device.name


def describe_model(model: ModelSummary) -> str:
    trained = "all" if model.trainable_parameters == model.parameters else f"{model.trainable_parameters:,}"
    return f"{model.architecture}, {model.parameters:,} parameters, {trained} trained"


def describe_kernels(forecasts: Sequence[Forecast]) -> str | None:
    names = dict.fromkeys(kernel for forecast in forecasts for kernel in forecast.attention_kernels)
    return f"PyTorch runs attention on its {' and '.join(names)} kernel{'s' * (len(names) > 1)}" if names else None


def describe_site(site: Site) -> str:
    phase, line = _PHASES.get(site.phase, site.phase).format(site.step), describe_line(site.line, site.script_line)
    return ", ".join(filter(None, [phase, site.module and f"in {site.module}", line and f"at {line}"]))


def _describe_tensors(group: LiveTensors) -> str:
    tensor = f"{group.dtype}[{', '.join(map(str, group.shape))}]" if group.dtype else "a kernel's scratch space"
    return f"{group.kind.replace('_', ' ')}, {tensor}"


def _on_rank(forecast: Forecast) -> str:
    return f", on {_worst_name(forecast)}" * (_gpus(forecast) > 1)


def _worst_name(forecast: Forecast) -> str:
    return f"{'rank' if forecast.world_size > 1 else 'GPU'} {forecast.worst_rank}"


def _gpus(forecast: Forecast) -> int:
    """One process may use several."""
    return max(forecast.world_size, len(forecast.ranks))
