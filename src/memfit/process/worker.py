"""Start a worker process, and call functions in it one at a time. Nothing here imports torch.

The simulated device cannot be unregistered and takes over `torch.accelerator`, so it must stay out
of the caller's process.
"""

import atexit
import contextlib
import copy
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, ParamSpec, Self, TypeVar

from memfit.core.errors import MemfitError, WorkerError, summarise
from memfit.core.limits import host_memory_error, limit_advice
from memfit.process.lazy import _LazyFunction  # TEMP

_START = "import sys; sys.path.append(sys.argv[1]); from memfit.process.worker import serve; serve()"
_PACKAGE_PARENT = str(Path(__file__).parents[2])
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore", "KINETO_LOG_LEVEL": "6"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}

_P = ParamSpec("_P")
_R = TypeVar("_R")


class WorkerKilled(WorkerError):
    """The worker got SIGKILL, as a process does when the machine runs out of RAM."""


class Event(NamedTuple):
    name: str
    arguments: tuple[Any, ...]


class Worker:
    def __init__(self, environment: Mapping[str, str | None], hears_terminal: bool = True) -> None:
        """`environment` is laid over this process's own. None removes a variable."""
        self.listener: object = None
        """It gets the events that the worker sends during a call."""
        variables = {**os.environ, **_QUIET, "USE_HUB_KERNELS": "0", **environment}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, _PACKAGE_PARENT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: value for name, value in variables.items() if value is not None},
            start_new_session=not hears_terminal,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Import `function` under `lazy_imports` if its module loads torch. Its errors are raised again here."""
        assert self._process.stdin is not None and self._process.stdout is not None
        request = pickle.dumps(pickle.dumps((function, args, kwargs)))  # The worker's main thread opens the inner one.
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            while isinstance(message := pickle.load(self._process.stdout), Event):
                getattr(self.listener, message.name)(*message.arguments)
            result, error = message
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death() from None
        except BaseException:  # Ctrl-C: its answer would reach the next call.
            self.close()
            raise
        if error is not None:
            raise error
        return result

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                stream.close()  # type: ignore[union-attr]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _death(self) -> WorkerError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        status = self._process.returncode
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-5:]
        self.close()
        how = (
            f"was ended by {signal.Signals(-status).name}" if status and status < 0 else f"exited with status {status}"
        )
        if status == -9:  # It had no warning, so its last lines are not about its end.
            return WorkerKilled(f"The worker process {how}. That usually means that this machine ran out of RAM.")
        return WorkerError("\n".join([f"The worker process {how}.{limit_advice()}", *last_lines]))


_lock = threading.Lock()
_simulators: dict[int, Worker] = {}


def call_simulator(function: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """One worker serves all of a process's simulations, since importing torch takes longer than most of them."""
    with _lock:
        worker = _simulators.get(os.getpid())  # A forked child must not share its parent's.
        if worker is None or not worker.alive:
            worker = _simulators[os.getpid()] = Worker(NO_GPU)
        return worker.call(function, *args, **kwargs)


@atexit.register
def close_simulator() -> None:
    if worker := _simulators.pop(os.getpid(), None):
        worker.close()


# What follows runs in the worker.

_replies: list[BinaryIO] = []


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller gets Ctrl-C too, and ends this process itself.
    _replies.append(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # Whatever a library prints must not mix with the replies.
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        request, modules = requests.get(), len(sys.modules)
        _send(_answer(request))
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


def _listen(requests: "queue.SimpleQueue[bytes]") -> None:
    """Runs beside the work, so that the worker ends at once when its caller does."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _answer(request: bytes) -> tuple[Any, MemfitError | None]:
    try:
        function, args, kwargs = _load(request)
        if isinstance(function, str):  # TEMP
            function = _load(pickle.dumps(_LazyFunction(function)))  # TEMP
        return function(*args, **kwargs), None
    except Exception as error:
        known = isinstance(error, MemfitError)
        reply = host_memory_error(error) or (
            copy.copy(error) if known else MemfitError(f"memfit failed unexpectedly. {summarise(error)}")
        )
        reply.add_note(f"In the worker process:\n{traceback.format_exc()}")
        return None, reply  # type: ignore[return-value]


def _load(request: bytes) -> Any:
    modules = len(sys.modules)
    gc.disable()  # Importing torch makes a million objects and no garbage.
    try:
        return pickle.loads(request)
    finally:
        if len(sys.modules) != modules:
            gc.freeze()
        gc.enable()
