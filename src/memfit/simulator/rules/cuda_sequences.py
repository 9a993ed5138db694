"""Kernels over sequences for which PyTorch has no shape function. Paths are under aten/src/ATen/native/cuda/, 2.13."""

from typing import Any

from torch import Tensor

from memfit.simulator.call import Call
from memfit.simulator.rules.book import RuleBook
from memfit.simulator.storage import empty

RULES = RuleBook()
_GRU_WORKSPACE_WIDTHS = 5


@RULES.add("_thnn_fused_gru_cell")
def gru_cell(call: Call, input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """RNN.cu."""
    workspace = empty((len(hidden), _GRU_WORKSPACE_WIDTHS * hidden.shape[1]), hidden.dtype)
    return empty(hidden.shape, hidden.dtype), workspace


@RULES.add("_thnn_fused_lstm_cell")
def lstm_cell(call: Call, input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """RNN.cu. PyTorch's shape function fails on a layer with no bias."""
    workspace = empty(input_gates.shape, input_gates.dtype)
    return empty(cell.shape, cell.dtype), empty(cell.shape, cell.dtype), workspace


@RULES.add("_thnn_fused_gru_cell_backward")
def gru_cell_backward(call: Call, gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    """RNN.cu."""
    rows, width = gradient.shape
    gates = [empty((rows, 3 * width), gradient.dtype) for _ in range(2)]
    hidden = empty(gradient.shape, gradient.dtype)
    return *gates, hidden, *(gate.sum(0) if has_bias else None for gate in gates)


@RULES.add("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_backward(call: Call, gradient: Tensor, log_probs: Tensor, *args: Any) -> Tensor:
    """LossCTC.cu: a table like the forward pass's, and for large problems the probabilities too."""
    log_alpha = args[4]
    call.hold(log_alpha.nbytes)
    result = empty(log_probs.shape, log_probs.dtype)
    call.hold(log_probs.nbytes)
    return result
