"""Tell which of Unicode's encodings a log is in."""

import codecs

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def unicode_encoding(start: bytes) -> str | None:
    """By the byte order mark, or by the zeros that UTF-16 puts beside each Latin letter."""
    for mark, name in _MARKS.items():
        if start.startswith(mark):
            return name
    for name, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if high.count(0) > max(2, len(high) / 10) and low.count(0) <= high.count(0) / 10:
            return name
    return None
