"""Streams that are compressed with gzip, bzip2 or xz. The first bytes tell, since browsers unpack and keep the name."""

import importlib
import re
import sys
import zlib
from typing import Any

_MODULES = {rb"\x1f\x8b\x08": "gzip", rb"BZh\d1AY&SY": "bz2", rb"\xfd7zXZ\x00": "lzma"}


def decompressed(stream: Any, start: bytes) -> Any:
    """The stream itself if it is not compressed. `start` is at least its first ten bytes."""
    for magic, module in _MODULES.items():
        if re.match(magic, start):
            return importlib.import_module(module).open(stream)  # Some builds of Python lack bz2 or lzma.
    return stream


def damage_errors() -> tuple[type[Exception], ...]:
    """What reading raises if the compressed data is corrupt or cut short. Ask after `decompressed`."""
    return EOFError, OSError, zlib.error, getattr(sys.modules.get("lzma"), "LZMAError", OSError)
