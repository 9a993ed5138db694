"""Render a view in the terminal. Every string is shown as it is: none is read as markup or as an escape code."""

import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.console import Console
from rich.text import Text

from memfit.core.forecast import TimelinePoint
from memfit.core.units import format_bytes
from memfit.reports.terminal_table import table_lines
from memfit.reports.view import Block, Cell, Code, Headline, Notes, Share, Status, Table, Timeline
from memfit.reports.wrapping import wrap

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
