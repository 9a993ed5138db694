"""Derive the job flags from the fields of Job, Recipe, Data and Schedule.

They arrive as the text that was typed. The dataclasses read it, so the command and Python refuse alike.
"""

import dataclasses
from collections.abc import Collection
from typing import Annotated, Any

import tyro

from memfit.core.data import Data
from memfit.core.device import Links
from memfit.core.job import SWEPT_OPTIONS, Job, Recipe
from memfit.core.options import ASSIGNMENTS, SWITCH
from memfit.core.plan import Goal
from memfit.core.run import Schedule

_FOR_SCORING = (
    *("task", "seq", "target_seq", "image_size", "global_tokens", "window", "dilation", "extend_positions"),
    *("padding", "precision", "eval_batch", "eval_generate", "eval_beams", "set", "trust_remote_code", "revision"),
    *("batch", "attention", "loss", "chunk_tokens", "tiling", "tile_tokens"),
)


def text_flag(metavar: str, help: str, default: object = None, alias: str | None = None) -> Any:
    """The annotation of a flag that is None when absent. `default` is only for the help."""
    spec = tyro.constructors.PrimitiveConstructorSpec[Any](
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: words[0],
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
    )
    hint = "" if default in (None, (), "") else f"(default: {default})"
    return Annotated[Any, spec, tyro.conf.arg(help=help, help_behavior_hint=hint, aliases=[alias] if alias else None)]


def switch(help: str) -> Any:
    return Annotated[bool, tyro.conf.arg(help=help, help_behavior_hint="")]


def _flag(field: dataclasses.Field[Any], takes_list: bool) -> tuple[str, Any, Any]:
    reader, help = field.metadata["reader"], field.metadata["help"]
    metavar = reader.metavar
    if reader is SWITCH:
        return field.name, switch(help), False
    if reader is ASSIGNMENTS:
        described = tyro.conf.arg(metavar=metavar, help=help, help_behavior_hint="")
        return field.name, Annotated[tuple[str, ...], tyro.conf.UseAppendAction, described], ()
    if takes_list:
        metavar, help = f"{metavar}[,...]", f"{help} A list gives one result each."
    return field.name, text_flag(metavar, help, None if "When absent" in help else field.default), None


def _flags_of(schema: type, swept: Collection[str] = (), only: Collection[str] | None = None) -> Any:
    fields = (field for field in dataclasses.fields(schema) if field.metadata and (only is None or field.name in only))
    flags = [_flag(field, field.name in swept) for field in fields]
    return dataclasses.make_dataclass(schema.__name__, flags, frozen=True, namespace={"__doc__": " "})


JobFlags: Any = _flags_of(Job)
RecipeFlags: Any = _flags_of(Recipe)
SweptJobFlags: Any = _flags_of(Job, SWEPT_OPTIONS)
SweptRecipeFlags: Any = _flags_of(Recipe, SWEPT_OPTIONS)
ScoringJobFlags: Any = _flags_of(Job, only=_FOR_SCORING)
ScoringRecipeFlags: Any = _flags_of(Recipe, only=_FOR_SCORING)
DataFlags: Any = _flags_of(Data)
LinkFlags: Any = _flags_of(Links)
GoalFlags: Any = _flags_of(Goal)
ScheduleFlags: Any = _flags_of(Schedule)
ModelArgument: Any = Annotated[
    tyro.conf.Positional[str],
    tyro.conf.arg(metavar="MODEL", help="A hub id, a folder with a config.json, or a preset.", help_behavior_hint=""),
]
ModelOrPlanArgument: Any = Annotated[
    str | None,
    tyro.conf.Positional,
    tyro.conf.arg(metavar="MODEL", help="A hub id, a folder with a config.json, or a preset.", help_behavior_hint=""),
]
PlanFlag: Any = text_flag("FILE", "A plan, in place of MODEL and the job's flags. Other flags override its fields.")
JsonFlag: Any = switch("Write one JSON object to stdout, and nothing else.")
HtmlFlag: Any = text_flag("FILE", "Also write the report as one page, with charts, that needs no network.")


def options_of(*groups: Any) -> dict[str, Any]:
    return {name: value for group in groups for name, value in vars(group).items()}
