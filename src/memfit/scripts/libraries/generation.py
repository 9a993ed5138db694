"""transformers' `generate` runs to its length limit, where its cache is largest. A guessed token must not end it."""

from typing import Any

import torch

from memfit.core.patches import around
from memfit.scripts.imports import when_imported
from memfit.scripts.libraries import internals
from memfit.simulator.state import Simulation


def install(simulation: Simulation) -> None:
    @when_imported("transformers.generation.stopping_criteria")
    def never_end(module: Any) -> None:
        @around(module.EosTokenCriteria, "__call__")
        @around(module.StopStringCriteria, "__call__")
        def has_ended(original: Any, criteria: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not input_ids.is_cuda:
                return original(criteria, input_ids, *args, **kwargs)
            simulation.assume("No generated sequence ends before its length limit.")
            return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    @when_imported("transformers.generation.utils")
    def keep_beams_open(module: Any) -> None:
        @around(module.GenerationMixin, internals.BEAM_SEARCH_GOES_ON)
        def goes_on(_: Any, _may_improve: Any, _is_finished: Any, must_stop: torch.Tensor, *__: Any) -> torch.Tensor:
            return ~must_stop.all()
