import subprocess
import sys

import pytest

from memfit.core.errors import MemfitError
from memfit.process.lazy import lazy_imports
from memfit.process.worker import Worker


def test_a_lazy_function_is_imported_only_where_it_runs(tmp_path, monkeypatch):
    (tmp_path / "heavy_module.py").write_text("def add(a, *, b):\n    return a + b\n")
    with lazy_imports():
        from heavy_module import add, missing

    with Worker({"PYTHONPATH": str(tmp_path)}) as worker:
        assert worker.call(add, 1, b=2) == 3
        with pytest.raises(MemfitError, match="has no attribute 'missing'"):
            worker.call(missing)
        assert worker.call(add, 2, b=2) == 4
    assert "heavy_module" not in sys.modules
    monkeypatch.syspath_prepend(tmp_path)
    assert add(2, b=3) == 5


def test_the_verbs_and_commands_import_without_torch():
    code = """
import importlib, pkgutil, sys, memfit.api, memfit.cli
for package in (memfit.api, memfit.cli):
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "memfit.api.train" in loaded
    assert not {"torch", "transformers", "peft", "accelerate", "datasets"} & set(loaded)
