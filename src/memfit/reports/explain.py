"""The report of `memfit explain`: the cause, why, and what to do."""

import dataclasses
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from memfit.core.diagnosis import Diagnosis, Growth, Match, Reproduction, SnapshotSummary
from memfit.core.forecast import Forecast, Verdict
from memfit.core.job import Recipe
from memfit.core.plan import Advice, Goal, Plan
from memfit.core.trainer_options import trainer_options
from memfit.core.units import format_bytes, format_seconds
from memfit.reports import estimate
from memfit.reports.estimate import top_shares
from memfit.reports.flags import flags_of, spell_options
from memfit.reports.plan import recipe_flags, trade_off_table
from memfit.reports.view import (
    Branch,
    Cell,
    Code,
    Headline,
    Notes,
    OnPage,
    Section,
    Status,
    Table,
    Timeline,
    Tree,
    notes,
)

_FIGURES = "requested", "capacity", "allocated", "reserved", "free"


def explain_view(diagnosis: Diagnosis, plan_file: str | None = None) -> list[Section]:
    has_failed = not diagnosis.snapshots or diagnosis.requested_bytes is not None
    blocks: list[Section] = [_headline(diagnosis, has_failed), *notes("Evidence", diagnosis.evidence)]
    if has_failed:
        blocks.append(_facts(diagnosis))
    if diagnosis.snapshots:
        blocks += snapshot_view(diagnosis.snapshots)
    if diagnosis.reproduction:
        blocks += fixes_view(diagnosis, diagnosis.reproduction, plan_file)
    is_beyond_the_planner = diagnosis.phase == "eval" or diagnosis.cause in ("other-process", "eval-accumulation")
    if not diagnosis.results or is_beyond_the_planner:
        blocks += notes("What usually helps", diagnosis.remedies)
    return [*blocks, *notes("Notes", diagnosis.notes)]


def _headline(diagnosis: Diagnosis, has_failed: bool) -> Headline:
    def details() -> Iterator[str]:
        if len(diagnosis.snapshots) > 1:
            first, second = (each.peak_allocated_bytes for each in diagnosis.snapshots[:2])
            change = f"{format_bytes(abs(second - first))} {'more' if second > first else 'less'}"
            yield f"That is the first snapshot. The second peaks at {format_bytes(second)} allocated" + (
                " too." if second == first else f", which is {change}."
            )
        if has_failed:
            candidates = f" Candidates: {', '.join(diagnosis.candidates)}." * (len(diagnosis.candidates) > 1)
            yield f"Confidence: {diagnosis.confidence}.{candidates}"
        if diagnosis.deciding_fact and has_failed and not diagnosis.seq:
            yield f"What would decide: {diagnosis.deciding_fact}"
        if diagnosis.allocator_hint:
            yield diagnosis.allocator_hint

    colour: Verdict = "does-not-fit" if has_failed and diagnosis.confidence != "low" else "tight"
    return Headline(colour, diagnosis.summary, tuple(details()))


def _facts(diagnosis: Diagnosis) -> Table:
    sizes = ((name, getattr(diagnosis, f"{name}_bytes")) for name in _FIGURES)
    settings = (
        f"{'no ' * (value is False)}{name.replace('_', ' ')}" + ("" if isinstance(value, bool) else f" {value}")
        for name, value in diagnosis.settings.items()
    )
    rows = (
        ("backend", diagnosis.backend),
        ("where", diagnosis.where or ""),
        *((name, format_bytes(size)) for name, size in sizes if size is not None),
        ("settings", ", ".join(settings)),
    )
    return Table("The failure", ("", ""), tuple(row for row in rows if row[1]))


# JOINED: What `memfit explain` adds with a model: the simulated failure beside the real one, and the fixes.

_SAVERS = "loss", "chunk_tokens", "tiling", "tile_tokens", "checkpointing", "checkpoint_blocks", "checkpoint_mode"
_TRAINER_DEFAULTS = {"bf16": False, "fp16": False, "max_grad_norm": 1.0}


