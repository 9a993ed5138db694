"""`memfit measure`."""

from typing import Any

from memfit.api.measure import measurements
from memfit.api.request import Sweep
from memfit.cli.command import MODEL_HELP, REAL_DEVICE_HELP, Command
from memfit.cli.output import Outlet
from memfit.core.data import Data
from memfit.core.job import Job, Recipe


def command() -> Command:
    summary = "Run real steps with random weights, and show the measured memory beside the predicted."
    parser = Command("measure", _run, summary)
    parser.describe("Example", "memfit measure distilgpt2 --device cpu --batch 1,2 --seq 128")
    parser.describe("--batch, --seq and --attention take lists, which give one result for each combination.")
    parser.add("model", "MODEL", MODEL_HELP, nargs="?")
    parser.add("--device", "NAME", REAL_DEVICE_HELP)
    parser.add("--snapshot", "FILE", "Save a PyTorch memory snapshot (cuda and xpu). Each size gets its own file.")
    parser.add("--save-run", "FILE", "Add the runs to this JSON file, in a form that can be contributed to memfit.")
    parser.add_common("--plan", "--memory", "--margin", "--json", "--html")
    parser.add_fields(Job, Recipe, Data)
    return parser


def _run(model: str | None, json: bool, html: str | None, **options: Any) -> int:
    outlet = Outlet.checked(json, html, *map(options.get, ("plan", "data", "snapshot", "save_run")))
    settings = {name: options.pop(name) for name in ("device", "memory", "snapshot", "save_run", "margin")}
    sweep = Sweep.read(model, options)
    return outlet.send_sweep("Measuring", sweep.size, measurements(sweep, **settings))
