"""Label what DeepSpeed's ZeRO allocates. It keeps weights, gradients and state in flat buffers that no module owns.

Names are from deepspeed/runtime/zero/, 0.20.4.
"""

import functools
from typing import Any

import torch

from memfit.core.trace import Kind
from memfit.simulator import state
from memfit.simulator.device import label
from memfit.simulator.imports import patch

_FLAT = "(ZeRO's flat buffers)"
_GATHERED = "(ZeRO's gathered weights)"  # The module that fetches one ahead is not its owner.
IS_MASTER = "memfit_is_master"
"""An attribute of the fp32 copies that ZeRO gives its optimizer in place of the weights."""

_STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"


@functools.cache
def install() -> None:
    @patch(*(f"{owner}.{name}" for owner in (_STAGE_2, _STAGE_3) for name in ("__init__", "step")))
    def label_partitions(original: Any, zero: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(zero, *args, **kwargs)
        _label_partitions(zero)
        return result

    @patch(f"{_STAGE_2}.unscale_and_clip_grads", f"{_STAGE_3}.unscale_and_clip_grads")
    def label_own_gradients(original: Any, zero: Any, *args: Any, **kwargs: Any) -> Any:
        for master in _masters(zero):
            if master.grad is not None:
                label(master.grad, "gradients", _FLAT)
        return original(zero, *args, **kwargs)

    @patch(f"{_STAGE_2}.process_gradients", f"{_STAGE_3}.reduce_ready_partitions_and_remove_grads")
    def label_gradient(original: Any, zero: Any, weight: torch.Tensor, *args: Any) -> Any:
        """It is gone by the end of backward."""
        if weight.grad is not None and not weight.grad.is_sparse:
            label(weight.grad, "gradients")
        return _making("gradients", _FLAT, original, zero, weight, *args)

    epilogues = f"{_STAGE_2}.reduce_gradients", f"{_STAGE_2}.independent_gradient_partition_epilogue"
    patch(*epilogues, f"{_STAGE_3}.independent_gradient_partition_epilogue")(
        functools.partial(_making, "gradients", _FLAT)
    )
    patch(
        "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator.fetch_sub_module",
        "deepspeed.runtime.zero.partition_parameters:Init._all_gather",
    )(functools.partial(_making, "weights", _GATHERED))


def _making(kind: Kind, module: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    recorder = state.current().recorder
    first = len(recorder.allocations)
    try:
        return original(*args, **kwargs)
    finally:
        for index in range(first, len(recorder.allocations)):
            recorder.label(index, kind, module)


def _masters(zero: Any) -> list[torch.Tensor]:
    return zero.fp32_partitioned_groups_flat if _is_stage_3(zero) else zero.single_partition_of_fp32_groups


def _is_stage_3(zero: Any) -> bool:
    return hasattr(zero, "parameter_offload")


def _label_partitions(zero: Any) -> None:
    """Weights come last, since in fp32 they may be their own masters."""
    for master in _masters(zero):
        setattr(master, IS_MASTER, True)
        for tensor in filter(torch.is_tensor, (master, *zero.optimizer.state.get(master, {}).values())):
            label(tensor, "optimizer_state", _FLAT)
    if _is_stage_3(zero):
        gradients = zero.grad_partitions_flat_buffer, *(bucket.buffer for bucket in zero.ipg_buckets.values())
        weights = zero.fp16_partitioned_groups_flat
    else:
        gradients, weights = (getattr(zero, "temp_grad_buffer_for_gpu_offload", None),), zero.bit16_groups_flat
    for tensor in filter(torch.is_tensor, gradients):
        label(tensor, "gradients", _FLAT)
    for tensor in filter(torch.is_tensor, weights):
        label(tensor, "weights", _FLAT)
