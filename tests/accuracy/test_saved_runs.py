"""Runs that the GPU check or `--save-run` saved, against today's predictions.

Those in `gpu/` were measured on real GPUs. Those in `cpu/` come from a CPU, and say nothing about CUDA's kernels.
"""

from types import SimpleNamespace

import pytest
from saved_run_checks import GPU_RUNS, ROOT, Comparison, Figure, compare, compare_job

from memfit.core.catalogue import find_device
from memfit.core.units import GIB
from memfit.measurement.saved_runs import read_runs, saved_device
from memfit.measurement.trials import worker_environment
from memfit.process.worker import Worker

QUICK = "job causal-lm", "op linear"
ROWS = [
    pytest.param(
        folder.name,
        row,
        id=f"{folder.name}:{file.stem}:{row.get('case', row['id'])}",
        marks=() if row.get("case") in QUICK else pytest.mark.slow,
    )
    for folder in (GPU_RUNS, GPU_RUNS.with_name("cpu"))
    for file in sorted(folder.glob("*.json"))
    for row in read_runs(file)
]


@pytest.fixture(scope="module")
def simulator():
    with Worker(worker_environment(on_cpu=True) | {"PYTHONPATH": str(ROOT / "tests" / "helpers")}) as worker:
        yield worker


def test_there_are_saved_runs():
    assert ROWS


@pytest.mark.parametrize(("folder", "row"), ROWS)
def test_a_saved_run_is_predicted(folder, row, simulator):
    assert (row["device"] == "cpu") == (folder == "cpu"), "only a run on a GPU belongs in gpu/"
    if saved_device(row) is None:
        pytest.skip(f"memfit has no kernel rules for {row['gpu']}")
    then = f"with torch {row['torch']} and transformers {row['transformers']}, predicted as {row.get('predicted')}"
    assert not compare(row, simulator).problems, then


@pytest.mark.parametrize(("factor", "agrees"), [(1.01, True), (0.99, True), (1.03, False), (0.97, False)])
def test_a_figure_outside_its_tolerance_is_a_problem(factor, agrees):
    assert (not Comparison((Figure("allocated_bytes", GIB, int(GIB * factor), 0.02),)).problems) == agrees


def _problems(verdict="fits", row=(), **measured):
    forecast = SimpleNamespace(
        verdict=verdict,
        is_worth_trying=verdict in ("fits", "tight"),
        device=find_device("t4"),
        batch=1,
        peak_allocated_bytes=GIB,
        peak_reserved_bytes=GIB,
        step_seconds=1.0,
    )
    figures = {"allocated_bytes": GIB, "reserved_bytes": GIB, "step_seconds": 1.0, "outside_allocator_bytes": 0}
    return compare_job({"measured": figures | measured, **dict(row)}, forecast).problems


@pytest.mark.parametrize(
    ("verdict", "runs"), [("fits", True), ("tight", True), ("unknown", False), ("does-not-fit", False)]
)
def test_the_verdict_must_say_whether_the_job_ran(verdict, runs):
    assert bool(_problems(verdict, out_of_memory=True)) == runs
    assert bool(_problems(verdict)) != runs


@pytest.mark.parametrize(
    ("losses", "agrees"), [([5.0, 4.001], True), ([5.0, 4.02], False), ([5.0, float("nan")], False), ([5.0], False)]
)
def test_a_resumed_run_must_repeat_the_losses(losses, agrees):
    assert (not _problems(losses=losses, uninterrupted_losses=[5.0, 4.0])) == agrees


@pytest.mark.parametrize(("seconds", "agrees"), [(1.4, True), (0.7, True), (1.6, False), (0.6, False)])
def test_only_a_calibration_is_held_to_a_step_time(seconds, agrees):
    assert not _problems(step_seconds=seconds)
    assert (not _problems(row={"calibration": "made today"}, step_seconds=seconds)) == agrees
