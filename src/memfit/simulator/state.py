"""The simulation that is running, and its table of rules. Kernels are process-wide, so this is how they find it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from memfit.core.device import Device
from memfit.core.errors import SimulationError
from memfit.core.forecast import Finding
from memfit.core.messages import Messages
from memfit.simulator import internals
from memfit.simulator.host import HostMemory
from memfit.simulator.recorder import Recorder
from memfit.simulator.routing import Routing

DEVICE_TYPE = "sim"

Rule = Callable[..., Any]
"""Takes a `Call` and the op's arguments. See `memfit.simulator.call`."""
_Function = TypeVar("_Function", bound=Rule)


class RuleRegistry(dict[str, Rule]):
    def add(self, *op_names: str) -> Callable[[_Function], _Function]:
        """Names are `mm.out`, or `dropout` for a default overload."""

        def register(function: _Function) -> _Function:
            self.update(dict.fromkeys(op_names, function))
            return function

        return register


@dataclass
class Simulation:
    device: Device
    rules: Mapping[str, Rule]
    recorder: Recorder = field(default_factory=Recorder)
    host: HostMemory = field(default_factory=HostMemory)
    torch_device: torch.device = field(default_factory=lambda: torch.device(internals.backend_name(), 0))
    runs_script: bool = False
    """Scripts draw random batches and count correct answers, so more is computed or guessed for them."""
    offloads_shards: bool = False
    """All that goes to the host is FSDP's, which pins it and never shows its values."""
    recording: bool = True
    assumptions: dict[str, None] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    last_guess: str | None = None
    attention_kernels: dict[str, None] = field(default_factory=dict)
    cast_weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    autotuners: dict[Any, dict[str, Any]] = field(default_factory=dict)
    """What each of Triton's autotuners has learnt."""
    tuned_kernels: set[str] = field(default_factory=set)
    """The source of each that Inductor has generated and autotuned."""
    rank: int = 0
    """The one that this process plays."""
    differing_ranks: dict[int, str] = field(default_factory=dict)
    """Ranks that may need more than the first, each with why. They are simulated too, so name only a few."""
    messages: Messages = field(default_factory=Messages)
    """What this rank has sent, and what the ranks that ran before it did."""
    layout: dict[str, Any] = field(default_factory=dict)
    """Fields of the Recipe that a script's libraries have shown, such as `parallel` and `tensor_parallel`."""
    gpus: int = 1
    """How many the process is shown."""
    allocations_before_set_device: int | None = None
    routing: Routing = field(default_factory=Routing)

    def device_count(self) -> int:
        """A script may hide some from itself."""
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        return min(self.gpus, shown.count(",") + 1) if shown else self.gpus

    def assume(self, assumption: str) -> None:
        self.assumptions[assumption] = None

    def find(self, finding: Finding) -> None:
        """An assumption that bears on the verdict. Of each code, the first with the widest margin is kept."""
        if finding.code not in self.findings or finding.margin_bytes > self.findings[finding.code].margin_bytes:
            self.findings[finding.code] = finding

    def guess(self, assumption: str) -> None:
        """An assumption that may be to blame if the code fails afterwards."""
        self.last_guess = assumption
        self.assume(assumption)

    def where(self) -> str:
        """The calling line, for a message."""
        site = self.recorder.sites.current()
        place = site.lines or "the training step"
        return f"the backward of {place}" if site.phase == "backward" and not self.recorder.sites.modules else place


running: list[Simulation] = []


def is_simulated(device: torch.device) -> bool:
    """Under the CUDA shim, `cuda` is the simulated device."""
    return bool(running) and device.type == running[-1].torch_device.type


def current() -> Simulation:
    if not running:
        raise SimulationError("A simulated tensor was used after its simulation had ended.")
    return running[-1]
