"""The report of `memfit plan`: the winner, what else there is, and the lines that use it."""

import dataclasses
import shlex
from collections.abc import Iterator
from operator import attrgetter

from memfit.core.calibration import Calibration
from memfit.core.catalogue import devices
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.plan import Advice, Plan, Sketch, TradeOff
from memfit.core.trainer_options import suits_trainer, trainer_optim
from memfit.core.units import format_bytes, format_seconds
from memfit.reports import estimate
from memfit.reports.estimate import drilldown
from memfit.reports.flags import flags_of, spell_options
from memfit.reports.pipeline import pipeline_view
from memfit.reports.view import (
    STEP_TIME,
    WHOLE_DEVICE,
    Block,
    Cell,
    Code,
    Headline,
    Notes,
    OnPage,
    Plot,
    Point,
    Section,
    Series,
    Status,
    Table,
    notes,
)

_USUAL = {"--attention sdpa", "--grad-accum 1", "--optimizer-impl fused"}
_SKETCHES_SHOWN = 400


def plan_view(advice: Advice, file: str | None) -> list[Section]:
    best = advice.results[0]
    cautioned = dataclasses.replace(best, warnings=(*advice.warnings, *best.warnings))
    blocks: list[Section] = [_headline(advice), *estimate.warning_notes([cautioned])]
    blocks += pipeline_view(best)
    if len(advice.results) > 1:
        blocks.append(_devices(advice) if advice.results[1].device.name != best.device.name else _recipes(advice))
    blocks.append(OnPage(tuple(_candidates(advice))))
    if best.verdict == "does-not-fit":
        blocks += [estimate.peaks(best), estimate.by_kind(best), OnPage((estimate.timeline(best), drilldown(best)))]
    if advice.trade_offs:
        blocks.append(trade_off_table(advice))
    if best.is_worth_trying:
        blocks += [*uses(Plan.of(advice), file), estimate.closer_look(best, "the winner")]
    return [*blocks, *notes("Notes", advice.notes), *estimate.job_notes([best])]


def saved_plan_view(plan: Plan) -> list[Section]:
    """A plan's file keeps only a summary of the search that made it."""
    forecast, device = plan.forecast, plan.devices[0]
    needs = f"{format_bytes(forecast.peak_device_bytes)} of {format_bytes(device.memory_bytes)}"
    step = f", and {format_seconds(forecast.step_seconds)} a step" if forecast.step_seconds else ""
    details = f"  {recipe_flags(plan.recipe)}", f"When it was made, it was predicted to need {needs}{step}."
    return [
        Headline(forecast.verdict, f"A plan for {plan.job.model} on {device.name}:", details),
        *notes("Warnings", plan.warnings, urgent=True),
        Notes("Job", (estimate.describe_model(plan.model), " ".join(flags_of(plan.job)))),
    ]


def refusal(advice: Advice) -> str:
    headline = _headline(advice)
    ways = [f"{spell_options(each.options)} would fit." for each in advice.trade_offs if each.makes_it_fit]
    return " ".join([headline.text, *headline.details, *ways])


def recipe_flags(recipe: Recipe) -> str:
    flags = [flag for flag in flags_of(recipe) if flag not in _USUAL]
    is_implied = recipe.checkpoint_blocks or recipe.checkpoint_mode
    implied = {*["--checkpointing"] * bool(is_implied), *["--tiling"] * bool(recipe.tile_tokens)}
    return " ".join(flag for flag in flags if flag not in implied)


def calibration_view(calibration: Calibration) -> list[Block]:
    speed = calibration.speed
    products = ((name.partition("/")[2], rate) for name, rate in speed.work_per_second.items() if "product/" in name)
    rows = [(f"Matrix products, {dtype}", f"{rate / 1e9:,.0f}", "GFLOP/s") for dtype, rate in products]
    rates = {"Memory": speed.memory_bytes_per_second, "To the host": speed.link_bytes_per_second}
    rows += [(name, f"{rate / 1e9:,.1f}", "GB/s") for name, rate in rates.items() if rate]
    rows.append(("Overhead of each op", f"{speed.launch_seconds * 1e6:.1f}", "microseconds"))
    use = "To predict for this device on another machine, copy the file to the same folder there."
    return [
        Table(f"Measured on {calibration.device}", ("", ">", ""), tuple(rows)),
        Notes("Saved", (calibration.file, f"Times will be predicted from {speed.basis}.", use)),
    ]


