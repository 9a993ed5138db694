import copy
import functools
import pickle

import pytest
import torch
from savers_equivalence import TOLERANCE, small_model, train, worst_difference
from slow_cases import slow
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import memfit
from memfit.savers import lean_dropout, recompute, tiled_attention


def lean():
    return recompute.under_mode(lean_dropout._LeanDropoutMode)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("probability", [0.1, 0.5, 0.97])
def test_it_drops_the_share_asked_for_and_keeps_a_byte_an_element(probability, dtype):
    ones, saved = torch.ones(1001, 999, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each), lean():
        output = functional.dropout(ones, probability)
    assert (output == 0).float().mean().item() == pytest.approx(probability, abs=0.002)
    assert output.max().item() == pytest.approx(1 / (1 - probability), rel=0.004)
    assert [each.nbytes for each in saved] == [ones.numel()]
    assert torch.equal(torch.autograd.grad(output.sum(), ones)[0], output)


@pytest.mark.parametrize("options", [{"p": 0.0}, {"p": 1.0}, {"training": False}, {"inplace": True}], ids=str)
def test_other_calls_are_left_to_pytorch(options):
    torch.manual_seed(0)
    expected = functional.dropout(torch.ones(99), **options)
    torch.manual_seed(0)
    with lean():
        assert torch.equal(functional.dropout(torch.ones(99), **options), expected)


SEEN = (torch.arange(70) >= 3).expand(2, 1, 70, 70).tril()  # The first three queries see no key.
CALLS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 1.0},
    "left-padded": {"attn_mask": SEEN},
    "biased": {"attn_mask": torch.linspace(0, 2, 70).masked_fill(~SEEN, -torch.inf)},
    "learned": {"attn_mask": torch.linspace(0, 2, 4 * 70 * 70).sin().view(1, 4, 70, 70).requires_grad_()},
    "learned by key": {"attn_mask": torch.linspace(0, 2, 2 * 70).view(2, 1, 1, 70).requires_grad_()},
    "grouped": {"enable_gqa": True},
}


@pytest.mark.parametrize("call", CALLS)
def test_attention_equals_pytorchs_given_the_same_mask(call, monkeypatch):
    """Every third key is dropped, which is the same as zeroing its value."""
    kept = (torch.arange(70) % 3 > 0).float()
    monkeypatch.setattr(
        tiled_attention, "dropout_mask", lambda like, *_: kept[: like.shape[-1]].expand_as(like).clone()
    )
    heads = 2 if call == "grouped" else 4
    query, key, value = inputs = [torch.randn(2, count, 70, 8, requires_grad=True) for count in (4, heads, heads)]
    inputs = [*inputs, CALLS[call]["attn_mask"]] if "learned" in call else inputs
    expected = functional.scaled_dot_product_attention(query, key, value * kept[:, None] / 0.75, **CALLS[call])
    with lean():
        output = functional.scaled_dot_product_attention(query, key, value, dropout_p=0.25, **CALLS[call])
    gradient = torch.randn_like(output)
    ours, theirs = ((each, *torch.autograd.grad(each, inputs, gradient)) for each in (output, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["gpt2", "bart", *slow("bert", "t5", "longformer")])
@pytest.mark.parametrize("savers", [{"checkpoint_blocks": "1"}, {"checkpoint_mode": "selective"}], ids=str)
def test_checkpointing_draws_the_same_masks_again(model_type, savers):
    model, batch = small_model(model_type, dropout=True)
    alone = train(model, batch, lean_dropout=True)
    assert worst_difference(alone, train(model, batch, lean_dropout=True, **savers))[0] < TOLERANCE
    assert worst_difference(alone, train(model, batch))[0] > TOLERANCE


def dropping(forward):
    return lambda hidden: functional.dropout(forward(hidden), 0.5)


def slope_and_gradient(model, batch):
    """Along the gradient, with the same masks in every pass. They agree only if backward used those masks too."""
    model.double()

    def loss():
        torch.manual_seed(0)
        return model(**batch).loss

    loss().backward()
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights]).item()
    ends = []
    for step in (1e-3, -2e-3):
        for weight in weights:
            weight.data.add_(weight.grad, alpha=step / norm)
        ends.append(loss().item())
    return (ends[0] - ends[1]) / 2e-3, norm


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("savers", [{}, {"tile_tokens": 50}, {"checkpointing": True}], ids=str)
def test_a_users_checkpoint_around_parts_of_a_block(reentrant, savers):
    model, batch = small_model("gpt2", dropout=True, set={"resid_pdrop": 0.5})
    memfit.apply(model, lean_dropout=True, **savers)
    for block in model.transformer.h:
        block.mlp.forward = functools.partial(checkpoint, dropping(block.mlp.forward), use_reentrant=reentrant)
    slope, norm = slope_and_gradient(model, batch)
    assert slope == pytest.approx(norm, rel=2e-3)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_a_users_checkpoint_around_whole_blocks(model_type, reentrant):
    model, batch = small_model(model_type, dropout=True)
    alone = train(model, batch, lean_dropout=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert worst_difference(alone, train(model, batch, lean_dropout=True))[0] < TOLERANCE


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_stays_lean_in_a_users_checkpoint(reentrant):
    def gradients(checkpoints):
        model, batch = small_model("gpt2", dropout=True)
        memfit.apply(model, lean_dropout=True)
        for block in model.transformer.h if checkpoints else ():
            block.mlp.forward = functools.partial(checkpoint, block.mlp.forward, use_reentrant=reentrant)
        model(**batch).loss.backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("model_type", ["gpt2", "t5", "bart"])
def test_tiles_draw_the_same_masks_again(model_type, monkeypatch):
    """With one tile, forward draws what it draws with none."""
    model, batch = small_model(
        model_type, dropout=True, set={"activation_dropout": 0.1} if model_type == "bart" else {}
    )
    alone = train(model, batch, lean_dropout=True)
    assert worst_difference(alone, train(model, batch, lean_dropout=True, tile_tokens=10**6))[0] < TOLERANCE
    if model_type == "bart":  # Its dropout is a function, where the others' are modules that enter the mode again.
        monkeypatch.setattr(recompute, "under_mode", lambda _: torch.enable_grad(), raising=True)
        assert worst_difference(alone, train(model, batch, lean_dropout=True, tile_tokens=10**6))[0] > TOLERANCE


def test_it_changes_one_instance_in_training_and_comes_off():
    model, batch = small_model("bert", dropout=True)
    plain, changed = copy.deepcopy(model), pickle.loads(pickle.dumps(memfit.apply(model, lean_dropout=True)))

    def loss(each):
        torch.manual_seed(0)
        return each(**batch).loss.item()

    assert loss(changed) == loss(model) != loss(plain) == loss(memfit.remove(model))
    assert loss(changed.eval()) == loss(plain.eval())


def test_on_a_card_it_does_nothing_and_says_so():
    job = {"batch": 1, "seq": 64, "set": {"n_layer": 1}}
    plain, asked = memfit.estimate("gpt2", "t4", **job), memfit.estimate("gpt2", "t4", lean_dropout=True, **job)
    assert asked.peak_allocated_bytes == plain.peak_allocated_bytes
    assert any("--lean-dropout changes nothing" in text for text in asked.warnings)
