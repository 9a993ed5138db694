"""A measured run predicted by PyTorch's MemTracker: memfit's own training step, on fake CPU tensors.

Fake CUDA tensors need a GPU for backward, so this is what MemTracker can do on a machine without one.
"""

import dataclasses
from typing import Any

import torch
from measured_runs import CONFIGS, Run, config_folder
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers.initialization import no_init_weights

from memfit.api.request import Request
from memfit.core.catalogue import find_device
from memfit.tasks.base.resolve import resolve
from memfit.training.step import TrainingStep
from memfit.training.workload import Workload

_STEPS = 2
_MICRO_STEPS = 2
_ATTENTION_DROPOUTS = {"attn_pdrop", "attention_dropout", "attention_probs_dropout_prob"}


class _TotalsOnly(MemTracker):
    """Without the statistics per module, which raise on a frozen weight and on a second forward pass."""

    def _ignore(self, *_: Any) -> None:
        pass

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = _ignore


def peak_bytes(run: Run, has_fused_attention: bool) -> int:
    flags = dict(run.options)
    if has_fused_attention:
        # The CPU has a fused kernel too, but only without dropout, which costs a GPU's fused kernels no memory.
        flags["attention"] = "sdpa"
        flags["set"] = flags.get("set", {}) | dict.fromkeys(_ATTENTION_DROPOUTS & CONFIGS[run.model].keys(), 0.0)
    request = Request.read(config_folder(run.model), flags)
    resolved = resolve(request.source, request.job, request.recipe)
    with torch.device("meta"), no_init_weights():
        workload = Workload.build(resolved, find_device(run.card))
    real_batch = resolved.task.worst_batch(workload.job, workload.base_model.config, flags["batch"])

    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(workload.model)
        workload = workload.loaded(torch.device("cpu"), move=lambda _: None)
        recipe = dataclasses.replace(workload.recipe, grad_accum=min(workload.recipe.grad_accum, _MICRO_STEPS))
        step = TrainingStep(workload.model, workload.job, recipe, torch.device("cpu"))
        step.scaler = torch.amp.GradScaler("cpu", enabled=False)  # It reads a value, which a fake tensor lacks.
        batch = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in real_batch.items()}
        tracker = _TotalsOnly()
        tracker.track_external(workload.model, step.optimizer, *batch.values())
        with tracker:
            for _ in range(_STEPS):
                step([batch] * recipe.grad_accum)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def _make_fake(model: torch.nn.Module) -> None:
    """`to_empty` would untie shared weights."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor not in fakes:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                fakes[tensor] = torch.nn.Parameter(fake, tensor.requires_grad) if is_weight else fake
            setattr(module, name, fakes[tensor])
