"""Patches to other libraries: each finds its target, and one that does not stops the run."""

import importlib
import inspect
import sys
import types

import pytest
from script_models import INTERPRETERS
from scripting import run_command, run_script

from memfit.core import patches
from memfit.core.errors import SimulationError
from memfit.core.patches import PatchError, around, is_at_least, replace, replacing

EVERY_LIBRARY = """
import contextlib, importlib, json, torch
from memfit.scripts.imports import awaited_modules
from memfit.core.patches import patched

for name in awaited_modules():
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(name)
torch.ones(1).cuda()
print(json.dumps({"patched": sorted(patched)}))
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


def test_patches_are_listed(library):
    with replacing(library, kept=lambda: "ours"):
        assert library.kept() == "ours"
    assert library.kept() == "real"
    assert "library.kept" in patches.patched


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
