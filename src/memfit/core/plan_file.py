"""A Plan as JSON that a person can read and edit. Whatever is wrong with one is refused by field."""

import dataclasses
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from memfit.core.catalogue import find_device
from memfit.core.data import Data
from memfit.core.device import Device
from memfit.core.errors import InputError, suggest
from memfit.core.forecast import ModelSummary, Verdict
from memfit.core.job import Job, Recipe, reconcile
from memfit.core.limits import check_config, check_tokens
from memfit.core.links import Links
from memfit.core.partition import Partition
from memfit.core.plan import Plan, PlanForecast
from memfit.core.storing import read_versioned, write_json
from memfit.core.units import parse_bytes, parse_count

FORMAT = 1

File = str | os.PathLike[str]

_REQUIRED = ("format", "global_batch", "job", "recipe", "devices", "model", "forecast")
_IMPLIED_BY = {"checkpointing": "checkpoint_blocks, checkpoint_mode or offload", "tiling": "tile_tokens"}
_DEVICE_SIZES = ("memory_bytes", "context_bytes", "host_memory_bytes")


def save_plan(plan: Plan, file: File) -> None:
    check_replaceable(Path(file).expanduser())
    write_json(Path(file).expanduser(), plan_fields(plan))


def check_replaceable(path: Path) -> None:
    """A mistyped name must not cost the user a config or a data file."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"")
        if b'"global_batch"' in start and b'"job"' in start:
            return
    raise InputError(f"{path} exists and is not a plan, so it is left as it is. Name another file.")


def plan_fields(plan: Plan) -> dict[str, Any]:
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
    optional: dict[str, Any] = {"data": data, "warnings": plan.warnings, "config": plan.config}
    optional["peculiarity"] = plan.peculiarity
    optional["partition"] = plan.recipe.partition and dataclasses.asdict(plan.recipe.partition)
    return fields | {name: value for name, value in optional.items() if value}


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
    _check_keys(fields, "", [*_REQUIRED, "data", "warnings", "config", "partition", "peculiarity"], _REQUIRED)
    job, recipe = _options(Job, fields, "job", ["model"]), _options(Recipe, fields, "recipe", ["batch", "grad_accum"])
    for name, kind, words in (("model", str, "a name"), ("dense_attention", bool, "true or false")):
        if not isinstance(getattr(job, name), kind):
            raise InputError(f"job.{name}: it is {words}.")
    for switch in ("checkpointing", "tiling"):
        if fields["recipe"].get(switch) is False and getattr(recipe, switch):
            raise InputError(f"recipe.{switch}: it is false, and {_IMPLIED_BY[switch]} switches it on. Change both.")
    if fields.get("partition") is not None and recipe.parallel == "pipeline":
        with naming_field("partition"):
            recipe = dataclasses.replace(recipe, partition=Partition.read(fields["partition"]))
    with naming_field("recipe"):
        check_tokens(*reconcile(job, recipe))
    with naming_field("global_batch"):
        if (total := parse_count(fields["global_batch"])) != recipe.global_batch:
            factors = "recipe.batch times recipe.grad_accum" + " times recipe.devices" * (recipe.copies > 1)
            raise InputError(f"it is {total}, but {factors} is {recipe.global_batch}. Change them together.")
    config = fields.get("config")
    with naming_field("config"):
        if config is not None and not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
            raise InputError('it is a model\'s config, with a "model_type".')
        check_config(config or {})
    model, forecast = _record(ModelSummary, fields, "model"), _record(PlanForecast, fields, "forecast")
    if forecast.verdict not in get_args(Verdict):
        raise InputError(f"forecast.verdict: {forecast.verdict!r} is not one. {suggest('', get_args(Verdict))}")
    data, warnings = _options(Data, {"data": {}} | fields, "data", []), fields.get("warnings", [])
    if not isinstance(warnings, list):
        raise InputError("warnings: it is a list of sentences.")
    peculiarity = str(fields["peculiarity"]) if fields.get("peculiarity") else None
    devices, warnings = (_device(fields["devices"]),), tuple(map(str, warnings))
    return Plan(job, recipe, devices, model, forecast, config, data, warnings, peculiarity=peculiarity)


def _options(schema: Any, fields: dict[str, Any], section: str, required: list[str]) -> Any:
    names = [field.name for field in dataclasses.fields(schema) if field.name != "partition"]
    _check_keys(fields[section], section, names, required)
    try:
        return schema(**{name: value for name, value in fields[section].items() if value is not None})
    except InputError as error:
        flag = re.match(r"--([a-z-]+): ", str(error))
        place = f"{section}.{flag[1].replace('-', '_')}" if flag else section
        raise InputError(f"{place}: {str(error)[flag.end() if flag else 0 :]}") from None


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
    links = vars(_options(Links, {"devices[0].links": fields.get("links", {})}, "devices[0].links", []))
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
    return dataclasses.replace(device, context_bytes=context_bytes, margin_bytes=sizes["margin_bytes"])


def _check_keys(fields: Any, section: str, known: list[str], required: Any) -> None:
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
