"""What `memfit explain` adds with a model: the simulated failure beside the real one, and the fixes."""

import dataclasses
import shlex
from collections.abc import Iterator

from memfit.core.diagnosis import Diagnosis, Match, Reproduction
from memfit.core.forecast import Forecast
from memfit.core.job import Recipe
from memfit.core.plan import Advice, Goal, Plan
from memfit.core.trainer_options import trainer_options
from memfit.core.units import format_bytes, format_seconds
from memfit.reports import estimate
from memfit.reports.flags import flags_of, spell_options
from memfit.reports.plan import recipe_flags, trade_off_table
from memfit.reports.view import Cell, Code, Headline, Notes, Section, Status, Table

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
