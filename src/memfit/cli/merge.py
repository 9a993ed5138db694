"""`memfit merge`."""

from memfit.api.train import merge
from memfit.cli.command import Command
from memfit.cli.output import answer
from memfit.core.errors import InputError
from memfit.reports.view import Headline

_EXAMPLE = "memfit merge out --output merged"


def command() -> Command:
    parser = Command("merge", _run, "Merge LoRA adapters into their base model, or copy the model out of a checkpoint.")
    parser.describe("Example", _EXAMPLE)
    parser.add("adapters", "DIR", "A run's folder, a checkpoint, or any folder with peft adapters.")
    parser.add("-o --output", "DIR", "The folder for the merged model. Required.")
    parser.add("--base", "MODEL", "The base model, if it is not where the adapters' config says.")
    parser.add("--overwrite", "", "Replace the model in the output folder.")
    parser.add_common("--json")
    return parser


def _run(adapters: str, output: str | None, base: str | None, overwrite: bool, json: bool) -> int:
    if output is None:
        raise InputError(f"merge needs a folder for the result, as in: {_EXAMPLE}")
    folder = merge(adapters, output, base=base, overwrite=overwrite)
    return answer(json, {"output": folder}, [Headline("fits", f"The model is in {folder}.")])
