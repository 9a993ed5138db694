"""Tab is pressed in real shells."""

import os
import select
import shutil
import subprocess
import time

import pytest
from terminals import on_terminal

COMPLETED = {
    "memfit esti": "memfit estimate",
    "memfit estimate llama-3.2-1": "memfit estimate llama-3.2-1b",
    "memfit estimate tin": "memfit estimate tiny",
    "memfit estimate --json --device t4 led-l": "memfit estimate --json --device t4 led-large",
    "memfit estimate gpt2 --prec": "memfit estimate gpt2 --precision",
    "memfit estimate gpt2 --precision amp-b": "memfit estimate gpt2 --precision amp-bf16",
    "memfit estimate --ste": "memfit estimate --step",
    "memfit plan gpt2 --device rtx-409": "memfit plan gpt2 --device rtx-4090",
    "memfit plan gpt2 --offload act": "memfit plan gpt2 --offload activations",
    "memfit plan gpt2 -o not": "memfit plan gpt2 -o notes.txt",
    "memfit estimate --device t4 -- python tra": "memfit estimate --device t4 -- python train.py",
    "memfit train gpt2 --device cu": "memfit train gpt2 --device cuda",
    "memfit train gpt2 --data not": "memfit train gpt2 --data notes.txt",
    "memfit explain not": "memfit explain notes.txt",
    "memfit explain notes.txt --model led-l": "memfit explain notes.txt --model led-large",
    "memfit merge t": "memfit merge tiny",
    "memfit completion z": "memfit completion zsh",
}
STARTS = {
    "bash": (["--norc", "--noprofile"], "source ./script"),
    "zsh": (["-f"], 'autoload -U compinit; compinit -u -D; eval "$(<script)"'),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "notes.txt").touch()
    (tmp_path / "train.py").touch()
    return tmp_path


@pytest.fixture
def installed(run, folder):
    def installed(shell):
        if not shutil.which(shell):
            pytest.skip(f"{shell} is not installed")
        status, script, _ = run("completion", shell)
        assert status == 0
        (folder / "script").write_text(script)

    return installed


def enter(terminal, line, until):
    os.write(terminal, f"{line}\n".encode())
    written, deadline = "", time.monotonic() + 60
    while until not in written:
        assert select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0], written
        written += os.read(terminal, 1 << 16).decode(errors="replace")
    return written


@pytest.mark.parametrize("shell", STARTS)
def test_tab_completes(installed, folder, shell):
    installed(shell)
    flags, loading = STARTS[shell]
    variables = {"TERM": "dumb", "HOME": str(folder), "INPUTRC": os.devnull}
    with on_terminal([shell, *flags, "-i"], 200, folder, **variables) as (_, terminal):
        enter(terminal, f'memfit() {{ echo memfit "$@" >> typed; }}; {loading}; echo $((7*7))%', "49%")
        for typed in COMPLETED:
            enter(terminal, f"{typed}\t ; echo $((8*8))%", "64%")
    lines = (folder / "typed").read_text().splitlines()
    assert [line.removesuffix("/") for line in lines] == list(COMPLETED.values())  # Shells differ on a folder's slash.


def test_fish_completes(installed, folder):
    installed("fish")
    asking = "function memfit; end; source ./script; for typed in $argv; echo -- (complete -C $typed | cut -f1); end"
    variables = os.environ | {name: str(folder / ".home") for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME")}
    words = ["fish", "--no-config", "-c", asking, *COMPLETED]
    offers = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True).stdout.splitlines()
    for offered, whole in zip(offers, COMPLETED.values(), strict=True):
        assert any(word.startswith(whole.split()[-1]) for word in offered.split()), whole
