"""The rows of CSV, JSON, Parquet and Arrow files, and of data sets on the hub.

CSV and JSON are parsed by the standard library. The loaders of `datasets` infer types, and so change data silently:
"007" becomes 7, "null" a missing value and "2024-01-02" a timestamp. They also pad short rows, and name no line.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from memfit.core.data import Data
from memfit.core.errors import InputError, summarise
from memfit.data import files
from memfit.data.columns import KNOWN, ROW_NUMBERS, Row, Table, key
from memfit.data.files import File, format_suffix
from memfit.data.records import Notes, excerpt

BATCH_ROWS = 256


def open_table(file: File, options: Data, may_lack_suffix: bool) -> Table | None:
    """By the first bytes where they tell, and otherwise by the suffix. None for plain text."""
    start, suffix = file.first_bytes(), format_suffix(file.path)
    if not start:
        return None
    if start.startswith(b"PAR1" if suffix in files.PARQUET_SUFFIXES else b"PAR1\x15") or suffix in files.ARROW_SUFFIXES:
        with _open_arrow(file) as (schema, _):
            return Table(file.name, partial(_arrow_file_rows, file), class_names(schema))
    if not options.legacy_reading:
        file.refuse_web_page()
    if cause := file.why_not_text():
        raise InputError(f"{file.name} is {cause}.")
    if suffix in files.PARQUET_SUFFIXES:
        raise InputError(f"{file.name} is not a Parquet file. Export it again, or give it its true suffix.")
    if suffix not in files.TABLE_SUFFIXES and not may_lack_suffix:
        return None
    opening, is_csv = next(file.pieces()).lstrip(), suffix in files.CSV_SUFFIXES
    looks_like_json = (opening.startswith("{") and _starts_as_json_lines(opening)) or re.match(r'\[\s*\{\s*"', opening)
    if looks_like_json or (suffix in files.TABLE_SUFFIXES and not is_csv):
        return Table(file.name, partial(_json_rows, file), {})
    if not is_csv and "\n" not in opening:
        return None
    header = _find_header(file, options)
    # Excel saves "Unicode text" as a table with the suffix .txt.
    is_table = header.regularity > 0.8 and len(header.cells) > 1 and (header.known_names > 1 or options.columns)
    return Table(file.name, _Csv(file, header, options).rows, {}) if is_csv or is_table else None


# Parquet and Arrow


def arrow_rows(name: str, batches: Iterable[Any]) -> Iterator[Row]:
    cells = (row for batch in batches for row in batch.to_pylist())
    return (Row(f"{name}, row {number}", row) for number, row in enumerate(cells, 1))


def class_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` keeps them in the schema's metadata. Its own parser fails on any column of a type that it lacks."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        return {name: one["names"] for name, one in features if type(one) is dict and one.get("_type") == "ClassLabel"}
    return {}


def _arrow_file_rows(file: File, notes: Notes) -> Iterator[Row]:
    with _open_arrow(file) as (_, batches):
        yield from arrow_rows(file.name, batches)


@contextmanager
def _open_arrow(file: File) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Its schema and its batches. `datasets` cannot read a compressed one, and would copy the others to its cache."""
    import pyarrow.parquet

    def slices(batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            file.read_bytes = stored.tell()
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))

    kind = "Arrow" if format_suffix(file.path) in files.ARROW_SUFFIXES else "Parquet"
    with file.open() as (stored, stream):
        try:
            if kind == "Parquet":
                # Without a buffer size, or with reading ahead, whole row groups are held in memory.
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                yield parquet.schema_arrow, slices(parquet.iter_batches(BATCH_ROWS, use_threads=False))
            else:
                if file.first_bytes().startswith(b"ARROW1"):
                    stream.seek(8)  # The file format is the stream format between a mark and a footer.
                reader = pyarrow.ipc.open_stream(stream)
                yield reader.schema, slices(reader)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{file.name} is not a whole {kind} file ({summarise(error)}). Export it again."
            ) from error


# JSON Lines, and JSON in the shapes that people export: a list, a wrapped list, pandas' columns, and SQuAD's

_WRAPPERS = ("data", "rows", "records", "examples", "items", "instances")
_LIST_OF_ROWS = re.compile(
    rf'(?i)\s*\[|\s*\{{(\s*"[^"]*"\s*:\s*("[^"\\]*"|[\w.+-]+)\s*,)*\s*"({"|".join(_WRAPPERS)})"\s*:\s*\[(?=\s*\{{)'
)
_GAP = re.compile(r"[\s,]*")
_LONGEST_TOKEN = 32


