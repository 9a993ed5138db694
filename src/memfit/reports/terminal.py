"""Render a view in the terminal. Every string is shown as it is: none is read as markup or as an escape code."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from memfit.core.forecast import TimelinePoint
from memfit.core.units import format_bytes
from memfit.reports.view import Block, Cell, Code, Headline, Notes, Share, Status, Table, Timeline

MIN_WIDTH, MAX_WIDTH = 76, 110  # What goes down a pipe may be read anywhere, so only a terminal gets less than 76.
_MIN_TERMINAL_WIDTH = 24
_CHART_HEIGHT = 7
_VERDICT_COLOURS = {"fits": "green", "tight": "yellow", "unknown": "magenta", "does-not-fit": "red"}
_PHASE_COLOURS = {
    "load": "white",
    "forward": "cyan",
    "backward": "magenta",
    "optimizer": "yellow",
    "evaluation": "blue",
}
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def show(blocks: Iterable[Block], console: Console) -> None:
    width, plain = _width(console), console.options.ascii_only
    with console:  # One write, which a reader such as `head` takes whole before it leaves.
        for index, block in enumerate(blocks):
            if index:
                console.print()
            for line in _lines(block, width, plain):
                line.rstrip()  # Padding would follow a report into whatever it is pasted in.
                console.print(line, soft_wrap=True)


def literal(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style, overflow="fold")


def _width(console: Console) -> int:
    # rich takes every dumb terminal to be 80 columns wide.
    width = shutil.get_terminal_size().columns if console.is_dumb_terminal else console.width
    return max(_MIN_TERMINAL_WIDTH if console.is_terminal else MIN_WIDTH, min(width, MAX_WIDTH))


def _lines(block: Block, width: int, plain: bool) -> Iterator[Text]:
    if isinstance(block, Headline):
        yield from _prose(block.text, width, f"bold {_VERDICT_COLOURS[block.verdict]}")
        yield from (line for detail in block.details for line in _prose(detail, width))
        return
    if block.title:
        yield from _prose(block.title, width, "bold yellow" if isinstance(block, Notes) and block.urgent else "bold")
    indent = "  " if block.title else ""
    yield from (Text(indent) + line for line in _body(block, width - len(indent), plain))


def _body(block: Block, width: int, plain: bool) -> Iterator[Text]:
    if isinstance(block, Table):
        headings = [literal(heading).plain for heading in block.columns]
        yield from table_lines(headings, [tuple(map(_cell, row)) for row in block.rows], width, "#" if plain else "■")
    elif isinstance(block, Timeline):
        *bars, axis = _chart(block.points, width, plain)
        yield from (*bars, *[axis] * block.names_phases)
    elif isinstance(block, Notes):
        for item in block.items:
            yield from (Text("  " if index else "- ") + line for index, line in enumerate(_prose(item, width - 2)))
    elif isinstance(block, Code):
        yield from map(literal, block.lines)


def _prose(text: str, width: int, style: str = "") -> Iterator[Text]:
    return (Text.assemble((line, style)) for line in wrap(literal(text).plain, width))


def _cell(cell: Cell) -> Text | Share:
    if isinstance(cell, Status):
        return Text(cell.verdict.replace("-", " "), _VERDICT_COLOURS[cell.verdict])
    return cell if isinstance(cell, Share) else literal(cell)


def _chart(points: tuple[TimelinePoint, ...], width: int, plain: bool) -> Iterator[Text]:
    """Allocated memory as columns, against the order of allocations. That is not time."""
    top_bytes = max(point.allocated_bytes for point in points)
    labels = {_CHART_HEIGHT - 1: format_bytes(top_bytes), 0: "0"}
    margin = max(map(len, labels.values())) + 1
    count = max(1, min(len(points), width - margin - len("evaluation")))  # The last label may overhang.
    stretches = (points[len(points) * i // count : len(points) * (i + 1) // count] for i in range(count))
    columns = [max(stretch, key=lambda point: point.allocated_bytes) for stretch in stretches]
    glyphs = " ...::::#" if plain else " ▁▂▃▄▅▆▇█"
    for row in reversed(range(_CHART_HEIGHT)):
        line = Text.assemble((labels.get(row, "").rjust(margin - 1) + " ", "dim"))
        for point in columns:
            eighths = round(8 * (point.allocated_bytes / top_bytes * _CHART_HEIGHT - row))
            line.append(glyphs[max(0, min(8, eighths))], _PHASE_COLOURS[point.phase])
        yield line
    axis = Text(" " * margin)
    stretches_by_phase = [(phase, len(list(members))) for phase, members in groupby(point.phase for point in columns)]
    for index, (phase, length) in enumerate(stretches_by_phase, start=1):
        has_room = len(phase) < length or index == len(stretches_by_phase)
        axis.append((f"|{phase}" if has_room else f"|{phase[0]}"[:length]).ljust(length), _PHASE_COLOURS[phase])
    yield axis


# JOINED: Fit a table to a width without cutting a figure.
#
# Bars shrink first, then text wraps, and then the bars go. Where the columns still do not fit, each row becomes a
# paragraph that names its cells.

_GAP = "  "
_BAR_WIDTH, _SHORT_BAR_WIDTH = 20, 8
_PROSE_WIDTH = 16  # Text in a narrower column reads a word at a time.
_NAME_WIDTH = 30  # A longer word may be broken.


@dataclass
class _Column:
    heading: str
    cells: Sequence[Text | Share]
    holds_figures: bool

    def __post_init__(self) -> None:
        self.holds_bars = any(isinstance(cell, Share) for cell in self.cells)
        texts = [self.heading, *(cell.plain for cell in self.cells if isinstance(cell, Text))]
        self.width = max(cell_len(line) for text in texts for line in text.split("\n"))
        readable = max(_PROSE_WIDTH, min(_NAME_WIDTH, max(map(widest_word, texts))))
        self.least_width = self.width if self.holds_figures else min(self.width, readable)
        if self.holds_bars:
            self.width, self.least_width = max(self.width, _BAR_WIDTH), max(self.width, _SHORT_BAR_WIDTH)

    def lines(self, cell: Text | Share, glyph: str) -> list[Text]:
        if isinstance(cell, Share):
            cell = Text(glyph * min(self.width, round(cell.fraction * self.width)), "blue")
        return [Text(line, cell.style) for line in fold(cell.plain, self.width)]

    def padded(self, line: Text | None) -> Text:
        line = line or Text()
        spaces = " " * (self.width - line.cell_len)
        return Text.assemble(spaces, line) if self.holds_figures else Text.assemble(line, spaces)


def table_lines(
    headings: Sequence[str], rows: Sequence[Sequence[Text | Share]], width: int, glyph: str
) -> Iterator[Text]:
    """`headings` are a view's: one that ends in `>` holds figures. Bars are drawn with `glyph`."""
    cells = [[row[index] if index < len(row) else Text() for row in rows] for index in range(len(headings))]
    columns = [_Column(name.rstrip(">"), each, name.endswith(">")) for name, each in zip(headings, cells, strict=True)]
    columns = [column for column in columns if column.width]
    if _total([column.least_width for column in columns]) > width:
        columns = [column for column in columns if not column.holds_bars]
    if _total([column.least_width for column in columns]) > width:
        return _paragraphs(columns, width)
    while _total([column.width for column in columns]) > width:
        loose = (column for column in columns if column.width > column.least_width)
        max(loose, key=lambda column: (column.holds_bars, column.width)).width -= 1
    return _grid(columns, glyph)


