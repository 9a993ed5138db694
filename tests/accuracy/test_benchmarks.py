"""The benchmarks' entry point. Their figures are not tested: timings need an idle machine."""

import subprocess
import sys

import pytest
from saved_run_checks import ROOT

IMPORT_ALL = """
import importlib
from benchmarks.__main__ import _FILES, _ON_REQUEST

assert _ON_REQUEST <= _FILES.keys()
for subject, name in _FILES:
    assert importlib.import_module(f"benchmarks.{subject}.{name}").run
for name in ("gpu.on_device", "estimation._old_behaviour"):  # Only their workers import these.
    importlib.import_module(f"benchmarks.{name}")
"""


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True)


def test_an_unknown_name_is_answered_with_the_known_ones():
    done = python("-m", "benchmarks", "savers", "windows")
    assert done.returncode == 2 and "windowed" in done.stderr


@pytest.mark.slow
def test_a_benchmark_prints_its_table_and_saves_it(tmp_path):
    done = python("-m", "benchmarks", "diagnosis", "long_logs", "--quick", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    saved = (tmp_path / "diagnosis-long_logs-quick.md").read_text()
    assert saved in done.stdout and "| 10 |" in saved and "Target: " in saved


@pytest.mark.slow
def test_every_benchmark_imports():
    done = python("-c", IMPORT_ALL)
    assert done.returncode == 0, done.stderr
