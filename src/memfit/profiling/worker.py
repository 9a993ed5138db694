"""The worker process: it runs the functions that `client.py` names, one at a time.

The simulated device cannot be unregistered and takes over `torch.accelerator`, so it must stay out
of the caller's process.
"""

import contextlib
import copy
import gc
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, BinaryIO

from memfit.core.address_space import host_memory_error
from memfit.core.errors import MemfitError, summarise
from memfit.profiling.client import Event

_replies: list[BinaryIO] = []


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller gets Ctrl-C too, and ends this process itself.
    _replies.append(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # Whatever a library prints must not mix with the replies.
    requests: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        request, modules = requests.get(), len(sys.modules)
        _send(_answer(*request))
        if len(sys.modules) != modules:  # A model's code is here to stay, and would slow every later collection.
            gc.collect()
            gc.freeze()


def tell_caller(name: str, *arguments: Any) -> None:
    """In the middle of a call, have the caller's listener run its method `name`."""
    _send(Event(name, arguments))


def _send(message: object) -> None:
    _replies[0].write(pickle.dumps(message))
    _replies[0].flush()


def take_signals() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def be_killed_first() -> None:
    """If RAM runs out, Linux then ends this process and spares the user's others."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _listen(requests: "queue.SimpleQueue[tuple[str, Any]]") -> None:
    """Runs beside the work, so that the worker ends at once when its caller does."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _answer(function_name: str, arguments: Any) -> tuple[Any, MemfitError | None]:
    try:
        return _load(function_name)(*arguments), None
    except Exception as error:
        known = isinstance(error, MemfitError)
        reply = host_memory_error(error) or (
            copy.copy(error) if known else MemfitError(f"memfit failed unexpectedly. {summarise(error)}")
        )
        reply.add_note(f"In the worker process:\n{traceback.format_exc()}")
        return None, reply  # type: ignore[return-value]


def _load(function_name: str) -> Any:
    if function_name.partition(":")[0] in sys.modules:
        return pkgutil.resolve_name(function_name)
    gc.disable()  # Importing torch makes a million objects and no garbage.
    try:
        return pkgutil.resolve_name(function_name)
    finally:
        gc.freeze()
        gc.enable()
