"""An installed DeepSpeed under the CUDA shim: it probes no compiler, and gets stand-ins for the C++ it would build.

Paths are in its repository, at 0.20.4. Where it is not installed, `deepspeed.py` serves its FusedAdam.
"""

import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memfit.core.errors import SimulationError
from memfit.core.patches import add, answering, replace
from memfit.simulator import deepspeed, host_ops, state, streams
from memfit.simulator.extensions.deepspeed import fused_adam
from memfit.simulator.extensions.packages import DEEPSPEED
from memfit.simulator.extensions.tables import FP32_BYTES, Table, Work, entry_point
from memfit.simulator.imports import patch, when_imported, while_importing

_LAMB_PARTIAL_SUMS = 512  # csrc/lamb/fused_lamb_cuda.cpp, `w_l2_i` and `u_l2_i`
_NVME = "DeepSpeed's NVMe offload and asynchronous writes. Offload to `cpu`, and save with its default writer"
_UNSIZED_OPS = {
    "async_io": _NVME,
    "gds": _NVME,
    "pin_memory": _NVME + ", with DS_PIN_MEMORY_BACKEND unset",
}


def install() -> None:
    deepspeed.install()
    while_importing("deepspeed", _choosing_cuda)

    @when_imported("deepspeed.ops.op_builder.builder")
    def compile_nothing(builder: Any) -> None:
        replace(builder.OpBuilder, load=_load, jit_load=_load, has_function=answering(False))
        # Before 0.20, its Triton kernels for inference keep a table in the user's home from the moment of import.
        add(sys.modules["deepspeed"], HAS_TRITON=False)

    @when_imported("deepspeed.ops.op_builder.all_ops")
    def probe_nothing(module: Any) -> None:
        for name, builder in module.ALL_OPS.items():
            replace(type(builder), is_compatible=answering(name in _OPS))

    @when_imported("deepspeed.accelerator.cuda_accelerator")
    def ask_no_driver(module: Any) -> None:
        replace(module.CUDA_Accelerator, _init_pynvml=answering(None), Event=_Event)
        replace(module.CUDA_Accelerator, available_memory=lambda *_, **__: torch.cuda.mem_get_info()[0])

    patch("deepspeed.runtime.activation_checkpointing.checkpointing:_set_cuda_rng_state")(answering(None))

    @patch("cpuinfo:get_cpu_info")
    def describe_cpu(original: Any) -> Any:
        """It starts a process and sleeps for a second, and DeepSpeed wants only to warn of some CPUs."""
        return {} if sys._getframe(2).f_globals["__name__"].startswith("deepspeed.") else original()

    @patch("deepspeed.comm.comm:mpi_discovery")
    def start_alone(*_: Any, **__: Any) -> None:
        state.current().assume("No launcher starts DeepSpeed, so it is taken to find one process, through mpi4py.")
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")

    @patch("accelerate.utils.other:is_deepspeed_available")
    def may_be_engine(original: Any) -> bool:
        """Unwrapping any model would import DeepSpeed, which takes seconds. Before that, nothing is an engine."""
        return "deepspeed.runtime.engine" in sys.modules and original()


class _Event(streams.Event):
    """ZeRO-3 lets the host run only a few gathers ahead of the GPU, and the host is taken to be that far ahead.

    If every event were over at once it would never wait, and no block that another stream has used would be reused.
    """

    _waits = 0
    _waits_before = -1

    def record(self, stream: Any = None) -> None:
        super().record(stream)
        self._waits_before = _Event._waits

    def query(self) -> bool:
        return self._waits_before < _Event._waits

    def synchronize(self) -> None:
        super().synchronize()
        _Event._waits += 1


@contextmanager
def _choosing_cuda() -> Iterator[None]:
    """It would take a Mac's GPU."""
    os.environ["DS_ACCELERATOR"] = "cuda"
    yield


def _load(builder: Any, verbose: bool = False) -> Any:
    if builder.name not in _OPS:
        what = _UNSIZED_OPS.get(builder.name, f"the kernels of DeepSpeed's {builder.name} op. Run without them")
        raise SimulationError(f"memfit cannot size {what}.")
    return types.SimpleNamespace(**_OPS[builder.name])


@entry_point(DEEPSPEED)
def _lion(*tensors: torch.Tensor) -> Table:
    """csrc/lion/multi_tensor_lion.cu updates in place. Takes each weight, its gradient and its moment."""
    yield []
    yield Work("adam", sum(weight.numel() for weight in tensors[::3]))


@entry_point(DEEPSPEED)
def _lamb(weight: torch.Tensor, *_: torch.Tensor) -> Table:
    """csrc/lamb/fused_lamb_cuda.cpp returns the trust ratio."""
    yield [weight.new_empty(1, dtype=torch.float32)]
    yield from (_LAMB_PARTIAL_SUMS * FP32_BYTES,) * 2
    yield Work("adam", weight.numel())


def _by_weight(lists: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    gradients, weights, *moments = lists
    return [tensor.detach() for row in zip(weights, gradients, *moments, strict=True) for tensor in row]


def _update_on_host(*args: Any) -> int:
    """csrc/*/cpu_*.cpp update in place, and allocate nothing for contiguous tensors."""
    weight, gradient, *written = (each for each in args if isinstance(each, torch.Tensor))
    host_ops.note_work(gradient, *(weight, *written) * 2)
    return 0


def _on_host(name: str, *variants: str) -> dict[str, Any]:
    updates = dict.fromkeys((f"{name}_update{variant}" for variant in ("", *variants)), _update_on_host)
    return updates | dict.fromkeys((f"create_{name}", f"destroy_{name}"), answering(0))


_OPS: dict[str, dict[str, Any]] = {
    "fused_adam": {"multi_tensor_adam": lambda _chunk, _flag, lists, *_: fused_adam(*_by_weight(lists))},
    "fused_lion": {"multi_tensor_lion": lambda _chunk, _flag, lists, *_: _lion(*_by_weight(lists))},
    "fused_lamb": {
        "lamb": lambda weight, _copy, first, second, gradient, *_: _lamb(weight, gradient, first, second)[0]
    },
    "cpu_adam": _on_host("adam", "_scaled", "_scaled_copy")
    # As built for AVX-512.
    | {"adam_copy_supported": answering(True), "adam_grad_scale_supported": answering(True)}
    | {"adam_block_numel": answering(128)},
    "cpu_lion": _on_host("lion"),
    "cpu_adagrad": _on_host("adagrad"),
}
