"""The report of `memfit estimate`: the verdict first, then where the memory goes."""

import dataclasses
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from memfit.core.forecast import Forecast, LiveTensors, ModelSummary
from memfit.core.trace import Site, describe_line
from memfit.core.units import GIB, MIB, format_bytes, format_seconds
from memfit.reports.flags import flags_of, job_flags
from memfit.reports.pipeline import pipeline_view
from memfit.reports.view import (
    Branch,
    Code,
    Headline,
    Limit,
    Notes,
    OnPage,
    Section,
    Share,
    Table,
    Timeline,
    Tree,
    notes,
)

_SHARES_SHOWN = 8
_TENSORS_SHOWN = 6
_PHASES = {"load": "loading", "optimizer": "the optimizer of step {}", "evaluation": "evaluation"}
_HOST_STAGES = {
    "load": "loading",
    "save": "saving",
    "resume": "resuming",
    "evaluation": "evaluation",
    "offload": "offloading",
    "training": "training",
}


def estimate_view(forecast: Forecast) -> list[Section]:
    verdict = headline(forecast)
    return [
        dataclasses.replace(verdict, details=(*verdict.details, *_step_time(forecast))),
        *warning_notes([forecast]),
        *pipeline_view(forecast),
        peaks(forecast),
        *breakdown(forecast),
        *job_notes([forecast]),
        *([plan_command(forecast)] if forecast.verdict == "does-not-fit" else []),
    ]


def _step_time(forecast: Forecast) -> list[str]:
    seconds = forecast.step_seconds
    return [f"A step is predicted to take {format_seconds(seconds)}."] if seconds and forecast.is_worth_trying else []


def plan_command(forecast: Forecast) -> Code:
    device, total = forecast.device, forecast.recipe.global_batch
    words = [shlex.quote(forecast.job.model), *[f"--device {device.name}"] * (device.name != "custom")]
    words += [f"--memory {_exact_size(device.memory_bytes)}"] * (device.sources.get("memory") == "--memory")
    words += [f"--host-memory {_exact_size(device.host_memory_bytes)}"] if device.host_memory_bytes else []
    words += [] if device.margin_bytes is None else [f"--margin {_exact_size(device.margin_bytes)}"]
    words += [*flags_of(forecast.job, only_changed=True), *["--attention dense"] * forecast.job.dense_attention]
    words += [f"--devices {forecast.world_size}", *flags_of(device.links, only_changed=True)] * (
        forecast.world_size > 1
    )
    command = f"memfit plan {' '.join(words)} --global-batch {total}"
    return Code(f"To find the fastest recipe that fits, with the same batch of {total}", (command,))


def _exact_size(size_bytes: int) -> str:
    units = (GIB, "GiB"), (10**9, "GB"), (MIB, "MiB"), (10**6, "MB"), (1, "B")
    return next(f"{size_bytes // unit}{name}" for unit, name in units if size_bytes % unit == 0)


def breakdown(forecast: Forecast, by_line: bool = False) -> list[Section]:
    return [
        timeline(forecast),
        by_kind(forecast),
        *([top_shares("By line of your code, at the peak", forecast.bytes_by_line)] if by_line else []),
        top_shares("By module, at the peak", forecast.bytes_by_module),
        _largest_tensors(forecast),
        OnPage((drilldown(forecast),)),
    ]


def closer_look(forecast: Forecast, subject: str) -> OnPage:
    """Where one of a report's several forecasts has its memory."""
    return OnPage((timeline(forecast), by_kind(forecast), drilldown(forecast)), f"Predicted memory of {subject}")


def timeline(forecast: Forecast) -> Timeline:
    step = forecast.peak_site.step
    title = (f"Through step {step}" if step else "Loading") + _on_rank(forecast)
    return Timeline(title, forecast.timeline, True, forecast.device.outside_bytes, (limit_of(forecast),))


def limit_of(forecast: Forecast) -> Limit:
    """The card's memory, or as much of it as the allocator's settings allow."""
    name = "the limit" if forecast.device.name in ("custom", "cpu") else f"the limit of {forecast.device.name}"
    return Limit(name, forecast.peak_device_bytes + forecast.headroom_bytes)


def warning_notes(forecasts: Sequence[Forecast]) -> list[Notes]:
    """With the findings that neither the headline nor the margin's notes give."""
    found = (
        finding.text
        for forecast in forecasts
        for finding in forecast.findings
        if finding.effect == "none"
        or (finding.effect == "no-verdict" and (forecast.verdict != "unknown" or len(forecasts) > 1))
    )
    return notes("Warnings", (*(warning for each in forecasts for warning in each.warnings), *found), urgent=True)


def job_notes(forecasts: Sequence[Forecast]) -> list[Notes]:
    """The job with every default that it took, and the assumptions."""
    first = forecasts[0]
    lines = [f"{first.job.model}: {describe_model(first.model)}", job_flags(forecasts)]
    lines += describe_kernels(_distinct(kernel for forecast in forecasts for kernel in forecast.attention_kernels))
    assumptions = _assumptions(forecasts)
    speeds = (forecast.device.speed for forecast in forecasts if forecast.step_seconds)
    assumptions += _distinct(f"Times are predicted from {speed.basis}." for speed in speeds if speed)
    job = Notes("Job, with the defaults used", tuple(lines))
    return [job, *margin_notes(forecasts), Notes("Assumptions", assumptions)]


