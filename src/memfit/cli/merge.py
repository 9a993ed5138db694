"""`memfit merge`."""

from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from memfit.api.train import merge
from memfit.cli import output
from memfit.cli.flags import JsonFlag, switch, text_flag
from memfit.core.errors import InputError
from memfit.reports import json_output
from memfit.reports.view import Headline

AdaptersArgument: Any = Annotated[
    tyro.conf.Positional[str],
    tyro.conf.arg(
        metavar="DIR", help="A run's folder or checkpoint, or any with peft's adapters.", help_behavior_hint=""
    ),
]
OutputFlag: Any = text_flag("DIR", "The folder for the whole model. Required.", alias="-o")
BaseFlag: Any = text_flag("MODEL", "The adapters' base, if it is not where they say.")
OverwriteFlag: Any = switch("Replace the model in the output folder.")


@dataclass(frozen=True)
class Merge:
    """Fold LoRA adapters into their base, or copy the model out of a checkpoint.

    Example: memfit merge out --output merged
    """

    model: AdaptersArgument
    output: OutputFlag = None
    base: BaseFlag = None
    overwrite: OverwriteFlag = False
    json: JsonFlag = False

    def run(self) -> int:
        if self.output is None:
            raise InputError("merge needs a folder for the result, as in: memfit merge out --output merged")
        folder = merge(self.model, self.output, base=self.base, overwrite=self.overwrite)
        if self.json:
            print(json_output.dump_fields({"output": folder}))
        else:
            output.show([Headline("fits", f"The model is in {folder}.")])
        return output.DONE
