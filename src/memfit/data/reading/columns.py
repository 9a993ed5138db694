"""The columns of a table, and finding the one that plays a part."""

from collections.abc import Iterable, Sequence
from typing import Any

from memfit.core.data import Data
from memfit.core.errors import InputError, suggest
from memfit.data.reading.names import KNOWN, ROW_NUMBERS, key
from memfit.data.reading.notes import excerpt
from memfit.data.reading.parts import Row

_DEEPEST = 3


def flagged_columns(options: Data) -> list[str]:
    return [name for name in (options.text_column, options.pair_column, options.label_column) if name]


def flatten(cells: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """Adds `translation.en` beside `translation`."""
    flat = dict(cells)
    for name, value in cells.items():
        if isinstance(value, dict) and depth < _DEEPEST:
            flat.update({f"{name}.{inner}": cell for inner, cell in flatten(value, depth + 1).items()})
    return flat


class Columns:
    """As seen in a table's first rows. Columns are known by their `key`."""

    def __init__(self, table: str, rows: Sequence[Row], options: Data) -> None:
        self.table = table
        self.is_legacy = options.legacy_reading
        self.names: dict[str, str] = {}
        self.examples: dict[str, Any] = {}
        """Each column's first value that is not empty."""
        wanted = KNOWN | {key(name) for name in flagged_columns(options)}
        for where, cells in rows:
            in_row: dict[str, str] = {}
            for name, value in flatten(cells).items():
                if (first := in_row.setdefault(key(name), name)) != name and key(name) in wanted:
                    raise InputError(f"{where}: the columns {first!r} and {name!r} have one name. Rename one.")
                self.names.setdefault(key(name), name)
                if value is not None and value != "":
                    self.examples.setdefault(key(name), value)
        self.text = self._flagged("--text-column", options.text_column)
        self.pair = self._flagged("--pair-column", options.pair_column)
        self.label = self._flagged("--label-column", options.label_column)
        flagged = [column for column in (self.text, self.pair, self.label) if column]
        if len(set(flagged)) < len(flagged):
            raise InputError(f"{table}: two flags name the same column. Its columns are {self.listed()}.")
        self._free = [column for column in self.names if column not in flagged]

    def one_of(self, known: Sequence[str], flag: str, besides: Iterable[str | None] = ()) -> str | None:
        found = [column for column in known if column in self._free and column not in besides]
        if len(found) > 1 and found[0] != known[0]:
            names = [self.names[column] for column in found]
            raise InputError(
                f"{self.table}: it is unclear whether to read {' or '.join(names)}. Choose, as in {flag} {names[0]!r}."
            )
        return found[0] if found else None

    def pair_of(
        self, known: Iterable[tuple[str, str]], first: str | None, second: str | None
    ) -> tuple[str, str] | None:
        """The first known pair that is present and agrees with the columns already chosen."""
        for one, other in known:
            if (one == first if first else one in self._free) and (other == second if second else other in self._free):
                return one, other
        return None

    def only_other(self, *taken: str | None) -> str | None:
        others = self.unused(taken)
        return others[0] if len(others) == 1 else None

    def unused(self, taken: Iterable[str | None]) -> list[str]:
        """Leaves out row numbers, and objects whose members are columns themselves."""
        used = [column for column in taken if column]
        return [
            column
            for column in self.names
            if column not in ROW_NUMBERS
            and not isinstance(self.examples.get(column), dict)
            and not any(column == one or column.startswith(f"{one}.") for one in used)
        ]

    def listed(self, columns: Iterable[str] | None = None) -> str:
        names = [excerpt(self.names[column], 40) for column in (self.names if columns is None else columns)]
        return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")

    def _flagged(self, flag: str, name: str | None) -> str | None:
        if not name:
            return None
        if key(name) in self.names:
            return key(name)
        nested = [column for column in self.names if column.endswith(f".{key(name)}")]
        if len(nested) == 1:
            return nested[0]
        if name.isdigit() and 1 <= int(name) <= len(self.names):
            return list(self.names)[int(name) - 1]
        choices = suggest(name, (str(name)[:40] for name in self.names.values()))
        raise InputError(f"{self.table} has no column {name!r}, which {flag} names. {choices}")
