"""Predictions against the CPU allocator's own figures."""

import dataclasses
import random
from itertools import accumulate

import pytest
import torch
import transformers
from measuring import cpu_peak_bytes
from scripting import really
from simulating import real_changes
from small_configs import WRITTEN_FOR_TRANSFORMERS, small_case

from memfit import InputError
from memfit.core.catalogue import find_device
from memfit.estimation.estimator import forecast_job
from memfit.estimation.findings import unverified_architectures
from memfit.tasks.base.task import model_types

pytestmark = pytest.mark.simulates

NAMED = ["llama", "gpt2", "bert", "t5", "bart", "vit", "longformer", "led"]
SAMPLE = random.Random(0).sample(sorted(set(model_types()) - set(NAMED) - set(unverified_architectures())), 16)
SLOW = {"gemma2", "hrm_text", "led", "longformer", "mamba", "swin", "t5"}


def marked(model_types):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in model_types]


def predicted_bytes(case):
    return forecast_job(case.source, case.job, case.recipe, find_device("cpu")).peak_allocated_bytes


def check(model_type, recipe=None, **options):
    case = small_case(model_type, **options)
    case = dataclasses.replace(case, recipe=dataclasses.replace(case.recipe, **recipe or {}))
    measured_bytes = cpu_peak_bytes(case.source, case.job, case.recipe)
    assert predicted_bytes(case) == pytest.approx(measured_bytes, rel=0.005)


@pytest.mark.parametrize("model_type", marked([*NAMED, "mixtral", "mamba", "gemma2"]))
@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "amp-bf16", "recipe": {"checkpointing": True, "grad_accum": 2}}],
    ids=["defaults", "amp-checkpointing"],
)
def test_families(model_type, options):
    check(model_type, **options)


@pytest.mark.parametrize("model_type", ["longformer", "led"])
@pytest.mark.parametrize("global_tokens", [0, 1, "10%"])
def test_global_tokens(model_type, global_tokens):
    check(model_type, global_tokens=global_tokens, seq=200)


@pytest.mark.parametrize("model_type", ["bert", "llama", "bart", "longformer"])
@pytest.mark.parametrize("task", ["sequence-classification", "question-answering"])
def test_tasks(model_type, task):
    check(model_type, task=task)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16", "lora": 4, "padding": "none"},
        {"precision": "amp-fp16", "keep_outputs": True},
        {"lora": 4, "lora_dropout": 0.1, "keep_previous_output": True},
        {"optimizer": "adafactor", "seq": 8},
        {"optimizer": "sgd", "optimizer_arg": "momentum=0.9", "seq": 8},
        {"optimizer_arg": "amsgrad=true", "seq": 8, "recipe": {"optimizer_impl": "foreach"}},
        {"optimizer": "adam", "max_grad_norm": 0, "seq": 8},
        {"recipe": {"attention": "eager"}},
    ],
    ids=str,
)
def test_flags(options):
    check("llama", **options)


@pytest.mark.parametrize("model_type", marked(SAMPLE))
def test_a_sample_of_other_architectures(model_type):
    try:
        case = small_case(model_type)
        measured_bytes = cpu_peak_bytes(case.source, case.job, case.recipe)
    except InputError as error:
        if transformers.__version__ == WRITTEN_FOR_TRANSFORMERS:
            raise
        pytest.skip(f"its small config is written for another release of transformers: {error}")
    assert predicted_bytes(case) == pytest.approx(measured_bytes, rel=0.01)


@pytest.mark.slow
def test_evaluation_with_generation():
    check("t5", eval_batch=16, eval_examples=64, eval_generate=8, eval_beams=2)


def trainer_peak_bytes(case, folder):
    """Meant for a process of its own: once the simulated device exists, Trainer takes it for the accelerator."""
    ids = torch.arange(5, 5 + case.job.seq)
    mask = (torch.arange(case.job.seq) < case.job.seq - 1).long()
    rows = [{"input_ids": ids, "attention_mask": mask, "labels": ids}] * case.job.eval_examples
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=case.recipe.batch,
        per_device_eval_batch_size=case.job.eval_batch,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    with real_changes() as training:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**case.source.fields))
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, compute_metrics=lambda _: {})
        trainer.train()
    with real_changes() as evaluation:
        trainer.evaluate(rows)
    return max(accumulate(training)), max(accumulate(training + evaluation))


@pytest.mark.slow
def test_the_default_job_needs_what_the_real_trainer_needs(tmp_path):
    case = small_case("llama", eval_batch=4, eval_examples=40)
    training_bytes, with_evaluation_bytes = really(trainer_peak_bytes, case, tmp_path)
    training_only = dataclasses.replace(case, job=dataclasses.replace(case.job, eval_batch=None, eval_examples=None))
    assert predicted_bytes(training_only) == pytest.approx(training_bytes, rel=0.01)
    assert predicted_bytes(case) == pytest.approx(with_evaluation_bytes, rel=0.01)
    assert with_evaluation_bytes > 2 * training_bytes
