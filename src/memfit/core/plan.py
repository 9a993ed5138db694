"""What the planner is asked (Goal), all that it found (Advice), and the answer that can be kept (Plan).

A plan's file is JSON that a person can read and edit, so whatever is wrong with one is refused by field.
"""

# ruff: noqa: RUF009

import dataclasses
import importlib.metadata
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from memfit.core.catalogue import find_device
from memfit.core.data import Data
from memfit.core.device import Device, Links
from memfit.core.errors import InputError, suggest
from memfit.core.forecast import Forecast, ModelSummary, Verdict
from memfit.core.job import STRATEGIES, Job, Recipe, reconcile
from memfit.core.limits import check_config, check_tokens
from memfit.core.options import COUNT, flag, one_of, read_options, read_values, some_of
from memfit.core.packages import FLASH_ATTN, Package, packages_of
from memfit.core.partition import Partition
from memfit.core.result import Result
from memfit.core.storing import read_versioned, write_json
from memfit.core.units import parse_bytes, parse_count

Change = Literal["precision", "adamw-8bit", "lora", "nf4", "seq"]
Maximized = Literal["seq", "batch"]
Library = Literal["liger", "cce", "flash-attn", "compile"]
Loss = Literal["does-not-fit", "slower", "no-clear-gain", "does-not-divide", "refused", "not-installed", "not-tried"]
Basis = Literal["simulated", "shortened", "bound"]
File = str | os.PathLike[str]

FORMAT = 1
_REQUIRED = ("format", "global_batch", "job", "recipe", "devices", "model", "forecast")
_OPTIONAL = ("data", "warnings", "config", "peculiarity", "partition", "packages")
_IMPLIED_BY = {"checkpointing": "checkpoint_blocks, checkpoint_mode or offload", "tiling": "tile_tokens"}
_DEVICE_SIZES = ("memory_bytes", "context_bytes", "host_memory_bytes")
_STAND_IN_RELEASES = {FLASH_ATTN: "2.8.3"}


@dataclass(frozen=True)
class Goal:
    global_batch: int | None = flag(
        None,
        COUNT,
        "Examples in each optimizer step: batch size x gradient accumulation x devices. The planner never changes it.",
    )
    maximize: Maximized | None = flag(
        None, one_of(Maximized), "Find the longest sequence length, or the largest micro-batch, that fits."
    )
    allow: tuple[Change, ...] = flag(
        (), some_of(Change), "Changes that the planner may make although they affect what the model learns."
    )
    libraries: tuple[str, ...] = flag(
        (),
        some_of(Literal[Library, "deepspeed", "all", "none"]),
        "What the planner may add to memfit's own savers. When absent, all, but compile only if nothing else fits.",
    )

    def __post_init__(self) -> None:
        read_options(self)
        if "none" in self.libraries and len(self.libraries) > 1:
            raise InputError("--libraries none rules them all out. Give it alone, or name those that may be used.")

    def may_use(self, library: Library | Literal["deepspeed"]) -> bool:
        return not self.libraries or "all" in self.libraries or library in self.libraries

    def check_shares(self, devices: int) -> None:
        if self.global_batch and self.global_batch % devices:
            below = self.global_batch // devices * devices
            choices = " or ".join(str(size) for size in (below, below + devices) if size)
            raise InputError(
                f"{devices} devices cannot share a global batch of {self.global_batch} evenly, and uneven shares "
                f"would weigh examples differently. Give --global-batch {choices}."
            )


@dataclass(frozen=True)
class FoundJob:
    """What a Trainer is set up to do."""

    job: Job
    config: dict[str, Any]
    global_batch: int
    warnings: tuple[str, ...]
    peculiarity: str | None = None
    """What it does that no job describes, so that only a simulation of the trainer itself can confirm a plan."""
    held_out_examples: int = 0
    unmeasured: tuple[str, ...] = ()
    """Fields of the job that data which was read only in part leaves open, and that the user must give."""
    libraries: dict[str, Any] = field(default_factory=dict)
    """The fields of a recipe for the kernels and the compiler that it uses already."""

    def on(self, devices: int) -> Job:
        """Trainer gathers every device's outputs onto each, so what it keeps for the metrics grows that much faster."""
        kept = self.job.eval_examples
        return replace(self.job, eval_examples=kept and max(min(kept * devices, self.held_out_examples), kept))


