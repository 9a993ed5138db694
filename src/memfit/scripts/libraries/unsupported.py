"""What the simulator cannot size is refused by name, never skipped."""

from typing import Any

from memfit.core.errors import SimulationError
from memfit.core.patches import around, refusing, replace
from memfit.scripts.imports import import_instead, user_is_importing, when_imported

REASONS = {
    "unsloth": "memfit cannot simulate Unsloth, which replaces the model with Triton kernels. Size the plain model.",
    "deepspeed": "memfit cannot simulate DeepSpeed, which has kernels and memory buffers of its own. Run without it.",
    "liger_kernel": "memfit cannot simulate Liger's kernels, which are written in Triton. Run without them.",
}
_GPU_ONLY = {"apex", "causal_conv1d", "cupy", "mamba_ssm", "transformer_engine", "triton", "vllm", "xformers"}


def reason_for_missing(module_name: str) -> str | None:
    package = module_name.partition(".")[0]
    if package in _GPU_ONLY:
        return f"The script needs {package}, whose custom GPU kernels memfit cannot size. Run without it."
    return REASONS.get(package)


def install() -> None:
    for package in REASONS:
        import_instead(package, _refuse_import)

    @when_imported("deepspeed")
    def refuse_engine(module: Any) -> None:
        replace(module, initialize=refusing(REASONS["deepspeed"]))

    when_imported("triton.runtime.jit")(lambda module: replace(module.JITFunction, run=_refuse_triton))
    when_imported("triton.runtime.autotuner")(lambda module: replace(module.Autotuner, run=_refuse_triton))

    @when_imported("torch.utils.cpp_extension")
    def refuse_building(module: Any) -> None:
        @around(module, "load", "load_inline")
        def build(_: Any, name: str = "", *__: Any, **___: Any) -> None:
            raise SimulationError(f"memfit cannot size the custom kernels of the extension {name!r}. Run without it.")


def _refuse_import(name: str) -> None:
    """Other libraries import these merely because they are installed, and a script may do so in a `try`."""
    if user_is_importing():
        package = name.partition(".")[0]
        raise ModuleNotFoundError(REASONS[package], name=package)


def _refuse_triton(kernel: Any, *_: Any, **__: Any) -> None:
    function = getattr(kernel, "base_fn", None) or kernel.fn
    reason = f"memfit cannot size the Triton kernel {function.__name__} in {function.__module__}. Run without it."
    raise SimulationError(REASONS.get(function.__module__.partition(".")[0], reason))
