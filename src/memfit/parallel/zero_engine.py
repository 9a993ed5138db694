"""DeepSpeed's own engine round a job's model, on a real device or the simulated one, and its removal afterwards."""

import importlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from memfit.core.job import Job
from memfit.core.patches import answering, replace, replacing, require, wrapping
from memfit.models.config import WEIGHT_DTYPES
from memfit.models.quantization import Move
from memfit.parallel.strategy import Wrapper
from memfit.simulator import deepspeed as simulated_deepspeed
from memfit.simulator import host_ops, state, storage
from memfit.simulator.device import unrecorded
from memfit.simulator.values import filled

_jobs: list[ExitStack] = []


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """An `Engine` lives in this. DeepSpeed expects one job in a process, and a worker runs many."""
    is_cpu = device.type != "cuda"
    variables = {"LOCAL_RANK": str(device.index or 0), "DS_ACCELERATOR": "cpu" if is_cpu else "cuda"}
    with mock.patch.dict(os.environ, variables), ExitStack() as job:
        if state.is_simulated(device):
            simulated_deepspeed.install()
            job.enter_context(host_ops.offloading())  # Even without offload, it flattens on the host what is large.
        import deepspeed
        from deepspeed.runtime.zero import parameter_offload, stage_1_and_2
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        replace(deepspeed.DeepSpeedEngine, __del__=answering(None))  # It would wait for the GPU in some later job.
        job.callback(deepspeed.zero.partition_parameters.AllGatherCoalescedHandle.free_buffer)
        job.callback(unset_hf_deepspeed_config)
        job.enter_context(replacing(deepspeed.comm.comm, cdb=None))
        job.enter_context(replacing(deepspeed.utils.groups, _WORLD_GROUP=None))
        job.enter_context(replacing(parameter_offload, FWD_MODULE_STACK=[]))
        job.enter_context(replacing(torch.nn.functional, linear=torch.nn.functional.linear))  # zero.Init replaces it.
        if is_cpu:
            backend = importlib.import_module("deepspeed.comm.torch")  # As an attribute, that is PyTorch.
            job.enter_context(replacing(backend, build_shm_op=answering(None)))  # It needs a compiler.
            names = dict.fromkeys(("device_name", "current_device_name"), answering(str(device)))
            abilities = {"_communication_backend_name": "gloo", "is_fp16_supported": answering(True)}
            job.enter_context(replacing(deepspeed.get_accelerator(), **names, **abilities))
        if is_cpu and state.is_simulated(device):  # On a GPU, the CUDA shim takes all values as finite.
            job.enter_context(wrapping(stage_1_and_2.DeepSpeedZeroOptimizer, "_has_inf_or_nan", _finding_none))
        deepspeed.init_distributed()  # It takes the process group that is there.
        _jobs.append(job)
        job.callback(_jobs.pop)
        yield


def _finding_none(original: Any, *args: Any) -> torch.Tensor:
    flag = original(*args)
    storage.storage_of(flag).content = filled(False, lambda: None)
    return flag


class Engine(Wrapper):
    """The model goes to the device as Trainer's does. `start` then takes the optimizer."""

    def __init__(self, model: Any, job: Job, config: dict[str, Any], device: torch.device, move: Move | None) -> None:
        from transformers.integrations.deepspeed import HfDeepSpeedConfig

        self.config, self._model, self._move = config, model, move
        self._dtype = WEIGHT_DTYPES.get(job.precision.removeprefix("amp-"), torch.float32)
        self._announced = HfDeepSpeedConfig(config)  # While it lives, models and `generate` know that they are sharded.
        self.is_sharded = config["zero_optimization"]["stage"] == 3
        self.communicators = 1 if self.is_sharded else 2  # The engine's own copy of the group, which ZeRO-3 never uses.
        if self.is_sharded:
            self._partition()
        elif move and not job.quantize:  # A real engine casts the model on the host, and then moves it.
            self._cast(model.parameters())
            move(model)
        if move:
            simulation = state.current()
            simulation.assume(_config_assumption(config["zero_optimization"]))
            if simulation.device.backend == "cpu" and not self.is_sharded:  # There, each rank can be measured too.
                simulation.differing_ranks[torch.distributed.get_world_size() - 1] = "its partition differs"

    def start(self, optimizer: torch.optim.Optimizer) -> Any:
        import deepspeed

        config = self.config | {"zero_allow_untested_optimizer": True}  # As Accelerate sets it.
        engine = deepspeed.initialize(model=self._model, optimizer=optimizer, config=config)[0]
        _jobs[-1].callback(engine.destroy)
        return engine

    def _partition(self) -> None:
        """What `zero.Init` does as each module is built: it goes to the device, and all but a share is dropped.

        The model is built first so that savers can examine it. A real rank then holds only its own rows.
        """
        import deepspeed

        init = deepspeed.zero.Init(module=torch.nn.Module(), config_dict_or_path=self.config)
        require(init, "_post_init_method")
        # peft makes its adapters afterwards, in fp32, and the engine shards them as they are.
        adapters = {module for name, module in self._model.named_modules() if ".lora_" in name}
        for module in (module for module in _children_first(self._model) if module not in adapters):
            if self._move:
                whole = [weight for weight in module.parameters(recurse=False) if not hasattr(weight, "ds_id")]
                self._cast(whole)
                self._move(torch.nn.ParameterList(whole))
            init._post_init_method(module)
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(init.local_device))
        if self._move:
            self._move(self._model)

    def _cast(self, weights: Any) -> None:
        with unrecorded():
            for weight in weights:
                weight.data = weight.data.to(self._dtype) if weight.is_floating_point() else weight.data


def _children_first(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _config_assumption(zero: dict[str, Any]) -> str:
    sizes = "reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"
    settings = [f"{name} {zero[name]:,}" for name in (*sizes, "stage3_max_live_parameters") if name in zero]
    return (
        f"DeepSpeed has the config of transformers' docs, with {', '.join(settings)} and overlap_comm "
        f"{str(zero['overlap_comm']).lower()}. For another config, simulate your own script."
    )