@dataclass(frozen=True)
class TradeOff:
    """A change to what is learned, and what the same recipe would then need. It is sized on a shortened model."""

    changes: tuple[Change, ...]
    options: dict[str, Any]
    """The fields of the job that it sets."""
    saved_bytes: int
    speedup: float
    makes_it_fit: bool
    """Nothing fits without it, and a full simulation has shown that something fits with it."""


@dataclass(frozen=True)
class Sketch:
    """A recipe that the search considered. Its figures come from a shortened model, and leave fragmentation out."""

    recipe: Recipe
    peak_device_bytes: int
    step_seconds: float


class LostLayout(NamedTuple):
    """The nearest to winning of one kind of layout, and why it did not."""

    options: dict[str, Any]
    """The fields of a recipe that give it."""
    reason: Loss
    text: str
    basis: Basis | None = None
    """Where its figure comes from: a full simulation, one of a shortened model, or an arithmetic lower bound."""
    step_seconds: float | None = None
    lacking_bytes: int | None = None
    """On each GPU, with the margin."""
    is_simpler: bool = False
    """Than the winner, or as simple."""


def can_train(recipe: Recipe) -> bool:
    """ZeRO and expert parallelism are only predicted and measured."""
    return not recipe.expert_parallel and (recipe.parallel is None or STRATEGIES[recipe.parallel].trains)


@dataclass(frozen=True)
class Requirement:
    """A package that a recipe needs where it runs."""

    flag: str
    name: str
    release: str | None
    """The one that was simulated. None if the prediction does not depend on it."""
    install: str


