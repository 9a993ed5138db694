"""Helpers for the tests of the chunked loss."""

import copy

import torch
from small_configs import small_config

from memfit import Job, Recipe
from memfit.models.sources import ModelSource
from memfit.savers import chunked_loss
from memfit.tasks.base.resolve import resolve

WORDS, ROWS, SEQ = 509, 3, 21


def small_model(model_type="llama", task="causal-lm", **fields):
    """Its biases are random, as initialisation would leave them at zero, where a lost one does not show."""
    torch.manual_seed(0)
    config = small_config(model_type) | {"vocab_size": WORDS} | fields
    job = Job(model_type, task=task, seq=SEQ, target_seq=SEQ if task == "seq2seq" else None)
    model = resolve(ModelSource(config), job, Recipe()).build_model()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and tensor.is_floating_point():
            tensor.normal_(std=0.3)
    return model


def with_saver(plain, **options):
    saved = copy.deepcopy(plain)
    chunked_loss.apply(saved, **options)
    return saved


def batch(ignored=0.3, rows=ROWS, seq=SEQ):
    generator = torch.Generator().manual_seed(1)
    ids, labels = torch.randint(3, 400, (2, rows, seq), generator=generator)
    return {"input_ids": ids, "labels": labels.where(torch.rand(rows, seq, generator=generator) >= ignored, -100)}


def own_loss(model, **extra):
    return model(**batch() | extra).loss


def results(model, loss_of=own_loss):
    """The loss and every gradient, with dropout seeded."""
    torch.manual_seed(2)
    model.zero_grad()
    loss = loss_of(model)
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def error(ours, expected):
    """The largest relative error. A gradient that is zero but for rounding is held to the size of the largest."""
    assert {name: (t.dtype, t.shape) for name, t in ours.items()} == {
        n: (t.dtype, t.shape) for n, t in expected.items()
    }
    floor = 1e-3 * max(tensor.double().norm() for name, tensor in expected.items() if name != "loss")
    errors = [
        (ours[name].double() - t.double()).norm() / t.double().norm().clamp(floor) for name, t in expected.items()
    ]
    return torch.stack(errors).max().item()


def assert_same(plain, loss_of=own_loss, tolerance=1e-4, **options):
    assert error(results(with_saver(plain, **options), loss_of), results(plain, loss_of)) < tolerance


def is_deferred(logits):
    return hasattr(logits, "record") and logits.record.value is None
