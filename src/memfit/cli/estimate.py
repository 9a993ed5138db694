"""`memfit estimate`."""

from dataclasses import dataclass
from typing import Any

from memfit.api.estimate import cards_for, forecasts
from memfit.api.request import Sweep
from memfit.cli import output
from memfit.cli.flags import (
    DataFlags,
    HtmlFlag,
    JsonFlag,
    LinkFlags,
    ModelOrPlanArgument,
    PlanFlag,
    SweptJobFlags,
    SweptRecipeFlags,
    options_of,
    text_flag,
)

DeviceFlag: Any = text_flag("NAME", "A card from `memfit devices`, or cpu.")
DevicesFlag: Any = text_flag("NAME[,...]", "A card from `memfit devices`, or cpu. A list gives one result each.")
MemoryFlag: Any = text_flag(
    "SIZE", "The card's memory, such as 24GiB: for a card that is not listed, or to change one."
)
HostMemoryFlag: Any = text_flag("SIZE", "The machine's RAM, as a second budget.")
MarginFlag: Any = text_flag("SIZE|P%", "The headroom that `fits` takes. When absent, 5%, and more on unchecked paths.")


@dataclass(frozen=True)
class Estimate:
    """Predict a training job's memory, with no GPU and no weights.

    Example: memfit estimate llama-3.2-1b --device a100-80gb --batch 4,8,16 --seq 2048 --precision bf16

    For your own script: memfit estimate --device a100-40gb -- python train.py
    """

    job: SweptJobFlags
    recipe: SweptRecipeFlags
    files: DataFlags
    links: LinkFlags
    model: ModelOrPlanArgument = None
    plan: PlanFlag = None
    device: DevicesFlag = None
    memory: MemoryFlag = None
    host_memory: HostMemoryFlag = None
    margin: MarginFlag = None
    json: JsonFlag = False
    html: HtmlFlag = None

    def run(self) -> int:
        outlet = output.Outlet.checked(self.json, self.html, self.plan, self.files.data)
        sweep = Sweep.read(self.model, options_of(self.job, self.recipe, self.files) | {"plan": self.plan})
        cards = cards_for(sweep, self.device, self.memory, self.host_memory, options_of(self.links), self.margin)
        return outlet.send_sweep("Simulating", len(cards) * sweep.size, forecasts(sweep, cards))
