import json
from types import SimpleNamespace

import pytest

SMALL = "byte-lm --set n_embd=32 --set n_inner=64 --set n_layer=1 --set n_head=2 --seq 16 --batch 4".split()  # noqa: SIM905
PHASES = ["forward", "backward", "optimizer", "execution"]


@pytest.fixture
def train(run, tmp_path):
    (tmp_path / "notes.txt").write_text("the card is full again today\n" * 10)
    files = "--data", tmp_path / "notes.txt", "--output", tmp_path / "out", "--overwrite"
    return lambda *words: run("train", *SMALL, *files, *words)


def test_train_skips_its_forecast_aloud_and_reports_xla(train):
    status, report, progress = train("--device", "xla", "--steps", 5)
    assert status == 0 and "does not model XLA's compiler" in progress and "without a forecast" in progress
    assert "XLA, over 5 steps" in report and "Graphs run: 5," in report and "execution" in report
    summary = json.loads(train("--device", "xla", "--steps", 5, "--json")[1])
    assert list(summary["seconds_by_phase"]) == ["data", "transfer", *PHASES]
    assert summary["predicted"] is None and summary["xla"]["from_device_bytes"] == 5 * 4


def test_measure(run, tmp_path):
    status, text, _ = run("measure", *SMALL, "--device", "xla", "--json", "--save-run", tmp_path / "runs.json")
    (result,) = json.loads(text)["results"]
    assert status == 0 and result["predicted"] is None and result["peak_allocated_bytes"] > 0
    assert [phase["phase"] for phase in result["phases"]] == ["load", *PHASES]
    assert result["xla"]["executions"] == result["xla"]["transfers_from_device"] == result["steps"] >= 5
    assert result["xla"]["last_compiling_step"] <= 3 and result["xla"]["host_ops"] == {}
    assert "does not model XLA's compiler" in result["warnings"][0]


def test_this_release_of_torch_trains_on_the_cpu_and_says_that_it_cannot_predict(run, train):
    status, _, error = run("estimate", *SMALL, "--device", "t4")
    assert status == 2 and "needs torch 2.11" in error
    status, _, progress = train("--device", "cpu", "--steps", 1)
    assert status == 0 and "needs torch 2.11" in progress


def failing(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


def test_a_runtime_that_does_not_start_is_named(train, monkeypatch):
    monkeypatch.setattr("torch_xla.device", failing("No devices found."))
    status, _, error = train("--device", "xla")
    assert status == 2 and "PJRT_DEVICE" in error and "No devices found" in error


def test_a_graph_that_runs_out_of_memory_stops_the_run(train, monkeypatch):
    monkeypatch.setattr("torch_xla.sync", failing("RESOURCE_EXHAUSTED: Error allocating device buffer"))
    status, _, error = train("--device", "xla")
    assert status == 2 and "OOM at step 1 in XLA's graph" in error


def test_a_tpu_gives_its_own_memory(monkeypatch):
    from memfit.training.xla import engine

    figures = {"bytes_used": 1, "peak_bytes_used": 2, "bytes_limit": 3}
    monkeypatch.setattr(engine, "runtime", SimpleNamespace(device_type=lambda: "TPU"))
    monkeypatch.setattr(engine, "xla_model", SimpleNamespace(get_memory_info=lambda _: figures))
    assert engine.read_memory(None) == (1, 2, 3)