def fixes_view(diagnosis: Diagnosis, reproduction: Reproduction, plan_file: str | None) -> Iterator[Section]:
    if reproduction.matches:
        yield _verdict(*reproduction.matches)
        yield _beside(diagnosis, reproduction.matches[0])
    if len(reproduction.matches) > 1:
        rows = tuple((_settings(each), format_bytes(each.allocated_bytes)) for each in reproduction.matches[1:])
        yield Table("These match too", ("settings", "allocated>"), rows)
    fixes = diagnosis.results
    if fixes and fixes[0].is_worth_trying:
        yield _fixes(fixes)
        yield from (Code(f"Fix {place}", tuple(_lines(fix))) for place, fix in enumerate(fixes, start=1))
        if plan_file:
            command = f"memfit train --plan {shlex.quote(plan_file)} --data FILE --output DIR"
            yield Code(f"Fix 1 is saved in {plan_file}. Train with it", (command,))
        yield estimate.closer_look(fixes[0], "fix 1")
    elif fixes and fixes[0].verdict == "unknown":
        yield Headline("unknown", "No recipe is known to fit.", estimate.headline(fixes[0]).details)
    elif fixes:
        leanest = f"The leanest is {recipe_flags(fixes[0].recipe)}. {estimate.headline(fixes[0]).text}"
        yield Headline("does-not-fit", "No recipe fits and keeps the training the same.", (leanest,))
    if diagnosis.trade_offs:
        table = trade_off_table(Advice(Goal(), fixes, diagnosis.trade_offs))
        yield Table(table.title, table.columns[:-1], tuple(row[:-1] for row in table.rows))  # Only `plan` has --allow.
    if warnings := (*reproduction.warnings, *(fixes[0].warnings if fixes else ())):
        yield Notes("Warnings", warnings, urgent=True)
    if fixes:
        first = dataclasses.replace(fixes[0], assumptions=(*reproduction.assumptions, *fixes[0].assumptions))
        yield from estimate.job_notes([first])
    elif reproduction.assumptions:
        yield Notes("Assumptions", reproduction.assumptions)


def _verdict(match: Match, *others: Match) -> Headline:
    details = [_settings(match)]
    if match.shortest_seq:
        details.append(f"Any length from {match.shortest_seq:,} up is padded to that.")
    if longer := next((each for each in others if (each.seq or 0) > (match.seq or 0)), None):
        details.append(f"The log cannot rule out {_settings(longer)}. If the run was that, give those flags.")
    length = f" at {match.seq:,} tokens" if match.seq else ""
    if not match.is_exact:
        return Headline("tight", f"The same request is made{length}, at nearly the same total.", tuple(details))
    return Headline("tight" if longer else "fits", f"Reproduced{length}, with the log's figures.", tuple(details))


def _settings(match: Match) -> str:
    return spell_options({"batch": match.batch, "seq": match.seq} | match.options)


def _beside(diagnosis: Diagnosis, match: Match) -> Table:
    def row(name: str) -> tuple[str, ...]:
        sizes = (getattr(each, f"{name}_bytes") for each in (diagnosis, match))
        return name, *("" if size is None else format_bytes(size) for size in sizes)

    where = "where", diagnosis.where or "", estimate.describe_site(match.site)
    return Table("", ("", "real", "simulated"), (*map(row, ("requested", "allocated", "reserved")), where))


def _fixes(fixes: tuple[Forecast, ...]) -> Table:
    def row(place: int, fix: Forecast) -> tuple[Cell, ...]:
        figures = format_bytes(fix.peak_device_bytes), format_seconds(fix.step_seconds or 0)
        return str(place), Status(fix.verdict), *figures, recipe_flags(fix.recipe)

    first = fixes[0]
    card = f"{estimate.devices_of(first)} ({format_bytes(first.device.memory_bytes)})"
    title = f"Fixes on {card} that keep the global batch of {first.recipe.global_batch}, predicted"
    rows = tuple(row(place, fix) for place, fix in enumerate(fixes, start=1))
    return Table(title, (">", "", "peak>", "step>", "recipe"), rows)


def _lines(fix: Forecast) -> Iterator[str]:
    job, recipe = fix.job, fix.recipe
    if recipe.parallel or recipe.attention in ("flash", "efficient"):  # `apply` takes these only from a plan.
        flags = " ".join([*flags_of(job, only_changed=True), recipe_flags(recipe)])
        yield f"memfit train {shlex.quote(job.model)} {flags} --data FILE --output DIR"
        if not recipe.parallel:
            yield "# Or save the first fix with -o plan.json, for memfit.apply(model, 'plan.json')."
        return
    if recipe.alloc_conf:
        yield f"os.environ['PYTORCH_ALLOC_CONF'] = {recipe.alloc_conf!r}  # Before the GPU is first used."
    if job.precision in ("bf16", "fp16"):
        yield f"# Load the model in {job.precision}."
    if recipe.attention in ("eager", "sdpa"):
        yield f"model.set_attn_implementation({recipe.attention!r})"
    if savers := _savers(recipe):
        yield f"memfit.apply(model, {savers})"
    options = trainer_options(Plan.of(Advice(Goal(), (fix,))))
    changed = (f"{name}={value!r}" for name, value in options.items() if _TRAINER_DEFAULTS.get(name, ...) != value)
    yield f"TrainingArguments({', '.join(changed)}, ...)"
    if "optimizer" in recipe.offload:
        yield "Trainer(model, optimizers=(optimizer, None), ...)"


def _savers(recipe: Recipe) -> str:
    options = {"attention": recipe.attention} if recipe.attention in ("windowed", "dense") else {}
    options |= {name: getattr(recipe, name) for name in (*_SAVERS, "offload") if getattr(recipe, name)}
    words = [f"{name}={value!r}" for name, value in options.items()]
    return ", ".join(words + ["optimizer=optimizer"] * ("optimizer" in recipe.offload))