def installed_release(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def requirements(forecasts: Sequence[Forecast]) -> tuple[Requirement, ...]:
    def release(package: Package) -> str | None:
        return _STAND_IN_RELEASES.get(package) if package.has_stand_in else installed_release(package.name)

    packages = dict.fromkeys(used for each in forecasts for used in packages_of(each.recipe, each.device.backend))
    return tuple(Requirement(each.flag, each.name, release(each), each.install_command) for each in packages)


@dataclass(frozen=True)
class Advice(Result):
    goal: Goal
    results: tuple[Forecast, ...]
    """The winner, then the runners-up or each other device's best. If nothing fits, the smallest footprint."""
    trade_offs: tuple[TradeOff, ...] = ()
    taken: dict[str, Any] = field(default_factory=dict)
    """The fields of the job that were changed, as the goal allowed."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Ways in which the user's own trainer may need more than the job that was read from it."""
    sketches: tuple[Sketch, ...] = field(default=(), repr=False)
    """JSON leaves them out."""
    packages: tuple[Requirement, ...] = ()
    """What the winner needs installed."""
    layouts: tuple[LostLayout, ...] = ()
    """On several devices, the other layouts, from the simplest up."""


@dataclass(frozen=True)
class PlanForecast:
    """What was predicted when the plan was made. An edit to the plan does not update it."""

    verdict: Verdict
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_device_bytes: int
    peak_host_bytes: int
    step_seconds: float | None


@dataclass(frozen=True)
class Plan(Result):
    job: Job
    recipe: Recipe
    devices: tuple[Device, ...]
    model: ModelSummary
    forecast: PlanForecast
    config: dict[str, Any] | None = None
    """The model's config, where it was read from a live model that its name may not describe."""
    data: Data = field(default_factory=Data)
    """How the data was read, without the training file itself."""
    warnings: tuple[str, ...] = ()
    advice: Advice | None = field(default=None, compare=False, repr=False)
    """The search that made it. It is not saved."""
    peculiarity: str | None = None
    """What its trainer does that the job does not describe."""
    packages: tuple[Requirement, ...] = ()
    """What the recipe needed installed when the plan was made."""

    @classmethod
    def of(cls, advice: Advice, config: dict[str, Any] | None = None, data: Data | None = None) -> "Plan":
        best = advice.results[0]
        peaks = best.peak_allocated_bytes, best.peak_reserved_bytes, best.peak_device_bytes, best.peak_host_bytes
        forecast = PlanForecast(best.verdict, *peaks, best.step_seconds)
        reading = replace(data.resolved(), data=None) if data and data.data else Data()
        plan = cls(best.job, best.recipe, (best.device,), best.model, forecast, config, reading, advice.warnings)
        return replace(plan, advice=advice, packages=requirements([best]))

    @staticmethod
    def load(file: File) -> "Plan":
        return load_plan(file)

    def save(self, file: File) -> None:
        path = Path(file).expanduser()
        check_replaceable(path)
        write_json(path, _fields(self))

    @property
    def global_batch(self) -> int:
        return self.recipe.global_batch


def check_replaceable(path: Path) -> None:
    """A mistyped name must not cost the user a config or a data file."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"")
        if b'"global_batch"' in start and b'"job"' in start:
            return
    raise InputError(f"{path} exists and is not a plan, so it is left as it is. Name another file.")


def _fields(plan: Plan) -> dict[str, Any]:
    """Every knob of the recipe is there to be edited. Of the job, only what is set."""
    job = {name: value for name, value in vars(plan.job).items() if value or type(value) in (int, float)}
    fields = {
        "format": FORMAT,
        "global_batch": plan.global_batch,
        "job": job,
        "recipe": {name: value for name, value in vars(plan.recipe).items() if name != "partition"},
        "devices": [_device_fields(each, plan.recipe) for each in plan.devices],
        "model": vars(plan.model),
        "forecast": vars(plan.forecast),
    }
    data = {name: value for name, value in vars(plan.data).items() if value != getattr(Data(), name)}
    partition = plan.recipe.partition and dataclasses.asdict(plan.recipe.partition)
    optional = data, plan.warnings, plan.config, plan.peculiarity, partition, [vars(each) for each in plan.packages]
    return fields | {name: value for name, value in zip(_OPTIONAL, optional, strict=True) if value}


def _device_fields(device: Device, recipe: Recipe) -> dict[str, Any]:
    sizes = {name: getattr(device, name) for name in ("name", *_DEVICE_SIZES)}
    sizes |= {} if device.margin_bytes is None else {"margin_bytes": device.margin_bytes}
    return sizes | ({"links": vars(device.links)} if recipe.devices > 1 else {})


def load_plan(plan: Plan | File) -> Plan:
    """Read a plan's file. A Plan is returned as it is."""
    if isinstance(plan, Plan):
        return plan
    if not isinstance(plan, (str, os.PathLike)):
        raise InputError(f"A plan is what memfit.plan returned, or the path of its file, not a {type(plan).__name__}.")
    fields = read_versioned(Path(plan).expanduser(), "plan", FORMAT)
    try:
        return _read(fields)
    except InputError as error:
        raise InputError(f"{os.fspath(plan)}: {error}") from None


def _read(fields: dict[str, Any]) -> Plan:
    if "results" in fields:
        raise InputError("it is the output of --json. A plan is written with -o FILE.")
    _check_keys(fields, "", [*_REQUIRED, *_OPTIONAL], _REQUIRED)
    job = _options(Job, fields["job"], "job", ["model"])
    for name, kind, words in (("model", str, "a name"), ("dense_attention", bool, "true or false")):
        if not isinstance(getattr(job, name), kind):
            raise InputError(f"job.{name}: it is {words}.")
    recipe = _recipe(fields, job)
    config = fields.get("config")
    with naming_field("config"):
        if config is not None and not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
            raise InputError('it is a model\'s config, with a "model_type".')
        check_config(config or {})
    model, forecast = _record(ModelSummary, fields, "model"), _record(PlanForecast, fields, "forecast")
    if forecast.verdict not in get_args(Verdict):
        raise InputError(f"forecast.verdict: {forecast.verdict!r} is not one. {suggest('', get_args(Verdict))}")
    data, warnings = _options(Data, fields.get("data", {}), "data"), fields.get("warnings", [])
    if not isinstance(warnings, list):
        raise InputError("warnings: it is a list of sentences.")
    peculiarity = str(fields["peculiarity"]) if fields.get("peculiarity") else None
    devices, warnings = (_device(fields["devices"]),), tuple(map(str, warnings))
    packages = _packages(fields.get("packages", []), packages_of(recipe, devices[0].backend))
    return Plan(job, recipe, devices, model, forecast, config, data, warnings, None, peculiarity, packages)


def _packages(listed: Any, used: list[Package]) -> tuple[Requirement, ...]:
    """The recipe decides which, since it may have been edited. Only their releases are the file's."""
    if not isinstance(listed, list):
        raise InputError("packages: it is a list.")
    for place, each in enumerate(listed):
        _check_keys(each, f"packages[{place}]", [known.name for known in dataclasses.fields(Requirement)], ["name"])
    releases = {str(each["name"]): str(each["release"]) if each.get("release") else None for each in listed}
    return tuple(Requirement(each.flag, each.name, releases.get(each.name), each.install_command) for each in used)


def _recipe(fields: dict[str, Any], job: Job) -> Recipe:
    recipe = _options(Recipe, fields["recipe"], "recipe", ["batch", "grad_accum"])
    for switch, others in _IMPLIED_BY.items():
        if fields["recipe"].get(switch) is False and getattr(recipe, switch):
            raise InputError(f"recipe.{switch}: it is false, and {others} switches it on. Change both.")
    if fields.get("partition") is not None and recipe.mesh.pipeline > 1:
        with naming_field("partition"):
            recipe = replace(recipe, partition=Partition.read(fields["partition"]))
    with naming_field("recipe"):
        check_tokens(*reconcile(job, recipe))
    with naming_field("global_batch"):
        if (total := parse_count(fields["global_batch"])) != recipe.global_batch:
            ranks = "recipe.devices" if recipe.copies == recipe.devices else f"{recipe.copies} data-parallel ranks"
            factors = "recipe.batch times recipe.grad_accum" + f" times {ranks}" * (recipe.copies > 1)
            raise InputError(f"it is {total}, but {factors} is {recipe.global_batch}. Change them together.")
    return recipe


def _options(schema: Any, fields: Any, section: str, required: Sequence[str] = ()) -> Any:
    names = [each.name for each in dataclasses.fields(schema) if each.name != "partition"]
    _check_keys(fields, section, names, required)
    values = {name: value for name, value in fields.items() if value is not None}
    for name, value in values.items():
        with naming_field(f"{section}.{name}"):
            read_values(schema, {name: value})
    with naming_field(section):
        return schema(**values)


def _record(schema: Any, fields: dict[str, Any], section: str) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(schema)}
    _check_keys(fields[section], section, list(types), [name for name in types if not name.endswith("seconds")])
    for name, value in fields[section].items():
        is_text = name in ("architecture", "verdict")
        if value is not None and type(value) not in ((str,) if is_text else (int, float)):
            raise InputError(f"{section}.{name}: {value!r} is not {'text' if is_text else 'a number'}.")
    return schema(**dict.fromkeys(types) | fields[section])


