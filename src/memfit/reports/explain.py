"""The report of `memfit explain`: the cause and its evidence, what a snapshot shows, and the fixes."""

import dataclasses
import json
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from memfit.core.diagnosis import Diagnosis, Match, Reproduction, SnapshotSummary
from memfit.core.forecast import Forecast, Verdict
from memfit.core.job import DEEPSPEED_OFFLOADS
from memfit.core.plan import Advice, Goal, Plan, can_train
from memfit.core.trainer_options import trainer_options
from memfit.core.units import format_bytes
from memfit.reports import estimate
from memfit.reports.flags import flags_of, recipe_flags, spell_options
from memfit.reports.plan import allocator_lines, install_lines, step_time, trade_off_table, untrainable
from memfit.reports.view import Branch, Code, Headline, Notes, OnPage, Section, Status, Table, Timeline, Tree

_FIGURES = "requested", "capacity", "allocated", "reserved", "free"
_SAVERS = "loss", "chunk_tokens", "tiling", "tile_tokens", "checkpointing", "checkpoint_blocks", "checkpoint_mode"
_TRAINER_DEFAULTS = {"bf16": False, "fp16": False, "max_grad_norm": 1.0, "torch_compile_backend": None}
_CHANGES_SHOWN = 8


def explain_view(diagnosis: Diagnosis, plan_file: str | None) -> Iterator[Section]:
    snapshots = diagnosis.snapshots
    has_failed = not snapshots or diagnosis.requested_bytes is not None
    colour: Verdict = "does-not-fit" if has_failed and diagnosis.confidence != "low" else "tight"
    yield Headline(colour, diagnosis.summary, list(_details(diagnosis, has_failed)))
    yield Notes("Evidence", diagnosis.evidence)
    if has_failed:
        yield _facts(diagnosis)
    if snapshots:
        yield from _snapshot(snapshots[0]) if len(snapshots) == 1 else _two_snapshots(*snapshots)
    if diagnosis.reproduction:
        yield from fixes_view(diagnosis, diagnosis.reproduction, plan_file)
    is_beyond_the_planner = diagnosis.phase == "eval" or diagnosis.cause in ("other-process", "eval-accumulation")
    if not diagnosis.results or is_beyond_the_planner:
        yield Notes("What usually helps", diagnosis.remedies)
    yield Notes("Notes", diagnosis.notes)


def _details(diagnosis: Diagnosis, has_failed: bool) -> Iterator[str]:
    if len(diagnosis.snapshots) > 1:
        first, second = (each.peak_allocated_bytes for each in diagnosis.snapshots)
        change = f", which is {format_bytes(abs(second - first))} {'more' if second > first else 'less'}"
        ending = " too" if second == first else change
        yield f"That is the first snapshot. The second peaks at {format_bytes(second)} allocated{ending}."
    if has_failed:
        candidates = f" Possible causes: {', '.join(diagnosis.candidates)}." * (len(diagnosis.candidates) > 1)
        yield f"Confidence: {diagnosis.confidence}.{candidates}"
    if diagnosis.deciding_fact and has_failed and not diagnosis.seq:
        yield f"To be sure, check {diagnosis.deciding_fact[0].lower()}{diagnosis.deciding_fact[1:]}"
    if diagnosis.allocator_hint:
        yield diagnosis.allocator_hint


def _facts(diagnosis: Diagnosis) -> Table:
    settings = (
        f"{'no ' * (value is False)}{name.replace('_', ' ')}" + ("" if isinstance(value, bool) else f" {value}")
        for name, value in diagnosis.settings.items()
    )
    rows = [("backend", diagnosis.backend), ("where", diagnosis.where or "")]
    rows += [*((name, _figure(diagnosis, name)) for name in _FIGURES), ("settings", ", ".join(settings))]
    return Table("The failure", ("", ""), [row for row in rows if row[1]])


def _figure(failure: Diagnosis | Match, name: str) -> str:
    size_bytes = getattr(failure, f"{name}_bytes")
    return "" if size_bytes is None else format_bytes(size_bytes)


def fixes_view(diagnosis: Diagnosis, reproduction: Reproduction, plan_file: str | None) -> Iterator[Section]:
    """What a model adds: the simulated failure beside the real one, and the fixes."""
    if reproduction.matches:
        yield from _matches(diagnosis, *reproduction.matches)
    fixes = diagnosis.results
    if not fixes:
        yield from (
            Notes("Warnings", reproduction.warnings, urgent=True),
            Notes("Assumptions", reproduction.assumptions),
        )
        return
    best, verdict = fixes[0], estimate.headline(fixes[0])
    if best.is_worth_trying:
        yield from _fixes(diagnosis, reproduction.libraries, plan_file)
    elif best.verdict == "unknown":
        yield Headline("unknown", "No recipe is known to fit.", verdict.details)
    else:
        least = f"The one that needs the least memory is {recipe_flags(best.recipe)}. {verdict.text}"
        yield Headline("does-not-fit", "No recipe fits without changing what the model learns.", [least])
    if diagnosis.trade_offs:
        yield trade_off_table(diagnosis.trade_offs, best, with_allow=False)
    yield Notes("Warnings", (*reproduction.warnings, *best.warnings), urgent=True)
    yield from estimate.job_notes([dataclasses.replace(best, assumptions=reproduction.assumptions + best.assumptions)])


