"""Read the Markdown pages: their fenced blocks, links and headings. docs/architecture.md describes the convention."""

import itertools
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
RUN_PAGES = [ROOT / "README.md", *MANUAL]
PAGES = [*RUN_PAGES, *(ROOT / "examples").rglob("*.md")]  # tests/examples runs the examples.

_MARKER = re.compile(r"<!-- (?:exits with (?P<status>\d+)|(?P<left_out>not run|not compared): \S.*) -->")


@dataclass
class Block:
    place: str
    language: str
    code: str
    status: int = 0
    is_left_out: bool = False
    shown_output: str = ""

    @property
    def commands(self) -> list[str]:
        lines = self.code.replace("\\\n", " ").splitlines()
        return [line.strip() for line in lines if shlex.split(line, comments=True)]


def name_of(page):
    return os.path.relpath(page, ROOT)


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page):
    blocks, marker, previous = [], None, None
    for token in _tokens(page):
        if token.type == "html_block" and (marker := _MARKER.fullmatch(token.content.strip())):
            continue
        block = None
        if token.type == "fence":
            block = Block(f"{name_of(page)}:{token.map[0] + 1}", token.info.strip(), token.content)
            if marker:
                block.status, block.is_left_out = int(marker["status"] or 0), bool(marker["left_out"])
            if previous and block.language == "text" and not block.is_left_out:
                previous.shown_output = block.code
            blocks.append(block)
        marker, previous = None, block
    return blocks


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def links_of(page):
    """Markdown's links and images, and those in HTML such as <picture>."""
    html = MarkdownIt("commonmark").enable("table").render(page.read_text(encoding="utf-8"))
    return re.findall(r'\b(?:href|src|srcset)="([^"]+)"', html)


def code_spans_of(page):
    return [each.content for each in _inline(page) if each.type == "code_inline"]


def anchors_of(page):
    """As GitHub makes them."""
    tokens, anchors = _tokens(page), []
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchors.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return {f"{name}-{count}" if (count := anchors[:i].count(name)) else name for i, name in enumerate(anchors)}


def missing_line(shown, output):
    """The first line of `shown` that the output lacks, in that order. A terminal's width moves only the spacing."""
    rest = " ".join(output.split())
    for line in filter(str.strip, shown.splitlines()):
        pattern = ".*?".join(map(re.escape, " ".join(line.split()).split("...")))
        found = re.search(rf"(?<!\S){pattern}(?!\S)", rest)
        if not found:
            return line
        rest = rest[found.end() :]
    return None
