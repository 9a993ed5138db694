"""Draw a view's charts with matplotlib, as SVG that scales, takes the page's text colour and has tooltips.

Patterns, markers and dashes repeat whatever a colour says.
"""

import io
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, groupby
from operator import attrgetter
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Ruler
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.text import Annotation
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from memfit.core.forecast import TimelinePoint
from memfit.core.units import GIB, KIB, MIB, format_bytes, format_seconds
from memfit.reports.view import Axis, Chart, Gantt, Limit, Plot, Series, Timeline, printable

WIDE, NARROW = (930, 360), (360, 340)  # In CSS pixels, which the SVG's points stand for.
_INK = "#010203"  # Stands for the colour of the page's text, which only the browser knows.

_POINTS_PER_INCH = 72
_INKED = "text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.14,
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    **dict.fromkeys(_INKED, _INK),
}
# Okabe and Ito's palette, which stays distinct under each common colour blindness.
_BLUE, _ORANGE, _GREEN = "#0072b2", "#e69f00", "#009e73"
_P_INK, _SKY, _RED, _YELLOW = "#cc79a7", "#56b4e9", "#d55e00", "#f0e442"
_GREY, _HATCH = "#8c8c8c", "#00000070"
_LAYERS = {  # From the bottom: the steadier, the lower.
    "context": (_GREY, ""),
    "weights": (_BLUE, ""),
    "optimizer_state": (_SKY, "///"),
    "gradients": (_GREEN, "\\\\\\\\"),
    "activations": (_ORANGE, ""),
    "logits": (_P_INK, "xxx"),
    "temporaries": (_YELLOW, ".."),
    "allocated": (_BLUE, ""),
    "cache": (f"{_GREY}40", ""),
}
# Six colours, seven markers and four dashes, so that no two of a sweep's lines look alike.
_LINE_LOOKS = (_BLUE, _RED, _GREEN, _P_INK, _ORANGE, _SKY), "os^DvPX", ("-", "--", "-.", ":")
_CHIP = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 2}
_SHORT_NAMES = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}
_FARTHEST_LIMIT = 4  # Times the highest figure. A limit above that would flatten the chart.
_WIDEST_LINEAR_RANGE = 12
_LABEL_GAP = 7  # Between a mark and its label, in points.
_FARTHEST_ROWS = 4


@dataclass
class _Canvas:
    axes: Axes
    is_narrow: bool
    hints: dict[str, tuple[str, str]] = field(default_factory=dict)

    def hint(self, artist: Artist, words: str, css_class: str = "") -> None:
        """Show the words when the pointer rests on the artist."""
        artist.set_gid(name := f"hint-{len(self.hints)}")
        self.hints[name] = printable(words), f"hinted {css_class}".strip()


def draw(chart: Chart, size: tuple[int, int]) -> str:
    painters: dict[type, Any] = {Timeline: _paint_timeline, Plot: _paint_plot, Gantt: _paint_gantt}
    # The caller's own matplotlib settings stay out. The salt keeps apart the ids of charts in one notebook.
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": uuid.uuid4().hex}]):
        figure = Figure((size[0] / _POINTS_PER_INCH, size[1] / _POINTS_PER_INCH), layout="constrained")
        canvas = _Canvas(figure.subplots(), is_narrow=size == NARROW)
        painters[type(chart)](chart, canvas)
        figure.savefig(file := io.BytesIO(), format="svg", transparent=True)
    root = ElementTree.fromstring(file.getvalue())
    for element in root.iter():
        _adapt(element, canvas.hints)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": printable(chart.title)}
    return ElementTree.tostring(root, encoding="unicode")


