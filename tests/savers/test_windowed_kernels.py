"""What transformers cannot be compared on: dilation, dropout, and lengths that it would pad."""

import functools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from windowed_models import batch, longformer

from memfit.savers import sliding_window, windowed_attention
from memfit.savers.internals import has_hooks
from memfit.savers.sliding_window import GlobalTokens, Window

KERNELS = pytest.mark.parametrize(
    "attend", [sliding_window.attend_in_window, sliding_window.attend_in_blocks], ids=["tiles", "fused"]
)


def problem(length, reach, dilation=1, head_dim=4):
    torch.manual_seed(length)
    states = [torch.randn(3, length, 2, head_dim, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    is_token = torch.rand(3, length) < 0.9
    is_token[1, length // 2 :] = is_token[2, : length // 3] = False
    is_global = is_token & (torch.rand(3, length) < torch.tensor([[0.1], [0], [0.03]]))
    tokens = GlobalTokens.find(is_global) if is_global.any() else None
    return states, Window(reach, dilation, is_token & ~is_global, tokens), is_global


def by_definition(query, key, value, window, is_global):
    distance = torch.arange(query.shape[1])[:, None] - torch.arange(query.shape[1])
    near = (distance % window.dilation == 0) & (distance.abs() <= window.reach * window.dilation)
    visible = (near & window.is_local[:, None]) | is_global[:, None]
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    return scaled_dot_product_attention(query, key, value, visible[:, None]).transpose(1, 2)


def assert_same_with_gradients(actual, expected, states):
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, states, gradient) for output in (actual, expected)))


@KERNELS
@pytest.mark.parametrize("dilation", [1, 2, 7, 1000])
@pytest.mark.parametrize(("length", "reach"), [(1, 4), (65, 1), (301, 20), (400, 130), (50, 256)])
def test_a_window_is_what_the_paper_defines(attend, length, reach, dilation):
    states, window, is_global = problem(length, reach, dilation)
    actual, expected = attend(*states, window, 0.0), by_definition(*states, window, is_global)
    assert actual.isfinite().all()
    assert_same_with_gradients(actual[window.is_local], expected[window.is_local], states)


def test_each_layer_takes_its_own_dilation():
    def hidden_states(dilation):
        model = longformer()
        windowed_attention.apply(model, dilation=dilation)
        return model(**batch(model), output_hidden_states=True).hidden_states

    none, second, both = hidden_states(()), hidden_states((1, 3)), hidden_states((3,))
    assert torch.equal(second[1], none[1])
    assert not torch.allclose(second[2], none[2], atol=0.01)
    assert not torch.allclose(both[1], none[1], atol=0.01)
    assert torch.equal(both[2], hidden_states((3, 3))[2])


def with_dropout(kind, length):
    """Attention as a function of queries, keys, values and dropout, whose values are the rows of an identity."""
    (query, key, _), window, _ = problem(length, reach=9, head_dim=length)
    value = torch.eye(length, dtype=torch.float64)[None, :, None].repeat(3, 1, 2, 1).requires_grad_()
    padding = torch.zeros(3, 1, 1, length).masked_fill(~window.is_local[:, None, None], -1e30)
    attend = {
        "tiles": functools.partial(sliding_window.attend_in_window, window=window),
        "fused": functools.partial(sliding_window.attend_in_blocks, window=window),
        "cross": functools.partial(sliding_window.attend_to_all, bias=padding),
        "causal": functools.partial(sliding_window.attend_to_all, bias=None, causal=True),
    }[kind]
    return lambda dropout: attend(query, key, value, dropout=dropout)[window.is_local], (query, key, value), window


@pytest.mark.parametrize("kind", ["tiles", "fused", "cross", "causal"])
def test_dropout_drops_single_weights_and_backward_drops_the_same(kind):
    attend, states, window = with_dropout(kind, 150)
    dropped = attend(0.25)
    weights = attend(0.0)
    is_kept = dropped != 0
    assert is_kept[weights > 0].double().mean() == pytest.approx(0.75, abs=0.015)
    assert not torch.equal(attend(0.25), dropped)
    assert not attend(1.0).any()

    random_state = torch.get_rng_state()
    gradient = torch.randn(dropped.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    actual = torch.autograd.grad(dropped, states, gradient)
    assert torch.equal(torch.get_rng_state(), random_state)
    expected = weights * is_kept / 0.75
    torch.testing.assert_close(dropped, expected)
    torch.testing.assert_close(actual[:2], torch.autograd.grad(expected, states[:2], gradient))
    rows = window.is_local.nonzero()[:, 0]
    to_values = torch.zeros_like(states[2]).index_add_(0, rows, torch.einsum("qhk,qhd->qkhd", expected, gradient))
    torch.testing.assert_close(actual[2], to_values)


def test_global_tokens_drop_the_same_whether_or_not_the_sequence_is_projected():
    """With one value for every token, a global token's output is that value times the sum of its kept weights."""
    layer = longformer(attention_probs_dropout_prob=0.5).longformer.encoder.layer[0].attention.self
    torch.nn.init.zeros_(layer.value_global.weight)
    windowed_attention.apply(layer)
    states, mask = torch.zeros(400, 32, 32), torch.eye(1, 32).expand(400, -1)
    for _ in range(2):
        sums = layer(states, mask, mask < 0, mask > 0, True)[0][:, 0, 0] / layer.value_global.bias[0]
        assert (sums.mean().item(), sums.std().item()) == pytest.approx((1, 32**-0.5), abs=0.03)
        layer.key_global.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    layer = torch.nn.Linear(1, 1)
    with getattr(layer, f"register_{kind}_hook")(lambda *_: None):
        assert has_hooks(layer)
    assert not has_hooks(layer)
