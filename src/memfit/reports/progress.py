"""What a run shows on stderr as it goes: a bar in a terminal, and a line now and then in a log."""

import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from importlib.util import find_spec
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from memfit.core.run import StepReport
from memfit.core.units import format_bytes
from memfit.reports.view import printable

_SECONDS_BETWEEN_LINES = 30
_STEPS_AVERAGED = 20
_BAR_COLUMNS = 80  # In fewer, the bar would cut its figures, so lines take its place.


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit."""
        self.quiet = True


class RunDisplay:
    """A run outlives its reader: Ctrl-C also ends the `tee` in a pipeline, and there is still a checkpoint to save."""

    def __init__(self, quiet: bool) -> None:
        self._console = _Console(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False)
        has_room = self._console.is_interactive and self._console.width >= _BAR_COLUMNS
        # In a notebook with no widgets, rich would show no bar, and warn at each refresh.
        self._is_live = not quiet and (bool(find_spec("ipywidgets")) if self._console.is_jupyter else has_room)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[detail]}")
        self._bar = Progress(
            *columns, console=self._console, transient=True, redirect_stdout=False, refresh_per_second=4
        )
        self._task = self._bar.add_task("Starting", total=None, detail="")
        self._recent: deque[StepReport] = deque(maxlen=_STEPS_AVERAGED)
        self._last_line_seconds = time.monotonic()

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            with suppress(OSError):
                self._bar.stop()

    def note(self, text: str) -> None:
        try:
            self._console.print(printable(text), soft_wrap=not self._is_live)
        except OSError:
            self._console.quiet = True

    def progress(self, activity: str, done: int, total: int | None) -> None:
        self._show(activity, done, total, f"{done / total:.0%}" if total else "", is_due=False)

    def step(self, report: StepReport, total_steps: int) -> None:
        self._recent.append(report)
        seconds = sum(each.seconds for each in self._recent)
        left = timedelta(seconds=round(seconds / len(self._recent) * (total_steps - report.step)))
        speed = sum(each.tokens for each in self._recent) / seconds
        unit = "images" if report.counts_images else "tokens"
        detail = f"loss {report.loss:.4f}  {speed:,.0f} {unit}/s  {format_bytes(report.memory_bytes)}  {left} left"
        is_due = len(self._recent) == 1 or report.step == total_steps
        self._show(f"Step {report.step:,}/{total_steps:,}", report.step, total_steps, detail, is_due)

    def _show(self, activity: str, done: int, total: int | None, detail: str, is_due: bool) -> None:
        if self._is_live:
            self._bar.tasks[0].total = total  # `update` takes None for "unchanged".
            self._bar.update(self._task, description=printable(activity), completed=done, detail=detail)
        elif is_due or time.monotonic() - self._last_line_seconds > _SECONDS_BETWEEN_LINES:
            self._last_line_seconds = time.monotonic()
            self.note(f"{activity}  {detail}".rstrip())
