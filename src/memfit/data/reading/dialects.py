"""How a CSV or TSV file was written: its separator, its quoting, and which row is the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from memfit.data.reading.files import File, format_suffix
from memfit.data.reading.names import KNOWN, key

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
NO_SEPARATOR = "\x1f"
_SAMPLE_ROWS = 200
_SAMPLE_PIECES = 4
_TITLE_ROWS = 30
_TITLE_LINES = 4  # Of those, the most that are as wide as the table.
_CELL_CHARACTERS = 1 << 26
_ONE_INDEXED_COLUMN = re.compile(r'(?:"")?([,;\t])"?([^,;\t"]+)"?')  # The header, as pandas and R write it.

Cells = tuple[int, list[str]]
"""A row, after the line on which it starts."""


class Dialect(NamedTuple):
    separator: str
    is_padded: bool = False
    has_spaces_after_quotes: bool = False
    has_quoting: bool = True
    header_line: int = 0
    header: tuple[str, ...] = ()
    known_names: int = 0
    regularity: float = 0.0
    """The share of sampled rows that are as wide as the header."""
    stray_line: int = 0
    """The first row above the header that is data and no title, as after `sort` has moved the header down."""


class QuotingError(Exception):
    def __init__(self, first_line: int, last_line: int, cause: str) -> None:
        self.first_line, self.last_line, self.cause = first_line, last_line, cause


def split_rows(lines: Iterable[str], dialect: Dialect, first_line: int = 1, strict: bool = True) -> Iterator[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), _CELL_CHARACTERS))  # The default refuses a long article.
    if dialect.has_spaces_after_quotes and dialect.has_quoting:  # `csv` can skip only those before a quote.
        padding = re.compile(rf'(?<!")((?:"")*") +(?={re.escape(dialect.separator)}|$)')
        lines = (padding.sub(r"\1", line) for line in lines)
    reader = csv.reader(
        (f"{line}\n" for line in islice(lines, first_line - 1, None)),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        skipinitialspace=dialect.is_padded,
        strict=strict,
    )
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise QuotingError(line, first_line + reader.line_num - 1, str(error)) from error


def guess_dialect(file: File, flagged: Sequence[str], is_legacy: bool) -> Dialect:
    """From the first rows. Names that memfit knows, or that flags give, mark the header and so the separator."""
    lines = "".join(islice(file.pieces(), _SAMPLE_PIECES)).split("\n")
    separators = sorted(SEPARATORS, key=lambda one: one != ("," if format_suffix(file.path) == ".csv" else "\t"))
    if lines and (declared := re.match(r'"?sep=([^"])', lines[0], re.IGNORECASE)):
        separators, lines[0] = [declared[1]], ""
    candidates = [_try(lines, Dialect(separator), flagged) for separator in separators]
    best = max(
        candidates, key=lambda one: (one.known_names, len(one.header) > 1, round(one.regularity, 1), -one.header_line)
    )
    if len(best.header) == 1:
        if not is_legacy and (indexed := _ONE_INDEXED_COLUMN.fullmatch(lines[best.header_line - 1])):
            return best._replace(separator=indexed[1], header=("", indexed[2]))
        return best._replace(separator=NO_SEPARATOR)
    padded = _try(lines, Dialect(best.separator, is_padded=True), flagged)
    later_cells = [cell for line, cells in _sample(lines, best) if line >= best.header_line for cell in cells[1:]]
    if padded.regularity > best.regularity or all(cell.startswith(" ") for cell in later_cells if cell):
        best = padded
    trimmed = best._replace(has_spaces_after_quotes=True)
    return trimmed if _rows_before_an_error(lines, trimmed) > _rows_before_an_error(lines, best) else best


def quotes_are_text(file: File, dialect: Dialect) -> bool:
    """GLUE's files, and many other TSVs, never quote: a cell may start with a `"` that is not closed."""
    if dialect.separator != "\t":
        return False
    width, broken_line, spans_lines = len(dialect.header), None, False
    try:
        for _, cells in split_rows(file.lines(), dialect, dialect.header_line):
            spans_lines = spans_lines or any("\n" in cell for cell in cells)
    except QuotingError as error:
        broken_line = error.last_line
    if broken_line is None and (not spans_lines or width == 1):
        return False
    literal = split_rows(file.lines(), dialect._replace(has_quoting=False), dialect.header_line)
    ragged_line = next((line for line, cells in literal if filled(cells) and len(cells) != width), None)
    return ragged_line is None or (broken_line is not None and not spans_lines and ragged_line > broken_line)


def filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def _sample(lines: list[str], dialect: Dialect) -> list[Cells]:
    rows: list[Cells] = []
    with suppress(QuotingError):
        rows.extend(islice((row for row in split_rows(lines, dialect, strict=False) if filled(row[1])), _SAMPLE_ROWS))
    return rows


def _rows_before_an_error(lines: list[str], dialect: Dialect) -> int:
    rows: list[Cells] = []
    with suppress(QuotingError):
        rows.extend(split_rows(lines, dialect, max(1, dialect.header_line)))
    return len(rows)


def are_numbers(flagged: Sequence[str]) -> bool:
    return bool(flagged) and all(name.isdigit() for name in flagged)


def _try(lines: list[str], dialect: Dialect, flagged: Sequence[str]) -> Dialect:
    rows = _sample(lines, dialect)
    if not rows:
        return dialect
    names = KNOWN | {key(name) for name in flagged if not name.isdigit()}
    known = [{key(cell) for cell in cells if len(cell) < 80} & names for _, cells in rows[:_TITLE_ROWS]]
    widths = Counter(filled(cells) for _, cells in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    if are_numbers(flagged):
        usual = min(usual, 2)  # A first row that is data may have empty cells.
    full = [at for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if _is_full(cells, usual)]
    place = known.index(max(known, key=len))
    if len(known[place]) < 2:
        # One known word may be a title, or a label. A label comes again below.
        once = [at for at in range(min(4, len(known))) if known[at] and known[at] not in known[at + 1 :]]
        headers = [at for at in once if at + 1 < len(rows) and (at in full or _is_lone_column(rows[at:]))]
        place = next(iter([*([] if are_numbers(flagged) else headers), *full]), 0)
    line, header = rows[place]
    regular = sum(len(cells) == len(header) for _, cells in rows[place:]) / len(rows[place:])
    below = {cell for _, cells in rows[place + 1 :] for cell in enumerate(cells)}
    above = [(at, cells) for at, cells in rows[:place] if len(cells) == filled(cells) == len(header)]
    stray = next((at for at, cells in above if len(above) > _TITLE_LINES or below & set(enumerate(cells))), 0)
    return dialect._replace(
        header_line=line, header=tuple(header), known_names=len(known[place]), regularity=regular, stray_line=stray
    )


def _is_full(cells: list[str], usual: int) -> bool:
    has_unnamed_index = len(cells) > 2 and not cells[0].strip()  # As pandas writes it.
    return filled(cells) + has_unnamed_index >= usual and not re.match(r"#\s", cells[0])


def _is_lone_column(rows: list[Cells]) -> bool:
    """Under a lone header, separators in the text are part of it. Under a title, each row has as many."""
    widths = {len(cells) for _, cells in rows[1:]}
    return len(rows[0][1]) == 1 and (len(rows) < 3 or len(widths) > 1 or widths == {1})