def _matches(diagnosis: Diagnosis, match: Match, *others: Match) -> Iterator[Section]:
    details, length = [_settings(match)], f" at {match.seq:,} tokens" if match.seq else ""
    if match.shortest_seq:
        details.append(f"Any sequence length from {match.shortest_seq:,} up is padded to that.")
    if longer := next((each for each in others if (each.seq or 0) > (match.seq or 0)), None):
        details.append(f"The log cannot rule out {_settings(longer)}. If that was your run, give those flags.")
    if match.is_exact:
        yield Headline("tight" if longer else "fits", f"Reproduced{length}, with the log's figures.", details)
    else:
        yield Headline("tight", f"Nearly reproduced{length}: the same request, with a similar total.", details)
    rows = [(name, _figure(diagnosis, name), _figure(match, name)) for name in ("requested", "allocated", "reserved")]
    rows.append(("where", diagnosis.where or "", estimate.describe_site(match.site)))
    yield Table("", ("", "real", "simulated"), rows)
    if others:
        alike = [(_settings(each), format_bytes(each.allocated_bytes)) for each in others]
        yield Table("These match too", ("settings", "allocated>"), alike)


def _settings(match: Match) -> str:
    return spell_options({"batch": match.batch, "seq": match.seq} | match.options)


def _fixes(diagnosis: Diagnosis, kept: dict[str, Any], plan_file: str | None) -> Iterator[Section]:
    fixes, best = diagnosis.results, diagnosis.results[0]
    rows = [
        (str(place), Status(fix.verdict), format_bytes(fix.peak_device_bytes), step_time(fix), recipe_flags(fix.recipe))
        for place, fix in enumerate(fixes, start=1)
    ]
    gpu = f"{estimate.devices_of(best)} ({format_bytes(best.device.memory_bytes)})"
    title = f"Fixes on {gpu} that keep the global batch of {best.recipe.global_batch}"
    title += f" and the run's {spell_options(kept)}" * bool(kept) + ", predicted"
    yield Table(title, (">", "", "peak>", "step>", "recipe"), rows)
    yield from install_lines([each for each in diagnosis.packages if each.name != "deepspeed"])  # The run had it.
    yield from (Code(f"Fix {place}", list(_code_of(fix))) for place, fix in enumerate(fixes, start=1))
    if plan_file and not can_train(best.recipe):
        yield Notes("", [f"Fix 1 is saved in {plan_file}. {untrainable(best.recipe)}"])
    elif plan_file:
        command = f"memfit train --plan {shlex.quote(plan_file)} --data FILE --output DIR"
        yield Code(f"Fix 1 is saved in {plan_file}. Train with it", [command])
    yield estimate.closer_look(best, "fix 1")


def _code_of(fix: Forecast) -> Iterator[str]:
    job, recipe = fix.job, fix.recipe
    if str(recipe.parallel).startswith("zero"):
        by_deepspeed: dict[str, Any] = {"stage": int(str(recipe.parallel)[-1])}
        by_deepspeed |= {key: {"device": "cpu"} for name, key in DEEPSPEED_OFFLOADS.items() if name in recipe.offload}
        yield f"# In DeepSpeed's config, under zero_optimization: {json.dumps(by_deepspeed)}"
        offload = tuple(each for each in recipe.offload if each not in DEEPSPEED_OFFLOADS)
        fix = dataclasses.replace(fix, recipe=(recipe := dataclasses.replace(recipe, parallel="ddp", offload=offload)))
    elif recipe.expert_parallel:
        yield f"# {untrainable(recipe)} The settings are {recipe_flags(recipe)}."
        return
    elif recipe.parallel or recipe.attention in ("flash", "efficient"):  # `apply` takes these only from a plan.
        flags = f"{flags_of(job, only_changed=True)} {recipe_flags(recipe)}".strip()
        yield f"memfit train {shlex.quote(job.model)} {flags} --data FILE --output DIR"
        if not recipe.parallel:
            yield "# Or save the first fix with -o plan.json, for memfit.apply(model, 'plan.json')."
        return
    yield from allocator_lines(recipe.alloc_conf)
    if job.precision in ("bf16", "fp16"):
        yield f"# Load the model in {job.precision}."
    if recipe.attention in ("eager", "sdpa"):
        yield f"model.set_attn_implementation({recipe.attention!r})"
    if recipe.attention == "efficient":
        yield "# Train inside torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)."
    if recipe.attention == "flash-attn":
        yield "model.set_attn_implementation('flash_attention_2')"
    options = trainer_options(Plan.of(Advice(Goal(), (fix,))))
    if recipe.kernels != "liger":
        options.pop("use_liger_kernel", None)
    by_trainer = {"kernels": "use_liger_kernel", "compile": "torch_compile"}
    libraries = (name for name, argument in by_trainer.items() if not options.get(argument))
    names = *["attention"] * (recipe.attention in ("windowed", "dense")), *_SAVERS, "offload", *libraries
    if savers := [f"{name}={getattr(recipe, name)!r}" for name in names if getattr(recipe, name)]:
        yield f"memfit.apply(model, {', '.join(savers)}{', optimizer=optimizer' * ('optimizer' in recipe.offload)})"
    changed = (f"{name}={value!r}" for name, value in options.items() if _TRAINER_DEFAULTS.get(name, ...) != value)
    yield f"TrainingArguments({', '.join(changed)}, ...)"
    if "optimizer" in recipe.offload:
        yield "Trainer(model, optimizers=(optimizer, None), ...)"


