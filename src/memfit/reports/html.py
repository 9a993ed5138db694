"""A view as a page, or as a fragment for a notebook. Every string passes through `_text`, so none is read as markup."""

import html
import os
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

from memfit.core.errors import InputError
from memfit.core.storing import check_writable, write_text
from memfit.core.units import format_bytes
from memfit.reports import view
from memfit.reports.view import Cell, Code, Headline, Notes, OnPage, Report, Section, Share, Status, Table, printable

PAGE_SUFFIXES = ".html", ".htm"

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="memfit">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<style>:root { color-scheme: light dark } body { margin: 0 auto; padding: 1.5rem 1rem 4rem; max-width: 60rem }</style>
"""
_UNBROKEN = re.compile(r"(?<!\S)--[a-z][a-z-]{0,30}|\d[\d,.]{0,15} (?:[KMGT]iB|m?s)\b")
_SIGNS = {"fits": "✓", "tight": "!", "unknown": "?", "does-not-fit": "✕"}  # Colour alone never carries a verdict.


def check_page_file(file: str | os.PathLike[str]) -> Path:
    """A slip such as `--html train.log` must not cost the log."""
    if os.fspath(file).strip() in ("", "-"):
        raise InputError("it needs the name of a file, such as report.html.")
    path = check_writable(file)
    if path.exists() and path.stat().st_size and path.suffix.lower() not in PAGE_SUFFIXES:
        with path.open("rb") as contents:
            if not contents.read(len(_HEAD)).startswith(b"<!doctype html>"):
                raise InputError(f"{path} exists and is not an HTML page, so it is left as it is. Name another file.")
    return path


def save_page(path: Path, report: Report) -> None:
    write_text(path, f"{_HEAD}<title>{_text(report.title)}</title>\n<main>\n{fragment(report)}\n</main>\n</html>\n")


def fragment(report: Report) -> str:
    """Its style reaches nothing outside it, and it takes the colours of whatever surrounds it."""
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = "\n".join(part for section in report.sections for part in _render(section))
    # The last two classes keep a notebook from reading text between dollar signs as a formula.
    opening = '<div class="memfit tex2jax_ignore mathjax_ignore">'
    return f"{opening}\n<style>\n{style}</style>\n<h1>{_text(report.title)}</h1>\n{body}\n</div>"


def _text(words: str) -> str:
    return html.escape(printable(words))


def _prose(words: str) -> str:
    """A browser would break a line inside a flag, or before a unit."""
    return _UNBROKEN.sub(r'<span class="unbroken">\g<0></span>', _text(words))


def _render(block: Section) -> Iterator[str]:
    if not block:
        return
    if isinstance(block, OnPage):
        inner = "\n".join(part for each in block.blocks for part in _render(each))
        yield f'<section class="part"><h2>{_prose(block.subject)}</h2>{inner}</section>' if block.subject else inner
        return
    if isinstance(block, Headline):
        details = "".join(f"<p>{_prose(detail.strip())}</p>" for detail in block.details)
        words = f"<div><h2>{_prose(block.text)}</h2>{details}</div>"
        yield f'<header class="verdict {block.verdict}">{_sign(block.verdict)}{words}</header>'
        return
    yield '<section class="urgent">' if isinstance(block, Notes) and block.urgent else "<section>"
    if block.title:
        yield f"<h2>{_prose(block.title)}</h2>"
    if isinstance(block, Table):
        yield _table(block)
    elif isinstance(block, Notes):
        yield f"<ul>{''.join(f'<li>{_prose(item)}</li>' for item in block.items)}</ul>"
    elif isinstance(block, Code):
        yield "<pre>{}</pre>".format(_text("\n".join(block.lines)))
    elif isinstance(block, view.Tree):
        yield f'<div class="tree">{_branch(block.root, max(block.root.size_bytes, 1), is_open=True)}</div>'
    else:
        yield _figure(block)
    yield "</section>"


def _table(table: Table) -> str:
    def row(tag: str, cells: Iterable[Cell]) -> str:
        pairs = zip(table.columns, cells, strict=True)
        return "<tr>{}</tr>".format(
            "".join(f'<{tag} class="{_class_of(cell, column)}">{_cell(cell)}</{tag}>' for column, cell in pairs)
        )

    headings = [column.rstrip(">") for column in table.columns]
    head = f"<thead>{row('th', headings)}</thead>" * any(headings)
    body = "\n".join(row("td", cells) for cells in table.rows)
    # On a phone, words that follow the figures go under their row.
    follows_figures = len(headings) > 2 and table.columns[-2].endswith(">")
    is_noted = follows_figures and any(_class_of(cells[-1], table.columns[-1]) == "long" for cells in table.rows)
    layout = f' class="noted" style="--columns: {len(headings) - 1}"' * is_noted
    return f'<div class="scrolls" tabindex="0"><table{layout}>{head}<tbody>{body}</tbody></table></div>'


def _class_of(cell: Cell, column: str) -> str:
    if isinstance(cell, Share):
        return "share"
    return "figure" if column.endswith(">") else "long" if isinstance(cell, str) and len(cell) > 24 else "short"


def _cell(cell: Cell) -> str:
    if isinstance(cell, Share):
        return _bar(cell.fraction, cell.is_gauge)
    if isinstance(cell, Status):
        return f'<span class="status {cell.verdict}">{_sign(cell.verdict)}{cell.verdict.replace("-", " ")}</span>'
    return _prose(cell)


def _sign(verdict: str) -> str:
    return f'<span class="sign" aria-hidden="true">{_SIGNS[verdict]}</span>'


def _bar(fraction: float, is_gauge: bool) -> str:
    filled = f'<span style="width: {min(max(fraction, 0), 1):.1%}"></span>'
    return f'<span class="bar{" gauge" * is_gauge}">{filled}</span>'


def _branch(branch: view.Branch, total_bytes: int, is_open: bool) -> str:
    """The way to the largest tensors is open at first."""
    note = f" <small>{_text(branch.note)}</small>" * bool(branch.note)
    size = f'<span class="figure">{format_bytes(branch.size_bytes)}</span>{_bar(branch.size_bytes / total_bytes, True)}'
    row = f'<span class="name">{_text(branch.name)}{note}</span> {size}'
    if not branch.branches:
        return f'<div class="leaf">{row}</div>'
    inner = (_branch(each, total_bytes, is_open and each is branch.branches[0]) for each in branch.branches)
    return f"<details{' open' * is_open}><summary>{row}</summary>{''.join(inner)}</details>\n"


def _figure(chart: view.Chart) -> str:
    """Each chart is drawn twice, since one that shrank to a phone's width would be unreadable."""
    from memfit.reports import charts  # matplotlib is slow to import, and most commands draw nothing.

    wide, narrow = (charts.draw(chart, size) for size in (charts.WIDE, charts.NARROW))
    caption = f"<figcaption>{_text(chart.caption)}</figcaption>" if chart.caption else ""
    # An untrusted notebook strips the style sheet and the SVG's tags, and would print all the words between them.
    drawings = f'<div class="wide">{wide}</div><div class="narrow">{narrow}</div>{caption}'
    advice = '<p class="untrusted">Trust this notebook, or run the cell again, to see the chart.</p>'
    return f'{advice}<div class="trusted" style="display: none"><figure>{drawings}</figure></div>'