def _adapt(element: ElementTree.Element, hints: dict[str, tuple[str, str]]) -> None:
    # HTML takes SVG without namespaces. matplotlib's own style sheet would reach the whole page.
    element[:] = [child for child in element if _local(child.tag) not in ("metadata", "style")]
    element.tag, element.tail = _local(element.tag), None
    element.attrib = {_local(name): " ".join(value.split()) for name, value in element.attrib.items()}
    if style := element.get("style"):
        element.set("style", style.replace(_INK, "currentColor") + "; font-family: inherit" * (element.tag == "text"))
    if element.tag == "g" and (name := element.attrib.pop("id", "")) in hints:
        ElementTree.SubElement(element, "title").text, element.attrib["class"] = hints[name]


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _paint_timeline(timeline: Timeline, canvas: _Canvas) -> None:
    axes, columns = canvas.axes, [_layers_of(point, timeline.outside_bytes) for point in timeline.points]
    totals = [sum(column.values()) for column in columns]
    highest = max(*totals, timeline.reach_bytes)
    unit = _scale(axes.yaxis, Axis("", "bytes"), highest)
    tops = [0.0] * len(columns)
    for kind, (colour, hatch) in _LAYERS.items():
        if any(kind in column for column in columns):
            bottoms, tops = tops, [top + column.get(kind, 0) / unit for top, column in zip(tops, columns, strict=True)]
            look: dict[str, Any] = {"facecolor": colour, "hatch": hatch, "edgecolor": _HATCH, "linewidth": 0}
            axes.stairs(tops, baseline=bottoms, fill=True, label=kind.replace("_", " "), **look)
    for index, (point, column) in enumerate(zip(timeline.points, columns, strict=True)):
        lines = [f"{point.phase}: " * timeline.names_phases + f"{format_bytes(point.allocated_bytes)} allocated"]
        lines += [
            f"{kind.replace('_', ' ')} {format_bytes(column[kind])}" for kind in reversed(_LAYERS) if kind in column
        ]
        strip = Rectangle((index, 0), 1, 1, transform=axes.get_xaxis_transform(), fill=False, linewidth=0)
        canvas.hint(axes.add_artist(strip), "\n".join(lines), "column")
    peak = max(range(len(columns)), key=lambda index: timeline.points[index].allocated_bytes)
    peak_top = (totals[peak] - columns[peak].get("cache", 0)) / unit
    axes.plot(peak + 0.5, peak_top, "v", color=_INK, markersize=8, label="peak", clip_on=False)
    top = _mark_limits(canvas, timeline.limits, highest, unit, "left")
    axes.set(xlim=(0, len(columns)), ylim=(0, 1.1 * top), xticks=[])
    if any(limit.size_bytes < highest for limit in timeline.limits):
        for label in axes.texts:  # No ink reads well on every layer.
            label.set(color="black", bbox=_CHIP)
    if timeline.names_phases:
        _mark_phases(canvas, timeline.points)
    _legend(canvas)


def _layers_of(point: TimelinePoint, outside_bytes: int) -> dict[str, int]:
    layers = point.bytes_by_kind or {"allocated": point.allocated_bytes}
    layers = layers | {"context": outside_bytes, "cache": point.reserved_bytes - point.allocated_bytes}
    return {kind: size_bytes for kind, size_bytes in layers.items() if size_bytes > 0}


def _mark_phases(canvas: _Canvas, points: Sequence[TimelinePoint]) -> None:
    """A phase too short for its name gets a shorter one, or its initial."""
    letters_per_point = (38 if canvas.is_narrow else 115) / len(points)
    stretches = [(phase, len(list(members))) for phase, members in groupby(point.phase for point in points)]
    start, middles, names = 0, [], []
    for phase, length in stretches:
        if start:
            canvas.axes.axvline(start, color=_INK, linewidth=0.8, alpha=0.5)
        room = length * letters_per_point
        middles.append(start + length / 2)
        names.append(
            phase if room > len(phase) else _SHORT_NAMES.get(phase, phase[:4]) if room > 3 else phase[0] * (room > 0.7)
        )
        start += length
    canvas.axes.set_xticks(middles, names)
    canvas.axes.tick_params(axis="x", length=0)


