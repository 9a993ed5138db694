"""Render a view in the terminal. No string is read as markup or as an escape code, and no figure is ever cut."""

import io
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from memfit.core.forecast import TimelinePoint
from memfit.core.units import format_bytes
from memfit.reports.view import Block, Cell, Code, Headline, Notes, Section, Share, Status, Table, Timeline, printable

_MIN_WIDTH, _MAX_WIDTH = 76, 110  # What goes down a pipe may be read anywhere, so only a terminal gets less.
_MIN_TERMINAL_WIDTH = 24
_CHART_HEIGHT = 7
_BAR_WIDTH, _SHORT_BAR_WIDTH = 20, 8
_PROSE_WIDTH = 16  # Text in a narrower column reads a word at a time.
_NAME_WIDTH = 30  # In a table, a longer word may be broken.
_VERDICT_COLOURS = {"fits": "green", "tight": "yellow", "unknown": "magenta", "does-not-fit": "red"}
_PHASE_COLOURS = {"forward": "cyan", "backward": "magenta", "optimizer": "yellow", "evaluation": "blue"}
# A command, a flag with its value, and a number with its unit.
_KEPT_TOGETHER = re.compile(r"`[^`\n]+`|--[a-z-]+ (?=\w)|\d (?:[KMGT]i?B|B|ms|s|M)\b")
_GLUE = "\ufdd0"  # Stands for their spaces while lines are broken. rich would break at a no-break space.


def show(sections: Iterable[Section], console: Console) -> None:
    # rich takes every dumb terminal to be 80 columns wide.
    width = shutil.get_terminal_size().columns if console.is_dumb_terminal else console.width
    width = max(_MIN_TERMINAL_WIDTH if console.is_terminal else _MIN_WIDTH, min(width, _MAX_WIDTH))
    blocks = (section for section in sections if section and isinstance(section, Block))
    with console:  # One write, which a reader such as `head` takes whole before it leaves.
        for index, block in enumerate(blocks):
            if index:
                console.print()
            for line in _lines(block, width, console):
                # Padding would follow a report into whatever it is pasted in.
                line.plain = line.plain.replace(_GLUE, " ").rstrip()
                console.print(line, soft_wrap=True)


def as_text(sections: Iterable[Section]) -> str:
    file = io.StringIO()
    show(sections, Console(file=file, width=_MAX_WIDTH, color_system=None, force_jupyter=False))
    return file.getvalue().rstrip()


def _lines(block: Block, width: int, console: Console) -> Iterator[Text]:
    if isinstance(block, Headline):
        yield from _wrap(_text(block.text, f"bold {_VERDICT_COLOURS[block.verdict]}"), width, console)
        yield from (line for detail in block.details for line in _wrap(_text(detail), width, console))
        return
    style = "bold yellow" if isinstance(block, Notes) and block.urgent else "bold"
    yield from _wrap(_text(block.title, style), width, console)
    indent = "  " if block.title else ""
    width -= len(indent)
    match block:
        case Table():
            body = _table(block, width, console)
        case Timeline():
            *bars, axis = _chart(block.points, width, console.options.ascii_only)
            body = [*bars, axis] if block.names_phases else bars
        case Notes():
            items = (_wrap(_text(item), width - 2, console) for item in block.items)
            body = [Text("  " if index else "- ") + line for item in items for index, line in enumerate(item)]
        case Code():
            body = [Text(printable(line)) for line in block.lines]
    yield from (Text(indent) + line for line in body)


def _text(words: str, style: str = "") -> Text:
    glued = _KEPT_TOGETHER.sub(lambda match: match[0].replace(" ", _GLUE), printable(words))
    return Text.assemble((glued, style), overflow="fold")


def _wrap(text: Text, width: int, console: Console) -> list[Text]:
    """A word that is too wide overhangs, so that a path or a command can still be copied whole."""
    text.overflow = "ignore"
    return list(text.wrap(console, width)) if text else []


