"""`memfit estimate -- python train.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from memfit.api.scripts import estimate_script
from memfit.cli import output
from memfit.cli.estimate import DeviceFlag, HostMemoryFlag, MarginFlag, MemoryFlag
from memfit.cli.flags import HtmlFlag, JsonFlag, text_flag
from memfit.scripts.launch import Interrupted

StepsFlag: Any = text_flag("N|all", "Run this many optimizer steps. When absent, until the peak has settled.")
CardsFlag: Any = text_flag("N", "How many cards there are. A launcher that is told its processes needs none.")
TimeoutFlag: Any = text_flag("TIME", "Stop the script after this long, such as 90s or 10m, and report what is known.")
AllocConfFlag: Any = text_flag("SETTINGS", "The script's PYTORCH_ALLOC_CONF, unless it sets its own.")


@dataclass(frozen=True)
class EstimateScript:
    """Run a training script, unchanged, on a simulated card, and predict its memory.

    Example: memfit estimate --device a100-40gb -- python train.py --their --flags

    On several cards: memfit estimate --device a100-40gb -- torchrun --nproc-per-node 4 train.py
    """

    device: DeviceFlag = None
    memory: MemoryFlag = None
    host_memory: HostMemoryFlag = None
    margin: MarginFlag = None
    devices: CardsFlag = None
    steps: StepsFlag = None
    timeout: TimeoutFlag = None
    alloc_conf: AllocConfFlag = None
    json: JsonFlag = False
    html: HtmlFlag = None

    def run(self, command: Sequence[str]) -> int:
        outlet = output.Outlet.checked(self.json, self.html)
        try:
            forecast = estimate_script(
                command,
                self.device,
                memory=self.memory,
                host_memory=self.host_memory,
                margin=self.margin,
                devices=self.devices,
                steps=self.steps,
                timeout=self.timeout,
                alloc_conf=self.alloc_conf,
                stdout=output.STDERR if self.json else None,
            )
        except Interrupted as interruption:
            forecast = interruption.forecast
        if not self.json:
            print()
        outlet.send([forecast])
        return output.exit_status([forecast])
