import copy

import pytest
import torch
from peak_memory import peak_bytes
from savers_equivalence import TOLERANCE, small_model, train, worst_difference
from torch import nn

import memfit
from memfit.savers.rowwise import NotRowwise, find_inline, prove
from memfit.savers.tiling import run_in_tiles

FAMILIES = ["llama", "gemma2", "qwen3", "phi3", "gpt2", "opt", "bert", "longformer", "bart", "led", "t5", "vit"]
FAMILIES += ["bloom", "albert", "biogpt", "apertus", "falcon"]


def saved_widths(model, batch):
    """The last dimensions of the activations that backward keeps."""
    weights = {weight.data_ptr() for weight in model.parameters()}
    widths = set()

    def note(tensor):
        if tensor.data_ptr() not in weights:
            widths.update(tensor.shape[-1:])

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        model(**batch)
    return widths


@pytest.mark.parametrize("model_type", FAMILIES)
def test_results_stay_and_the_wide_activations_go(model_type):
    model, batch = small_model(model_type, **{} if model_type == "vit" else {"seq": 96})
    assert worst_difference(train(model, batch), train(model, batch, tile_tokens=100))[0] < TOLERANCE
    wide = 256 if model_type in ("gpt2", "bloom") else 160
    assert wide in saved_widths(model, batch)
    assert wide not in saved_widths(memfit.apply(model, tiling=True), batch)


def test_under_autocast_it_is_as_near_to_fp32_as_the_plain_model():
    model, batch = small_model("llama")
    exact = train(model, batch)
    plain, _ = worst_difference(exact, train(model, batch, amp=torch.bfloat16))
    tiled, _ = worst_difference(exact, train(model, batch, amp=torch.bfloat16, tile_tokens=16))
    assert 0 < tiled < 1.5 * plain


def test_backward_sees_the_dropout_masks_of_forward_and_leaves_the_generator_alone():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.5), nn.Linear(32, 8))
    hidden = torch.randn(3, 10, 8, requires_grad=True)

    def run(compute):
        torch.manual_seed(1)
        output = compute()
        torch.rand(5)
        return output, *torch.autograd.grad(output.square().sum(), [hidden, *block.parameters()]), torch.rand(5)

    tiled = run(lambda: run_in_tiles(block, [hidden], block, 7))
    by_hand = run(lambda: torch.cat([block(tile) for tile in hidden.flatten(0, 1).split(7)]).view_as(hidden))
    torch.testing.assert_close(tiled, by_hand)


def test_it_lowers_the_peak_of_a_checkpointed_model_too():
    model, batch = small_model("llama", seq=512, set={"intermediate_size": 1024, "vocab_size": 64})

    def peak(**savers):
        changed = memfit.apply(copy.deepcopy(model), checkpointing=True, **savers)
        return peak_bytes(lambda: changed(**batch).loss.backward())

    assert peak(tile_tokens=128) < peak() / 2


class Computes(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.up, self.table = compute, nn.Linear(4, 4), nn.Parameter(torch.ones(4, 4))

    def forward(self, hidden):
        return self.compute(self, hidden)


@pytest.mark.parametrize(
    "compute",
    [
        lambda _, x: x - x.mean(1, keepdim=True),
        lambda _, x: x / x.max(),
        lambda _, x: x / x.max(1)[0],
        lambda _, x: x.cumsum(1),
        lambda _, x: x * x.shape[1],
        lambda _, x: x[:, 1:],
        lambda _, x: x.mul_(2),
        lambda _, x: torch.cat([x, x], 1),
        lambda _, x: torch.cat([x, x]),
        lambda _, x: x if x else -x,
        lambda _, x: x if x == 0 else -x,
        lambda _, x: (x, x),
        lambda _, x: x @ x,
        lambda module, x: module.table @ x,
        lambda _, x: nn.functional.linear(x, x),
        lambda _, x: nn.functional.layer_norm(x, (4, 4)),
        lambda module, x: x + module.table,
        lambda module, x: x.softmax(0) if module.training else x,
        lambda module, x: setattr(module, "last", x) or x,
    ],
)
def test_what_mixes_tokens_or_has_side_effects_is_not_proved(compute):
    module = Computes(compute)
    with pytest.raises(NotRowwise):
        prove(module, lambda stand_in, rows: stand_in(rows))
    assert not hasattr(module, "last")


def test_a_gated_block_is_proved():
    def gated(module, hidden):
        gate, value = module.up(hidden).chunk(2, dim=-1)
        return module.up(nn.functional.silu(gate) * value + 1)

    assert prove(Computes(gated), lambda stand_in, rows: stand_in(rows)).matmuls == 2


class Inline(nn.Module):
    def forward(self, hidden):
        wide = self.intermediate(hidden)
        hidden = self.output(wide, hidden)
        return hidden  # noqa: RET504


class InlineThatLeaks(nn.Module):
    def forward(self, hidden):
        wide = self.intermediate(hidden)
        hidden = self.output(wide, hidden)
        return hidden, wide


def test_inline_lines_count_only_if_nothing_else_uses_their_parts():
    assert find_inline(Inline) is not None
    assert find_inline(InlineThatLeaks) is None


def test_a_block_with_a_hook_inside_is_refused():
    model, _ = small_model("llama")
    for layer in model.model.layers:
        layer.mlp.act_fn.register_forward_hook(lambda *_: None)
    with pytest.raises(memfit.InputError, match="LlamaMLP, its act_fn has a hook"):
        memfit.apply(model, tiling=True)


def test_a_mixture_of_experts_is_refused_with_the_reason():
    model, _ = small_model("mixtral")
    with pytest.raises(memfit.InputError, match="MixtralSparseMoeBlock, it reads a tensor's shape"):
        memfit.apply(model, tiling=True)
