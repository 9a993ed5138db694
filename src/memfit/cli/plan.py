"""`memfit plan`, for a model or for a script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from memfit.api.plan import Question
from memfit.api.request import read_devices
from memfit.cli import output
from memfit.cli.estimate import HostMemoryFlag, MarginFlag, MemoryFlag
from memfit.cli.flags import (
    DataFlags,
    GoalFlags,
    HtmlFlag,
    JobFlags,
    JsonFlag,
    LinkFlags,
    ModelArgument,
    RecipeFlags,
    options_of,
    text_flag,
)
from memfit.cli.output import Outlet
from memfit.core.device import Device
from memfit.core.options import naming_flag
from memfit.core.plan import Advice, check_replaceable, save_plan
from memfit.core.storing import check_writable
from memfit.reports.plan import recipe_flags

DevicesFlag: Any = text_flag("NAME[,...]", "A card from `memfit devices`, or cpu. Several are ranked.")
OutputFlag: Any = text_flag("FILE", "Save the plan there.", alias="-o")


@dataclass(frozen=True, kw_only=True)
class _Planning:
    goal: GoalFlags
    job: JobFlags
    recipe: RecipeFlags
    links: LinkFlags
    device: DevicesFlag = None
    memory: MemoryFlag = None
    host_memory: HostMemoryFlag = None
    margin: MarginFlag = None
    output: OutputFlag = None
    json: JsonFlag = False
    html: HtmlFlag = None

    def _answer(self, ask: Callable[[list[Device], dict[str, Any]], Question], *more_flags: Any) -> int:
        if self.output is not None:
            with naming_flag("output"):
                check_replaceable(check_writable(self.output))
        outlet = Outlet.checked(self.json, self.html, self.output)
        typed = options_of(self.goal, self.job, self.recipe, *more_flags)
        options = {name: value for name, value in typed.items() if value is not False and value != ()}
        question = ask(
            read_devices(self.device, self.memory, self.host_memory, options_of(self.links), self.margin), options
        )
        try:
            advice = question.advise(quiet=False)
        except KeyboardInterrupt:
            return self._interrupted(question, outlet)
        if advice.results[0].is_worth_trying and self.output:
            save_plan(question.plan_of(advice), self.output)
        outlet.send(advice, self.output)
        return output.exit_status(advice.results[:1])

    def _interrupted(self, question: Question, outlet: Outlet) -> int:
        found = question.planner.so_far()
        if isinstance(found, Advice):
            outlet.send(found)
            best = "The above is the best so far."
        elif found:
            best = f"The best so far is {recipe_flags(found.recipe)}, which no full simulation has confirmed to fit."
        else:
            best = "No recipe had been found yet."
        output.complain(f"Interrupted, so no plan was saved. {best}")
        return output.INTERRUPTED


@dataclass(frozen=True, kw_only=True)
class PlanModel(_Planning):
    """Find the fastest recipe that fits, and keep the training the same.

    Example: memfit plan led-large --device p100 --seq 16384 --precision amp-fp16 --global-batch 8 -o plan.json

    A flag of the recipe fixes that knob. For a script with a Trainer: memfit plan --device t4 -- python train.py
    """

    model: ModelArgument
    files: DataFlags

    def run(self) -> int:
        return self._answer(lambda devices, options: Question.about_model(self.model, devices, options), self.files)


@dataclass(frozen=True, kw_only=True)
class PlanScript(_Planning):
    """Find the fastest recipe for the Trainer that a script makes. A job flag overrides what is read from it.

    Example: memfit plan --device t4 -o plan.json -- python train.py --their --flags
    """

    def run(self, command: Sequence[str]) -> int:
        stdout = output.STDERR if self.json else None
        return self._answer(lambda devices, options: Question.about_script(command, devices, options, stdout))
