import functools
import gc

import pytest
import torch
from peak_memory import peak_bytes
from savers_equivalence import small_model, train, worst_difference

import memfit


@pytest.fixture
def stepping():
    model, batch = small_model("llama")
    optimizer = torch.optim.AdamW(model.parameters())
    memfit.apply(model, optimizer=optimizer, step_in_backward=True)
    return model, optimizer, lambda: model(**batch).loss


@pytest.mark.parametrize("model_type", ["gpt2", "albert", "t5", "mixtral"])
def test_tied_and_shared_weights_are_updated_once_and_to_the_bit(model_type):
    model, batch = small_model(model_type, dropout=True)
    assert worst_difference(train(model, batch), train(model, batch, step_in_backward=True))[0] == 0


def test_the_gradients_never_all_exist():
    model, batch = small_model("llama", seq=4, set={"num_hidden_layers": 12, "hidden_size": 256})
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    weights_bytes = sum(weight.nbytes for weight in model.parameters())
    assert peak_bytes(step) > weights_bytes
    memfit.apply(model, optimizer=optimizer, step_in_backward=True)
    assert peak_bytes(step) < weights_bytes / 3


def test_a_loop_that_accumulates_is_stopped(stepping):
    _, _, loss = stepping
    loss().backward()
    with pytest.raises(memfit.InputError, match="cannot accumulate"):
        loss().backward()


@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
def test_a_loop_that_clips_is_stopped(stepping, clip):
    model, _, loss = stepping
    loss().backward()
    with pytest.raises(memfit.InputError, match="nothing can clip"):
        clip(model.parameters(), 1.0)


def test_a_schedule_works_unless_it_comes_between_backward_and_step(stepping):
    _, optimizer, loss = stepping
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loss().backward()
    optimizer.step()
    scheduler.step()
    loss().backward()
    scheduler.step()
    with pytest.raises(memfit.InputError, match="settings changed after backward"):
        optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_that_scales_the_loss_is_stopped(fused):
    model, batch = small_model("llama")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
    scaler.scale(memfit.apply(model, optimizer=optimizer, step_in_backward=True)(**batch).loss).backward()
    with pytest.raises(memfit.InputError, match="gradient scaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "clipping needs their total norm"),
        ({"max_grad_norm": 0, "grad_accum": 2}, "cannot accumulate"),
        ({"max_grad_norm": 0, "precision": "amp-fp16"}, "overflows"),
    ],
)
def test_a_job_that_needs_all_the_gradients_is_refused(options, reason):
    with pytest.raises(memfit.InputError, match=reason):
        memfit.estimate("gpt2", "t4", step_in_backward=True, **options)


def test_several_processes_are_refused(stepping, monkeypatch):
    _, _, loss = stepping
    value = loss()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(memfit.InputError, match="one process"):
        value.backward()


class Coupled(torch.optim.SGD):
    def step(self, closure=None):
        """It may do anything."""


@pytest.mark.parametrize("optimizer_class", [torch.optim.LBFGS, Coupled])
@pytest.mark.parametrize("savers", [{"step_in_backward": True}, {"offload": "optimizer"}], ids=str)
def test_an_optimizer_that_may_couple_parameters_is_refused(optimizer_class, savers):
    model, _ = small_model("llama")
    with pytest.raises(memfit.InputError, match=f"{optimizer_class.__name__} is not known"):
        memfit.apply(model, optimizer=optimizer_class(model.parameters()), **savers)


@pytest.mark.parametrize("told", [None, {"step_in_backward": True}, {"offload": "optimizer"}], ids=str)
def test_an_optimizer_that_was_replaced_updates_nothing(told):
    def run(saves):
        model, batch = small_model("llama")
        make_second = functools.partial(torch.optim.SGD, list(model.parameters()), lr=0.1)
        made_earlier = make_second() if told else None
        first = torch.optim.AdamW(model.parameters())

        def step(optimizer):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        if saves:
            memfit.apply(model, optimizer=first, step_in_backward=True)
        step(first)
        second = made_earlier or make_second()
        if saves and told:
            memfit.apply(model, optimizer=second, **told)
        step(second)
        step(second)
        return list(model.parameters())

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_optimizers_of_different_weights_both_step_in_backward_until_removed():
    model, batch = small_model("llama")
    optimizers = []
    for part in model.model.layers:
        optimizers.append(torch.optim.SGD(part.parameters()))
        memfit.apply(model, optimizer=optimizers[-1], step_in_backward=True)
    model(**batch).loss.backward()
    assert all(any(weight.grad is None for weight in part.parameters()) for part in model.model.layers)
    memfit.remove(model)(**batch).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("ending", ["removed", "dropped"])
def test_backward_changes_no_weight_afterwards(ending):
    model, batch = small_model("llama")
    optimizer = torch.optim.AdamW(model.parameters())
    memfit.apply(model, optimizer=optimizer, step_in_backward=True)
    if ending == "removed":
        memfit.remove(model)
    else:
        del optimizer
        gc.collect()
    before = [weight.clone() for weight in model.parameters()]
    model(**batch).loss.backward()
    assert all(map(torch.equal, before, model.parameters()))
    assert all(weight.grad is not None for weight in model.parameters())