def _paint_plot(plot: Plot, canvas: _Canvas) -> None:
    axes, points = canvas.axes, [point for series in plot.series for point in series.points]
    xs, lowest, highest = sorted({point.x for point in points}), min(p.y for p in points), max(p.y for p in points)
    is_log = (
        plot.y.unit != "number" and lowest > 0 and (highest > _WIDEST_LINEAR_RANGE * lowest or len(plot.limits) > 1)
    )
    if is_size := plot.x.unit == "size":
        axes.set_xscale("log", base=2)
    if is_log:
        axes.set_yscale("log")
    x_unit, y_unit = _scale(axes.xaxis, plot.x, xs[-1], is_size), _scale(axes.yaxis, plot.y, highest, is_log)
    if is_size:
        axes.set_xticks(_spread_out(xs, 5 if canvas.is_narrow else 14))
    looks = zip(*map(cycle, _LINE_LOOKS), strict=False)
    for series in plot.series:
        _paint_series(canvas, series, x_unit, y_unit, (_GREY, ".", "") if series.style == "faint" else next(looks))
    # Memory rises with size and falls with time, so the emptier side differs.
    top = _mark_limits(canvas, plot.limits, highest, y_unit, "left" if is_size else "right")
    if plot.y.unit != "number":
        axes.set_ylim(*((None, 1.5 * top) if is_log else (0, 1.12 * top)))
    axes.grid()
    _legend(canvas)
    _untangle(axes)


def _paint_series(canvas: _Canvas, series: Series, x_unit: float, y_unit: float, look: tuple[str, str, str]) -> None:
    axes, (colour, marker, dashes) = canvas.axes, look
    xs, ys = [point.x / x_unit for point in series.points], [point.y / y_unit for point in series.points]
    if series.style == "curve" and len(xs) > 1:
        axes.plot(xs, ys, color=colour, linewidth=1.5, label=series.name)
        return
    line = dashes if series.style == "joined" else ""
    axes.plot(xs, ys, color=colour, linestyle=line, linewidth=2)
    key = "none" if all(point.is_outlined for point in series.points) else colour
    axes.plot([], [], color=colour, linestyle=line, marker=marker, markerfacecolor=key, markersize=8, label=series.name)
    for point, x, y in zip(series.points, xs, ys, strict=True):
        fill = "none" if point.is_outlined else colour
        [dot] = axes.plot(x, y, marker, color=colour, markerfacecolor=fill, markersize=9, markeredgewidth=1.5)
        canvas.hint(dot, point.hint)
        if point.label:
            axes.annotate(point.label, (x, y), (7, 5), textcoords="offset points", in_layout=False)


def _paint_gantt(gantt: Gantt, canvas: _Canvas) -> None:
    axes, ranks = canvas.axes, 1 + max(gantt.rank_of_stage)
    end_seconds = max(turn.end_seconds for turn in gantt.turns) or 1
    unit = _scale(axes.xaxis, Axis("predicted time", "seconds"), end_seconds)
    looks = {"forward": (_SKY, ""), "backward": (_ORANGE, "//")}
    for phase, (colour, hatch) in looks.items():
        axes.add_patch(Rectangle((0, 0), 0, 0, facecolor=colour, hatch=hatch, edgecolor=_HATCH, label=phase))
    for turn in gantt.turns:
        rank, seconds = gantt.rank_of_stage[turn.stage], turn.end_seconds - turn.start_seconds
        colour, hatch = looks[turn.phase]
        look: dict[str, Any] = {"facecolor": colour, "hatch": hatch, "edgecolor": "#00000040", "linewidth": 0.6}
        box = axes.add_artist(Rectangle((turn.start_seconds / unit, rank - 0.4), seconds / unit, 0.8, **look))
        box.set_in_layout(False)
        name = str(turn.micro_batch + 1)
        canvas.hint(box, f"stage {turn.stage}, {turn.phase} of micro-batch {name}: {format_seconds(seconds)}")
        if seconds / end_seconds * (36 if canvas.is_narrow else 105) > len(name) and ranks <= 16:
            middle = (turn.start_seconds + seconds / 2) / unit
            axes.text(middle, rank, name, ha="center", va="center", color="black", fontsize=10, in_layout=False)
    axes.set(xlim=(0, end_seconds / unit), ylim=(ranks - 0.5, -0.5), ylabel="rank")
    axes.set_yticks(range(0, ranks, math.ceil(ranks / 16)))
    figure: Any = axes.figure
    figure.set_figheight(figure.get_figheight() * min(0.3 + 0.1 * ranks, 1.2))
    _legend(canvas)


