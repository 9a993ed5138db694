"""Windowed attention against transformers' own, through the CPU's tiles and through the path that a GPU takes."""

import copy

import bitsandbytes
import peft
import pytest
import torch
import transformers
from slow_cases import slow
from windowed_models import batch, led, longformer

from memfit.savers import checkpointing, sliding_window, windowed_attention

TOLERANCE = 1e-4
both_models = pytest.mark.parametrize("build", [longformer, led])


@pytest.fixture(autouse=True, params=["tiles", "fused"])
def path(request, monkeypatch):
    monkeypatch.setattr(sliding_window, "is_cpu", lambda _: request.param == "tiles")
    return request.param


def saved(model, **options):
    model = copy.deepcopy(model)
    windowed_attention.apply(model, **options)
    return model


def step(model, inputs):
    """The outputs, each gradient and each weight's update. It uses the model up."""
    output = model(**inputs)
    output.loss.backward()
    results = {name: value.detach() for name, value in output.items() if name == "loss" or name.endswith("logits")}
    weights = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    results |= {f"gradient of {name}": weight.grad for name, weight in weights.items()}
    torch.optim.SGD(weights.values(), lr=1e3).step()  # So large that rounding the weights hides none of the update.
    return results | {f"update of {name}": weight.detach() - before[name] for name, weight in weights.items()}


def worst_error(plain, other, inputs):
    expected, actual = step(plain, inputs), step(other, inputs)
    assert expected.keys() == actual.keys()
    errors = []
    for name, value in expected.items():
        # Softmax cancels a key's bias, so that its gradient is only rounding. It is held to its weight's scale.
        is_key_bias = name.endswith(("key.bias", "key_global.bias", "k_proj.bias"))
        scale = expected[name.replace(".bias", ".weight") if is_key_bias else name].norm()
        errors.append((actual[name] - value).norm() / scale.clamp(min=1e-12))
    return torch.stack(errors).max().item()


@both_models
@pytest.mark.parametrize("global_counts", [(0, 0, 0), (3, 0, 1), (2, 999, 40)], ids=["no", "few", "many"])
@pytest.mark.parametrize("length", [9, 128, 203])
def test_equals_the_plain_model(build, global_counts, length):
    plain = build()
    assert worst_error(plain, saved(plain), batch(plain, length, global_counts)) < TOLERANCE


@both_models
def test_a_window_that_is_one_token_too_wide_is_noticed(build):
    plain = build()
    broken = saved(plain)
    next(m for m in broken.modules() if hasattr(m, "one_sided_attn_window_size")).one_sided_attn_window_size += 1
    assert worst_error(plain, broken, batch(plain)) > 100 * TOLERANCE


@pytest.mark.parametrize(("window", "heads"), [(4, 1), (6, 4), (300, 2)])
def test_other_windows_and_heads(window, heads):
    plain = longformer(attention_window=window, num_attention_heads=heads)
    assert worst_error(plain, saved(plain), batch(plain, 450)) < TOLERANCE


def test_heads_taken_in_uneven_groups(monkeypatch):
    monkeypatch.setattr(sliding_window, "_COPY_BYTES", 1)
    plain = longformer(hidden_size=40, num_attention_heads=5)
    assert worst_error(plain, saved(plain), batch(plain)) < TOLERANCE


@both_models
def test_without_masks(build):
    plain = build()
    inputs = {name: value for name, value in batch(plain).items() if "mask" not in name}
    assert worst_error(plain, saved(plain), inputs) < TOLERANCE


@both_models
def test_a_row_of_nothing_but_padding(build):
    plain = build()
    inputs = batch(plain)
    inputs["attention_mask"][1] = 0
    assert worst_error(plain, saved(plain), inputs) < TOLERANCE


@pytest.mark.parametrize("padding", [slice(0), slice(50, None), slice(5)], ids=["none", "right", "left"])
def test_padding_in_the_decoder(padding):
    plain = led()
    inputs = batch(plain)
    inputs["decoder_attention_mask"] = torch.ones_like(inputs["labels"])
    inputs["decoder_attention_mask"][1, padding] = 0
    assert worst_error(plain, saved(plain), inputs) < TOLERANCE


