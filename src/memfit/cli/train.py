"""`memfit train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memfit.api.request import given
from memfit.api.train import train
from memfit.cli import output
from memfit.cli.estimate import MarginFlag
from memfit.cli.flags import (
    DataFlags,
    HtmlFlag,
    JobFlags,
    JsonFlag,
    ModelOrPlanArgument,
    PlanFlag,
    RecipeFlags,
    ScheduleFlags,
    options_of,
    text_flag,
)
from memfit.cli.measure import DeviceFlag, MemoryFlag
from memfit.cli.output import Outlet
from memfit.process.ranks import RankInfo
from memfit.reports.html import PAGE_SUFFIXES

OutputFlag: Any = text_flag("DIR", "The folder for the model, its checkpoints and its metrics. Required.", alias="-o")
GlobalBatchFlag: Any = text_flag("N", "Examples in each optimizer step. The fastest recipe that fits is planned.")


@dataclass(frozen=True)
class Train:
    """Fine-tune a model on your files, after checking that the job fits.

    Example: memfit train distilgpt2 --data notes.txt --output out
    """

    files: DataFlags
    schedule: ScheduleFlags
    job: JobFlags
    recipe: RecipeFlags
    model: ModelOrPlanArgument = None
    plan: PlanFlag = None
    global_batch: GlobalBatchFlag = None
    output: OutputFlag = None
    device: DeviceFlag = None
    memory: MemoryFlag = None
    margin: MarginFlag = None
    json: JsonFlag = False
    html: HtmlFlag = None

    def run(self) -> int:
        is_shown = (rank_info := RankInfo.from_launcher()) is None or rank_info.rank == 0
        outlet = self._outlet() if is_shown else None
        options = options_of(self.files, self.schedule, self.job, self.recipe) | {"plan": self.plan}
        options |= given({"global_batch": self.global_batch, "margin": self.margin}, ["global_batch", "margin"])
        summary = train(self.model, output=self.output, device=self.device, memory=self.memory, **options)
        if outlet:
            outlet.send(summary)
        return output.DONE if summary.steps == summary.total_steps else output.INTERRUPTED

    def _outlet(self) -> Outlet:
        """A page may go in the output folder, which the run itself checks and makes."""
        if self.html and self.output:
            page, folder = (Path(name).expanduser().resolve() for name in (self.html, self.output))
            if folder == page.parent and page.suffix.lower() in PAGE_SUFFIXES and not folder.exists():
                return Outlet(self.json, page)
        return Outlet.checked(self.json, self.html, self.output, self.plan, self.files.data, self.files.eval_data)
