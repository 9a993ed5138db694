"""What the simulator cannot size or follow is refused by name, never skipped."""

import sys
from typing import Any, NoReturn

from memfit.core.errors import InputError, SimulationError
from memfit.core.patches import refusing, replace
from memfit.scripts.libraries import Script
from memfit.simulator.imports import patch, when_imported

REASONS = {
    "deepspeed": (
        "memfit can neither copy a trainer that uses DeepSpeed nor plan for it. Simulate the whole script: "
        "memfit estimate --device GPU -- deepspeed --num_gpus N train.py"
    ),
}
_GPU_ONLY = {"apex", "cupy", "transformer_engine", "vllm"}
_PIP_ARGUMENTS = {
    "triton": "triton",
    "liger_kernel": "liger-kernel",
    "cut_cross_entropy": "cut-cross-entropy",
    "fla": "flash-linear-attention",
    "mamba_ssm": "--no-build-isolation --no-deps mamba-ssm einops",
}
"""Libraries whose own Python and Triton kernels memfit runs, so they have to be installed."""


def unsupported_parallelism(what: str) -> str:
    return f"memfit cannot simulate {what}. It follows DDP, FSDP, DeepSpeed ZeRO, DTensor and pipelining."


def install(_: Script) -> None:
    @patch("torch.utils.cpp_extension:load", "torch.utils.cpp_extension:load_inline")
    def build_extension(_: Any, name: str = "", *__: Any, **___: Any) -> NoReturn:
        raise SimulationError(f"memfit cannot size the custom kernels of the extension {name!r}. Run without it.")

    @when_imported("torch.distributed.rpc")
    def refuse_calls(module: Any) -> None:
        if module.is_available():
            replace(module, init_rpc=refusing(unsupported_parallelism("torch.distributed.rpc")))


def reason_for_missing(module_name: str) -> str | None:
    package = module_name.partition(".")[0]
    if package in _GPU_ONLY:
        return f"The script needs {package}, whose custom GPU kernels memfit cannot size. Run without it."
    if package in _PIP_ARGUMENTS and package == module_name:
        return f"The script needs {package}, which memfit runs with no GPU. {_how_to_install(package)}"
    return None


def _how_to_install(package: str) -> str:
    variable = "MAMBA_SKIP_CUDA_BUILD=TRUE " if package == "mamba_ssm" else ""
    command = f"`{variable}pip install {_PIP_ARGUMENTS[package]}`"
    if sys.platform != "linux":
        return f"Triton is built only for Linux, so run memfit there, or in a container or WSL, after {command}."
    return f"Run {command}."


def refuse_several_cards(what: str, remedy: str) -> NoReturn:
    raise InputError(f"The trainer uses {what}, and memfit checks one GPU. {remedy}")
