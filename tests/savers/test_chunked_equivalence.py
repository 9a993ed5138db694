"""The chunked loss against the plain model: the loss, every gradient and the update."""

import copy
import inspect
import itertools

import peft
import pytest
import torch
import torch.nn.functional as F
from chunking import (
    ROWS,
    SEQ,
    WORDS,
    assert_same,
    batch,
    error,
    is_deferred,
    own_loss,
    results,
    small_model,
    with_saver,
)
from simulating import real_changes
from torch.utils.flop_counter import FlopCounterMode
from transformers.trainer_pt_utils import LabelSmoother

HEADS = {
    "untied": ("llama", "causal-lm", {}),
    "tied": ("gpt2", "causal-lm", {}),
    "biased": ("phi", "causal-lm", {}),
    "soft-capped": ("gemma2", "causal-lm", {"final_logit_softcapping": 0.3}),
    "multiplied": ("cohere", "causal-lm", {"logit_scale": 3.0}),
    "divided": ("granite", "causal-lm", {"logits_scaling": 0.2}),
    "router loss": ("mixtral", "causal-lm", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
    "masked": ("bert", "masked-lm", {}),
    "narrow embeddings": ("albert", "masked-lm", {"embedding_size": 32}),
    "bias outside the layer": ("esm", "masked-lm", {"max_position_embeddings": 64}),
    "borrowed weight": ("deberta-v2", "masked-lm", {"legacy": False}),
    "joined weights": ("mobilebert", "masked-lm", {"embedding_size": 32}),
    "no output embedding": (
        "perceiver",
        "masked-lm",
        {"max_position_embeddings": SEQ, "num_self_attends_per_block": 1},
    ),
    "sparse prediction": ("modernbert", "masked-lm", {"sparse_prediction": True}),
    "seq2seq": ("t5", "seq2seq", {}),
    "bias in a buffer": ("led", "seq2seq", {}),
    "head in the decoder": ("fsmt", "seq2seq", {}),
    "several streams": ("prophetnet", "seq2seq", {"eps": 0.1}),
    "as wide as the vocabulary": ("bert", "masked-lm", {"hidden_size": 512, "vocab_size": 512}),
}


@pytest.mark.parametrize(("model_type", "task", "fields"), HEADS.values(), ids=HEADS)
def test_heads(model_type, task, fields):
    plain = small_model(model_type, task, **fields)
    saved = with_saver(plain)
    assert is_deferred(saved(**batch()).logits)
    assert error(results(saved), results(plain)) < 1e-4

    before = copy.deepcopy(plain.state_dict())
    updates = []
    for model in (saved, plain):
        torch.optim.SGD(model.parameters(), lr=1e3).step()  # Large, so that rounding the weights hides nothing.
        updates.append({name: weight.detach() - before[name] for name, weight in model.named_parameters()})
    assert error(*updates) < 1e-4


def test_the_tolerance_notices_one_wrong_row():
    plain, labels = small_model(), batch()["labels"]
    labels[0, -1] = 5 if labels[0, -1] == -100 else -100
    assert error(results(with_saver(plain), lambda model: own_loss(model, labels=labels)), results(plain)) > 1e-2


@pytest.mark.parametrize("chunk_tokens", [1, 7, 10_000])
def test_any_chunk_size(chunk_tokens):
    assert_same(small_model("gemma2"), chunk_tokens=chunk_tokens)


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 1000},
        {"num_items_in_batch": torch.tensor(17)},
        {"shift_labels": batch(0.5)["labels"]},
        {"labels": batch(0)["labels"].clamp(max=50), "ignore_index": 50},
        {"labels": batch()["labels"][:, -5:], "logits_to_keep": 5},
    ],
    ids=lambda extra: list(extra)[-1],
)
def test_arguments_of_the_loss(extra):
    assert_same(small_model(), lambda model: own_loss(model, **extra))


def test_labels_by_position_and_outputs_as_a_tuple():
    plain = small_model("bert", "masked-lm")
    names = list(inspect.signature(plain.forward).parameters)
    args = [batch().get(name) for name in names[: names.index("labels") + 1]]
    assert is_deferred(with_saver(plain).eval()(*args, return_dict=False)[1])
    assert_same(plain, lambda model: model(*args, return_dict=False)[0])


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 5}, {"num_items_in_batch": 0}])
def test_a_batch_with_every_label_ignored(extra):
    plain = small_model()
    both = [results(model, lambda m: m(**batch(1.0), **extra).loss) for model in (with_saver(plain), plain)]
    torch.testing.assert_close(*both, equal_nan=True)


