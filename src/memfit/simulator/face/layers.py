"""Layers of `torch.nn` that a real card runs on kernels which the simulator does not model. Each widens the margin."""

from typing import Any

import torch

from memfit.core.finding import Finding
from memfit.simulator.face.patching import answering, around, replace
from memfit.simulator.state import Simulation

_GATES = {"LSTM": 4, "GRU": 3}
_FAST_PATH = (
    "torch.nn's attention evaluates as it trains. With a mask, its fast path on a card can also hold two copies of "
    "one layer's scores, for which the margin has room."
)
_RECURRENT = (
    "Recurrent layers are sized step by step, and no measured run has checked that against cuDNN. The margin has room "
    "for a workspace of every gate and state of the sequence, and for a second copy of the weights."
)


def install(simulation: Simulation) -> None:
    replace(torch.backends.mha, get_fastpath_enabled=answering(False))

    @around(torch.nn.MultiheadAttention, "forward")
    def attend(original: Any, layer: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The conditions are among those of its `forward`, and the copies are in native/transformers/attention.cpp."""
        may_be_fast = query.is_cuda and query is key and query.dim() == 3 and layer.batch_first and not layer.training
        masks = (*args[1:2], *args[3:4], kwargs.get("key_padding_mask"), kwargs.get("attn_mask"))
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (query, *layer.parameters()))
        if may_be_fast and not needs_gradient and any(mask is not None for mask in masks):
            scores_bytes = len(query) * layer.num_heads * query.shape[1] ** 2 * query.element_size()
            simulation.find(Finding("attention-fast-path", _FAST_PATH, "wider-margin", 2 * scores_bytes))
        return original(layer, query, key, *args, **kwargs)

    @around(torch.nn.RNNBase, "check_input")
    def before_recurrence(original: Any, layer: Any, inputs: torch.Tensor, *args: Any) -> None:
        original(layer, inputs, *args)
        if inputs.is_cuda:
            states = inputs.shape[:-1].numel() * layer.hidden_size * layer.num_layers * (1 + layer.bidirectional)
            workspace_bytes = states * (_GATES.get(layer.mode, 1) + 2) * inputs.element_size()
            weights_bytes = sum(weight.nbytes for weight in layer.parameters())
            simulation.find(Finding("recurrent-workspace", _RECURRENT, "wider-margin", workspace_bytes + weights_bytes))
