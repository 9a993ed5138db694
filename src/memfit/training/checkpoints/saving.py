"""Write a model, or a whole checkpoint, from any layout. Every rank calls these."""

import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from memfit.parallel.ranks import Ranks
from memfit.parallel.shards import Holding
from memfit.parallel.strategy import strategy_of
from memfit.training.checkpoints.state import save_optimizer
from memfit.training.checkpoints.weights import Weights, has_adapters, save_model
from memfit.training.devices import engine_for
from memfit.training.step import TrainingStep


def write_checkpoint(step: TrainingStep, preprocessor: Any, folder: Path, ranks: Ranks) -> None:
    holding = strategy_of(step.recipe).holding(ranks)
    if holding or ranks.is_first:
        save_optimizer(step.optimizer, step.model, folder, ranks if holding else None)
    if holding:
        write_model(step.model, preprocessor, folder, ranks, holding)
    elif ranks.is_first:
        save_model(step.model, preprocessor, folder, engine_for(step.device).weights_to_save(step.model))


def write_model(model: Any, preprocessor: Any, folder: Path, ranks: Ranks, holding: Holding | None) -> None:
    with _whole_weights(model, holding, folder) if holding else nullcontext() as weights:
        if ranks.is_first:
            save_model(model, preprocessor, folder, weights)


@contextmanager
def _whole_weights(model: Any, holding: Holding, folder: Path) -> Iterator[Weights]:
    """On the first rank, the weights to save. Each is gathered, put on disk and mapped from there."""
    is_all = not has_adapters(model)
    state = model.state_dict(keep_vars=True)
    wanted = dict.fromkeys(
        w for w in state.values() if isinstance(w, torch.nn.Parameter) and (is_all or w.requires_grad)
    )
    gathered = holding.gather_each(model, wanted)
    if not holding.ranks.is_first:
        deque(gathered, maxlen=0)
        yield {}
        return
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as spill:
        mapped = {id(weight): _spilled(next(gathered), Path(spill, str(n))) for n, weight in enumerate(wanted)}
        yield {name: mapped.get(id(value), value) for name, value in state.items()}
        mapped.clear()


def _spilled(weight: Any, file: Path) -> torch.Tensor:
    save_file({"weight": weight}, file)
    return load_file(file)["weight"]
