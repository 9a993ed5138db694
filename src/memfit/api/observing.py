"""Progress and notes on stderr, for the verbs that take a while."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from memfit.core.run import Observer, StepReport
from memfit.process.worker import tell_caller


@contextlib.contextmanager
def observer(quiet: bool) -> Iterator[Observer]:
    from memfit.reports.progress import RunDisplay  # Not at the top: a script's own environment may lack rich.

    with RunDisplay(quiet) as display:
        yield display


@dataclass(frozen=True)
class Relay:
    """In a worker process, an observer that passes everything on to its caller's."""

    is_heard: bool

    def note(self, text: str) -> None:
        self._tell("note", text)

    def progress(self, activity: str, done: int, total: int | None) -> None:
        self._tell("progress", activity, done, total)

    def step(self, report: StepReport, total_steps: int) -> None:
        self._tell("step", report, total_steps)

    def _tell(self, name: str, *arguments: object) -> None:
        if self.is_heard:
            tell_caller(name, *arguments)
