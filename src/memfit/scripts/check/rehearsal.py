"""The simulator's process: take on the caller's settings, load the copy, and train it."""

import functools
import gc
import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType

import torch

from memfit.core.forecast import Finding
from memfit.scripts.check import internals
from memfit.scripts.watching.source import recompile
from memfit.simulator import state
from memfit.simulator.device import label
from memfit.simulator.recorder import is_users_own

SETTINGS_FILE, COPY_FILE = "settings", "copy"
START = "from memfit.scripts.check.rehearsal import main; main()"

_ATTENTION_KERNELS = "flash", "mem_efficient", "cudnn", "math"
_DEVICE_VARIABLES = "ACCELERATE_USE_CPU", "ACCELERATE_TORCH_DEVICE", "LOCAL_RANK", "RANK", "WORLD_SIZE"


@dataclass(frozen=True)
class Settings:
    """What holds for the whole of the caller's process. Its environment variables are inherited."""

    path: list[str]
    arguments: list[str]
    default_dtype: torch.dtype
    attention_kernels: dict[str, bool]
    memory_fraction: float
    other_tensors_bytes: int
    loaded_bytes: int
    """The weights that would have passed through the host's RAM on their way to the card."""
    findings: tuple[Finding, ...]
    caller: tuple[str, int, str]
    """The file, line and function of the user's that asked for the check."""

    @classmethod
    def of_this_process(
        cls, home: torch.device, other_tensors_bytes: int, loaded_bytes: int, findings: tuple[Finding, ...]
    ) -> "Settings":
        kernels = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS}
        fraction = torch.cuda.get_per_process_memory_fraction(home) if home.type == "cuda" else 1.0
        path = [os.fspath(folder) for folder in sys.path]
        dtype = torch.get_default_dtype()
        return cls(path, sys.argv, dtype, kernels, fraction, other_tensors_bytes, loaded_bytes, findings, _caller())

    def apply(self) -> None:
        sys.path[:], sys.argv = self.path, self.arguments
        for name in _DEVICE_VARIABLES:
            os.environ.pop(name, None)
        for finding in self.findings:
            state.current().find(finding)
        torch.set_default_dtype(self.default_dtype)
        for name, is_enabled in self.attention_kernels.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
        if self.memory_fraction < 1:
            torch.cuda.set_per_process_memory_fraction(self.memory_fraction)


def main() -> None:
    folder = Path(sys.argv[1])
    settings: Settings = pickle.loads((folder / SETTINGS_FILE).read_bytes())
    settings.apply()
    file, line, name = settings.caller
    # Whatever no line of the user's makes is then put down to the one that asked, as to `train()` in a script.
    code = compile("rehearse()", file, "eval").replace(co_firstlineno=line, co_name=name)
    eval(code, {"rehearse": functools.partial(_rehearse, settings, folder)})


def _caller() -> tuple[str, int, str]:
    frames = (frame for frame, _ in traceback.walk_stack(None) if is_users_own(frame.f_code.co_filename))
    frame = next(frames, None)
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else ("<trainer>", 1, "train")


def _rehearse(settings: Settings, folder: Path) -> None:
    if settings.loaded_bytes:
        state.current().host.unmaterialised_like(torch.empty(settings.loaded_bytes, dtype=torch.uint8, device="meta"))
    other_tensors = torch.empty(settings.other_tensors_bytes, dtype=torch.uint8, device="cuda")
    label(other_tensors, "weights", "(other tensors of this process)")
    with (folder / COPY_FILE).open("rb") as file:
        patches, train = pickle.load(file)[1:]
    for owner, name, function in patches:
        setattr(owner, name, function)
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    recompile(each for each in functions if is_users_own(each.__code__.co_filename))
    _register_models()
    train(str(folder / "output"))


def _register_models() -> None:
    if models := sys.modules.get("transformers.modeling_utils"):
        for model in (each for each in gc.get_objects() if issubclass(type(each), models.PreTrainedModel)):
            internals.register_outputs(model)
            model.set_use_kernels(False)  # As `from_pretrained` does in a script, where the report notes it.
