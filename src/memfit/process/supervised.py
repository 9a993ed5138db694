"""A worker for a user's script: it is confined, it can be stopped wherever it is, and it leaves no process behind.

To stop it, the caller sends the reason. The worker's `Stopper` then answers with what is known so far. A signal would
not do, since the script's own handlers may take any. Nothing here imports torch.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import IO, Any, Literal, NoReturn, TypeVar

from memfit.core.errors import WorkerError
from memfit.process import supervisor
from memfit.process.worker import Notice, Worker, stop_requests

Stop = Literal["timeout", "interrupted"]
STOPS: tuple[Stop, ...] = "timeout", "interrupted"
Stream = IO[Any] | int | None

_HEARING_SECONDS, _ANSWERING_SECONDS = 4, 120  # A worker that is told to stop has that long for each.
_MAIN_THREAD_SECONDS = 1
_WAKE = signal.SIGVTALRM
_DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}

_R = TypeVar("_R")


class WorkerStuck(WorkerError):
    """It did not answer a request to stop."""


class SupervisedWorker(Worker):
    name = "The script's process"

    def __init__(
        self,
        interpreter: Sequence[str],
        environment: Mapping[str, str],
        writable: Sequence[str],
        temporary: Sequence[str],
        stdout: Stream = None,
        stderr: Stream = None,
    ) -> None:
        """It may write only to those folders. If this process is killed, the `temporary` ones are removed."""
        self.stop: Stop | None = None
        """Why it was told to stop, if it was."""
        self._folders, self._stdout, self._stderr = (list(writable), list(temporary)), stdout, stderr
        super().__init__(environment, interpreter=interpreter)

    def call_until(self, deadline: float, function: Callable[..., _R], /, *args: Any) -> _R:
        """At the `time.monotonic()` deadline or on Ctrl-C, the worker is told to stop. A second Ctrl-C is raised."""
        outcome: futures.Future[_R] = futures.Future()

        def call() -> None:
            try:
                outcome.set_result(self.call(function, *args))
            except BaseException as error:
                outcome.set_exception(error)

        def is_done(seconds: float) -> bool:
            return bool(futures.wait([outcome], min(seconds, threading.TIMEOUT_MAX)).done)

        try:
            threading.Thread(target=call, daemon=True).start()
            self.stop = None if is_done(deadline - time.monotonic()) else "timeout"
        except KeyboardInterrupt:
            self.stop = "interrupted"
        if self.stop:
            is_starting = Notice.STARTED not in self._notices
            self._send(self.stop)
            is_done(_HEARING_SECONDS)
            if not is_done(_ANSWERING_SECONDS if is_starting or Notice.HEARD_STOP in self._notices else 0):
                raise WorkerStuck(f"{self.name} did not answer a request to stop, so nothing is known.")
        return outcome.result()

    def _start(
        self, words: list[str], environment: Mapping[str, str | None], pipes: tuple[int, int]
    ) -> "subprocess.Popen[bytes]":
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        command = [sys.executable, "-P", supervisor.__file__, *map(str, pipes)]
        process = subprocess.Popen(command, stdout=self._stdout, stderr=self._stderr, pass_fds=pipes)
        self._send((words, {**os.environ, **environment}, *self._folders, os.getpid()))
        return process

    def _kill(self) -> None:
        self._process.send_signal(supervisor.END_SIGNAL)

    def _last_words(self, status: int) -> str:
        if status >= 0:
            return " That was before memfit could report, as with `os._exit`."
        return " The simulator may be the cause: compiled code that reads a simulated tensor's memory finds none."


class Stopper:
    """In the worker: on a request to stop, Ctrl-C or SIGTERM, it calls the function that gives the answer."""

    def __init__(self, reason: Stop | None = None) -> None:
        self.reason = reason
        self._conclude: Callable[[Stop], NoReturn] | None = None
        self._lock = threading.RLock()
        for number in (_WAKE, *_DEFAULT_HANDLERS):
            signal.signal(number, self._on_signal)
        os.register_at_fork(after_in_child=self._leave_signals)
        threading.Thread(target=self._watch, daemon=True).start()

    def arm(self, conclude: Callable[[Stop], NoReturn]) -> None:
        """Until now there was nothing to answer with."""
        self._conclude = conclude
        self._stop()

    def disarm(self) -> None:
        """This thread is about to answer. Any other that tries to waits for ever."""
        self._lock.acquire()
        self._conclude = None

    def _stop(self) -> None:
        with self._lock:
            if self._conclude is not None and self.reason:
                self._conclude(self.reason)

    def _on_signal(self, number: int, _: object) -> None:
        if number != _WAKE:
            self.reason = self.reason or "interrupted"
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A DataLoader raises when its workers get the signal too.
        self._stop()

    def _leave_signals(self) -> None:
        self._conclude, self._lock = None, threading.RLock()
        for number, default in _DEFAULT_HANDLERS.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, default)

    def _watch(self) -> None:
        """The main thread answers if it can, since the script then stands still. In compiled code it cannot."""
        self.reason = self.reason or stop_requests.get()
        while True:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
            time.sleep(_MAIN_THREAD_SECONDS)
            self._stop()