def _table(table: Table, width: int, console: Console) -> list[Text]:
    """Bars shrink first, then text wraps, then the bars go. If it is still too wide, each row becomes a paragraph."""
    grids = [_grid(table, bar="")]
    if any(isinstance(cell, Share) for row in table.rows for cell in row):
        spare = width - 2 - console.measure(grids[0], options=console.options.update_width(width)).maximum
        glyph = "#" if console.options.ascii_only else "■"
        grids.insert(0, _grid(table, glyph * max(_SHORT_BAR_WIDTH, min(spare, _BAR_WIDTH))))
    for grid in grids:
        if sum((column.min_width or 0) + 2 for column in grid.columns) - 2 > width:
            continue  # rich would drop a column.
        rows = Segment.split_lines(console.render(grid, console.options.update_width(width)))
        lines = [Text.assemble(*((each.text, each.style or "") for each in row)) for row in rows]
        if all(cell_len(line.plain.rstrip()) <= width for line in lines):
            return lines
    paragraphs = (_wrap(_named_cells(table.columns, row, width - 2), width - 2, console) for row in table.rows)
    return [Text("  " if index else "") + line for each in paragraphs for index, line in enumerate(each)]


def _grid(table: Table, bar: str) -> rich.table.Table:
    has_headings = any(heading.rstrip(">") for heading in table.columns)
    grid = rich.table.Table(
        box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim", show_header=has_headings
    )
    columns = []
    for heading, *cells in zip(table.columns, *table.rows, strict=True):
        head, *body = texts = [_cell(cell, bar) for cell in (heading.rstrip(">"), *cells)]
        lines = [line for text in texts for line in text.plain.splitlines()]
        if not lines:
            continue
        # rich narrows even a column that may not wrap, unless it has a least width.
        least, holds_figures = max(map(cell_len, lines)), heading.endswith(">")
        if not holds_figures:
            word = max((cell_len(word) for line in lines for word in line.split()), default=0)
            least = min(least, max(_PROSE_WIDTH, min(word, _NAME_WIDTH)))
        is_fixed = least == max(map(cell_len, lines))
        grid.add_column(head, justify="right" if holds_figures else "left", no_wrap=is_fixed, min_width=least)
        columns.append(body)
    for row in zip(*columns, strict=True):
        grid.add_row(*row)
    return grid


def _cell(cell: Cell, bar: str) -> Text:
    if isinstance(cell, Share):
        return Text(bar[: max(round(cell.fraction * len(bar)), 0)], "blue")
    if isinstance(cell, Status):
        return Text(cell.verdict.replace("-", _GLUE), _VERDICT_COLOURS[cell.verdict])
    return _text(cell)


def _named_cells(headings: Sequence[str], row: Sequence[Cell], width: int) -> Text:
    parts = []
    for heading, cell in zip(headings, row, strict=True):
        if text := _cell(cell, bar=""):
            parts.append(part := Text.assemble((f"{name}: " if (name := heading.rstrip(">")) else "", "dim"), text))
            if part.cell_len <= width:
                part.plain = part.plain.replace(" ", _GLUE)
    return Text("  ").join(parts)


def _chart(points: Sequence[TimelinePoint], width: int, is_ascii: bool) -> Iterator[Text]:
    """Allocated memory as columns, against the order of allocations. That is not time."""
    top_bytes = max(point.allocated_bytes for point in points)
    labels = {_CHART_HEIGHT - 1: format_bytes(top_bytes), 0: "0"}
    margin = max(map(len, labels.values())) + 1
    count = max(1, min(len(points), width - margin - len("evaluation")))  # The last label may overhang.
    stretches = (points[len(points) * i // count : len(points) * (i + 1) // count] for i in range(count))
    columns = [max(stretch, key=lambda point: point.allocated_bytes) for stretch in stretches]
    glyphs = " ...::::#" if is_ascii else " ▁▂▃▄▅▆▇█"
    for row in reversed(range(_CHART_HEIGHT)):
        line = Text.assemble((labels.get(row, "").rjust(margin - 1) + " ", "dim"))
        for point in columns:
            eighths = round(8 * (point.allocated_bytes / top_bytes * _CHART_HEIGHT - row))
            line.append(glyphs[max(0, min(8, eighths))], _PHASE_COLOURS.get(point.phase))
        yield line
    axis = Text(" " * margin)
    stretches_by_phase = [(phase, len(list(members))) for phase, members in groupby(point.phase for point in columns)]
    for index, (phase, length) in enumerate(stretches_by_phase, start=1):
        has_room = len(phase) < length or index == len(stretches_by_phase)
        axis.append((f"|{phase}" if has_room else f"|{phase[0]}"[:length]).ljust(length), _PHASE_COLOURS.get(phase))
    yield axis