def margin_notes(forecasts: Sequence[Forecast]) -> list[Notes]:
    widening = (each for forecast in forecasts for each in forecast.findings if each.margin_bytes)
    is_set = forecasts[0].device.margin_bytes is not None
    return notes(
        "What would widen the margin, but for --margin" if is_set else "What widens the margin",
        (f"{format_bytes(each.margin_bytes)}: {each.text}" for each in widening),
    )


def _assumptions(forecasts: Sequence[Forecast]) -> tuple[str, ...]:
    """One that holds for only some of several cards names them."""
    cards: dict[str, dict[str, None]] = {}
    for forecast in forecasts:
        for text in forecast.assumptions:
            cards.setdefault(text, {})[forecast.device.name] = None
    count = len({forecast.device.name for forecast in forecasts})
    return tuple(f"{', '.join(names)}: " * (len(names) < count) + text for text, names in cards.items())


def describe_model(model: ModelSummary) -> str:
    trained = "all" if model.trainable_parameters == model.parameters else f"{model.trainable_parameters:,}"
    return f"{model.architecture}, {model.parameters:,} parameters, {trained} trained"


def describe_kernels(kernels: Sequence[str]) -> list[str]:
    return (
        [f"PyTorch runs attention on its {' and '.join(kernels)} kernel{'s' * (len(kernels) > 1)}"] if kernels else []
    )


def describe_site(site: Site) -> str:
    phase = _PHASES.get(site.phase, site.phase + " of step {}").format(site.step)
    line = describe_line(site.line, site.script_line)
    return ", ".join(filter(None, [phase, site.module and f"in {site.module}", line and f"at {line}"]))


def headline(forecast: Forecast, at_least: bool = False) -> Headline:
    device = forecast.device
    if device.host_memory_bytes and forecast.peak_host_bytes > device.host_memory_bytes and not forecast.out_of_memory:
        stage = _HOST_STAGES[max(forecast.host_bytes_by_stage, key=forecast.host_bytes_by_stage.__getitem__)]
        needs = f"{format_bytes(forecast.peak_host_bytes)} of {format_bytes(device.host_memory_bytes)}"
        return Headline(forecast.verdict, f"Does not fit in host RAM: {stage} needs {needs}.", ("The card is enough.",))
    needs = f"{'at least ' * at_least}{format_bytes(forecast.peak_device_bytes)} of "
    needs += format_bytes(forecast.peak_device_bytes + forecast.headroom_bytes)
    if forecast.peak_device_bytes + forecast.headroom_bytes < device.memory_bytes:
        needs += ", which is what the memory fraction allows"
    opening = forecast.verdict.replace("-", " ").capitalize()
    who = f"rank {forecast.worst_rank}, the worst," if forecast.world_size > 1 else "it"
    if forecast.verdict == "unknown":
        opening, who = "Unknown whether it fits", "what was simulated"
    return Headline(
        forecast.verdict, f"{opening} on {devices_of(forecast)}: {who} needs {needs}.", tuple(reasons(forecast))
    )


def devices_of(forecast: Forecast) -> str:
    return f"{forecast.world_size} x " * (forecast.world_size > 1) + forecast.device.name


def reasons(forecast: Forecast) -> Iterator[str]:
    if forecast.verdict == "unknown":
        yield from (finding.text for finding in forecast.findings if finding.effect == "no-verdict")
    elif failure := forecast.out_of_memory:
        yield (
            f"It runs out in {describe_site(failure.site)}, asking for {format_bytes(failure.requested_bytes)} with "
            f"{format_bytes(failure.allocated_bytes)} allocated."
        )
        is_whole = forecast.script is None or forecast.script.ending != "out-of-memory"
        if is_whole and forecast.fragmentation_bytes + forecast.headroom_bytes >= 0:
            stranded = format_bytes(failure.reserved_bytes - failure.allocated_bytes)
            yield f"Its tensors alone would fit, but fragmentation strands {stranded} of the cache."
        if failure.site.line.endswith(("pile_up", "torch_pad_and_concatenate")):
            yield (
                "Trainer joins every batch's outputs on the card for compute_metrics. "
                "preprocess_logits_for_metrics or eval_accumulation_steps avoids that."
            )
    elif forecast.allocator_retries:
        yield (
            "Its cache would outgrow the card, so PyTorch empties it and retries, which is slow. "
            "The figures are those with the retries."
        )
    elif forecast.verdict == "tight":
        yield f"That is inside the safety margin of {format_bytes(forecast.margin_bytes)}, so it may or may not run."
    if forecast.better_alloc_conf:
        gain = "gives it room" if forecast.is_worth_trying else "is predicted to avoid that"
        yield f"PYTORCH_ALLOC_CONF={forecast.better_alloc_conf} alone {gain}. --alloc-conf shows those figures."


