"""DeepSpeed's own engine round a job's model, on a real device or the simulated one, and its removal afterwards."""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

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
    os.environ["DS_ACCELERATOR"] = "cpu" if is_cpu else "cuda"  # It is read once, and a process has one kind of device.
    with ExitStack() as job:
        if "LOCAL_RANK" not in os.environ:
            job.callback(os.environ.pop, "LOCAL_RANK")
        os.environ["LOCAL_RANK"] = str(device.index or 0)
        if state.is_simulated(device):
            simulated_deepspeed.install()
            job.enter_context(host_ops.offloading())  # Even without offload, it flattens on the host what is large.
        import deepspeed
        from deepspeed.runtime.zero import parameter_offload, partition_parameters
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        replace(deepspeed.DeepSpeedEngine, __del__=answering(None))  # It would wait for the GPU in some later job.
        job.callback(partition_parameters.AllGatherCoalescedHandle.free_buffer)
        job.callback(unset_hf_deepspeed_config)
        job.enter_context(replacing(deepspeed.comm.comm, cdb=None))
        job.enter_context(replacing(deepspeed.utils.groups, _WORLD_GROUP=None))
        job.enter_context(replacing(parameter_offload, FWD_MODULE_STACK=[]))
        job.enter_context(replacing(torch.nn.functional, linear=torch.nn.functional.linear))  # zero.Init replaces it.
        for patch in _on_cpu(device) if is_cpu else ():
            job.enter_context(patch)
        deepspeed.init_distributed()  # It takes the process group that is there.
        _jobs.append(job)
        job.callback(_jobs.pop)
        yield


def _on_cpu(device: torch.device) -> Iterator[AbstractContextManager[None]]:
    """DeepSpeed's accelerator for the CPU, over gloo and with nothing to compile."""
    from deepspeed import get_accelerator
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    backend = importlib.import_module("deepspeed.comm.torch")  # As an attribute of its package, that is PyTorch.
    yield replacing(backend, build_shm_op=answering(None))
    yield replacing(get_accelerator(), _communication_backend_name="gloo", is_fp16_supported=answering(True))
    if state.is_simulated(device):  # On a GPU, the CUDA shim does the like of these.
        name = answering(str(device))
        yield replacing(get_accelerator(), device_name=name, current_device_name=name)
        yield wrapping(DeepSpeedZeroOptimizer, "_has_inf_or_nan", _finding_none)
        yield replacing(torch.nn.Parameter, __repr__=answering("Parameter"))  # ZeRO-3 formats them for its log.
    else:
        yield wrapping(backend.TorchBackend, "all_gather_into_tensor", _gathering_now)


def _gathering_now(original: Any, *args: Any, **kwargs: Any) -> Any:
    """gloo gathers in a copy. In its own threads that would add to the peak by a different amount in each run."""
    if (work := original(*args, **kwargs)) is not None:
        work.wait()
    return work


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
            if simulation.device.backend == "cpu" and self.is_sharded:
                simulation.assume("Each gather ends before the work goes on, as `memfit measure` runs it on the CPU.")
            elif simulation.device.backend == "cpu":  # There, each rank can be measured too.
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
