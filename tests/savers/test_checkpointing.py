import functools
from collections import Counter

import pytest
import torch
from peak_memory import peak_bytes
from savers_equivalence import TOLERANCE, small_model, train, worst_difference
from slow_cases import slow
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import memfit
from memfit.core.options import chosen_blocks
from memfit.models.parts import find_blocks
from memfit.savers import checkpointing


@pytest.mark.parametrize("model_type", ["gpt2", "t5", *slow("llama", "bert", "longformer", "mixtral")])
@pytest.mark.parametrize("savers", [{"checkpoint_blocks": "1"}, {"checkpoint_mode": "selective"}], ids=str)
def test_results_stay_with_dropout_on(model_type, savers):
    model, batch = small_model(model_type, dropout=True)
    assert worst_difference(train(model, batch), train(model, batch, **savers))[0] < TOLERANCE


def test_a_model_whose_config_asks_for_a_cache_trains_as_without_one():
    model, batch = small_model("llama", set={"use_cache": True})
    assert worst_difference(train(model, batch), train(model, batch, checkpoint_blocks=[1]))[0] < TOLERANCE


@pytest.mark.parametrize(("choice", "expected"), [([0, 3], {0, 3}), ("1-2", {1, 2}), ("50%", {0, 1}), (0, {0})])
def test_only_the_chosen_blocks_run_twice(choice, expected):
    model, batch = small_model("bart")
    runs = Counter()
    for number, block in enumerate(find_blocks(model)):
        block.fc1.register_forward_pre_hook(lambda *_, number=number: runs.update([number]))
    memfit.apply(model, checkpoint_blocks=choice)(**batch).loss.backward()
    assert runs == {number: 1 + (number in expected) for number in range(4)}


@pytest.mark.parametrize("choice", ["", [], "3-1", "-1", "first", "0%", "120%", "1,50%", True, 1.5])
def test_a_malformed_choice_is_refused(choice):
    with pytest.raises(memfit.InputError, match="--checkpoint-blocks"):
        memfit.Recipe(checkpoint_blocks=choice)


def test_a_block_that_the_model_lacks_is_refused():
    assert chosen_blocks("1%", 4) == {0}
    with pytest.raises(memfit.InputError, match=r"--checkpoint-blocks: there is no block 2\. The model has 2"):
        memfit.apply(small_model("llama")[0], checkpoint_blocks="0-2")


def test_selective_lies_between_in_memory_and_repeats_no_matmul():
    def cost(**savers):
        model, batch = small_model("llama", set={"num_hidden_layers": 6})
        model = memfit.apply(model, **savers) if savers else model
        with FlopCounterMode(display=False) as counter:
            model(**batch).loss.backward()
        return peak_bytes(lambda: model(**batch).loss.backward()), counter.get_total_flops()

    plain, some, full = cost(), cost(checkpoint_mode="selective"), cost(checkpointing=True)
    assert full[0] < some[0] < 0.7 * plain[0]
    assert plain[1] == some[1] < full[1]


def selectively(function, *inputs):
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=checkpointing._selective_contexts)


def gradient(run, backwards=1):
    torch.manual_seed(0)
    hidden = torch.randn(2, 5, 8, requires_grad=True)
    loss = run(hidden).square().sum()
    return [torch.autograd.grad(loss, hidden, retain_graph=True) for _ in range(backwards)]


def test_a_matmul_result_that_is_overwritten_is_computed_again():
    weight = torch.randn(8, 8)

    def block(hidden):
        return torch.nn.functional.linear(hidden, weight).div_(3).sin()

    torch.testing.assert_close(gradient(functools.partial(selectively, block), 2), gradient(block, 2))


def test_dropout_after_a_kept_random_op_draws_the_same_mask(monkeypatch):
    """On a GPU the kept op is fused attention with dropout. The CPU's takes none, so another stands in."""
    monkeypatch.setattr(checkpointing, "_KEPT_OPS", {"native_dropout"})

    def block(hidden):
        return torch.nn.functional.dropout(torch.native_dropout(hidden, 0.5, True)[0], 0.5).sin()

    torch.testing.assert_close(gradient(functools.partial(selectively, block)), gradient(block))


def test_switching_it_on_again_keeps_the_chosen_blocks_and_mode():
    model, _ = small_model("llama")
    layers = memfit.apply(model, checkpoint_blocks="0", checkpoint_mode="selective").model.layers
    function = layers[0]._gradient_checkpointing_func
    model.gradient_checkpointing_disable()
    assert not model.is_gradient_checkpointing
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert [layer.gradient_checkpointing for layer in layers] == [True, False]
    assert layers[0]._gradient_checkpointing_func is function
    memfit.remove(model).gradient_checkpointing_enable()
    assert layers[1].gradient_checkpointing


def test_removal_restores_the_checkpointing_that_the_user_had():
    model, _ = small_model("llama")
    model.gradient_checkpointing_enable()
    function = model.model.layers[1]._gradient_checkpointing_func
    memfit.remove(memfit.apply(model, checkpoint_blocks="0"))
    assert model.model.layers[1].gradient_checkpointing
    assert model.model.layers[1]._gradient_checkpointing_func is function
    assert len(model.get_input_embeddings()._forward_hooks) == 1
