"""Say why a script gave no forecast, and whether the simulator may be the cause."""

import itertools
import re
import subprocess
import sys
import traceback
from collections.abc import Collection
from pathlib import Path

from memfit.core.errors import InputError, MemfitError, SimulationError, summarise
from memfit.core.forecast import Ending, Finding
from memfit.core.limits import host_memory_error
from memfit.core.secrets import Secrets
from memfit.scripts.libraries.unsupported import reason_for_missing
from memfit.scripts.runner import with_traceback
from memfit.scripts.watching.watcher import Watcher
from memfit.simulator.recorder import is_users_own

_MEMFIT = Path(__file__).parents[1]
_OP_ON_CARD = _MEMFIT / "simulator" / "call.py"
_REFUSED = re.compile(r"permission denied|readonly database|unable to open database|os error 13\b", re.IGNORECASE)
_PASS_CALLS_ON = {"session.py", "runner.py", "launchers.py", "watching", "files.py", "imports.py", "patches.py"}
_GUARDED = "memfit refuses the writes of compiled code and other programs that it cannot send to scratch"


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def print_traceback(error: BaseException, secrets: Secrets) -> None:
    """As Python would print it, without memfit's frames."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(secrets.hide(str(error.code)), file=sys.stderr)
        return
    link = report = traceback.TracebackException.from_exception(error)
    while True:
        link.stack[:] = [frame for frame in link.stack if not _is_ours(frame.filename)]
        if (earlier := link.__cause__ or link.__context__) is None:
            break
        link = earlier
    print(secrets.hide("".join(report.format())), end="", file=sys.stderr)


def unsimulated(first: SimulationError, final: BaseException | None) -> SimulationError:
    caught = "" if final is not None else " The script caught that error, so a forecast would leave work out."
    return SimulationError(f"{first}{caught}")


def explain(error: BaseException, watcher: Watcher, withheld: Collection[str]) -> MemfitError:
    if refusal := host_memory_error(error):
        return refusal
    if isinstance(error, ModuleNotFoundError) and (reason := reason_for_missing(error.name or "")):
        return SimulationError(reason)
    what = "failed"
    if isinstance(error, SystemExit):
        what = f"exited with status {error.code if isinstance(error.code, int) else 1}"
    return with_traceback(f"The script {what}, so there is no forecast. {_blame(error, watcher, withheld)}", error)


def may_be_refused_write(error: BaseException) -> bool:
    """A program that fails does not say why."""
    kinds = PermissionError, subprocess.CalledProcessError
    return any(isinstance(each, kinds) or _REFUSED.search(str(each)) for each in _chain(error))


def after_refused_write(error: BaseException) -> Finding:
    text = (
        f"The script failed after it had begun to train, perhaps because {_GUARDED}. {summarise(error)} What it does "
        "later is not covered. A relative path for that output, or a run without it, would settle it."
    )
    return Finding("write-refused", text, "no-verdict")


def require_use_of_card(watcher: Watcher, stop: Ending | None) -> None:
    recorder = watcher.simulation.recorder
    if watcher.host_passes and not watcher.passes and not recorder.refusals:
        raise InputError("The script trains on the CPU, so it never uses the GPU for that. Move its model to cuda.")
    if stop == "size-limit" and not watcher.passes:
        raise SimulationError("The script had not begun to train when its trace reached the longest that memfit keeps.")
    if not (recorder.allocations or recorder.refusals):
        raise InputError(
            "The script never used the GPU, so there is nothing to forecast. Move its model to cuda; "
            "work that it leaves to other processes is not followed."
        )


def _blame(error: BaseException, watcher: Watcher, withheld: Collection[str]) -> str:
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    if may_be_refused_write(error):
        return f"The guards may be the cause: {_GUARDED}. Give that output a relative path."
    if isinstance(error, (ImportError, SyntaxError)):
        return (
            f"The simulator is not the cause, unless that code needs a real GPU. The interpreter is {sys.executable}."
        )
    if isinstance(error, OSError) and withheld:
        return "The simulator may be the cause: it withheld saves or uploads, and the script may count on them."
    if _OP_ON_CARD in files:
        return (
            "An op on the simulated card raised the error. If it is about shapes, dtypes or devices, a real card "
            "raises it too; otherwise the simulator may be the cause."
        )
    if watcher.pacer.has_skipped:
        return "memfit may be the cause: it cut a long evaluation short. --steps N cuts nothing."
    if guess := watcher.simulation.last_guess:
        return f"The simulator may be the cause, since it has no real values. {guess}"
    if "cuda" in str(error).lower() or "privateuse" in str(error).lower():
        return "The simulator may be the cause: it may lack that part of CUDA."
    called = itertools.takewhile(lambda file: not is_users_own(str(file)), reversed(files))
    if any(_is_ours(str(file)) and _PASS_CALLS_ON.isdisjoint(file.parts[-2:]) for file in called):
        return "memfit may be the cause: the error came through a function that it replaces. --debug shows which."
    if withheld:
        return "memfit guessed no value and did not raise the error, but the script may count on what it withheld."
    return "The simulator is unlikely to be the cause: it guessed no value, and did not raise the error."


def _chain(error: BaseException | None) -> list[BaseException]:
    errors: list[BaseException] = []
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return errors


def _is_ours(file_name: str) -> bool:
    return _MEMFIT in Path(file_name).parents or file_name == "<frozen runpy>"