def _unrepeated(members: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(members)
    for name, value in members if len(fields) < len(members) else ():
        if fields[name] != value:
            raise ValueError(f"one object has two values for {name!r}")
    return fields


_JSON = json.JSONDecoder(strict=False, object_pairs_hook=_unrepeated)  # A raw tab in a string can mean only one thing.


def _starts_as_json_lines(opening: str) -> bool:
    first, _, rest = opening.strip().partition("\n")
    with suppress(ValueError, RecursionError):
        return bool(rest) and isinstance(_JSON.decode(first), dict | list)
    return False


def _json_rows(file: File, notes: Notes) -> Iterator[Row]:
    """By content first, since either suffix is used for either format."""
    opening = "".join(islice(file.pieces(), 2))
    first, _, rest = opening.strip().partition("\n")
    is_document = first.strip() == "{" or first.startswith("[") or (not rest and len(opening) < files.PIECE_BYTES // 2)
    if _starts_as_json_lines(opening) or (format_suffix(file.path) in files.JSON_LINES_SUFFIXES and not is_document):
        values = _json_lines(file, notes)
    else:
        values = _json_document(file, notes)
    for where, value in values:
        if isinstance(value, str) or _is_chat(value):
            yield Row(where, {"text" if isinstance(value, str) else "messages": value})
        elif not isinstance(value, dict):
            raise InputError(f'{where}: a row is an object such as {{"text": "..."}}, not {excerpt(value)}.')
        elif "qas" in value or _are_objects(value.get("paragraphs")):
            yield from _squad_rows(where, value.get("paragraphs", [value]))
        elif value:
            yield Row(where, value)


def _json_lines(file: File, notes: Notes) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        where, line = f"{file.name}, line {number}", line.strip()
        if line.startswith(("#", "//")):
            notes.count("Skipped {} comment(s)", where)
            continue
        while line:  # Joining files that lack a last line end leaves two values on a line.
            try:
                value, end = _JSON.raw_decode(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(where, error) from error
            line = line[end:].lstrip(", \t")
            if line and not isinstance(value, dict):
                raise InputError(f"{where}: this is not valid JSON: {excerpt(line)} follows {excerpt(value)}.")
            yield where, value


def _json_document(file: File, notes: Notes) -> Iterator[tuple[str, Any]]:
    """A list of rows at its start is decoded a row at a time, so that it need not fit in memory."""
    pieces = file.pieces()
    text, place, line, items = next(pieces), 0, 1, 0
    if opened := _LIST_OF_ROWS.match(text):
        place, line = opened.end(), 1 + opened[0].count("\n")
    while True:
        gap = _GAP.match(text, place)[0]  # type: ignore[index]
        start = place + len(gap)
        if opened and text.startswith("]", start):  # What follows is decoded as if the list had one empty row.
            text, place, line = opened[0].replace("\n", "") + "{}" + text[start:], 0, line + gap.count("\n")
            opened = None
            continue
        where = f"{file.name}, line {line + gap.count(chr(10))}"
        try:
            if opened and items and "," not in gap:
                raise json.JSONDecodeError("expected ',' or ']'", text, start)
            value, end = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_TOKEN
            # Doubling what is held parses a long value a few times, and not once for each piece.
            if may_be_cut and (more := list(islice(pieces, 1 + (len(text) - place) // files.PIECE_BYTES))):
                text, place = "".join([text[place:], *more]), 0
                continue
            if start == len(text) and not opened:
                return
            raise _not_json(f"{file.name}, line {line + text.count(chr(10), place, error.pos)}", error) from error
        except (ValueError, RecursionError) as error:
            raise _not_json(where, error) from error
        place, line, items = end, line + text.count("\n", place, end), items + 1
        if opened:
            yield f"{where}, item {items}", value
        elif isinstance(rows := _unwrap(value, where, notes) if isinstance(value, dict) else value, list):
            yield from ((f"{where}, item {number}", row) for number, row in enumerate(rows, 1))
        elif isinstance(value, dict):
            yield where, value
        else:
            raise InputError(f"{where}: JSON data is a list or an object, not {excerpt(value)}.")


def _not_json(where: str, error: Exception) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{where}: this JSON cannot be read ({error}). Fix or remove it.")
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    place = f"at {found!r}" if found else "at its end. It may have been cut short"
    return InputError(f"{where}: this is not valid JSON: {cause}, {place}.")


def _unwrap(fields: dict[str, Any], where: str, notes: Notes) -> list[Any] | None:
    """The rows that an object holds, or None if it is itself a row."""
    values = list(fields.values())
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and value}
    of_objects = [name for name, value in lists.items() if isinstance(value[0], dict)]
    wrapped = [name for name in of_objects if key(name) in _WRAPPERS]
    if not wrapped:
        if any(key(name) in _WRAPPERS and value == [] for name, value in fields.items()):
            return []
        if "columns" in lists and "data" in lists:  # pandas' orient="split".
            return [
                dict(zip(lists["columns"], row, strict=False)) if type(row) is list else row for row in lists["data"]
            ]
        if any(map(_is_chat, values)) or "paragraphs" in fields or "qas" in fields:
            return None
    if values and _are_objects(values):
        if all(index.isdigit() for value in values for index in value):  # pandas' orient="columns".
            indices = dict.fromkeys(index for value in values for index in value)
            return [{name: column.get(index) for name, column in fields.items()} for index in indices]
        return values if len(values) > 1 else None
    tables = wrapped or [name for name in of_objects if key(name) not in KNOWN]
    if len(tables) > 1:
        raise InputError(f"{where}: {' and '.join(tables)} each hold a list of rows. Save each to a file of its own.")
    for name in of_objects if wrapped else ():
        if name not in wrapped and _has_known_name(lists[name][0]):
            problem = f"{name} holds rows, as {wrapped[0]} does. Save each to a file of its own"
            notes.lose("Left out {} further list(s) of rows", where, problem)
    if tables and (wrapped or _has_known_name(lists[tables[0]][0]) or not _has_known_name(fields)):
        return lists[tables[0]]
    if not values or len(lists) < len(values):
        return None
    if len({len(value) for value in values}) > 1:
        lengths = ", ".join(f"{name} has {len(value)}" for name, value in lists.items())
        raise InputError(f"{where}: the columns differ in length: {lengths}. Give each one value for each row.")
    return [dict(zip(fields, row, strict=True)) for row in zip(*values, strict=True)]


def _has_known_name(fields: dict[str, Any]) -> bool:
    return any(key(name) in KNOWN and key(name) not in ROW_NUMBERS for name in fields)


def _are_objects(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, dict) for value in values)


def _is_chat(value: Any) -> bool:
    return bool(value) and _are_objects(value) and bool({"role", "from"} & set(value[0]))


def _squad_rows(where: str, paragraphs: list[dict[str, Any]]) -> Iterator[Row]:
    for number, paragraph in enumerate(paragraphs, 1):
        if not _are_objects(paragraph.get("qas")) or "context" not in paragraph:
            raise InputError(f"{where}, paragraph {number}: SQuAD's paragraphs have a context and a list of qas.")
        for place, question in enumerate(paragraph["qas"], 1):
            cells = {name: question[name] for name in ("question", "answers") if name in question}
            if question.get("is_impossible") is True:
                cells["answers"] = []
            named = f"question {question['id']!r}" if "id" in question else f"paragraph {number}, question {place}"
            yield Row(f"{where}, {named}", {"context": paragraph["context"], **cells})


# CSV and TSV

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_NO_SEPARATOR = "\x1f"
_SAMPLE_ROWS, _SAMPLE_PIECES = 200, 4
_TITLE_ROWS, _WIDE_TITLE_ROWS = 30, 4
_CELL_CHARACTERS = 1 << 26  # The default of `csv` refuses a long article.


class _Header(NamedTuple):
    """The row that names the columns, and how the rows under it are written."""

    separator: str
    line: int = 1
    cells: Sequence[str] = ()
    known_names: int = 0
    regularity: float = 0.0
    """The share of sampled rows that are as wide as it."""
    stray_line: int = 0
    """The first row above it that is data and no title, as after `sort` has moved the header down."""
    is_padded: bool = False
    has_spaces_after_quotes: bool = False
    has_quoting: bool = True

    def split(self, lines: Iterable[str], strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each row from this one on, after its first line. A csv.Error has the cause and the row's lines so far."""
        csv.field_size_limit(max(csv.field_size_limit(), _CELL_CHARACTERS))
        if self.has_spaces_after_quotes and self.has_quoting:  # `csv` can skip only those before a quote.
            lines = map(partial(re.compile(rf'(?<!")((?:"")*") +(?={re.escape(self.separator)}|$)').sub, r"\1"), lines)
        reader = csv.reader(
            (f"{line}\n" for line in islice(lines, self.line - 1, None)),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=strict,
        )
        line = self.line
        try:
            for cells in reader:
                yield line, cells
                line = self.line + reader.line_num
        except csv.Error as error:
            raise csv.Error(str(error), line, self.line + reader.line_num - 1) from error

    def sample(self, lines: list[str], strict: bool = False) -> list[tuple[int, list[str]]]:
        """The rows that are not blank, up to the first error."""
        rows: list[tuple[int, list[str]]] = []
        with suppress(csv.Error):
            rows.extend(row for row in self.split(lines, strict) if _filled(row[1]))
        return rows


def _filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def _are_numbers(flagged: list[str]) -> bool:
    return bool(flagged) and all(name.isdigit() for name in flagged)


def _find_header(file: File, options: Data) -> _Header:
    """Column names that memfit knows, or that flags give, mark the header and so the separator."""
    lines = "".join(islice(file.pieces(), _SAMPLE_PIECES)).split("\n")
    separators = sorted(_SEPARATORS, key=lambda one: one != ("," if format_suffix(file.path) == ".csv" else "\t"))
    if declared := re.match(r'(?i)"?sep=([^"])', lines[0]):
        separators, lines[0] = [declared[1]], ""
    headers = [_best_row(_Header(separator), lines, options) for separator in separators]
    best = max(headers, key=lambda one: (one.known_names, len(one.cells) > 1, round(one.regularity, 1), -one.line))
    if len(best.cells) == 1:
        return best._replace(separator=_NO_SEPARATOR)
    padded = _best_row(_Header(best.separator, is_padded=True), lines, options)
    later_cells = [cell for _, cells in best.sample(lines)[:_SAMPLE_ROWS] for cell in cells[1:] if cell]
    if padded.regularity > best.regularity or all(cell.startswith(" ") for cell in later_cells):
        best = padded
    return max(best, best._replace(has_spaces_after_quotes=True), key=lambda one: len(one.sample(lines, strict=True)))


def _best_row(start: _Header, lines: list[str], options: Data) -> _Header:
    """The one with the most known names, or else the first that is as wide as most rows."""
    if not (rows := start.sample(lines)[:_SAMPLE_ROWS]):
        return start
    names, by_number = (
        KNOWN | {key(name) for name in options.columns if not name.isdigit()},
        _are_numbers(options.columns),
    )
    known = [{key(cell) for cell in cells if len(cell) < 80} & names for _, cells in rows[:_TITLE_ROWS]]
    widths = Counter(_filled(cells) for _, cells in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    usual = min(usual, 2) if by_number else usual  # A first row that is data may have empty cells.

    def is_full(cells: list[str]) -> bool:
        has_unnamed_index = len(cells) > 1 + options.legacy_reading and not cells[0].strip()  # As pandas writes it.
        return _filled(cells) + has_unnamed_index >= usual and not re.match(r"#\s", cells[0])

    def is_lone_column(at: int) -> bool:
        """Under a lone header, separators in the text are part of it. Under a title, each row has as many."""
        below = [len(cells) for _, cells in rows[at + 1 :]]
        return len(rows[at][1]) == 1 and (len(below) < 2 or len(set(below)) > 1 or below[0] == 1)

    place = known.index(max(known, key=len))
    if len(known[place]) < 2:
        full = [at for at in range(len(known)) if is_full(rows[at][1])]
        # One known word may be a title, or a label. A label comes again below.
        once = [at for at in range(min(4, len(known) - 1)) if known[at] and known[at] not in known[at + 1 :]]
        place = next(iter([at for at in once if not by_number and (at in full or is_lone_column(at))] + full), 0)
    line, header = rows[place]
    regularity = sum(len(cells) == len(header) for _, cells in rows[place:]) / len(rows[place:])
    below = {cell for _, cells in rows[place + 1 :] for cell in enumerate(cells)}
    above = [(at, cells) for at, cells in rows[:place] if len(cells) == _filled(cells) == len(header)]
    stray = next((at for at, cells in above if len(above) > _WIDE_TITLE_ROWS or below & set(enumerate(cells))), 0)
    return _Header(start.separator, line, header, len(known[place]), regularity, stray, start.is_padded)


class _Csv:
    def __init__(self, file: File, header: _Header, options: Data) -> None:
        self._file, self._is_legacy = file, options.legacy_reading
        self._header = header._replace(has_quoting=not _quotes_are_text(file, header))
        names = [cell.strip() for cell in header.cells]
        # Numbers in the flags say that the first row is data, unless it is plainly a header.
        is_numbered = names == [str(number) for number in range(len(names))]
        has_names = header.known_names > 1 or bool({"text", "label"} & set(map(key, names)))
        self._has_names = not _are_numbers(options.columns) or is_numbered or has_names
        self._names = names if self._has_names else [str(number) for number in range(1, len(names) + 1)]
        # A separator at the end of the header must not hide a row that has one too many.
        self._width = max((place for place, name in enumerate(self._names, 1) if name), default=0)
        for name in self._names:
            if names.count(name) > 1 and key(name) in {*KNOWN, *map(key, options.columns)}:
                raise InputError(f"{file.name}, line {header.line}: two columns are named {name!r}. Rename one.")

    def rows(self, notes: Notes) -> Iterator[Row]:
        header, footer, follows_blank = self._header, list[tuple[int, list[str]]](), False
        self._describe(notes)
        for line, cells in self._split() if header.cells else ():
            where = f"{self._file.name}, line {line}"
            is_blank = not _filled(cells) or cells == ["```"]
            if is_blank or (line == header.line and self._has_names):
                pass
            elif len(cells) < len(header.cells) and cells[0].startswith("#") and _filled(cells) == 1:
                notes.count("Skipped {} comment(s)", where)
            elif (follows_blank or footer) and len(footer) < 5 and len(cells) == 1 < _filled(header.cells):
                footer.append((line, cells))
            elif footer:
                raise self._wrong_width(*footer[0])
            elif self._repeats_header(cells, where):
                notes.count("Skipped {} row(s) repeating the header", where)
            elif _filled(cells[self._width :]) or _filled(header.cells[len(cells) :]):
                raise self._wrong_width(line, cells)
            else:
                named = zip(self._names, map(str.strip, cells) if header.is_padded else cells, strict=False)
                yield Row(where, {name: cell for name, cell in named if name})
            follows_blank = is_blank
        for line, _ in footer:
            notes.count("Skipped {} row(s) below the table", f"{self._file.name}, line {line}")

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        try:
            yield from self._header.split(self._file.lines())
        except csv.Error as error:
            reason, first, last = error.args
            if "expected after" not in reason:
                cause = "a quote opens here and is never closed"
            elif last > first:
                cause = f"a quote opens here and is not closed before the next one, on line {last}"
            else:
                cause = "text follows a closing quote"
            advice = 'Put the whole cell in quotes, and write "" for each quote inside it'
            raise InputError(f"{self._file.name}, line {first}: {cause}. {advice}.") from error

    def _repeats_header(self, cells: list[str], where: str) -> bool:
        if not self._has_names or max(map(len, cells)) > max(80, *map(len, self._header.cells)):
            return False
        if self._is_legacy or not self._header.known_names:
            return [cell.strip() for cell in cells] == self._names
        found, names = list(map(key, cells)), list(map(key, self._names))
        if found != names and sorted(found) == sorted(names):
            raise InputError(
                f"{where}: this is a second header, with the columns in another order. Save each table as a file of "
                "its own, and give their folder."
            )
        return found == names

    def _describe(self, notes: Notes) -> None:
        name, header = self._file.name, self._header
        if header.separator in ";|":
            notes.say(name, f"cells are separated by {_SEPARATORS[header.separator]}.")
        if not header.has_quoting:
            notes.say(name, "quotes are read as part of the text.")
        if not self._has_names:
            notes.say(name, f"columns are given by number, so line {header.line} is data, not a header.")
        if header.stray_line:
            problem = f"this row is above the header, on line {header.line}. Move the header to the top"
            notes.lose("Skipped the rows above the header of {} file(s)", f"{name}, line {header.stray_line}", problem)
        elif header.line > 1:
            notes.say(name, f"the table starts on line {header.line}. What is above it is left out.")

    def _wrong_width(self, line: int, cells: list[str]) -> InputError:
        separator = self._header.separator
        return InputError(
            f"{self._file.name}, line {line}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but line "
            f"{self._header.line} has {self._width}: {excerpt(separator.join(cells))}. Give each column one cell, and "
            f"put text that holds {_SEPARATORS.get(separator, 'separators')} or line breaks in double quotes."
        )


def _quotes_are_text(file: File, header: _Header) -> bool:
    """GLUE's files, and many other TSVs, never quote: a cell may start with a `"` that is not closed."""
    if header.separator != "\t":
        return False
    broken_line, spans_lines = None, False
    try:
        for _, cells in header.split(file.lines()):
            spans_lines = spans_lines or any("\n" in cell for cell in cells)
    except csv.Error as error:
        broken_line = error.args[2]
    if broken_line is None and not spans_lines:
        return False
    literal = header._replace(has_quoting=False).split(file.lines())
    ragged_line = next((line for line, cells in literal if _filled(cells) and len(cells) != len(header.cells)), None)
    return ragged_line is None or (broken_line is not None and not spans_lines and ragged_line > broken_line)
