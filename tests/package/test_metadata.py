import ast
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import memfit

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = {name: lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"}
DISTRIBUTIONS = {"PIL": "pillow"}


def names(lines):
    return {canonicalize_name(Requirement(line).name) for line in lines}


def imported():
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_what_is_imported_is_declared_and_the_reverse():
    foreign = set(imported()) - sys.stdlib_module_names - {"memfit"}
    used = {canonicalize_name(DISTRIBUTIONS.get(name, name)) for name in foreign}
    required = names(PROJECT["dependencies"])
    assert used <= required.union(*map(names, EXTRAS.values()))
    assert required <= used


def test_every_requirement_has_a_lower_bound():
    for line in (*PROJECT["dependencies"], *(line for lines in EXTRAS.values() for line in lines)):
        assert {">=", "=="} & {clause.operator for clause in Requirement(line).specifier}, line


def test_this_environment_is_within_the_bounds():
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert requirement.specifier.contains(metadata.version(requirement.name), prereleases=True), requirement


def test_the_install_page_has_every_extra_and_messages_name_no_other():
    pages = (file.read_text(encoding="utf-8") for file in (ROOT / "docs").rglob("*.md"))
    assert any("pip install" in page and all(f"`{name}`" in page for name in EXTRAS) for page in pages)
    sources = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py"))
    offered = set(re.findall(r"pip install '(?:memfit|\.)\[(\w+)\]'", sources))
    assert offered and offered <= EXTRAS.keys()


def test_the_version_has_one_source(run):
    assert "version" not in PROJECT and run("--version") == (0, f"memfit {memfit.__version__}\n", "")