def _device(devices: Any) -> Device:
    if not isinstance(devices, list) or len(devices) != 1:
        raise InputError("devices: it is a list of one device. recipe.devices says how many of it there are.")
    fields = devices[0]
    _check_keys(fields, "devices[0]", ["name", *_DEVICE_SIZES, "margin_bytes", "links"], ["name"])
    links = vars(_options(Links, fields.get("links", {}), "devices[0].links"))
    sizes = {}
    for name in (*_DEVICE_SIZES, "margin_bytes"):
        with naming_field(f"devices[0].{name}"):
            value = fields.get(name)
            sizes[name] = value if value is None or (type(value) is int and value == 0) else parse_bytes(value)
    with naming_field("devices[0]"):
        card = None if fields["name"] == "custom" else str(fields["name"])
        is_as_listed = card and find_device(card).memory_bytes == sizes["memory_bytes"]
        device = find_device(card, None if is_as_listed else sizes["memory_bytes"], sizes["host_memory_bytes"], links)
    context_bytes = sizes["context_bytes"] or device.context_bytes
    return replace(device, context_bytes=context_bytes, margin_bytes=sizes["margin_bytes"])


def _check_keys(fields: Any, section: str, known: list[str], required: Sequence[str]) -> None:
    if not isinstance(fields, dict):
        raise InputError(f"{section}: it is an object, with fields such as {known[0]}.")
    prefix = f"{section}." if section else ""
    for name in fields:
        if name not in known:
            raise InputError(f"{prefix}{name}: there is no such field. {suggest(name, known)}")
    for name in required:
        if fields.get(name) is None:
            raise InputError(f"{prefix}{name}: it is missing.")


@contextmanager
def naming_field(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {re.sub(r'^--[a-z-]+: ', '', str(error))}") from None
