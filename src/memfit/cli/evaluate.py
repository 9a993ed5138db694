"""`memfit evaluate`."""

from dataclasses import dataclass
from typing import Any

from memfit.api.train import evaluate
from memfit.cli import output
from memfit.cli.flags import DataFlags, JsonFlag, ModelArgument, ScoringJobFlags, ScoringRecipeFlags, options_of, switch
from memfit.cli.measure import DeviceFlag
from memfit.reports import json_output
from memfit.reports.run import scores_view

CheckpointsFlag: Any = switch("Score each checkpoint in the folder, in place of its final model.")


@dataclass(frozen=True)
class Evaluate:
    """Score a model, or all the checkpoints of a run, on held-out data.

    Example: memfit evaluate out --data test.txt --checkpoints
    """

    model: ModelArgument
    files: DataFlags
    job: ScoringJobFlags
    recipe: ScoringRecipeFlags
    checkpoints: CheckpointsFlag = False
    device: DeviceFlag = None
    json: JsonFlag = False

    def run(self) -> int:
        options = options_of(self.files, self.job, self.recipe)
        scores = evaluate(self.model, device=self.device, checkpoints=self.checkpoints, **options)
        if self.json:
            print(json_output.dump("results", scores))
        else:
            output.show(scores_view(scores))
        return output.DONE
