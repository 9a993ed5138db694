"""The transport itself. No worker here imports torch."""

import math
import os
import signal
import subprocess
import sys
import time

import pytest

from memfit.core.errors import MemfitError, WorkerError
from memfit.process import supervised
from memfit.process.supervised import SupervisedWorker, WorkerStuck
from memfit.process.worker import Worker, WorkerKilled

ANSWERS_WHEN_STOPPED = """
import time
from memfit.process.supervised import Stopper
from memfit.process.worker import exit_with
Stopper().arm(lambda reason: exit_with(f"stopped by {reason}"))
time.sleep(600)
"""


@pytest.fixture(params=["plain", "supervised"])
def worker(request):
    with Worker({}) if request.param == "plain" else SupervisedWorker([sys.executable], {}, [], []) as made:
        yield made


def test_what_it_prints_does_not_mix_with_its_replies_and_an_error_does_not_end_it(worker):
    assert worker.call(os.write, 1, b"noise\n") == 6
    with pytest.raises(MemfitError, match=r"failed unexpectedly\. ZeroDivisionError") as caught:
        worker.call(divmod, 1, 0)
    assert "Traceback" in caught.value.__notes__[0]
    assert worker.call(bytes, 10**6) == bytes(10**6)


@pytest.mark.parametrize(
    ("ending", "kind", "message"),
    [
        ((os._exit, 86), WorkerError, "exited with status 86"),
        ((signal.raise_signal, signal.SIGALRM), WorkerError, "ended by SIGALRM"),
        ((signal.raise_signal, signal.SIGKILL), WorkerKilled, "SIGKILL.*out of RAM"),
    ],
)
def test_a_silent_death_is_explained(worker, ending, kind, message):
    with pytest.raises(WorkerError, match=message) as caught:
        worker.call(*ending)
    assert type(caught.value) is kind and not worker.alive


def test_a_caller_whose_standard_input_is_closed():
    code = "import os; os.close(0); from memfit.process.worker import Worker; assert Worker({}).call(abs, -1) == 1"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_past_its_deadline_a_worker_is_asked_for_what_it_knows():
    with SupervisedWorker([sys.executable], {}, [], []) as worker:
        assert worker.call_until(math.inf, abs, -1) == 1 and worker.stop is None
        assert worker.call_until(0, exec, ANSWERS_WHEN_STOPPED, {}) == "stopped by timeout"
        assert worker.stop == "timeout"


def test_one_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(supervised, "_HEARING_SECONDS", 0)
    monkeypatch.setattr(supervised, "_ANSWERING_SECONDS", 0)
    with SupervisedWorker([sys.executable], {}, [], []) as worker:
        process_id = worker.call(os.getpid)
        with pytest.raises(WorkerStuck):
            worker.call_until(0, time.sleep, 600)
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)