def _scale(ruler: Ruler, axis: Axis, highest: float, is_log: bool = False) -> float:
    """Label an axis in the unit that suits its highest value, and return that unit."""
    units = {"bytes": ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")), "seconds": ((1, "s"), (1e-3, "ms"))}
    choices = units.get(axis.unit, ((1, ""),))
    unit, name = next((each for each in choices if highest >= each[0]), choices[-1])
    ruler.set_label_text(", ".join(filter(None, [axis.label, name, "log scale" * is_log])))
    ratios = LogLocator(2, numticks=8) if axis.unit == "bytes" else LogLocator(10, subs=(1, 3))
    is_step = axis.unit == "step"
    evenly = MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_step, min_n_ticks=1 if is_step else 2)
    ruler.set_major_locator(ratios if is_log else evenly)
    ruler.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"))
    ruler.set_minor_locator(NullLocator())
    return unit


def _spread_out(sizes: Sequence[float], most: int) -> list[float]:
    """Those whose labels do not collide on a logarithmic axis."""
    least_ratio, kept = (sizes[-1] / sizes[0]) ** (1 / most), [sizes[0]]
    for size in sizes[1:]:
        if size >= kept[-1] * least_ratio:
            kept.append(size)
    return kept


def _mark_limits(canvas: _Canvas, limits: Sequence[Limit], highest_bytes: float, unit: float, side: Any) -> float:
    """Returns how high the chart must reach."""
    axes, top_bytes, beyond = canvas.axes, highest_bytes, []
    for size_bytes, alike in groupby(sorted(limits, key=lambda limit: -limit.size_bytes), attrgetter("size_bytes")):
        name = printable(f"{' and '.join(limit.name for limit in alike)}, {format_bytes(size_bytes)}")
        if size_bytes > _FARTHEST_LIMIT * highest_bytes:
            beyond.append(f"↑ {name}")
            continue
        axes.axhline(size_bytes / unit, color=_INK, linestyle=(0, (6, 3)), linewidth=1.5)
        place = 0.01 if side == "left" else 0.99, size_bytes / unit
        label = axes.annotate(name, place, (0, 5), axes.get_yaxis_transform(), "offset points")
        label.set(fontsize=11, horizontalalignment=side, in_layout=False)
        top_bytes = max(top_bytes, size_bytes)
    axes.set_title("\n".join(beyond), loc=side, fontsize=11)
    return top_bytes / unit


def _legend(canvas: _Canvas) -> None:
    names = canvas.axes.get_legend_handles_labels()[1]
    columns = max((46 if canvas.is_narrow else 135) // (max(map(len, names)) + 4), 1)
    figure: Any = canvas.axes.figure
    figure.legend(loc="outside lower center", ncols=columns, fontsize=10.5 if canvas.is_narrow else 12)
    figure.set_figheight(figure.get_figheight() + 0.22 * (math.ceil(len(names) / columns) - 1))


def _untangle(axes: Any) -> None:
    """Move each label to the nearest place where it covers no other label, mark or line. Earlier ones choose first."""
    labels = [text for text in axes.texts if isinstance(text, Annotation)]
    if len(labels) < 2:
        return
    figure = axes.figure
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # Another layout would move what has been placed.
    places_named = {label.xy for label in labels}
    marks = (line for line in axes.lines if line.get_gid() and tuple(line.get_xydata()[0]) in places_named)
    limits = (line for line in axes.lines if line.get_transform() != axes.transData)
    taken = [line.get_window_extent() for line in (*marks, *limits)]
    for label in labels:
        places = list(_places(label))
        for place in (*places, places[0]):
            label.xyann, side = place
            label.set_horizontalalignment(side)
            box = label.get_window_extent()
            if axes.bbox.x0 <= box.x0 and box.x1 <= figure.bbox.x1 and not box.count_overlaps(taken):
                break
        taken.append(box)


def _places(label: Any) -> Iterator[tuple[tuple[float, float], Any]]:
    """A mark's label may change sides. That of a line stays at its end."""
    (across, up), row = label.xyann, label.get_fontsize() + 2
    sides = [(_LABEL_GAP, "left"), (-_LABEL_GAP, "right")] if across else [(0, label.get_horizontalalignment())]
    for rows in range(_FARTHEST_ROWS):
        for height in (up + rows * row, -(rows + 1) * row):
            yield from (((shift, height), side) for shift, side in sides)
