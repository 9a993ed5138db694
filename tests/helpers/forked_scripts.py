"""Run scripts in forks of one process that has imported torch, for tests of what is watched and not how it starts.

Importing torch and Dynamo is most of a small script's time. A fork has no supervisor and no Landlock, and cannot be
told to stop. Import the fixture into a test module to have all of its scripts run so.
"""

import gc
import os
import pickle
import sys
import traceback
from pathlib import Path

import pytest

from memfit.process.supervisor import LANDLOCK_VARIABLE
from memfit.process.worker import Worker
from memfit.scripts import launch


@pytest.fixture(scope="module", autouse=True)
def forked_scripts():
    variables = launch._VARIABLES | {LANDLOCK_VARIABLE: "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with Worker(variables) as worker, pytest.MonkeyPatch.context() as patches:

        def ask(order, scratch, _deadline, _stdout, stderr):
            worker.call(_run_in_fork, order, Path(scratch), Path.cwd())
            output = Path(scratch, "output").read_bytes()
            assert Path(scratch, "answer").exists(), output
            if stderr is None or stderr > 0:
                os.write(stderr or 2, output)
            return pickle.loads(Path(scratch, "answer").read_bytes()), None

        patches.setattr(launch, "_ask", ask)
        yield


def _run_in_fork(order, scratch, folder):
    import torch._dynamo  # noqa: F401  # Any optimizer imports it.

    from memfit.scripts import runner

    gc.freeze()
    if child := os.fork():
        os.waitpid(child, 0)
        return

    def exit_with(answer):
        (scratch / "answer").write_bytes(pickle.dumps(answer))
        os._exit(0)

    try:
        output = os.open(scratch / "output", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(folder)
        os.environ.update(order.command.variables | launch._VARIABLES)
        runner.exit_with, runner.tell_caller = exit_with, lambda *_: None
        runner.run(order, scratch, {})
    except BaseException:
        traceback.print_exc()
    os._exit(1)
