import ast
import dataclasses
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import memfit
from memfit.cli.main import commands
from memfit.cli.reference import prose, reference, table

ROOT = Path(__file__).parents[2]
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = [
    "amp-* and *this*",
    "a|b <b>c</b> &amp; [d](e) ~~f~~",
    "__init__ _x_ a_b",
    "one ` tick \\*",
    "- not a list",
    "1. nor this",
    "# nor a heading",
    "> nor a quote",
]


@pytest.fixture(scope="module")
def page():
    return reference()


def inline_parts(markdown):
    return [
        [(part.type, part.content) for part in token.children] for token in MARKDOWN.parse(markdown) if token.children
    ]


def test_the_page_is_up_to_date(page):
    is_current = (ROOT / "docs/reference.md").read_text(encoding="utf-8") == page
    assert is_current, "docs/reference.md is stale. Run `make reference`."


@pytest.mark.parametrize("text", MARKUP)
def test_markup_stays_text(text):
    assert MARKDOWN.parse(prose(text))[0].type == "paragraph_open"
    assert inline_parts(prose(text)) == [[("text", text)]]
    assert inline_parts(table(("a", "b"), [(text, "`N|*P*`")]))[2:] == [[("text", text)], [("code_inline", "N|*P*")]]


def test_every_argument_is_there_with_its_help_and_shared_ones_once(page):
    texts = ["".join(content for _, content in parts) for parts in inline_parts(page)]
    for command in commands():
        for argument in command.arguments:
            assert argument.usage in texts and argument.meaning.replace("`", "") in texts
    assert texts.count("--max-grad-norm X") == 1 and "1.0" in texts[texts.index("--max-grad-norm X") + 1]


def test_every_public_name_is_there_and_signatures_are_python(page):
    assert all(re.search(rf"memfit\.{name}\b", page) for name in memfit.__all__)
    rows = re.findall(r"(?m)^\| `memfit\.([a-z_]+)` .* `(\(.*)` \|$", page.replace("\\|", "|"))
    functions = {name: ast.parse(f"def {name}{signature}: ...").body[0] for name, signature in rows}
    assert functions.keys() == set(filter(str.islower, memfit.__all__))
    assert ast.unparse(functions["merge"].args).endswith(
        "*, base: str | PathLike[str] | None=None, overwrite: bool=False"
    )


def test_every_field_of_a_public_class_is_there(page):
    for cls in filter(dataclasses.is_dataclass, (getattr(memfit, name) for name in memfit.__all__)):
        section = page.partition(f"### memfit.{cls.__name__}\n")[2].partition("\n#")[0]
        assert all(f"`{field.name}`" in section for field in dataclasses.fields(cls) if not field.metadata)


def test_every_link_has_its_heading(page):
    anchors = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", page)}
    links = set(re.findall(r"\]\(#(.*?)\)", page))
    assert "job-flags" in links and links <= anchors


def test_every_variable_of_memfits_own_is_there(page):
    sources = (file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py"))
    names = {name for source in sources for name in re.findall(r'"(MEMFIT_[A-Z_]+)"', source)}
    assert "MEMFIT_CACHE" in names and all(f"`{name}`" in page for name in names)
