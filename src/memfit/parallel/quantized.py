"""QLoRA under FSDP2, which shards the packed weights and their scales as it does any frozen weight.

A block is quantized just before it is sharded, so no device ever holds more than one whole. Both are stored as if
they were the 16-bit floats that FSDP gathers, which it then has no reason to cast, as `bnb_4bit_quant_storage` does.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.models.config import loading_precision
from memfit.models.lora import add_adapters, trained_head
from memfit.models.quantization import common_assumptions, swap_in_layers
from memfit.parallel.cuts import span_of
from memfit.simulator.fsdp import PACKED_SCALES
from memfit.simulator.internals import local

_WEIGHTS_PER_ELEMENT = 4


def adapt(model: Any, job: Job, lora: Any) -> Any:
    """Give it 4-bit layers and adapters, on the host. The layers keep their 16-bit weights until `quantize`."""
    import peft
    from bitsandbytes.nn.modules import Params4bit

    weights = dict(model.named_parameters(remove_duplicate=False))
    quantizer = swap_in_layers(model, job, trained_head(lora))
    for name, layer in _waiting_layers(model):
        weight = weights[f"{name}.weight"]
        if weight.numel() % _WEIGHTS_PER_ELEMENT:
            raise InputError(
                f"--parallel fsdp packs 4-bit weights in fours, and {name} has {weight.numel():,}. Use --parallel ddp."
            )
        # Marked as quantized, or moving it anywhere would quantize it.
        layer.weight = Params4bit(weight.data, **vars(layer.weight) | {"bnb_quantized": True})
        layer.bias = weights.get(f"{name}.bias")
    quantizer.postprocess_model(model)
    if not job.no_upcast:
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return add_adapters(model.train(), lora)


@torch.no_grad()
def quantize(unit: torch.nn.Module, group: Any, device: torch.device) -> None:
    """On the host each rank has only its own rows, and a scale may span two ranks', so they first put them together."""
    from bitsandbytes.functional import quantize_4bit
    from transformers.pytorch_utils import Conv1D

    for _, layer in _waiting_layers(unit):
        weight = layer.weight
        whole, own = torch.zeros_like(weight.data, device=device), span_of(group.rank(), group.size(), len(weight))
        whole[own] = weight.data[own]
        dist.all_reduce(whole, group=group)
        if issubclass(layer.source_cls, Conv1D):
            whole = whole.T.contiguous()
        options = {"blocksize": weight.blocksize, "quant_type": weight.quant_type, "quant_storage": whole.dtype}
        packed, packing = quantize_4bit(whole, **options)
        del weight, whole
        layer.weight = torch.nn.Parameter(packed, requires_grad=False)
        scales = packing.absmax.view(packed.dtype).view(-1, 2)  # A row for each, so that no shard cuts one in two.
        layer.register_parameter(PACKED_SCALES, torch.nn.Parameter(scales, requires_grad=False))
        layer.quant_state = _Packing(layer, packing)
        layer.support_avx512bf16_for_cpu = False  # To evaluate, it would rewrite the gathered weight and its scales.


def assumptions(model: Any, job: Job, checkpointing: bool, lora: Any) -> Iterator[str]:
    yield (
        f"Each block of a {loading_precision(job)} checkpoint is quantized and then sharded, with its scales, as "
        "`memfit train` does it. from_pretrained would put the whole quantized model on every GPU first."
    )
    yield from common_assumptions(model, job, checkpointing, lora)


def unquantized_bytes(model: Any) -> int:
    """How much more the 4-bit weights took as they were loaded."""
    return sum(
        each.quant_state.shape.numel() * each.weight.itemsize - each.weight.nbytes - getattr(each, PACKED_SCALES).nbytes
        for each in model.modules()
        if hasattr(each, PACKED_SCALES)
    )


def _waiting_layers(model: torch.nn.Module) -> list[tuple[str, Any]]:
    from bitsandbytes.nn.modules import Linear4bit

    return [
        (name, each) for name, each in model.named_modules() if isinstance(each, Linear4bit) and not each.quant_state
    ]


class _Packing:
    """bitsandbytes' `QuantState`, whose scales are wherever FSDP has them now."""

    def __init__(self, layer: torch.nn.Module, packing: Any) -> None:
        vars(self).update({name: value for name, value in vars(packing).items() if name != "absmax"})
        self._layer = weakref.ref(layer)

    @property
    def absmax(self) -> torch.Tensor:
        return local(getattr(self._layer(), PACKED_SCALES)).view(torch.float32).view(-1)
