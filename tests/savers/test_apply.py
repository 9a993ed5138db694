"""The savers together, through `memfit.apply`."""

import copy
import inspect
import itertools
import pickle

import peft
import pytest
import torch
from accelerate.utils import extract_model_from_parallel
from savers_equivalence import TOLERANCE, small_model, train, worst_difference
from slow_cases import slow

import memfit
from memfit.savers import checkpointing

EACH = {
    "windowed": {"attention": "windowed"},
    "chunked": {"chunk_tokens": 24},
    "tiling": {"tile_tokens": 100},
    "selective": {"checkpoint_mode": "selective", "checkpoint_blocks": "0-1"},
    "offload": {"offload": "activations,optimizer"},
    "step": {"step_in_backward": True},
}
LED = {"global_tokens": 3, "set": {"max_encoder_position_embeddings": 128}}
ADAPTERS = {
    "full": {},
    "lora": {"lora": 4, "lora_targets": "all-linear"},
    "qlora": {"lora": 4, "lora_targets": "all-linear", "quantize": "nf4"},
}


def merged(*names):
    return {option: value for name in names for option, value in EACH[name].items()}


ON_THE_MODEL = merged("windowed", "chunked", "tiling", "selective") | {"offload": "activations"}


@pytest.fixture(scope="module")
def led():
    model, batch = small_model("led", **LED)
    return model, batch, train(model, batch)


def shape_of(model):
    """All that a saver could leave behind."""
    return [(name, sorted(vars(module)), len(module._forward_hooks)) for name, module in model.named_modules()]


@pytest.mark.parametrize("pair", list(itertools.combinations(EACH, 2)), ids="+".join)
def test_every_pair(cpu_as_device, led, pair):
    model, batch, plain = led
    assert worst_difference(plain, train(model, batch, **merged(*pair)))[0] < TOLERANCE


@pytest.mark.parametrize("adapters", ADAPTERS)
@pytest.mark.parametrize("model_type", ["llama", *slow("led", "longformer", "gpt2", "bert", "t5")])
def test_all_together(cpu_as_device, model_type, adapters):
    is_windowed = model_type in ("led", "longformer")
    model, batch = small_model(model_type, **ADAPTERS[adapters], **{"global_tokens": 3} if is_windowed else {})
    savers = merged(*(name for name in EACH if is_windowed or name != "windowed"))
    assert worst_difference(train(model, batch), train(model, batch, **savers))[0] < TOLERANCE


def test_the_tolerance_catches_a_small_mistake(led):
    model, batch, plain = led
    broken = copy.deepcopy(model)
    broken.led.encoder.layers[0].fc1.weight.data *= 1.001
    assert worst_difference(plain, train(broken, batch))[0] > TOLERANCE


def test_adapters_may_come_after_the_savers(cpu_as_device, led):
    model, batch, _ = led

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    saved = adapted(memfit.apply(copy.deepcopy(model), **ON_THE_MODEL))
    assert worst_difference(train(adapted(copy.deepcopy(model)), batch), train(saved, batch))[0] < TOLERANCE


def test_applying_twice_is_harmless_and_removing_leaves_nothing(led):
    original, batch, plain = led
    model = copy.deepcopy(original)
    once = shape_of(memfit.apply(model, **ON_THE_MODEL))
    assert shape_of(memfit.apply(model, **ON_THE_MODEL)) == once != shape_of(original)
    assert worst_difference(plain, train(model, batch))[0] < TOLERANCE
    assert shape_of(memfit.remove(memfit.remove(model))) == shape_of(original)
    assert worst_difference(plain, train(model, batch))[0] == 0


def test_one_refusal_applies_nothing(led):
    model = copy.deepcopy(led[0])
    with pytest.raises(memfit.InputError, match="LBFGS"):
        memfit.apply(model, optimizer=torch.optim.LBFGS(model.parameters()), **merged(*EACH))
    assert shape_of(model) == shape_of(led[0])


def test_a_failure_halfway_leaves_the_savers_of_before(led, monkeypatch):
    model = memfit.apply(copy.deepcopy(led[0]), tiling=True)
    before = shape_of(model)
    monkeypatch.setattr(checkpointing, "apply", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        memfit.apply(model, **ON_THE_MODEL)
    assert shape_of(model) == before


def test_a_model_with_savers_copies_pickles_saves_and_generates(cpu_as_device, led, tmp_path):
    original, batch, plain = led
    model = memfit.apply(copy.deepcopy(original), **ON_THE_MODEL)
    model(**batch).loss.backward()
    model.zero_grad()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 5, "num_beams": 2}
    assert torch.equal(model.eval().generate(**prompt), copy.deepcopy(original).eval().generate(**prompt))
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    for weight in model.parameters():  # The copies must be using their own.
        weight.data.zero_()
    for other in copies:
        assert shape_of(other) == shape_of(model)
        assert worst_difference(plain, train(other, batch))[0] < TOLERANCE
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), original.state_dict())
    assert "memfit" not in (tmp_path / "config.json").read_text()


def test_savers_outlast_the_wrapper_that_accelerate_puts_on_and_takes_off(led):
    original, batch, _ = led
    model = memfit.apply(copy.deepcopy(original), loss="chunked")
    model._original_forward = model.forward  # accelerate/accelerator.py, `prepare_model`.
    model.forward = torch.autocast("cpu")(model.forward.__func__).__get__(model)
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    assert type(model(**batch).logits) is not torch.Tensor
    assert type(memfit.remove(model)(**batch).logits) is torch.Tensor


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "no saver"),
        ({"tilling": True}, "Nearest: tiling"),
        ({"loss": "fused"}, "plain, chunked"),
        ({"attention": "flash"}, "sdpa_kernel"),
        ({"attention": "dense", "dilation": 2}, "no window"),
        ({"attention": "eager", "dilation": 2}, "needs --attention windowed"),
        ({"offload": True}, "activations, optimizer"),
        ({"offload": "optimizer"}, "as optimizer="),
        ({"tile_tokens": 0}, "at least 1"),
        ({"tiling": True, "optimizer": "adamw"}, "not a str"),
    ],
    ids=str,
)
def test_bad_options(led, options, reason):
    with pytest.raises(memfit.InputError, match=reason):
        memfit.apply(led[0], **options)


@pytest.mark.parametrize("model", ["gpt2", torch.nn.Linear(2, 2)])
def test_only_transformers_models_are_taken(model):
    with pytest.raises(memfit.InputError, match="transformers model"):
        memfit.apply(model, tiling=True)


def test_data_parallel_is_refused_until_the_savers_are_removed(led):
    def replicate():
        return [module._replicate_for_data_parallel() for module in led[0].modules()]

    memfit.apply(led[0], attention="windowed")
    with pytest.raises(memfit.InputError, match="DataParallel"):
        replicate()
    memfit.remove(led[0])
    assert replicate()


def test_the_trial_call_runs_no_quantized_layer_in_evaluation_mode():
    """bitsandbytes would repack its weights for inference, on a CPU with AVX512-BF16."""
    model, _ = small_model("bert", **ADAPTERS["qlora"])
    modes = set()
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes"):
            module.register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    memfit.apply(model, loss="chunked")
    assert modes == {True}
