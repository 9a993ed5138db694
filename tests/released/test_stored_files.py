"""Files that release 0.1.0 wrote, by `write_files.py`, open whole."""

import json
import shutil
from pathlib import Path

import pytest
from released.write_files import RUNS, SHARED

import memfit
from memfit.core.calibration import calibration_file
from memfit.core.catalogue import find_device
from memfit.measurement.saved_runs import read_runs, saved_device, saved_job


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path / "files"))
    monkeypatch.setenv("MEMFIT_CACHE", str(tmp_path / "cache"))


def stored(name):
    return json.loads(Path(name).read_text())


def logged(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return {(line["step"], key): line[key] for line in lines for key in line.keys() - {"seconds", "memory_bytes"}}


def keys_of(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, prefix)}
    items = value.items() if isinstance(value, dict) and "bytes_by" not in prefix else ()
    return {key for name, item in items for key in (prefix + name, *keys_of(item, f"{prefix}{name}."))}


@pytest.mark.parametrize("run", RUNS)
def test_a_killed_run_resumes_to_the_losses_and_scores_of_the_release(run, monkeypatch):
    monkeypatch.setattr("memfit.api.train._check_fit", lambda *_: None)
    monkeypatch.setattr("memfit.api.train._warm_up_simulator", lambda: None)
    whole = logged(run)
    summary = memfit.train(output=run, resume=True, **SHARED | RUNS[run])
    assert (summary.resumed_from_step, summary.steps) == (2, 4)
    assert logged(run) == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_is_scored_and_merged(run):
    checkpoint, options = f"{run}/checkpoint-2", {"data": RUNS[run]["data"], "device": "cpu", "quiet": True}
    base = {"base": "llama"} if run == "completions" else {}
    merged = memfit.merge(checkpoint, "merged", **base)
    (score,) = memfit.evaluate(merged, seq=RUNS[run]["seq"], **options)
    assert 0 < score.metrics["loss"] < 4
    if not base:
        (unmerged,) = memfit.evaluate(checkpoint, **options)
        assert unmerged.metrics["loss"] == pytest.approx(score.metrics["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["plan.json", "pipeline.json"])
def test_a_plan_keeps_every_field_and_its_forecast(name):
    old = stored(name)
    memfit.Plan.load(name).save("again.json")
    new = stored("again.json")
    for part in ("job", "recipe", "model", "forecast"):
        assert new[part].items() >= old[part].items()
    for stages in zip(*(plan.get("partition", {}).get("stages", ()) for plan in (new, old)), strict=True):
        assert len({(stage["rank"], *stage["parts"]) for stage in stages}) == 1  # The rest is worked out at each use.
    predicted_bytes = memfit.estimate(plan=name).peak_allocated_bytes
    assert predicted_bytes == pytest.approx(old["forecast"]["peak_allocated_bytes"], rel=0.05)


def test_a_calibration_gives_its_rates():
    file = calibration_file(find_device("cpu"))
    file.parent.mkdir(parents=True)
    shutil.copy("calibration.json", file)
    assert vars(find_device("cpu").speed).items() >= stored("calibration.json")["speed"].items()


def test_a_saved_run_gives_its_job_and_device():
    (row,) = read_runs(Path("runs.json"))
    config, job, recipe = saved_job(row)
    assert (config["model_type"], job.seq, recipe.batch, saved_device(row).backend) == ("llama", 16, 2, "cpu")


def test_json_keeps_every_key(run):
    _, output, _ = run("estimate", "llama", "--device", "t4", "--seq", 16, "--json")
    assert keys_of(json.loads(output)) >= keys_of(stored("forecast.json"))
