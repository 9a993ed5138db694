"""Predict each token from those before it."""

from transformers.models.auto import modeling_auto

from memfit.tasks.base.task import Task


class CausalLM(Task):
    auto_class = modeling_auto.AutoModelForCausalLM
    model_classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    priority = 30
    data_format = "causal-text"
    predicts_tokens = True
    is_causal = True
    generates = True
    peft_task_type = "CAUSAL_LM"


TASK = CausalLM()
