"""`memfit evaluate`."""

from typing import Any

from memfit.api.train import evaluate
from memfit.cli.command import MODEL_HELP, REAL_DEVICE_HELP, Command
from memfit.cli.output import answer
from memfit.core.data import Data
from memfit.core.job import Job, Recipe
from memfit.reports.run import scores_table

_FOR_SCORING = (
    *("task", "seq", "target_seq", "image_size", "global_tokens", "window", "dilation", "extend_positions"),
    *("padding", "precision", "eval_batch", "eval_generate", "eval_beams", "set", "trust_remote_code", "revision"),
    *("batch", "attention", "loss", "chunk_tokens", "tiling", "tile_tokens"),
)


def command() -> Command:
    parser = Command("evaluate", _run, "Score a model, or all the checkpoints of a run, on held-out data.")
    parser.describe("Example", "memfit evaluate out --data test.txt --checkpoints")
    parser.add("model", "MODEL", MODEL_HELP)
    parser.add("--checkpoints", "", "Score each checkpoint in the folder, in place of its final model.")
    parser.add("--device", "NAME", REAL_DEVICE_HELP)
    parser.add_common("--json")
    parser.add_fields(Data)
    parser.add_fields(Job, Recipe, only=_FOR_SCORING)
    return parser


def _run(json: bool, **options: Any) -> int:
    scores = evaluate(**options)
    return answer(json, scores, [scores_table("", "model", [score.model for score in scores], scores)])
