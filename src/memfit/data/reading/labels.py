"""One spelling for each class, however it was typed or saved."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from memfit.core.errors import InputError
from memfit.data.reading.cells import CellError, SkippedError, is_missing
from memfit.data.reading.notes import Notes, excerpt
from memfit.data.records import Labelled, Picture, Record

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:\.0*|,00?)?")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MEMBER = re.compile(r"""'[^']*'|"[^"]*"|\d[\d.]*+""")
_WRITTEN_LIST = re.compile(rf"\s*\[\s*(?:(?:{_MEMBER.pattern})[,\s]*)*+\]\s*")  # As JSON, pandas or numpy writes one.
DECIMAL = re.compile(r"[+-]?\d*\.\d+")
_NO_LABEL = frozenset({"", "nan", "null", "n/a", "#n/a", "#ref!", "#value!", "#name?", "#div/0!", "<na>", "\\n"})
_VOTERS = 256


def spell_label(value: Any, is_legacy: bool = False) -> str:
    """The same for 1, 1.0, "+1" and " 1,0 ", and for True and "TRUE". A code such as 010 keeps its zeros."""
    label = " ".join(unicodedata.normalize("NFC", str(value)).replace("\u200b", "").split())
    if number := _WHOLE_NUMBER.fullmatch(label.replace("\N{MINUS SIGN}", "-")):
        return number[1] if re.match(r"[+-]?0\d", number[1]) and not is_legacy else str(int(number[1]))
    return label.lower() if label.lower() in ("true", "false") else label


def as_label(value: Any, class_names: tuple[str, ...] | None, is_legacy: bool) -> str:
    if isinstance(value, str) and not is_legacy and _WRITTEN_LIST.fullmatch(value):
        value = [member.strip("'\"") for member in _MEMBER.findall(value)]
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise CellError(f"the label is {excerpt(value)}, but each example has one class. Keep one, as a word or number")
    if class_names and isinstance(value, int):
        if value >= len(class_names):
            raise CellError(f"the label is {value}, but the data set names only {len(class_names)} classes")
        if value >= 0:
            return class_names[value]
        value = None  # The hub's test splits hide their labels as -1.
    value = value.decode(errors="replace") if type(value) is bytes else value
    if is_missing(value):
        raise SkippedError("with no label", "Label it or remove it")
    label = spell_label(value, is_legacy)
    if label.lower() in _NO_LABEL:
        raise SkippedError("with no label", f"If {label!r} is a class, give it another name. If not, label the row")
    if label.lower().lstrip("+-") in ("inf", "infinity") and not isinstance(value, str):
        raise CellError("the label is infinite. Give a class or a score")
    if _THOUSANDS_OR_DECIMAL.fullmatch(label):
        raise CellError(f"the comma in the label {label} may mark thousands or decimals. Drop it, or write a point")
    if not _FRACTION.fullmatch(label):
        return label
    label = label.replace(",", ".")
    return str(float(label)) if is_legacy else label  # As classes, 1.1 and 1.10 differ.


def settle_spellings(records: Iterator[Record], notes: Notes, is_legacy: bool) -> Iterator[Record]:
    """Reads `Positive` and `positive.` as `positive`, if that is the commonest spelling in the first rows."""
    first = list(islice(records, _VOTERS))
    votes = Counter(record.label for record in first if isinstance(record, Labelled | Picture))
    spellings = {_folded(label): label for label, _ in reversed(votes.most_common())}
    for record in chain(first, records):
        assert isinstance(record, Labelled | Picture)
        label = spellings.setdefault(_folded(record.label), record.label)
        if label != record.label:
            if len(label) == len(record.label) == 2 and label.lower() not in ("no", "ok") and not is_legacy:
                raise InputError(  # Such as cobalt and carbon monoxide.
                    f"{record.where}: the labels {record.label!r} and {label!r} may be one class or two. Spell them "
                    "alike, or give one a longer name."
                )
            notes.count(f"Read {{}} label(s) spelt {record.label!r} as {label!r}", record.where)
            record = record._replace(label=label)
        yield record


def _folded(label: str) -> str:
    """Single letters keep their case, as the classes of an alphabet must."""
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
