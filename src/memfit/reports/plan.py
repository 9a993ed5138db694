"""The report of `memfit plan`: the best recipe, the alternatives, and the lines that put it to use."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from memfit.core.catalogue import devices
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.plan import Advice, Plan, Requirement, Sketch, TradeOff, can_train, requirements
from memfit.core.trainer_options import library_options, suits_trainer, trainer_optim
from memfit.core.units import format_bytes, format_seconds
from memfit.reports import estimate, view
from memfit.reports.flags import flags_of, recipe_flags, spell_options
from memfit.reports.pipeline import pipeline_view
from memfit.reports.view import Cell, Code, Headline, Notes, OnPage, Plot, Point, Section, Series, Status, Table

_SKETCHES_SHOWN = 400
_BASES = {"simulated": "simulated", "shortened": "a few blocks", "bound": "a bound", None: ""}
_PEFT_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForQuestionAnswering": "QUESTION_ANS"}


def plan_view(advice: Advice, file: str | None) -> Iterator[Section]:
    best = advice.results[0]
    yield _headline(advice)
    yield estimate.warnings([best], *advice.warnings)
    yield from pipeline_view(best)
    if len(advice.results) > 1:
        yield _devices(advice) if _compares_devices(advice) else _recipes(advice)
    yield from _layouts(advice)
    yield from _candidates(advice)
    if best.verdict == "does-not-fit":
        yield from (estimate.peaks(best), estimate.by_kind(best))
        yield OnPage((estimate.timeline(best), estimate.drilldown(best)))
    if advice.trade_offs:
        yield trade_off_table(advice.trade_offs, best, with_allow=True)
    if best.is_worth_trying:
        yield from install_lines(requirements(advice.results))
        yield from _uses(Plan.of(advice), file)
        yield estimate.closer_look(best, "the best recipe")
    yield Notes("Notes", advice.notes)
    yield from estimate.job_notes([best])


def saved_plan_view(plan: Plan) -> Iterator[Section]:
    """A plan's file keeps only a summary of the search that made it."""
    forecast, device = plan.forecast, plan.devices[0]
    needs = estimate.size_of(forecast.peak_device_bytes, device.memory_bytes)
    step = f", and {format_seconds(forecast.step_seconds)} a step" if forecast.step_seconds else ""
    details = f"  {recipe_flags(plan.recipe)}", f"When it was made, it was predicted to need {needs}{step}."
    caveats = [] if can_train(plan.recipe) else [untrainable(plan.recipe)]
    yield Headline(forecast.verdict, f"A plan for {plan.job.model} on {device.name}:", (*details, *caveats))
    yield Notes("Warnings", plan.warnings, urgent=True)
    yield from install_lines(plan.packages)
    yield Notes("Job", (estimate.describe_model(plan.model), flags_of(plan.job)))


def refusal(advice: Advice) -> str:
    """The headline on one line, for an error or a warning."""
    headline = _headline(advice)
    ways = [f"{spell_options(each.options)} would fit." for each in advice.trade_offs if each.makes_it_fit]
    return " ".join([headline.text, *headline.details, *ways])


def _compares_devices(advice: Advice) -> bool:
    return len({each.device.name for each in advice.results}) > 1


def _headline(advice: Advice) -> Headline:
    best, maximized, is_list = advice.results[0], advice.goal.maximize, _compares_devices(advice)
    name, verdict = estimate.devices_of(best), estimate.headline(best)
    length = f" at {best.seq:,} tokens" if maximized == "seq" else ""
    if best.verdict == "unknown":
        return Headline("unknown", f"No recipe is known to fit on {name}.", verdict.details)
    if not best.is_worth_trying:
        least = f"The recipe that needs the least memory is {recipe_flags(best.recipe)}{length}."
        text = f"No recipe fits {'any of these devices' if is_list else f'on {name}'}."
        return Headline(best.verdict, text, (least, verdict.text, *_ways_out(best)))
    if best.verdict == "tight":
        text = f"No recipe clears the safety margin on {name}. This one comes nearest{length}, and is tight."
    elif maximized == "seq":
        text = f"The longest sequence length that fits on {name} is {best.seq:,} tokens."
    elif maximized == "batch":
        text = f"The largest micro-batch that fits on {name} is {best.batch:,}."
    else:
        text = f"The smallest of these devices that fits is {name}." if is_list else f"The fastest recipe on {name}:"
    needs = f"It needs {_memory(best)}" + " on each" * (best.world_size > 1)
    if best.recipe.offload and best.peak_host_bytes:
        needs += f", and {format_bytes(best.peak_host_bytes)} of host RAM"
    step = f"A step with a global batch of {best.recipe.global_batch:,} is predicted to take {step_time(best)}."
    details = [f"  {recipe_flags(best.recipe)}", f"{needs}. {step}"]
    if packages := requirements([best]):
        details.append(f"It uses {' and '.join(map(_with_release, packages))}, which must be installed where it runs.")
    if not can_train(best.recipe):
        details.append(untrainable(best.recipe))
    if advice.taken:
        details.append(f"As --allow permits, it changes what is learned: {spell_options(advice.taken)}.")
    return Headline(best.verdict, text, details)


