"""Frozen 4-bit and 8-bit weights, through transformers' own quantizer and bitsandbytes' own layers.

A model is put on the device with the allocations that `from_pretrained` and peft make, in their order. The order
matters: the quantized weights are cut from one warm-up block, between 16-bit ones that come and go, and the holes they
leave are part of what the job reserves. Paths are under transformers/, 5.27.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.initialization import no_init_weights

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.job import Job, Quantization
from memfit.core.patches import is_at_least
from memfit.core.units import GIB
from memfit.models.config import compute_dtype, loading_precision
from memfit.models.lora import add_adapters, trained_head
from memfit.simulator.device import unrecorded
from memfit.simulator.state import current, is_simulated

Move = Callable[[torch.nn.Module], object]

_WARM_UP_HEADROOM_BYTES = 1.2 * GIB  # modeling_utils.py, `caching_allocator_warmup`.


def parameter_count(weight: torch.Tensor) -> int:
    """A 4-bit weight packs two parameters into each element."""
    quant_state = getattr(weight, "quant_state", None)
    return weight.numel() if quant_state is None else quant_state.shape.numel()


def quantization_of(model: torch.nn.Module) -> Quantization | None:
    """By its layers, since a model that was quantized in place has no such config."""
    kinds = {type(module).__name__ for module in model.modules()}
    return "nf4" if "Linear4bit" in kinds else "int8" if "Linear8bitLt" in kinds else None


def _is_fused_experts(name: str, weight: torch.Tensor) -> bool:
    """All of a layer's experts in one parameter. It is no `Linear`, so transformers does not quantize it."""
    return weight.dim() == 3 and "expert" in name


def quantization_assumptions(model: torch.nn.Module, job: Job, checkpointing: bool, lora: Any) -> Iterator[str]:
    how = f"without double quantization. The 4-bit layers compute in {job.precision.removeprefix('amp-')}."
    yield (
        f"from_pretrained loads a {loading_precision(job)} checkpoint straight onto the device and quantizes it there, "
        + ("to 8 bits, with the default threshold for outliers." if job.quantize == "int8" else how)
    )
    yield from common_assumptions(model, job, checkpointing, lora)


def common_assumptions(model: torch.nn.Module, job: Job, checkpointing: bool, lora: Any) -> Iterator[str]:
    if not job.no_upcast:
        yield (
            "prepare_model_for_kbit_training casts the other weights to fp32; --no-upcast leaves that out."
            + ("" if checkpointing else " It is told not to checkpoint; for its default, add --checkpointing.")
        )
    if head := trained_head(lora):
        yield f"The head is trained, so llm_int8_skip_modules keeps it from being quantized: {', '.join(head)}."
    if any(_is_fused_experts(name, weight) for name, weight in model.named_parameters()):
        yield (
            "transformers does not quantize fused experts, so they stay in "
            f"{loading_precision(job) if job.no_upcast else 'fp32'}. Loading stacks each from one tensor per expert."
        )


def load_quantized(base_model: Any, job: Job, lora: Any, card: Device, device: torch.device, move: Move) -> Any:
    """The model's present weights serve as the checkpoint. Returns it with its adapters."""
    import peft

    _from_pretrained(base_model, job, trained_head(lora), card, device, move)
    if not job.no_upcast:
        peft.prepare_model_for_kbit_training(base_model, use_gradient_checkpointing=False)
        # From 0.20 peft then empties the cache, but only of the devices that it knows.
        if is_simulated(device) and is_at_least("peft", 0, 20):
            current().recorder.empty_cache()
    model = _add_simulated_adapters(base_model, job, lora) if is_simulated(device) else add_adapters(base_model, lora)
    move(model)
    return model


def _add_simulated_adapters(base_model: Any, job: Job, lora: Any) -> Any:
    """peft would make the adapters on the host, which takes gigabytes. Only their two casts touch the device.

    peft/tuners/tuners_utils.py, 0.22: each is moved in its 4-bit layer's compute dtype, and then all are widened.
    """
    with unrecorded(), no_init_weights():
        model = add_adapters(base_model, lora)
    adapters = [weight for name, weight in model.named_parameters() if ".lora_" in name]
    for dtype in (compute_dtype(job.precision), torch.float32) if job.quantize == "nf4" else ():
        for weight in adapters:
            weight.data = weight.data.to(dtype)
    return model


def _from_pretrained(model: Any, job: Job, head: list[str], card: Device, device: torch.device, move: Move) -> None:
    """core_model_loading.py, `convert_and_load_state_dict_in_model`. When it quantizes, it uses no threads."""
    checkpoint = _checkpoint(model)
    quantizer = swap_in_layers(model, job, head)
    quantized = {name for name in checkpoint if quantizer.param_needs_quantization(model, name)}
    if card.backend != "cpu":
        weight_bytes = 1 if job.quantize == "int8" else 1 / 2
        size_bytes = sum(t.numel() * weight_bytes if name in quantized else t.nbytes for name, t in checkpoint.items())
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


def swap_in_layers(model: Any, job: Job, head: list[str]) -> Any:
    """Replace the layers that `from_pretrained` would with empty quantized ones. Returns transformers' quantizer."""
    from transformers import BitsAndBytesConfig
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
    from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

    if head and job.no_upcast and job.precision == "amp-fp16":
        raise InputError(
            "--no-upcast leaves the trained head in fp16, and the gradient scaler of amp-fp16 refuses fp16 gradients. "
            "Leave --no-upcast out, or use --precision amp-bf16."
        )
    is_int8 = job.quantize == "int8"
    config = BitsAndBytesConfig(
        load_in_8bit=is_int8,
        load_in_4bit=not is_int8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=compute_dtype(job.precision),
        # By itself transformers would quantize a head that has a bias, which then could not be trained.
        llm_int8_skip_modules=[*get_keys_to_not_convert(model), *head],
    )
    quantizer = (Bnb8BitHfQuantizer if is_int8 else Bnb4BitHfQuantizer)(config, pre_quantized=False)
    quantizer.preprocess_model(model, device_map=None)
    if quantization_of(model) is None:
        raise InputError(
            f"transformers quantizes only plain Linear and Conv1D layers, and {type(model).__name__} has none "
            "besides its head. Leave --quantize out."
        )
    return quantizer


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
    if not _is_fused_experts(name, weight):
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
