"""Give every batch of a run the same shape, since XLA compiles a graph for each. The loss stays the same."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.functional import pad

from memfit.core.patches import replacing
from memfit.tasks.base.batches import IGNORED_LABEL, Batch, Extent

_SCORE_WEIGHTS = "score_weights"
_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d


def fixed_shape(model: Any, batch: Batch, rows: int, extent: Extent) -> Batch:
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    batch = _lengthened(batch, extent, pad_id)
    return _filled(batch, len(next(iter(batch.values()))) if _mixes_rows(model) else rows)


def forward(model: Any, batch: Batch) -> Any:
    """A squared error has no label that it ignores, so a regression's loss is taken here."""
    with tracing():
        if _SCORE_WEIGHTS not in batch:
            return model(**batch)
        output = model(**{name: tensor for name, tensor in batch.items() if name not in ("labels", _SCORE_WEIGHTS)})
    output.loss = ((output.logits.flatten() - batch["labels"]).square() * batch[_SCORE_WEIGHTS]).sum()
    return output


def _lengthened(batch: Batch, extent: Extent, pad_id: int) -> Batch:
    """Batches without a mask, of blocks or of packed rows, have their full length already."""
    fillers = {"input_ids": pad_id, "decoder_input_ids": pad_id, "labels": IGNORED_LABEL}

    def lengthen(name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_target = "decoder_input_ids" in batch and name in ("decoder_input_ids", "labels")
        length = extent.target_seq if is_target else extent.seq
        if tensor.dim() != 2 or length is None:
            return tensor
        return pad(tensor, (0, length - tensor.shape[1]), value=fillers.get(name, 0))

    return {name: lengthen(name, tensor) for name, tensor in batch.items()}


def _filled(batch: Batch, rows: int) -> Batch:
    """The added rows repeat real ones, which every model accepts, with labels that count for nothing."""
    real = len(next(iter(batch.values())))
    filled = {name: tensor[torch.arange(rows) % real] for name, tensor in batch.items()}
    if "start_positions" in batch:  # transformers ignores an answer that lies past the row's end.
        filled["start_positions"][real:] = filled["end_positions"][real:] = batch["input_ids"].shape[1]
    elif batch["labels"].is_floating_point():
        filled[_SCORE_WEIGHTS] = (torch.arange(rows) < real) / real
    else:
        filled["labels"][real:] = IGNORED_LABEL
    return filled


def _mixes_rows(model: Any) -> bool:
    """Added rows would count in a batch norm's statistics, and in the loss that balances experts."""
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        return True
    return any(isinstance(module, _BATCH_NORMS) and module.training for module in model.modules())


def tracing() -> AbstractContextManager[object]:
    """Make `torch.compiler.is_compiling()` true, as `torch.export` does while it traces.

    transformers otherwise reads each mask, to see if it could do without it. On XLA a read cuts the graph in two,
    and its answer chooses between graphs.
    """
    return replacing(torch.compiler, _is_compiling_flag=True)
