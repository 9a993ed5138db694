"""What changes between forward and backward must not reach what is recomputed."""

import copy

import peft
import pytest
import torch
from savers_equivalence import small_model

import memfit

TILING = {"tile_tokens": 100}
RECOMPUTING = [TILING, {"checkpointing": True}, TILING | {"checkpoint_mode": "selective"}]


def with_adapters(model):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", copy.deepcopy(config))
    return model


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same(run, model, savers):
    expected = run(copy.deepcopy(model))
    assert expected
    torch.testing.assert_close(run(memfit.apply(model, **savers)), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("savers", RECOMPUTING, ids=str)
def test_evaluation_mode_before_backward(savers):
    model, batch = small_model("bert", dropout=True)
    memfit.apply(model, **savers)

    def run(training):
        twin = copy.deepcopy(model)
        torch.manual_seed(0)
        loss = twin(**batch).loss
        twin.train(training)
        loss.backward()
        assert {module.training for module in twin.modules()} == {training}
        return gradients(twin)

    torch.testing.assert_close(run(False), run(True))


@pytest.mark.parametrize("savers", RECOMPUTING, ids=str)
def test_two_adapters_in_one_backward(savers):
    model, batch = small_model("llama")

    def run(model):
        first = model(**batch).loss
        model.set_adapter("other")
        second = model(**batch).loss
        model.base_model.set_adapter(["default", "other"])
        (first + second).backward()
        return gradients(model)

    assert_same(run, with_adapters(model), savers)


@pytest.mark.parametrize("savers", [*RECOMPUTING, {"attention": "windowed"}], ids=str)
def test_backward_after_the_adapters_are_enabled_again(savers):
    model, batch = small_model("longformer")
    ids = batch.pop("input_ids")
    batch["global_attention_mask"] = torch.zeros_like(ids).index_fill(1, torch.tensor([0]), 1)

    def run(model):
        embeddings = model.get_input_embeddings()(ids).detach().requires_grad_()
        with model.disable_adapter():
            loss = model(inputs_embeds=embeddings, **batch).loss
        loss.backward()
        assert any(weight.requires_grad for weight in model.parameters())
        return {"embeddings": embeddings.grad, **gradients(model)}

    assert_same(run, with_adapters(model), savers)


def with_other_weights(batch):
    """They are made from the model's own, as in meta-learning, and two calls share one backward."""

    def run(model):
        own = dict(model.named_parameters())
        loss = 0
        for factor in (1.5, 0.5):
            tensors = {name: factor * weight for name, weight in own.items()}
            loss += torch.func.functional_call(model, tensors, (), batch).loss
        loss.backward()
        assert all(weight is own[name] for name, weight in model.named_parameters())
        return gradients(model)

    return run


@pytest.mark.parametrize("savers", [*RECOMPUTING, {"offload": "activations"}, {"loss": "chunked"}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "bart"])
def test_the_weights_of_a_functional_call(cpu_as_device, model_type, savers):
    model, batch = small_model(model_type)
    assert_same(with_other_weights(batch), model, savers)


def test_global_attention_uses_the_weights_of_a_functional_call():
    model, batch = small_model("longformer")
    batch["global_attention_mask"] = torch.zeros_like(batch["input_ids"]).index_fill(1, torch.tensor([0]), 1)
    assert_same(with_other_weights(batch), model, {"attention": "windowed"})


@pytest.mark.parametrize("savers", RECOMPUTING, ids=str)
def test_buffers_and_weights_that_are_made_from_each_other(savers):
    model, batch = small_model("llama")
    mlp = model.model.layers[0].mlp
    frozen = mlp.down_proj.weight.detach()
    del mlp.down_proj.weight
    mlp.down_proj.register_buffer("weight", frozen)

    def run(model):
        gate = model.model.layers[0].mlp.gate_proj.weight
        tensors = {"model.layers.0.mlp.up_proj.weight": 2 * gate, "model.layers.0.mlp.down_proj.weight": 3 * frozen}
        torch.func.functional_call(model, tensors, (), batch).loss.backward()
        return gradients(model)

    assert_same(run, model, savers)


def test_a_tiled_weights_hook_runs_once():
    model, batch = small_model("llama")

    def run(model):
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient / 2)
        model(**batch).loss.backward()
        return gradients(model)

    assert_same(run, model, TILING)


@pytest.mark.slow
@pytest.mark.parametrize("savers", [TILING, {"checkpointing": True}], ids=str)
def test_the_backbone_compiles(savers):
    model, batch = small_model("llama")
    torch.compiler.reset()

    def run(model):
        model.model.compile(backend="eager")
        model(**batch).loss.backward()
        return gradients(model)

    assert_same(run, model, savers)
