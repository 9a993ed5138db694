"""Accelerate: no experiment trackers."""

from typing import Any

from memfit.scripts.libraries import Script
from memfit.scripts.libraries.trackers import note_skipped_trackers
from memfit.simulator.imports import patch


def install(script: Script) -> None:
    @patch("accelerate.accelerator:filter_trackers")
    def choose_no_trackers(_: Any, log_with: Any, *__: Any, **___: Any) -> list[Any]:
        note_skipped_trackers(log_with, script)
        return []
