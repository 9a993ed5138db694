"""The optional packages that a recipe can use: where they run, and how to install them. Nothing here imports them."""

import os
import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe


@dataclass(frozen=True)
class Package:
    flag: str
    name: str
    """On PyPI."""
    module: str
    capability: tuple[int, int]
    """The oldest NVIDIA GPU that runs it."""
    instead: str
    """What to give where it cannot be used."""
    needs_16_bits: bool = False
    has_stand_in: bool = False
    """It can be simulated where it is not installed."""
    pip_options: str = ""
    runs_on_cpu: bool = False

    @property
    def install_command(self) -> str:
        return f"pip install {self.name} {self.pip_options}".strip()

    @property
    def is_installed(self) -> bool:
        return find_spec(self.module) is not None

    def require(self) -> None:
        if not self.is_installed:
            where = "" if sys.platform == "linux" else " on Linux (a container or WSL will do)"
            raise InputError(f"{self.flag} needs {self.name}. Run `{self.install_command}`{where}, or {self.instead}.")

    def obstacle(self, job: Job, device: Device) -> str | None:
        """Why the job cannot use it on the device."""
        if device.backend not in ("cuda", "rocm") and not (self.runs_on_cpu and device.backend == "cpu"):
            return f"its kernels run on NVIDIA's and AMD's GPUs, not on {device.name}"
        if device.backend == "cuda" and device.capability < self.capability:
            needed, found = ("{}.{}".format(*each) for each in (self.capability, device.capability))
            return f"it needs compute capability {needed}, and {device.name} has {found}"
        if self.needs_16_bits and job.precision == "fp32":
            return "its kernels take only bf16 and fp16, and --precision is fp32"
        return None


_OWN_LOSS = "give --loss chunked in its place"
LIGER = Package("--kernels liger", "liger-kernel", "liger_kernel", (7, 0), _OWN_LOSS)
# Its backward kernel needs 96 KiB of shared memory, and a T4 has 64.
CCE = Package("--kernels cce", "cut-cross-entropy", "cut_cross_entropy", (8, 0), _OWN_LOSS, needs_16_bits=True)
FLASH_ATTN = Package(
    "--attention flash-attn",
    "flash-attn",
    "flash_attn",
    (8, 0),
    "give --attention sdpa",
    needs_16_bits=True,
    has_stand_in=True,
    pip_options="--no-build-isolation",
)
TRITON = Package("--compile", "triton", "triton", (7, 0), "leave it out", has_stand_in=True)
DEEPSPEED = {
    name: Package(f"--parallel {name}", "deepspeed", "deepspeed", (0, 0), "give --parallel fsdp", runs_on_cpu=True)
    for name in ("zero1", "zero2", "zero3")
}


def packages_of(recipe: Recipe, backend: str = "cuda") -> list[Package]:
    """For the CPU, torch.compile writes C++."""
    used = {
        LIGER: recipe.kernels == "liger",
        CCE: recipe.kernels == "cce",
        FLASH_ATTN: recipe.attention == "flash-attn",
        TRITON: recipe.compile and backend in ("cuda", "rocm"),
        **{package: recipe.parallel == name for name, package in DEEPSPEED.items()},
    }
    return [package for package, is_used in used.items() if is_used]


def source_text(module: str, *path: str) -> str | None:
    """A file of an installed package. Importing the package to ask it would take seconds."""
    spec = find_spec(module)
    file = Path(spec.origin).parent.joinpath(*path) if spec and spec.origin else None
    return file.read_text(encoding="utf-8") if file and file.is_file() else None


def check_packages(job: Job, recipe: Recipe, device: Device, is_real: bool) -> None:
    """Before any work. A simulation needs only those whose own Python it runs."""
    for package in packages_of(recipe, device.backend):
        if reason := package.obstacle(job, device):
            raise InputError(f"{package.flag} cannot be used: {reason}. {package.instead.capitalize()}.")
        if is_real or not package.has_stand_in:
            package.require()
    if is_real and recipe.compile:
        require_compiler(on_cpu=device.backend == "cpu")
    if is_real and recipe.parallel in DEEPSPEED and "optimizer" in recipe.offload and device.backend != "cpu":
        require_compiler(on_cpu=True, flag="--offload optimizer")


def require_compiler(on_cpu: bool, flag: str = "--compile") -> None:
    """Inductor and DeepSpeed build C++ for the CPU, and Triton builds its launchers in C."""
    variable, usual = ("CXX", ("g++", "clang++")) if on_cpu else ("CC", ("gcc", "clang"))
    if not (os.environ.get(variable) or any(map(shutil.which, usual))):
        raise InputError(f"{flag} needs {' or '.join(usual)} to run. Install one, set {variable}, or leave it out.")
