"""`memfit/__init__.py` imports each name on its first use."""

import ast
import subprocess
import sys
from pathlib import Path

import memfit


def test_type_checkers_and_programs_see_the_same_names():
    tree = ast.parse(Path(memfit.__file__).read_bytes())
    [typed] = (node.body for node in tree.body if isinstance(node, ast.If))
    imports = [*typed, *(node for node in tree.body if isinstance(node, ast.ImportFrom))]
    modules = {alias.name: node.module for node in imports for alias in node.names if alias.name in memfit.__all__}
    assert modules == {name: getattr(memfit, name).__module__ for name in memfit.__all__}
    assert set(modules) <= set(dir(memfit)) and not hasattr(memfit, "estimates")


def test_importing_the_package_loads_only_core():
    program = "import sys, memfit; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert all(name.startswith("memfit.core") for name in loaded if name.startswith("memfit."))
    assert not {"rich", "psutil", "torch"}.intersection(loaded)
