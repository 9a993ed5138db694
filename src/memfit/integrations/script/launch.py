"""Start the script's interpreter, and wait for its forecast. Nothing here imports torch."""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from memfit.core.allocator_settings import SETTINGS_VARIABLES
from memfit.core.device import Device
from memfit.core.errors import InputError, MemfitError, WorkerError
from memfit.core.forecast import Forecast
from memfit.core.plan import Plan
from memfit.integrations.script.command import Command
from memfit.profiling.client import NO_GPU

Steps = int | Literal["all"] | None
ORDER_FILE, ANSWER_FILE = "order", "answer"
INTERRUPT_SECONDS = 5
"""How long an interrupted script has to end by itself."""

_PACKAGE = Path(__file__).parents[2]
_UNSUITABLE_FILE = "unsuitable"
# The interpreter may be another environment's, with its own torch: it gets memfit, and nothing else of ours.
_START = f"""
import sys
package, folder = sys.argv[1:]
if sys.path and not sys.path[0]: del sys.path[0]
import importlib.util as util
if sys.version_info < (3, 11) or not util.find_spec("torch"):
    open(folder + "/{_UNSUITABLE_FILE}", "w").close(); sys.exit(1)
spec = util.spec_from_file_location("memfit", package + "/__init__.py")
sys.modules["memfit"] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["memfit"])
from memfit.integrations.script.runner import main
main(folder)
"""
_VARIABLES = {
    "PYTORCH_JIT": "0",  # TorchScript cannot compile the functions that the CUDA face replaces.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # One thread makes the order of allocations repeatable.
    "USE_HUB_KERNELS": "0",
    **NO_GPU,
}


@dataclass(frozen=True)
class Order:
    command: Command
    device: Device
    steps: Steps = None
    """None stops once the peak has settled."""
    stretches: bool = False
    """Raise no out-of-memory error, and so find all that the script needs."""
    errors_first: int = 0
    """With `stretches`, the OOM errors that are raised all the same."""
    assumptions: tuple[str, ...] = ()
    seeks_job: bool = False
    """Stop as a Trainer begins to train, and answer with its FoundJob."""
    plan: Plan | None = None
    """Put it on a Trainer as that begins to train."""
    cards: int | None = None
    """Those of all machines, if the user has said. Once a launcher has been read, those of the first."""
    processes: int = 1
    """How many its launcher would start, on all machines."""
    temporary_folders: tuple[str, ...] = ()
    """The caller's, which the script's process removes if the caller is killed."""


def run_script(order: Order, stdout: IO[Any] | int | None = None, stderr: IO[Any] | int | None = None) -> Any:
    """Its Forecast, or the job that was sought. Its output goes where this process's does, unless files are given."""
    command = order.command
    if order.seeks_job and command.has_launcher:
        raise InputError(
            "memfit plan does not read a script under a launcher. Give the model and its job as flags: "
            "memfit plan MODEL --devices N --seq N --global-batch N. `memfit estimate` takes the command as it is."
        )
    planned = dict.fromkeys(SETTINGS_VARIABLES, order.plan.recipe.alloc_conf) if order.plan else {}
    with tempfile.TemporaryDirectory(prefix="memfit-", ignore_cleanup_errors=True) as folder:
        Path(folder, ORDER_FILE).write_bytes(pickle.dumps(order))
        words = [command.interpreter, *command.interpreter_flags, "-c", _START, str(_PACKAGE), folder]
        status = _wait_for(words, {**os.environ, **command.variables, **planned, **_VARIABLES}, stdout, stderr)
        if Path(folder, _UNSUITABLE_FILE).exists():
            return run_script(_on_own_interpreter(order), stdout, stderr)
        if not Path(folder, ANSWER_FILE).exists():
            raise WorkerError(_silent_death(status))
        answer = pickle.loads(Path(folder, ANSWER_FILE).read_bytes())
    if isinstance(answer, Order):  # A launcher has said what it would start.
        return run_script(answer, stdout, stderr)
    if isinstance(answer, (MemfitError, KeyboardInterrupt)):
        raise answer
    if isinstance(answer, Forecast) and answer.script and (errors := answer.script.rerun_after_errors) is not None:
        with contextlib.suppress(MemfitError):  # The first run has the verdict; this one only completes its figures.
            again = dataclasses.replace(order, stretches=True, errors_first=errors)
            whole = run_script(again, subprocess.DEVNULL, subprocess.DEVNULL)
            return whole if whole.out_of_memory else answer
    return answer


def _wait_for(words: list[str], variables: dict[str, str], stdout: Any, stderr: Any) -> int:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    try:
        process = subprocess.Popen(words, env=variables, stdout=stdout, stderr=stderr)
    except OSError as error:
        raise InputError(f"{words[0]} cannot be started: {error.strerror}.") from None
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)  # A notebook interrupts only its own process.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=INTERRUPT_SECONDS)
        raise
    finally:
        process.kill()
        process.wait()


def _on_own_interpreter(order: Order) -> Order:
    command = order.command
    problem = f"{command.interpreter} has no torch, or is older than Python 3.11"
    if not command.may_use_own_interpreter or command.interpreter == sys.executable:
        raise InputError(f"{problem}. Give the interpreter of the environment that you train in.")
    return dataclasses.replace(
        order,
        command=dataclasses.replace(command, interpreter=sys.executable),
        assumptions=(*order.assumptions, f"{problem}, so the script runs on memfit's own interpreter."),
    )


def _silent_death(status: int) -> str:
    if status >= 0:
        return f"The script's process exited with status {status} before memfit could report, as `os._exit` does."
    name = signal.Signals(-status).name
    if name == "SIGKILL":
        return "The script's process was killed. That usually means that this machine ran out of RAM."
    return (
        f"The script's process was ended by {name}. The simulator may be the cause: compiled code that reads a "
        "simulated tensor's memory finds none."
    )
