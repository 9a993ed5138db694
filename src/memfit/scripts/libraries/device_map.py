"""`device_map` in transformers and diffusers. They choose the map, and Accelerate's hooks follow it, as they are."""

import functools
from contextlib import suppress
from typing import Any

import torch

from memfit.core.forecast import Finding
from memfit.core.units import GIB
from memfit.scripts.libraries import Script
from memfit.simulator.imports import patch
from memfit.simulator.state import Simulation

_OFF_THE_GPU = {"cpu", "disk"}
_AMPLE_BYTES = 2**20 * GIB
_UNTRAINABLE = (
    "Accelerate fetches those weights for each forward pass, and no optimizer updates them. Training usually fails "
    "with an error about the meta device or offloaded modules"
)


def install(script: Script) -> None:
    choose = functools.partial(_choose, script.simulation)
    patch("transformers.modeling_utils:_get_device_map")(choose)
    patch("diffusers.models.model_loading_utils:_determine_device_map")(choose)

    @patch("accelerate.big_modeling:dispatch_model")
    def dispatch(original: Any, model: Any, device_map: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        names = [name for name, place in device_map.items() if place in _OFF_THE_GPU]
        if 0 < len(names) < len(device_map):
            others = f" and {len(names) - 1} more modules" if names[1:] else ""
            text = f"The device_map leaves {names[0]}{others} off the GPU. {_UNTRAINABLE}. To train, keep all on GPUs."
            script.simulation.find(Finding("device-map-offloads", text, "no-verdict"))
        return original(model, device_map, *args, **kwargs)


def _choose(simulation: Simulation, original: Any, model: Any, device_map: Any, max_memory: Any, *args: Any) -> Any:
    """Offload that the script asks for is followed. A model that is simply too large is kept on the GPUs, to show what
    it needs: it would otherwise seem to fit, with the rest of it in this machine's RAM.
    """
    if max_memory or not isinstance(device_map, str):
        places = original(model, device_map, max_memory, *args)
        if not places or "disk" not in places.values():
            return places
        simulation.assume("Weights that the device_map leaves on the disk are counted as host RAM.")
        return {name: "cpu" if place == "disk" else place for name, place in places.items()}
    outcome = "bitsandbytes refuses to load it so"
    with suppress(ValueError):
        places = original(model, device_map, max_memory, *args)
        if _OFF_THE_GPU.isdisjoint(places.values()):
            return places
        outcome = _UNTRAINABLE
    count = torch.cuda.device_count()
    spill = f'device_map="{device_map}" would leave part of the model off the GPU{"s" * (count > 1)}'
    simulation.assume(f"{spill}. The figures are for all of it there.")
    remedy = "Use more or larger GPUs, or fewer bits. To simulate offloading, give from_pretrained a max_memory."
    simulation.find(Finding("device-map-spills", f"{spill}, for lack of room. {outcome}. {remedy}", "no-verdict"))
    return {"": 0} if count == 1 else original(model, "balanced", dict.fromkeys(range(count), _AMPLE_BYTES), *args)
