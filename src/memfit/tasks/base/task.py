"""The `Task` type, and how a job's task is found. A new task is a file in `tasks/` whose `TASK` is an instance."""

from collections.abc import Mapping
from typing import Any

from memfit.core.errors import InputError
from memfit.core.job import TASKS, Job
from memfit.models.config import has_remote_code
from memfit.models.positions import default_length
from memfit.tasks.base.batches import IGNORED_LABEL, Batch, text_example
from memfit.tasks.base.metrics import Evaluation, Scorer


class Task:
    """Only `auto_class` and `model_classes` are required. The defaults suit a model that reads a row of tokens."""

    auto_class: Any
    model_classes: Mapping[str, str | tuple[str, ...]]
    """transformers' table for the auto class: the names of the classes for each model type."""
    priority: int | None = None
    """Without --task, the lowest that suits the model is chosen. None is never chosen. It is not inherited."""
    data_format: str | None = None
    """How `memfit.data` reads and batches its examples. Without one, a task can be sized but not trained."""
    lengths: Mapping[str, str] = {"seq": "input_ids"}
    """The lengths that a job has, each with the input whose last dimension it is."""
    predicts_tokens = False
    """Its logits are as wide as the vocabulary, and its loss is a mean over tokens."""
    is_causal = False
    """No token attends to a later one, so padding on the right needs no mask."""
    generates = False
    finds_end_by_padding = False
    """The model locates each row's last token by the config's pad_token_id."""
    has_new_head = False
    """Pretrained models lack its last layer, so LoRA trains that layer whole."""
    peft_task_type: str | None = None

    def __init__(self) -> None:
        self.name = type(self).__module__.rpartition(".")[2].replace("_", "-")
        self.priority = vars(type(self)).get("priority")

    def class_names(self, config: Any) -> tuple[str, ...]:
        """The model's classes that have this task's head."""
        if has_remote_code(config):
            reference = config.auto_map.get(self.auto_class.__name__)
            return (reference.rpartition(".")[2],) if reference else ()
        names = self.model_classes.get(config.model_type, ())
        return (names,) if isinstance(names, str) else tuple(names)

    def suits(self, config: Any) -> bool:
        return bool(self.class_names(config))

    def prepare_config(self, config: Any) -> None:
        """Set what the head needs, before the model is built."""

    def default_lengths(self, model: Any) -> dict[str, int]:
        return {name: default_length(name, model) for name in self.lengths}

    def default_global_attention(self, job: Job) -> str:
        """What Longformer does without --global-tokens, as the end of a sentence."""
        return "no token is global, as when the model gets no global mask."

    def worst_example(self, job: Job, config: Any) -> Batch:
        """The inputs and labels that need the most memory at the job's lengths, with no batch dimension."""
        return text_example(job, config)

    def worst_batch(self, job: Job, config: Any, size: int) -> Batch:
        """Its rows are views of one example, so it takes almost no RAM."""
        return {name: row.expand(size, *row.shape) for name, row in self.worst_example(job, config).items()}

    def forward(self, model: Any, /, **inputs: Any) -> Any:
        """The model's output, whose `loss` is trained on. Override it for a loss that the model does not compute."""
        return model(**inputs)

    def count_targets(self, batch: Batch) -> int:
        """The number of terms that the loss is the mean of."""
        if not self.predicts_tokens:
            return len(next(iter(batch.values())))
        labels = batch["labels"][:, 1:] if self.is_causal else batch["labels"]
        return int((labels != IGNORED_LABEL).sum())

    def scorer(self, evaluation: Evaluation) -> Scorer | None:
        """For metrics besides the loss."""
        return None


def find_task(name: str) -> Task:
    return TASKS[name]


def task_of(job: Job) -> Task:
    assert job.task is not None, "The job has not been resolved."
    return find_task(job.task)


def inferable_tasks() -> list[Task]:
    """Those that may be chosen without --task, in the order of their priority."""
    tasks = [task for task in TASKS.values() if task.priority is not None]
    return sorted(tasks, key=lambda task: task.priority or 0)


def choose_task(config: Any, asked: str | None) -> Task:
    """The one that was asked for, or else the one that the model was saved for, or else the first that suits it."""
    if asked is not None and find_task(asked).suits(config):
        return find_task(asked)
    tasks = [task for task in inferable_tasks() if task.suits(config)]
    if not tasks:
        raise InputError(
            f"{config.model_type} models have none of the tasks {', '.join(TASKS)}. "
            "Size your own script instead: memfit estimate --device D -- python train.py"
        )
    if asked is not None:
        names = ", ".join(name for name, task in TASKS.items() if task.suits(config))
        raise InputError(f"--task: {config.model_type} models have no {asked} head. Choose from: {names}.")
    saved_for = [task for task in tasks if set(task.class_names(config)) & set(config.architectures or ())]
    if not saved_for and all(task.is_causal for task in tasks) and getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"{config.model_type} models have an encoder that none of memfit's tasks runs. "
            f"--task {tasks[0].name} sizes the decoder alone."
        )
    return (saved_for or tasks)[0]


def task_of_model(model: Any) -> Task | None:
    """The task whose head a live model has."""
    names = {each.__name__ for each in type(model).__mro__}
    return next((task for task in inferable_tasks() if names & set(task.class_names(model.config))), None)


def model_types() -> list[str]:
    """Every architecture in transformers that has one of the tasks."""
    return sorted({model_type for task in inferable_tasks() for model_type in task.model_classes})
