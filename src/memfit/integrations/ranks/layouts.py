"""Ways of using several cards that memfit cannot follow. Each is refused by name."""

from typing import Any

import torch

from memfit.core.errors import SimulationError
from memfit.integrations.imports import when_imported
from memfit.integrations.ranks import internals
from memfit.simulator.face.patching import around, is_at_least, refusing, replace

FSDP1 = (
    "memfit cannot simulate FSDP1 (FullyShardedDataParallel). Use FSDP2: `fully_shard`, or version 2 in the FSDP "
    "config of Accelerate or Trainer (--fsdp_version 2)."
)
_INSTEAD = "It follows DDP, and FSDP2 with or without copies."
TENSOR_PARALLEL = f"memfit cannot simulate tensor parallelism. {_INSTEAD}"
_ZERO = "memfit cannot simulate ZeroRedundancyOptimizer, whose ranks hold unequal shares. Use FSDP2, or its plain one."


def install() -> None:
    _refuse_one_process_on_several_cards()
    _refuse("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", FSDP1)
    _refuse("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer", _ZERO)
    _refuse(*internals.PIPELINE_STAGE, f"memfit cannot simulate a script's pipeline parallelism. {_INSTEAD}")

    @when_imported("torch.distributed.tensor.parallel.api")
    def refuse_tensor_parallelism(module: Any) -> None:
        replace(module, parallelize_module=refusing(TENSOR_PARALLEL))

    @when_imported("torch.distributed.rpc")
    def refuse_calls(module: Any) -> None:
        if module.is_available():
            replace(module, init_rpc=refusing(f"memfit cannot simulate torch.distributed.rpc. {_INSTEAD}"))

    @when_imported("accelerate.parallelism_config", since=(1, 10))
    def check_accelerate(module: Any) -> None:
        @around(module.ParallelismConfig, "__post_init__")
        def check(original: Any, config: Any) -> None:
            original(config)
            for field, kind in (("tp_size", "tensor"), ("cp_size", "context"), ("sp_size", "sequence")):
                is_known = field != "sp_size" or is_at_least("accelerate", 1, 12)
                if is_known and (getattr(config, field) or 1) > 1:
                    raise SimulationError(f"memfit cannot simulate {kind} parallelism ({field}). {_INSTEAD}")

    @when_imported("transformers.modeling_utils")
    def check_transformers(module: Any) -> None:
        @around(module.PreTrainedModel, "from_pretrained")
        def load(original: Any, *args: Any, **kwargs: Any) -> Any:
            if name := next(filter(kwargs.get, ("tp_plan", "tp_size", "distributed_config")), None):
                raise SimulationError(
                    f"memfit cannot simulate from_pretrained({name}=...), which splits a model as it loads. {_INSTEAD}"
                )
            refuse_spreading(kwargs.get("device_map"))
            return original(*args, **kwargs)


def _refuse(module_name: str, class_name: str, reason: str) -> None:
    @when_imported(module_name)
    def refuse(module: Any) -> None:
        around(getattr(module, class_name), "__init__")(refusing(reason))


def refuse_spreading(device_map: Any) -> None:
    spreads = isinstance(device_map, str) and device_map.startswith(("auto", "bal", "seq"))
    if spreads and (cards := torch.cuda.device_count()) > 1:
        raise SimulationError(
            f'device_map="{device_map}" spreads the model over {cards} cards in one process, which memfit cannot '
            'simulate. Shard it with FSDP2, or keep it on its process\'s own card with device_map={"": local_rank}.'
        )


def _refuse_one_process_on_several_cards() -> None:
    @around(torch.nn.DataParallel, "__init__")
    def make(original: Any, wrapper: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
        if (cards := torch.cuda.device_count() if device_ids is None else len(device_ids)) > 1:
            raise SimulationError(
                f"memfit cannot simulate DataParallel over {cards} cards, which Trainer picks by itself when one "
                f"process sees several. Start one for each card, with `torchrun --nproc-per-node {cards}` and DDP, "
                "or show it one card."
            )
        original(wrapper, module, device_ids, *args, **kwargs)