def _ways_out(best: Forecast) -> Iterator[str]:
    if best.peak_site.phase == "evaluation":
        yield "The peak is in evaluation, which no recipe lowers enough. Lower --eval-batch, or --eval-examples."
    if best.device.backend == "cpu":
        usable_share = 1 - best.margin_bytes / best.device.memory_bytes
        yield f"It would fit with a --memory of {format_bytes(int(best.peak_device_bytes / usable_share) + 1)}."
    elif best.out_of_memory:
        gpus = sorted(devices(), key=attrgetter("memory_bytes"))
        if enough := [gpu.name for gpu in gpus if gpu.usable_bytes > best.peak_reserved_bytes + best.margin_bytes]:
            yield f"It would fit a larger GPU. To find the smallest, give several: --device {','.join(enough[:3])}"


def _recipes(advice: Advice) -> Table:
    rows = [
        (str(place), format_bytes(each.peak_device_bytes), step_time(each), recipe_flags(each.recipe))
        for place, each in enumerate(advice.results, start=1)
    ]
    return Table("The best recipe and the runners-up, predicted", (">", "memory>", "step>", "recipe"), rows)


def _devices(advice: Advice) -> Table:
    def row(each: Forecast) -> tuple[Cell, ...]:
        length = f"--seq {each.seq} " * (advice.goal.maximize == "seq")
        step, recipe = (step_time(each), length + recipe_flags(each.recipe)) if each.is_worth_trying else ("", "")
        return each.device.name, Status(each.verdict), _memory(each), step, recipe

    columns = "device>", "verdict", "memory>", "step>", "recipe"
    return Table("Each device's best recipe, predicted", columns, [row(each) for each in advice.results])


def _layouts(advice: Advice) -> Iterator[Table]:
    """JSON also has the more complex ones that a bound or a refusal ruled out."""
    shown = (
        each
        for each in advice.layouts
        if each.is_simpler or each.reason in ("not-installed", "not-tried") or each.basis in ("simulated", "shortened")
    )
    rows = []
    for (reason, text), alike in groupby(shown, key=lambda each: (each.reason, each.text)):
        group = list(alike)
        flags = (spell_options({**each.options, "devices": None}) for each in group)
        rows.append((", or ".join(flags), f"{reason.replace('-', ' ').capitalize()}. {text}", _BASES[group[0].basis]))
    if rows:
        yield Table("The other layouts, each at its best", ("layout", "why not", "from"), rows)


def untrainable(recipe: Recipe) -> str:
    what = "expert parallelism" if recipe.expert_parallel else "DeepSpeed's ZeRO"
    return f"`memfit train` cannot run {what}: set it up in your own trainer."


def _candidates(advice: Advice) -> Iterator[Plot]:
    def point(each: Forecast | Sketch, label: str = "", is_outlined: bool = False) -> Point:
        hint = f"{recipe_flags(each.recipe)}\n{format_bytes(each.peak_device_bytes)}, {step_time(each)}"
        return Point(each.step_seconds or 0, each.peak_device_bytes, hint, label, is_outlined)

    best, is_list = advice.results[0], _compares_devices(advice)
    first, *others = (
        point(each, each.device.name if is_list else str(place), not each.is_worth_trying)
        for place, each in enumerate(advice.results, start=1)
    )
    confirmed, sketches = (
        [each.recipe for each in advice.results],
        sorted(advice.sketches, key=attrgetter("step_seconds")),
    )
    rough = [point(each) for each in sketches if each.recipe not in confirmed][:_SKETCHES_SHOWN]
    series = (
        Series("estimated from a few layers", rough, "faint"),
        Series("best" if best.is_worth_trying else "least memory", [first], "apart"),
        Series("other devices" if is_list else "runners-up", others, "apart"),
    )
    if others or rough:
        caption = "Hover over a mark for its recipe."
        caption += f" Grey marks are for {best.device.name}, and leave fragmentation out." * bool(rough)
        caption += " To fit, a recipe must also stay a safety margin below the limit." * (not is_list)
        drawn, limits = [each for each in series if each.points], [] if is_list else [estimate.limit_of(best)]
        title = "The candidates by memory and time, predicted"
        yield Plot(title, view.STEP_TIME, view.WHOLE_DEVICE, drawn, limits, caption)


