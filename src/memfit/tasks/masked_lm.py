"""Predict hidden tokens from the text on both sides."""

from transformers.models.auto import modeling_auto

from memfit.tasks.base.task import Task


class MaskedLM(Task):
    auto_class = modeling_auto.AutoModelForMaskedLM
    model_classes = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    priority = 20  # Encoders have a causal head too.
    data_format = "masked-text"
    predicts_tokens = True


TASK = MaskedLM()
