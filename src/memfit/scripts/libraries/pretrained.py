"""transformers' `from_pretrained` runs as it is, on a checkpoint of hollow tensors."""

import dataclasses
from contextlib import suppress
from typing import Any

import torch

from memfit.core.errors import SimulationError
from memfit.core.patches import answering, around
from memfit.scripts.imports import when_imported
from memfit.scripts.libraries import internals
from memfit.simulator.state import Simulation

_HAS_OWN_HEAD = "_checkpoint_has_own_head"


class _HollowSlice:
    """A checkpoint's tensor, which like a real one is on the host only from when it is read."""

    def __init__(self, simulation: Simulation, shape: torch.Size, dtype: torch.dtype) -> None:
        self._simulation, self.shape, self.dtype = simulation, shape, dtype

    def __getitem__(self, _: Any) -> torch.Tensor:
        return self._simulation.host.unmaterialised_like(torch.empty(self.shape, dtype=self.dtype, device="meta"))


def install(simulation: Simulation) -> None:
    @when_imported("transformers.modeling_utils")
    def adapt(module: Any) -> None:
        _load_no_weights(module, simulation)
        _choose_without_checkpoint(module, simulation)
        keep_on_the_card(module, internals.CHOOSE_DEVICE_MAP, simulation)

    @when_imported("transformers.configuration_utils")
    def note_untied_heads(module: Any) -> None:
        """The configs of Flan-T5 and mT5 tie the head whatever their file says, and only the checkpoint unties it."""

        @around(module.PreTrainedConfig, "from_dict")
        def read(original: Any, cls: type, config_dict: dict[str, Any], **kwargs: Any) -> Any:
            is_untied = config_dict.get("tie_word_embeddings") is False
            result = original(cls, config_dict, **kwargs)
            config = result[0] if isinstance(result, tuple) else result
            if is_untied and getattr(config, "tie_word_embeddings", False):
                setattr(config, _HAS_OWN_HEAD, True)
            return result


def _load_no_weights(module: Any, simulation: Simulation) -> None:
    around(module, internals.FIND_CHECKPOINT_FILES)(answering(([], None)))

    @around(module.PreTrainedModel, internals.LOAD_WEIGHTS)
    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        owner = args[:1] if args and isinstance(args[0], type) else ()  # It was a class method in transformers 5.0.
        given = dict(zip(("model", "state_dict", "checkpoint_files", "load_config"), args[len(owner) :], strict=False))
        given |= kwargs
        if given["state_dict"] is not None:
            return original(*args, **kwargs)
        model, settings = given["model"], given["load_config"]
        checkpoint = _checkpoint(model, settings.dtype, simulation)
        if internals.has_loaded_adapters(model):  # The base is loaded already.
            names = tuple(f".{name}." for name in model.peft_config)
            checkpoint = {key: value for key, value in checkpoint.items() if any(name in key for name in names)}
        given |= {"state_dict": checkpoint, "load_config": dataclasses.replace(settings, weight_mapping=[])}
        loaded = original(*owner, **given)
        if any(getattr(each, "operations", None) for each in settings.weight_mapping or ()):
            _fuse_experts(model, simulation)
        internals.forget_conversions(model)
        return loaded


def _checkpoint(model: Any, dtype: torch.dtype | None, simulation: Simulation) -> dict[str, Any]:
    if getattr(model.config, _HAS_OWN_HEAD, False) or getattr(model.config, "scale_decoder_outputs", None) is False:
        model.all_tied_weights_keys.pop("lm_head.weight", None)
    return {
        name: _HollowSlice(simulation, tensor.shape, _stored_dtype(tensor, dtype))
        for name, tensor in model.state_dict().items()
        if name not in model.all_tied_weights_keys and isinstance(tensor, torch.Tensor)
    }


def _stored_dtype(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype


def _fuse_experts(model: Any, simulation: Simulation) -> None:
    """A real load stacks each layer's experts on the card, and so briefly holds them twice."""
    fused = [each for name, each in model.named_parameters() if each.is_cuda and each.dim() == 3 and "expert" in name]
    if fused:
        simulation.assume("Experts load already fused. The second copy that fusing holds is counted once, at the end.")
        torch.empty_like(max(fused, key=lambda weight: weight.nbytes))


def _choose_without_checkpoint(module: Any, simulation: Simulation) -> None:
    @around(module, internals.CHOOSE_DTYPE)
    def choose_dtype(original: Any, dtype: Any, files: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if dtype == "auto" and getattr(config, "dtype", None) is None:
            simulation.assume(f"The {config.model_type} config names no dtype, so its checkpoint is taken as fp32.")
            dtype = torch.float32
        return original(dtype, files, config, *args, **kwargs)

    @around(module, "get_hf_quantizer")
    def choose_quantizer(original: Any, config: Any, quantization: Any, *args: Any, **kwargs: Any) -> Any:
        require_sized_quantization(getattr(config, "quantization_config", None) or quantization or {})
        quantizer, *rest = original(config, quantization, *args, **kwargs)
        if quantizer is not None:
            quantizer.pre_quantized = False  # Hollow weights are quantized as they load, to the same sizes.
        return quantizer, *rest


def require_sized_quantization(stated: Any) -> None:
    method = stated.get("quant_method") if isinstance(stated, dict) else stated.quant_method
    if method not in (None, "bitsandbytes"):
        name = getattr(method, "value", method)
        raise SimulationError(f"memfit cannot size the kernels of {name} quantization, only bitsandbytes'.")


def keep_on_the_card(module: Any, chooser: str, simulation: Simulation) -> None:
    """Or a model that is too large would seem to fit, with the rest of it in this machine's RAM and on its disk."""

    @around(module, chooser)
    def place(original: Any, model: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(device_map, str):
            if device_map and "disk" in device_map.values():
                raise SimulationError("memfit cannot simulate a device_map that offloads weights to the disk.")
            return original(model, device_map, *args, **kwargs)
        with suppress(ValueError):  # That is how a quantizer refuses to leave the card.
            places = original(model, device_map, *args, **kwargs)
            if {"cpu", "disk"}.isdisjoint(places.values()):
                return places
        simulation.assume(
            f'device_map="{device_map}" would leave part of the model off the card, where it cannot be trained. '
            "All of it is put on the card."
        )
        return {"": 0}