def trade_off_table(trade_offs: tuple[TradeOff, ...], best: Forecast, with_allow: bool) -> Table:
    def row(each: TradeOff) -> tuple[str, ...]:
        memory = f"{'-' if each.saved_bytes >= 0 else '+'}{format_bytes(abs(each.saved_bytes))}"
        outcome = [] if best.fits else ["fits" if each.makes_it_fit else "not enough"]
        allow = [",".join(each.changes)] * with_allow
        return spell_options(each.options), memory, f"{each.speedup:.2f} x", *outcome, *allow

    title = "Not used, because they change" if best.fits else "What would change the answer, but also"
    columns = "with the same recipe", "memory, about>", "speed>", *[""] * (not best.fits), *["--allow"] * with_allow
    return Table(f"{title} what the model learns", columns, [row(each) for each in trade_offs])


def step_time(forecast: Forecast | Sketch) -> str:
    return format_seconds(forecast.step_seconds or 0)


def _memory(forecast: Forecast) -> str:
    return estimate.size_of(forecast.peak_device_bytes, forecast.device.memory_bytes)


def _uses(plan: Plan, file: str | None) -> Iterator[Code]:
    """The lines that put a plan to use: with `memfit train`, and in the user's own code."""
    job, recipe, name = plan.job, plan.recipe, file or "plan.json"
    saved = f"Saved in {file}. Train with it" if file else f"Add -o {name} to save it. Then train with it"
    if not can_train(recipe):
        check = f"memfit estimate --device {plan.devices[0].name} -- YOUR COMMAND"
        yield Code(f"Saved in {file}. " * bool(file) + "Once your trainer has these settings, check it", [check])
        return
    folder = "MODEL " * (job.model == plan.model.architecture)  # It was built from a config, and has no name.
    yield Code(saved, [f"memfit train {folder}--plan {shlex.quote(name)} --data FILE --output DIR"])
    if not suits_trainer(recipe):
        return
    needs_optimizer = "optimizer" in recipe.offload or recipe.step_in_backward
    lines = [*allocator_lines(recipe.alloc_conf), *_model_lines(job, plan.model.architecture)]
    lines.append(f"memfit.apply(model, {name!r}{', optimizer=optimizer' * needs_optimizer})")
    if not recipe.step_in_backward:
        optimizers = ", optimizers=(optimizer, None)" * (needs_optimizer or trainer_optim(plan) is None)
        lines.append(f"Trainer(model, memfit.training_arguments({name!r}, output_dir='out'){optimizers}, ...)")
        lines += _library_lines(plan)
    if recipe.devices > 1:
        lines.append(f"# Start {recipe.devices} processes, with torchrun or accelerate launch.")
    length = f" of up to {job.seq:,} tokens" if job.seq else ""
    lines.append(
        f"# In your own loop: micro-batches of {recipe.batch}{length}, {recipe.grad_accum} per optimizer step."
    )
    yield Code("Or in your own code", lines)


def install_lines(packages: Sequence[Requirement]) -> Iterator[Code]:
    lines = [
        f"{each.install}  # For {each.flag}." + f" Simulated: {each.release}." * bool(each.release) for each in packages
    ]
    yield from [Code("Install where the job runs", lines)] * bool(lines)


def _with_release(package: Requirement) -> str:
    return f"{package.name} {package.release or ''}".strip()


def _library_lines(plan: Plan) -> Iterator[str]:
    words = [f"{name}=True" for name, value in library_options(plan).items() if value]
    if words:
        yield f"# Those arguments have {' and '.join(words)}."
    if plan.recipe.attention == "flash-attn":
        yield "# apply sets attn_implementation='flash_attention_2'."


def allocator_lines(alloc_conf: str) -> list[str]:
    return [f"os.environ['PYTORCH_ALLOC_CONF'] = {alloc_conf!r}  # Before the GPU is first used."] if alloc_conf else []


def _model_lines(job: Job, architecture: str) -> Iterator[str]:
    if job.quantize:
        how = "with no upcast" if job.no_upcast else "and prepare it for k-bit training"
        yield f"# Load the model in {job.quantize}, {how}."
    elif job.precision in ("bf16", "fp16"):
        yield f"# Load the model in {job.precision}."
    if job.lora:
        targets = "all-linear" if job.lora_targets == ("all-linear",) else list(job.lora_targets)
        options = {"r": job.lora, "target_modules": targets, "lora_alpha": job.lora_alpha}
        options |= {"lora_dropout": job.lora_dropout, "modules_to_save": list(job.lora_extra_modules)}
        options["task_type"] = next((kind for head, kind in _PEFT_TASKS.items() if head in architecture), None)
        arguments = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
        yield f"model = peft.get_peft_model(model, peft.LoraConfig({arguments}))  # Unless it already has adapters."
