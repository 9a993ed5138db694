"""`make gpu-check` itself, and every run that it or `--save-run` left in tests/data/gpu against today's predictions."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from gpu_check_compare import DATA, ROOT, Comparison, Figure, compare, compare_job, import_path

from memfit.core.calibration import calibration_file
from memfit.core.catalogue import find_device
from memfit.core.units import GIB
from memfit.measurement.saved_runs import read_runs, saved_device
from memfit.measurement.trials import worker_environment
from memfit.process.worker import Worker

RUNS = [
    pytest.param(row, id=f"{file.stem}:{row['id']}") for file in sorted(DATA.glob("*.json")) for row in read_runs(file)
]
NO_RUNS = pytest.mark.skip(
    reason="tests/data/gpu holds no runs yet: `make gpu-check` writes them on a machine with a GPU"
)
ABSENT = "bitsandbytes", "tyro", "shtab", "trl", "datasets", "landlock"

# Cases of the test's own. `system` makes a grandchild, which would outlive a worker that was killed alone.
HANGING = """
import sys
import gpu_check
from gpu_check_runner import Case, Outcome

def keep(runner, name):
    with runner.on_device("os:getpid"):
        runner.save(name, {"measured": {}})
    yield Outcome(name, "ok")

def hang(runner, name):
    with runner.on_device("os:getpid") as worker:
        yield worker.call("os:system", "echo $$ > sleeper; exec sleep 1000")

gpu_check.CASES[:] = Case("before", keep), Case("hangs", hang), Case("after", keep)
sys.exit(gpu_check.main())
"""


@pytest.fixture(scope="module")
def simulator():
    with Worker(worker_environment(on_cpu=True) | import_path()) as worker:
        yield worker


@pytest.mark.parametrize("row", RUNS or [pytest.param(None, marks=NO_RUNS)])
def test_a_run_on_a_gpu_is_predicted(row, simulator):
    assert row["device"] != "cpu", "a run on the CPU is not GPU data"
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


def _make(tmp_path, only, hidden=ABSENT):
    """With no .venv, and with packages hidden from every process. Returns the status, the lines and the rows."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden!r}))")
    out, arguments = tmp_path / "my runs", f"ARGS=--device cpu --timeout 300 --only '{only}'"
    done = subprocess.run(
        ["make", "-s", "gpu-check", f"VENV={tmp_path}/none", f"PYTHON={sys.executable}", f"OUT={out}", arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "MEMFIT_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert not (tmp_path / "none").exists()
    rows = {row["case"]: row for file in out.glob("*.json") for row in read_runs(file)}
    return done.returncode, " ".join((done.stdout + done.stderr).split()), rows


@pytest.mark.slow
def test_the_check_starts_and_skips_by_name_what_is_not_installed(tmp_path):
    status, said, rows = _make(tmp_path, "nf4|8bit|job lora|job fsdp|op linear")
    assert status == 0, said
    for name in ("job nf4", "job adamw-8bit"):
        assert f"{name} skipped It needs bitsandbytes, which is not installed." in said
    assert "2 skipped, 3 ok" in said
    assert rows.keys() == {"job lora", "job fsdp", "op linear"}
    assert rows["job fsdp"]["parallel"]["world_size"] == 1
    assert sorted(file.suffix for file in (tmp_path / "my runs").iterdir()) == [".json", ".log"]


def test_the_check_names_a_package_that_it_cannot_do_without(tmp_path):
    status, said, _ = _make(tmp_path, "", hidden=("torch",))
    assert status and "lacks torch. Run `make install`" in said


@pytest.mark.slow
def test_training_resuming_and_both_sides_of_a_limit_agree_on_the_cpu(tmp_path):
    status, said, rows = _make(tmp_path, "limit|train full")
    assert status == 0 and "4 ok" in said, said
    fitting, too_large = rows["limit fits"], rows["limit does-not-fit"]
    limit_bytes = saved_device(fitting).memory_bytes
    assert fitting["measured"]["allocated_bytes"] < limit_bytes < too_large["measured"]["allocated_bytes"]
    whole, resumed = rows["train full"], rows["train full resumed"]
    assert (whole["measured"]["steps"], resumed["measured"]["steps"], resumed["job"]["resume"]) == (8, 4, True)
    assert resumed["measured"]["losses"] == whole["measured"]["losses"]
    assert str(tmp_path.parent) not in str(rows) and "memfit-gpu-check-" not in str(rows)


@pytest.mark.slow
def test_calibrating_leaves_the_users_own_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMFIT_CACHE", str(tmp_path / "cache"))
    own = calibration_file(find_device("cpu"))
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    status, said, rows = _make(tmp_path, "calibrate")
    assert status == 0, said
    assert saved_device(rows["calibrate"]).speed.basis.startswith("a calibration of")
    assert own.read_text() == "mine"


def _with_a_hanging_case(tmp_path, *flags):
    command = [sys.executable, "-c", HANGING, "--device", "cpu", "--out", "out", "--workers", "1", *flags]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | import_path(), capture_output=True, text=True)
    with contextlib.suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int((tmp_path / "sleeper").read_text()))
        assert sleeper.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([sleeper], 30)[1]
    (file,) = (tmp_path / "out").glob("*.json")
    return done.returncode, " ".join(done.stdout.split()), [row["case"] for row in read_runs(file)]


@pytest.mark.slow
def test_a_case_that_hangs_is_killed_and_the_next_one_runs(tmp_path):
    status, said, saved = _with_a_hanging_case(tmp_path, "--timeout", "5")
    assert (status, saved) == (1, ["before", "after"])
    assert "hangs FAILED os:system gave no answer in 5 s" in said


@pytest.mark.slow
def test_at_the_deadline_it_keeps_its_rows_and_names_the_rest(tmp_path):
    status, said, saved = _with_a_hanging_case(tmp_path, "--seconds", "15", "--timeout", "1000")
    assert (status, saved) == (3, ["before"])
    assert "Not finished: hangs, after." in said
