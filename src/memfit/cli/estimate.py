"""`memfit estimate`, for a model or for a script."""

from typing import Any

from memfit.api.estimate import cards_for, forecasts
from memfit.api.request import LINK_OPTIONS, Sweep
from memfit.api.scripts import estimate_script
from memfit.cli import output
from memfit.cli.command import MODEL_HELP, Command
from memfit.core.data import Data
from memfit.core.device import Links
from memfit.core.job import Job, Recipe
from memfit.scripts.launch import Interrupted


def command() -> Command:
    parser = Command("estimate", _run, "Predict a training job's memory, with no GPU and no weights.")
    parser.describe(
        "Example", "memfit estimate llama-3.2-1b --device a100-80gb --batch 4,8,16 --seq 2048 --precision bf16"
    )
    parser.describe("--device, --batch, --seq and --attention take lists, which give one result for each combination.")
    parser.describe("For your own script", "memfit estimate --device a100-40gb -- python train.py")
    parser.describe("For the flags that go with a script", "memfit estimate --help --")
    parser.add("model", "MODEL", MODEL_HELP, nargs="?")
    parser.add("--device", "NAME[,...]", "A GPU from `memfit devices`, or cpu.")
    parser.add_common("--plan", "--memory", "--host-memory", "--margin", "--json", "--html")
    parser.add_fields(Job, Recipe, Data, Links)
    return parser


def _run(model: str | None, json: bool, html: str | None, **options: Any) -> int:
    outlet = output.Outlet.checked(json, html, options["plan"], options.get("data"))
    device, memory, host_memory, margin = map(options.pop, ("device", "memory", "host_memory", "margin"))
    links = {name: options.pop(name, None) for name in LINK_OPTIONS}
    sweep = Sweep.read(model, options)
    gpus = cards_for(sweep, device, memory, host_memory, links, margin)
    return outlet.send_sweep("Simulating", len(gpus) * sweep.size, forecasts(sweep, gpus))


def script_command() -> Command:
    summary = "Run a training script, unchanged, on a simulated GPU, and predict its memory."
    parser = Command("estimate", _run_script, summary, takes_script=True)
    parser.describe("Example", "memfit estimate --device a100-40gb -- python train.py --their --flags")
    parser.describe("On several GPUs", "memfit estimate --device a100-40gb -- torchrun --nproc-per-node 4 train.py")
    parser.add("--device", "NAME", "A GPU from `memfit devices`.")
    parser.add("--devices", "N", "How many GPUs the script sees. Not needed if a launcher is given a process count.")
    parser.add("--steps", "N|all", "Run this many optimizer steps. When absent, until the peak has settled.")
    parser.add("--timeout", "TIME", "Stop the script after this long, such as 90s or 10m, and report what is known.")
    parser.add("--alloc-conf", "SETTINGS", "The script's PYTORCH_ALLOC_CONF, unless it sets its own.")
    parser.add("--link", "pcie|nvlink|RATE", "Between one machine's GPUs. The GPU's fastest when absent.")
    parser.add("--network", "RATE", "Between the launcher's machines. 100Gbit/s when absent.")
    parser.add_common("--memory", "--host-memory", "--margin", "--json", "--html")
    return parser


def _run_script(script: list[str], json: bool, html: str | None, **options: Any) -> int:
    outlet = output.Outlet.checked(json, html)
    try:
        forecast = estimate_script(script, stdout=output.STDERR if json else None, **options)
    except Interrupted as interruption:
        forecast = interruption.forecast
    if not json:
        print()
    outlet.send([forecast])
    return output.exit_status([forecast])
