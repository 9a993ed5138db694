"""`memfit measure`."""

from dataclasses import dataclass
from typing import Any

from memfit.api.measure import measurements
from memfit.api.request import Sweep
from memfit.cli import output
from memfit.cli.estimate import MarginFlag
from memfit.cli.flags import (
    DataFlags,
    HtmlFlag,
    JsonFlag,
    ModelOrPlanArgument,
    PlanFlag,
    SweptJobFlags,
    SweptRecipeFlags,
    options_of,
    text_flag,
)

DeviceFlag: Any = text_flag("NAME", "cpu, cuda, cuda:N (ROCm too), mps, xpu or xla. When absent, a GPU if any.")
MemoryFlag: Any = text_flag("SIZE", "Judge the verdict against this much memory.")
SnapshotFlag: Any = text_flag("FILE", "Save a PyTorch memory snapshot (cuda and xpu). Each size gets its own file.")
SaveRunFlag: Any = text_flag("FILE", "Add the runs to this JSON file, in a form that can be contributed.")


@dataclass(frozen=True)
class Measure:
    """Run real steps with random weights, and show the measured memory beside the predicted.

    Example: memfit measure distilgpt2 --device cpu --batch 1,2 --seq 128
    """

    job: SweptJobFlags
    recipe: SweptRecipeFlags
    files: DataFlags
    model: ModelOrPlanArgument = None
    plan: PlanFlag = None
    device: DeviceFlag = None
    memory: MemoryFlag = None
    margin: MarginFlag = None
    snapshot: SnapshotFlag = None
    save_run: SaveRunFlag = None
    json: JsonFlag = False
    html: HtmlFlag = None

    def run(self) -> int:
        outlet = output.Outlet.checked(self.json, self.html, self.plan, self.files.data, self.snapshot, self.save_run)
        sweep = Sweep.read(self.model, options_of(self.job, self.recipe, self.files) | {"plan": self.plan})
        sizes = measurements(sweep, self.device, self.memory, self.snapshot, self.save_run, self.margin)
        return outlet.send_sweep("Measuring", sweep.size, sizes)
