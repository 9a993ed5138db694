"""What may follow `--`, and what a script that gives no forecast is told."""

import os
import subprocess
import sys
import textwrap

import pytest
from script_models import LLAMA, write_model
from scripting import FORWARD, line_of, run_command, run_script, write_script

import memfit
from memfit.cli.main import main
from memfit.scripts.command import Command

TRAINS = FORWARD + "    loss.backward()\n"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "my train.py"):
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["python", "train.py", "-m", "x"], ((), {}, "file", "train.py", ("-m", "x"))),
        (
            ["python3", "-u", "-W", "ignore", "-m", "a.b", "--c"],
            (("-u", "-W", "ignore"), {}, "module", "a.b", ("--c",)),
        ),
        ([sys.executable, "-ma.b"], ((), {}, "module", "a.b", ())),
        (["A=b=c", "train.py"], ((), {"A": "b=c"}, "file", "train.py", ())),
        ("torchrun -m a.b", ((), {}, "module", "torch.distributed.run", ("-m", "a.b"))),
        ("A=b accelerate launch x.py", ((), {"A": "b"}, "module", "accelerate.commands.launch", ("x.py",))),
        (["my train.py"], ((), {}, "file", "my train.py", ())),
        ("python 'my train.py' 3", ((), {}, "file", "my train.py", ("3",))),
    ],
)
def test_commands_are_read_as_python_reads_them(here, words, expected):
    command = Command.read(words)
    assert (command.interpreter_flags, command.variables, command.kind, command.target, command.arguments) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--device t4 --", "No script follows"),
        ("--device t4 -- python", "names no script"),
        ("--device t4 -- python trian.py", "no script 'trian.py'"),
        ("--device t4 -- bash run.sh", "not a Python interpreter"),
        ("--device t4 -- no-such-tool sft", "no program 'no-such-tool'"),
        ("--device t4 --timeout soon -- python train.py", "--timeout"),
        ("--device t4 --timeout 0 -- python train.py", "--timeout"),
        ("HF_TOKEN=abc --device t4 -- python train.py", "-- HF_TOKEN=*** python"),
        ("--device t4 -- python https://me:pw@host/x", "no script 'https://***@host/x'"),
        ("--device t4 -- /nowhere/python train.py", "no interpreter"),
        ("--device t4 -- accelerate config", "only `accelerate launch`"),
        ("--device t4 -- /nowhere/torchrun train.py", "no launcher"),
        ("--device t4 --devices 0 -- torchrun train.py", "--devices"),
        ("--device t4 -- python -m deepspeed.launcher.launch train.py", "DeepSpeed"),
        ("--device t4 python train.py", "follows `--`"),
        ("--device t4 --batch 4 -- python train.py", "--batch has no meaning"),
        ("gpt2 --device t4 -- python train.py", "loads its own model"),
        ("--device t4 --steps 0 -- python train.py", "--steps"),
        ("--device cpu -- python train.py", "simulated GPU"),
        ("-- python train.py", "--device"),
    ],
)
def test_mistakes_are_refused_at_once(here, capsys, words, message):
    assert main(["estimate", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_plan_says_that_it_reads_no_script_under_a_launcher(here, capsys):
    assert main(["plan", "--device", "t4", "--", "torchrun", "train.py"]) == 2
    assert "under a launcher" in capsys.readouterr().err


def test_a_module_has_its_own_flags_and_streams_and_the_report_follows_its_output(tmp_path):
    shows = """
        heavy = "transformers", "torch._dynamo", "torch.distributed.fsdp", "rich", "psutil", "cloudpickle"
        print(__name__, sys.argv[1:], input(), [name for name in heavy if name in sys.modules])
    """  # memfit must import none of these: they are slow, and the script's environment may lack them.
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "__main__.py").write_text(textwrap.dedent(FORWARD) + textwrap.dedent(shows))
    words = ["estimate", "--device", "t4", "--", sys.executable, "-m", "project", "--debug", "--", "--help"]
    options = {"cwd": tmp_path, "input": "typed", "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "memfit", *words], **options)
    assert done.stdout.startswith("__main__ ['--debug', '--', '--help'] typed []\n\nFits on t4"), done.stderr
    assert "By line of your code" in done.stdout and "__main__.py:3" in done.stdout


@pytest.mark.slow
def test_python_gets_the_same_forecast_and_the_scripts_allocator_settings(tmp_path):
    code = "import os; os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'" + TRAINS.replace("\n    ", "\n")
    forecast = memfit.estimate_script([sys.executable, "-c", code], "t4")
    assert (forecast.fits, forecast.script.backward_passes) == (True, 1)
    assert forecast.recipe.alloc_conf == "expandable_segments:True"


def test_an_interpreter_without_torch_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    run = run_command(tmp_path, tmp_path / "bare" / "bin" / "python", "-c", "pass")
    assert run.status == 2 and "has no torch" in run.output


def test_an_interpreter_that_cannot_start_is_named(tmp_path):
    (tmp_path / "python").write_bytes(b"\0")
    (tmp_path / "python").chmod(0o755)
    run = run_command(tmp_path, "./python", "-c", "pass")
    assert run.status == 2 and "./python cannot be started" in run.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "messages"),
    [
        ("{}['key']", ["KeyError: 'key'", "{}['key']", "unlikely to be the cause"]),
        ("sys.exit('no data')", ["no data", "exited with status 1"]),
        ("os._exit(86)", ["exited with status 86", "before memfit could report"]),
        ("try:\n    torch.ones(2, device='cuda:1')\nexcept Exception:\n    pass", ["--devices 2", "caught"]),
    ],
)
def test_a_failed_script_gives_no_forecast(tmp_path, ending, messages):
    run = run_script(tmp_path, FORWARD, ending)
    assert (run.status, run.result) == (2, None)
    assert all(message in " ".join(run.output.split()) for message in messages), run.output


