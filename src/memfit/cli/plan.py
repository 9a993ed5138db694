"""`memfit plan`, for a model or for a script."""

from typing import Any

from memfit.api.plan import Question
from memfit.api.request import LINK_OPTIONS, read_devices
from memfit.cli.command import MODEL_HELP, Command
from memfit.cli.output import INTERRUPTED, STDERR, Outlet, complain, exit_status
from memfit.core.data import Data
from memfit.core.device import Links
from memfit.core.job import Job, Recipe
from memfit.core.options import naming_flag
from memfit.core.plan import Advice, Goal, check_replaceable
from memfit.core.storing import check_writable
from memfit.reports.flags import recipe_flags


def command() -> Command:
    parser = Command("plan", _run, "Find the fastest recipe that fits, without changing what the model learns.")
    example = "memfit plan led-large --device p100 --seq 16384 --precision amp-fp16 --global-batch 8 -o plan.json"
    parser.describe("Example", example)
    parser.describe("A recipe flag fixes that setting, and the planner chooses the others.")
    parser.describe("For a script with a Trainer", "memfit plan --device t4 -- python train.py")
    parser.describe("For the flags that go with a script", "memfit plan --help --")
    parser.add("model", "MODEL", MODEL_HELP)
    _add_flags(parser)
    parser.add_fields(Data)
    return parser


def script_command() -> Command:
    summary = "Find the fastest recipe for the Trainer that a script makes. A job flag overrides what is read from it."
    parser = Command("plan", _run, summary, takes_script=True)
    parser.describe("Example", "memfit plan --device t4 -o plan.json -- python train.py --their --flags")
    _add_flags(parser)
    return parser


def _add_flags(parser: Command) -> None:
    parser.add("--device", "NAME[,...]", "A GPU from `memfit devices`, or cpu. Of several, the smallest that fits.")
    parser.add("-o --output", "FILE", "Save the plan there.")
    parser.add_common("--memory", "--host-memory", "--margin", "--json", "--html")
    parser.add_fields(Goal, Job, Recipe, Links)


def _run(output: str | None, json: bool, html: str | None, script: list[str] | None = None, **options: Any) -> int:
    if output is not None:
        with naming_flag("output"):
            check_replaceable(check_writable(output))
    outlet = Outlet.checked(json, html, output, options.get("data"))
    device, memory, host_memory, margin = map(options.pop, ("device", "memory", "host_memory", "margin"))
    gpus = read_devices(device, memory, host_memory, {name: options.pop(name, None) for name in LINK_OPTIONS}, margin)
    if script is None:
        question = Question.about_model(options.pop("model"), gpus, options)
    else:
        question = Question.about_script(script, gpus, options, STDERR if json else None)
    try:
        advice = question.advise(quiet=False)
    except KeyboardInterrupt:
        return _interrupted(question, outlet)
    if advice.results[0].is_worth_trying and output:
        question.plan_of(advice).save(output)
    outlet.send(advice, output)
    return exit_status(advice.results[:1])


def _interrupted(question: Question, outlet: Outlet) -> int:
    found = question.planner.so_far()
    if isinstance(found, Advice):
        outlet.send(found)
        best = "The above is the best so far."
    elif found:
        best = f"The best so far is {recipe_flags(found.recipe)}, which no full simulation has confirmed to fit."
    else:
        best = "No recipe had been found yet."
    complain(f"Interrupted, so no plan was saved. {best}")
    return INTERRUPTED
