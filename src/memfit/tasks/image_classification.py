"""Give an image a class or a number."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.models.auto import modeling_auto

from memfit.core.job import Job
from memfit.tasks.base.batches import Batch
from memfit.tasks.base.metrics import Evaluation, Scorer
from memfit.tasks.base.task import Task
from memfit.tasks.sequence_classification import class_label, label_scorer


class ImageClassification(Task):
    auto_class = modeling_auto.AutoModelForImageClassification
    model_classes = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    priority = 40
    data_format = "labelled-images"
    lengths: Mapping[str, str] = {"image_size": "pixel_values"}
    has_new_head = True

    def worst_example(self, job: Job, config: Any) -> Batch:
        assert job.image_size is not None
        channels = getattr(getattr(config, "vision_config", config), "num_channels", 3)
        line = torch.linspace(-1, 1, job.image_size, dtype=config.dtype or torch.float32)
        return {"pixel_values": line.expand(channels, job.image_size, -1), "labels": class_label(config)}

    def scorer(self, evaluation: Evaluation) -> Scorer:
        return label_scorer(evaluation.config)


TASK = ImageClassification()
