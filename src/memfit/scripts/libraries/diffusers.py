"""diffusers' `from_pretrained`, of a model or a pipeline, runs as it is on a checkpoint with no values."""

import inspect
from typing import Any

from memfit.core.errors import SimulationError
from memfit.core.patches import answering, around
from memfit.scripts.imports import when_imported
from memfit.scripts.libraries import internals
from memfit.scripts.libraries.pretrained import keep_on_the_card, require_sized_quantization
from memfit.scripts.ranks import TENSOR_PARALLEL, refuse_spreading
from memfit.simulator.state import Simulation


def install(simulation: Simulation) -> None:
    @when_imported("diffusers.models.modeling_utils")
    def adapt_models(module: Any) -> None:
        _load_no_weights(module, simulation)

        @around(module.ModelMixin, "from_pretrained")
        def check(original: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("parallel_config") is not None:
                raise SimulationError(TENSOR_PARALLEL)
            refuse_spreading(kwargs.get("device_map"))
            return original(*args, **kwargs)

    @when_imported("diffusers.models.model_loading_utils")
    def adapt_placing(module: Any) -> None:
        keep_on_the_card(module, internals.DIFFUSERS_CHOOSE_DEVICE_MAP, simulation)

    @when_imported("diffusers.quantizers.auto")
    def adapt_quantizers(module: Any) -> None:
        @around(module.DiffusersAutoQuantizer, "from_config")
        def choose(original: Any, cls: type, quantization_config: Any, **kwargs: Any) -> Any:
            require_sized_quantization(quantization_config)
            return original(cls, quantization_config, **kwargs | {"pre_quantized": False})

    @when_imported("diffusers.pipelines.pipeline_utils")
    def adapt_pipelines(module: Any) -> None:
        @around(module.DiffusionPipeline, "from_pretrained")
        def load(original: Any, *args: Any, **kwargs: Any) -> Any:
            """It would look for the variant's files. They change no size: the dtype that is asked for does."""
            refuse_spreading(kwargs.get("device_map"))
            return original(*args, **kwargs | {"variant": None})


def _load_no_weights(module: Any, simulation: Simulation) -> None:
    around(module, *internals.DIFFUSERS_FIND_INDEX)(answering(None))
    around(module, internals.DIFFUSERS_FIND_FILE)(answering("no weights"))
    around(module, "load_state_dict")(lambda *_, **__: {})

    @around(module.ModelMixin, internals.LOAD_WEIGHTS)
    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        checkpoint = {  # Buffers keep what their constructor computed.
            name: simulation.host.unmaterialised_like(tensor) if tensor.is_meta else tensor
            for name, tensor in call.arguments["model"].state_dict().items()
        }
        call.arguments.update(state_dict=checkpoint, loaded_keys=list(checkpoint))
        return original(*call.args, **call.kwargs)