def test_an_error_says_who_may_be_to_blame(tmp_path):
    blames = {
        "open('missing.csv')": "unlikely to be the cause",
        "torch.nn.Sequential(model, torch.nn.Module())(torch.ones(8).cuda())": "unlikely to be the cause",
        "raise MemoryError": "This machine refused memory",
        "torch.load(__file__)": "memfit may be the cause: the error came through a function that it replaces",
        "torch.ones(2).cuda() + torch.ones(2)": "An op on the simulated GPU raised the error",
        "torch.nn.functional.nll_loss(torch.ones(2, 2).cuda(), torch.ones(2).long())": "An op on the simulated GPU",
    }
    script = f"""
        import gc
        from memfit.scripts import failures
        watcher, said = next(each for each in gc.get_objects() if type(each) is failures.Watcher), {{}}
        for line in {list(blames)}:
            try:
                exec(line)
            except Exception as error:
                said[line] = str(failures.explain(error, watcher, has_skipped_writes=False))
        print(json.dumps(said))
        assert loss.item() > 5
    """
    run = run_script(tmp_path, FORWARD, script)
    assert {line: said for line, said in run.printed().items() if blames[line] not in said} == {}
    assert (run.status, run.result, run.printed().keys()) == (2, None, blames.keys())
    assert all(each in " ".join(run.output.split()) for each in ("AssertionError", "no real values", "taken as 1.0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "print('hello')",
        "import torch\nmodel = torch.nn.Linear(8, 8)\nwhile True:\n    model(torch.ones(8)).sum().backward()",
    ],
)
def test_a_script_that_leaves_the_gpu_alone_is_told_so(tmp_path, code):
    run = run_script(tmp_path, code)
    assert (run.status, run.result) == (2, None) and "never use" in run.output


@pytest.mark.slow
def test_a_custom_kernel_with_no_shape_function_is_named(tmp_path):
    custom = """
        library = torch.library.Library("mine", "DEF")
        library.define("fused_thing(Tensor x) -> Tensor")
        torch.ops.mine.fused_thing(loss)
    """
    run = run_script(tmp_path, FORWARD, custom)
    assert run.status == 2 and "cannot size mine.fused_thing" in run.output
    assert line_of(tmp_path, "torch.ops.mine") in run.output


