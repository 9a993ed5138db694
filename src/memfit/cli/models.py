"""`memfit models`."""

from dataclasses import dataclass

from memfit.cli import output
from memfit.cli.flags import JsonFlag
from memfit.models.sources import presets
from memfit.reports import json_output
from memfit.reports.catalogues import models_view


@dataclass(frozen=True)
class Models:
    """List the built-in presets, which work offline."""

    json: JsonFlag = False

    def run(self) -> int:
        if self.json:
            print(json_output.dump("models", presets().values()))
        else:
            output.show(
                models_view(
                    (p.name, next(iter(p.hub_ids), "(trained from scratch)"), p.parameters) for p in presets().values()
                )
            )
        return output.DONE
