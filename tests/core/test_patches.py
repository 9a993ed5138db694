"""Patches to other libraries: each finds its target, and one that does not stops the run."""

import ast
import importlib
import inspect
import sys
import types
from pathlib import Path

import pytest
from script_models import INTERPRETERS
from scripting import run_command, run_script

from memfit.core import patches
from memfit.core.errors import SimulationError
from memfit.core.patches import Patch, PatchError, add, around, is_at_least, replace, replacing, replacing_module

EVERY_LIBRARY = """
import contextlib, importlib, json, torch
from memfit.scripts.imports import awaited_modules
from memfit.core.patches import applied

for name in awaited_modules():
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(name)
torch.ones(1).cuda()
print(json.dumps({"patched": [patch.target for patch in applied()]}))
"""
SWALLOWING = """
    import torch
    try:
        import {}
    except BaseException:
        pass
    print("It went on.")
    torch.ones(1).cuda()
"""


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.__version__, module.kept = "2.10.0.dev3", lambda: "real"
    monkeypatch.setitem(sys.modules, "library", module)
    return module


@pytest.mark.parametrize(
    "patch",
    [
        lambda module: around(module, "kept", "moved")(print),
        lambda module: replace(module, moved=print),
        lambda module: replace(module, types.ModuleType("library.part"), moved=print),
        lambda module: replacing(module, moved=print).__enter__(),
    ],
)
def test_a_missing_name_is_an_error_that_names_it(library, patch):
    with pytest.raises(PatchError, match=r"library\.moved, and library 2\.10\.0\.dev3 has no such name") as error:
        patch(library)
    assert not isinstance(error.value, SimulationError)  # The planner would go on to the next recipe.
    assert (library.kept(), hasattr(library, "moved")) == ("real", False)


def test_patches_are_listed_with_the_module_that_made_them(library):
    with replacing(library, kept=lambda: "ours"):
        assert library.kept() == "ours"
    assert library.kept() == "real"
    around(library, "kept")(lambda original: original().upper())
    add(library, new=1)
    assert (library.kept(), library.new) == ("REAL", 1)
    assert [patch for patch in patches.applied() if patch.owner == "library"] == [
        Patch("library", "kept", __name__, is_temporary=False),
        Patch("library", "kept", __name__, is_temporary=True),
        Patch("library", "new", __name__, is_temporary=False),
    ]


def test_a_module_is_replaced_only_inside_the_block(library):
    with replacing_module("library", types), replacing_module("absent", types):
        assert importlib.import_module("library") is importlib.import_module("absent") is types
    assert sys.modules["library"] is library
    assert "absent" not in sys.modules
    assert Patch("sys.modules", "absent", __name__, is_temporary=True) in patches.applied()


# What any program may set for its own process.
NOT_PATCHES = "os.environ", "sys.argv", "sys.path", "sys.modules['__main__']"


def root_of(node):
    """`a` for `vars(a.b)["c"].d`. `type(x)` is a class that is not ours to change."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("vars", "getattr") and node.args:
        return root_of(node.args[0])
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).replace("importlib.", "") + "()"
    return root_of(node.value) if isinstance(node, (ast.Attribute, ast.Subscript)) else ast.unparse(node)


def changed_by(node):
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return node
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in ("setattr", "delattr"):
        return node.args[0]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("update", "setdefault", "pop"):
        holder = ast.unparse(node.func.value)
        return node.func.value if holder.startswith("vars(") or holder.endswith(("sys.modules", "__dict__")) else None
    return None


def other_patches(scope, libraries=frozenset({"type()", "import_module()"})):
    """The lines that change what was imported, an alias of that, or the module that an import hook was given."""
    nodes = list(ast.walk(scope))
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            libraries |= {(each.asname or each.name).partition(".")[0] for each in node.names}
    for node in scope.body:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value and root_of(node.value) in libraries:
            libraries |= {ast.unparse(each) for each in getattr(node, "targets", None) or [node.target]}
    lines = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node is not scope:
            is_hook = any("when_imported" in ast.unparse(each) for each in node.decorator_list)
            lines |= other_patches(node, libraries | {each.arg for each in node.args.args[:is_hook]})
        elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith(("mock.patch", "patch.object")):
            lines |= set() if node.args and "os.environ" in ast.unparse(node.args[0]) else {node.lineno}
        elif (target := changed_by(node)) and root_of(target) in libraries:
            lines |= set() if ast.unparse(target).startswith(NOT_PATCHES) else {node.lineno}
    return lines


@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.is_available = print",
        "setattr(torch, name, print)",
        "vars(torch)['new'] = print",
        "vars(torch).update(new=print)",
        "del sys.modules['kernels']",
        "mock.patch.object(torch, 'empty')",
        "type(trainer).train = print",
        "_C = torch._C; _C.new = print",
        "@when_imported('peft')\ndef adapt(module): module.new = print",
    ],
)
def test_other_ways_to_patch_are_noticed(code):
    assert other_patches(ast.parse(f"import sys, torch\n{code}"))
    assert not other_patches(ast.parse("import os\nos.environ['A'] = model.name = vars(model)['forward'] = ''"))


def test_the_source_patches_only_through_the_registry():
    registry = Path(patches.__file__)
    files = (file for file in registry.parents[1].rglob("*.py") if file != registry)
    found = [f"{file}:{line}" for file in files for line in other_patches(ast.parse(file.read_text()))]
    assert not found, "Use memfit.core.patches at:\n" + "\n".join(found)


def test_releases_compare_as_numbers(library):
    assert [is_at_least("library", 2, minor) for minor in (9, 10, 11)] == [True, True, False]


@pytest.mark.parametrize(
    ("files", "imported", "target"),
    [
        ({"peft_model.py": "class PeftModel: ..."}, "peft.peft_model", "peft.peft_model.PeftModel.save_pretrained"),
        ({"peft_model.py": ""}, "peft.peft_model", "peft.peft_model.PeftModel"),
        ({"renamed.py": ""}, "peft", "peft.peft_model"),
    ],
)
def test_a_script_cannot_swallow_a_moved_target(tmp_path, files, imported, target):
    (tmp_path / "peft").mkdir()
    for name, text in (files | {"__init__.py": "__version__ = '9.0'", "config.py": ""}).items():
        (tmp_path / "peft" / name).write_text(text)
    run = run_script(tmp_path, SWALLOWING.format(imported))
    assert (run.status, run.result) == (2, None), run.output
    assert f"patch {target}, and peft 9.0 has no such name" in " ".join(run.output.split())
    assert "It went on." not in run.output


def test_a_users_own_module_may_have_a_librarys_name(tmp_path):
    for name in ("kernels", "lightning"):
        (tmp_path / f"{name}.py").write_text("")
    assert run_script(tmp_path, SWALLOWING.format("kernels, lightning")).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("python", INTERPRETERS)
def test_every_patch_finds_its_target(tmp_path, python):
    run = run_command(tmp_path, python, "-c", EVERY_LIBRARY)
    assert run.result, run.output
    some = {"torch.Tensor.cuda", "safetensors.safe_open", "transformers.trainer.Trainer._save_checkpoint"}
    assert some <= set(run.printed()["patched"])


def test_loading_still_leaves_its_conversions_on_the_model():
    assert "model._weight_conversions =" in inspect.getsource(
        importlib.import_module("transformers.core_model_loading")
    )
