"""diffusers' `from_pretrained`, of a model or a pipeline, runs as it is on a checkpoint with no values."""

import inspect
from typing import Any

from memfit.core.errors import SimulationError
from memfit.core.patches import answering
from memfit.scripts.libraries import Script
from memfit.scripts.libraries.transformers import check_quantization
from memfit.scripts.libraries.unsupported import unsupported_parallelism
from memfit.simulator.imports import patch

_MODELS = "diffusers.models.modeling_utils"


def install(script: Script) -> None:
    patch(f"{_MODELS}:_fetch_index_file", f"{_MODELS}:_fetch_index_file_legacy")(answering(None))
    patch(f"{_MODELS}:_get_model_file")(answering("no weights"))
    patch(f"{_MODELS}:load_state_dict")(lambda *_, **__: {})

    @patch(f"{_MODELS}:ModelMixin._load_pretrained_model")
    def load_no_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        checkpoint = {  # Buffers keep what their constructor computed.
            name: script.simulation.host.unmaterialised_like(tensor) if tensor.is_meta else tensor
            for name, tensor in call.arguments["model"].state_dict().items()
        }
        call.arguments.update(state_dict=checkpoint, loaded_keys=list(checkpoint))
        return original(*call.args, **call.kwargs)

    @patch(f"{_MODELS}:ModelMixin.from_pretrained")
    def load_model(original: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("parallel_config") is not None:
            raise SimulationError(unsupported_parallelism("tensor parallelism"))
        return original(*args, **kwargs)

    @patch("diffusers.pipelines.pipeline_utils:DiffusionPipeline.from_pretrained")
    def load_pipeline(original: Any, *args: Any, **kwargs: Any) -> Any:
        """It would look for the variant's files. They change no size: the dtype that is asked for does."""
        return original(*args, **kwargs | {"variant": None})

    @patch("diffusers.quantizers.auto:DiffusersAutoQuantizer.from_config")
    def choose_quantizer(original: Any, cls: type, quantization_config: Any, **kwargs: Any) -> Any:
        check_quantization(quantization_config)
        return original(cls, quantization_config, **kwargs | {"pre_quantized": False})