@pytest.mark.parametrize("head", ["SequenceClassification", "QuestionAnswering", "MultipleChoice"])
def test_heads_that_choose_their_own_global_tokens(head):
    plain = longformer(f"For{head}")
    ids = batch(plain)["input_ids"]
    for row, end in enumerate((4, 11, 7)):
        ids[row, [end, end + 1, -1]] = plain.config.sep_token_id
    labels = torch.tensor([1, 0, 1])
    inputs = {
        "SequenceClassification": {"input_ids": ids, "labels": labels},
        "QuestionAnswering": {"input_ids": ids, "start_positions": labels + 20, "end_positions": labels + 30},
        "MultipleChoice": {"input_ids": ids[None], "labels": labels[:1]},
    }[head]
    for name, weight in plain.named_parameters():  # Softmax cancels these too.
        if head != "SequenceClassification" and name.endswith(
            ("outputs.bias", "classifier.bias", "1.output.LayerNorm.bias")
        ):
            weight.requires_grad_(False)
    assert worst_error(plain, saved(plain), inputs) < TOLERANCE


@both_models
@pytest.mark.parametrize("saver_first", [True, False])
def test_with_adapters_on_every_projection(build, saver_first):
    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    plain = adapted(build())
    other = adapted(saved(build())) if saver_first else saved(plain)
    assert worst_error(plain, other, batch(plain)) < TOLERANCE


@both_models
def test_with_4_bit_weights(build, tmp_path):
    """Against the same weights in fp32, since transformers' own attention cannot train on 4-bit layers."""
    plain = build()
    plain.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = type(plain).from_pretrained(tmp_path, quantization_config=config, device_map={"": "cpu"}).train()
    for name, layer in quantized.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.get_submodule(name).weight.data = weight
    config = peft.LoraConfig(target_modules=["query", "value_global"], init_lora_weights=False)
    models = []
    for model in (plain, saved(quantized)):
        torch.manual_seed(2)
        models.append(peft.get_peft_model(model, copy.deepcopy(config)))
    assert worst_error(*models, batch(plain)) < TOLERANCE


def test_a_hook_on_a_global_projection_still_runs():
    plain = longformer()
    plain.longformer.encoder.layer[0].attention.self.value_global.register_forward_hook(lambda _, __, out: 3 * out)
    assert worst_error(plain, saved(plain), batch(plain)) < TOLERANCE


@both_models
def test_dense_is_a_window_over_everything(build):
    plain = build(attention_window=320)
    assert worst_error(plain, saved(build(), dense=True), batch(plain)) < TOLERANCE


@both_models
@pytest.mark.parametrize("mode", ["full", "selective", "offload"])
def test_checkpointing_replays_the_same_dropout(build, mode):
    model = saved(build(attention_probs_dropout_prob=0.3, attention_dropout=0.3))
    checkpointed = copy.deepcopy(model)
    checkpointing.apply(checkpointed, selective=mode == "selective", offload=mode == "offload")
    results = []
    for each in (model, checkpointed):
        torch.manual_seed(3)
        results.append(step(each, batch(model)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@both_models
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "weights"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float16)])
def test_half_precision_is_as_close_to_fp32_as_the_plain_models(build, dtype, autocast):
    def gradients(model, dtype):
        model = copy.deepcopy(model).to(torch.float32 if autocast else dtype)
        with torch.autocast("cpu", dtype, enabled=autocast and dtype != torch.float32):
            loss = model(**batch(model)).loss
        loss.backward()
        return torch.cat([weight.grad.float().flatten() for weight in model.parameters()])

    plain = build()
    exact = gradients(plain, torch.float32)
    assert (gradients(saved(plain), dtype) - exact).norm() < 1.5 * (gradients(plain, dtype) - exact).norm()


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"use_cache": False}], ids=str)
def test_generates_the_same(options):
    plain = led().eval()
    inputs = batch(plain)
    prompt = inputs.pop("labels")[:, :4]
    options = options | {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (m.generate(**inputs, decoder_input_ids=prompt, **options) for m in (plain, saved(plain)))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
