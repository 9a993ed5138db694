import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest


def test_listings_help_and_completion_never_import_torch():
    lines = ["--help", "devices", "models", "estimate --help", "measure --help", "plan --help", "completion bash"]
    program = f"""if True:
        import sys, memfit.cli.main as cli
        assert [cli.main(line.split()) for line in {lines}] == [0] * {len(lines)}
        assert not {{"torch", "transformers"}} & sys.modules.keys()"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0 and "a100-80gb" in result.stdout.partition("shtab")[2], result.stderr


def test_json_alone_builds_no_report(run, model_folder, monkeypatch):
    monkeypatch.setattr("memfit.cli.output.report_of", None)
    assert run("estimate", model_folder(), "--device", "t4", "--json")[0] == 0


def test_the_report_opens_with_the_verdict_and_has_every_part(run, model_folder):
    status, out, _ = run("estimate", model_folder(), "--device", "t4", "--seq", "1k")
    assert status == 0 and out.startswith("Fits on t4")
    for part in ("Headroom", "By kind", "By module", "Largest tensors", "|forward", "--optimizer-impl fused"):
        assert part in out
    assert max(map(len, out.splitlines())) <= 100


def test_a_sweep_names_the_largest_batch_that_fits(run, model_folder):
    status, out, _ = run("estimate", model_folder(), "--memory", "4GB", "--batch", "4k,1,16")
    assert status == 0 and out.splitlines()[0].endswith("is 16.")
    assert "does not fit" in out


def test_a_narrow_terminal_cuts_no_figure(run, model_folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    out = run("estimate", model_folder(), "--memory", "4GB", "--batch", "1,4096", "--padding", "padded")[1]
    [row] = [line for line in out.splitlines() if line.split()[:1] == ["4096"]]
    assert "does not fit" in row and row.count("GiB") == 4


def test_nothing_fitting_exits_with_1_and_says_where(run, model_folder):
    status, out, _ = run("estimate", model_folder(), "--memory", "1GiB", "--batch", "4096")
    assert status == 1 and out.startswith("Does not fit") and "(OOM) in the forward pass of step 1" in out


def test_json_is_one_object_with_the_fixed_keys(run, model_folder):
    status, out, _ = run("estimate", model_folder(), "--device", "t4", "--batch", "1,2", "--seq", "64", "--json")
    document = json.loads(out)
    assert (status, document["format"]) == (0, 1)
    assert [(r["batch"], r["seq"], r["verdict"], r["fits"]) for r in document["results"]] == [
        (1, 64, "fits", True),
        (2, 64, "fits", True),
    ]
    first = document["results"][0]
    assert first["peak_allocated_bytes"] <= first["peak_reserved_bytes"] < first["peak_device_bytes"]
    assert first["assumptions"] and first["peak_site"]["phase"]


def test_the_printed_flags_give_the_same_job_again(run, model_folder):
    words = ["estimate", model_folder(num_key_value_heads=4), "--device", "t4"]
    flags = ["--lora", "4", "--optimizer-arg", "betas=0.8,0.9", "--set", "hidden_act=gelu", "--checkpointing"]
    out = run(*words, *flags)[1]
    printed = shlex.split(out[out.index("--batch") : out.index("- PyTorch runs")])
    assert run(*words, *printed)[1].split("Assumptions")[0] == out.split("Assumptions")[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("estimat gpt2", "estimate"),
        ("estimate gpt2 --device t5", "t4"),
        ("estimate gpt2", "--device"),
        ("estimate gpt2 --device t4 --batch-size 4", "Nearest: --batch"),
        ("estimate gpt2 --device t4 --bf16", "Use --precision amp-bf16"),
        ("estimate gpt2 --device t4 --batch 1,024", "Write 1024"),
        ("estimate gpt2 --device t4 --batch 0", "--batch: it must be at least 1"),
        ("estimate gpt2 --device t4 --batch -4", "--batch: it must be at least 1"),
        ("estimate gpt2 --device t4 --batch 4,x", "'x'"),
        ("estimate gpt2 --device t4 --memory 24", "no unit"),
        ("estimate gpt2 --device t4 --seq 2k", "--extend-positions"),
        ("estimate gpt2 --device t4 --batch 1m --seq 1k", "limit of 16,777,216"),
        ("estimate gpt2 --device t4 --set n_layer=100000", "limit of 512"),
        ("estimate gpt2 --device t4 --set n_embd=0", "above zero"),
        ("estimate gpt2 --device t4 --attention flash", "compute capability 8.0"),
        ("estimate gpt2 --device cpu --host-memory 8GB", "one memory"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(run, words, message):
    status, out, err = run(*words.split())
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err


def test_debug_shows_the_workers_traceback(run):
    assert "positions.py" in run("estimate", "gpt2", "--device", "t4", "--seq", "2k", "--debug")[2]


def test_a_users_text_stays_text(run, model_folder, tmp_path):
    folder = tmp_path / "[bold]\x1b[31m:smile:"
    folder.mkdir()
    assert "[bold]\\x1b[31m:smile:" in run("estimate", folder, "--device", "t4")[2]
    Path(model_folder(), "config.json").rename(folder / "config.json")
    out = run("estimate", folder, "--device", "t4")[1]
    assert "[bold]\\x1b[31m:smile:" in "".join(out.split()) and "\x1b" not in out
