"""When an import gets a stand-in.

- A package that is installed here is taken to be installed where the job runs, so every importer gets its stand-in.
- One that is not goes to the user's own code, and from then on to every importer.
- A library that only tries to import it finds nothing, and takes its slower path. That path needs more memory as a
  rule, and the machine with the GPU may well lack the package too.
"""

import functools
import importlib
import importlib.machinery
import importlib.metadata
import linecache
import sys
import traceback
import types
from pathlib import Path
from typing import Any, NamedTuple

from memfit.core.errors import SimulationError
from memfit.simulator import state
from memfit.simulator.imports import import_instead, user_is_importing
from memfit.simulator.recorder import is_users_own


class Package(NamedTuple):
    title: str
    """As pip knows it."""
    version: str
    """The release whose source was read."""
    module: str
    """Its stand-in, in this folder."""
    parts: str = ""
    """Submodules that code reaches as attributes. Each has all of the stand-in's names."""
    own_python: tuple[str, ...] = ()
    """Submodules with no compiled code, which run as they are if the package is installed. "" is all of it."""
    keyword: str = ""
    """Where little of a package is served, only a file that has this word gets the stand-in."""
    ships_with: str = ""
    """The Python package that a compiled module belongs to."""


FLASH_ATTN = Package(
    "flash-attn",
    "2.8.3",
    "flash_attn",
    "bert_padding cross_entropy flash_attn_interface layers losses ops rotary triton",
    own_python=("layers", "losses", "models", "modules", "ops.activations", "ops.triton", "utils"),
)
FLASH_ATTN_3 = Package("flash-attn-3", "3.0.0", "flash_attn_3", "flash_attn_interface")
XFORMERS = Package("xformers", "0.0.35", "xformers", "attn_bias fmha ops")
CAUSAL_CONV1D = Package("causal-conv1d", "1.6.1", "causal_conv1d", "causal_conv1d_interface cpp_functions")
SELECTIVE_SCAN = Package("mamba-ssm", "2.3.2", "selective_scan", ships_with="mamba_ssm")
APEX = Package("apex", "25.09", "apex", "fused_adam normalization optimizers", keyword="Fused")
DEEPSPEED = Package("deepspeed", "0.20.4", "deepspeed", "adam fused_adam ops", own_python=("",), keyword="FusedAdam")
_BY_IMPORT = {
    "apex": APEX,
    "causal_conv1d": CAUSAL_CONV1D,
    "deepspeed": DEEPSPEED,
    "flash_attn": FLASH_ATTN,
    "flash_attn_3": FLASH_ATTN_3,
    "flash_attn_interface": FLASH_ATTN_3,
    "selective_scan_cuda": SELECTIVE_SCAN,
    "xformers": XFORMERS,
}
_SLOWER_CONVOLUTION = (
    "causal-conv1d is not installed here, so models that would use it convolve with PyTorch's ops. If it is installed "
    "where the job runs, begin the script with `import causal_conv1d`, which works here without it."
)


class StandIn(types.ModuleType):
    """Code imports more names than it uses, so the others are refused only when they are called."""

    def __init__(self, package: Package, name: str = "") -> None:
        super().__init__(name or package.module)
        self.__version__, self._package = package.version, package

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        package, source = self._package, _source(self._package)
        if name in source.__all__:
            found = getattr(source, name)
        elif name in package.parts.split():
            found = sys.modules.get(path := f"{self.__name__}.{name}") or StandIn(package, path)
        else:
            served = ", ".join(each for each in source.__all__ if not each.startswith("_"))
            reason = getattr(source, "REFUSAL", f"memfit cannot size {package.title}'s {name}. It has {served}.")
            found = _Refused(name, (), {"_reason": reason})
        setattr(self, name, found)
        return found


class _Refused(type):
    """A class, since libraries inherit from such names and test instances against them."""

    _reason: str

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise SimulationError(cls._reason)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


def install() -> None:
    for name, package in _BY_IMPORT.items():
        import_instead(name, functools.partial(_serve, package))


def _source(package: Package) -> Any:
    return importlib.import_module(f"{__package__}.{package.module}")


def _serve(package: Package, name: str) -> StandIn | None:
    top, *below = name.split(".")
    installed = importlib.machinery.PathFinder.find_spec(package.ships_with or top)
    # A folder with no __init__.py may hold anything.
    if installed is None or installed.origin is None or (package is XFORMERS and _lacks_attention(installed.origin)):
        is_served = isinstance(sys.modules.get(top), StandIn) or _is_asked_for(package)
        return StandIn(package, name) if is_served else None
    is_namesake = is_users_own(installed.origin) and not any(importlib.metadata.distributions(name=package.title))
    if is_namesake or ".".join(below).startswith(package.own_python):
        return None
    module = StandIn(package, name)
    module.__path__ = [str(Path(folder, *below)) for folder in installed.submodule_search_locations or ()]
    return module


def _lacks_attention(origin: str) -> bool:
    """From 0.0.36 xformers takes its attention from mslk, and PyPI's package of that name is empty."""
    if "from mslk" not in "".join(linecache.getlines(str(Path(origin).parent / "ops" / "fmha" / "cutlass.py"))):
        return False
    mslk = importlib.machinery.PathFinder.find_spec("mslk")
    return not any(Path(folder, "attention").is_dir() for folder in (mslk and mslk.submodule_search_locations) or ())


def _is_asked_for(package: Package) -> bool:
    simulation = state.current()
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    if not user_is_importing():
        is_for_model = any(Path(file).name.startswith("modeling_") for file in files)
        if package is CAUSAL_CONV1D and simulation.runs_script and is_for_model:
            simulation.assume(_SLOWER_CONVOLUTION)
        return False
    if package.keyword not in "".join(linecache.getlines(next(filter(is_users_own, files), ""))):
        return False
    # A script may fall back to other code if the import fails, as it must on a GPU that has no such kernels.
    return getattr(_source(package), "has_kernels_for", bool)(simulation.device)
