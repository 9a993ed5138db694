"""Load an untrusted pickle, as dicts, lists, tuples, text and numbers and nothing else.

`pickle` itself is not safe even with no classes allowed: one memo index can take gigabytes, and hashing a deeply
nested key overflows the C stack. So `pickletools` parses the instructions, and only the harmless ones are obeyed.
"""

import gc
import pickletools
from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Any

from memfit.core.errors import InputError
from memfit.core.units import MIB, format_bytes

_MAX_BYTES = 512 * MIB
_MAX_INSTRUCTIONS = 50_000_000
_MAX_DEPTH = 16

_VALUES = {"SHORT_BINUNICODE", "BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"}
_FRESH: dict[str, Callable[[], Any]] = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
}
_COUNTS = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_SINCE_MARK = {"APPENDS", "SETITEMS", "TUPLE"}


def is_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def load_plain(pieces: Iterable[bytes], name: str) -> Any:
    data = BytesIO()
    for piece in pieces:
        if data.tell() + len(piece) > _MAX_BYTES:
            raise InputError(
                f"{name} is past the limit of {format_bytes(_MAX_BYTES)}. Record with a lower max_entries."
            )
        data.write(piece)
    data.seek(0)
    was_collecting = gc.isenabled()
    gc.disable()  # Millions of containers, and no garbage.
    try:
        value = _obey(data, name)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise InputError(f"{name} is a pickle that is cut off or damaged near byte {data.tell():,}.") from None
    finally:
        if was_collecting:
            gc.enable()
    _check_depth(value, name)
    return value


def _obey(data: BytesIO, name: str) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        instruction = opcode.name
        if count > _MAX_INSTRUCTIONS:
            raise InputError(f"{name} has more than {_MAX_INSTRUCTIONS:,} items. Record with a lower max_entries.")
        if instruction in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif instruction in _VALUES:
            stack.append(argument)
        elif instruction in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif instruction == "MARK":
            marks.append(len(stack))
        elif instruction in _FRESH:
            stack.append(_FRESH[instruction]())
        elif instruction in _COUNTS or instruction in _SINCE_MARK:
            _gather(instruction, stack, marks.pop() if instruction in _SINCE_MARK else -_COUNTS[instruction])
        elif instruction not in ("PROTO", "FRAME", "STOP"):
            raise InputError(
                f"{name} is not a memory snapshot, which holds only plain data: it has the instruction {instruction}. "
                "Nothing in it was run."
            )
    return stack[-1]


def _gather(instruction: str, stack: list[Any], start: int) -> None:
    items = stack[start:]
    del stack[start:]
    if instruction.startswith("TUPLE"):
        stack.append(tuple(items))
    elif instruction.startswith("APPEND"):
        stack[-1].extend(items)
    else:
        keys = items[::2]
        # Larger numbers can be chosen to collide, and a nested key can take for ever to hash.
        if not all(type(key) is str or (type(key) is int and abs(key) < 2**60) for key in keys):
            raise TypeError
        stack[-1].update(zip(keys, items[1::2], strict=True))


def _check_depth(value: Any, name: str) -> None:
    """A level at a time, with no recursion. A cycle has no last level."""
    level = [value] if type(value) in (dict, list, tuple) else []
    for _ in range(_MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if type(each) is dict else each))
        level = list({id(item): item for item in inner if type(item) in (dict, list, tuple)}.values())
    if level:
        raise InputError(f"{name} is not a memory snapshot: its data is nested more than {_MAX_DEPTH} deep.")
