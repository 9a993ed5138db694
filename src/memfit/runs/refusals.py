"""What `train` and `merge` refuse before they read any data or weights."""

from pathlib import Path

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.options import flag_name
from memfit.core.schedule import Schedule
from memfit.training.logs import require_tensorboard


def check_flags(job: Job, recipe: Recipe, data: Data, schedule: Schedule) -> None:
    for name in ("lr", "weight_decay"):
        if name in job.optimizer_arg:
            raise InputError(f"--optimizer-arg: {name} has a flag of its own. Use {flag_name(name)}.")
    if data.packing and recipe.attention == "flash":
        raise InputError("--attention flash takes no mask, which --packing needs to keep examples apart. Use sdpa.")
    if job.eval_examples:
        raise InputError("--eval-examples describes Trainer's pile of outputs, and train keeps none. Leave it out.")
    if schedule.tensorboard:
        require_tensorboard()


def check_output_spares(output: Path, source: Path, what: str) -> None:
    """--overwrite would remove the very files that are being read."""
    files = [source, *source.iterdir()] if source.is_dir() else [source]  # They may be links.
    if source.exists() and any(
        file.resolve().is_relative_to(output.resolve()) and (file == source or file.is_file()) for file in files
    ):
        raise InputError(f"--output holds {what}. Give another folder.")
