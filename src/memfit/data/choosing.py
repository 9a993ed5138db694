"""Choose the task from what the data holds and which heads the model has."""

from itertools import islice
from typing import Any

from memfit.core.errors import InputError
from memfit.core.job import Task
from memfit.data.records import Chat, Labelled, Pair, Picture, Question, Text
from memfit.tasks.task import choose_task

_KINDS: dict[type, tuple[str, tuple[Task, ...]]] = {
    Text: ("plain text", ("masked-lm", "causal-lm")),
    Chat: ("chats", ("causal-lm",)),
    Pair: ("sources and targets", ("seq2seq", "causal-lm")),
    Question: ("questions about contexts", ("question-answering", "seq2seq")),
    Labelled: ("labelled texts", ("sequence-classification",)),
    Picture: ("images", ("image-classification",)),
}


def task_for(name: str, source: Any, config: Any) -> tuple[Task, str]:
    """The task, and a note that says why."""
    usual = choose_task(config, None)
    try:
        described, tasks = _KINDS[source.kind(None)]
    except InputError:
        source.kind(usual)  # Columns that say nothing by themselves may serve the model's own task.
        return usual, f"The task is {usual}, the model's own. --task chooses another."
    possible = [task for task in tasks if _suits(config, task)]
    if not possible and "seq2seq" in tasks and _holds_classes(source, config):
        described, possible = "labelled texts", ["sequence-classification"]
    if not possible:
        raise InputError(
            f"{name} holds {described}, which {config.model_type} models cannot be trained on: that takes "
            f"{' or '.join(tasks)}. Choose another model, or give --task and name the columns to read it another way."
        )
    task = usual if usual in possible else possible[0]
    return task, f"The task is {task}, since {name} holds {described}. --task chooses another."


def is_encoder(config: Any) -> bool:
    """BERT's family has a causal head, but attends both ways unless its config says that it is a decoder."""
    return _has_head(config, "masked-lm") and getattr(config, "is_decoder", None) is False


def _holds_classes(source: Any, config: Any) -> bool:
    """By its name, a column that --label-column gives may be a target. Labels repeat, and translations do not."""
    task: Task = "sequence-classification"
    try:
        source.kind(task)
    except InputError:
        return False
    labels = [record.label for record in islice(source.records(task), 1000)]
    return _has_head(config, task) and len(set(labels)) <= len(labels) / 2


def _suits(config: Any, task: Task) -> bool:
    if task == "causal-lm" and (is_encoder(config) or getattr(config, "is_encoder_decoder", False)):
        return False
    return _has_head(config, task)


def _has_head(config: Any, task: Task) -> bool:
    try:
        return choose_task(config, task) == task
    except InputError:
        return False
