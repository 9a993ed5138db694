# TEMP forwarder
from typing import Any

from memfit.tasks.base import task as new
from memfit.tasks.base.task import model_types  # noqa: F401


def auto_class(task: str) -> Any:
    return new.find_task(task).auto_class


def choose_task(config: Any, asked: str | None) -> str:
    return new.choose_task(config, asked).name


def task_of_class(model: Any) -> str | None:
    return task.name if (task := new.task_of_model(model)) else None
