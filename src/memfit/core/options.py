"""Dataclass fields that read what people type, so that flags and Python arguments accept the same things."""

import dataclasses
import json
import math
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


def option(reader: Reader, help: str) -> dict[str, Any]:
    """Metadata that makes a field an option."""
    return {"reader": reader, "help": help}


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


@contextmanager
def naming_flag(field_name: str) -> Iterator[None]:
    """Say which flag a bad value came from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{flag_name(field_name)}: {error}") from None


def read_options(instance: Any) -> None:
    """Normalise, in place, every option of a frozen dataclass that is being built."""
    for field in dataclasses.fields(instance):
        if "reader" not in field.metadata:
            continue
        value = getattr(instance, field.name)
        if value is None and field.default is None:
            continue
        with naming_flag(field.name):
            object.__setattr__(instance, field.name, field.metadata["reader"].read(value))


def one_of(choices: Any) -> Reader:
    """`choices` is a Literal, or a list of names."""
    names = get_args(choices) or choices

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


SWITCH = Reader(_read_switch, "")
COUNT = Reader(parse_count, "N")
COUNTS = Reader(lambda value: tuple(map(parse_count, split_list(value))), "N[,...]")
AMOUNT = Reader(_read_amount, "X")
SHARE = Reader(_read_share, "X|P%")
COUNT_OR_PERCENT = Reader(_read_count_or_percent, "N|P%")
NAMES = Reader(lambda value: tuple(map(str, split_list(value))), "NAME[,...]")
ASSIGNMENTS = Reader(_read_assignments, "KEY=VALUE")
