"""Read sizes as people type them, and print them as PyTorch's errors do."""

import operator
import re
from decimal import Decimal
from typing import Any

from memfit.core.errors import InputError

KIB = 2**10
MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)")
_COUNT = re.compile(r"([+-]?\d{1,20}(?:\.\d+)?)\s*([km]?)")


def parse_bytes(value: str | int) -> int:
    """`24 GiB` is 24 * 2**30 bytes. `24GB` and `24G` are 24 * 10**9, the smaller and so the safer reading."""
    match = _SIZE.fullmatch(str(value).strip().lower().replace("_", ""))
    if not match or not Decimal(match[1]):
        raise InputError(f"{value!r} is not a size above zero. Write it like 24GiB, 24GB or 512MiB.")
    number, prefix, binary, byte = match.groups()
    if not prefix and not byte and Decimal(number) < MIB:
        raise InputError(f"{value!r} has no unit. Write it like {number}GiB or {number}MiB.")
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_margin(value: str | int, memory_bytes: int) -> int:
    """A size, or a percentage of the memory. Either may be zero."""
    text = str(value).strip().lower()
    if percentage := re.fullmatch(r"(\d{1,20}(?:\.\d+)?|\.\d+)\s*%", text):
        size_bytes = int(Decimal(percentage[1]) * memory_bytes / 100)
    elif not (size := _SIZE.fullmatch(text.replace("_", ""))) or (size[0] == size[1] and 0 < Decimal(size[1]) < MIB):
        raise InputError(f"{value!r} is not a size or a percentage. Write it like 1GiB or 5%.")
    else:
        size_bytes = parse_bytes(text) if Decimal(size[1]) else 0
    if size_bytes >= memory_bytes:
        raise InputError(f"{value} leaves nothing of the device's {format_bytes(memory_bytes)}. Give less.")
    return size_bytes


def parse_count(value: Any, minimum: int = 1) -> int:
    """A whole number. `8k` is 8,192, as context lengths are counted."""
    if hasattr(value, "__index__") and not isinstance(value, bool):
        count = operator.index(value)
    else:
        match = _COUNT.fullmatch(str(value).strip().lower().replace("_", ""))
        number = Decimal(match[1]) * {"": 1, "k": KIB, "m": MIB}[match[2]] if match else None
        if number is None or number != int(number):
            raise InputError(f"{value!r} is not one whole number. Write it like 16, 2048 or 8k.")
        count = int(number)
    if count < minimum:
        raise InputError(f"it must be at least {minimum}, not {value}.")
    return count


def format_bytes(size_bytes: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size_bytes) >= unit:
            return f"{size_bytes / unit:,.2f} {name}"
    return f"{size_bytes} B"


def format_seconds(seconds: float) -> str:
    """Three figures, which is more than a prediction can vouch for."""
    value, unit = (seconds, "s") if seconds >= 0.9995 else (seconds * 1000, "ms")
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