def _headline(advice: Advice) -> Headline:
    best, goal = advice.results[0], advice.goal
    name, is_list = estimate.devices_of(best), any(each.device.name != best.device.name for each in advice.results)
    verdict = estimate.headline(best)
    if best.verdict == "unknown":
        return Headline("unknown", f"No recipe is known to fit on {name}.", verdict.details)
    if not best.is_worth_trying:
        leanest = f"The leanest recipe tried is {recipe_flags(best.recipe)}" + (
            f", at {best.seq:,} tokens." if goal.maximize == "seq" else "."
        )
        details = leanest, verdict.text, *_dead_ends(advice)
        return Headline(best.verdict, f"No recipe fits {'any of these devices' if is_list else f'on {name}'}.", details)
    if best.verdict == "tight":
        size = f", at {best.seq:,} tokens," if goal.maximize == "seq" else ""
        text = f"No recipe leaves the safety margin on {name}. This one{size} comes nearest, and is tight."
    elif goal.maximize == "seq":
        text = f"The longest length that fits on {name} is {best.seq:,} tokens."
    elif goal.maximize == "batch":
        text = f"The largest micro-batch that fits on {name} is {best.batch:,}."
    else:
        text = f"The smallest of these devices that fits is {name}." if is_list else f"The fastest recipe on {name}:"
    needs = f"It needs {format_bytes(best.peak_device_bytes)} of {format_bytes(best.device.memory_bytes)}"
    needs += " on each" * (best.world_size > 1)
    if best.recipe.offload and best.peak_host_bytes:
        needs += f", and {format_bytes(best.peak_host_bytes)} of the host's RAM"
    step = f"A step of {best.recipe.global_batch:,} is predicted to take {_time(best)}."
    changed = [f"As allowed, it changes what is learned: {spell_options(advice.taken)}."] * bool(advice.taken)
    return Headline(best.verdict, text, (f"  {recipe_flags(best.recipe)}", f"{needs}. {step}", *changed))


def _dead_ends(advice: Advice) -> Iterator[str]:
    best = advice.results[0]
    if best.peak_site.phase == "evaluation":
        yield "The peak is in evaluation, which no recipe lowers enough. Lower --eval-batch, or --eval-examples."
    if best.device.backend == "cpu":
        usable_share = 1 - best.margin_bytes / best.device.memory_bytes
        yield f"A --memory of {format_bytes(int(best.peak_device_bytes / usable_share) + 1)} would do."
    elif best.out_of_memory:
        cards = sorted(devices(), key=lambda card: card.memory_bytes)
        enough = [card.name for card in cards if card.usable_bytes > best.peak_reserved_bytes + best.margin_bytes]
        if enough:
            yield f"A larger card would do. Give several, as in --device {','.join(enough[:3])}, to find the smallest."


def _recipes(advice: Advice) -> Table:
    def row(place: int, forecast: Forecast) -> tuple[str, ...]:
        return str(place), format_bytes(forecast.peak_device_bytes), _time(forecast), recipe_flags(forecast.recipe)

    rows = tuple(row(place, each) for place, each in enumerate(advice.results, start=1))
    return Table("The winner and the runners-up, predicted", (">", "memory>", "step>", "recipe"), rows)


def _devices(advice: Advice) -> Table:
    def row(each: Forecast) -> tuple[Cell, ...]:
        needs = f"{format_bytes(each.peak_device_bytes)} of {format_bytes(each.device.memory_bytes)}"
        length = f"--seq {each.seq} " * (advice.goal.maximize == "seq")
        step, recipe = (_time(each), length + recipe_flags(each.recipe)) if each.is_worth_trying else ("", "")
        return each.device.name, Status(each.verdict), needs, step, recipe

    columns = "device>", "verdict", "memory>", "step>", "recipe"
    return Table("Each device's best, predicted", columns, tuple(map(row, advice.results)))


