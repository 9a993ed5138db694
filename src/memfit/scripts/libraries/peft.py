"""peft loads an adapter of the right shapes in place of the saved one."""

from typing import Any

import torch

from memfit.core.patches import around, replacing
from memfit.scripts.imports import when_imported
from memfit.simulator.state import Simulation


def install(simulation: Simulation) -> None:
    @when_imported("peft.peft_model")
    def load_no_weights(module: Any) -> None:
        @around(module.PeftModel, "load_adapter")
        def load(original: Any, model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
            def read(_: Any, device: Any = None, **__: Any) -> dict[str, torch.Tensor]:
                saved = module.get_peft_model_state_dict(model, adapter_name=adapter_name, save_embedding_layers=False)
                return {name: simulation.host.unmaterialised_like(tensor).to(device) for name, tensor in saved.items()}

            with replacing(module, load_peft_weights=read):
                return original(model, model_id, adapter_name, *args, **kwargs)
