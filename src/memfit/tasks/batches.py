# TEMP forwarder
from typing import Any

from memfit.tasks.base.batches import IGNORED_LABEL, Batch, to_device  # noqa: F401
from memfit.tasks.base.task import find_task, task_of
from memfit.tasks.question_answering import question_tokens  # noqa: F401


def example_batch(job: Any, config: Any, batch: int) -> Batch:
    return task_of(job).worst_batch(job, config, batch)


def count_targets(batch: Batch, task: Any) -> int:
    return find_task(task).count_targets(batch)
