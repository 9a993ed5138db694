"""Write a model, or a whole checkpoint, from any layout. Every rank calls these."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from memfit.parallel.ranks import Ranks
from memfit.parallel.shards import Holding, holding_of
from memfit.training.checkpoints.state import save_optimizer
from memfit.training.checkpoints.weights import Weights, save_model
from memfit.training.engine import engine_for
from memfit.training.step import TrainingStep


def write_checkpoint(step: TrainingStep, preprocessor: Any, folder: Path, ranks: Ranks) -> None:
    holding = holding_of(step.recipe, ranks)
    if holding or ranks.is_first:
        save_optimizer(step.optimizer, step.model, folder, ranks if holding else None)
    if holding:
        write_model(step.model, preprocessor, folder, ranks, holding)
    elif ranks.is_first:
        save_model(step.model, preprocessor, folder, engine_for(step.device).weights_to_save(step.model))


def write_model(model: Any, preprocessor: Any, folder: Path, ranks: Ranks, holding: Holding | None) -> None:
    with _gathered(model, holding, folder) as weights:
        if ranks.is_first:
            save_model(model, preprocessor, folder, weights)


def _gathered(model: Any, holding: Holding | None, folder: Path) -> AbstractContextManager[Weights | None]:
    if holding is None:
        return nullcontext()
    from memfit.training.checkpoints.state import whole_weights  # It takes a second to import.

    return whole_weights(model, holding, folder)