@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_outside_the_vocabulary_is_an_error(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        own_loss(with_saver(small_model()), labels=torch.full((ROWS, SEQ), label))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_cross_entropy_outside_the_model(reduction, smoothing):
    def loss_of(model):
        logits = model(batch()["input_ids"]).logits
        options = {"reduction": reduction, "label_smoothing": smoothing}
        loss = F.cross_entropy(logits[:, :-1].reshape(-1, WORDS), batch()["labels"][:, 1:].flatten(), **options)
        assert is_deferred(logits) or type(logits) is torch.Tensor
        return (loss * torch.rand_like(loss)).sum()

    assert_same(small_model("gemma2", final_logit_softcapping=0.3), loss_of)


@pytest.mark.parametrize(("model_type", "task"), [("llama", "causal-lm"), ("bart", "seq2seq")])
def test_the_trainers_label_smoother(model_type, task):
    def loss_of(model):
        output = model(batch()["input_ids"])
        loss = LabelSmoother(0.2)(output, batch()["labels"], shift_labels=task == "causal-lm")
        assert is_deferred(output.logits) or type(output.logits) is torch.Tensor
        return loss

    assert_same(small_model(model_type, task), loss_of)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"),
    "on the head": lambda: peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_dropout=0.3),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, use_dora=True),
    "ia3": lambda: peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[], init_ia3_weights=False),
    "saved head": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("saver_first", [True, False])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters(adapter, saver_first):
    def adapted(model):
        torch.manual_seed(3)
        return peft.get_peft_model(model, ADAPTERS[adapter]())

    plain = adapted(small_model())
    saved = adapted(with_saver(small_model())) if saver_first else with_saver(plain)
    assert is_deferred(saved(**batch()).logits)
    assert error(results(saved), results(plain)) < 1e-4


def test_accumulation_and_a_second_backward():
    def loss_of(model):
        (own_loss(model, **batch(0.6)) / 3).backward()
        loss = own_loss(model)
        loss.backward(retain_graph=True)
        return loss * 2

    assert_same(small_model("gpt2"), loss_of)


def autocast(dtype, scale=1.0):
    def loss_of(model):
        with torch.autocast("cpu", dtype):
            return own_loss(model) * scale

    return loss_of


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "phi"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 2.0**12)])
def test_autocast_is_as_close_to_fp32_as_the_plain_model(model_type, dtype, scale):
    plain = small_model(model_type)
    exact = results(plain, lambda model: own_loss(model) * scale)
    ours, theirs = (error(results(model, autocast(dtype, scale)), exact) for model in (with_saver(plain), plain))
    assert ours < 1.2 * theirs


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004), (torch.float64, 1e-12)]
)
def test_other_dtypes(dtype, tolerance):
    assert_same(small_model("bert", "masked-lm").to(dtype), tolerance=tolerance)


def test_small_probabilities_do_not_underflow_in_fp16():
    """These words' probabilities are 1e-8 to 1e-7, which only a scale keeps from rounding to nothing."""
    plain = small_model("phi")
    plain.lm_head.bias.data[400:] -= 11
    scale = 2.0**16
    exact = results(plain, lambda model: own_loss(model) * scale)["lm_head.weight"][400:]
    ours = results(with_saver(plain), autocast(torch.float16, scale))["lm_head.weight"][400:]
    unscaled = results(plain, autocast(torch.float16))["lm_head.weight"][400:] * scale
    assert (ours - exact).norm() < 0.01 * exact.norm() < (unscaled - exact).norm()


@pytest.mark.parametrize(("weights", "hidden"), [(1e4, 1e-2), (1e-2, 3e3)])
def test_large_operands_do_not_overflow_in_fp16(weights, hidden):
    """No lower scale of the scaler's would cure it."""
    plain = small_model()
    plain.lm_head.weight.data *= weights
    plain.model.norm.weight.data *= hidden
    assert_same(plain, autocast(torch.float16), tolerance=0.02, chunk_tokens=64)


def test_the_scaler_sees_an_overflow_and_recovers():
    saved = with_saver(small_model())
    optimizer, scaler = torch.optim.SGD(saved.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    losses = []
    for _ in range(12):
        losses.append(autocast(torch.float16)(saved))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert losses[1] == losses[0] > losses[-1]


def flops(model, **inputs):
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place_product}) as counter:
        model(**inputs).loss.backward()
    return counter.get_total_flops()


def in_place_product(total, left, right, **_):
    return 2 * left[0] * left[1] * right[1]


@pytest.mark.parametrize(("is_frozen", "matmuls"), [(False, 3), (True, 2)])
def test_no_extra_matmul_and_none_for_ignored_rows(is_frozen, matmuls):
    saved = with_saver(small_model())
    saved.lm_head.requires_grad_(not is_frozen)
    scored = (batch()["labels"][:, 1:] != -100).sum().item()
    backbone = flops(saved, **batch(1.0))
    assert flops(saved, **batch()) - backbone == matmuls * 2 * scored * saved.lm_head.weight.numel()


@pytest.mark.parametrize("smoothing", [False, True])
def test_the_logits_never_exist(smoothing):
    plain = small_model(vocab_size=8000, num_hidden_layers=1)
    inputs = batch(0, rows=8, seq=128)

    def changes(model):
        with real_changes() as found:
            output = model(inputs["input_ids"]) if smoothing else model(**inputs)
            (LabelSmoother()(output, inputs["labels"], shift_labels=True) if smoothing else output.loss).backward()
        return found

    ours, theirs = changes(with_saver(plain)), changes(plain)
    assert max(ours) < max(theirs) / 10
    assert max(itertools.accumulate(ours)) < max(itertools.accumulate(theirs)) / 10
