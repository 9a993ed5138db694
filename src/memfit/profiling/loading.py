"""Put a quantized model on a device with the allocations that `from_pretrained` and peft make, in their order.

The order matters: the 4-bit weights are cut from one warm-up block, between 16-bit ones that come and go, and
the holes they leave are part of what the job reserves. Paths are under transformers/, 5.27.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers.initialization import no_init_weights

from memfit.core.device import Device
from memfit.core.job import Job
from memfit.core.units import GIB
from memfit.models.lora import add_lora
from memfit.models.precision import compute_dtype
from memfit.models.quantization import is_fused_experts, quantization_state, swap_in_4bit_layers
from memfit.simulator.face.patching import is_at_least
from memfit.simulator.session import label, off_the_record
from memfit.simulator.state import DEVICE_TYPE, current

Move = Callable[[torch.nn.Module], object]

_WARM_UP_HEADROOM_BYTES = 1.2 * GIB  # modeling_utils.py, `caching_allocator_warmup`.


def load_quantized(base_model: Any, job: Job, card: Device, device: torch.device, move: Move) -> tuple[Any, Job]:
    """The model's present weights serve as the checkpoint. Returns what `add_lora` does."""
    import peft

    _from_pretrained(base_model, job, card, device, move)
    if not job.no_upcast:
        peft.prepare_model_for_kbit_training(base_model, use_gradient_checkpointing=False)
        # From 0.20 peft then empties the cache, but only of the devices that it knows.
        if device.type == DEVICE_TYPE and is_at_least("peft", 0, 20):
            current().recorder.empty_cache()
    model, job = (_add_simulated_lora if device.type == DEVICE_TYPE else add_lora)(base_model, job)
    move(model)
    for name, tensor in quantization_state(base_model):
        label(tensor, "weights", name)
    return model, job


def _add_simulated_lora(base_model: Any, job: Job) -> tuple[Any, Job]:
    """peft would make the adapters on the host, which takes gigabytes. Only their two casts touch the device.

    peft/tuners/tuners_utils.py, 0.22: each is moved in its layer's compute dtype, and then all are widened.
    """
    with off_the_record(), no_init_weights():
        model, job = add_lora(base_model, job)
    adapters = [weight for name, weight in model.named_parameters() if ".lora_" in name]
    for dtype in (compute_dtype(job.precision), torch.float32):
        for weight in adapters:
            weight.data = weight.data.to(dtype)
    return model, job


def _from_pretrained(model: Any, job: Job, card: Device, device: torch.device, move: Move) -> None:
    """core_model_loading.py, `convert_and_load_state_dict_in_model`. When it quantizes, it uses no threads."""
    checkpoint = _checkpoint(model)
    quantizer = swap_in_4bit_layers(model, job)
    quantized = {name for name in checkpoint if quantizer.param_needs_quantization(model, name)}
    if card.backend != "cpu":
        size_bytes = sum(t.numel() / 2 if name in quantized else t.nbytes for name, t in checkpoint.items())
        _warm_up(min(size_bytes, card.memory_bytes - _WARM_UP_HEADROOM_BYTES), device)
    for name in list(checkpoint):
        pieces = _expert_pieces(name, checkpoint[name], device)
        tensor = _moved(checkpoint.pop(name), move)
        if name in quantized:
            quantize = quantizer.get_quantize_ops().convert
            tensor = quantize({name: [tensor.detach()]}, full_layer_name=name, model=model)[name]
        _assign(model, name, tensor)
        del pieces, tensor
    move(model)  # Only the buffers that no checkpoint holds are left.
    quantizer.postprocess_model(model)
    model.train()


def _checkpoint(model: Any) -> dict[str, torch.Tensor]:
    """What would be saved, in the order in which it is read. A tied weight is there once, under its source's name."""
    from transformers.core_model_loading import dot_natural_key

    saved = model.state_dict(keep_vars=True)
    sources_last = sorted(saved, key=lambda name: name not in model.all_tied_weights_keys)
    names = {id(saved[name]): name for name in sources_last if torch.is_tensor(saved[name])}
    return {name: saved[name] for name in sorted(names.values(), key=dot_natural_key)}


def _warm_up(size_bytes: float, device: torch.device) -> None:
    """modeling_utils.py, `caching_allocator_warmup`: one block of the model's size, released at once to the cache."""
    torch.empty(max(int(size_bytes // 2), 0), dtype=torch.float16, device=device)


def _expert_pieces(name: str, weight: torch.Tensor, device: torch.device) -> list[torch.Tensor]:
    """conversion_mapping.py: checkpoints hold experts one by one, and they are stacked on the device."""
    if not is_fused_experts(name, weight):
        return []
    return [torch.empty(weight.shape[1:], dtype=weight.dtype, device=device) for _ in range(len(weight))]


def _moved(tensor: torch.Tensor, move: Move) -> torch.Tensor:
    """A parameter stays the same object, so whatever is tied to it follows."""
    holder: Any = torch.nn.Module()
    holder.tensor = tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Buffer(tensor)
    move(holder)
    return holder.tensor


def _assign(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    module_name, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_name), attribute, tensor)
