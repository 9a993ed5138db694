"""Accelerate: no experiment trackers, and only the kinds of parallelism that memfit can simulate."""

from typing import Any

from memfit.core.errors import SimulationError
from memfit.core.patches import is_at_least
from memfit.scripts.libraries import Script
from memfit.scripts.libraries.trackers import note_skipped_trackers
from memfit.scripts.libraries.unsupported import unsupported_parallelism
from memfit.simulator.imports import patch


def install(script: Script) -> None:
    @patch("accelerate.accelerator:filter_trackers")
    def choose_no_trackers(_: Any, log_with: Any, *__: Any, **___: Any) -> list[Any]:
        note_skipped_trackers(log_with, script)
        return []

    @patch("accelerate.parallelism_config:ParallelismConfig.__post_init__")
    def check_parallelism(original: Any, config: Any) -> None:
        original(config)
        if is_at_least("accelerate", 1, 12) and (config.sp_size or 1) > 1:
            raise SimulationError(unsupported_parallelism("DeepSpeed's sequence parallelism (sp_size)"))
