"""Say why a script gave no forecast, and whether the simulator may be the cause."""

import itertools
import re
import subprocess
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path

from memfit import simulator
from memfit.core.errors import InputError, MemfitError, SimulationError, summarise
from memfit.core.forecast import Ending, Finding
from memfit.core.limits import host_memory_error
from memfit.core.secrets import Secrets
from memfit.process.worker import with_traceback
from memfit.scripts import libraries, ranks
from memfit.scripts.guards import compiled, saving
from memfit.scripts.libraries.deepspeed import ConfigError
from memfit.scripts.libraries.unsupported import reason_for_missing
from memfit.scripts.watching.watcher import Watcher
from memfit.simulator.call import Call
from memfit.simulator.extensions.deepspeed import REFUSAL as NOT_INSTALLED
from memfit.simulator.recorder import is_users_own

_MEMFIT = Path(__file__).parents[1]
# These give other answers than the functions that they replace. The rest of memfit only passes a script's calls on.
_REPLACING = tuple(f"{module.__name__}." for module in (simulator, libraries, saving, compiled, ranks))
_REFUSED = re.compile(r"permission denied|readonly database|unable to open database|os error 13\b", re.IGNORECASE)
_GUARDED = "memfit refuses the writes of compiled code and other programs that it cannot send to its scratch folder"


def print_traceback(error: BaseException, secrets: Secrets) -> None:
    """As Python would print it, without memfit's frames."""
    if isinstance(error, ConfigError):
        return
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(secrets.hide(str(error.code)), file=sys.stderr)
        return
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not _is_ours(frame.filename)]
        link = link.__cause__ or link.__context__
    print(secrets.hide("".join(report.format())), end="", file=sys.stderr)


def explain(error: BaseException, watcher: Watcher, has_skipped_writes: bool) -> MemfitError:
    if refusal := host_memory_error(error):
        return refusal
    if isinstance(error, ConfigError):
        return InputError(str(error))  # The caller's process must not import the simulator to read it.
    if isinstance(error, ImportError) and "deepspeed" in str(error).lower() and not PathFinder.find_spec("deepspeed"):
        return SimulationError(NOT_INSTALLED)
    if isinstance(error, ModuleNotFoundError) and (reason := reason_for_missing(error.name or "")):
        return SimulationError(reason)
    what = "failed"
    if isinstance(error, SystemExit):
        what = f"exited with status {error.code if isinstance(error.code, int) else 1}"
    text = f"The script {what}, so there is no forecast. {_blame(error, watcher, has_skipped_writes)}"
    return with_traceback(MemfitError(text), error)


def may_be_refused_write(error: BaseException | None) -> bool:
    """A program that fails does not say why."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, (PermissionError, subprocess.CalledProcessError)) or _REFUSED.search(str(error)):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def after_refused_write(error: BaseException) -> Finding:
    text = (
        f"The script failed after it had begun to train, perhaps because {_GUARDED}. {summarise(error)} What it does "
        "later is not covered. A relative path for that output, or a run without it, would settle it."
    )
    return Finding("write-refused", text, "no-verdict")


def require_use_of_card(watcher: Watcher, stop: Ending | None) -> None:
    recorder = watcher.simulation.recorder
    if watcher.host_passes and not watcher.passes and not recorder.oom_errors:
        raise InputError("The script trains on the CPU, so it never uses the GPU for that. Move its model to cuda.")
    if stop == "size-limit" and not watcher.passes:
        raise SimulationError("The script made more allocations than memfit can record before it began to train.")
    if not (recorder.allocations or recorder.oom_errors):
        raise InputError(
            "The script never used the GPU, so there is nothing to forecast. Move its model to cuda; "
            "work that it leaves to other processes is not followed."
        )


def _blame(error: BaseException, watcher: Watcher, has_skipped_writes: bool) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if may_be_refused_write(error):
        return f"The guards may be the cause: {_GUARDED}. Give that output a relative path."
    if isinstance(error, (ImportError, SyntaxError)):
        return f"The simulator is not the cause, unless that code needs a GPU. The interpreter is {sys.executable}."
    if isinstance(error, OSError) and has_skipped_writes:
        return "The simulator may be the cause: saves and uploads are not written, and the script may count on them."
    if (offload := watcher.simulation.findings.get("device-map-offloads")) and re.search("meta|offload", str(error)):
        return f"It fails so on real GPUs too. {offload.text}"
    # For many ops, PyTorch's own C++ compares the devices before the simulator is called.
    if any(frame.f_globals.get("__name__") == Call.__module__ for frame in frames) or "same device" in str(error):
        return (
            "An op on the simulated GPU raised the error. If it is about shapes, dtypes or devices, a real GPU "
            "raises it too; otherwise the simulator may be the cause."
        )
    if watcher.pacer.has_skipped:
        return "memfit may be the cause: it cut a long evaluation short. --steps N cuts nothing."
    if guess := watcher.simulation.last_guess:
        return f"The simulator may be the cause, since it has no real values. {guess}"
    if "cuda" in str(error).lower() or "privateuse" in str(error).lower():
        return "The simulator may be the cause: it may lack that part of CUDA."
    called = itertools.takewhile(lambda frame: not is_users_own(frame.f_code.co_filename), reversed(frames))
    if any(f"{frame.f_globals.get('__name__')}.".startswith(_REPLACING) for frame in called):
        return "memfit may be the cause: the error came through a function that it replaces. --debug shows which."
    if has_skipped_writes:
        return "memfit guessed no value and did not raise the error, but the script may need a save that was skipped."
    return "The simulator is unlikely to be the cause: it guessed no value, and did not raise the error."


def _is_ours(file_name: str) -> bool:
    return _MEMFIT in Path(file_name).parents or file_name == "<frozen runpy>"
