"""What windowed attention allocates: really on the CPU, and on simulated cards."""

import dataclasses
import gc
from itertools import accumulate

import pytest
import torch
from measuring import cpu_peak_bytes
from peak_memory import peak_bytes
from simulating import SIM, on, real_changes, simulated_changes
from slow_cases import slow
from small_configs import small_case
from windowed_models import batch, led, longformer

from memfit.core.catalogue import find_device
from memfit.estimation.estimator import forecast_job
from memfit.savers import windowed_attention
from memfit.savers.internals import TorchDispatchMode

pytestmark = pytest.mark.simulates

DROPOUT = {"attention_probs_dropout_prob": 0.1, "attention_dropout": 0.1}
both_models = pytest.mark.parametrize("build", [longformer, led])


def train(model, inputs):
    model(**inputs).loss.backward()
    model.zero_grad()


@both_models
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("fields", [{}, DROPOUT], ids=["no dropout", "dropout"])
def test_nothing_is_length_by_length(build, dense, fields):
    model, length = build(attention_window=32, num_hidden_layers=1, decoder_layers=1, **fields), 2048
    inputs = {name: rows[2:] for name, rows in batch(model, length, target_length=length).items()}
    windowed_attention.apply(model, dense=dense)
    with real_changes() as changes:
        train(model, inputs)
    assert max(changes) < length * length


@both_models
def test_a_wider_window_keeps_no_more_for_backward(build):
    def kept_bytes(window):
        model = build(attention_window=window, **DROPOUT)
        windowed_attention.apply(model)
        inputs = batch(model, 512)
        gc.collect()  # Or an earlier test's tensors may be released during this one.
        with real_changes() as changes:
            output = model(**inputs)
        assert output.loss.requires_grad
        return sum(changes)

    assert kept_bytes(512) == kept_bytes(16)


@pytest.mark.parametrize("fields", [{}, DROPOUT], ids=["no dropout", "dropout"])
def test_a_model_needs_a_third_of_the_memory(fields):
    model = longformer(attention_window=256, **fields)
    inputs = batch(model, 1024)
    plain_bytes = peak_bytes(lambda: train(model, inputs))
    windowed_attention.apply(model)
    assert peak_bytes(lambda: train(model, inputs)) < plain_bytes / 3


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


def simulated(card, build, length, dtype, **options):
    """A step's ops, its allocations and releases, and the kernels that it ran on."""
    with on(card) as simulation:
        model = build(attention_window=128, **DROPOUT).to(SIM)
        windowed_attention.apply(model, **options)
        inputs = {name: tensor.to(SIM) for name, tensor in batch(model, length).items()}
        with simulated_changes(simulation) as changes, torch.autocast(SIM, dtype), OpCounter() as ops:
            train(model, inputs)
        assert not simulation.assumptions
        return ops.count, changes, set(simulation.attention_kernels)


@both_models
@pytest.mark.parametrize("options", [{}, *slow({"dilation": (1, 2)}, {"dense": True})], ids=str)
@pytest.mark.parametrize(("card", "dtype"), [("p100", torch.float16), ("a100-80gb", torch.bfloat16)])
def test_a_card_runs_fused_kernels_in_as_many_ops_at_any_length(card, dtype, build, options):
    short_ops, short, _ = simulated(card, build, 512, dtype, **options)
    long_ops, long, kernels = simulated(card, build, 2048, dtype, **options)
    assert kernels == ({"efficient", "flash"} if build is led and card != "p100" else {"efficient"})
    assert long_ops == short_ops
    assert max(accumulate(long)) < 4 * max(accumulate(short))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["longformer", "led"])
@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ("windowed", {"global_tokens": 1}),
        ("windowed", {"global_tokens": "10%", "dilation": (2,), "precision": "amp-bf16"}),
        ("dense", {"global_tokens": 0}),
    ],
)
def test_the_prediction_is_the_cpus_peak(model_type, attention, options):
    case = small_case(model_type, seq=300, **options)
    recipe = dataclasses.replace(case.recipe, attention=attention)
    forecast = forecast_job(case.source, case.job, recipe, find_device("cpu"))
    assert forecast.peak_allocated_bytes == pytest.approx(cpu_peak_bytes(case.source, case.job, recipe), rel=0.005)


@both_models
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_waits_for_the_cycle_collector(build, backward):
    model = build(**DROPOUT)
    windowed_attention.apply(model)
    inputs = batch(model)
    gc.collect()
    gc.disable()
    try:
        with real_changes() as changes:
            train(model, inputs) if backward else model(**inputs)
    finally:
        gc.enable()
    assert sum(changes) == 0
