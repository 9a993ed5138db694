"""Say why a script gave no forecast, and whether the simulator may be the cause."""

import sys
import traceback
from collections.abc import Collection
from pathlib import Path

from memfit.core.errors import InputError, MemfitError, SimulationError
from memfit.core.script import Ending
from memfit.integrations.libraries.unsupported import reason_for_missing
from memfit.integrations.script.runner import with_traceback
from memfit.integrations.watching.watcher import Watcher

_MEMFIT = Path(__file__).parents[2]
_OP_ON_CARD = _MEMFIT / "simulator" / "call.py"


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def print_traceback(error: BaseException) -> None:
    """As Python would print it, without memfit's frames."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return
    link = report = traceback.TracebackException.from_exception(error)
    while True:
        link.stack[:] = [frame for frame in link.stack if not _is_ours(frame.filename)]
        if (earlier := link.__cause__ or link.__context__) is None:
            break
        link = earlier
    print("".join(report.format()), end="", file=sys.stderr)


def unsimulated(first: SimulationError, final: BaseException | None) -> SimulationError:
    caught = "" if final is not None else " The script caught that error, so a forecast would leave work out."
    return SimulationError(f"{first}{caught}")


def explain(error: BaseException, watcher: Watcher, withheld: Collection[str]) -> MemfitError:
    if isinstance(error, ModuleNotFoundError) and (reason := reason_for_missing(error.name or "")):
        return SimulationError(reason)
    what = "failed"
    if isinstance(error, SystemExit):
        what = f"exited with status {error.code if isinstance(error.code, int) else 1}"
    return with_traceback(f"The script {what}, so there is no forecast. {_blame(error, watcher, withheld)}", error)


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
    if isinstance(error, (ImportError, SyntaxError)):
        return (
            f"The simulator is not the cause, unless that code needs a real GPU. The interpreter is {sys.executable}."
        )
    if isinstance(error, OSError) and withheld:
        return "The simulator may be the cause: it withheld saves or deletions, and the script may count on them."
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
    return "The simulator is unlikely to be the cause: it guessed no value, and did not raise the error."


def _is_ours(file_name: str) -> bool:
    return _MEMFIT in Path(file_name).parents or file_name == "<frozen runpy>"