def peaks(forecast: Forecast) -> Table:
    figures = (
        ("Allocated", forecast.peak_allocated_bytes, f"tensors; peak in {describe_site(forecast.peak_site)}"),
        (
            "Reserved",
            forecast.peak_reserved_bytes,
            f"with {format_bytes(forecast.fragmentation_bytes)} of cache and fragmentation",
        ),
        (
            "Whole device",
            forecast.peak_device_bytes,
            f"with the context{' and NCCL' * (forecast.world_size > 1)}, as nvidia-smi counts",
        ),
        ("Headroom", forecast.headroom_bytes, f"on {forecast.device.title}"),
    )
    rows = [(name, format_bytes(size), f"{size / MIB:,.0f}", note) for name, size, note in figures]
    if forecast.device.backend == "cpu":  # It has neither a cache nor a context.
        del rows[1:3]
    if host := forecast.host_bytes_by_stage:
        stages = ", ".join(f"{_HOST_STAGES[stage]} {format_bytes(size)}" for stage, size in host.items())
        rows.append(
            ("Host RAM", format_bytes(max(host.values())), f"{max(host.values()) / MIB:,.0f}", f"tensors in {stages}")
        )
    return Table(f"Predicted peaks{_on_rank(forecast)}", ("", "size>", "MiB>", ""), tuple(rows))


def by_kind(forecast: Forecast) -> Table:
    sizes = {kind.replace("_", " "): size for kind, size in forecast.bytes_by_kind.items() if size}
    return _shares("By kind, at the peak", sizes)


def top_shares(title: str, sizes: dict[str, int]) -> Table:
    items = list(sizes.items())
    if len(items) > _SHARES_SHOWN + 1:
        rest = items[_SHARES_SHOWN:]
        items[_SHARES_SHOWN:] = [(f"{len(rest)} more", sum(size for _, size in rest))]
    return _shares(title, dict(items))


def _shares(title: str, sizes: dict[str, int]) -> Table:
    total, largest = sum(sizes.values()), max(sizes.values())
    rows = tuple(
        (name, format_bytes(size), f"{size / total:.0%}", Share(size / largest)) for name, size in sizes.items()
    )
    return Table(title, ("", ">", ">", ""), rows)


def _largest_tensors(forecast: Forecast) -> Table:
    def row(group: LiveTensors) -> tuple[str, ...]:
        size = (f"{group.count} x " if group.count > 1 else "") + format_bytes(group.each_bytes)
        line = describe_line(group.line, group.script_line)
        return size, "\n".join(filter(None, [describe_tensors(group), group.module, line]))

    return Table("Largest tensors at the peak", (">", ""), tuple(map(row, forecast.largest_tensors[:_TENSORS_SHOWN])))


def _on_rank(forecast: Forecast) -> str:
    return f", on rank {forecast.worst_rank}" * (forecast.world_size > 1)


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


# JOINED: What is live at the peak, as a tree from the model through its modules to the tensors.

_BRANCHES_SHOWN = 24


def drilldown(forecast: Forecast) -> Tree:
    name = forecast.model.architecture or "All tensors"
    root = Branch(name, forecast.peak_allocated_bytes, branches=_branches(forecast.live_tensors, 0))
    return Tree("From the model to each tensor, at the peak", root)


def describe_tensors(group: LiveTensors) -> str:
    tensor = f"{group.dtype}[{', '.join(map(str, group.shape))}]" if group.dtype else "a kernel's scratch space"
    return f"{group.kind.replace('_', ' ')}, {tensor}"


def _branches(tensors: Sequence[LiveTensors], depth: int) -> tuple[Branch, ...]:
    branches, by_module = [], defaultdict(list)
    for group in tensors:
        if path := (group.module or "(loss, optimizer and top level)").split(".")[depth:]:
            by_module[path[0]].append(group)
        else:
            branches.append(_leaf(group))
    branches += [_module(name, _branches(inner, depth + 1)) for name, inner in by_module.items()]
    branches.sort(key=lambda branch: -branch.size_bytes)
    if len(rest := branches[_BRANCHES_SHOWN:]) > 1:
        branches[_BRANCHES_SHOWN:] = [Branch(f"{len(rest):,} more", sum(branch.size_bytes for branch in rest))]
    return tuple(branches)


def _module(name: str, branches: tuple[Branch, ...]) -> Branch:
    """A module with nothing but one child shares its row: `layers.*`."""
    if len(branches) == 1 and (only := branches[0]).branches:
        return Branch(f"{name}.{only.name}", only.size_bytes, branches=only.branches)
    return Branch(name, sum(branch.size_bytes for branch in branches), branches=branches)


def _leaf(group: LiveTensors) -> Branch:
    count = f"{group.count:,} x {format_bytes(group.each_bytes)}" * (group.count > 1)
    note = ", ".join(filter(None, [count, describe_line(group.line, group.script_line)]))
    return Branch(describe_tensors(group), group.held_bytes, note)