@pytest.mark.parametrize(
    ("head", "flags"),
    [
        (f"#!{sys.executable}", ()),
        (f"#!{sys.executable} -E", ("-E",)),
        (f"#!/usr/bin/env -S {sys.executable} -u", ("-u",)),
        (f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''", ()),
    ],
)
def test_a_console_script_runs_on_the_interpreter_that_it_names(tmp_path, monkeypatch, head, flags):
    (tmp_path / "tool").write_text(f"{head}\n")
    (tmp_path / "tool").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    command = Command.read("env A=b tool fit --fast")
    assert (command.interpreter, command.interpreter_flags, command.variables) == (sys.executable, flags, {"A": "b"})
    assert (command.target, command.arguments) == (str(tmp_path / "tool"), ("fit", "--fast"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("import train", {"arguments": ["fit"], "ranks": None}),
        ("subprocess.run([sys.executable, 'train.py', 'a'], check=True)", {"arguments": ["a"], "ranks": None}),
        ("os.execv(sys.executable, ['python', 'train.py', 'b'])", {"arguments": ["b"], "ranks": None}),
        ("sys.exit(os.system('torchrun --nproc-per-node 1 train.py c'))", {"arguments": ["c"], "ranks": "1"}),
        ("import torch.distributed.run as run; run.main(['train.py', 'd'])", {"arguments": ["d"], "ranks": "1"}),
        (
            "subprocess.run([sys.executable, 'prepare.py']); sys.argv[1] = open('made').read(); import train",
            {"arguments": ["prepared"], "ranks": None},
        ),
    ],
)
def test_a_console_script_is_followed_to_the_one_that_trains(tmp_path, body, expected):
    shows = "import json, os; print(json.dumps({'arguments': sys.argv[1:], 'ranks': os.environ.get('WORLD_SIZE')}))"
    write_script(tmp_path, FORWARD, shows)
    (tmp_path / "prepare.py").write_text("open('made', 'w').write('prepared')")
    (tmp_path / "tool").write_text(f"#!{sys.executable}\nimport os, subprocess, sys\n{body}\n")
    run = run_command(tmp_path, "./tool", "fit")
    assert (run.script["command"], run.result["model"]["parameters"], run.printed()) == ("./tool fit", 72, expected)


@pytest.mark.slow
@pytest.mark.parametrize("cards", [1, 2])
def test_trl_sft_gets_a_forecast_and_saves_nothing(tmp_path, monkeypatch, cards):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-cache"))
    write_model(tmp_path / "model", LLAMA)
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows" / "train.jsonl").write_text('{"text": "a b c"}\n' * 64)
    words = ["trl", "sft", "--model_name_or_path", "model", "--dataset_name", "rows", "--output_dir", "out"]
    run = run_command(tmp_path, *words, flags=f"--device a100-80gb --devices {cards}")
    assert (run.status, run.script["optimizer_steps"] >= 5) == (0, True), run.output
    assert any("rank 0" in each for each in run.result["assumptions"]) == (cards == 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rows"]


@pytest.mark.slow
def test_no_output_holds_a_secret(tmp_path):
    token = "hf_" + "Ab1" * 11
    ending = f"""
        import os
        kept = torch.ones(999, 999, device="cuda") if {token!r} else None
        open(f"{{os.environ['HF_TOKEN']}}.log", "w").close()
    """
    write_script(tmp_path, FORWARD, ending)
    command = ["HF_TOKEN=first-one", sys.executable, "train.py", "--hub_token", "second-one", "db.password=third-one"]
    run = run_command(tmp_path, *command, flags="--device t4 --html page.html")
    assert run.script["command"].endswith("train.py --hub_token *** db.password=***")
    assert "writing ***.log" in run.script["withheld"]
    fails = f"raise ValueError(sys.argv, os.environ['HF_TOKEN'], {token!r})"
    (tmp_path / "train.py").write_text(f"import os, sys\n{fails}")
    failed = run_command(tmp_path, *command, flags="--device t4 --debug")
    assert "ValueError" in failed.output
    shown = f"{run.result}{run.output}{(tmp_path / 'page.html').read_text()}{failed.output}"
    assert not any(secret in shown for secret in ("first-one", "second-one", "third-one", token))
