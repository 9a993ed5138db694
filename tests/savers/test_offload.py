import copy
import functools
import weakref

import pytest
import torch
import transformers
from bitsandbytes.optim import AdamW8bit
from savers_equivalence import small_model, train, worst_difference

import memfit
from memfit.models.parts import find_blocks
from memfit.savers import devices

OPTIMIZERS = {
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "foreach": functools.partial(torch.optim.Adam, foreach=True, amsgrad=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adafactor": functools.partial(transformers.Adafactor, lr=1e-3, relative_step=False, beta1=0.9),
    "8-bit": AdamW8bit,
}


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_each_block_input_leaves_and_returns_once(cpu_as_device, model_type):
    model, batch = small_model(model_type, dropout=True)
    assert worst_difference(train(model, batch), train(model, batch, offload="activations"))[0] < 1e-6
    steps, directions = 2, 2
    assert cpu_as_device.copies == steps * directions * len(find_blocks(model))


@pytest.mark.parametrize("offload", [(), "activations"])
def test_the_device_lets_go_of_a_block_input(cpu_as_device, offload):
    model, batch = small_model("llama")
    inputs = []
    model.model.layers[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    loss = memfit.apply(model, checkpointing=True, offload=offload)(**batch).loss
    assert (inputs[0]() is None) == bool(offload)
    loss.backward()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("step_in_backward", [False, True])
def test_the_update_is_the_same_to_the_bit(cpu_as_device, name, step_in_backward):
    model, batch = small_model("llama")
    offloaded = train(model, batch, OPTIMIZERS[name], offload="optimizer", step_in_backward=step_in_backward)
    assert worst_difference(train(model, batch, OPTIMIZERS[name]), offloaded)[0] == 0
    assert cpu_as_device.copies


def test_the_tests_notice_a_missing_wait(cpu_as_device, monkeypatch):
    model, batch = small_model("llama")
    monkeypatch.setattr(devices.Copy, "wait", lambda copy: copy.on_device)
    assert worst_difference(train(model, batch), train(model, batch, offload="optimizer"))[0] > 1


def test_nothing_moves_on_the_cpu(monkeypatch):
    model, batch = small_model("llama")
    monkeypatch.delattr(devices, "host_buffer")
    assert worst_difference(train(model, batch), train(model, batch, offload="activations,optimizer"))[0] < 1e-6


def test_a_scheduler_a_scaler_clipping_a_closure_and_resuming_work_as_ever(cpu_as_device):
    original, batch = small_model("llama")

    def run(**savers):
        model = copy.deepcopy(original)

        def make_optimizer():
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            if savers:
                memfit.apply(model, optimizer=optimizer, **savers)
            return optimizer

        optimizer, scaler = make_optimizer(), torch.amp.GradScaler("cpu")
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for factor in (1.0, torch.inf, 1.0):  # The scaler skips the second step.
            scaler.scale(model(**batch).loss * factor).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            assert all(weight.grad is not None for weight in model.parameters())
            optimizer.zero_grad()
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), make_optimizer()
        optimizer.load_state_dict(saved)
        assert optimizer.step(lambda: model(**batch).loss.backward() or 7) == 7
        memfit.remove(model)
        optimizer.step()
        return list(model.parameters()), optimizer.state_dict()["state"]

    torch.testing.assert_close(run(offload="optimizer"), run(), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_to_the_bit(cpu_as_device, name):
    def run(**savers):
        model, batch = small_model("llama")
        saved = None
        for _ in range(2):
            optimizer = OPTIMIZERS[name](model.parameters())
            if savers:
                memfit.apply(model, optimizer=optimizer, **savers)
            if saved:
                optimizer.load_state_dict(saved)
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            saved = copy.deepcopy(optimizer.state_dict())
        return list(model.parameters())

    torch.testing.assert_close(run(offload="optimizer"), run(), rtol=0, atol=0)


def test_it_trains_under_trainer(cpu_as_device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)  # It may be the simulated one.
    original, batch = small_model("llama")
    rows = [{name: tensor[row] for name, tensor in batch.items()} for row in range(2)]

    def run(**savers):
        model = copy.deepcopy(original)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
        if savers:
            memfit.apply(model, optimizer=optimizer, **savers)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_steps=1, report_to="none")
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
        return list(model.parameters())

    torch.testing.assert_close(run(offload="activations,optimizer", tile_tokens=100), run())
    assert cpu_as_device.copies
