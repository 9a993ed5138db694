"""Stop a script that has timed out or been interrupted, wherever it is, and still answer."""

import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from memfit.core.forecast import Ending

STOPS: tuple[Ending, ...] = "timeout", "interrupted"
"""memfit's process asks for one by making a file of that name. The script's own handlers may take any signal."""
HEARD_FILE = "heard"

_WAKE = signal.SIGVTALRM
_DEFAULTS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_MAIN_THREAD_SECONDS = 1


class Stopper:
    def __init__(self, folder: Path) -> None:
        self._folder, self._was_signalled = folder, False
        self._conclude: Callable[[Ending], NoReturn] | None = None
        self._lock = threading.RLock()
        for number in (_WAKE, *_DEFAULTS):
            signal.signal(number, self._on_signal)
        os.register_at_fork(after_in_child=self._leave_signals)
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def ending(self) -> Ending | None:
        asked = (stop for stop in STOPS if (self._folder / stop).exists())
        return next(asked, "interrupted" if self._was_signalled else None)

    def arm(self, conclude: Callable[[Ending], NoReturn]) -> None:
        """Until now there was nothing to answer with."""
        self._conclude = conclude
        self._stop()

    def disarm(self) -> None:
        """This thread is about to answer. Any other that tries to waits for ever."""
        self._lock.acquire()
        self._conclude = None

    def _stop(self) -> None:
        with self._lock:
            if self._conclude is not None and (ending := self.ending):
                self._conclude(ending)

    def _on_signal(self, number: int, _: object) -> None:
        self._was_signalled |= number != _WAKE
        if self._was_signalled:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A DataLoader raises when its workers get the signal too.
        self._stop()

    def _leave_signals(self) -> None:
        self._conclude, self._lock = None, threading.RLock()
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, default)

    def _watch(self) -> None:
        """The main thread answers if it can, since the script then stands still. In compiled code it cannot."""
        while self.ending is None:
            time.sleep(0.2)
        (self._folder / HEARD_FILE).touch()
        while True:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
            time.sleep(_MAIN_THREAD_SECONDS)
            self._stop()
