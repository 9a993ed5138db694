"""Dataclass fields that read what people type, so that flags and Python arguments accept the same things."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

from memfit.core.errors import InputError, suggest
from memfit.core.units import parse_count


@dataclasses.dataclass(frozen=True)
class Reader:
    """Turns a typed value into the field's type, and leaves one that has that type as it is."""

    read: Callable[[Any], Any]
    metavar: str


def flag(default: Any, reader: Reader, help: str) -> Any:
    """A dataclass field that is also a command-line flag."""
    metadata = {"reader": reader, "help": help}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


@contextmanager
def naming_flag(field_name: str) -> Iterator[None]:
    """Say which flag a bad value came from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{flag_name(field_name)}: {error}") from None


def option_names(schema: type) -> list[str]:
    return [field.name for field in dataclasses.fields(schema) if field.metadata]


def read_values(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are options of the dataclass, each in its field's type."""
    read = {}
    for field in dataclasses.fields(schema):
        if field.metadata and field.name in values and not (values[field.name] is None and field.default is None):
            with naming_flag(field.name):
                read[field.name] = field.metadata["reader"].read(values[field.name])
    return read


def read_options(instance: Any) -> None:
    """Normalise, in place, every option of a frozen dataclass that is being built."""
    vars(instance).update(read_values(type(instance), vars(instance)))


def one_of(choices: Any) -> Reader:
    """`choices` is a Literal, or a Registry."""
    names = get_args(choices) or tuple(choices)

    def read(value: Any) -> str:
        name = str(value).strip().lower().replace("_", "-")
        if name not in names:
            raise InputError(f"{value!r} is not known. {suggest(name, names)}")
        return name

    return Reader(read, "{" + ",".join(names) + "}")


def some_of(literal: Any) -> Reader:
    one = one_of(literal)

    def read(value: Any) -> tuple[str, ...]:
        chosen = set(map(one.read, split_list(value)))
        return tuple(name for name in get_args(literal) if name in chosen)

    return Reader(read, ",".join(get_args(literal)))


def split_list(value: Any) -> list[Any]:
    """The items of `a,b`, of `a b` or of a Python sequence. Anything else is a list of one."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return list(value) if isinstance(value, Iterable) else [value]


def _read_switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"it is True or False, not {value!r}.")
    return value


def _read_amount(value: Any) -> float:
    try:
        amount = float(value)
    except (TypeError, ValueError):
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise InputError(f"{value!r} is not a number of zero or more.")
    return amount


def _read_count_or_percent(value: Any) -> int | str:
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return parse_count(value, minimum=0)
    percent = _read_amount(value.strip()[:-1])
    if percent > 100:
        raise InputError(f"{value} is more than all the tokens.")
    return f"{percent:g}%"


def _read_share(value: Any) -> float:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    return _read_amount(value.strip()[:-1]) / 100 if is_percent else _read_amount(value)


def _read_assignments(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    assignments = {}
    for item in value if isinstance(value, (list, tuple)) else [value]:
        key, equals, text = str(item).partition("=")
        if not equals or not key.strip():
            raise InputError(f"{item!r} is not of the form KEY=VALUE.")
        assignments[key.strip()] = _read_literal(text.strip())
    return assignments


def _read_literal(text: str) -> Any:
    """A value in JSON's or Python's spelling. `0.9,0.95` is a list, and anything else is a string."""
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    for spelling in (text, f"[{text.strip('()')}]"):
        try:
            return json.loads(spelling)
        except ValueError:
            continue
    return text


def chosen_blocks(choice: str, count: int) -> set[int]:
    """Of a model's `count` blocks, those that a BLOCKS option names: `0-3,8`, or `50%` for the first half."""
    if choice.endswith("%"):  # The earliest blocks hold their activations the longest.
        return set(range(math.ceil(round(float(choice[:-1]) * count / 100, 6))))
    spans = [_span(part) for part in choice.split(",")]
    if (last := max(span[-1] for span in spans)) >= count:
        raise InputError(f"there is no block {last}. The model has {count}, so choose from 0-{count - 1}.")
    return {block for span in spans for block in span}


def _read_blocks(value: Any) -> str:
    choice = ",".join(map(str, split_list(value)))
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?%", choice):
        for part in choice.split(","):
            _span(part)
    elif not 0 < float(choice[:-1]) <= 100:
        raise InputError(f"a share of the blocks is above 0% and at most 100%, not {choice}.")
    return choice


def _span(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", text)
    if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"{text!r} names no blocks. Write them like 0-3,8, or 50% for the first half.")
    return span


SWITCH = Reader(_read_switch, "")
COUNT = Reader(parse_count, "N")
COUNTS = Reader(lambda value: tuple(map(parse_count, split_list(value))), "N[,...]")
AMOUNT = Reader(_read_amount, "X")
SHARE = Reader(_read_share, "X|P%")
COUNT_OR_PERCENT = Reader(_read_count_or_percent, "N|P%")
NAMES = Reader(lambda value: tuple(map(str, split_list(value))), "NAME[,...]")
ASSIGNMENTS = Reader(_read_assignments, "KEY=VALUE")
BLOCKS = Reader(_read_blocks, "A-B,C|P%")