def _candidates(advice: Advice) -> Iterator[Plot]:
    def point(each: Forecast | Sketch, label: str = "", is_unmaterialised: bool = False) -> Point:
        figures = f"{format_bytes(each.peak_device_bytes)}, {format_seconds(each.step_seconds or 0)}"
        hint = f"{recipe_flags(each.recipe)}\n{figures}"
        return Point(each.step_seconds or 0, each.peak_device_bytes, hint, label, is_unmaterialised)

    best = advice.results[0]
    is_list = any(each.device.name != best.device.name for each in advice.results)
    first, *others = (
        point(each, each.device.name if is_list else str(place), not each.is_worth_trying)
        for place, each in enumerate(advice.results, start=1)
    )
    confirmed = [each.recipe for each in advice.results]
    sketched = tuple(
        point(each) for each in sorted(advice.sketches, key=attrgetter("step_seconds")) if each.recipe not in confirmed
    )[:_SKETCHES_SHOWN]
    series = (
        Series("weighed on a shortened model", sketched, "faint"),
        Series("the winner" if best.is_worth_trying else "the leanest", (first,), "apart"),
        Series("other devices" if is_list else "runners-up", tuple(others), "apart"),
    )
    if others or sketched:
        axes, limit = (STEP_TIME, WHOLE_DEVICE), estimate.limit_of(best)
        drawn = tuple(each for each in series if each.points)
        caption = "Rest the pointer on a mark for its recipe."
        caption += f" Grey marks are for {best.device.name}, and leave fragmentation out." * bool(sketched)
        caption += " A winner must also leave the safety margin under the limit." * (not is_list)
        yield Plot("The candidates by memory and time, predicted", *axes, drawn, () if is_list else (limit,), caption)


def trade_off_table(advice: Advice) -> Table:
    is_stuck = advice.results[0].verdict != "fits"

    def row(each: TradeOff) -> tuple[str, ...]:
        memory = f"{'-' if each.saved_bytes >= 0 else '+'}{format_bytes(abs(each.saved_bytes))}"
        outcome = ["fits" if each.makes_it_fit else "not enough"] * is_stuck
        return spell_options(each.options), memory, f"{each.speedup:.2f} x", *outcome, ",".join(each.changes)

    title = (
        "What would change the answer, and what is learned"
        if is_stuck
        else "Not taken, since they change what is learned"
    )
    columns = "with the same recipe", "memory, about>", "speed>", *[""] * is_stuck, "--allow"
    return Table(title, columns, tuple(map(row, advice.trade_offs)))


def _time(forecast: Forecast) -> str:
    return format_seconds(forecast.step_seconds or 0)


# JOINED: The lines that put a plan to use: with `memfit train`, and in the user's own code.

_PEFT_TASKS = {"sequence-classification": "SEQ_CLS", "question-answering": "QUESTION_ANS"}


def uses(plan: Plan, file: str | None) -> Iterator[Code]:
    job, recipe, name = plan.job, plan.recipe, file or "plan.json"
    saved = f"Saved in {file}. Train with it" if file else f"Add -o {name} to save it. Then train with it"
    folder = "MODEL " * (job.model == plan.model.architecture)  # It was built from a config, and has no name.
    yield Code(saved, (f"memfit train {folder}--plan {shlex.quote(name)} --data FILE --output DIR",))
    if not suits_trainer(recipe):
        return
    settings = [f'os.environ["PYTORCH_ALLOC_CONF"] = "{recipe.alloc_conf}"  # Before the GPU is first used.']
    needs_optimizer = "optimizer" in recipe.offload or recipe.step_in_backward
    lines = [*settings * bool(recipe.alloc_conf), *_model_lines(job)]
    lines.append(f"memfit.apply(model, {name!r}{', optimizer=optimizer' * needs_optimizer})")
    if not recipe.step_in_backward:
        optimizers = ", optimizers=(optimizer, None)" * (needs_optimizer or trainer_optim(plan) is None)
        lines.append(f"Trainer(model, memfit.training_arguments({name!r}, output_dir='out'){optimizers}, ...)")
    if recipe.devices > 1:
        lines.append(f"# Start {recipe.devices} processes, with torchrun or accelerate launch.")
    length = f" of up to {job.seq:,} tokens" if job.seq else ""
    lines.append(f"# In a loop of your own: micro-batches of {recipe.batch}{length}, {recipe.grad_accum} to a step.")
    yield Code("Or in your own code", tuple(lines))


def _model_lines(job: Job) -> Iterator[str]:
    if job.quantize:
        yield f"# Load the model in {job.quantize}" + (
            ", with no upcast." if job.no_upcast else ", and prepare it for k-bit training."
        )
    elif job.precision in ("bf16", "fp16"):
        yield f"# Load the model in {job.precision}."
    if job.lora:
        targets = "all-linear" if job.lora_targets == ("all-linear",) else list(job.lora_targets)
        options = {"r": job.lora, "target_modules": targets, "lora_alpha": job.lora_alpha}
        options |= {"lora_dropout": job.lora_dropout, "modules_to_save": list(job.lora_extra_modules)}
        options["task_type"] = _PEFT_TASKS.get(str(job.task))
        arguments = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
        yield f"model = peft.get_peft_model(model, peft.LoraConfig({arguments}))  # Unless it has them."
