"""The six tasks: which a model has, and which it was saved for."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from memfit.core.errors import InputError
from memfit.core.job import Task
from memfit.models.config import has_remote_code

# In the order of preference, for a config that does not name its head.
_HEADS: dict[Task, str] = {
    "seq2seq": "Seq2SeqLM",
    "masked-lm": "MaskedLM",
    "causal-lm": "CausalLM",
    "image-classification": "ImageClassification",
    "sequence-classification": "SequenceClassification",
    "question-answering": "QuestionAnswering",
}


def auto_class(task: Task) -> Any:
    return getattr(transformers, f"AutoModelFor{_HEADS[task]}")


def model_types() -> list[str]:
    """Every architecture in transformers that has one of the tasks."""
    return sorted({model_type for task in _HEADS for model_type in _classes_by_model_type(task)})


def choose_task(config: Any, asked: Task | None) -> Task:
    classes = {task: names for task in _HEADS if (names := _class_names(config, task))}
    if not classes:
        raise InputError(
            f"{config.model_type} models have none of the tasks {', '.join(_HEADS)}. "
            "Size your own script instead: memfit estimate --device D -- python train.py"
        )
    if asked is not None and asked not in classes:
        raise InputError(f"--task: {config.model_type} models have no {asked} head. Choose from: {', '.join(classes)}.")
    saved_for = next((task for task, names in classes.items() if set(names) & set(config.architectures or ())), None)
    if not (asked or saved_for) and list(classes) == ["causal-lm"] and getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"{config.model_type} models have an encoder that none of memfit's tasks runs. "
            "--task causal-lm sizes the decoder alone."
        )
    return asked or saved_for or next(iter(classes))


def task_of_class(model: Any) -> Task | None:
    """The task whose head a live model has."""
    names = {each.__name__ for each in type(model).__mro__}
    return next((task for task in _HEADS if names & set(_class_names(model.config, task))), None)


def _class_names(config: Any, task: Task) -> tuple[str, ...]:
    if task == "seq2seq" and not getattr(config, "is_encoder_decoder", False):
        return ()  # transformers files some audio decoders there.
    if has_remote_code(config):
        reference = config.auto_map.get(auto_class(task).__name__)
        return (reference.rpartition(".")[2],) if reference else ()
    names = _classes_by_model_type(task).get(config.model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


def _classes_by_model_type(task: Task) -> dict[str, Any]:
    head = task.replace("seq2seq", "seq-to-seq-causal-lm").replace("-", "_").upper()
    return getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