# JOINED: A memory snapshot's part of the report of `memfit explain`, or two of them side by side.

_ROWS_SHOWN = 8


def snapshot_view(summaries: Sequence[SnapshotSummary]) -> list[Section]:
    return list(_one(summaries[0]) if len(summaries) == 1 else _two(*summaries))


def _one(summary: SnapshotSummary) -> Iterator[Section]:
    rows = [(name, format_bytes(size)) for name, size in _figures(summary).items()]
    others = (each for each in summary.peak_bytes_by_device.items() if each[0] != summary.device_index)
    rows += [(f"Peak allocated on device {index}", format_bytes(size)) for index, size in others]
    yield Table(f"Measured on device {summary.device_index}, over {summary.events:,} events", ("", ">"), tuple(rows))
    if summary.peak_allocated_bytes:
        yield top_shares("By kind, at the peak", summary.bytes_by_kind)
        yield top_shares("By stack, at the peak", _by_place(summary))
        yield OnPage((_holders(summary),))
    if any(point.allocated_bytes for point in summary.timeline):
        title = f"Through the recording. The peak is at {summary.peak_where or 'its start'}"
        yield Timeline(title, summary.timeline, names_phases=False)
    if summary.growth:
        yield _growth(summary.growth)
    if summary.replays:
        outcomes = {None: "", True: "serves the failed request", False: "runs out"}
        replays = tuple(
            (
                (each.alloc_conf or "default") + " (as recorded)" * (each is summary.replays[0]),
                format_bytes(each.peak_reserved_bytes),
                outcomes[each.serves_failed_request],
            )
            for each in summary.replays
        )
        yield Table("Replayed from an empty cache, predicted", ("settings", "peak reserved>", ""), replays)


def _two(first: SnapshotSummary, second: SnapshotSummary) -> Iterator[Section]:
    yield _beside_snapshot(
        f"Measured: {first.file}, then {second.file}", _figures(first), _figures(second), ranks=False
    )
    yield _beside_snapshot("By kind, at each peak", first.bytes_by_kind, second.bytes_by_kind)
    yield _beside_snapshot("By stack, at each peak", _by_place(first), _by_place(second))
    drawn = (each for each in (first, second) if any(point.allocated_bytes for point in each.timeline))
    reach_bytes = max(first.peak_reserved_bytes, second.peak_reserved_bytes)
    charts = (Timeline(f"Through {each.file}", each.timeline, False, reach_bytes=reach_bytes) for each in drawn)
    yield OnPage(tuple(charts))


def _figures(summary: SnapshotSummary) -> dict[str, int]:
    return {
        "Peak allocated": summary.peak_allocated_bytes,
        "Peak reserved": summary.peak_reserved_bytes,
        "Allocated at the start": summary.start_allocated_bytes,
        "Allocated at the end": summary.end_allocated_bytes,
        "Reserved at the end": summary.end_reserved_bytes,
        "Of that, stranded in split segments": summary.stranded_bytes,
        "Largest free block": summary.largest_free_bytes,
    }


def _by_place(summary: SnapshotSummary) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for holder in summary.holders:
        sizes[holder.where] += holder.size_bytes
    return dict(sizes.most_common()) | (
        {"(smaller holders)": rest} if (rest := summary.peak_allocated_bytes - sizes.total()) > 0 else {}
    )


def _holders(summary: SnapshotSummary) -> Tree:
    def of_kind(kind: str, size_bytes: int) -> Branch:
        holders = (each for each in summary.holders if each.kind == kind)
        places = tuple(Branch(each.where, each.size_bytes, f"blocks: {each.blocks:,}") for each in holders)
        return Branch(kind, size_bytes, branches=places)

    kinds = tuple(of_kind(*item) for item in summary.bytes_by_kind.items())
    return Tree(
        "The largest holders of each kind, at the peak", Branch("Allocated", summary.peak_allocated_bytes, "", kinds)
    )


def _growth(growth: Growth) -> Table:
    rows = [("Each step, after the first", _change(growth.bytes_per_step))]
    rows += [(f"Kept from {each.where}", _change(each.size_bytes)) for each in growth.holders[:3] if growth.is_steady]
    return Table(f"Growth over {len(growth.allocated_bytes)} repeats of the same requests", ("", ">"), tuple(rows))


def _beside_snapshot(title: str, first: Mapping[str, int], second: Mapping[str, int], ranks: bool = True) -> Table:
    changes = {name: second.get(name, 0) - first.get(name, 0) for name in (*first, *second)}
    names = sorted(changes, key=lambda name: -abs(changes[name]))[:_ROWS_SHOWN] if ranks else list(changes)
    rows = tuple(
        (name, format_bytes(first.get(name, 0)), format_bytes(second.get(name, 0)), _change(changes[name]))
        for name in names
    )
    return Table(title, ("", "first>", "second>", "change>"), rows)


def _change(size_bytes: int) -> str:
    return "+" * (size_bytes > 0) + format_bytes(size_bytes)
