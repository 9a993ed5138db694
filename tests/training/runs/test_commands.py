"""`memfit train` and its companions, as typed."""

import json
import subprocess
import sys

import pytest
from training_kills import killed_runs_match
from training_peer import compare_with_trainer, write_model_and_lines
from training_preparation import growth_of_preparation

import memfit
from memfit.cli.main import main

JOB = "tiny --data notes.txt --tokenizer bytes --seq 32 --batch 4"
TRAIN = f"train {JOB} --from-scratch --device cpu --steps 3 --output out"


@pytest.mark.slow
def test_train_forecasts_then_trains_and_writes_only_json_to_stdout(here):
    done = subprocess.run([sys.executable, "-m", "memfit", *TRAIN.split(), "--json"], capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["steps"], result["resumed_from_step"], result["world_size"]) == (0, 3, 0, 1)
    assert list(result["seconds_by_phase"]) == ["data", "transfer", "forward", "backward", "optimizer"]
    assert done.stderr.index("Predicted: Fits on cpu") < done.stderr.index("Step 3/3  loss")


@pytest.mark.slow
def test_a_job_that_will_not_fit_is_refused_unless_told_to_try(here, capsys):
    assert main([*TRAIN.split(), "--memory", "500KiB"]) == 1
    assert "--try-anyway" in capsys.readouterr().err and not (here / "out").exists()
    assert main([*TRAIN.split(), "--memory", "500KiB", "--try-anyway"]) == 0
    assert "Trained for 3 steps. The model is in out." in capsys.readouterr().out


def test_estimate_takes_its_lengths_from_the_data(here, capsys, train):
    train("pretrained")
    (here / "lines.txt").write_text("short\n" * 50 + "a line of twenty-three.\n")
    words = "estimate pretrained --data lines.txt --line-by-line --device t4 --json"
    assert main(words.split()) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert 23 <= result["seq"] <= 25 and "lines.txt can make" in result["assumptions"][0]


def test_real_data_is_judged_by_the_worse_of_padded_and_full_batches(here, model_folder):
    (here / "lines.txt").write_text("short\n" + "x" * 1000 + "\n")
    job = {"model": model_folder(), "device": "t4", "batch": 1, "seq": 1024}
    real = memfit.estimate(**job, data="lines.txt", line_by_line=True, tokenizer="bytes")
    assert (real.job.padding, real.attention_kernels) == ("none", ("math",))
    assert real.peak_allocated_bytes > memfit.estimate(**job, padding="padded").peak_allocated_bytes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train tiny --data notes.txt", "needs --data and --output"),
        (f"{TRAIN} --epochs 2", "Leave one out"),
        (f"{TRAIN} --batch 2,4", "--batch takes one value"),
        (f"{TRAIN} --learning-rate 1", "Use --lr"),
        (f"{TRAIN} --gpus 2", "Use --devices"),
        (f"{TRAIN} --device t4", "train runs on this machine's"),
        (f"{TRAIN} --output notes.txt", "cannot be used as a folder"),
        (f"{TRAIN} --output . --overwrite", "the model that the run starts from"),
        (f"{TRAIN} --resume --overwrite", "Leave one out"),
        ("estimate tiny --device t4 --packing", "Add --data"),
        ("evaluate tiny --data notes.txt", "no weights"),
        ("evaluate tiny --checkpoints", "no checkpoint-N folders"),
        ("evaluate tiny --data notes.txt --devices 2", "has no flag --devices"),
        ("merge tiny --output merged", "holds no adapters"),
    ],
)
def test_mistakes_are_explained(here, no_forecast, capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_loss_curve_is_trainers(tmp_path):
    assert compare_with_trainer(tmp_path, width=32, layers=1, steps=8).worst_loss_difference < 1e-4


@pytest.mark.slow
def test_a_larger_text_is_prepared_in_the_same_memory(tmp_path):
    write_model_and_lines(tmp_path, width=32, layers=1)
    growth = growth_of_preparation(tmp_path, megabytes=0.3)
    assert growth.time_ratio > 1 and growth.memory_ratio < 1.25


@pytest.mark.slow
def test_a_run_killed_while_it_saves_resumes_to_the_same_bits(tmp_path):
    assert killed_runs_match(tmp_path, kills=1, while_saving=1).matches == 1


def test_evaluate_refuses_a_layout_in_python_too():
    with pytest.raises(memfit.InputError, match="runs on one device"):
        memfit.evaluate("tiny", "notes.txt", devices=2)
