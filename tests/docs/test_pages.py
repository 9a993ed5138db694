"""What can be checked of the pages without running them."""

import dataclasses
import re
import shlex
import tomllib
from urllib.parse import unquote, urlsplit

import pytest
from docs.pages import MANUAL, PAGES, ROOT, anchors_of, blocks_of, code_spans_of, links_of, name_of

import memfit
from memfit.cli import main

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)

_FLAG = r"--[a-z][\w-]*\b(?!-\*)"
_LAUNCHERS_FLAGS = {"--nproc-per-node", "--num_processes"}


def targets_of(page):
    links = [urlsplit(link) for link in links_of(page)]
    return [
        ((page.parent / unquote(link.path)).resolve() if link.path else page, link.fragment)
        for link in links
        if not link.scheme
    ]


def commands_of(page):
    blocks = [block for block in blocks_of(page) if block.language == "sh"]
    return [command for block in blocks for command in block.commands]


@each_page
def test_links_and_anchors_resolve(page):
    for target, anchor in targets_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{name_of(target)} has no heading #{anchor}"


def test_the_readme_links_to_every_page():
    assert set(MANUAL) <= {target for target, _ in targets_of(ROOT / "README.md")}


@each_page
def test_blocks_name_a_language_that_the_tests_know(page):
    for block in blocks_of(page):
        assert block.language in ("sh", "python", "text", "diff", "json", "toml", "yaml"), block.place
        if block.language == "python":
            compile(block.code, block.place, "exec")


@each_page
def test_memfit_commands_parse(page, run, monkeypatch):
    commands = main.commands()
    for command in commands:
        command.run = lambda **_: 0
    monkeypatch.setattr(main, "commands", lambda: commands)
    for command in commands_of(page):
        for arguments in re.findall(r"(?:^|[|;(&] ?|-m |=\S+ )memfit ([^|&;<>)]*)", command):
            status, _, error = run(*shlex.split(arguments, comments=True))
            assert status == 0, f"{command}\n{error}"


@each_page
def test_make_targets_and_extras_exist(page):
    text = "\n".join([*commands_of(page), *code_spans_of(page)])
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([a-z][\w-]*)", text, re.MULTILINE)) <= set(targets)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"(?:memfit|'\.)\[([a-z,]+)\]", text)
    assert {extra for each in named for extra in each.split(",")} <= set(extras)


def test_flags_in_prose_exist(run):
    helps = "".join(run(command, "--help")[1] for command in ("estimate", "plan", "explain", "measure", "train"))
    helps += "".join(
        run(*words)[1] for words in [["--help"], *([each, "--help"] for each in ("evaluate", "merge", "devices"))]
    )
    helps += run("estimate", "--help", "--")[1] + "".join(
        path.read_text() for path in (ROOT / "benchmarks").glob("**/[_cr]*.py")
    )
    known = set(re.findall(_FLAG, helps)) | _LAUNCHERS_FLAGS
    for page in PAGES:
        spans = [span for span in code_spans_of(page) if span.startswith(("--", "memfit "))]
        named = {flag for span in spans for flag in re.findall(_FLAG, span.partition(" -- ")[0])}
        added = re.findall(_FLAG, "".join(block.code for block in blocks_of(page) if block.language == "diff"))
        assert named <= known.union(added), name_of(page)


@each_page
def test_names_in_prose_exist(page):
    for span in code_spans_of(page):
        if name := re.fullmatch(r"memfit\.(?!json$)(\w+)(\(.*)?", span):
            assert hasattr(memfit, name[1]), span


@each_page
def test_source_paths_in_prose_exist(page):
    tops = {path.name: path.parent for folder in (ROOT, ROOT / "src/memfit") for path in folder.iterdir()}
    for span in code_spans_of(page):
        path = re.fullmatch(r"(?:python )?((\w+)/[\w/]+\.(?:py|toml|json))( .*)?", span)
        if path and path[2] in tops:
            assert (tops[path[2]] / path[1]).exists(), span


@pytest.mark.parametrize("result", [memfit.Forecast, memfit.Diagnosis, memfit.RunSummary])
def test_the_formats_page_lists_every_field_of_a_result(result):
    text = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    table = text.partition(f"fields of `memfit.{result.__name__}`")[2].partition("\n#")[0]
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\| `[^|]*", table, re.MULTILINE))))
    fields = {field.name for field in dataclasses.fields(result) if field.repr}
    assert fields <= listed <= fields | set(dir(result))