def _total(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _grid(columns: list[_Column], glyph: str) -> Iterator[Text]:
    rows = list(zip(*(column.cells for column in columns), strict=True))
    if any(column.heading for column in columns):
        rows.insert(0, tuple(Text(column.heading, "dim") for column in columns))
    for row in rows:
        for pieces in zip_longest(*(column.lines(cell, glyph) for column, cell in zip(columns, row, strict=True))):
            yield Text(_GAP).join(map(_Column.padded, columns, pieces))


def _paragraphs(columns: list[_Column], width: int) -> Iterator[Text]:
    for row in zip(*(column.cells for column in columns), strict=True):
        lines: list[Text] = []
        for column, cell in zip(columns, row, strict=True):
            if not isinstance(cell, Text) or not cell:
                continue
            label = f"{column.heading}: " if column.heading else ""
            pieces = [Text.assemble((line, cell.style)) for line in wrap(label + cell.plain, width - len(_GAP))]
            pieces[0].stylize("dim", 0, len(label))
            if lines and len(pieces) == 1 and lines[-1].cell_len + len(_GAP) + pieces[0].cell_len <= width:
                lines[-1] += Text(_GAP) + pieces.pop()
            for piece in pieces:
                lines.append(Text(_GAP if lines else "") + piece)
        yield from lines


# JOINED: Break plain text into lines, but never inside a figure or a command, or between a flag and its value.

_COMMAND = r"`[^`\n]+`"
_FLAG_AND_VALUE = r"--[a-z-]+ (?=\w)"
_NUMBER_AND_UNIT = r"\d (?:[KMGT]i?B|B|ms|s|M)\b"
_WORD = re.compile(rf" *(?:{_COMMAND}|{_FLAG_AND_VALUE}|{_NUMBER_AND_UNIT}|[^ \n])+")
_JOINT = re.compile(r"(?<=[./,])(?!\d)|(?<!\d)(?= )")


def wrap(text: str, width: int) -> list[str]:
    """A word that is wider than `width` overhangs, so that a path or a command can still be copied whole."""
    return [line for paragraph in text.split("\n") for line in _fill(_WORD.findall(paragraph), width)]


def fold(text: str, width: int) -> list[str]:
    """For a table's cell, which must not overhang. A long name is broken after a dot, slash or comma if it has one."""
    return [piece for line in wrap(text, width) for piece in _fill(_parts(line, width), width)]


def widest_word(text: str) -> int:
    return max((cell_len(word.lstrip(" ")) for word in _WORD.findall(text)), default=0)


def _parts(line: str, width: int) -> Iterator[str]:
    for part in _JOINT.split(line):
        yield from chop_cells(part, width)


def _fill(words: Iterable[str], width: int) -> list[str]:
    lines = [""]
    for word in words:
        if lines[-1] and cell_len(lines[-1] + word) > width:
            lines.append(word.lstrip(" "))
        else:
            lines[-1] += word
    return lines
