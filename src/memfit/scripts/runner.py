"""The script's process: put the simulated card and the guards in place, run the script, and answer."""

import atexit
import contextlib
import gc
import os
import pickle
import runpy
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import NoReturn

from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.limits import host_memory_error
from memfit.process.worker import be_killed_first
from memfit.scripts.command import ACCELERATE, Command
from memfit.scripts.launch import ANSWER_FILE, ORDER_FILE, Order
from memfit.scripts.stopping import Stopper

_OLDEST_TORCH = "2.11"


def main(folder: str) -> NoReturn:
    order: Order = pickle.loads(Path(folder, ORDER_FILE).read_bytes())
    process_id = os.getpid()
    be_killed_first()
    stopper = Stopper(Path(folder))

    def answer(result: object) -> NoReturn:
        """Leaves at once: a `finally` or a bare `except` in the script must not run on after memfit stops it."""
        if os.getpid() == process_id:
            Path(folder, "partial").write_bytes(pickle.dumps(result))  # This process may be killed at any moment.
            Path(folder, "partial").replace(Path(folder, ANSWER_FILE))
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        os._exit(0)

    try:
        _import_torch()
        from memfit.scripts.launchers import first_rank
        from memfit.scripts.session import ScriptSession

        if order.command.has_launcher:
            launcher, order = order.command, first_rank(order)
            if launcher.target == ACCELERATE:
                answer(order)
            os.environ.update(order.command.variables.items() - launcher.variables.items())
        ScriptSession(order, Path(folder), stopper, answer).run(lambda: _execute(order.command))
    except MemfitError as error:
        answer(error)
    except Exception as error:
        answer(unexpected(error))


def unexpected(error: Exception) -> MemfitError:
    if refusal := host_memory_error(error):
        return refusal
    return with_traceback(f"memfit failed unexpectedly. {summarise(error)} --debug shows where.", error)


def with_traceback(message: str, error: BaseException) -> MemfitError:
    """As a note, which survives the way back to memfit's own process."""
    reply = MemfitError(message)
    reply.add_note(f"In the script's process:\n{''.join(traceback.format_exception(error))}")
    return reply


def _import_torch() -> None:
    gc.disable()  # Importing torch makes a million objects and no garbage.
    import torch

    gc.freeze()
    gc.enable()
    if torch.__version__ < _OLDEST_TORCH:
        raise InputError(
            f"{sys.executable} has torch {torch.__version__}, and memfit needs {_OLDEST_TORCH} or later. "
            "Run there: pip install --upgrade torch"
        )


def _execute(command: Command) -> None:
    """As the interpreter would, to the end of its threads and exit handlers."""
    from memfit.scripts.watching.source import compile_script  # Not at the top: it imports torch.

    sys.argv = ["-c" if command.kind == "code" else command.target, *command.arguments]
    if not sys.flags.safe_path:
        sys.path.insert(0, str(Path(command.target).resolve().parent if command.kind == "file" else Path.cwd()))
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")  # Held, so its files stay open until the end.
    if command.kind == "module":
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
    elif command.kind == "code":
        exec(compile_script(command.target, "<string>"), vars(main_module))
    elif Path(command.target).is_dir():
        runpy.run_path(command.target, run_name="__main__")
    else:
        main_module.__file__ = str(Path(command.target).absolute())
        exec(compile_script(Path(command.target).read_bytes(), main_module.__file__), vars(main_module))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread() and "Executor" not in thread.name:
            thread.join()


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
