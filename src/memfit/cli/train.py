"""`memfit train`."""

from pathlib import Path
from typing import Any

from memfit.api.train import train
from memfit.cli.command import MODEL_HELP, REAL_DEVICE_HELP, Command
from memfit.cli.output import DONE, INTERRUPTED, Outlet
from memfit.core.data import Data
from memfit.core.job import Job, Recipe
from memfit.core.run import Schedule
from memfit.process.ranks import RankInfo
from memfit.reports.html import PAGE_SUFFIXES


def command() -> Command:
    parser = Command("train", _run, "Fine-tune a model on your files, after checking that the job fits.")
    parser.describe("Example", "memfit train distilgpt2 --data notes.txt --output out")
    parser.add("model", "MODEL", MODEL_HELP, nargs="?")
    parser.add("-o --output", "DIR", "The folder for the model, its checkpoints and its metrics. Required.")
    parser.add("--global-batch", "N", "Examples in each optimizer step. train then finds the fastest recipe that fits.")
    parser.add("--device", "NAME", REAL_DEVICE_HELP)
    parser.add_common("--plan", "--memory", "--margin", "--json", "--html")
    parser.add_fields(Data, Schedule, Job, Recipe)
    return parser


def _run(json: bool, html: str | None, **options: Any) -> int:
    is_shown = (rank_info := RankInfo.from_launcher()) is None or rank_info.rank == 0
    outlet = _outlet(json, html, options) if is_shown else None
    summary = train(**options)
    if outlet:
        outlet.send(summary)
    return DONE if summary.steps == summary.total_steps else INTERRUPTED


def _outlet(json: bool, html: str | None, options: dict[str, Any]) -> Outlet:
    """A page may go in the output folder, which the run itself checks and makes."""
    if html and options["output"]:
        page, folder = (Path(name).expanduser().resolve() for name in (html, options["output"]))
        if folder == page.parent and page.suffix.lower() in PAGE_SUFFIXES and not folder.exists():
            return Outlet(json, page)
    return Outlet.checked(json, html, *map(options.get, ("output", "plan", "data", "eval_data")))
