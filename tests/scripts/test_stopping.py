"""A script that is stopped still gets a report, and nothing that it started lives on."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import memfit

pytestmark = pytest.mark.slow

TRAINS = """
import ctypes, os, signal, subprocess, sys, threading, time, torch
model = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    model(torch.ones(2, 1024, device="cuda")).sum().backward()
    optimizer.step()
daemon = "trap '' TERM; sleep 600 > /dev/null 2>&1 & echo $!"
daemon_id = int(subprocess.run(daemon, shell=True, start_new_session=True, stdout=subprocess.PIPE).stdout)
print("started", os.getpid(), daemon_id, flush=True)
"""
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN), signal.signal(signal.SIGINT, signal.default_int_handler)
while True:
    try:
        time.sleep(600)
    except BaseException:
        pass
"""
DEADLOCKED = "lock = ctypes.create_string_buffer(64)\nfor _ in range(2): ctypes.CDLL(None).pthread_mutex_lock(lock)"


@contextmanager
def started(folder, ending):
    """Yields memfit's process. Afterwards the script, its daemon and the temporary folders must be gone."""
    words = [sys.executable, "-m", "memfit", "estimate", "--json", "--device", "t4", "--", sys.executable, "-c"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen([*words, TRAINS + ending], env=os.environ | {"TMPDIR": str(folder)}, **options) as process:
        try:
            ids = next(line for line in process.stderr if line.startswith("started")).split()[1:]
            yield process
            process.communicate(timeout=200)  # The pipes are held until all is cleared up.
        finally:
            process.kill()
    assert not any(psutil.pid_exists(int(each)) for each in ids)
    assert not list(folder.glob("memfit-*"))


def result_of(process):
    (result,) = json.loads(process.stdout.read())["results"]
    assert (process.wait(), result["verdict"], result["script"]["ending"]) == (3, "unknown", "interrupted")
    return result


@pytest.mark.parametrize(
    ("send", "number", "ending"),
    [
        (os.killpg, signal.SIGINT, "time.sleep(600)"),
        (os.killpg, signal.SIGINT, STUBBORN),
        (os.kill, signal.SIGTERM, STUBBORN),
        (os.kill, signal.SIGTERM, DEADLOCKED),
    ],
    ids=["asleep", "catching", "ignoring", "deadlocked"],
)
def test_a_signal_gives_what_is_known(tmp_path, send, number, ending):
    with started(tmp_path, ending) as process:
        send(process.pid, number)
        result = result_of(process)
    assert result["script"]["optimizer_steps"] == 2 and result["peak_allocated_bytes"] > 4 * 4 * 1024**2


def test_a_script_that_holds_the_interpreter_lock_is_killed(tmp_path):
    with started(tmp_path, "sum(range(10**15))") as process:
        process.terminate()
        result = result_of(process)
    assert any("interpreter lock" in each for each in result["assumptions"])
    assert result["peak_allocated_bytes"] > 4 * 4 * 1024**2


def test_a_daemon_does_not_outlive_a_script_that_ends(tmp_path):
    with started(tmp_path, "") as process:
        assert json.loads(process.stdout.read())["results"][0]["verdict"] == "fits"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_killed_memfit_leaves_nothing(tmp_path, send):
    with started(tmp_path, STUBBORN) as process:
        send(process.pid, signal.SIGKILL)


def test_a_timeout_is_no_verdict():
    forecast = memfit.estimate_script([sys.executable, "-c", "import time; time.sleep(600)"], "t4", timeout=1)
    assert (forecast.verdict, forecast.fits, forecast.script.ending) == ("unknown", False, "timeout")
