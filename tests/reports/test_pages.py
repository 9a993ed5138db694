"""`--html` on each command, and sweeps."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import memfit
from memfit.api.request import Sweep
from memfit.training.logs import read_losses

COMMANDS = (
    "estimate gpt2 --device t4",
    "measure gpt2",
    "plan gpt2 --device t4 --global-batch 8",
    "explain log.txt",
    "train gpt2 --data log.txt --output out",
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.txt").write_text("precious")


def test_a_page_goes_with_json_and_replaces_an_earlier_one(run, model_folder, tmp_path):
    for card in ("t4", "p100"):
        status, out, err = run("estimate", model_folder(), "--device", card, "--json", "--html", "report")
        assert status == 0 and json.loads(out)["results"][0]["fits"] and "report" in err
        assert f"Fits on {card}" in (tmp_path / "report").read_text()


def test_a_job_that_does_not_fit_has_its_page_too(run, model_folder, tmp_path):
    assert run("estimate", model_folder(), "--memory", "1GiB", "--batch", "4096", "--html", "a.html")[0] == 1
    assert "Does not fit" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("file", "message"),
    [("no/a.html", "no folder"), (".", "a folder"), ("log.txt", "left as it is"), ("", "name"), ("/proc/a", "/proc")],
)
def test_a_page_that_cannot_be_written_is_refused_before_the_work(run, tmp_path, command, file, message):
    status, out, err = run(*command.split(), "--html", file)
    assert (status, out) == (2, "") and "--html" in err and message in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_page_never_takes_the_plans_file(run):
    status, _, err = run(*COMMANDS[2].split(), "-o", "a.html", "--html", "./a.html")
    assert status == 2 and "of its own" in err


def test_a_sweep_of_lengths_names_the_longest_that_fits(run, model_folder):
    flags = "--memory 1500MiB --padding padded --batch 256 --seq 1k,16,64"
    status, out, _ = run("estimate", model_folder(), *flags.split())
    assert (
        status == 0
        and out.startswith("The longest of these sequence lengths")
        and out.splitlines()[0].endswith("is 64.")
    )
    assert "--seq 1024 --global-batch 256" in out


def test_a_sweep_of_several_options_says_how_far_each_line_reaches(run, model_folder):
    out = run(
        "estimate", model_folder(), "--memory", "2GiB", "--batch", "256,64k", "--seq", "64,128", "--padding", "padded"
    )[1]
    assert "With --batch 256, the longest that fits is --seq 128." in out and "With --batch 65536, none fits." in out


@pytest.mark.parametrize("seq", ["16,384", "4,096", "1,536", "24,576", "131,072", "2048,8,192", "10,000"])
def test_a_length_with_a_thousands_comma_is_refused(seq):
    with pytest.raises(memfit.InputError, match="unclear"):
        Sweep.read("gpt2", {"seq": seq})


@pytest.mark.parametrize("seq", ["64,512", "128,256", "384,512", "512,768", "16, 384", "1k,2k"])
def test_two_short_lengths_are_two(seq):
    assert len(Sweep.read("gpt2", {"seq": seq}).requests) == 2


def test_a_sweep_has_a_limit():
    with pytest.raises(memfit.InputError, match="is 81, past memfit's limit of 64"):
        Sweep.read("gpt2", {"seq": range(16, 25), "batch": range(1, 10)})


def test_each_job_of_a_sweep_has_a_label_of_its_own():
    labels = Sweep.read("gpt2", {"seq": "16,32", "attention": "eager,sdpa"}).labels()
    assert list(labels) == ["eager-seq16", "eager-seq32", "sdpa-seq16", "sdpa-seq32"]


def test_a_plans_page_draws_its_candidates_and_a_saved_plan_shows_itself(run, model_folder, tmp_path):
    flags = "--device t4 --seq 16 --global-batch 2 --padding none --set num_hidden_layers=1 -o plan.json --html a.html"
    assert run("plan", model_folder(), *flags.split())[0] == 0
    page = (tmp_path / "a.html").read_text()
    assert "The candidates by memory and time" in page and "Saved in plan.json" in page
    assert "When it was made" in memfit.Plan.load("plan.json")._repr_html_()


@pytest.mark.slow
def test_measure_draws_a_sweep_beside_its_prediction(run, model_folder, tmp_path):
    status, out, _ = run("measure", model_folder(), "--device", "cpu", "--seq", "16,32", "--html", "a.html")
    assert status == 0 and "Batch 8 at 32 tokens: after loading" in out
    page = (tmp_path / "a.html").read_text()
    assert "Batch 8 at 32 tokens fits: it was measured" in page and "Measured beside predicted" in page


@pytest.mark.slow
def test_a_job_that_was_not_run_has_no_measured_verdict(run):
    out = run("measure", "llama-3.1-405b", "--device", "cpu", "--set", "num_hidden_layers=24", "--seq", "16")[1]
    assert re.search(r"measured +not run", out) and re.search(r"predicted +does not fit", out)


def test_a_sweep_of_cards_says_which_batch_fits_each(run, model_folder, tmp_path):
    flags = "--device t4,a100-80gb --batch 1024,4096 --padding padded --html a.html"
    out = run("estimate", model_folder(), *flags.split())[1]
    assert "With --device t4, the largest that fits is --batch 1024." in out
    assert "With --device a100-80gb, the largest that fits is --batch 4096." in out
    assert all(f"the limit of {card}" in (tmp_path / "a.html").read_text() for card in ("t4", "a100-80gb"))


@pytest.mark.slow
def test_a_runs_page_may_lie_in_its_folder_and_has_the_steps_before_a_resume(model_folder, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox " * 200)
    (tmp_path / "model").mkdir()
    Path(model_folder(), "config.json").rename(tmp_path / "model" / "config.json")
    flags = "model --from-scratch --tokenizer bytes --data text.txt --output out --seq 16 --eval-share 0.1"
    for more in ("--steps 2", "--steps 4 --resume", "--steps 3 --overwrite"):
        words = [sys.executable, "-m", "memfit", "train", *f"{flags} {more} --html out/run.html".split()]
        subprocess.run(words, check=True)
        page = (tmp_path / "out" / "run.html").read_text()
        steps = int(more.split()[1])
        assert f"Trained for {steps} steps" in page and "Loss, measured" in page and "One step, measured" in page
        assert [step for step, _ in read_losses(tmp_path / "out")] == list(range(1, steps + 1))


def test_a_long_runs_losses_are_averaged_and_a_cut_line_ends_them(tmp_path):
    rows = [{"step": step, "loss": step} for step in range(1, 1001)] + [{"step": 1000, "eval_loss": 0}]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 10')
    assert read_losses(tmp_path) == tuple((step, step - 0.5) for step in range(2, 1001, 2))


def test_a_refused_member_of_a_sweep_loses_none_before_it(run, model_folder):
    status, out, err = run("estimate", model_folder(), "--device", "t4", "--attention", "eager,flash", "--json")
    assert status == 2 and "compute capability" in err
    assert [result["recipe"]["attention"] for result in json.loads(out)["results"]] == ["eager"]
