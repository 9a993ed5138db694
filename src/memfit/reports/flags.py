"""Spell options as the flags that would give them."""

import dataclasses
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from memfit.core.forecast import Forecast
from memfit.core.job import SWEPT_OPTIONS, Recipe
from memfit.core.measurement import Measurement
from memfit.core.options import flag_name

_USUAL = ("attention", "sdpa"), ("grad_accum", 1), ("optimizer_impl", "fused")


def spell_options(options: Mapping[str, Any]) -> str:
    return " ".join(flag for name, value in options.items() for flag in _flags(name, value))


def flags_of(options: Any, only_changed: bool = False) -> str:
    """`options` is a dataclass of options, such as a Job or a Recipe."""
    return spell_options(_options_of(options, only_changed))


def recipe_flags(recipe: Recipe) -> str:
    """Without the flags that are usual, or that another one implies."""
    options = {name: value for name, value in _options_of(recipe).items() if (name, value) not in _USUAL}
    if recipe.checkpoint_blocks or recipe.checkpoint_mode:
        del options["checkpointing"]
    if recipe.tile_tokens:
        del options["tiling"]
    return spell_options(options)


def job_flags(results: Sequence[Forecast | Measurement]) -> str:
    """The flags of a sweep, or of one result, with every default."""
    options = _options_of(results[0].job) | _options_of(results[0].recipe)
    lists = {name: tuple(dict.fromkeys(swept_value(each, name) for each in results)) for name in swept(results)}
    return spell_options({"batch": None} | options | lists)


def swept(results: Sequence[Forecast | Measurement]) -> list[str]:
    """The options in which the results of a sweep differ."""
    return [name for name in ("device", *SWEPT_OPTIONS) if len({swept_value(each, name) for each in results}) > 1]


def swept_value(result: Forecast | Measurement, name: str) -> Any:
    if name != "device":
        return getattr(result, name)
    return result.device.name if isinstance(result, Forecast) else result.hardware.torch_name


def _options_of(options: Any, only_changed: bool = False) -> dict[str, Any]:
    return {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
        if field.metadata
        and not ((only_changed or field.name == "devices") and getattr(options, field.name) == field.default)
    }


def _flags(name: str, value: Any) -> Iterator[str]:
    flag = flag_name(name)
    if isinstance(value, dict):
        yield from (f"{flag} {shlex.quote(f'{key}={_spell(item)}')}" for key, item in value.items())
    elif value is None or isinstance(value, bool):
        yield from [flag] * bool(value)
    elif text := ",".join(map(str, value)) if isinstance(value, tuple) else str(value):
        yield f"{flag} {shlex.quote(text)}"


def _spell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
