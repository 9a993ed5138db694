"""Start the script's interpreter, and wait for its forecast. Nothing here imports torch."""

import dataclasses
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from memfit.core.allocator_settings import SETTINGS_VARIABLES
from memfit.core.device import Device
from memfit.core.errors import InputError, MemfitError, WorkerError
from memfit.core.forecast import Ending, Forecast
from memfit.core.limits import limit_advice
from memfit.core.plan import Plan
from memfit.process.worker import NO_GPU
from memfit.scripts import supervisor
from memfit.scripts.command import Command
from memfit.scripts.guards.caches import download_caches
from memfit.scripts.stopping import HEARD_FILE, STOPS

Steps = int | Literal["all"] | None
Stream = IO[Any] | int | None
ORDER_FILE, ANSWER_FILE, PEAK_FILE = "order", "answer", "peak"

_HEARING_SECONDS, _ANSWERING_SECONDS = 4, 120  # A script that is told to stop has that long for each.
_UNHEARD = (
    "The script was stuck in compiled code that held Python's interpreter lock, and had to be killed. All that is "
    "known is its allocated peak up to its last optimizer step, which the report shows as one tensor."
)
_PACKAGE = Path(__file__).parents[1]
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
from memfit.scripts.runner import main
main(folder)
"""
_VARIABLES = {
    "PYTORCH_JIT": "0",  # TorchScript cannot compile the functions that the CUDA face replaces.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # One thread makes the order of allocations repeatable.
    "USE_HUB_KERNELS": "0",
    "HF_HUB_DISABLE_XET": "1",  # It downloads in Rust, which the file guard cannot send to scratch.
    "PYTHONDONTWRITEBYTECODE": "1",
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
    """The caller's, to which the script may write. They are removed if the caller is killed."""
    timeout_seconds: float = math.inf
    follows_handover: bool = True
    """If it is a console script that only starts another script, run that one."""
    caches: dict[str, str] = dataclasses.field(default_factory=dict)
    """The real folders to which libraries may download. Filled in as the script starts."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what was known by then."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast


def run_script(order: Order, stdout: Stream = None, stderr: Stream = None) -> Any:
    """Its Forecast, or the job that was sought. Its output goes where this process's does, unless files are given."""
    deadline = time.monotonic() + order.timeout_seconds
    answer = _run(order, deadline, stdout, stderr)
    if isinstance(answer, Forecast) and answer.script and (errors := answer.script.rerun_after_errors) is not None:
        again = dataclasses.replace(order, stretches=True, errors_first=errors)
        try:
            whole = _run(again, deadline, subprocess.DEVNULL, subprocess.DEVNULL)
        except MemfitError:  # The first run has the verdict; this one only completes its figures.
            return answer
        except KeyboardInterrupt:
            raise Interrupted(answer) from None
        return whole if whole.out_of_memory and whole.script.ending not in STOPS else answer
    return answer


def _run(order: Order, deadline: float, stdout: Stream, stderr: Stream) -> Any:
    folder = Path(tempfile.mkdtemp(prefix="memfit-"))
    try:
        answer: Any = order
        while isinstance(answer, Order):  # A launcher, say, has said what it would start.
            answer = _ask(answer, folder, deadline, stdout, stderr)
        is_interrupted = (folder / "interrupted").exists()
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # TemporaryDirectory may chmod the real files that its links name.
    answer = order.command.secrets.hide_in(answer)
    if isinstance(answer, Forecast) and answer.script and answer.script.ending == "interrupted":
        raise Interrupted(answer)
    if isinstance(answer, Forecast) and is_interrupted and not answer.is_worth_trying:
        raise Interrupted(answer)
    if is_interrupted:  # The script may have ended early on the signal, so a "fits" would prove nothing.
        raise KeyboardInterrupt
    if isinstance(answer, MemfitError):
        raise answer
    return answer


def _ask(order: Order, folder: Path, deadline: float, stdout: Stream, stderr: Stream) -> Any:
    command = order.command
    if order.seeks_job and (command.has_launcher or order.processes > 1):
        raise InputError(
            "memfit plan does not read a script under a launcher. Give the model and its job as flags: "
            "memfit plan MODEL --devices N --seq N --global-batch N. `memfit estimate` takes the command as it is."
        )
    for name in (ANSWER_FILE, HEARD_FILE, _UNSUITABLE_FILE, supervisor.STATUS_FILE):
        (folder / name).unlink(missing_ok=True)
    (folder / "tmp").mkdir(exist_ok=True)
    planned = dict.fromkeys(SETTINGS_VARIABLES, order.plan.recipe.alloc_conf) if order.plan else {}
    variables = {**os.environ, **command.variables, **planned, **_VARIABLES, "TMPDIR": str(folder / "tmp")}
    caches = download_caches(variables)
    (folder / ORDER_FILE).write_bytes(pickle.dumps(dataclasses.replace(order, caches=caches)))
    words = [command.interpreter, *command.interpreter_flags, "-c", _START, str(_PACKAGE), str(folder)]
    start = words, variables, list(caches.values()), [str(folder), *order.temporary_folders], os.getpid()
    (folder / supervisor.START_FILE).write_bytes(pickle.dumps(start))
    was_stopped = any((folder / stop).exists() for stop in STOPS)
    status = _supervise(folder, deadline, was_stopped, stdout, stderr)
    if (folder / _UNSUITABLE_FILE).exists():
        return _on_own_interpreter(order)
    if (folder / ANSWER_FILE).exists():
        return pickle.loads((folder / ANSWER_FILE).read_bytes())
    if isinstance(status, OSError):
        return InputError(f"{command.interpreter} cannot be started: {status.strerror}.")
    if not was_stopped and any((folder / stop).exists() for stop in STOPS):
        # A new process finds the request to stop, and answers before the script's first line.
        return dataclasses.replace(order, assumptions=(*order.assumptions, *[_UNHEARD] * (status is None)))
    return WorkerError(_silent_death(status) + limit_advice())


def _supervise(folder: Path, deadline: float, was_stopped: bool, stdout: Stream, stderr: Stream) -> Any:
    """The script's exit status, the error that kept it from starting, or None if it had to be killed."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    process = subprocess.Popen([sys.executable, "-P", supervisor.__file__, folder], stdout=stdout, stderr=stderr)
    try:
        stop: Ending | None = None
        try:
            stop = None if was_stopped or _ends(process, deadline - time.monotonic()) else "timeout"
        except KeyboardInterrupt:
            stop = "interrupted"
        if stop:
            (folder / stop).touch()
        if was_stopped or (not _ends(process, _HEARING_SECONDS) and (folder / HEARD_FILE).exists()):
            _ends(process, _ANSWERING_SECONDS)
    finally:
        process.send_signal(supervisor.END_SIGNAL)
        process.wait()
    status = folder / supervisor.STATUS_FILE
    return pickle.loads(status.read_bytes()) if status.exists() else process.returncode


def _ends(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    """`wait` would hold a Ctrl-C back, while the script acts on its own."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return process.returncode is not None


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


def _silent_death(status: int | None) -> str:
    if status is None:
        return "The script's interpreter was stopped before it had imported torch, so nothing is known."
    if status >= 0:
        return f"The script's process exited with status {status} before memfit could report, as `os._exit` does."
    name = signal.Signals(-status).name
    if name == "SIGKILL":
        return "The script's process was killed. That usually means that this machine ran out of RAM."
    return (
        f"The script's process was ended by {name}. The simulator may be the cause: compiled code that reads a "
        "simulated tensor's memory finds none."
    )
