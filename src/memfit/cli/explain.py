"""`memfit explain`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from memfit.api.explain import explain
from memfit.cli import output
from memfit.cli.estimate import MemoryFlag
from memfit.cli.flags import HtmlFlag, JobFlags, JsonFlag, RecipeFlags, options_of, text_flag
from memfit.core.errors import InputError
from memfit.core.options import naming_flag
from memfit.core.plan import Advice, Goal, Plan, check_replaceable, save_plan
from memfit.core.storing import check_writable

FileArgument: Any = Annotated[
    tyro.conf.Positional[str],
    tyro.conf.arg(metavar="FILE", help="A log, a notebook or a snapshot. - is standard input.", help_behavior_hint=""),
]
ModelFlag: Any = text_flag("MODEL", "Reproduce the failure with this hub id, folder or preset, and find fixes.")
DeviceFlag: Any = text_flag("NAME", "A card from `memfit devices`. Inferred from the log's capacity when absent.")
OutputFlag: Any = text_flag("FILE", "Save the first fix there, as a plan.", alias="-o")
CompareFlag: Any = text_flag("FILE", "A second snapshot, to show beside the first.")
IndexFlag: Any = text_flag("N", "Which of a snapshot's devices. When absent, the one that ran out, or the busiest.")


@dataclass(frozen=True)
class Explain:
    """Turn an out-of-memory log or a memory snapshot into a cause, and with --model into a fix that fits.

    Example: memfit explain train.log --model allenai/led-large-16384

    The job's and the recipe's flags describe the run that failed. What they and the log leave open is searched for,
    whatever default a flag names.
    """

    file: FileArgument
    job: JobFlags
    recipe: RecipeFlags
    model: ModelFlag = None
    device: DeviceFlag = None
    memory: MemoryFlag = None
    output: OutputFlag = None
    compare: CompareFlag = None
    device_index: IndexFlag = None
    json: JsonFlag = False
    html: HtmlFlag = None

    def run(self) -> int:
        if self.output is not None:
            with naming_flag("output"):
                if self.model is None:
                    raise InputError("it saves a fix, and those need the model. Add --model MODEL.")
                check_replaceable(check_writable(self.output))
        outlet = output.Outlet.checked(self.json, self.html, self.file, self.compare, self.output)
        options = options_of(self.job, self.recipe) | {"compare": self.compare, "device_index": self.device_index}
        diagnosis = explain(Path(self.file), self.model, self.device, memory=self.memory, **options)
        fits = any(fix.is_worth_trying for fix in diagnosis.results)
        if self.output and fits:
            save_plan(Plan.of(Advice(Goal(), diagnosis.results)), self.output)
        elif self.output:
            output.complain(f"No fix fits, so {self.output} was not written.")
        outlet.send(diagnosis, self.output)
        return output.exit_status(diagnosis.results) if diagnosis.results or self.output else output.DONE
