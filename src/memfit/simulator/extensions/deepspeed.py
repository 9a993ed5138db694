"""DeepSpeed's fused Adam, where DeepSpeed is not installed. From deepspeed/ops/adam/fused_adam.py, 0.19.5."""

from typing import Any

import torch

from memfit.simulator.extensions.apex import MultiTensorAdam, adam_table
from memfit.simulator.extensions.packages import DEEPSPEED
from memfit.simulator.extensions.tables import entry_point

__all__ = ["FusedAdam"]
REFUSAL = "The script needs deepspeed, which memfit runs with no GPU. Run `pip install deepspeed`."
fused_adam = entry_point(DEEPSPEED)(adam_table)


class FusedAdam(MultiTensorAdam):
    """Its moments have the dtype of the weights. Later releases than that one take `exp_avg_dtype`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        exp_avg_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)
        self.exp_avg_dtype = exp_avg_dtype

    def step(self, closure: Any = None) -> Any:
        return self._step(closure, fused_adam, lambda weight: torch.zeros_like(weight, dtype=self.exp_avg_dtype))
