"""CSV and TSV."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from memfit.core.errors import InputError
from memfit.data.reading.dialects import (
    SEPARATORS,
    Cells,
    Dialect,
    QuotingError,
    are_numbers,
    filled,
    guess_dialect,
    quotes_are_text,
    split_rows,
)
from memfit.data.reading.files import File
from memfit.data.reading.names import KNOWN, key
from memfit.data.reading.notes import Notes, excerpt
from memfit.data.reading.parts import Row


class DelimitedTable:
    def __init__(self, file: File, flagged: Sequence[str], is_legacy: bool) -> None:
        self.name = file.name
        self._file = file
        self._flagged = flagged
        self._is_legacy = is_legacy

    def class_names(self) -> dict[str, tuple[str, ...]]:
        return {}

    def share_read(self) -> float:
        return self._file.share_read()

    def rows(self, notes: Notes) -> Iterator[Row]:
        dialect = self._dialect
        if not dialect.header:
            return
        self._describe(notes)
        columns = self._columns()
        header = [cell.strip() for cell in dialect.header]
        names = [key(cell) for cell in header] if self._has_header and dialect.known_names else []
        footer: list[Cells] = []
        follows_blank = False
        for line, cells in self._split():
            where = f"{self.name}, line {line}"
            if line == dialect.header_line and self._has_header:
                continue
            if not filled(cells) or cells == ["```"]:
                follows_blank = True
                continue
            if len(cells) < len(columns) and cells[0].startswith("#") and filled(cells) == 1:
                notes.skip("starting with #, as a comment", where)
            elif (follows_blank or footer) and len(footer) < 5 and len(cells) == 1 < filled(header):
                footer.append((line, cells))
            elif footer:
                raise self._wrong_width(*footer[0])
            elif self._has_header and cells[0].strip() == header[0] and [cell.strip() for cell in cells] == header:
                notes.skip("repeating the header", where)
            elif not self._is_legacy and max(map(len, cells)) < 80 and sorted(map(key, cells)) == sorted(names):
                if list(map(key, cells)) != names:
                    raise InputError(
                        f"{where}: this is a second header, with the columns in another order. Save each table as a "
                        "file of its own, and give their folder."
                    )
                notes.skip("repeating the header", where)
            elif filled(cells[len(columns) :]) or filled(header[len(cells) :]):
                raise self._wrong_width(line, cells)
            else:
                values = [cell.strip() for cell in cells] if dialect.is_padded else cells
                row = dict(zip(columns, values, strict=False))
                if filled(values[self._named_width :]):
                    raise self._wrong_width(line, cells)
                row.pop("", None)
                yield Row(where, row)
            follows_blank = False
        for line, _ in footer:
            notes.skip("below the table", f"{self.name}, line {line}")

    @cached_property
    def _dialect(self) -> Dialect:
        dialect = guess_dialect(self._file, self._flagged, self._is_legacy)
        return dialect._replace(has_quoting=not (dialect.header and quotes_are_text(self._file, dialect)))

    @cached_property
    def _has_header(self) -> bool:
        """Numbers in the flags say that there is none, unless the first row is plainly one."""
        header = [cell.strip() for cell in self._dialect.header]
        is_numbered = header == [str(number) for number in range(len(header))]
        has_names = self._dialect.known_names > 1 or bool({"text", "label"} & {key(cell) for cell in header})
        return not are_numbers(self._flagged) or is_numbered or has_names

    @cached_property
    def _named_width(self) -> int:
        """A separator at the end of the header must not hide a row that has one too many."""
        return max(place for place, name in enumerate(self._columns(), 1) if name)

    def _columns(self) -> list[str]:
        if not self._has_header:
            return [str(number) for number in range(1, len(self._dialect.header) + 1)]
        columns = [cell.strip() for cell in self._dialect.header]
        wanted = KNOWN | {key(name) for name in self._flagged}
        for name in columns:
            if key(name) in wanted and columns.count(name) > 1:
                where = f"{self.name}, line {self._dialect.header_line}"
                raise InputError(f"{where}: two columns are named {name!r}. Rename one.")
        return columns

    def _split(self) -> Iterator[Cells]:
        try:
            yield from split_rows(self._file.lines(), self._dialect, self._dialect.header_line)
        except QuotingError as error:
            if "expected after" not in error.cause:
                cause = "a quote opens here and is never closed"
            elif error.last_line > error.first_line:
                cause = f"a quote opens here and is not closed before the next one, on line {error.last_line}"
            else:
                cause = "text follows a closing quote"
            raise InputError(
                f'{self.name}, line {error.first_line}: {cause}. Put the whole cell in quotes, and write "" for each '
                "quote inside it."
            ) from error

    def _describe(self, notes: Notes) -> None:
        dialect = self._dialect
        if dialect.separator in ";|":
            notes.say(self.name, f"cells are separated by {SEPARATORS[dialect.separator]}.")
        if not dialect.has_quoting:
            notes.say(self.name, "quotes are read as part of the text.")
        if not self._has_header:
            notes.say(self.name, f"columns are given by number, so line {dialect.header_line} is data, not a header.")
        if dialect.stray_line:
            problem = f"this row is above the header, on line {dialect.header_line}. Move the header to the top"
            notes.lose(
                "Skipped the rows above the header of {} file(s)", f"{self.name}, line {dialect.stray_line}", problem
            )
        elif dialect.header_line > 1:
            notes.say(self.name, f"the table starts on line {dialect.header_line}. What is above it is left out.")

    def _wrong_width(self, line: int, cells: list[str]) -> InputError:
        separators = SEPARATORS.get(self._dialect.separator, "separators")
        return InputError(
            f"{self.name}, line {line}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but line "
            f"{self._dialect.header_line} has {self._named_width}: {excerpt(self._dialect.separator.join(cells))}. "
            f"Give each column one cell, and put text that holds {separators} or line breaks in double quotes."
        )