def _snapshot(summary: SnapshotSummary) -> Iterator[Section]:
    others = (each for each in summary.peak_bytes_by_device.items() if each[0] != summary.device_index)
    figures = _snapshot_figures(summary) | {f"Peak allocated on device {index}": size for index, size in others}
    title = f"Measured on device {summary.device_index}, over {summary.events:,} events"
    yield Table(title, ("", ">"), [(name, format_bytes(size)) for name, size in figures.items()])
    if summary.peak_allocated_bytes:
        yield estimate.size_shares("By kind, at the peak", summary.bytes_by_kind)
        yield estimate.size_shares("By stack, at the peak", _by_place(summary))
        yield _holders(summary)
    if any(point.allocated_bytes for point in summary.timeline):
        title = f"Memory during the recording. The peak is at {summary.peak_where or 'its start'}"
        yield Timeline(title, summary.timeline, names_phases=False)
    if growth := summary.growth:
        rows = [("Each step, after the first", _change(growth.bytes_per_step))]
        if growth.is_steady:
            rows += [(f"Kept from {each.where}", _change(each.size_bytes)) for each in growth.holders[:3]]
        yield Table(f"Growth over {len(growth.allocated_bytes)} repeats of the same allocations", ("", ">"), rows)
    if summary.replays:
        outcomes = {None: "", True: "avoids the OOM", False: "OOM"}
        replays = [
            [each.alloc_conf or "default", format_bytes(each.peak_reserved_bytes), outcomes[each.serves_failed_request]]
            for each in summary.replays
        ]
        replays[0][0] += " (as recorded)"
        yield Table("Replayed from an empty cache, predicted", ("settings", "peak reserved>", ""), replays)


def _two_snapshots(first: SnapshotSummary, second: SnapshotSummary) -> Iterator[Section]:
    title = f"Measured: {first.file}, then {second.file}"
    yield _compared(title, _snapshot_figures(first), _snapshot_figures(second), keeps_order=True)
    yield _compared("By kind, at each peak", first.bytes_by_kind, second.bytes_by_kind)
    yield _compared("By stack, at each peak", _by_place(first), _by_place(second))
    reach_bytes = max(first.peak_reserved_bytes, second.peak_reserved_bytes)
    for each in (first, second):
        if any(point.allocated_bytes for point in each.timeline):
            yield OnPage([Timeline(f"Memory in {each.file}", each.timeline, False, reach_bytes=reach_bytes)])


def _snapshot_figures(summary: SnapshotSummary) -> dict[str, int]:
    return {
        "Peak allocated": summary.peak_allocated_bytes,
        "Peak reserved": summary.peak_reserved_bytes,
        "Allocated at the start": summary.start_allocated_bytes,
        "Allocated at the end": summary.end_allocated_bytes,
        "Reserved at the end": summary.end_reserved_bytes,
        "Of that, free in partly used segments": summary.stranded_bytes,
        "Largest free block": summary.largest_free_bytes,
    }


def _by_place(summary: SnapshotSummary) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for holder in summary.holders:
        sizes[holder.where] += holder.size_bytes
    rest_bytes = summary.peak_allocated_bytes - sizes.total()
    return dict(sizes.most_common()) | ({"(other places)": rest_bytes} if rest_bytes > 0 else {})


def _holders(summary: SnapshotSummary) -> Tree:
    def of_kind(kind: str, size_bytes: int) -> Branch:
        holders = (each for each in summary.holders if each.kind == kind)
        places = tuple(Branch(each.where, each.size_bytes, f"blocks: {each.blocks:,}") for each in holders)
        return Branch(kind, size_bytes, branches=places)

    kinds = tuple(of_kind(*item) for item in summary.bytes_by_kind.items())
    return Tree("Where each kind was allocated, at the peak", Branch("All", summary.peak_allocated_bytes, "", kinds))


def _compared(title: str, first: Mapping[str, int], second: Mapping[str, int], keeps_order: bool = False) -> Table:
    changes = {name: second.get(name, 0) - first.get(name, 0) for name in (*first, *second)}
    names = list(changes) if keeps_order else sorted(changes, key=lambda name: -abs(changes[name]))[:_CHANGES_SHOWN]
    rows = [
        (name, format_bytes(first.get(name, 0)), format_bytes(second.get(name, 0)), _change(changes[name]))
        for name in names
    ]
    return Table(title, ("", "first>", "second>", "change>"), rows)


def _change(size_bytes: int) -> str:
    return "+" * (size_bytes > 0) + format_bytes(size_bytes)
